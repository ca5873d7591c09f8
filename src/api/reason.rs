//! The values of `reason` in status. They are stored as text, so that a later release can add one.

// Why a step has not started.
pub const QUEUED: &str = "Queued";
pub const CLUSTER_BUSY: &str = "ClusterBusy";
pub const NO_AGENT_FITS: &str = "NoAgentFits";
pub const NO_AGENT_MATCHES: &str = "NoAgentMatches";
pub const NO_OFFERS: &str = "NoOffers";
pub const NO_MASTER: &str = "NoMaster";
pub const CRD_OUTDATED: &str = "CrdOutdated";
pub const MISSING_REFERENCE: &str = "MissingReference";
pub const WORKSPACE_UNAVAILABLE: &str = "WorkspaceUnavailable";
pub const QUOTA_EXCEEDED: &str = "QuotaExceeded";
pub const HELD_BACK: &str = "HeldBack";
pub const QUOTAS_UNKNOWN: &str = "QuotasUnknown";
pub const STARTING: &str = "Starting";
pub const CONDITION_NOT_MET: &str = "ConditionNotMet";

// What a launched step is doing.
pub const RUNNING: &str = "Running";
pub const STOPPING: &str = "Stopping";
pub const UNREACHABLE: &str = "Unreachable";
pub const COMPLETED: &str = "Completed";

// Why the controller stopped a task or a step.
pub const SUSPENDED: &str = "Suspended";
pub const EDITED: &str = "Edited";
pub const PEER_ENDED: &str = "PeerEnded";
pub const DELETED: &str = "Deleted";
pub const TIMEOUT: &str = "Timeout";
pub const QUEUE_TIMEOUT: &str = "QueueTimeout";
pub const DEADLINE_EXCEEDED: &str = "DeadlineExceeded";

// The job's own failures.
pub const EXIT_CODE: &str = "ExitCode";
pub const SIGNAL: &str = "Signal";
pub const OUT_OF_MEMORY: &str = "OutOfMemory";
pub const OUT_OF_DISK: &str = "OutOfDisk";
pub const FETCH_FAILED: &str = "FetchFailed";
pub const IMAGE_PULL_FAILED: &str = "ImagePullFailed";
pub const START_TIMEOUT: &str = "StartTimeout";
pub const MISSING_ISOLATOR: &str = "MissingIsolator";
pub const INDEXES_FAILED: &str = "IndexesFailed";
pub const LAUNCH_FAILED: &str = "LaunchFailed";

// What no retry can mend.
pub const INVALID_SPEC: &str = "InvalidSpec";
pub const INVALID_REFERENCE: &str = "InvalidReference";
pub const UNKNOWN_USER: &str = "UnknownUser";
pub const TASK_INVALID: &str = "TaskInvalid";
pub const UNAUTHORIZED: &str = "Unauthorized";
pub const WORKSPACE_FAILED: &str = "WorkspaceFailed";
pub const WORKSPACE_LOST: &str = "WorkspaceLost";

// Whether a GpuCronJob works. It also uses INVALID_SPEC.
pub const SCHEDULED: &str = "Scheduled";
pub const CREATION_REFUSED: &str = "CreationRefused";

// Failures that are not the job's own.
pub const AGENT_LOST: &str = "AgentLost";
pub const AGENT_DRAINED: &str = "AgentDrained";
pub const DROPPED: &str = "Dropped";
pub const OUTCOME_UNKNOWN: &str = "OutcomeUnknown";
pub const FRAMEWORK_REMOVED: &str = "FrameworkRemoved";
