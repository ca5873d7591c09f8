//! `gpujob run`

use std::path::{Path, PathBuf};
use std::time::Duration;

use clap::{Args, value_parser};

use super::watch::{self, Show};
use crate::shared::events;
use crate::shared::flags::{GatewayFlags, KubeFlags, parse_dns_label, parse_job_name, parse_size};
use crate::shared::output::{self, OutputFlag, Verdict, note};
use gpujob_client::connect::{Gateway, Installation};
use gpujob_client::logs::{Follower, Form, JobOutput, Selection, Streams};
use gpujob_client::submit::{self, Options, Parameter, Started};
use gpujob_core::api::quantity::{Cpu, Size};
use gpujob_core::api::{GpuJobSpec, MAX_GPUS, Resources, Step, StepSettings};
use gpujob_core::model::ids::JobRef;

/// After an outage this long, the command gives up on the output and fails even if the job succeeds.
const PATIENCE_FOR_OUTPUT: Duration = Duration::from_secs(60);
const STEP: &str = "main";

#[derive(Args)]
#[command(override_usage = "gpujob run [OPTIONS] -f <FILE>\n       gpujob run [OPTIONS] -- <COMMAND>...")]
pub struct Flags {
    /// A manifest, a folder of them, or - for standard input (repeatable)
    #[arg(short, long, value_name = "FILE")]
    filename: Vec<PathBuf>,
    /// The job's name [default: the manifest's, or else run- and a random ending]
    #[arg(long, value_parser = parse_job_name)]
    name: Option<String>,
    /// Another value for one of the manifest's spec.parameters (repeatable)
    #[arg(long, value_name = "NAME=VALUE", value_parser = parse_assignment, conflicts_with = "command")]
    set: Vec<Parameter>,
    /// A folder to unpack into each step's working directory, without what .gitignore and .gpujobignore name
    #[arg(long, value_name = "DIR")]
    upload: Option<PathBuf>,
    /// Install the Python packages that the uploaded folder lists, before any GPU is taken; implies --upload .
    #[arg(long)]
    python: bool,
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

#[derive(Args)]
#[command(next_help_heading = "For a job that exists")]
struct EditFlags {
    /// Stop the tasks that are in the way of the change, and run their steps again
    #[arg(long, conflicts_with = "command")]
    replace: bool,
    /// Run this step and all that follow from it again, even those that succeeded
    #[arg(long, value_parser = parse_dns_label, value_name = "STEP", conflicts_with = "command")]
    from: Option<String>,
}

#[derive(Args)]
#[command(next_help_heading = "Without a manifest")]
#[group(id = "one_step", conflicts_with = "filename")]
struct CommandFlags {
    /// Whole GPUs [default: 0]
    #[arg(long, value_parser = value_parser!(u32).range(..=i64::from(MAX_GPUS)), value_name = "N")]
    gpu: Option<u32>,
    /// CPUs, such as 2 or 500m [default: 1]
    #[arg(long, value_parser = parse_cpu)]
    cpu: Option<Cpu>,
    /// Memory, such as 16Gi [default: 1Gi]
    #[arg(long, value_parser = parse_size)]
    memory: Option<Size>,
    /// A Docker image to run in
    #[arg(long)]
    image: Option<String>,
    /// The program and its arguments
    #[arg(last = true, required_unless_present = "filename")]
    command: Vec<String>,
}

fn parse_cpu(text: &str) -> Result<Cpu, String> {
    let cpu = Cpu::from(text);
    cpu.millis().map(|_| cpu).map_err(|problem| problem.to_string())
}

impl CommandFlags {
    fn spec(&self) -> GpuJobSpec {
        let resources =
            Resources { cpu: self.cpu.clone(), memory: self.memory.clone(), gpu: self.gpu, ..Resources::default() };
        let settings =
            StepSettings { resources: Some(resources), image: self.image.clone(), ..StepSettings::default() };
        let step = Step { name: STEP.into(), command: Some(self.command.clone()), settings, ..Step::default() };
        GpuJobSpec { steps: vec![step], ..GpuJobSpec::default() }
    }
}

fn parse_assignment(text: &str) -> Result<Parameter, &'static str> {
    let (name, value) = text.split_once('=').ok_or("write NAME=VALUE, such as lr=1e-3")?;
    Ok(Parameter { name: name.into(), value: value.into() })
}

pub async fn run(mut flags: Flags, kube: &KubeFlags) -> anyhow::Result<Verdict> {
    let mut python = None;
    if flags.python {
        let folder = flags.upload.get_or_insert(".".into());
        python = Some(submit::find_python(folder, &flags.one_step.command, &events::on_stderr())?);
    }
    let options = Options {
        commit: submit::commit(flags.folder_of_code()),
        name: flags.name,
        required_namespace: kube.namespace.clone(),
        parameters: flags.set,
        replace: flags.edit.replace,
        from: flags.edit.from,
        upload: flags.upload,
        python,
        ..Options::default()
    };
    let installation = flags.gateway.installation.connect(kube).await?;
    let kubernetes = &installation.kubernetes;
    let has_command = !flags.one_step.command.is_empty();
    let started = if has_command {
        vec![submit::create(kubernetes, flags.one_step.spec(), &options).await?]
    } else {
        submit::apply(kubernetes, &flags.filename, &options).await?
    };
    // A GpuCronJob or a GpuService has no end to wait for.
    let verdict = if flags.detach || started.is_empty() {
        output::print(started.iter().map(|started| started.awaited.job.name.clone()))?;
        Verdict::Passed
    } else {
        let (show, form) = if has_command && flags.output.format.is_none() {
            (Show::Trouble, Some(Form::Apart))
        } else {
            (Show::Progress(&flags.output), flags.logs.then_some(Form::Text(Streams::Both)))
        };
        let mut followers = Vec::new();
        if let Some(form) = form {
            for started in &started {
                followers.push(follower_of(started, form, &installation, flags.gateway.direct).await?);
            }
        }
        let awaited: Vec<_> = started.iter().map(|started| started.awaited.clone()).collect();
        watch::follow(kubernetes, &awaited, show, followers).await?
    };
    started.iter().filter_map(|started| started.why_nothing_runs.as_ref()).for_each(note);
    Ok(verdict)
}

impl Flags {
    /// The uploaded folder, else the first manifest's folder, else the working directory.
    fn folder_of_code(&self) -> &Path {
        let given = self.upload.as_ref().or(self.filename.first());
        given.and_then(|path| path.ancestors().find(|folder| folder.is_dir())).unwrap_or(Path::new("."))
    }
}

async fn follower_of(
    started: &Started,
    form: Form,
    installation: &Installation,
    direct: bool,
) -> anyhow::Result<Follower> {
    let JobRef { namespace, name, uid } = started.awaited.job.clone();
    let gateway = Gateway::connect(&installation.in_namespace(&namespace), direct).await?;
    let job = JobOutput { gateway: gateway.with_patience(PATIENCE_FOR_OUTPUT).into(), name, uid };
    let mut follower = Follower::new(job, Selection::default(), form, started.earlier_launches);
    started.tasks_going_on.iter().for_each(|task| follower.open(task.into(), None));
    Ok(follower)
}
