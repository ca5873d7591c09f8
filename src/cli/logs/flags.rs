//! The flags of `gpujob logs`.

use clap::Args;

use super::text::Streams;
use crate::shared::flags::{GatewayFlags, parse_job_name};

#[derive(Args)]
pub struct Flags {
    /// The job's name
    #[arg(value_parser = parse_job_name)]
    pub job: String,
    /// The step [default: each in turn; with --follow and a job that has needs, as --all]
    pub step: Option<String>,
    /// Go on printing, through retries and later steps, until the end
    #[arg(short, long)]
    pub follow: bool,
    /// Start this many lines before the end of each step that has begun; -1 for all
    #[arg(long, default_value_t = -1, allow_negative_numbers = true, value_name = "LINES")]
    tail: i64,
    /// The index of an array, or the rank among nodes
    #[arg(long, default_value_t = 0, value_name = "N")]
    pub index: u32,
    /// Every index or rank, as plain text, each line with its task's name before it
    #[arg(long, conflicts_with_all = ["index", "launch"])]
    pub all: bool,
    /// An earlier attempt of STEP [default: the latest]
    #[arg(long, requires = "step", value_name = "N")]
    pub attempt: Option<u32>,
    /// One task by its launch number, which `status` shows where an edit has made attempts look alike
    #[arg(long, conflicts_with_all = ["step", "index", "attempt"], value_name = "N")]
    pub launch: Option<u64>,
    /// Print stderr, which Mesos's own notes are in too, in place of stdout
    #[arg(long)]
    stderr: bool,
    /// Print stdout and stderr together as plain text: no notes of Mesos's, no colours, and progress bars as they ended
    #[arg(long, conflicts_with = "stderr")]
    both: bool,
    #[command(flatten)]
    pub gateway: GatewayFlags,
}

impl Flags {
    /// A negative `--tail` asks for all lines.
    pub fn tail(&self) -> Option<usize> {
        usize::try_from(self.tail).ok()
    }

    pub fn streams(&self) -> Streams {
        if self.both {
            Streams::Both
        } else if self.stderr {
            Streams::Stderr
        } else {
            Streams::Stdout
        }
    }

    pub fn selects_step(&self, name: &str) -> bool {
        self.step.as_ref().is_none_or(|step| step == name)
    }
}
