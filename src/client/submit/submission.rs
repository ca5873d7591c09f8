//! Creates one GpuJob from a spec, or applies one from a manifest if `decide` allows that.

use std::collections::BTreeSet;

use anyhow::{Result, anyhow, bail};
use kube::api::DynamicObject;
use kube::{CustomResourceExt, ResourceExt};
use serde_json::{Value, json};

use super::decision::{Decision, Request, decide};
use super::git::COMMIT_ANNOTATION;
use super::options::Options;
use super::upload::{Folders, Upload, store_limit};
use crate::connect::Kubernetes;
use crate::edit::new_retry_id;
use crate::events::Events;
use crate::watch::Awaited;
use gpujob_core::api::quantity::format_mebibytes;
use gpujob_core::api::{GpuJob, GpuJobSpec, SaveChanges, TaskRecord, decode_spec};
use gpujob_core::model::ids::JobRef;
use gpujob_core::plan::Plan;
use gpujob_core::plan::policy::Policy;
use gpujob_edges::kubernetes::apply::{Target, decode_job};
use gpujob_edges::kubernetes::{ClusterError, own_jobs};

/// How often to try when other edits come between the decision and the write.
const MAX_TRIES: usize = 10;

pub struct Started {
    pub awaited: Awaited,
    /// The job's count of launches before the command changed it.
    pub earlier_launches: u64,
    /// The tasks launched before the command that keep running.
    pub tasks_going_on: Vec<TaskRecord>,
    /// Set if the job had ended, and the command has given it nothing to do.
    pub why_nothing_runs: Option<String>,
}

pub struct Submission<'a> {
    pub target: &'a Target,
    pub options: &'a Options,
    pub changed_config_maps: BTreeSet<&'a str>,
}

struct Finding {
    stored: Option<DynamicObject>,
    decision: Decision,
    retry_id: String,
}

impl Submission<'_> {
    /// Fails if the job would be refused as things stand, and changes nothing.
    pub async fn check(&self) -> Result<()> {
        self.find().await.map(drop)
    }

    /// Decides again whenever another edit has come between the decision and the write.
    pub async fn apply(&self, events: &Events) -> Result<Started> {
        for _ in 0..MAX_TRIES {
            let finding = self.find().await?;
            let Some(applied) = self.target_for(&finding).apply_job(finding.stored.as_ref()).await? else { continue };
            let name = applied.name_any();
            events.note(format!("gpujob/{name} applied"));
            let Finding { stored, decision, .. } = finding;
            if !decision.stopped_steps.is_empty() {
                events.note(format!("stopping the tasks of {}", Vec::from_iter(decision.stopped_steps).join(", ")));
            }
            if !decision.results_of_earlier_config_maps.is_empty() {
                events.note(format!(
                    "the results of {} are from the ConfigMap's earlier contents; to run some again: gpujob retry {name} \
                     --from STEP",
                    decision.results_of_earlier_config_maps.join(", ")
                ));
            }
            let stored = stored.map(|stored| stored.data).unwrap_or_default();
            return Ok(Started {
                awaited: Awaited::new(&*decode_job(&applied)?),
                earlier_launches: stored["status"]["launches"].as_u64().unwrap_or(0),
                tasks_going_on: decision.tasks_going_on,
                why_nothing_runs: decision.why_nothing_runs,
            });
        }
        bail!("something else keeps editing the job; stop that, or choose another --name")
    }

    async fn find(&self) -> Result<Finding> {
        let retry_id = new_retry_id();
        let Some(stored) = self.target.stored().await? else {
            return Ok(Finding { stored: None, decision: Decision::default(), retry_id });
        };
        let request = Request {
            spec: decode_spec(&self.target.object["spec"].to_string()),
            replace: self.options.replace,
            from: self.options.from.as_deref(),
            changed_config_maps: self.changed_config_maps.clone(),
            retry_id: retry_id.clone(),
        };
        let decision =
            decide(&*decode_job(&stored)?, &request, gpujob_edges::clock::wall()).map_err(|why| anyhow!(why))?;
        Ok(Finding { stored: Some(stored), decision, retry_id })
    }

    fn target_for(&self, Finding { stored, decision, retry_id }: &Finding) -> Target {
        let mut target = self.target.clone();
        if let (Some(from), Some(Value::Object(spec))) = (&decision.retry_from, target.object.get_mut("spec")) {
            spec.insert("retryId".into(), retry_id.as_str().into());
            spec.insert("retryFrom".into(), from.as_str().into());
        }
        // The annotation keeps the earlier commit if no new code runs, so that it names the code that made the results.
        let commit = match stored {
            Some(stored) if decision.keeps_code => stored.annotations().get(COMMIT_ANNOTATION).map(String::as_str),
            _ => self.options.commit.as_deref(),
        };
        if let (Some(commit), Some(Value::Object(metadata))) = (commit, target.object.get_mut("metadata")) {
            let annotations = metadata.entry("annotations").or_insert(Value::Null);
            if annotations.is_null() || annotations.is_object() {
                annotations[COMMIT_ANNOTATION] = json!(commit);
            }
        }
        target
    }
}

/// Fails if the name is taken, since a change to that job could stop a week's work.
///
/// If the cluster has a store, the steps save the files that they change, up to the size of the largest upload.
pub async fn create(kubernetes: &Kubernetes, mut spec: GpuJobSpec, options: &Options) -> Result<Started> {
    if let Some(python) = &options.python {
        spec.defaults.get_or_insert_default().python.get_or_insert(python.clone());
    }
    Plan::new(&spec, &JobRef::default(), &Policy::unlimited()).map_err(|problem| anyhow!("{problem}"))?;
    let name = options.name.clone().unwrap_or_else(|| format!("run-{:08x}", fastrand::u32(..)));
    let commit = options.commit.as_deref();
    let max_saved_bytes = if options.upload.is_some() || options.calls.is_some() {
        create_job(kubernetes, &name, &spec, commit, true).await?;
        let namespaces = BTreeSet::from([kubernetes.namespace.clone()]);
        let folders = Folders {
            project: options.upload.as_deref(),
            calls: options.calls.as_deref(),
            is_automatic: options.is_automatic,
        };
        let upload = Upload::pack(folders, &[&json!(spec)], kubernetes, namespaces.clone()).await?;
        spec.upload = Some(upload.digest.to_string());
        upload.send(&namespaces).await?;
        Some(upload.max_bytes)
    } else {
        store_limit(kubernetes).await.unwrap_or_else(|error| {
            kubernetes
                .events
                .note(format!("warning: the command's files will stay only in its sandbox, since {error}"));
            None
        })
    };
    for step in &mut spec.steps {
        step.save_changes =
            max_saved_bytes.map(|bytes| SaveChanges { max_size: format_mebibytes(bytes >> 20).as_str().into() });
    }
    let job = create_job(kubernetes, &name, &spec, commit, false).await?;
    kubernetes.events.note(format!("gpujob/{name} created"));
    let awaited = Awaited::created(job, spec);
    Ok(Started { awaited, earlier_launches: 0, tasks_going_on: Vec::new(), why_nothing_runs: None })
}

async fn create_job(
    kubernetes: &Kubernetes,
    name: &str,
    spec: &GpuJobSpec,
    commit: Option<&str>,
    dry_run: bool,
) -> Result<JobRef> {
    let mut object = DynamicObject::new(name, &GpuJob::api_resource()).data(json!({"spec": spec}));
    object.metadata.annotations = commit.map(|commit| [(COMMIT_ANNOTATION.into(), commit.into())].into());
    match own_jobs::create(kubernetes.client.clone(), &kubernetes.namespace, &object, dry_run).await {
        Err(ClusterError::Refused { code: 409, .. }) => {
            bail!("there is a GpuJob {name} already; choose another name, or leave the name out")
        }
        Err(error @ (ClusterError::Transport(_) | ClusterError::TimedOut)) if !dry_run => {
            let doubt =
                format!("the GpuJob {name} may have been created; before you try again, see gpujob status {name}");
            Err(anyhow::Error::new(error).context(doubt))
        }
        created => Ok(created?),
    }
}
