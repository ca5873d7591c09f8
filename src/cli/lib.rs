//! The command line and the dashboard: flags and drawing only. What a command does is in `gpujob_client`.
//!
//! Each command is a module in the folder of its subject, and has a line in `Command` and in `dispatch` below.
#![cfg_attr(not(test), deny(clippy::unwrap_used, clippy::expect_used, clippy::panic))]

mod bridge;
mod cluster;
mod daemons;
mod doctor;
mod jobs;
mod manifests;
mod shared;
mod tasks;
mod ui;
mod view;

use std::path::Path;
use std::process::ExitCode;

use clap::{CommandFactory, FromArgMatches, Parser, Subcommand};

use self::cluster::{agent_control, capacity, queue, storage, usage};
use self::daemons::{controller, executor, server};
use self::jobs::{edit, expedite, run, status, watch};
use self::manifests::{crd, import, validate};
use self::shared::flags::{GatewayFlags, KubeFlags};
use self::shared::output::{self, Format, PipeClosed, Verdict};
use self::tasks::{exec, files, logs, port_forward, top};
use gpujob_client::edit::Action;
use gpujob_edges::mesos::operator::AgentControl;

const KUBECTL_PLUGIN_NAME: &str = "kubectl-gpujob";
/// The command could not be carried out.
const EXIT_ERROR: u8 = 3;
/// A shell reports this code for a program that SIGPIPE ended.
const EXIT_PIPE_CLOSED: u8 = 141;

/// Runs ordered GPU steps on Apache Mesos, from Kubernetes.
#[derive(Parser)]
#[command(
    name = "gpujob",
    version,
    after_help = "Exit codes: 0 all is well, 1 a job or a check failed, 2 wrong usage, 3 the command could not be carried out"
)]
struct Arguments {
    #[command(subcommand)]
    command: Command,
    #[command(flatten)]
    kube: KubeFlags,
}

#[derive(Subcommand)]
enum Command {
    /// Apply manifests or run one command, show the progress, and exit with the result
    Run(Box<run::Flags>),
    /// Show the progress of a job that exists, and exit with its result
    Watch(watch::Flags),
    /// Show a job's steps, attempts and timeline, or list jobs
    Status(status::Flags),
    /// Serve a dashboard on this machine, and print its address
    Ui(Box<ui::Flags>),
    /// Print what a job's steps wrote
    Logs(logs::Flags),
    /// List the files of a job's workspace, or of a step's sandbox
    Ls(files::LsFlags),
    /// Copy a file or a folder out of a job's workspace, or out of a step's sandbox
    Cp(files::CpFlags),
    /// Run a command in a running task, as its user, in its directory and with its variables
    Exec(exec::Flags),
    /// Reach a named port of a running task from this machine
    PortForward(port_forward::Flags),
    /// Show the CPU, memory and GPUs that running tasks use, beside what they asked for
    Top(top::Flags),
    /// Stop a job's running tasks, with their grace period, and launch no more
    Suspend(edit::Flags),
    /// Let a suspended job go on
    Resume(edit::Flags),
    /// Stop a job's running tasks, with their grace period, and fail it. Its record and its workspace stay
    Cancel(edit::Flags),
    /// Resume a job at the step that failed, or give up on an unreachable attempt
    Retry(edit::RetryFlags),
    /// Put a job before all others, and keep freed room for it. It takes the right to write GpuQuotas
    Expedite(expedite::Flags),
    /// Show which GPUs are free, who holds the others, and what waits
    Capacity(capacity::Flags),
    /// Show what runs where, and what waits, in order and with its expected start
    Queue(queue::Flags),
    /// Show held and idle GPU-hours by namespace, GPU model and day
    Usage(usage::Flags),
    /// Show what takes up the namespace's storage quota, and free room
    Storage(storage::Flags),
    /// Give an agent no new tasks, and name the workspaces that this strands
    Cordon(agent_control::Flags),
    /// Let a cordoned or drained agent take tasks again
    Uncordon(agent_control::Flags),
    /// Cordon an agent and stop its tasks, of every framework, with their grace period
    Drain(agent_control::Flags),
    /// Check the CRDs, the controller, the server, the master and the agents
    Doctor(doctor::Flags),
    /// Check manifests without a cluster
    Validate(validate::Flags),
    /// Turn an sbatch script, or a job of Aurora, Metronome or Marathon, into a manifest
    Import(Box<import::Flags>),
    /// Watch GpuJobs and run their steps as Mesos tasks
    Controller(Box<controller::Flags>),
    /// Serve logs, files, uploads and sessions through the Kubernetes API server
    Server(Box<server::Flags>),
    /// Write out the executor, to install it on agents for the controller's --executor-path
    Executor(executor::Flags),
    /// Print the CustomResourceDefinitions, for `kubectl apply -f -`
    Crd,
    /// Print a JSON Schema of the manifests, for completion and checking in editors
    Schema,
    /// Print a completion script, as in `source <(gpujob completion bash)`
    Completion { shell: clap_complete::Shell },
    /// Serve the Python package, with lines of JSON on stdin and stdout
    #[command(hide = true)]
    Bridge(GatewayFlags),
}

/// `executor` is the `gpujob-executor` program, which only a build for Linux carries.
pub fn run(executor: Option<&'static [u8]>) -> ExitCode {
    match run_on_new_runtime(parse_arguments(), executor) {
        Ok(Verdict::Passed) => ExitCode::SUCCESS,
        Ok(Verdict::Failed) => ExitCode::FAILURE,
        Ok(Verdict::Exited(code)) => code.into(),
        Err(error) if error.is::<PipeClosed>() => EXIT_PIPE_CLOSED.into(),
        Err(error) => {
            output::note(format!("error: {error:#}"));
            EXIT_ERROR.into()
        }
    }
}

/// Exits the process on wrong usage, `--help` and `--version`.
fn parse_arguments() -> Arguments {
    let is_plugin =
        std::env::args_os().next().is_some_and(|program| Path::new(&program).ends_with(KUBECTL_PLUGIN_NAME));
    let name_in_help = if is_plugin { "kubectl gpujob" } else { "gpujob" };
    let matches = Arguments::command().bin_name(name_in_help).get_matches();
    Arguments::from_arg_matches(&matches).unwrap_or_else(|error| error.exit())
}

fn run_on_new_runtime(arguments: Arguments, executor: Option<&'static [u8]>) -> anyhow::Result<Verdict> {
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
    let result = runtime.block_on(dispatch(arguments, executor));
    // Do not wait for the runtime's threads, since a DNS lookup that hangs would delay the exit.
    runtime.shutdown_background();
    result
}

async fn dispatch(Arguments { command, kube }: Arguments, executor: Option<&'static [u8]>) -> anyhow::Result<Verdict> {
    match command {
        Command::Run(flags) => return run::run(*flags, &kube).await,
        Command::Watch(flags) => return watch::run(flags, &kube).await,
        Command::Doctor(flags) => return doctor::run(flags, &kube).await,
        Command::Validate(flags) => return validate::run(flags, &kube),
        Command::Exec(flags) => return exec::run(flags, &kube).await,
        Command::PortForward(flags) => port_forward::run(flags, &kube).await?,
        Command::Status(flags) => status::run(flags, &kube).await?,
        Command::Ui(flags) => ui::run(*flags, &kube).await?,
        Command::Logs(flags) => logs::run(flags, &kube).await?,
        Command::Ls(flags) => files::ls(flags, &kube).await?,
        Command::Cp(flags) => files::cp(flags, &kube).await?,
        Command::Top(flags) => top::run(flags, &kube).await?,
        Command::Suspend(flags) => edit::run(Action::Suspend, flags, &kube).await?,
        Command::Resume(flags) => edit::run(Action::Resume, flags, &kube).await?,
        Command::Cancel(flags) => edit::run(Action::Cancel, flags, &kube).await?,
        Command::Retry(flags) => edit::retry(flags, &kube).await?,
        Command::Expedite(flags) => expedite::run(flags, &kube).await?,
        Command::Capacity(flags) => capacity::run(flags, &kube).await?,
        Command::Queue(flags) => queue::run(flags, &kube).await?,
        Command::Usage(flags) => usage::run(flags, &kube).await?,
        Command::Storage(flags) => storage::run(flags, &kube).await?,
        Command::Cordon(flags) => agent_control::run(AgentControl::Deactivate, flags, &kube).await?,
        Command::Uncordon(flags) => agent_control::run(AgentControl::Reactivate, flags, &kube).await?,
        Command::Drain(flags) => agent_control::run(AgentControl::Drain, flags, &kube).await?,
        Command::Controller(flags) => controller::run(*flags, &kube, executor).await?,
        Command::Server(flags) => server::run(*flags, &kube).await?,
        Command::Executor(flags) => executor::run(flags, executor)?,
        Command::Import(flags) => import::run(*flags)?,
        Command::Bridge(flags) => bridge::run(flags, &kube).await?,
        Command::Crd => crd::run()?,
        Command::Schema => Format::Json.print(&gpujob_core::api::editor_schema())?,
        Command::Completion { shell } => {
            let mut script = Vec::new();
            clap_complete::generate(shell, &mut Arguments::command(), "gpujob", &mut script);
            output::write(script)?;
        }
    }
    Ok(Verdict::Passed)
}
