//! Reads and follows the output of a job's tasks. Each module uses only those listed before it.
//!
//! - `selection` picks the tasks that a user means.
//! - `file` reaches a task's files, reads one as it grows, and notices gaps.
//! - `task` chooses a task's files for a `Form`, and hands what is new in them to the caller as `Output`.
//! - `follower` reads many tasks, takes up new ones as they are launched, and waits out an agent's outage.
//! - `read` polls the job's status and drives a follower to the end.
//!
//! `gpujob logs` calls `read`. `gpujob run` has its own watch, and so drives a `Follower`. The dashboard shows one
//! task, and so drives a `TaskOutput`. To pick tasks in a new way, extend `Selection`. To show them in a new way, add a
//! `Form`.
//!
//! The bytes come from `access::logs`, through the server or directly. Only a new source of bytes changes that file.

mod file;
mod follower;
mod read;
mod selection;
mod task;

pub use file::JobOutput;
pub use follower::Follower;
pub use read::{Request, read};
pub use selection::Selection;
pub use task::{Form, Outcome, Output, Streams, TaskOutput};
