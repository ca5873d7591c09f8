//! Reads a job's output, files and usage from the agents and the store, and opens sessions in its tasks.
//!
//! The server runs this code for its callers. Without a server, the command runs it. A caller names only a job and its
//! steps. The task and the agent always come from that job's status or from the master.

mod context;
mod current;
mod error;
mod files;
mod folder_cache;
mod forgotten;
pub mod frames;
mod history;
mod live_gpus;
mod logs;
pub mod protocol;
mod reader_job;
mod record_file;
mod results;
mod rows;
mod sample_cache;
mod sandbox_files;
mod sessions;
pub mod storage;
mod trees;
mod usage;

pub use context::{Access, JobName, Settings, status_of};
pub(crate) use current::has_current_attempt;
pub use error::{AccessError, AccessResult, ErrorKind};
pub use reader_job::new_id as new_reader_id;
pub use sandbox_files::{Content, FilePart};
pub use sessions::Session;
