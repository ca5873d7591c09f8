//! The folder that Mesos gives a task on its agent.

use super::hidden::Hidden;
use gpujob_contract::sandbox::LOG_FILE;
pub use gpujob_contract::sandbox::{OWN_FOLDER, WORKSPACE_MOUNT};

/// Output files in a sandbox. A task under gpujob's executor has its output in `LOG_FILE`, and a step that runs its
/// image's entrypoint in the `MESOS_` files. The wrapper script of earlier releases wrote the `OWN_` files besides.
pub const MESOS_STDOUT: &str = "stdout";
pub const MESOS_STDERR: &str = "stderr";
pub const OWN_STDERR: &str = ".gpujob.task/stderr";
pub const OWN_BOTH: &str = ".gpujob.task/both";
pub const OUTPUT_FILES: [&str; 5] = [LOG_FILE, MESOS_STDOUT, MESOS_STDERR, OWN_STDERR, OWN_BOTH];

/// The last bytes of each of a task's output files, or `None` for a file that does not exist.
#[derive(Clone, Debug, Default)]
pub struct Logs {
    /// What the step wrote to stderr, from the executor's log or from the copy that an earlier release kept.
    pub own_stderr: Option<Log>,
    /// The same for stdout. An earlier release's copy has the lines of stderr too.
    pub own_stdout: Option<Log>,
    pub mesos_stdout: Option<Log>,
    pub mesos_stderr: Option<Log>,
}

#[derive(Clone, Debug)]
pub struct Log {
    pub bytes: Hidden<Vec<u8>>,
    /// `bytes` is the whole file.
    pub from_start: bool,
}

/// How much a task that runs its image's entrypoint has written. The task is silent while this does not change.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Activity {
    pub output_bytes: u64,
}

/// A plain file that an agent has listed.
#[derive(Clone, Debug, PartialEq)]
pub struct FoundFile {
    /// Relative to the folder that was searched.
    pub path: String,
    pub size: u64,
    /// In Unix time.
    pub modified: i64,
    pub is_executable: bool,
}
