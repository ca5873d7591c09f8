//! Everything that enters and leaves the engine. Where an effect "needs" an input, that input must be sent even if the
//! request fails, since the engine waits for it.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Duration;

use crate::api::{CronStatus, JobStatus, QuotaStatus, Reason, ServiceStatus};
use crate::model::agent::AgentReport;
use crate::model::check::Health;
use crate::model::hidden::Hidden;
use crate::model::history::History;
use crate::model::ids::{JobRef, JobUid, OfferId, TaskAddress, TaskId, VolumeId};
use crate::model::objects::{CronObject, JobObject, Owner, QuotaObject, ServiceObject};
use crate::model::offer::{CustomPiece, Offer, OfferedVolume, Piece};
use crate::model::outputs::Output;
use crate::model::program::Program;
use crate::model::publication::Publication;
use crate::model::references::{Contents, ReferenceName, ReferenceNames, References};
use crate::model::report::{Report, Sample};
use crate::model::sandbox::{Activity, Logs};
use crate::model::store_requests::{StoreAnswer, StoreFailure, StoreRequest};
use crate::model::task::{LaunchedTask, SandboxAddress};
use crate::model::time::Moment;

#[derive(Clone, Debug)]
pub enum Input {
    /// The watch or a list has shown the job.
    JobSeen(Box<JobObject>),
    /// The answer to `Reread`.
    JobReread(Box<JobObject>),
    JobRemoved {
        uid: JobUid,
    },
    /// A list of all jobs is complete. Any job that is not in `uids` is gone.
    JobsListed {
        uids: BTreeSet<JobUid>,
    },
    /// The answer to `Write`: the job as it is stored after the write, or after a conflict refused the write.
    Written {
        uid: JobUid,
        result: Result<Box<JobObject>, WriteError>,
    },
    /// A full list of GpuQuotas, or else why there is none.
    Quotas(Result<Vec<QuotaObject>, String>),
    QuotaSeen(Box<QuotaObject>),
    QuotaRemoved {
        namespace: String,
        name: String,
    },
    /// A full list of GpuCronJobs.
    CronJobs(Vec<CronObject>),
    CronJobSeen(Box<CronObject>),
    CronJobRemoved {
        uid: JobUid,
    },
    /// A full list of GpuServices.
    Services(Vec<ServiceObject>),
    ServiceSeen(Box<ServiceObject>),
    ServiceRemoved {
        uid: JobUid,
    },
    /// The answer to `Publish`.
    Published {
        service_uid: JobUid,
        result: Result<(), String>,
    },
    /// The API server has refused a `CreateJob`.
    CreationRefused {
        owner_uid: JobUid,
        why: String,
    },
    /// The fields that this controller uses and the installed CRD lacks.
    CrdChecked {
        missing_fields: Vec<String>,
    },
    /// The answer to `ReadReference`. The result is `Ok(None)` if the object does not exist.
    ReferenceRead {
        read: ReferenceRead,
        result: Result<Option<Contents>, String>,
    },
    /// The answer to `ReadLog`.
    LogRead {
        uid: JobUid,
        task_id: TaskId,
        logs: Result<Logs, String>,
        secrets: Result<References, String>,
    },
    /// The answer to `ReadOutputs`.
    OutputsRead {
        uid: JobUid,
        found: OutputsFound,
    },
    /// The answer to `ReadActivity`, without the tasks whose sandboxes could not be read.
    ActivityRead {
        uid: JobUid,
        found: BTreeMap<TaskId, Activity>,
    },
    /// The answer to `Archive`. It also succeeds if there was nothing to archive.
    Archived {
        task_id: TaskId,
        result: Result<(), String>,
    },
    /// The answer to `AskStore`.
    StoreAnswered {
        uid: JobUid,
        number: u64,
        result: Result<StoreAnswer, StoreFailure>,
    },
    /// The answer to `CheckOwners`: the API server has no job with any of these UIDs.
    OwnersGone {
        uids: BTreeSet<JobUid>,
    },
    /// A new subscription to Mesos has begun.
    Connected {
        framework_id: String,
        installation: String,
    },
    Disconnected {
        why: String,
    },
    Offers(Vec<Offer>),
    /// Mesos has taken an offer back.
    Rescinded {
        offer_id: OfferId,
    },
    Update(Update),
    /// A running task's executor has sent a sample. The step can forge samples, at any rate.
    Sampled {
        task: TaskAddress,
        sample: Sample,
    },
    /// `None` when the operator API cannot be read.
    AgentsListed(Option<Vec<AgentReport>>),
    /// The answer to `ReadNamespace`.
    NamespaceRead {
        namespace: String,
        created: Result<Moment, String>,
    },
    /// The answer to `LoadHistory`.
    HistoryLoaded(Result<StoredHistory, String>),
    /// The answer to `StoreHistory`, with the new version.
    HistoryStored(Result<String, String>),
    /// The answer to `ListTasks`: the namespace of each job that has a task on the master.
    TasksListed {
        namespaces: Result<BTreeMap<JobUid, String>, String>,
    },
}

#[derive(Clone, Debug)]
pub enum Effect {
    /// Changes the job only if it is still at `version`. `Written` answers.
    Write {
        job: JobRef,
        version: u64,
        change: Change,
        /// A launch cannot be sent until this write is confirmed.
        has_launch: bool,
    },
    /// Sets `status.message` alone, for when the whole status cannot be written.
    Explain {
        job: JobRef,
        message: String,
    },
    Reread {
        job: JobRef,
    },
    Notify {
        job: JobRef,
        notice: Notice,
    },
    /// Needs `ReferenceRead`.
    ReadReference(ReferenceRead),
    /// Reads the end of a task's output, and the Secrets whose values have to be masked in it. Needs `LogRead`.
    ReadLog {
        job: JobRef,
        task_id: TaskId,
        framework_id: String,
        address: String,
        secrets: ReferenceNames,
    },
    /// Reads an ended task's outputs, and the Secrets whose values no output may contain. Needs `OutputsRead`.
    ReadOutputs {
        job: JobRef,
        sandbox: SandboxAddress,
        names: Vec<String>,
        secrets: ReferenceNames,
    },
    /// Reads how much output the running entrypoints of a job have written. Needs `ActivityRead`.
    ReadActivity {
        uid: JobUid,
        sandboxes: Vec<SandboxAddress>,
    },
    /// Copies an ended task's output to the store. Without `known`, the master is asked for the task. Needs `Archived`.
    Archive {
        task_id: TaskId,
        known: Option<Box<LaunchedTask>>,
        /// The task has not succeeded, so no `Save` will come for it, and any changes that it has staged are saved too.
        has_failed: bool,
    },
    /// Needs `StoreAnswered`.
    AskStore(Box<StoreRequest>),
    /// Checks whether the jobs that own some volumes still exist. `OwnersGone` answers, unless the lookup fails.
    CheckOwners {
        namespace: String,
        uids: BTreeSet<JobUid>,
    },
    /// Finds out when the namespace was created. Needs `NamespaceRead`.
    ReadNamespace {
        namespace: String,
    },
    /// Needs `HistoryLoaded`.
    LoadHistory,
    /// Stores `History` only if its ConfigMap is still at the given version. Needs `HistoryStored`.
    StoreHistory(StoredHistory),
    ListAgents,
    ListTasks,
    /// Deletes the job only if it is still at `version`.
    Delete {
        job: JobRef,
        version: u64,
    },
    /// Creates the job for one run of a GpuCronJob, or one replica of a GpuService.
    CreateJob {
        owner: Owner,
        name: String,
        template: serde_json::Value,
    },
    /// Writes a GpuCronJob's status only at `version`, since a late write could erase the record of a run.
    ReportCron {
        cron: JobRef,
        version: u64,
        status: CronStatus,
    },
    /// Writes a GpuService's status only at `version`, since a late write could list a replica that is being stopped.
    ReportService {
        service: JobRef,
        version: u64,
        status: ServiceStatus,
    },
    /// Makes a GpuService's Service and EndpointSlices match `publication`. Needs `Published`.
    Publish {
        service: JobRef,
        publication: Publication,
    },
    NotifyOwner {
        owner: Owner,
        notice: Notice,
    },
    Measure(Measurement),
    /// Tells the operator of a problem that no job's status can show.
    Warn(String),
    ReportQuota {
        namespace: String,
        name: String,
        status: QuotaStatus,
    },
    /// Calls must reach Mesos in order, with three exceptions: answers to offers may overtake each other,
    /// acknowledgements may arrive at any time, and kills and reconciliations may arrive late. If the edge cannot tell
    /// whether a call arrived, it must end the connection.
    Call(Call),
}

#[derive(Clone, Debug, Default)]
pub struct StoredHistory {
    /// `None` if nothing is stored.
    pub version: Option<String>,
    pub history: Box<History>,
}

#[derive(Clone, Debug)]
pub struct OutputsFound {
    pub task_id: TaskId,
    /// The declared outputs that exist, by name. The error says why the sandbox cannot be read.
    pub files: Result<Hidden<BTreeMap<String, Output>>, String>,
    pub secrets: Result<References, String>,
}

/// A read of one Secret, ConfigMap or upload.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct ReferenceRead {
    pub namespace: String,
    pub name: ReferenceName,
    pub purpose: ReadPurpose,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum ReadPurpose {
    /// A step has been granted an offer, and its launch waits for this read.
    Launch,
    /// A step is about to join the queue, which it may do only if all its references exist.
    Check,
    /// Steps are waiting for the object to appear or change.
    Poll,
}

#[derive(Clone, Debug)]
pub enum Change {
    Status(Arc<JobStatus>),
    Finalizers(Vec<String>),
}

#[derive(Clone, Debug)]
pub enum WriteError {
    /// The API server refused the write.
    Refused(String),
    /// The write may have been stored already, or may be stored later.
    Unknown,
}

/// A Kubernetes Event.
#[derive(Clone, Debug, PartialEq)]
pub struct Notice {
    pub warning: bool,
    pub reason: String,
    pub message: String,
}

#[derive(Clone, Debug)]
pub struct Update {
    pub task: TaskAddress,
    pub state: MesosState,
    pub cause: Cause,
    pub message: Hidden<String>,
    pub at: Option<Moment>,
    pub health: Health,
    /// The executor's account of the task's end, which the step can forge. An end has none if Mesos reports the end, or
    /// if the task ran under Mesos's command executor.
    pub report: Option<Hidden<Box<Report>>>,
    /// Present when the agent repeats the update until it is acknowledged.
    pub uuid: Option<Vec<u8>>,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum MesosState {
    Starting,
    Running,
    Finished,
    Failed,
    Killed,
    Error,
    Dropped,
    Lost,
    Gone,
    GoneByOperator,
    /// Includes a task whose agent the master does not know.
    Unreachable,
}

impl MesosState {
    pub fn is_active(self) -> bool {
        matches!(self, Self::Starting | Self::Running)
    }

    pub fn is_terminal(self) -> bool {
        !matches!(self, Self::Starting | Self::Running | Self::Unreachable)
    }
}

/// The reasons that Mesos gives in an update, reduced to those that change a decision.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Cause {
    /// No reason given: the command itself ended.
    Command,
    /// The master is only repeating a task's state. The agent's own, detailed update is not acknowledged yet.
    Echo,
    /// The task is not known to its agent.
    NotKnown,
    InvalidOffers,
    Memory,
    Disk,
    WorkspaceDisk,
    LaunchFailed,
    RegistrationTimeout,
    /// The executor has ended without reporting the task's end. A reboot of the host gives this cause too.
    ExecutorTerminated,
    Draining,
    Unauthorized,
    Other,
}

#[derive(Clone, Debug)]
pub enum Call {
    /// Accepts offers, or declines them if there is nothing to launch or destroy. Mesos withholds the unused resources
    /// for as long as `refuse`.
    Answer {
        offer_ids: Vec<OfferId>,
        launches: Vec<TaskLaunch>,
        /// The volumes to destroy.
        releases: Vec<OfferedVolume>,
        refuse: Duration,
    },
    Acknowledge {
        task: TaskAddress,
        uuid: Vec<u8>,
    },
    Kill {
        task: TaskAddress,
    },
    /// With no tasks, asks about every task of the framework.
    Reconcile(Vec<TaskAddress>),
    Revive,
    Suppress,
}

impl Call {
    pub fn decline(offer_ids: Vec<OfferId>, refuse: Duration) -> Self {
        Self::Answer { offer_ids, launches: Vec::new(), releases: Vec::new(), refuse }
    }
}

#[derive(Clone, Debug)]
pub struct TaskLaunch {
    pub task: TaskAddress,
    pub name: String,
    pub attempt: u32,
    pub pieces: Vec<Piece>,
    pub custom_pieces: Vec<CustomPiece>,
    pub volume: Option<VolumeUse>,
    pub program: Hidden<Program>,
}

#[derive(Clone, Debug)]
pub enum VolumeUse {
    Existing(OfferedVolume),
    New(VolumeId, Piece),
}

impl VolumeUse {
    pub fn id(&self) -> &VolumeId {
        let (Self::Existing(OfferedVolume { id, .. }) | Self::New(id, _)) = self;
        id
    }
}

/// An event for the metrics to count.
#[derive(Clone, Debug)]
pub enum Measurement {
    /// An attempt was sent to Mesos. `latency` runs from its offer's arrival.
    Launched {
        queued: Duration,
        latency: Duration,
    },
    Failed {
        reason: Reason,
    },
    OffersAnswered {
        used: u64,
        unused: u64,
    },
    /// More of a task's time has been measured. Both numbers are GPUs multiplied by seconds.
    GpusMeasured {
        namespace: String,
        measured_seconds: u64,
        idle_seconds: u64,
    },
    /// A task has been stopped for its idle GPUs.
    Reclaimed {
        namespace: String,
    },
}

#[derive(Clone, Default)]
pub struct Gauges {
    pub jobs_by_phase: BTreeMap<String, i64>,
    pub waiting_by_reason: BTreeMap<String, i64>,
    pub gpus_by_namespace: BTreeMap<String, u64>,
    /// The GPUs of the tasks whose GPUs are all idle. It lists only the namespaces with a task that is being measured.
    pub idle_gpus_by_namespace: BTreeMap<String, u64>,
    pub quarantined_agents: usize,
    pub connected: bool,
}

/// The ids under which the jobs' tasks and volumes were made, for restoring a lost ConfigMap of ids.
pub struct Lineage {
    pub framework_id: Option<String>,
    pub installation: Option<String>,
}
