//! `gpujob run -f`

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};

use anyhow::{anyhow, ensure};
use kube::ResourceExt;
use kube::api::DynamicObject;

use super::overrides::Overrides;
use super::started::Started;
use crate::api::{StepPhase, StepStatus};
use crate::cli::shared::input::{self, Input};
use crate::cli::shared::kubernetes::{KubeFlags, Kubernetes};
use crate::cli::shared::output::note;
use crate::cli::upload::Upload;
use crate::cluster::ClusterError;
use crate::cluster::apply::Target;
use crate::manifest::{Document, File, Judge};
use crate::model::ids::JobRef;
use crate::plan::policy::Policy;

struct Manifest {
    file: String,
    document: Document,
}

/// A manifest, and the place in the API that it is applied to.
struct Object {
    manifest: Manifest,
    target: Target,
}

pub async fn apply(
    paths: &[PathBuf],
    overrides: &Overrides,
    folder: Option<&Path>,
    kube: &KubeFlags,
) -> anyhow::Result<(Kubernetes, Vec<Started>)> {
    let mut manifests = read_manifests(paths)?;
    let jobs = manifests.iter_mut().filter(|manifest| manifest.document.own_kind() == Some("GpuJob"));
    overrides.apply(jobs.map(|manifest| &mut manifest.document.value).collect())?;
    let kubernetes = kube.connect().await?;
    let mut namespaces = BTreeSet::new();
    for manifest in &manifests {
        manifest.check_namespace(kube.namespace.as_deref())?;
        if manifest.document.job_spec_pointer().is_some() {
            namespaces.insert(manifest.namespace().unwrap_or(&kubernetes.namespace).to_owned());
        }
    }
    let mut upload = None;
    if let Some(folder) = folder
        && !namespaces.is_empty()
    {
        let packed = Upload::pack(folder, &kubernetes, namespaces).await?;
        manifests.iter_mut().for_each(|manifest| manifest.set_upload(&packed));
        upload = Some(packed);
    }
    let judge = Judge::new(Policy::unlimited(), &kubernetes.namespace);
    let mut objects = Vec::new();
    for manifest in manifests {
        let target = Target::find(&kubernetes.client, &kubernetes.namespace, &manifest.document.value).await;
        let target = target.map_err(|error| manifest.explain(error, &judge))?;
        objects.push(Object { manifest, target });
    }
    ensure!(objects.iter().any(Object::is_job), "the input holds no GpuJob; use kubectl apply");
    // Jobs are applied last, so that none starts with the previous version of its scripts and Secrets.
    objects.sort_by_key(Object::is_job);
    dry_run_all(&objects, &judge).await?;
    if let Some(upload) = upload {
        upload.send().await?;
    }
    let started = apply_all(&objects, &judge, &kubernetes).await?;
    Ok((kubernetes, started))
}

fn read_manifests(paths: &[PathBuf]) -> anyhow::Result<Vec<Manifest>> {
    let mut manifests = Vec::new();
    for path in input::expand_folders(paths)? {
        let Input { name, bytes } = Input::read(&path)?;
        let file = File::read(&bytes).map_err(|problem| anyhow!("{name}:{}: {}", problem.line, problem.message))?;
        for warning in &file.warnings {
            note(format!("{name}:{}: warning: {}", warning.line, warning.message));
        }
        for document in file.documents {
            manifests.push(Manifest { file: name.clone(), document });
        }
    }
    Ok(manifests)
}

/// Tries every object first, so that nothing is changed if anything would be refused.
async fn dry_run_all(objects: &[Object], judge: &Judge) -> anyhow::Result<()> {
    for object in objects {
        match object.apply(true).await {
            Ok(_) => {}
            // An object cannot be tried if its namespace is still to be created.
            Err(ClusterError::Refused { code: 404, .. }) => {}
            Err(error) => return Err(object.manifest.explain(error, judge)),
        }
    }
    Ok(())
}

/// Returns the GpuJobs among the objects.
async fn apply_all(objects: &[Object], judge: &Judge, kubernetes: &Kubernetes) -> anyhow::Result<Vec<Started>> {
    let mut jobs = Vec::new();
    for object in objects {
        let mut steps_of_earlier_upload = Vec::new();
        if object.is_job() {
            steps_of_earlier_upload = object.manifest.compare_upload(kubernetes).await;
        }
        let applied = object.apply(false).await.map_err(|error| object.manifest.explain(error, judge))?;
        let name = applied.name_any();
        let kind = object.manifest.document.value["kind"].as_str().unwrap_or_default();
        note(format!("{}/{name} applied", kind.to_lowercase()));
        if object.is_job() {
            let uid = applied.uid().unwrap_or_default();
            let namespace = applied.namespace().unwrap_or_default();
            let earlier_launches = applied.data["status"]["launches"].as_u64().unwrap_or(0);
            jobs.push(Started { job: JobRef { uid, namespace, name }, earlier_launches, steps_of_earlier_upload });
        }
    }
    Ok(jobs)
}

impl Object {
    fn is_job(&self) -> bool {
        self.manifest.document.own_kind() == Some("GpuJob")
    }

    async fn apply(&self, dry_run: bool) -> Result<DynamicObject, ClusterError> {
        if self.is_job() { self.target.apply_job(dry_run).await } else { self.target.apply(dry_run).await }
    }
}

impl Manifest {
    fn namespace(&self) -> Option<&str> {
        self.document.value["metadata"]["namespace"].as_str()
    }

    /// Returns the steps that have succeeded with another upload than this manifest's, and warns if it drops the upload.
    async fn compare_upload(&self, kubernetes: &Kubernetes) -> Vec<StepStatus> {
        let value = &self.document.value;
        let Some(name) = value["metadata"]["name"].as_str() else { return Vec::new() };
        let kubernetes = kubernetes.in_namespace(self.namespace().unwrap_or(&kubernetes.namespace));
        let Ok(earlier) = kubernetes.job(name).await else { return Vec::new() };
        match (earlier.spec.ok().and_then(|spec| spec.upload), value["spec"]["upload"].as_str()) {
            // The job would go on with whatever its workspace has, or with no code at all.
            (Some(_), None) => {
                note(format!(
                    "warning: this removes the upload of {name}; to keep it, run this again with --upload DIR"
                ));
                Vec::new()
            }
            (before, now) if before.as_deref() == now => Vec::new(),
            _ => {
                let steps = earlier.status.map(|status| status.steps).unwrap_or_default();
                steps.into_iter().filter(|step| step.phase == StepPhase::Succeeded).collect()
            }
        }
    }

    fn set_upload(&mut self, upload: &Upload) {
        let spec = self
            .document
            .job_spec_pointer()
            .and_then(|pointer| self.document.value.pointer_mut(pointer)?.as_object_mut());
        if let Some(spec) = spec {
            spec.insert("upload".into(), upload.digest.to_string().into());
        }
    }

    fn check_namespace(&self, namespace_flag: Option<&str>) -> anyhow::Result<()> {
        let Self { file, document } = self;
        if let Some(given) = namespace_flag
            && let Some(written) = self.namespace()
        {
            ensure!(given == written, "{file}:{}: the namespace is {written}, but -n says {given}", document.line());
        }
        Ok(())
    }

    /// The API server decides what is valid, since its CRD may be newer than this program. When it refuses, this
    /// program's own messages are shown if it has any, because they come with a line number and a hint.
    fn explain(&self, error: ClusterError, judge: &Judge) -> anyhow::Error {
        let Self { file, document } = self;
        let problems = judge.problems(document);
        let is_refused_as_invalid = matches!(error, ClusterError::Refused { code: 400 | 413 | 422 | 500, .. });
        if is_refused_as_invalid && let Some((last, others)) = problems.split_last() {
            for problem in others {
                note(format!("error: {file}:{}: {}", problem.line, problem.message));
            }
            return anyhow!("{file}:{}: {}", last.line, last.message);
        }
        anyhow::Error::from(error).context(format!("{file}:{}", document.line()))
    }
}
