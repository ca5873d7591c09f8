//! A task that has been launched: what people call it, and where its files are.

use std::fmt;

use serde::{Deserialize, Serialize};

use super::ids::{JobRef, TaskId};
use crate::api::{TaskRecord, TaskRole};

/// `EX_TEMPFAIL`: the program asks to be run again, as after a checkpoint. The agent is not blamed for this exit.
pub const EXIT_TRY_AGAIN: i32 = 75;

/// Tells a task from the others of its job.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct TaskLabel {
    pub step: String,
    pub index: Option<u32>,
    pub attempt: u32,
    pub launch: u64,
    pub host: String,
}

#[derive(Clone, Debug, PartialEq)]
pub struct SandboxAddress {
    pub agent_address: String,
    pub framework_id: String,
    pub task_id: TaskId,
}

#[derive(Clone, Debug)]
pub struct LaunchedTask {
    pub job: JobRef,
    pub label: TaskLabel,
    pub sandbox: SandboxAddress,
}

impl LaunchedTask {
    pub fn of(job: &JobRef, task: &TaskRecord) -> Self {
        Self { job: job.clone(), label: task.into(), sandbox: task.into() }
    }
}

impl From<&TaskRecord> for TaskLabel {
    fn from(task: &TaskRecord) -> Self {
        Self {
            step: task.step.clone(),
            index: task.index,
            attempt: task.attempt,
            launch: task.id.launch(),
            host: task.host.clone(),
        }
    }
}

impl From<&TaskRecord> for SandboxAddress {
    fn from(task: &TaskRecord) -> Self {
        Self {
            agent_address: task.agent_address.clone(),
            framework_id: task.framework_id.clone(),
            task_id: task.id.clone(),
        }
    }
}

impl TaskLabel {
    pub fn is_work(&self) -> bool {
        TaskRole::of(self.attempt, self.index) == TaskRole::Work
    }

    /// The step, with the index or rank if there is one.
    pub fn title(&self) -> String {
        match self.index {
            Some(index) => format!("{}/{index}", self.step),
            None => self.step.clone(),
        }
    }
}

impl fmt::Display for TaskLabel {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "{}, attempt {}, on {}", self.title(), self.attempt, self.host)
    }
}
