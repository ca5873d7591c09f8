//! Everything that enters and leaves the engine.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use super::census::Measurement;
use super::fleet::Stock;
use super::ids::VolumeId;
use super::matching::Attributes;
use super::resources::{Extra, Holding, Offer, Piece, Pool};
use super::time::Moment;
use crate::api::{CronStatus, Fetch, GpuCronJobSpec, GpuJobSpec, GpuQuotaSpec, JobStatus, QuotaStatus, Volume};

#[derive(Clone, Debug)]
pub enum Input {
    JobSeen(Box<JobObject>),
    JobReread(Box<JobObject>),
    JobRemoved {
        uid: String,
    },
    /// A full list has ended. Jobs that it lacked are gone.
    JobsListed {
        uids: BTreeSet<String>,
    },
    /// The job as it stands after a write, or after a conflict refused it.
    Written {
        uid: String,
        result: Result<Box<JobObject>, WriteError>,
    },
    /// All of them, whenever any changes.
    Quotas(Result<Vec<QuotaObject>, String>),
    /// Likewise.
    CronJobs(Vec<CronObject>),
    CreationRefused {
        cron_uid: String,
        why: String,
    },
    CrdChecked {
        missing_fields: Vec<String>,
    },
    ReferencesRead {
        uid: String,
        request: u64,
        result: Result<Found, String>,
    },
    LogRead {
        uid: String,
        task_id: String,
        logs: Result<Logs, String>,
        secrets: Result<Found, String>,
    },
    /// A live read found no job with this UID.
    OwnerGone {
        uid: String,
    },
    Connected {
        framework_id: String,
        installation: String,
    },
    Disconnected {
        why: String,
    },
    Offers(Vec<Offer>),
    Rescinded {
        offer_id: String,
    },
    Update(Update),
    /// `None` when the operator API cannot be read.
    AgentsListed(Option<Vec<AgentReport>>),
}

#[derive(Clone, Debug)]
pub enum Effect {
    /// Must be refused unless the job is still at `version`. Answered by `Written`.
    Write {
        job: JobRef,
        version: u64,
        change: Change,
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
    ReadReferences {
        job: JobRef,
        request: u64,
        wanted: Wanted,
    },
    ReadLog {
        job: JobRef,
        task_id: String,
        framework_id: String,
        address: String,
        secrets: Wanted,
    },
    CheckOwner {
        namespace: String,
        uid: String,
    },
    ListAgents,
    /// Must be refused unless the job is still at `version`.
    Delete {
        job: JobRef,
        version: u64,
    },
    CreateJob {
        cron: JobRef,
        name: String,
        template: serde_json::Value,
    },
    ReportCron {
        cron: JobRef,
        status: CronStatus,
    },
    NotifyCron {
        cron: JobRef,
        notice: Notice,
    },
    Measure(Measurement),
    ReportQuota {
        namespace: String,
        name: String,
        status: QuotaStatus,
    },
    /// Must reach Mesos in order, though acknowledgements need not, and answers may overtake each other. A call of
    /// unknown fate must end the connection.
    Call(Call),
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct JobRef {
    pub uid: String,
    pub namespace: String,
    pub name: String,
}

#[derive(Clone, Debug)]
pub struct JobObject {
    pub job: JobRef,
    pub version: u64,
    pub generation: i64,
    pub created: Moment,
    pub deleted: Option<Moment>,
    pub finalizers: Vec<String>,
    /// The UID of the GpuCronJob that made it.
    pub owner: Option<String>,
    pub healthy_when_running: bool,
    pub spec: Result<GpuJobSpec, String>,
    pub status: Result<JobStatus, String>,
}

impl JobObject {
    /// Under its present spec.
    pub fn has_ended(&self) -> bool {
        self.status.as_ref().is_ok_and(|status| status.is_finished() && status.observed_generation == self.generation)
    }
}

#[derive(Clone, Debug)]
pub struct QuotaObject {
    pub namespace: String,
    pub name: String,
    pub spec: Result<GpuQuotaSpec, String>,
    pub status: Option<QuotaStatus>,
}

#[derive(Clone, Debug)]
pub struct CronObject {
    pub id: JobRef,
    pub generation: i64,
    pub created: Moment,
    pub deleted: bool,
    pub spec: Result<GpuCronJobSpec, String>,
    /// As written, so that a field which this controller does not know fails the job instead of being dropped.
    pub template: serde_json::Value,
    pub status: CronStatus,
}

#[derive(Clone, Debug)]
pub enum Change {
    Status(Arc<JobStatus>),
    Finalizers(Vec<String>),
}

#[derive(Clone, Debug)]
pub enum WriteError {
    /// The API server would not store it.
    Refused(String),
    /// It may have been stored, or may yet be.
    Unknown,
}

/// A Kubernetes Event.
#[derive(Clone, Debug, PartialEq)]
pub struct Notice {
    pub warning: bool,
    pub reason: String,
    pub message: String,
}

/// A value that `Debug` does not show.
#[derive(Clone, Default, PartialEq)]
pub struct Hidden<T>(pub T);

impl<T> fmt::Debug for Hidden<T> {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str("<hidden>")
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Store {
    Secret,
    ConfigMap,
}

pub type Wanted = BTreeSet<(Store, String)>;
/// Those of the wanted objects that exist.
pub type Found = BTreeMap<(Store, String), Contents>;

#[derive(Clone, Debug, Default)]
pub struct Contents {
    pub version: String,
    pub data: Hidden<BTreeMap<String, Vec<u8>>>,
}

/// The ends of a task's output files. One that does not exist is `None`.
#[derive(Clone, Debug, Default)]
pub struct Logs {
    /// The wrapper's copy of what the step wrote to stderr.
    pub own_stderr: Option<Log>,
    /// The wrapper's copy of both streams. Lines written at nearly the same time can swap places between them.
    pub own_both: Option<Log>,
    pub mesos_stdout: Option<Log>,
    pub mesos_stderr: Option<Log>,
}

/// The end of one file.
#[derive(Clone, Debug)]
pub struct Log {
    pub bytes: Hidden<Vec<u8>>,
    pub from_start: bool,
}

/// What one role can use of one agent.
#[derive(Clone, Debug)]
pub struct AgentReport {
    pub pool: Pool,
    /// An operator has drained or deactivated it, so it takes no work.
    pub is_drained: bool,
    pub total: Stock,
    pub free: Stock,
    pub installed_gpus: u64,
    pub attributes: Arc<Attributes>,
    pub volumes: Vec<VolumeId>,
}

#[derive(Clone, Debug, PartialEq)]
pub struct TaskAddress {
    pub task_id: String,
    pub agent_id: String,
}

#[derive(Clone, Debug)]
pub struct Update {
    pub task: TaskAddress,
    pub state: MesosState,
    pub cause: Cause,
    pub message: Hidden<String>,
    pub at: Option<Moment>,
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
    /// Also a task whose agent the master does not know.
    Unreachable,
}

impl MesosState {
    pub fn is_terminal(self) -> bool {
        !matches!(self, Self::Starting | Self::Running | Self::Unreachable)
    }
}

/// Mesos's reasons, as far as they change a decision.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Cause {
    /// No reason given: the command itself ended.
    Command,
    /// The master repeats a state whose own update, with the details, is still to be acknowledged.
    Echo,
    /// The task is not known to its agent.
    NotKnown,
    InvalidOffers,
    Memory,
    Disk,
    WorkspaceDisk,
    LaunchFailed,
    RegistrationTimeout,
    Draining,
    Unauthorized,
    Other,
}

#[derive(Clone, Debug)]
pub enum Call {
    /// With nothing to launch or release, this declines. Mesos withholds what is left over for `refuse`.
    Answer {
        offer_ids: Vec<String>,
        launches: Vec<TaskLaunch>,
        releases: Vec<Holding>,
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
    pub fn decline(offer_ids: Vec<String>, refuse: Duration) -> Self {
        Self::Answer { offer_ids, launches: Vec::new(), releases: Vec::new(), refuse }
    }
}

#[derive(Clone, Debug)]
pub struct TaskLaunch {
    pub task: TaskAddress,
    pub name: String,
    pub attempt: u32,
    pub pieces: Vec<Piece>,
    pub extras: Vec<Extra>,
    pub volume: Option<VolumeUse>,
    pub program: Hidden<Program>,
}

#[derive(Clone, Debug)]
pub enum VolumeUse {
    Existing(Holding),
    New(VolumeId, Piece),
}

impl VolumeUse {
    pub fn id(&self) -> &VolumeId {
        let (Self::Existing(Holding { id, .. }) | Self::New(id, _)) = self;
        id
    }
}

/// What runs in a task, and around it.
#[derive(Clone, Debug, Default)]
pub struct Program {
    /// With `entrypoint`, only the arguments for the image's own program.
    pub argv: Vec<String>,
    pub entrypoint: bool,
    pub environment: Vec<(String, String)>,
    pub user: String,
    pub grace: Duration,
    pub image: Option<Image>,
    pub fetch: Vec<Fetch>,
    pub mounts: Vec<Volume>,
    pub shared_memory_mib: Option<u64>,
}

#[derive(Clone, Debug)]
pub struct Image {
    pub name: String,
    /// The registry is asked even if the agent has an image of this name.
    pub always_pull: bool,
    pub docker_config: Option<Vec<u8>>,
}
