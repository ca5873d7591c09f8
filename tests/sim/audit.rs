//! What really ran, held against what the users asked for. It never looks at the engine's own account.

use std::collections::{BTreeMap, BTreeSet};

use crate::api::{JobPhase, JobStatus};
use crate::engine::ids::VolumeId;
use crate::engine::io::{TaskLaunch, VolumeUse};

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Fate {
    Succeeded,
    Failed,
    Killed,
    Lost,
}

#[derive(Debug)]
struct Execution {
    task_id: String,
    edition: String,
    fate: Option<Fate>,
    /// Its agent was partitioned before its result was acknowledged.
    cut_off: bool,
    volume: Option<VolumeId>,
}

#[derive(Debug, Default)]
pub struct Step {
    pub always: bool,
    pub relaunches: bool,
    pub retry_limit: u32,
    /// This many executions fail, and the rest succeed.
    pub failures: usize,
    pub edition: u32,
    /// Each request allows one repeat: an edit of anything, a new `retryId` of what did not succeed, and a
    /// suspension of what it stopped.
    pub edits: u32,
    pub resumes: u32,
    pub suspensions: u32,
    /// Edits and resumes so far, each of which renews the retries.
    pub requests: u32,
    retries: u32,
    executions: Vec<Execution>,
}

#[derive(Debug, Default)]
pub struct Job {
    pub steps: Vec<Step>,
    pub deleted: bool,
    pub releases_workspace: bool,
    pub asked_to_resume: bool,
}

#[derive(Default)]
pub struct Audit {
    pub jobs: BTreeMap<String, Job>,
    task_ids: BTreeSet<String>,
    destroyed: BTreeSet<VolumeId>,
}

impl Step {
    pub fn new(always: bool, relaunches: bool, retry_limit: u32, failures: usize) -> Self {
        Self { always, relaunches, retry_limit, failures, ..Self::default() }
    }

    fn succeeded(&self) -> Option<&Execution> {
        self.executions.last().filter(|execution| execution.fate == Some(Fate::Succeeded))
    }

    fn may_run(&mut self) -> bool {
        let Some(&Execution { fate, cut_off, .. }) = self.executions.last() else { return true };
        let spend = |credit: &mut u32| credit.checked_sub(1).map(|left| *credit = left).is_some();
        match fate {
            Some(Fate::Lost) => true,
            _ if cut_off && self.relaunches => true,
            Some(Fate::Failed) if self.retries < self.retry_limit * (1 + self.requests) => {
                self.retries += 1;
                true
            }
            Some(Fate::Killed) if spend(&mut self.suspensions) => true,
            _ => {
                (fate != Some(Fate::Succeeded) || cut_off || self.always) && spend(&mut self.resumes)
                    || spend(&mut self.edits)
            }
        }
    }
}

impl Audit {
    fn execution(&mut self, task_id: &str) -> &mut Execution {
        let mut all = self.jobs.values_mut().flat_map(|job| &mut job.steps).flat_map(|step| &mut step.executions);
        all.find(|execution| execution.task_id == task_id).unwrap()
    }

    /// Returns how the task will end if it is left alone.
    pub fn started(&mut self, launch: &TaskLaunch) -> Fate {
        let task_id = launch.task.task_id.clone();
        assert!(self.task_ids.insert(task_id.clone()), "the task id {task_id} was used twice");
        let [_, uid, step] = launch.name.split('/').collect::<Vec<_>>()[..] else {
            panic!("a task named {}", launch.name)
        };
        let (job, index) = (self.jobs.get_mut(uid).unwrap(), step[1..].parse::<usize>().unwrap());
        let volume = launch.volume.as_ref().map(|volume| match volume {
            VolumeUse::New(id, _) => id.clone(),
            VolumeUse::Existing(holding) => holding.id.clone(),
        });
        for step in &job.steps {
            let may_overlap = |execution: &Execution| execution.cut_off && (step.relaunches || job.asked_to_resume);
            assert!(
                step.executions.iter().all(|e| e.fate.is_some() || may_overlap(e)),
                "{task_id} started while another ran: {job:#?}"
            );
            let stranded = |e: &Execution| {
                !e.cut_off && e.volume != volume && e.volume.as_ref().is_some_and(|id| !self.destroyed.contains(id))
            };
            assert!(!step.executions.iter().any(stranded), "{task_id} did not get the job's workspace: {job:#?}");
        }
        let in_order = job.steps[..index].iter().all(|step| step.succeeded().is_some());
        assert!(
            in_order || job.steps[index].always && !job.steps[0].executions.is_empty(),
            "{task_id} ran out of order: {job:#?}"
        );
        assert!(job.steps[index].may_run(), "{task_id} ran again, which nothing allowed: {job:#?}");
        let step = &mut job.steps[index];
        let edition = launch.program.0.argv.last().unwrap().clone();
        step.executions.push(Execution { task_id, edition, fate: None, cut_off: false, volume });
        if step.executions.len() <= step.failures { Fate::Failed } else { Fate::Succeeded }
    }

    pub fn ended(&mut self, task_id: &str, fate: Fate) {
        self.execution(task_id).fate = Some(fate);
    }

    pub fn cut_off(&mut self, task_id: &str) {
        self.execution(task_id).cut_off = true;
    }

    pub fn destroyed(&mut self, id: &VolumeId) {
        let job = self.jobs.get(&id.uid).unwrap_or_else(|| panic!("another installation's volume was destroyed"));
        assert!(job.deleted || job.releases_workspace, "the workspace of {} was destroyed", id.uid);
        let mut users = job.steps.iter().flat_map(|step| &step.executions).filter(|e| e.volume.as_ref() == Some(id));
        assert!(
            job.deleted || users.all(|e| e.fate.is_some() || e.cut_off),
            "the workspace of {} was destroyed in use",
            id.uid
        );
        self.destroyed.insert(id.clone());
    }

    /// The stored result must be the true one, for the spec as it stands.
    pub fn check_result(&self, uid: &str, status: &JobStatus) {
        let job = &self.jobs[uid];
        if status.phase == Some(JobPhase::Succeeded) {
            let current = |step: &Step| {
                step.succeeded().is_some_and(|e| job.releases_workspace || e.edition == step.edition.to_string())
            };
            assert!(job.steps.iter().all(current), "{uid} succeeded without its work being done: {job:#?}");
        } else {
            let spent = |step: &Step| {
                step.executions.iter().filter(|e| e.fate == Some(Fate::Failed)).count() > step.retry_limit as usize
            };
            assert!(job.steps.iter().any(spent), "{uid} failed with retries left: {job:#?}\n{status:#?}");
        }
    }
}
