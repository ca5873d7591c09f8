//! The job whose output is read, and the way to its tasks' files.

use std::sync::Arc;

use crate::access::AccessError;
use crate::access::protocol::{FoundTask, LogPiece, LogQuery, TaskList};
use crate::connect::Gateway;

#[derive(Clone)]
pub struct JobOutput {
    pub gateway: Arc<Gateway>,
    pub name: String,
    pub uid: String,
}

impl JobOutput {
    /// Lists the tasks that status, the master or the archive knows of. This is slow for a wide array.
    pub async fn search(&self, query: LogQuery) -> Result<TaskList, AccessError> {
        self.gateway.tasks(&self.name, &LogQuery { uid: Some(self.uid.clone()), ..query }).await
    }
}

/// The output files of one task.
pub trait Files {
    fn read(&self, name: &str, offset: u64, length: u64) -> impl Future<Output = Result<LogPiece, AccessError>> + Send;
}

pub struct TaskFiles {
    pub job: JobOutput,
    pub task: FoundTask,
}

impl Files for TaskFiles {
    async fn read(&self, name: &str, offset: u64, length: u64) -> Result<LogPiece, AccessError> {
        let (uid, file) = (Some(self.job.uid.clone()), Some(name.into()));
        let query = LogQuery { uid, file, offset, length: Some(length), ..LogQuery::default() };
        self.job.gateway.read_log(&self.job.name, &self.task, query).await
    }
}
