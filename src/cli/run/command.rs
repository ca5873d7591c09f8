//! `gpujob run -- COMMAND`: a job of one step, without a manifest.

use std::path::Path;

use anyhow::{anyhow, bail};
use clap::{Args, value_parser};
use kube::CustomResourceExt;
use kube::api::DynamicObject;
use serde_json::json;

use super::started::Started;
use crate::awaited::Awaited;
use crate::shared::git::COMMIT_ANNOTATION;
use crate::shared::input::parse_size;
use crate::shared::kubernetes::{KubeFlags, Kubernetes};
use crate::shared::output::note;
use crate::upload::Upload;
use gpujob_core::api::quantity::{Cpu, Size};
use gpujob_core::api::{GpuJob, GpuJobSpec, MAX_GPUS, Resources, Step, StepSettings};
use gpujob_core::model::ids::JobRef;
use gpujob_core::plan::Plan;
use gpujob_core::plan::policy::Policy;
use gpujob_edges::kubernetes::{ClusterError, own_jobs};

const STEP: &str = "main";

#[derive(Args)]
#[command(next_help_heading = "Without a manifest")]
#[group(id = "one_step", conflicts_with = "filename")]
pub struct CommandFlags {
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
    pub command: Vec<String>,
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

/// It never changes a job that exists, since that could stop a week's work.
pub async fn create(
    flags: &CommandFlags,
    name: Option<String>,
    folder: Option<&Path>,
    commit: Option<&str>,
    kube: &KubeFlags,
) -> anyhow::Result<(Kubernetes, Vec<Started>)> {
    let mut spec = flags.spec();
    Plan::new(&spec, &JobRef::default(), &Policy::unlimited()).map_err(|problem| anyhow!("{problem}"))?;
    let name = name.unwrap_or_else(|| format!("run-{:08x}", fastrand::u32(..)));
    let kubernetes = kube.connect().await?;
    if let Some(folder) = folder {
        create_job(&kubernetes, &name, &spec, commit, true).await?;
        let upload = Upload::pack(folder, &kubernetes, [kubernetes.namespace.clone()].into()).await?;
        spec.upload = Some(upload.digest.to_string());
        upload.send().await?;
    }
    let job = create_job(&kubernetes, &name, &spec, commit, false).await?;
    note(format!("gpujob/{name} created"));
    let awaited = Awaited::created(job, spec);
    Ok((kubernetes, vec![Started { awaited, earlier_launches: 0, tasks_going_on: Vec::new(), why_nothing_runs: None }]))
}

async fn create_job(
    kubernetes: &Kubernetes,
    name: &str,
    spec: &GpuJobSpec,
    commit: Option<&str>,
    dry_run: bool,
) -> anyhow::Result<JobRef> {
    let mut object = DynamicObject::new(name, &GpuJob::api_resource()).data(json!({"spec": spec}));
    object.metadata.annotations = commit.map(|commit| [(COMMIT_ANNOTATION.into(), commit.into())].into());
    match own_jobs::create(kubernetes.client.clone(), &kubernetes.namespace, &object, dry_run).await {
        Err(ClusterError::Refused { code: 409, .. }) => {
            bail!("there is a GpuJob {name} already; choose another --name, or leave that flag out")
        }
        created => Ok(created?),
    }
}
