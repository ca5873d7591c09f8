//! `gpujob run`

mod command;
mod manifests;
mod overrides;
mod started;

use std::path::PathBuf;
use std::time::Duration;

use clap::Args;
use command::CommandFlags;
use overrides::Overrides;
use started::Started;

use super::logs::{Follower, Form, JobOutput, Streams};
use super::shared::gateway::GatewayFlags;
use super::shared::kubernetes::{KubeFlags, Kubernetes, status_of};
use super::shared::output::{OutputFlag, note};
use super::verdict::Verdict;
use super::watch::{self, Show};
use crate::access::protocol::FoundTask;
use crate::api::StepStatus;
use crate::model::ids::{JobRef, launch_number};

/// Output is then given up on, and the command still ends with the job's result.
const PATIENCE_FOR_OUTPUT: Duration = Duration::from_secs(60);

#[derive(Args)]
#[command(override_usage = "gpujob run [OPTIONS] -f <FILE>\n       gpujob run [OPTIONS] -- <COMMAND>...")]
pub struct Flags {
    /// A manifest, a folder of them, or - for standard input (repeatable)
    #[arg(short, long, value_name = "FILE")]
    filename: Vec<PathBuf>,
    #[command(flatten)]
    overrides: Overrides,
    /// A folder to unpack into each step's working directory, without what .gitignore and .gpujobignore name
    #[arg(long, value_name = "DIR")]
    upload: Option<PathBuf>,
    /// Show what the steps write beside the progress
    #[arg(long, conflicts_with = "format")]
    logs: bool,
    #[command(flatten)]
    output: OutputFlag,
    #[command(flatten)]
    one_step: CommandFlags,
    #[command(flatten)]
    gateway: GatewayFlags,
}

pub async fn run(flags: Flags, kube: &KubeFlags) -> anyhow::Result<Verdict> {
    let has_command = !flags.one_step.command.is_empty();
    let (kubernetes, started) = if has_command {
        command::create(&flags.one_step, flags.overrides.name.clone(), flags.upload.as_deref(), kube).await?
    } else {
        manifests::apply(&flags.filename, &flags.overrides, flags.upload.as_deref(), kube).await?
    };
    let (show, form) = if has_command && flags.output.format.is_none() {
        (Show::Trouble, Some(Form::Apart))
    } else {
        let prefixed = Form::Prefixed { streams: Streams::Both, has_job_name: started.len() > 1 };
        (Show::Progress(&flags.output), flags.logs.then_some(prefixed))
    };

    let mut gateways = Vec::new();
    let mut followers = Vec::new();
    if let Some(form) = form {
        for Started { job, .. } in &started {
            gateways.push(
                flags
                    .gateway
                    .connect(&kubernetes.in_namespace(&job.namespace))
                    .await?
                    .with_patience(PATIENCE_FOR_OUTPUT),
            );
        }
        for (started, gateway) in started.iter().zip(&gateways) {
            let output = JobOutput { gateway, name: started.job.name.clone(), uid: started.job.uid.clone() };
            followers.push(follow_output(&kubernetes, started, output, form).await?);
        }
    }
    let jobs: Vec<JobRef> = started.iter().map(|started| started.job.clone()).collect();
    let verdict = watch::follow(&kubernetes.client, &jobs, show, followers).await?;
    for started in started.iter().filter(|started| !started.steps_of_earlier_upload.is_empty()) {
        note_results_of_earlier_upload(&kubernetes, started).await;
    }
    Ok(verdict)
}

/// It shows what is running already, and all that is launched from now on.
async fn follow_output<'a>(
    kubernetes: &Kubernetes,
    started: &Started,
    output: JobOutput<'a>,
    form: Form,
) -> anyhow::Result<Follower<'a>> {
    let mut follower = Follower::new(output, form, None, started.earlier_launches);
    if started.earlier_launches > 0 {
        let object = kubernetes.in_namespace(&started.job.namespace).job(&started.job.name).await?;
        for task in status_of(&object)?.live_tasks().filter(|task| launch_number(&task.id) <= started.earlier_launches)
        {
            follower.open(&FoundTask::from(task), None);
        }
    }
    Ok(follower)
}

/// Whoever has changed their code would otherwise take the old result for the new one.
async fn note_results_of_earlier_upload(kubernetes: &Kubernetes, started: &Started) {
    let job = &started.job;
    let Ok(object) = kubernetes.in_namespace(&job.namespace).job(&job.name).await else { return };
    let Ok(status) = object.status else { return };
    let is_kept = |step: &&StepStatus| {
        let is_same = |old: &StepStatus| {
            (&old.name, &old.completion_time, &old.tasks) == (&step.name, &step.completion_time, &step.tasks)
        };
        started.steps_of_earlier_upload.iter().any(is_same)
    };
    let kept: Vec<&str> = status.steps.iter().filter(is_kept).map(|step| step.name.as_str()).collect();
    let name = &job.name;
    let what = if status.launches == started.earlier_launches {
        format!("no step of {name} was started")
    } else if !kept.is_empty() {
        format!("the results of {} are from the earlier code", kept.join(", "))
    } else {
        return;
    };
    note(format!("{what}, since an upload repeats none; to run some again: gpujob retry {name} --from STEP"));
}
