//! What the users have asked of a job, and what its steps must have made so far.

use std::collections::{BTreeMap, BTreeSet};

use super::work::{ARTIFACT, Form, Inputs, JobWork, Link, Made, OUTPUT, USED_PATH, digest_of_indexes, lines_of};
use crate::expected::Fate;
use gpujob_core::api::{JobStatus, StepPhase};
use gpujob_core::model::digest::ContentDigest;
use gpujob_core::model::ids::JobUid;
use gpujob_core::model::time::Moment;

/// The values that something has had, each with the time from which it had that value.
pub struct Timeline<T>(BTreeMap<Moment, Vec<T>>);

impl<T> Timeline<T> {
    pub fn new(first: T) -> Self {
        Self([(Moment(0), vec![first])].into())
    }

    pub fn set(&mut self, value: T, now: Moment) {
        self.0.entry(now).or_default().push(value);
    }

    pub fn present(&self) -> &T {
        self.0.values().flatten().next_back().unwrap()
    }

    pub fn since(&self, time: Moment) -> impl Iterator<Item = &T> {
        let at_start = self.0.range(..time).flat_map(|(_, values)| values).next_back();
        at_start.into_iter().chain(self.0.range(time..).flat_map(|(_, values)| values))
    }
}

pub struct Edition {
    pub work: JobWork,
    pub written: Moment,
}

#[derive(Default)]
pub struct Job {
    pub namespace: String,
    /// By generation.
    pub editions: BTreeMap<i64, Edition>,
    /// As it is stored.
    pub status: JobStatus,
    pub steps: Vec<Step>,
    /// The last generation that has revived what had failed.
    pub resumed_in: i64,
    pub deleted: Option<Moment>,
    pub was_cancelled: bool,
    pub has_had_failure: bool,
    pub has_ever_ended: bool,
}

#[derive(Clone, Default)]
pub struct Step {
    /// The last generation that lets the step run again after a success.
    pub repeated_in: i64,
    /// The generation whose `retryFrom` has named the step, unless a later edit may have overruled that.
    pub forced_in: Option<i64>,
    pub was_ever_forced: bool,
    pub has_waited_for_equal_step: bool,
    /// The step became ready no earlier than this time and this generation.
    pub ready_since: Moment,
    pub ready_in: i64,
    /// The image that the step had pinned before that.
    pub earlier_push: Option<u32>,
    /// The results that count, by index. A step that is no array has only 0.
    pub results: BTreeMap<u32, Counted>,
    /// Every artifact with which the step has succeeded.
    pub artifacts: BTreeSet<ContentDigest>,
}

#[derive(Clone, Debug)]
pub struct Counted {
    pub inputs: Inputs,
    pub made: Made,
    /// `None` for a result from the cache.
    pub launch: Option<u64>,
    pub has_record: bool,
}

/// One task that the engine has sent to Mesos.
#[derive(Debug)]
pub struct Execution {
    pub job: JobUid,
    pub run: u32,
    pub position: usize,
    /// `None` unless the step is an array.
    pub index: Option<u32>,
    /// The launch number of the attempt's first rank.
    pub attempt: u64,
    pub rank: u32,
    pub generation: i64,
    pub inputs: Inputs,
    pub has_to_be_saved: bool,
    pub stages_changes: bool,
    pub has_started: bool,
    pub fate: Option<Fate>,
    pub was_cut_off: bool,
    pub has_lost_its_files: bool,
}

impl Job {
    pub fn is_deleted(&self) -> bool {
        self.deleted.is_some()
    }

    pub fn generation(&self) -> i64 {
        *self.editions.keys().next_back().unwrap()
    }

    pub fn latest_work(&self) -> &JobWork {
        &self.editions[&self.generation()].work
    }

    /// The work that the stored status is about.
    pub fn work(&self) -> &JobWork {
        &self.editions[&self.status.observed_generation].work
    }

    /// Whether an edit after `generation` lets the step do again what it has done.
    pub fn may_repeat(&self, position: usize, generation: i64) -> bool {
        let has_source = self.work().steps[position].link.source().is_some();
        let may_follow_a_retry = has_source && self.has_had_failure && self.resumed_in > generation;
        self.is_deleted() || self.steps[position].repeated_in > generation || may_follow_a_retry
    }

    /// The artifact of a step that has succeeded.
    pub fn artifact(&self, position: usize) -> Option<ContentDigest> {
        let (step, results) = (&self.work().steps[position], &self.steps[position].results);
        if self.status.steps[position].phase != StepPhase::Succeeded || step.artifact_path.is_none() {
            return None;
        }
        let trees =
            BTreeMap::from_iter(results.iter().map(|(index, result)| (*index, result.made.artifacts[ARTIFACT])));
        Some(if step.form == Form::Array { digest_of_indexes(&trees) } else { trees[&0] })
    }

    /// A step that is no array has none. Gives `None` while they cannot be known.
    pub fn values(&self, position: usize) -> Option<Vec<String>> {
        let step = &self.work().steps[position];
        match step.link {
            Link::Lines(source) => Some(lines_of(self.artifact(source)?)),
            _ if step.form == Form::Array => Some(self.work().values.clone()),
            _ => Some(Vec::new()),
        }
    }

    /// What a task has to be given, but for its surroundings and another job's artifact, which are taken from `like`.
    /// Gives `None` if its source has no result.
    pub fn due_inputs(&self, position: usize, index: u32, like: &Inputs) -> Option<Inputs> {
        let step = &self.work().steps[position];
        let mut inputs = Inputs::of_spec(&self.namespace, self.work(), position);
        inputs.surroundings = like.surroundings.clone();
        if step.form == Form::Array {
            inputs.variables.insert("GPUJOB_INDEX".into(), index.to_string());
            inputs.variables.insert("GPUJOB_VALUE".into(), self.values(position)?.get(index as usize)?.clone());
        }
        let made_by = |source: usize, index| Some(&self.steps[source].results.get(&index)?.made);
        let used = match step.link {
            Link::None | Link::Lines(_) => None,
            Link::Artifact(source) => Some(self.artifact(source)?),
            Link::Index(source) | Link::IndexAfterAll(source) => Some(made_by(source, index)?.artifacts[ARTIFACT]),
            Link::OtherJob(_) => Some(*like.used.get(USED_PATH)?),
            Link::Output(source) => {
                inputs.variables.insert("SEEN".into(), made_by(source, 0)?.outputs[OUTPUT].clone());
                None
            }
        };
        inputs.used.extend(used.map(|digest| (USED_PATH.into(), digest)));
        Some(inputs)
    }
}
