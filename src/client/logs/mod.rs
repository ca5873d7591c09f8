//! Reads and follows the output of a job's tasks. Each module uses only those listed before it.
//!
//! - `selection` picks the tasks that a user means.
//! - `form` names the ways to show output, and the `Output` that a caller gets.
//! - `skips` notes the parts of a file that a tail does not need.
//! - `file` reaches a task's files, and reads a plain one as it grows.
//! - `backwards` finds where a log's tail begins.
//! - `printer` turns a log's records into `Output`.
//! - `log` reads a task's log as it grows, and `plain` reads a task that has no log.
//! - `task` chooses between those two.
//! - `follower` reads many tasks, takes up new ones as they are launched, and waits out an agent's outage.
//! - `read` polls the job's status and drives a follower to the end.
//!
//! `gpujob logs` calls `read`. `gpujob run` has its own watch, and so drives a `Follower`. The dashboard shows one
//! task, and so drives a `TaskOutput`. To pick tasks in a new way, extend `Selection`. To show them in a new way, add a
//! `Form`.
//!
//! The bytes come from `access::logs`, through the server or directly. Only a new source of bytes changes that file.

mod backwards;
mod file;
mod follower;
mod form;
mod log;
mod plain;
mod printer;
mod read;
mod selection;
mod skips;
mod task;
#[cfg(test)]
mod tests;

pub use file::JobOutput;
pub use follower::Follower;
pub use form::{Form, Output, Streams};
pub use read::{Request, read};
pub use selection::Selection;
pub use task::{Outcome, TaskOutput};
