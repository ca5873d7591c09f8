//! The names that the executor uses in a task's sandbox. Commands of later releases read these, so they never change.

/// The executor's own files are all in this folder.
pub const OWN_FOLDER: &str = ".gpujob.task";
/// The step's stdout and stderr, in the format of `log.rs`.
pub const LOG_FILE: &str = ".gpujob.task/log";
/// The only line in Mesos's `stdout`, for whoever opens that on Mesos's own pages or with an earlier release's commands.
pub const NOTE_IN_MESOS_STDOUT: &str =
    "gpujob: read this task's output with `gpujob logs`, of the controller's release";
/// `$GPUJOB_OUTPUTS`
pub const OUTPUTS_FOLDER: &str = ".gpujob.task/outputs";
/// Mesos saves a download here if the sandbox uses the download's name for something else.
pub const DOWNLOADS_FOLDER: &str = ".gpujob.task/downloads";
/// What the task's GPUs are doing, as `gpu::LiveGpus`.
pub const GPUS_FILE: &str = ".gpujob.task/gpus";
/// While the step runs, this is a link to the executor's program.
pub const EXECUTOR_LINK: &str = ".gpujob.task/executor";

/// The task's own folder, which has only what the job put there. It is the working directory of a step without a
/// workspace, and every step's `$MESOS_SANDBOX`.
pub const WORK_FOLDER: &str = "gpujob-work";
/// The files that gpujob itself puts in a working directory have names that start like this.
pub const OWN_NAME_PREFIX: &str = ".gpujob-";
/// The Python package adds this folder to an upload, with a function and its calls.
pub const CALLS_FOLDER: &str = ".gpujob-calls";
/// A file of this folder that is named `FIRST-LAST` is unpacked only for those indexes of an array.
pub const CALLS_OF_INDEXES_FOLDER: &str = ".gpujob-calls/indexes";
/// Python's cache of bytecode, which is never saved or lent.
pub const BYTECODE_FOLDER: &str = "__pycache__";
/// Where a workspace is mounted.
pub const WORKSPACE_MOUNT: &str = "gpujob-workspace";
/// Holds the mounts that a workspace links to.
pub const LINKED_MOUNTS: &str = "gpujob-mounts";

/// Where the executor's program is fetched to, or mounted if the task has an image.
pub const EXECUTOR_FILE: &str = ".gpujob.executor";
/// Where an upload in a folder is mounted if the task has an image.
pub const UPLOAD_MOUNT: &str = ".gpujob.upload";
/// The same for the ticket of each used artifact, followed by a dash and a number.
pub const ARTIFACT_MOUNT: &str = ".gpujob.artifact";
/// The same for the ticket of each Python environment.
pub const ENVIRONMENT_MOUNT: &str = ".gpujob.environment";
/// Where the agent's folder for Python environments is mounted if the task has an image.
pub const PYTHON_CACHE_MOUNT: &str = ".gpujob.python";
/// Where Mesos mounts the sandbox in an image, unless the agent has another `--sandbox_directory`.
pub const SANDBOX_IN_IMAGE: &str = "/mnt/mesos/sandbox";

/// As the first word of a step's command, this stands for the executor's own program.
pub const EXECUTOR_COMMAND: &str = "gpujob-executor";
