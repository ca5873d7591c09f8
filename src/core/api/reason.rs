//! The values of `reason` and `stopReason` in status. They are stored as their names.

use serde_with::{DeserializeFromStr, SerializeDisplay};
use strum::{Display, EnumString};

#[derive(Clone, Debug, PartialEq, Display, EnumString, SerializeDisplay, DeserializeFromStr)]
pub enum Reason {
    // Why a step has not started.
    Queued,
    ClusterBusy,
    NoAgentFits,
    NoAgentMatches,
    NoOffers,
    NoMaster,
    CrdOutdated,
    MissingReference,
    WorkspaceUnavailable,
    QuotaExceeded,
    HeldBack,
    QuotasUnknown,
    SharedUser,
    Starting,
    WaitingForStep,
    WaitingForJob,
    StoreUnavailable,
    ConditionNotMet,
    ConditionFalse,

    // What a launched step is doing.
    Running,
    Stopping,
    Unreachable,
    ReadingOutputs,
    SavingResults,
    BuildingEnvironment,
    Completed,
    Cached,

    // Why the controller stopped a task or a step.
    Suspended,
    Edited,
    PeerEnded,
    Deleted,
    Timeout,
    Hung,
    QueueTimeout,
    DeadlineExceeded,
    Cancelled,
    Preempted,
    Reclaimed,
    Continued,

    // The job's own failures.
    ExitCode,
    Signal,
    Unhealthy,
    OutOfMemory,
    OutOfDisk,
    FetchFailed,
    ImagePullFailed,
    StartTimeout,
    MissingIsolator,
    NoDriver,
    EnvironmentFailed,
    OtherPlatform,
    IndexesFailed,
    LaunchFailed,
    LeftoverProcess,

    // Failures that no retry can fix.
    InvalidSpec,
    InvalidReference,
    UnknownUser,
    TaskInvalid,
    Unauthorized,
    WorkspaceFailed,
    WorkspaceLost,
    ExpressionFailed,
    ArraySizeMismatch,
    OutputMissing,
    OutputInvalid,
    OutputUnavailable,
    ArtifactMissing,
    ArtifactInvalid,
    ArtifactUnavailable,
    OtherJobFailed,

    // Whether a GpuCronJob works. It also uses InvalidSpec.
    Scheduled,
    CreationRefused,

    // How a GpuService is doing. It also uses InvalidSpec and CreationRefused.
    Available,
    Progressing,
    ReplicaFailing,
    ReplicaNotReady,
    PublishFailed,
    // Failures that are not the job's own.
    AgentLost,
    AgentDrained,
    Dropped,
    OutcomeUnknown,
    FrameworkRemoved,
    ExecutorUnavailable,
    ExecutorLost,
    UploadExpired,
    BadGpu,

    /// A reason from a later release. It is kept, so that the job stays readable after a rollback.
    #[strum(default)]
    Other(String),
}

/// Why the controller is stopping a task.
#[derive(Clone, Debug, PartialEq, Display, EnumString, SerializeDisplay, DeserializeFromStr)]
pub enum StopReason {
    Suspended,
    Edited,
    /// Another task of the same attempt has ended it.
    PeerEnded,
    Deleted,
    Timeout,
    Hung,
    DeadlineExceeded,
    Cancelled,
    Preempted,
    /// Its GPUs were idle, and another step was waiting for them.
    Reclaimed,
    /// A reason from a later release.
    #[strum(default)]
    Other(String),
}

/// A task that was stopped ends with the reason for the stop.
impl From<StopReason> for Reason {
    fn from(stop: StopReason) -> Self {
        match stop {
            StopReason::Suspended => Self::Suspended,
            StopReason::Edited => Self::Edited,
            StopReason::PeerEnded => Self::PeerEnded,
            StopReason::Deleted => Self::Deleted,
            StopReason::Timeout => Self::Timeout,
            StopReason::Hung => Self::Hung,
            StopReason::DeadlineExceeded => Self::DeadlineExceeded,
            StopReason::Cancelled => Self::Cancelled,
            StopReason::Preempted => Self::Preempted,
            StopReason::Reclaimed => Self::Reclaimed,
            StopReason::Other(name) => Self::Other(name),
        }
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;
    use crate::api::TaskRecord;

    #[test]
    fn reasons_are_stored_as_their_names_and_unknown_ones_are_kept() {
        for (name, reason, stop_reason) in [
            ("Timeout", Reason::Timeout, StopReason::Timeout),
            ("FromTheFuture", Reason::Other("FromTheFuture".into()), StopReason::Other("FromTheFuture".into())),
        ] {
            let task: TaskRecord = serde_json::from_value(json!({"reason": name, "stopReason": name})).unwrap();
            assert_eq!((&task.reason, &task.stop_reason), (&Some(reason), &Some(stop_reason)));
            assert_eq!([&json!(task)["reason"], &json!(task)["stopReason"]], [name, name]);
        }
    }
}
