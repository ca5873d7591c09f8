//! `gpujob status`

use clap::Args;

use super::shared::kubernetes::{KubeFlags, Kubernetes, parse_job_name, status_of};
use super::shared::output::{OutputFlag, note};
use super::view::status::{job_details, job_table};
use super::view::text::Canvas;
use gpujob_core::api::JobStatus;
use gpujob_core::inspect::report::Report;
use gpujob_core::model::objects::JobObject;
use gpujob_core::plan::policy::Policy;
use gpujob_core::plan::{Plan, binding};
use gpujob_edges::kubernetes::reads;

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

pub async fn run(flags: Flags, kube: &KubeFlags) -> anyhow::Result<()> {
    let kubernetes = kube.connect().await?;
    match &flags.job {
        Some(name) => show_job(&kubernetes, name, &flags.output).await,
        None => list_jobs(&kubernetes, flags.all_namespaces, &flags.output).await,
    }
}

async fn show_job(kubernetes: &Kubernetes, name: &str, output: &OutputFlag) -> anyhow::Result<()> {
    let job = kubernetes.job(name).await?;
    // A status that cannot be decoded is an error here, whereas the list shows it as the job's message.
    status_of(&job)?;
    let report = report_with_values(&job);
    output.print(&report, || job_details(&report, Canvas::of_stdout()))
}

pub fn report_with_values(job: &JobObject) -> Report {
    let mut report = Report::new(job, gpujob_edges::clock::wall());
    if let (Ok(spec), Ok(status)) = (&job.spec, &job.status)
        && status.observed_generation == job.generation
        && status.steps.iter().any(|step| step.values_hash.is_some())
        && let Ok(plan) = Plan::new(spec, &job.job, &Policy::unlimited())
    {
        add_values(&mut report, &plan, status);
    }
    report
}

/// Works out each array's values as the controller has. The digest in status shows that they are the same.
fn add_values(report: &mut Report, plan: &Plan, status: &JobStatus) {
    for (position, (step_plan, step)) in plan.steps.iter().zip(&status.steps).enumerate() {
        if step.values_hash.is_none() {
            continue;
        }
        // A step whose inputs cannot be had yet may still have its values written out.
        let bound = binding::bind(step_plan, &status.steps).ok();
        if let Some(array) = bound.as_ref().unwrap_or(step_plan).array()
            && array.values_hash(array.size) == step.values_hash
        {
            report.add_values(position, step, &array.values);
        }
    }
}

async fn list_jobs(kubernetes: &Kubernetes, all_namespaces: bool, output: &OutputFlag) -> anyhow::Result<()> {
    let namespace = if all_namespaces { None } else { Some(kubernetes.namespace.as_str()) };
    let jobs = reads::jobs(kubernetes.client.clone(), namespace).await?;
    let reports: Vec<Report> = jobs.iter().map(|job| Report::new(job, gpujob_edges::clock::wall())).collect();
    if reports.is_empty() {
        match namespace {
            Some(namespace) => note(format!("There are no GpuJobs in namespace {namespace}.")),
            None => note("There are no GpuJobs."),
        }
    }
    output.print(&reports, || job_table(&reports, all_namespaces, Canvas::of_stdout()))
}
