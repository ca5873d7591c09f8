//! `gpujob status`

use anyhow::Result;
use clap::{Args, ValueEnum};

use crate::shared::flags::{KubeFlags, parse_dns_label, parse_job_name};
use crate::shared::output::{Format, OutputFlag, note, write};
use crate::view;
use crate::view::status::{job_details, job_table};
use crate::view::text::Canvas;
use gpujob_client::access::status_of;
use gpujob_client::connect::Kubernetes;
use gpujob_client::outputs;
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
    /// Show only the outputs, with a row for each index of an array. The job may be deleted
    #[arg(long, requires = "job")]
    outputs: bool,
    /// Only this step's outputs
    #[arg(long, requires = "outputs", value_parser = parse_dns_label)]
    step: Option<String>,
    /// The outputs of this run; the first is 1, and each runId adds one [default: the latest]
    #[arg(long, requires = "outputs", value_parser = clap::value_parser!(u32).range(1..), value_name = "N")]
    run: Option<u32>,
    /// Sort the outputs by this column, lowest first; -NAME for highest first
    #[arg(long, requires = "outputs", allow_hyphen_values = true, value_name = "NAME")]
    sort: Option<String>,
    /// Sort highest first
    #[arg(long, requires = "sort")]
    reverse: bool,
    /// Print data in this format
    #[arg(short = 'o', long = "output", requires_if("csv", "outputs"), value_name = "FORMAT")]
    format: Option<StatusFormat>,
}

#[derive(Clone, Copy, PartialEq, ValueEnum)]
enum StatusFormat {
    Json,
    Yaml,
    /// With --outputs
    Csv,
}

pub async fn run(flags: Flags, kube: &KubeFlags) -> Result<()> {
    let kubernetes = kube.connect().await?;
    let output = OutputFlag {
        format: match flags.format {
            Some(StatusFormat::Json) => Some(Format::Json),
            Some(StatusFormat::Yaml) => Some(Format::Yaml),
            Some(StatusFormat::Csv) | None => None,
        },
    };
    match &flags.job {
        Some(name) if flags.outputs => show_outputs(&kubernetes, name, &flags, &output).await,
        Some(name) => show_job(&kubernetes, name, &output).await,
        None => list_jobs(&kubernetes, flags.all_namespaces, &output).await,
    }
}

async fn show_outputs(kubernetes: &Kubernetes, job: &str, flags: &Flags, output: &OutputFlag) -> Result<()> {
    let request = outputs::Request { job, step: flags.step.as_deref(), run: flags.run };
    let mut rows = outputs::read(kubernetes, &request).await?;
    if let Some(sort) = &flags.sort {
        rows = outputs::sort(rows, sort.trim_start_matches('-'), sort.starts_with('-') || flags.reverse)?;
    }
    if rows.is_empty() {
        note("There are no outputs: a step has them once it has succeeded, if its spec names any.");
    }
    if flags.format == Some(StatusFormat::Csv) {
        return write(view::outputs::csv(&rows)?);
    }
    output.print(&rows, || view::outputs::table(&rows, Canvas::of_stdout()))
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
