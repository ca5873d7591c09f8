//! The commands that reach a job's tasks: for their output, their files, their use of resources, or a session.

pub mod exec;
pub mod files;
pub mod logs;
pub mod port_forward;
pub mod top;

use clap::Args;

use super::shared::flags::{parse_dns_label, parse_job_name};
use gpujob_client::access::protocol::SessionQuery;

const READ_BYTES: usize = 32 << 10;

#[derive(Args)]
struct TaskFlags {
    /// The job's name
    #[arg(value_parser = parse_job_name)]
    job: String,
    /// The step, if several are running
    #[arg(long, value_parser = parse_dns_label)]
    step: Option<String>,
    /// The index of an array, or the rank among nodes or groups [default: the lowest that is running]
    #[arg(long, value_name = "N")]
    index: Option<u32>,
}

impl TaskFlags {
    fn query(&self) -> SessionQuery {
        SessionQuery { step: self.step.clone(), index: self.index, ..SessionQuery::default() }
    }
}
