//! What really ran, held against what the users asked for. It never looks at the engine's own account.

use std::collections::{BTreeMap, BTreeSet};

use super::expected::{Attempt, Execution, Fate, Form, Job, Lane, Permission};
use super::launches::{arguments, variable};
use super::mesos::Witness;
use super::order::Order;
use super::paths::{Path, Paths};
use super::workflows::outputs_of;
use gpujob_core::api::{JobPhase, JobStatus};
use gpujob_core::engine_io::TaskLaunch;
use gpujob_core::model::ids::{JobUid, TaskId, VolumeId};
use gpujob_core::model::offer::sum_pieces;
use gpujob_core::model::outputs::Output;
use gpujob_core::model::time::Moment;

#[derive(Default)]
pub struct Audit {
    pub jobs: BTreeMap<JobUid, Job>,
    /// By namespace.
    pub gpu_quotas: BTreeMap<String, u64>,
    pub paths: Paths,
    /// Whether a time limit is excused for striking too soon.
    pub may_strike_early: bool,
    /// For each task that the engine has sent to Mesos, the generation of the spec that it knew by then.
    sent: BTreeMap<TaskId, i64>,
    destroyed: BTreeSet<VolumeId>,
}

/// The parts of a task's name, `NAMESPACE/JOB/STEP[/INDEX]`.
struct TaskName<'a> {
    job: &'a str,
    step: &'a str,
    index: usize,
}

impl<'a> TaskName<'a> {
    fn of(launch: &'a TaskLaunch) -> Self {
        let parts: Vec<&str> = launch.name.split('/').collect();
        Self { job: parts[1], step: parts[2], index: parts.get(3).map_or(0, |index| index.parse().unwrap()) }
    }
}

impl Audit {
    /// Takes all the launches of one turn. They must hold every rank of a gang, or none. Nodes must be on different agents.
    pub fn sent(&mut self, launches: &[&TaskLaunch]) {
        for launch in launches {
            let name = TaskName::of(launch);
            let task_id = launch.task.task_id.clone();
            let earlier = self.sent.insert(task_id.clone(), self.jobs[name.job].generation_delivered);
            assert!(earlier.is_none(), "the task id {task_id} was used twice");
            let step = self.jobs[name.job].step(name.step);
            if step.form == Form::Gang {
                let is_peer =
                    |other: &&&TaskLaunch| (TaskName::of(other).job, TaskName::of(other).step) == (name.job, name.step);
                let ranks: Vec<_> = launches.iter().filter(is_peer).collect();
                assert_eq!(
                    ranks.len(),
                    2 + usize::from(step.has_helper),
                    "{} was launched without its peers",
                    launch.name
                );
                if ranks[0].task.agent_id == ranks[1].task.agent_id {
                    assert!(variable(launch, "NODE_RANK").is_none(), "two nodes of {} share an agent", launch.name);
                    self.paths.reach(Path::MembersShareAgent);
                }
            }
        }
    }

    fn check_sharing(&self, namespace: &str, new: &Execution) {
        let mut held = new.gpus;
        for job in self.jobs.values() {
            for other in job.executions().filter(|other| other.fate.is_none()) {
                let has_same_device = other.devices.iter().any(|device| new.devices.contains(device));
                assert!(other.agent_id != new.agent_id || !has_same_device, "{other:?} and {new:?} share a GPU");
                // What was given up on or deleted by force is in no status, and so in no quota.
                if job.namespace == namespace && !job.deleted && !other.cut_off {
                    held += other.gpus;
                }
            }
        }
        let quota = self.gpu_quotas.get(namespace);
        assert!(new.gpus == 0 || quota.is_none_or(|quota| held <= *quota), "{new:?} exceeds the quota");
    }

    /// `message` begins with `STEP` or `STEP/INDEX`.
    pub fn attempt_given_back(&mut self, uid: &str, message: &str) {
        let title = message.split(' ').next().unwrap();
        let (name, index) = title.split_once('/').unwrap_or((title, "0"));
        let step = self.jobs.get_mut(uid).unwrap().steps.iter_mut().find(|step| step.name == name).unwrap();
        step.lanes[index.parse::<usize>().unwrap()].retries += 1;
    }

    fn as_late_as_excused(&self, now: Moment) -> Moment {
        if self.may_strike_early { Moment(i64::MAX) } else { now }
    }

    fn execution(&mut self, task_id: &TaskId) -> &mut Execution {
        let job = self.jobs.get_mut(task_id.job().unwrap()).unwrap();
        let attempts = job.steps.iter_mut().flat_map(|step| &mut step.lanes).flat_map(|lane| &mut lane.attempts);
        attempts.flat_map(|attempt| &mut attempt.executions).find(|execution| execution.task_id == *task_id).unwrap()
    }

    /// The stored result must be the true one, for the spec as it stands.
    pub fn check_result(&self, uid: &str, status: &JobStatus) {
        let job = &self.jobs[uid];
        check_gpu_use(job, status);
        // Once a job's workspace is released, edits run nothing.
        let may_ignore_edits = job.releases_workspace;
        if status.phase != Some(JobPhase::Succeeded) {
            let mut steps = job.steps.iter().filter(|step| step.removed_in.is_none() || may_ignore_edits);
            let ended = self.as_late_as_excused(job.last_written);
            let has_cause = job.is_past_deadline(ended) || steps.any(|step| step.may_have_failed());
            assert!(has_cause, "{uid} failed with retries left: {job:#?}\n{status:#?}");
            return;
        }
        let has_added_step = job.steps.iter().any(|step| step.added_in > 1);
        if may_ignore_edits && (job.was_disturbed || has_added_step) {
            return;
        }
        let order = job.order_in(i64::MAX);
        for step in job.steps.iter().filter(|step| order.place(&step.name).is_some_and(|place| !place.is_off)) {
            assert!(step.has_succeeded(), "{uid} succeeded without {}: {job:#?}", step.name);
            for (lane, result) in step.lanes.iter().filter_map(|lane| lane.attempts.last()).enumerate() {
                assert_eq!(result.edition, step.edition, "{uid} has a result from before an edit: {job:#?}");
                check_input(job, order, &step.name, result);
                for needed in needed_lanes(job, order, &step.name, lane) {
                    let is_later = needed.attempts.last().is_some_and(|last| last.number < result.number);
                    assert!(is_later, "{uid} has results out of order: {job:#?}");
                }
            }
        }
    }
}

impl Witness for Audit {
    fn started(&mut self, launch: &TaskLaunch, now: Moment) -> Option<Fate> {
        let name = TaskName::of(launch);
        let task_id = launch.task.task_id.clone();
        let devices = variable(launch, "CUDA_VISIBLE_DEVICES");
        let execution = Execution {
            task_id: task_id.clone(),
            started: now,
            fate: None,
            cut_off: false,
            volume: launch.volume.as_ref().map(|volume| volume.id().clone()),
            agent_id: launch.task.agent_id.clone(),
            gpus: sum_pieces(&launch.pieces).gpus().whole(),
            devices: devices.unwrap_or_default().split_terminator(',').map(Into::into).collect(),
        };
        assert!(devices.is_none() || execution.devices.len() as u64 == execution.gpus);
        self.check_sharing(&self.jobs[name.job].namespace, &execution);

        let job = self.jobs.get_mut(name.job).unwrap();
        let position = job.steps.iter().position(|step| step.name == name.step).unwrap();
        let is_gang = job.steps[position].form == Form::Gang;
        let has_helper = job.steps[position].has_helper;
        let (lane, rank) = if is_gang { (0, name.index) } else { (name.index, 0) };
        let attempt = Attempt {
            // Ranks are numbered in a row.
            number: task_id.launch() - rank as u64,
            edition: variable(launch, "EDITION").unwrap_or(arguments(launch).last().unwrap()).parse().unwrap(),
            seen: variable(launch, "SEEN").filter(|seen| !seen.is_empty()).map(Into::into),
            ranks: if is_gang { 2 + usize::from(has_helper) } else { 1 },
            has_helper,
            executions: Vec::new(),
        };
        let order = job.order_in(self.sent[&task_id]);
        check_order(job, order, &name, &task_id);
        check_alone(job, order, position, lane, &attempt, &task_id);
        check_input(job, order, name.step, &attempt);
        if let Some(value) = variable(launch, "GPUJOB_VALUE") {
            assert_eq!(value, format!("{lane}{}", attempt.seen.as_deref().unwrap_or_default()), "{task_id}");
            self.paths.reach(Path::ValueFromOutput);
        }
        for other in job.steps.iter().filter(|other| other.name != name.step) {
            if job.is_workflow && other.executions().any(|execution| execution.fate.is_none()) {
                let is_source = order.place(name.step).unwrap().index_sources.contains(&other.name);
                self.paths.reach(if is_source { Path::IndexOvertookItsSource } else { Path::BranchesAtOnce });
                if execution.volume.is_some() {
                    self.paths.reach(Path::BranchesShareVolume);
                }
            }
        }
        for earlier in job.executions().filter(|earlier| !earlier.cut_off && earlier.volume != execution.volume) {
            let is_gone = earlier.volume.as_ref().is_none_or(|id| self.destroyed.contains(id));
            assert!(is_gone, "{task_id} did not get the job's workspace: {job:#?}");
        }

        if job.steps[position].lanes[lane].attempts.last().is_none_or(|last| last.number != attempt.number) {
            let permission = job.steps[position].permit_attempt(lane);
            match permission {
                None => panic!("{task_id} ran again, which nothing allowed: {job:#?}"),
                Some(Permission::Retry) if is_gang => self.paths.reach(Path::GangRetry),
                Some(Permission::Relaunch) => self.paths.reach(Path::RelaunchOfUnreachable),
                Some(Permission::FirstAttempt) if job.steps[position].added_in > 1 => {
                    self.paths.reach(Path::InsertedStepRan);
                }
                Some(_) => {}
            }
            job.steps[position].lanes[lane].attempts.push(attempt);
        }
        let step = &mut job.steps[position];
        let attempts = &mut step.lanes[lane].attempts;
        attempts.last_mut().unwrap().executions.push(execution);
        Some(if attempts.len() <= *step.failures.get(name.index)? { Fate::Failed } else { Fate::Succeeded })
    }

    fn killed(&mut self, task_id: &TaskId, now: Moment) {
        let job = &self.jobs[task_id.job().unwrap()];
        let step = job.steps.iter().find(|step| step.executions().any(|own| own.task_id == *task_id)).unwrap();
        let mut attempts = step.lanes.iter().flat_map(|lane| &lane.attempts);
        let attempt = attempts.find(|attempt| attempt.executions.iter().any(|own| own.task_id == *task_id)).unwrap();
        let now = self.as_late_as_excused(now);
        let is_late =
            |execution: &Execution| step.timeout.is_some_and(|timeout| now.since(execution.started) >= timeout);
        let has_cause = job.deleted
            || job.was_disturbed
            || job.is_past_deadline(now)
            || attempt.executions.iter().any(is_late)
            || attempt.is_broken()
            || attempt.has_succeeded();
        assert!(has_cause, "{task_id} was killed for no reason: {job:#?}");
        if attempt.has_succeeded() {
            self.paths.reach(Path::HelperStopped);
        }
        if step.removed_in.is_some() {
            self.paths.reach(Path::RemovedStepStopped);
        }
    }

    fn ended(&mut self, task_id: &TaskId, fate: Fate) {
        self.execution(task_id).fate = Some(fate);
    }

    fn cut_off(&mut self, task_id: &TaskId) {
        self.execution(task_id).cut_off = true;
    }

    fn destroyed(&mut self, id: &VolumeId) {
        let job = self.jobs.get(id.uid.as_str()).expect("another installation's volume was destroyed");
        assert!(job.deleted || job.releases_workspace, "the workspace of {} was destroyed", id.uid);
        let mut users = job.executions().filter(|execution| execution.volume.as_ref() == Some(id));
        let is_idle = users.all(|execution| execution.fate.is_some() || execution.cut_off);
        assert!(job.deleted || is_idle, "the workspace of {} was destroyed in use", id.uid);
        self.destroyed.insert(id.clone());
        self.paths.reach(Path::VolumeDestroyed);
    }

    fn outputs_of(&self, task_id: &TaskId) -> BTreeMap<String, Output> {
        outputs_of(task_id)
    }

    fn reach(&mut self, path: Path) {
        self.paths.reach(path);
    }
}

/// No task is added twice to its step's use of GPUs, and none that did not run.
fn check_gpu_use(job: &Job, status: &JobStatus) {
    for step in &status.steps {
        let ran = job.step(&step.name).executions().filter(|execution| execution.gpus > 0).count();
        let counted = step.gpu.as_ref().map_or(0, |sum| sum.tasks as usize);
        assert!(counted <= ran, "{} counts {counted} tasks with GPUs, and {ran} ran: {job:#?}", step.name);
    }
}

/// The steps and indexes that one lane of a step waits for.
fn needed_lanes<'a>(job: &'a Job, order: &Order, step: &str, lane: usize) -> Vec<&'a Lane> {
    let place = order.place(step).unwrap();
    let is_on = |name: &&String| !order.place(name).unwrap().is_off;
    let whole = place.awaited.iter().filter(is_on).flat_map(|name| &job.step(name).lanes);
    whole.chain(place.index_sources.iter().filter(is_on).map(|name| &job.step(name).lanes[lane])).collect()
}

/// The output that a step is given must be the one that the last attempt of its source wrote.
fn check_input(job: &Job, order: &Order, step: &str, attempt: &Attempt) {
    let Some(source) = &job.step(step).source else { return };
    let written = if order.place(source).unwrap().is_off { None } else { job.step(source).output() };
    let may_see_none = job.step(step).always && attempt.seen.is_none();
    assert!(
        attempt.seen.as_deref() == written || may_see_none,
        "{step} saw {:?}, not {written:?}: {job:#?}",
        attempt.seen
    );
}

/// Nothing of the job may be running but the attempt's own ranks, the array's other indexes, other branches, and what
/// was given up on.
fn check_alone(job: &Job, order: &Order, position: usize, lane: usize, new: &Attempt, task_id: &TaskId) {
    let own = &job.steps[position].name;
    for (other_position, step) in job.steps.iter().enumerate() {
        // An edit can make a running step a descendant, so only one that always was counts.
        let awaits_this = |order: &Order| order.place(&step.name).is_none_or(|place| place.awaited.contains(own));
        let is_related = other_position == position
            || order.place(own).unwrap().awaited.contains(&step.name)
            || job.orders.values().all(awaits_this);
        if job.is_workflow && !is_related {
            continue;
        }
        let may_give_up = step.relaunches || job.asked_to_resume || job.deadline.is_some();
        for (other_lane, other) in step.lanes.iter().enumerate() {
            for attempt in &other.attempts {
                let is_other_index = other_lane != lane && attempt.edition == new.edition;
                let is_sibling = other_position == position && (is_other_index || attempt.number == new.number);
                let is_over = |execution: &Execution| execution.fate.is_some() || execution.cut_off && may_give_up;
                assert!(
                    is_sibling || attempt.executions.iter().all(is_over),
                    "{task_id} started while another ran: {job:#?}"
                );
            }
        }
    }
}

fn check_order(job: &Job, order: &Order, name: &TaskName, task_id: &TaskId) {
    let place = order.place(name.step);
    assert!(place.is_some_and(|place| !place.is_off), "{task_id} ran although its step was removed or off: {job:#?}");
    let has_succeeded = |needed: &&Lane| needed.attempts.last().is_some_and(Attempt::has_succeeded);
    let is_in_order = needed_lanes(job, order, name.step, name.index).iter().all(has_succeeded);
    assert!(job.step(name.step).always || is_in_order, "{task_id} ran out of order: {job:#?}");
}
