//! `gpujob run`

mod command;
mod config_maps;
mod decision;
mod manifests;
mod overrides;
mod started;
mod submission;

use std::path::{Path, PathBuf};
use std::time::Duration;

use clap::Args;
use command::CommandFlags;
use manifests::Inputs;
use overrides::Overrides;
use started::Started;
use submission::EditFlags;

use super::logs::{Follower, Form, JobOutput, Streams};
use super::shared::gateway::GatewayFlags;
use super::shared::git;
use super::shared::kubernetes::{KubeFlags, Kubernetes};
use super::shared::output::{self, OutputFlag, note};
use super::verdict::Verdict;
use super::watch::{self, Show};
use gpujob_client::access::protocol::FoundTask;

/// Output is then given up on, and the command fails even if the job succeeds.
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
    /// Print each job's name and return, without waiting for its result
    #[arg(long, conflicts_with_all = ["logs", "format"])]
    detach: bool,
    #[command(flatten)]
    output: OutputFlag,
    #[command(flatten)]
    edit: EditFlags,
    #[command(flatten)]
    one_step: CommandFlags,
    #[command(flatten)]
    gateway: GatewayFlags,
}

pub async fn run(flags: Flags, kube: &KubeFlags) -> anyhow::Result<Verdict> {
    let commit = git::commit(flags.folder_of_code());
    let (folder, commit) = (flags.upload.as_deref(), commit.as_deref());
    let (kubernetes, started) = if flags.has_command() {
        command::create(&flags.one_step, flags.overrides.name.clone(), folder, commit, kube).await?
    } else {
        let inputs = Inputs { files: &flags.filename, overrides: &flags.overrides, edit: &flags.edit, folder, commit };
        manifests::apply(inputs, kube).await?
    };
    // A GpuCronJob or a GpuService has no end to wait for.
    let verdict = if flags.detach || started.is_empty() {
        output::print(started.iter().map(|started| started.awaited.job.name.clone()))?;
        Verdict::Passed
    } else {
        follow(&flags, &kubernetes, &started).await?
    };
    started.iter().filter_map(|started| started.why_nothing_runs.as_ref()).for_each(note);
    Ok(verdict)
}

impl Flags {
    fn has_command(&self) -> bool {
        !self.one_step.command.is_empty()
    }

    /// The folder that is uploaded, or else that of the first manifest, or else the present one.
    fn folder_of_code(&self) -> &Path {
        let given = self.upload.as_ref().or(self.filename.first());
        given.and_then(|path| path.ancestors().find(|folder| folder.is_dir())).unwrap_or(Path::new("."))
    }
}

async fn follow(flags: &Flags, kubernetes: &Kubernetes, started: &[Started]) -> anyhow::Result<Verdict> {
    let (show, form) = if flags.has_command() && flags.output.format.is_none() {
        (Show::Trouble, Some(Form::Apart))
    } else {
        let prefixed = Form::Prefixed { streams: Streams::Both, has_job_name: started.len() > 1 };
        (Show::Progress(&flags.output), flags.logs.then_some(prefixed))
    };
    let mut gateways = Vec::new();
    let mut followers = Vec::new();
    if let Some(form) = form {
        for Started { awaited, .. } in started {
            let gateway = flags.gateway.connect(&kubernetes.in_namespace(&awaited.job.namespace)).await?;
            gateways.push(gateway.with_patience(PATIENCE_FOR_OUTPUT));
        }
        for (started, gateway) in started.iter().zip(&gateways) {
            let job = &started.awaited.job;
            let output = JobOutput { gateway, name: job.name.clone(), uid: job.uid.clone() };
            let mut follower = Follower::new(output, form, None, started.earlier_launches);
            for task in &started.tasks_going_on {
                follower.open(&FoundTask::from(task), None);
            }
            followers.push(follower);
        }
    }
    let awaited = started.iter().map(|started| started.awaited.clone()).collect();
    watch::follow(&kubernetes.client, awaited, show, followers).await
}
