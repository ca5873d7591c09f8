//! `gpujob status`

use anyhow::Result;
use clap::Args;

use crate::shared::flags::{KubeFlags, parse_job_name};
use crate::shared::output::{OutputFlag, note};
use crate::view::status::{job_details, job_table};
use crate::view::text::Canvas;
use gpujob_client::access::status_of;
use gpujob_client::connect::Kubernetes;
use gpujob_client::reports::report_with_values;
use gpujob_core::inspect::report::Report;

#[derive(Args)]
pub struct Flags {
    /// The job's name [default: list the namespace's jobs]
    #[arg(value_parser = parse_job_name)]
    job: Option<String>,
    /// List the jobs of every namespace
    #[arg(short = 'A', long, conflicts_with = "job")]
    all_namespaces: bool,
    #[command(flatten)]
    output: OutputFlag,
}

pub async fn run(flags: Flags, kube: &KubeFlags) -> Result<()> {
    let kubernetes = kube.connect().await?;
    match &flags.job {
        Some(name) => show_job(&kubernetes, name, &flags.output).await,
        None => list_jobs(&kubernetes, flags.all_namespaces, &flags.output).await,
    }
}

async fn show_job(kubernetes: &Kubernetes, name: &str, output: &OutputFlag) -> Result<()> {
    let job = kubernetes.job(name).await?;
    // A status that cannot be decoded is an error here, whereas the list shows it as the job's message.
    status_of(&job)?;
    let report = report_with_values(&job);
    output.print(&report, || job_details(&report, Canvas::of_stdout()))
}

async fn list_jobs(kubernetes: &Kubernetes, all_namespaces: bool, output: &OutputFlag) -> Result<()> {
    let namespace = if all_namespaces { None } else { Some(kubernetes.namespace.as_str()) };
    let jobs = kubernetes.jobs(namespace).await?;
    let reports: Vec<Report> = jobs.iter().map(|job| Report::new(job, gpujob_edges::clock::wall())).collect();
    if reports.is_empty() {
        match namespace {
            Some(namespace) => note(format!("There are no GpuJobs in namespace {namespace}.")),
            None => note("There are no GpuJobs."),
        }
    }
    output.print(&reports, || job_table(&reports, all_namespaces, Canvas::of_stdout()))
}
