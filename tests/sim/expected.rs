//! The audit's picture of a job: what its user has asked for, and what has run.

use std::collections::BTreeMap;
use std::time::Duration;

use super::order::{Names, Order};
use gpujob_core::model::ids::{AgentId, TaskId, VolumeId};
use gpujob_core::model::time::Moment;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Fate {
    Succeeded,
    Failed,
    Killed,
    Lost,
}

/// One task that an agent has started.
#[derive(Debug)]
pub struct Execution {
    pub task_id: TaskId,
    pub started: Moment,
    pub fate: Option<Fate>,
    /// Its agent was partitioned before its result was acknowledged.
    pub cut_off: bool,
    pub volume: Option<VolumeId>,
    pub agent_id: AgentId,
    pub gpus: u64,
    pub devices: Vec<String>,
}

/// One task, or the ranks of a gang that were launched together.
#[derive(Debug)]
pub struct Attempt {
    /// The launch number of its first task.
    pub number: u64,
    /// How often the step's command had been edited.
    pub edition: u32,
    /// The output of its step's `source` that it was given.
    pub seen: Option<String>,
    pub ranks: usize,
    /// The last of its ranks runs until it is killed.
    pub has_helper: bool,
    pub executions: Vec<Execution>,
}

impl Attempt {
    fn has(&self, fate: Fate) -> bool {
        self.executions.iter().any(|execution| execution.fate == Some(fate))
    }

    fn was_cut_off(&self) -> bool {
        self.executions.iter().any(|execution| execution.cut_off)
    }

    /// Whether some rank has done something for which the others are stopped.
    pub fn is_broken(&self) -> bool {
        let has_ended_badly = self.has(Fate::Failed) || self.has(Fate::Lost) || self.has(Fate::Killed);
        has_ended_badly || self.was_cut_off() || self.executions.len() < self.ranks
    }

    pub fn has_succeeded(&self) -> bool {
        self.executions.iter().filter(|execution| execution.fate == Some(Fate::Succeeded)).count()
            == self.ranks - usize::from(self.has_helper)
    }
}

/// What is retried by itself: a whole step, or one index of an array.
#[derive(Debug, Default)]
pub struct Lane {
    pub attempts: Vec<Attempt>,
    /// Each edit allows one repeat of anything.
    pub edits: u32,
    /// Each new `retryId` or change of settings allows one repeat of what did not succeed.
    pub resumes: u32,
    /// Each suspension allows one repeat of what it stopped.
    pub suspensions: u32,
    pub retries: u32,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Form {
    Single,
    Array,
    Gang,
}

#[derive(Debug)]
pub struct Step {
    pub name: String,
    pub form: Form,
    pub has_helper: bool,
    pub always: bool,
    pub relaunches: bool,
    pub retry_limit: u32,
    pub timeout: Option<Duration>,
    pub has_queue_timeout: bool,
    /// For each index or rank, how many attempts fail before one succeeds.
    pub failures: Vec<usize>,
    pub edition: u32,
    pub has_outputs: bool,
    /// The ancestor whose output it takes as an input.
    pub source: Option<String>,
    /// The generations of the spec that added and removed it.
    pub added_in: i64,
    pub removed_in: Option<i64>,
    pub lanes: Vec<Lane>,
}

/// Why an attempt may start.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Permission {
    FirstAttempt,
    /// The last attempt was lost, or not all of its ranks reached their agents.
    Infrastructure,
    Relaunch,
    Retry,
    Suspension,
    Request,
}

fn spend(credit: &mut u32) -> bool {
    let has_some = *credit > 0;
    *credit = credit.saturating_sub(1);
    has_some
}

impl Step {
    pub fn executions(&self) -> impl Iterator<Item = &Execution> {
        self.lanes.iter().flat_map(|lane| &lane.attempts).flat_map(|attempt| &attempt.executions)
    }

    pub fn has_succeeded(&self) -> bool {
        self.lanes.iter().all(|lane| lane.attempts.last().is_some_and(Attempt::has_succeeded))
    }

    /// What its last attempt wrote as its output, which is the id of the first task.
    pub fn output(&self) -> Option<&str> {
        let last = self.lanes[0].attempts.last()?;
        let is_first = |execution: &&Execution| execution.task_id.ends_with(&format!(".{}", last.number));
        Some(&last.executions.iter().find(is_first)?.task_id)
    }

    /// The engine takes a task for late if it has not heard of its end in time, so with a timeout any ending can count.
    pub fn may_have_failed(&self) -> bool {
        let counts = |attempt: &&Attempt| {
            let may_be_late = attempt.was_cut_off() || !attempt.has_succeeded() || attempt.has_helper;
            attempt.has(Fate::Failed) || self.timeout.is_some() && may_be_late
        };
        let has_spent_retries = |lane: &Lane| lane.attempts.iter().filter(counts).count() > self.retry_limit as usize;
        let may_lack_outputs = self.has_outputs && self.executions().any(|execution| execution.cut_off);
        self.has_queue_timeout || may_lack_outputs || self.lanes.iter().any(has_spent_retries)
    }

    /// Finds what allows another attempt, and uses it up.
    pub fn permit_attempt(&mut self, lane: usize) -> Option<Permission> {
        let lane = &mut self.lanes[lane];
        let Some(last) = lane.attempts.last() else { return Some(Permission::FirstAttempt) };
        if last.has(Fate::Lost) || last.executions.len() < last.ranks {
            return Some(Permission::Infrastructure);
        }
        if last.was_cut_off() && self.relaunches {
            return Some(Permission::Relaunch);
        }
        if last.has(Fate::Failed) && spend(&mut lane.retries) {
            return Some(Permission::Retry);
        }
        // A suspension can hide a rank's failure, so for a gang there is no telling which of the two was spent.
        let may_be_suspended = last.has(Fate::Killed) || self.form == Form::Gang && last.has(Fate::Failed);
        if may_be_suspended && spend(&mut lane.suspensions) {
            return Some(Permission::Suspension);
        }
        if last.has(Fate::Killed) && self.timeout.is_some() && spend(&mut lane.retries) {
            return Some(Permission::Retry);
        }
        let may_resume = !last.has_succeeded() || last.was_cut_off() || self.always;
        if may_resume && spend(&mut lane.resumes) || spend(&mut lane.edits) {
            return Some(Permission::Request);
        }
        None
    }
}

#[derive(Debug, Default)]
pub struct Job {
    pub namespace: String,
    pub created: Moment,
    /// The true time of the last write, up to the one that stored its result.
    pub last_written: Moment,
    pub deadline: Option<Duration>,
    /// In the order of the spec, with removed steps where they were.
    pub steps: Vec<Step>,
    pub is_workflow: bool,
    /// By the generation from which each holds.
    pub orders: BTreeMap<i64, Order>,
    /// The newest generation of the spec that an engine has been given.
    pub generation_delivered: i64,
    pub deleted: bool,
    pub releases_workspace: bool,
    pub asked_to_resume: bool,
    /// Its user has done something that may stop a task.
    pub was_disturbed: bool,
}

impl Job {
    pub fn executions(&self) -> impl Iterator<Item = &Execution> {
        self.steps.iter().flat_map(Step::executions)
    }

    pub fn is_past_deadline(&self, now: Moment) -> bool {
        self.deadline.is_some_and(|deadline| now.since(self.created) >= deadline)
    }

    pub fn step(&self, name: &str) -> &Step {
        self.steps.iter().find(|step| step.name == name).unwrap()
    }

    pub fn order_in(&self, generation: i64) -> &Order {
        self.orders.range(..=generation).next_back().unwrap().1
    }

    pub fn names(&self) -> Names {
        self.names_from(0)
    }

    pub fn names_from(&self, position: usize) -> Names {
        self.steps[position..].iter().map(|step| step.name.clone()).collect()
    }

    /// Lets these steps run once more, whatever their results.
    pub fn allow_rerun(&mut self, names: &Names) {
        self.was_disturbed = true;
        for step in self.steps.iter_mut().filter(|step| names.contains(&step.name)) {
            for lane in &mut step.lanes {
                lane.edits += 1;
                lane.retries += step.retry_limit;
            }
        }
    }

    /// Lets these steps run once more if they did not succeed.
    pub fn allow_resume(&mut self, names: &Names) {
        for step in self.steps.iter_mut().filter(|step| names.contains(&step.name)) {
            for lane in &mut step.lanes {
                lane.resumes += 1;
                lane.retries += step.retry_limit;
            }
        }
    }

    pub fn allow_suspension(&mut self) {
        self.was_disturbed = true;
        for lane in self.steps.iter_mut().flat_map(|step| &mut step.lanes) {
            lane.suspensions += 1;
        }
    }
}
