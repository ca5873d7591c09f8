//! `gpujob logs`

use std::cell::Cell;

use clap::Args;

use crate::shared::flags::{GatewayFlags, KubeFlags, parse_job_name};
use crate::shared::output::{self, note};
use crate::view::text::{Canvas, prefixed};
use gpujob_client::logs::{self, Form, Output, Request, Selection, Streams};
use gpujob_core::model::task::TaskLabel;

#[derive(Args)]
pub struct Flags {
    /// The job's name
    #[arg(value_parser = parse_job_name)]
    job: String,
    /// The step [default: each in turn; with --follow and a job that has needs, as --all]
    step: Option<String>,
    /// Go on printing, through retries and later steps, until the end
    #[arg(short, long)]
    follow: bool,
    /// Start this many lines before the end of each step that has begun; -1 for all
    #[arg(long, default_value_t = -1, allow_negative_numbers = true, value_name = "LINES")]
    tail: i64,
    /// The index of an array, or the rank among nodes
    #[arg(long, default_value_t = 0, value_name = "N")]
    index: u32,
    /// Every index or rank, as plain text, each line with its task's name before it
    #[arg(long, conflicts_with_all = ["index", "launch"])]
    all: bool,
    /// An earlier attempt of STEP [default: the latest]
    #[arg(long, requires = "step", value_name = "N")]
    attempt: Option<u32>,
    /// One task by its launch number, which `status` shows where an edit has made attempts look alike
    #[arg(long, conflicts_with_all = ["step", "index", "attempt"], value_name = "N")]
    launch: Option<u64>,
    /// Print stderr in place of stdout
    #[arg(long)]
    stderr: bool,
    /// Print stdout and stderr together as plain text: no colours, and progress bars as they ended
    #[arg(long, conflicts_with = "stderr")]
    both: bool,
    /// Print Mesos's own stderr, which has its notes on downloads and on the task's start
    #[arg(long, conflicts_with_all = ["stderr", "both", "all", "timestamps"])]
    mesos_stderr: bool,
    /// Start each line with the time of its first byte, in UTC
    #[arg(long)]
    timestamps: bool,
    #[command(flatten)]
    gateway: GatewayFlags,
}

pub async fn run(flags: Flags, kube: &KubeFlags) -> anyhow::Result<()> {
    let Flags { job: name, step, follow, index, attempt, launch, .. } = flags;
    let gateway = flags.gateway.connect(kube).await?;
    let job = gateway.kubernetes.job_if_any(&name).await?;
    let spec = job.as_ref().and_then(|job| job.spec.as_ref().ok());
    let has_branches = spec.is_some_and(|spec| spec.steps.iter().any(|step| step.needs.is_some()));
    // Follow parallel branches together, or one branch would be hidden until another has ended.
    let follows_branches = has_branches && follow && step.is_none() && launch.is_none() && index == 0;
    let all = flags.all || follows_branches && !flags.mesos_stderr;
    let stream = if flags.stderr { Streams::Stderr } else { Streams::Stdout };
    let form = if flags.mesos_stderr {
        Form::Bytes(Streams::Mesos)
    } else if flags.both {
        Form::Text(Streams::Both)
    } else if all {
        Form::Text(stream)
    } else {
        Form::Bytes(stream)
    };
    let has_told_of_times = Cell::new(false);
    let may_be_several = step.is_none() || follow || job.is_none();
    let canvas = Canvas::of_stdout();
    let print = |task: &TaskLabel, piece: Output| {
        output::erase_unfinished_line()?;
        match piece {
            Output::Begins if !all && (may_be_several || task.index.is_some()) => note(format!("==> {task} <==")),
            Output::LacksTimes if !has_told_of_times.replace(true) => note(format!(
                "{task} has no timestamps: a task records no times if it runs an image's entrypoint, never started, \
                 or was started by an earlier release"
            )),
            Output::Shortened(why) => note(format!("{task}: {why}")),
            Output::Bytes(bytes) => output::write(bytes)?,
            Output::Lines(lines) if all => output::print(prefixed(&task.title(), lines))?,
            Output::Lines(lines) => output::print(lines)?,
            // Show a progress bar only for a single task, since other tasks' lines would break it up.
            Output::UnfinishedLine(line) if canvas.is_terminal && !all => {
                output::write_unfinished_line(&canvas.fit(&line.replace('\t', " ")))?;
            }
            _ => {}
        }
        Ok(())
    };
    let request = Request {
        job: name,
        selection: Selection { step, index: (!all).then_some(index), attempt, launch },
        form,
        has_timestamps: flags.timestamps,
        tail: usize::try_from(flags.tail).ok(),
        follows: follow && !(all && attempt.is_some()),
    };
    logs::read(gateway, job, &request, &print).await
}
