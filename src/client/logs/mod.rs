//! Reads and follows the output of a job's tasks. Each part uses only those above it.
//!
//! - `job` is the job whose output is read, and the way to its tasks' files.
//! - `selection` picks the tasks that a user means.
//! - `file` reads one file as it grows, and notices gaps.
//! - `task` chooses a task's files for a `Form`, and hands what is new in them to the caller as `Output`.
//! - `follower` reads many tasks, takes up new ones as they are launched, and waits out an agent's outage.
//! - `read` polls the job's status and drives a follower to the end.
//!
//! `gpujob logs` calls `read`. `gpujob run` has its own watch, and so drives a `Follower`. The dashboard shows one task,
//! and so drives a `TaskOutput`. A new way to pick tasks is a field of `Selection`, and a new way to show them a `Form`.

mod file;
mod follower;
mod job;
mod read;
mod selection;
mod task;

pub use follower::Follower;
pub use job::JobOutput;
pub use read::{Request, read};
pub use selection::Selection;
pub use task::{Form, Outcome, Output, Streams, TaskOutput};
