//! The values that the engine's parts exchange. The parts do not know each other: `Engine` carries these between them.

use std::cmp::Reverse;
use std::collections::BTreeSet;
use std::net::IpAddr;
use std::time::Duration;

use gpujob_core::api::{JobPhase, JobStatus, Reason, TaskRecord};
use gpujob_core::engine_io::{Effect, ReadPurpose};
use gpujob_core::model::amounts::Amounts;
use gpujob_core::model::demand::{Demand, Shape};
use gpujob_core::model::gpu::{GpuFault, GpuVendor};
use gpujob_core::model::ids::{AgentId, JobRef, JobUid, READER_PREFIX, StepKey, TaskId};
use gpujob_core::model::offer::{CustomPiece, OfferedVolume, Piece};
use gpujob_core::model::references::{ReferenceName, ReferenceNames, References};
use gpujob_core::model::time::{Moment, seconds};

// From a job to the scheduler.

/// Orders the jobs of a namespace. It depends only on the job's own fields, so it is the same across steps and
/// restarts.
#[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct QueuePosition {
    pub namespace: String,
    pub priority: Reverse<i32>,
    pub created: Moment,
    /// Breaks ties, since creation times have only whole seconds. Names follow the order of submission more often than
    /// UIDs.
    pub name: String,
    pub uid: JobUid,
}

impl QueuePosition {
    /// Whether this job only reads a volume's files. Reading must never stop work, so nothing is preempted or reserved
    /// for such a reader, and it is preempted before any other task.
    pub fn is_reader(&self) -> bool {
        self.name.starts_with(READER_PREFIX)
    }
}

#[derive(Clone)]
pub struct StepRequest {
    pub step: String,
    pub demand: Demand,
    /// How many times the step wants its demand met. Only an array wants more than one.
    pub count: u32,
    /// Some of an array's indexes are running already.
    pub has_tasks: bool,
    /// The step sets up the job's workspace. A round serves at most one such request for each job.
    pub is_exclusive: bool,
    /// When the step joined the queue, according to status.
    pub queued: Moment,
    /// How long the step's own GPUs had been idle, if they were reclaimed since its last success. Otherwise zero.
    pub reclaimed_after: Duration,
}

#[derive(Clone, Default)]
pub struct Usage {
    pub tasks: Vec<LiveTask>,
    pub amounts: Amounts,
    pub devices: Vec<Device>,
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct LiveTask {
    /// The number at the end of the task's id.
    pub launch: u64,
    /// The position of the task's step, or `None` if an edit has removed that step.
    pub step: Option<usize>,
    /// The task is a member of a gang, which can only be stopped whole.
    pub is_rank: bool,
    pub agent_id: AgentId,
    pub amounts: Amounts,
    pub launched: Moment,
    /// When the task's command started, or until then when the task was launched.
    pub began: Moment,
    pub timeout: Option<Duration>,
    pub grace: Duration,
    pub is_stopping: bool,
    /// The task is being stopped to make room for another step.
    pub is_preempted: bool,
    pub is_preemptible: bool,
    /// The task was let onto a reserved agent only because it is preemptible.
    pub borrows_room: bool,
    /// Set if the task may be reclaimed for its idle GPUs, or is being reclaimed.
    pub idle: Option<Box<IdleTask>>,
}

#[derive(Clone, Debug, PartialEq)]
pub struct IdleTask {
    /// The name of the task's step.
    pub step: String,
    /// Rounded down, by less than half. For a member of a gang, this is about all of the gang's GPUs.
    pub idle_for: Duration,
}

impl LiveTask {
    /// Gives `None` if nothing limits the task's time.
    pub fn latest_end(&self, now: Moment) -> Option<Moment> {
        let by_limit = self.timeout.map(|timeout| self.began + timeout + self.grace);
        let by_stop = self.is_stopping.then(|| now + self.grace);
        by_limit.into_iter().chain(by_stop).min()
    }
}

/// One GPU of an agent that lets every task open all of its GPUs.
#[derive(Clone)]
pub struct Device {
    pub agent_id: AgentId,
    pub index: u32,
}

/// What a job holds and wants by its stored status, for a forecast.
pub struct Standing {
    pub position: QueuePosition,
    pub usage: Usage,
    pub steps: Vec<ReadyStep>,
}

pub struct ReadyStep {
    pub position: usize,
    /// The request's count is 0 for an array that already runs as many indexes as it may.
    pub request: StepRequest,
    /// How many of an array's indexes can start only as others end.
    pub later_indexes: u32,
}

/// The steps that follow a quick step. Offers are kept for them, because getting new offers takes longer than the step.
pub struct ImminentSteps {
    pub next: Shape,
    pub count: usize,
}

impl ImminentSteps {
    /// A step counts as quick if it took less than this. Offers are kept for the same length of time.
    pub const WITHIN: Duration = seconds(1);
}

// From the scheduler to a job.

/// Names one of the offers of a round, for as long as that round lasts.
pub type OfferIndex = usize;

/// What one task is given.
pub struct Grant {
    pub offer: OfferIndex,
    pub agent_id: AgentId,
    pub host: String,
    pub agent_address: String,
    pub ip: Option<IpAddr>,
    pub pieces: Vec<Piece>,
    pub custom_pieces: Vec<CustomPiece>,
    pub volume: Option<VolumeGrant>,
    /// The task's GPU indexes, on an agent that lets every task open all GPUs.
    pub devices: Option<Vec<u32>>,
    pub gpu_vendor: Option<GpuVendor>,
    pub skips_gpu_checks: bool,
    /// The agent is reserved for another step, for which the task may be preempted.
    pub borrows_room: bool,
}

/// Tells a job to stop one task, or one gang, to make room.
#[derive(Debug, PartialEq)]
pub struct Preemption {
    pub job: JobUid,
    pub launches: Vec<u64>,
    pub cause: PreemptionCause,
}

#[derive(Clone, Debug, PartialEq)]
pub enum PreemptionCause {
    UrgentJob,
    Guarantee,
    /// Names the job with the higher priority, which is in the same namespace.
    Priority(String),
    Reservation,
    /// The task is reclaimed, whether or not it is preemptible.
    IdleGpus,
}

pub enum VolumeGrant {
    Existing(OfferedVolume),
    /// The disk from which to make the volume.
    New(Piece),
}

/// The start times that reservations have promised to their steps.
pub trait ReservationTimes {
    /// Whether a reserved step would start later if the task ran until `end`. `None` stands for no limit.
    fn would_break(&self, task: &TaskRecord, end: Option<Moment>, now: Moment) -> bool;
}

/// Why a step gets no offer.
#[derive(Clone, Debug)]
pub struct Wait {
    pub reason: Reason,
    /// The rest of a sentence that starts with the step's name, such as "waits: ...".
    pub detail: String,
}

impl Wait {
    pub fn new(reason: Reason, detail: impl Into<String>) -> Self {
        Self { reason, detail: detail.into() }
    }
}

pub struct Explanation {
    /// `None` when an offer should be on its way.
    pub wait: Option<Wait>,
    /// The step has been given an explanation for this demand before.
    pub is_repeat: bool,
    pub reserved_agents: Vec<AgentId>,
}

/// What an explanation did to the step's message.
#[derive(PartialEq)]
pub enum Explained {
    No,
    AsBefore,
    Anew,
}

// Between a job and `offers`.

/// Refers to a launch that a job has recorded and not yet sent. `Offers` keeps the launch's offer meanwhile.
pub struct PendingLaunch {
    pub key: StepKey,
    pub task_id: TaskId,
    pub offer: OfferIndex,
    /// The launch may be sent only together with the gang's other launches.
    pub is_gang: bool,
    pub queued: Moment,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum LaunchState {
    /// The launch is not stored yet, or its Secrets are still being read.
    Waiting,
    Ready,
    Withdrawn,
}

// Between a job and `references`.

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct ReadTicket {
    pub job: JobUid,
    pub number: u64,
}

pub struct ReadRequest {
    pub ticket: ReadTicket,
    pub namespace: String,
    pub wanted: Wanted,
}

pub enum Wanted {
    /// The objects' contents, from reads that begin after this request.
    Contents { names: ReferenceNames, purpose: ReadPurpose },
    /// An answer as soon as the object differs from `from`.
    Change { name: ReferenceName, from: Sighting },
}

/// What a read has shown of an object.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Sighting {
    Absent,
    Version(String),
    Unreadable(String),
}

pub enum ReadAnswer {
    Contents(References),
    Unreadable {
        name: ReferenceName,
        why: String,
    },
    /// The objects together are larger than `MAX_REFERENCED_BYTES`.
    TooLarge,
    Changed,
}

// From a job to the other parts.

/// What a job says of a task that Mesos reports as running.
pub enum Ownership {
    Live,
    /// The stored status shows that the job is done with the task.
    Disowned,
    /// The stored status cannot be read, or does not yet show the task's end.
    Undecided,
}

/// The GPUs that one task has held, for the history.
pub struct GpuTime {
    pub namespace: String,
    pub agent_id: AgentId,
    pub gpus: u64,
    pub from: Moment,
    pub until: Moment,
}

/// More of one task's time that has been measured. Both numbers are GPUs multiplied by seconds.
pub struct MeasuredTime {
    pub agent_id: AgentId,
    pub measured_seconds: u64,
    pub idle_seconds: u64,
}

/// GPUs multiplied by the seconds for which they were idle, for the history.
pub struct IdleTime {
    pub namespace: String,
    pub agent_id: AgentId,
    pub gpu_seconds: u64,
}

/// When a job needs its next turn because of a sample.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Turn {
    NotNeeded,
    Soon,
    /// The scheduler must not act on what the job has last told it.
    AtOnce,
}

/// What the end of a task says about its agent.
pub struct Evidence {
    pub agent_id: AgentId,
    pub host: String,
    pub launched: Moment,
    pub work: Work,
    pub finding: Finding,
}

#[derive(Clone, Copy, PartialEq)]
pub enum Finding {
    /// The agent may be at fault.
    Failed { has_spent_retry: bool },
    /// The task has succeeded, and so has its step or its index.
    WorkSucceeded,
    /// The task has succeeded, and its gang has other ranks still running.
    RankSucceeded,
}

/// A task has blamed its failure on a GPU of its agent.
pub struct BadGpuReport {
    pub job: JobRef,
    pub agent_id: AgentId,
    pub host: String,
    pub fault: GpuFault,
}

/// A step, or one index of an array. An edit or a new runId changes `edition`, and so makes it different work.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Work {
    pub job: JobRef,
    pub step: String,
    pub index: Option<u32>,
    pub edition: String,
}

/// The agents that the scheduler should keep work away from.
#[derive(Default)]
pub struct BadAgents {
    pub quarantined: BTreeSet<AgentId>,
    /// Agents that have failed several pieces of work in a row, whether or not that work has succeeded elsewhere.
    pub suspect: BTreeSet<AgentId>,
}

#[derive(Clone, Copy)]
pub struct JobView<'a> {
    pub id: &'a JobRef,
    pub owner: Option<&'a JobUid>,
    pub version: u64,
    pub is_deleted: bool,
    /// The job has succeeded or failed under its present spec.
    pub has_ended: bool,
    /// `None` while the job is unreadable.
    pub status: Option<&'a JobStatus>,
    pub stored_phase: Option<JobPhase>,
}

impl JobView<'_> {
    pub fn deletion(&self) -> Effect {
        Effect::Delete { job: self.id.clone(), version: self.version }
    }
}
