//! The command line: one file for each subcommand.

mod controller;
mod crd;

use std::process::ExitCode;

use clap::Parser;

/// Runs ordered GPU steps on Apache Mesos, from Kubernetes.
#[derive(Parser)]
#[command(name = "gpujob", version)]
enum Command {
    /// Watch GpuJobs and run their steps as Mesos tasks
    Controller(Box<controller::Flags>),
    /// Print the CustomResourceDefinitions, for `kubectl apply -f -`
    Crd,
}

/// Runs the `gpujob` command with the arguments of this process.
pub fn run() -> ExitCode {
    let result = match Command::parse() {
        Command::Controller(flags) => controller::run(*flags),
        Command::Crd => crd::run(),
    };
    match result {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            eprintln!("error: {error:#}");
            ExitCode::FAILURE
        }
    }
}
