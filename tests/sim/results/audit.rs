//! Holds every stored status, launch and acknowledgement against what the tasks were really given and have made.

use std::collections::{BTreeMap, BTreeSet};

use super::history::{Counted, Execution, Job, Timeline};
use super::situations::Situation;
use super::store::Space;
use super::work::{ARTIFACT, Form, Inputs, Link, Surroundings, USED_PATH, position_of};
use crate::expected::Fate;
use crate::launches::instructions;
use crate::mesos::Witness;
use crate::paths::Path;
use gpujob_core::api::{JobStatus, Reason, StepPhase, StepStatus};
use gpujob_core::engine_io::TaskLaunch;
use gpujob_core::model::ids::{JobUid, TaskId, VolumeId};
use gpujob_core::model::outputs::Output;
use gpujob_core::model::time::Moment;

pub const STALE_HIT: &str = "a stale hit";

pub struct Namespace {
    pub space: Space,
    /// The ConfigMap's value.
    pub setting: Timeline<String>,
    /// The Secret's value, which is also its version.
    pub token: Timeline<String>,
    pub claims: Vec<Claim>,
}

/// A cached step that is doing some work, or has put its result in the cache. No equal step may begin while the claim
/// stands. Whatever could keep the result from the cache removes the claim.
pub struct Claim {
    pub job: JobUid,
    position: usize,
    /// The inputs of index 0.
    inputs: Inputs,
    values: Vec<String>,
    first_task: TaskId,
    has_started: bool,
    pub is_fulfilled: bool,
}

pub struct Audit {
    pub jobs: BTreeMap<JobUid, Job>,
    pub namespaces: BTreeMap<String, Namespace>,
    pub pushes: Timeline<u32>,
    pub executions: BTreeMap<TaskId, Execution>,
    pub reached: BTreeSet<Situation>,
    /// Out of a hundred tasks, how many fail.
    pub failure_rate: u8,
    pub random: fastrand::Rng,
}

fn pinned_push(step: &StepStatus) -> Option<u32> {
    step.image_digests.as_ref()?.values().next()?.strip_prefix("sha256:")?.parse().ok()
}

impl Audit {
    pub fn reach_if(&mut self, condition: bool, situation: Situation) {
        self.reached.extend(condition.then_some(situation));
    }

    pub fn namespace_of(&mut self, uid: &JobUid) -> &mut Namespace {
        self.namespaces.get_mut(&self.jobs[uid].namespace).unwrap()
    }

    fn executions_of(&self, uid: &JobUid, position: usize) -> impl Iterator<Item = &Execution> {
        self.executions.values().filter(move |own| own.job == *uid && own.position == position)
    }

    /// Gives the first rank, which has the attempt's results.
    fn last_attempt(&self, uid: &JobUid, position: usize, index: Option<u32>) -> Option<&Execution> {
        let started = self.executions_of(uid, position).filter(|own| own.has_started);
        started.filter(|own| own.index == index && own.rank == 0).max_by_key(|own| own.attempt)
    }

    fn ranks_of(&self, execution: &Execution) -> impl Iterator<Item = &Execution> {
        self.executions_of(&execution.job, execution.position).filter(|own| own.attempt == execution.attempt)
    }

    fn has_succeeded(&self, execution: &Execution) -> bool {
        self.ranks_of(execution).all(|rank| rank.fate == Some(Fate::Succeeded))
    }

    /// Whether the attempt has no result, or its result may be thrown away.
    fn may_be_dropped(&self, execution: &Execution) -> bool {
        let job = &self.jobs[&execution.job];
        let may_give_up = job.work().steps[execution.position].relaunches
            || job.was_cancelled
            || job.resumed_in > execution.generation;
        let has_failed = |rank: &Execution| !rank.has_started || rank.fate.is_some_and(|fate| fate != Fate::Succeeded);
        self.ranks_of(execution).any(has_failed)
            || job.may_repeat(execution.position, execution.generation)
            || may_give_up && self.ranks_of(execution).any(|rank| rank.was_cut_off || rank.has_lost_its_files)
    }

    fn drop_claim(&mut self, uid: &JobUid, position: usize) {
        let is_it = |claim: &Claim| claim.job == *uid && claim.position == position;
        self.namespace_of(uid).claims.retain(|claim| claim.is_fulfilled || !is_it(claim));
    }

    /// Something has gone wrong with the task.
    fn upset(&mut self, task_id: &TaskId) -> &mut Execution {
        let Execution { job, position, .. } = &self.executions[task_id];
        let (uid, position) = (job.clone(), *position);
        self.jobs.get_mut(&uid).unwrap().has_had_failure = true;
        self.drop_claim(&uid, position);
        self.executions.get_mut(task_id).unwrap()
    }

    pub fn files_lost(&mut self, task_id: &TaskId) {
        self.upset(task_id).has_lost_its_files = true;
    }

    pub fn sent(&mut self, launch: &TaskLaunch) {
        let task_id = &launch.task.task_id;
        let name: Vec<&str> = launch.name.split('/').collect();
        let (uid, position) = (JobUid::from(name[1]), position_of(name[2]));
        let number: u32 = name.get(3).map_or(0, |number| number.parse().unwrap());
        let job = &self.jobs[&uid];
        let step = job.work().steps[position].clone();
        let index = (step.form == Form::Array).then_some(number);
        let rank = if step.form == Form::Gang { number } else { 0 };
        let staging = instructions(launch).unwrap().program.as_ref().unwrap().staging.as_ref();
        let is_marked_unsaved = job.status.live_task(task_id).is_some_and(|task| task.has_unsaved_results);
        let execution = Execution {
            job: uid.clone(),
            run: job.status.run,
            position,
            index,
            attempt: task_id.launch() - u64::from(rank),
            rank,
            generation: job.status.observed_generation,
            inputs: Inputs::of_launch(launch),
            has_to_be_saved: staging.is_some() || is_marked_unsaved,
            stages_changes: staging.is_some_and(|staging| staging.changes.is_some()),
            has_started: false,
            fate: None,
            was_cut_off: false,
            has_lost_its_files: false,
        };
        if rank == 0 && !job.is_deleted() {
            self.check_launch(task_id, &execution);
            if step.is_cached {
                self.check_equal_work(task_id, &execution);
            }
        }
        assert!(self.executions.insert(task_id.clone(), execution).is_none(), "the id {task_id} was used twice");
    }

    fn check_launch(&mut self, task_id: &TaskId, new: &Execution) {
        let job = &self.jobs[&new.job];
        let (step, index) = (job.work().steps[new.position].clone(), new.index.unwrap_or(0));
        let due = job.due_inputs(new.position, index, &new.inputs);
        assert_eq!(Some(&new.inputs), due.as_ref(), "{task_id} was given the wrong inputs");
        assert!(!job.steps[new.position].results.contains_key(&index), "{task_id} ran although it has a result");
        if let Some(last) = self.last_attempt(&new.job, new.position, new.index) {
            assert!(self.may_be_dropped(last), "{task_id} ran again without a cause, after {last:#?}");
        }
        if let Link::OtherJob(other) = &step.link {
            let is_theirs = self.jobs[other].steps[0].artifacts.contains(&new.inputs.used[USED_PATH]);
            assert!(is_theirs, "{task_id} got an artifact that {other} has not made");
        }
        let after = job.work().after.clone();
        assert!(after.iter().all(|other| self.jobs[other].has_ever_ended), "{task_id} did not wait for {after:?}");

        let is_early = matches!(step.link, Link::Index(source) if !job.status.steps[source].is_finished());
        let has_hit = job.steps[new.position].results.values().any(|result| result.launch.is_none());
        let is_forced = step.is_cached && job.steps[new.position].forced_in.is_some();
        self.reach_if(is_early, Situation::IndexUsedBeforeItsArrayEnded);
        self.reach_if(has_hit, Situation::ArrayGrewAfterHit);
        self.reach_if(is_forced, Situation::ForcedRunOfCachedStep);
        self.reach_if(after.is_some(), Situation::LaunchAfterOtherJob);
        self.reach_if(matches!(step.link, Link::Lines(_)), Situation::ValuesFromArtifact);
        self.reach_if(matches!(step.link, Link::OtherJob(_)), Situation::OtherJobsArtifactUsed);
    }

    fn check_equal_work(&mut self, task_id: &TaskId, new: &Execution) {
        let job = &self.jobs[&new.job];
        let step = &job.steps[new.position];
        // An array that has begun goes on by itself.
        let has_begun = new.index.is_some()
            && (!step.results.is_empty()
                || self.executions_of(&new.job, new.position).any(|own| own.generation >= step.repeated_in));
        if has_begun || step.was_ever_forced || job.generation() != new.generation {
            return;
        }
        let inputs = job.due_inputs(new.position, 0, &new.inputs).unwrap();
        let values = job.values(new.position).unwrap();
        self.drop_claim(&new.job, new.position);
        let namespace = self.namespace_of(&new.job);
        for claim in namespace.claims.iter().filter(|claim| claim.has_started) {
            let is_equal = claim.inputs == inputs && claim.values == values;
            assert!(!is_equal, "{task_id} repeats the work of {}", claim.first_task);
        }
        let Surroundings { setting, token, .. } = &inputs.surroundings;
        let is_current = setting.iter().all(|own| own == namespace.setting.present())
            && token.iter().all(|own| own == namespace.token.present());
        if is_current {
            let (job, position, first_task) = (new.job.clone(), new.position, task_id.clone());
            namespace.claims.push(Claim {
                job,
                position,
                inputs,
                values,
                first_task,
                has_started: false,
                is_fulfilled: false,
            });
        }
    }

    pub fn success_acknowledged(&self, task_id: &TaskId) {
        let execution = &self.executions[task_id];
        let space = &self.namespaces[&execution.inputs.namespace].space;
        // Outputs that cannot be read fail a step after a while.
        let may_lack_outputs =
            execution.was_cut_off && execution.index.is_none() && !execution.inputs.outputs.is_empty();
        let is_safe = !execution.has_to_be_saved
            || space.has_result_of_launch(&execution.job, task_id.launch())
            || execution.has_lost_its_files
            || may_lack_outputs
            || self.may_be_dropped(execution);
        assert!(is_safe, "{task_id} was acknowledged before its record was stored: {execution:#?}");
    }

    /// `sent` is when the engine asked for the write.
    pub fn status_stored(&mut self, uid: &JobUid, status: &JobStatus, sent: Moment) {
        let job = self.jobs.get_mut(uid).unwrap();
        job.has_ever_ended |= status.is_finished();
        if job.is_deleted() {
            return;
        }
        assert_eq!(status.steps.len(), job.steps.len(), "{uid} is not valid: {:?}", status.message);
        let before = std::mem::replace(&mut job.status, status.clone());
        for (position, step) in status.steps.iter().enumerate() {
            self.follow_readiness(uid, position, &before, sent);
            self.follow_results(uid, position, &before);
            let job = self.jobs.get_mut(uid).unwrap();
            let artifact = job.artifact(position);
            job.steps[position].artifacts.extend(artifact);
            job.steps[position].has_waited_for_equal_step |=
                step.message.as_ref().is_some_and(|message| message.contains("does the same work"));
            job.has_had_failure |= step.phase == StepPhase::Failed;
            self.check_results(uid, position);
            if step.phase == StepPhase::Succeeded && step.failed_indexes.is_empty() {
                let own = |claim: &&mut Claim| claim.job == *uid && claim.position == position && claim.has_started;
                self.namespace_of(uid).claims.iter_mut().filter(own).for_each(|claim| claim.is_fulfilled = true);
            } else if step.is_finished() {
                self.drop_claim(uid, position);
            }
            let is_mixed = step.results.as_ref().is_some_and(|results| results.has_mixed_keys);
            let has_failures = step.phase == StepPhase::Succeeded && !step.failed_indexes.is_empty();
            self.reach_if(is_mixed, Situation::ArrayWithMixedKeys);
            self.reach_if(has_failures, Situation::ArraySucceededWithFailures);
        }
        self.check_store(uid);
    }

    fn follow_readiness(&mut self, uid: &JobUid, position: usize, before: &JobStatus, sent: Moment) {
        let job = self.jobs.get_mut(uid).unwrap();
        let (status, step) = (&job.status.steps[position], &mut job.steps[position]);
        let is_renewed =
            |old: &StepStatus| old.is_finished() && !status.is_finished() || old.work_hash != status.work_hash;
        if let Some(old) = before.steps.get(position).filter(|old| is_renewed(old)) {
            let generation = job.status.observed_generation.min(before.observed_generation + 1);
            step.ready_since = step.ready_since.max(job.editions[&generation].written);
            step.ready_in = generation;
            // An array that goes on keeps its image.
            step.earlier_push = if old.work_hash == status.work_hash { pinned_push(old) } else { None };
        }
        if status.phase == StepPhase::Waiting {
            (step.ready_since, step.ready_in) = (sent, job.status.observed_generation);
            step.earlier_push = pinned_push(status);
        }
    }

    /// Finds out which attempt or which hit is behind each result that status has.
    fn follow_results(&mut self, uid: &JobUid, position: usize, before: &JobStatus) {
        let job = &self.jobs[uid];
        let (status, is_array) = (&job.status.steps[position], job.work().steps[position].form == Form::Array);
        let indexes: BTreeSet<u32> = if is_array {
            status.completed_indexes.iter().collect()
        } else {
            (status.phase == StepPhase::Succeeded).then_some(0).into_iter().collect()
        };
        let mut results = job.steps[position].results.clone();
        results.retain(|index, _| indexes.contains(index));
        let has_dropped_some = results.len() < job.steps[position].results.len();
        assert!(
            !has_dropped_some || job.may_repeat(position, before.observed_generation),
            "{uid} has dropped a result without a cause: {status:#?}"
        );
        let forced_in = job.steps[position].forced_in.filter(|forced_in| *forced_in <= job.status.observed_generation);
        // An array can grow between its hit and the next write, and then shows the hit only by its indexes.
        let has_grown_since_hit = is_array && status.attempts == 0 && !indexes.is_empty();
        if (status.reason == Some(Reason::Cached) || has_grown_since_hit) && results.is_empty() {
            assert_eq!(forced_in, None, "{uid} took {} from the cache despite retryFrom", status.name);
            results = self.results_of_hit(uid, position);
            self.note_hit(uid, position);
        }
        for index in indexes {
            if results.contains_key(&index) {
                continue;
            }
            let last = self.last_attempt(uid, position, is_array.then_some(index));
            let Some(last) = last.filter(|last| self.has_succeeded(last)) else {
                panic!("{uid} counts {index} of step {position}, whose last attempt is {last:#?}")
            };
            assert!(forced_in <= Some(last.generation), "{uid} did not run step {position} for retryFrom");
            let has_record = self.ranks_of(last).any(|rank| rank.has_to_be_saved);
            let (inputs, made) = (last.inputs.clone(), last.inputs.run());
            results.insert(index, Counted { inputs, made, launch: Some(last.attempt), has_record });
        }
        self.jobs.get_mut(uid).unwrap().steps[position].results = results;
    }

    fn note_hit(&mut self, uid: &JobUid, position: usize) {
        let job = &self.jobs[uid];
        let work = job.work().steps[position].clone();
        let has_new_source = matches!(work.link, Link::Artifact(source)
            if job.steps[source].repeated_in > 0 && job.steps[source].results.values().all(|own| own.launch.is_some()));
        let has_waited = job.steps[position].has_waited_for_equal_step;
        self.reach_if(has_new_source, Situation::HitAfterSourceRanAgain);
        self.reach_if(has_waited, Situation::HitAfterWaitForEqualStep);
        self.reached.insert(match work.form {
            Form::Single => Situation::HitOfSingleStep,
            Form::Gang => Situation::HitOfGang,
            Form::Array => Situation::HitOfArray,
        });
    }

    /// Every way in which the step could have run since it became ready, as far as its spec does not say.
    fn possible_inputs(&self, uid: &JobUid, position: usize) -> Vec<Inputs> {
        let job = &self.jobs[uid];
        let (work, step, namespace) =
            (&job.work().steps[position], &job.steps[position], &self.namespaces[&job.namespace]);
        let values_of = |is_read: bool, timeline: &Timeline<String>| {
            BTreeSet::from_iter(timeline.since(step.ready_since).map(|value| is_read.then(|| value.clone())))
        };
        let editions = job.editions.range(step.ready_in..=job.status.observed_generation);
        let uploads = BTreeSet::from_iter(editions.map(|(_, edition)| edition.work.upload));
        let pushes = BTreeSet::from_iter(self.pushes.since(step.ready_since).copied().chain(step.earlier_push));
        let mut all = Vec::new();
        for setting in values_of(work.reads_config_map, &namespace.setting) {
            for token in values_of(work.reads_secret, &namespace.token) {
                for &push in &pushes {
                    for &upload in &uploads {
                        let surroundings =
                            Surroundings { setting: setting.clone(), token: token.clone(), push, upload };
                        all.push(Inputs { surroundings, ..Inputs::default() });
                    }
                }
            }
        }
        let Link::OtherJob(other) = &work.link else { return all };
        let with =
            |digest| all.iter().map(move |like| Inputs { used: [(USED_PATH.into(), digest)].into(), ..like.clone() });
        self.jobs[other].steps[0].artifacts.iter().copied().flat_map(with).collect()
    }

    fn results_of_hit(&self, uid: &JobUid, position: usize) -> BTreeMap<u32, Counted> {
        let job = &self.jobs[uid];
        let status = &job.status.steps[position];
        let mut size = job.values(position).unwrap().len().max(1) as u32;
        if status.reason != Some(Reason::Cached) {
            size = status.completed_indexes.count();
        }
        let rows = self.namespaces[&job.namespace].space.rows(uid, job.status.run, &status.name);
        // The hit's rows have one launch, which is the highest.
        let launch = rows.iter().map(|row| row.launch).max();
        let rows = Vec::from_iter(rows.into_iter().filter(|row| Some(row.launch) == launch));
        for like in self.possible_inputs(uid, position) {
            let run = |index| {
                let inputs = job.due_inputs(position, index, &like).unwrap();
                (index, Counted { made: inputs.run(), inputs, launch: None, has_record: true })
            };
            let results = BTreeMap::from_iter((0..size).map(run));
            let made = results.values().map(|result| (&result.made.artifacts, &result.made.outputs));
            if made.eq(rows.iter().map(|row| (&row.artifacts, &row.outputs))) {
                return results;
            }
        }
        panic!("{STALE_HIT} in {uid}: {status:#?} has {rows:#?}");
    }

    /// Status has the results of the attempts that count, and those were made from their sources' present results.
    fn check_results(&self, uid: &JobUid, position: usize) {
        let job = &self.jobs[uid];
        let (status, results) = (&job.status.steps[position], &job.steps[position].results);
        for (index, result) in results {
            let due = job.due_inputs(position, *index, &result.inputs);
            assert_eq!(Some(&result.inputs), due.as_ref(), "{uid} has an outdated result in {}", status.name);
        }
        let shown = status.results.as_ref().and_then(|results| results.artifacts.get(ARTIFACT)).cloned();
        let due = job.artifact(position).map(|digest| digest.to_string());
        assert_eq!(shown, due, "{uid} has the wrong artifact in {status:#?}");
        if job.work().steps[position].form != Form::Array && status.phase == StepPhase::Succeeded {
            assert_eq!(status.outputs, results[&0].made.outputs, "{uid} has the wrong outputs in {}", status.name);
        }
    }

    /// Every result that counts is whole in the store, in its index's latest row.
    pub fn check_store(&self, uid: &JobUid) {
        let job = &self.jobs[uid];
        if job.is_deleted() {
            return;
        }
        let space = &self.namespaces[&job.namespace].space;
        for (position, status) in job.status.steps.iter().enumerate() {
            let rows = space.rows(uid, job.status.run, &status.name);
            for (index, result) in job.steps[position].results.iter().filter(|(_, result)| result.has_record) {
                let is_right = rows.iter().any(|row| {
                    row.index.unwrap_or(0) == *index
                        && result.launch.is_none_or(|launch| launch == row.launch)
                        && (&row.artifacts, &row.outputs) == (&result.made.artifacts, &result.made.outputs)
                        && row.artifacts.values().all(|digest| space.is_whole_but_for_accidents(digest))
                });
                assert!(is_right, "the store lacks {result:#?} of {uid}, {}, {index}: {rows:#?}", status.name);
            }
            let is_whole = job.artifact(position).is_none_or(|digest| space.is_whole_but_for_accidents(&digest));
            assert!(is_whole, "the store lacks the artifact of {uid}, {}", status.name);
        }
    }

    /// A step may fail only for its program, a cancel or a loss, and never for a store or an agent that was merely away.
    pub fn check_failures(&self, uid: &JobUid) {
        let job = &self.jobs[uid];
        for (position, step) in job.status.steps.iter().enumerate().filter(|(_, step)| step.phase == StepPhase::Failed)
        {
            let is_troubled =
                |own: &Execution| own.fate != Some(Fate::Succeeded) || own.was_cut_off || own.has_lost_its_files;
            let work = &job.work().steps[position];
            let may_lack_files = work.form == Form::Array && self.namespaces[&job.namespace].space.has_lost_any();
            let has_cause = job.was_cancelled
                || matches!(work.link, Link::OtherJob(_))
                || may_lack_files
                || self.executions_of(uid, position).any(is_troubled);
            assert!(has_cause, "{uid} failed without a cause: {step:#?}");
        }
    }
}

impl Witness for Audit {
    fn started(&mut self, launch: &TaskLaunch, _: Moment) -> Option<Fate> {
        self.executions.get_mut(&launch.task.task_id).unwrap().has_started = true;
        let execution = &self.executions[&launch.task.task_id];
        if self.ranks_of(execution).all(|rank| rank.has_started) {
            let (uid, attempt) = (execution.job.clone(), execution.attempt);
            let is_own = |claim: &&mut Claim| claim.job == uid && claim.first_task.launch() == attempt;
            self.namespace_of(&uid).claims.iter_mut().filter(is_own).for_each(|claim| claim.has_started = true);
        }
        Some(if self.random.u8(..100) < self.failure_rate { Fate::Failed } else { Fate::Succeeded })
    }

    fn killed(&mut self, task_id: &TaskId, _: Moment) {
        let execution = &self.executions[task_id];
        let job = &self.jobs[&execution.job];
        let is_upset =
            |own: &Execution| own.was_cut_off || own.fate != Some(Fate::Succeeded) && !std::ptr::eq(own, execution);
        let has_cause = job.is_deleted()
            || job.generation() > execution.generation
            || self.executions_of(&execution.job, execution.position).any(is_upset);
        assert!(has_cause, "{task_id} was killed without a cause");
    }

    fn ended(&mut self, task_id: &TaskId, fate: Fate) {
        if fate != Fate::Succeeded {
            self.upset(task_id);
        }
        self.executions.get_mut(task_id).unwrap().fate = Some(fate);
    }

    fn outputs_of(&self, task_id: &TaskId) -> BTreeMap<String, Output> {
        let execution = &self.executions[task_id];
        // An index's outputs are staged, and not reported.
        if execution.index.is_some() {
            return BTreeMap::new();
        }
        execution.inputs.run().outputs.into_iter().map(|(name, text)| (name, Output::Text(text))).collect()
    }

    fn cut_off(&mut self, task_id: &TaskId) {
        self.upset(task_id).was_cut_off = true;
    }

    fn destroyed(&mut self, id: &VolumeId) {
        panic!("{id:?} was destroyed, although no job has a volume");
    }

    /// These paths are for the other worlds to reach.
    fn reach(&mut self, _: Path) {}
}
