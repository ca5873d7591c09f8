//! What really ran, held against what the users asked for. It never looks at the engine's own account.

use std::collections::{BTreeMap, BTreeSet};

use crate::api::{JobPhase, JobStatus};
use crate::engine::ids::{VolumeId, parse_task_id};
use crate::engine::io::TaskLaunch;
use crate::engine::resources::{Amounts, Kind};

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
    agent_id: String,
    gpus: u64,
    devices: Vec<String>,
    /// Ranks that were launched together share it.
    group: u64,
}

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub enum Form {
    #[default]
    Single,
    Array,
    Nodes,
}

/// A step, or one index or rank of it.
#[derive(Debug, Default)]
pub struct Step {
    pub position: usize,
    pub form: Form,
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
    pub gpu_quota: Option<u64>,
    task_ids: BTreeSet<String>,
    destroyed: BTreeSet<VolumeId>,
}

impl Step {
    pub fn new(position: usize, form: Form, always: bool, relaunches: bool, retry_limit: u32, failures: usize) -> Self {
        Self { position, form, always, relaunches, retry_limit, failures, ..Self::default() }
    }

    fn failed(&self) -> usize {
        self.executions.iter().filter(|execution| execution.fate == Some(Fate::Failed)).count()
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
        let name: Vec<&str> = launch.name.split('/').collect();
        let (position, index) =
            (name[2][1..].parse::<usize>().unwrap(), name.get(3).map_or(0, |index| index.parse::<usize>().unwrap()));
        let program = &launch.program.0;
        let devices = program.environment.iter().find(|(name, _)| name == "CUDA_VISIBLE_DEVICES");
        let execution = Execution {
            group: parse_task_id(&task_id).unwrap().1.wrapping_sub(index as u64),
            task_id: task_id.clone(),
            edition: program.argv.last().unwrap().clone(),
            fate: None,
            cut_off: false,
            volume: launch.volume.as_ref().map(|volume| volume.id().clone()),
            agent_id: launch.task.agent_id.clone(),
            gpus: Amounts::of(&launch.pieces)[Kind::Gpu] / 1000,
            devices: devices.iter().flat_map(|(_, list)| list.split_terminator(',')).map(Into::into).collect(),
        };
        assert!(devices.is_none() || execution.devices.len() as u64 == execution.gpus);
        self.check_sharing(&execution);

        let job = self.jobs.get_mut(name[1]).unwrap();
        let lane = job.steps.iter().position(|step| step.position == position).unwrap() + index;
        for (other, step) in job.steps.iter().enumerate() {
            let is_sibling = |e: &Execution| {
                step.position == position
                    && other != lane
                    && (step.form == Form::Array && e.edition == execution.edition || e.group == execution.group)
            };
            let may_overlap = |e: &Execution| is_sibling(e) || e.cut_off && (step.relaunches || job.asked_to_resume);
            assert!(
                step.executions.iter().all(|e| e.fate.is_some() || may_overlap(e)),
                "{task_id} started while another ran: {job:#?}"
            );
            let stranded = |e: &Execution| {
                !e.cut_off
                    && e.volume != execution.volume
                    && e.volume.as_ref().is_some_and(|id| !self.destroyed.contains(id))
            };
            assert!(!step.executions.iter().any(stranded), "{task_id} did not get the job's workspace: {job:#?}");
        }
        let in_order = job.steps.iter().filter(|step| step.position < position).all(|step| step.succeeded().is_some());
        assert!(in_order || job.steps[lane].always, "{task_id} ran out of order: {job:#?}");
        let last_group = job.steps[lane].executions.last().map(|last| last.group);
        let did_its_part = |peer: &Step| {
            peer.executions.iter().any(|e| Some(e.group) == last_group && e.fate == Some(Fate::Succeeded) && !e.cut_off)
        };
        let peer_fell_short =
            job.steps.iter().any(|peer| peer.position == position && peer.form == Form::Nodes && !did_its_part(peer));
        assert!(peer_fell_short || job.steps[lane].may_run(), "{task_id} ran again, which nothing allowed: {job:#?}");
        let step = &mut job.steps[lane];
        step.executions.push(execution);
        if step.executions.len() <= step.failures { Fate::Failed } else { Fate::Succeeded }
    }

    fn check_sharing(&self, new: &Execution) {
        let mut held = new.gpus;
        for job in self.jobs.values() {
            for other in job.steps.iter().flat_map(|step| &step.executions).filter(|other| other.fate.is_none()) {
                let shared =
                    other.agent_id == new.agent_id && other.devices.iter().any(|device| new.devices.contains(device));
                assert!(!shared, "two tasks share a GPU: {other:?} and {new:?}");
                // What was given up on or deleted by force is in no status, and so in no quota.
                held += if job.deleted || other.cut_off { 0 } else { other.gpus };
            }
        }
        assert!(new.gpus == 0 || self.gpu_quota.is_none_or(|quota| held <= quota), "{new:?} exceeds the quota");
    }

    /// All that the engine asked for at one moment must hold every rank of a step, on different agents, or none.
    pub fn check_ranks(&self, launches: &[&TaskLaunch]) {
        for launch in
            launches.iter().filter(|launch| launch.program.0.environment.iter().any(|(name, _)| name == "NODE_RANK"))
        {
            let step = |launch: &TaskLaunch| launch.name.rsplit_once('/').unwrap().0.to_owned();
            let agents: BTreeSet<_> =
                launches.iter().filter(|other| step(other) == step(launch)).map(|other| &other.task.agent_id).collect();
            assert_eq!(agents.len(), 2, "{} was launched without its peer", launch.name);
        }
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
            let peers =
                |step: &Step| job.steps.iter().filter(|peer| peer.position == step.position).map(Step::failed).sum();
            let spent = |step: &Step| {
                (if step.form == Form::Nodes { peers(step) } else { step.failed() }) > step.retry_limit as usize
            };
            assert!(job.steps.iter().any(spent), "{uid} failed with retries left: {job:#?}\n{status:#?}");
        }
    }
}
