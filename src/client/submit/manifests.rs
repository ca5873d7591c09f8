//! Applies manifests of any kinds, in an order in which no step starts with outdated code.

use std::collections::BTreeSet;
use std::path::PathBuf;

use anyhow::{Result, anyhow, bail, ensure};
use kube::ResourceExt;
use serde_json::Value;

use super::decision::{check_other_job, forgotten_upload};
use super::input::{self, Input};
use super::options::Options;
use super::python::set_default;
use super::submission::{Started, Submission};
use super::upload::{Folders, Upload};
use crate::connect::Kubernetes;
use crate::events::Events;
use gpujob_core::plan::policy::Policy;
use gpujob_edges::kubernetes::ClusterError;
use gpujob_edges::kubernetes::apply::Target;
use gpujob_import::manifest::{Document, File, Judge};

struct Manifest {
    file: String,
    document: Document,
}

struct Object {
    manifest: Manifest,
    target: Target,
}

/// A ConfigMap that exists, and gets other contents.
struct ChangedConfigMap {
    namespace: String,
    name: String,
}

/// Returns the GpuJobs of the input. All checks run before anything is uploaded or applied.
pub async fn apply(kubernetes: &Kubernetes, files: &[PathBuf], options: &Options) -> Result<Vec<Started>> {
    let events = &kubernetes.events;
    let mut manifests = read_manifests(files, events)?;
    let jobs = manifests.iter_mut().filter(|manifest| manifest.is_job());
    options.override_in(jobs.map(|manifest| &mut manifest.document.value).collect())?;
    if let Some(step) = &options.from {
        check_from(step, &manifests)?;
    }
    if let Some(python) = &options.python {
        for Manifest { file, document } in &mut manifests {
            set_default(document, python, file, events);
        }
    }
    let mut namespaces = BTreeSet::new();
    for manifest in &manifests {
        manifest.check_namespace(options.required_namespace.as_deref())?;
        if manifest.document.upload_holder_pointer().is_some() {
            namespaces.insert(manifest.namespace().unwrap_or(&kubernetes.namespace).to_owned());
        }
    }
    let has_work = !namespaces.is_empty();
    let mut upload = None;
    if let Some(folder) = &options.upload
        && has_work
    {
        let specs = Vec::from_iter(manifests.iter().filter_map(Manifest::upload_holder));
        let packed = Upload::pack(Folders::of_project(folder), &specs, kubernetes, namespaces).await?;
        manifests.iter_mut().for_each(|manifest| manifest.set_upload(&packed));
        upload = Some(packed);
    }
    let judge = Judge::new(Policy::unlimited(), &kubernetes.namespace);
    let mut objects = Vec::new();
    for manifest in manifests {
        let target = Target::find(&kubernetes.client, &kubernetes.namespace, &manifest.document.value).await;
        let target = target.map_err(|error| manifest.explain(error, &judge, events))?;
        objects.push(Object { manifest, target });
    }
    ensure!(has_work, "the input holds no GpuJob, GpuCronJob or GpuService; use kubectl apply");
    let mut needing_upload = BTreeSet::new();
    if let Some(upload) = &upload {
        for object in objects.iter_mut().filter(|object| object.manifest.upload_holder().is_some()) {
            let namespace = object.manifest.namespace().unwrap_or(&kubernetes.namespace).to_owned();
            if !object.keep_equal_archive(upload, &namespace).await? {
                needing_upload.insert(namespace);
            }
        }
    }
    // Apply jobs, cron jobs and services last, so that no step starts with old scripts or Secrets.
    objects.sort_by_key(|object| object.manifest.document.upload_holder_pointer().is_some());
    let changed_config_maps = dry_run_all(&objects, &judge, events).await?;
    let (jobs, others): (Vec<&Object>, Vec<&Object>) = objects.iter().partition(|object| object.manifest.is_job());
    if !options.replace {
        for object in &others {
            object.check_upload_is_kept().await?;
        }
    }
    check_other_jobs(&changed_config_maps, &jobs, kubernetes).await?;
    let mut submissions = Vec::new();
    for Object { manifest, target } in jobs {
        let namespace = manifest.namespace().unwrap_or(&kubernetes.namespace);
        let changed_config_maps = names_in(namespace, &changed_config_maps);
        submissions.push(Submission { target, options, changed_config_maps });
    }
    check_all(&submissions).await?;
    // Namespaces are applied before the upload, because the store takes an upload only for a namespace that exists.
    let (namespaces, others): (Vec<&Object>, Vec<&Object>) =
        others.into_iter().partition(|object| object.manifest.kind() == "Namespace");
    apply_all(&namespaces, &judge, events).await?;
    if let Some(upload) = upload {
        upload.send(&needing_upload).await?;
        // The jobs are checked again, since one may have started or ended in the minutes that sending can take.
        check_all(&submissions).await?;
    }
    apply_all(&others, &judge, events).await?;
    let mut started = Vec::new();
    for submission in &submissions {
        started.push(submission.apply(events).await?);
    }
    Ok(started)
}

async fn apply_all(objects: &[&Object], judge: &Judge, events: &Events) -> Result<()> {
    for Object { manifest, target } in objects {
        let applied = target.apply(false).await.map_err(|error| manifest.explain(error, judge, events))?;
        events.note(format!("{}/{} applied", manifest.kind().to_lowercase(), applied.name_any()));
    }
    Ok(())
}

fn check_from(step: &str, manifests: &[Manifest]) -> Result<()> {
    let jobs: Vec<&Manifest> = manifests.iter().filter(|manifest| manifest.is_job()).collect();
    ensure!(jobs.len() == 1, "--from is for one GpuJob, and the input has {}", jobs.len());
    let steps = jobs[0].document.value["spec"]["steps"].as_array().into_iter().flatten();
    let names: Vec<&str> = steps.filter_map(|step| step["name"].as_str()).collect();
    ensure!(names.contains(&step), "--from {step}: the GpuJob has no such step; it has {}", names.join(", "));
    Ok(())
}

/// Refuses a change to a ConfigMap that a job outside the input still needs. `decide` judges the input's own jobs.
async fn check_other_jobs(changed: &[ChangedConfigMap], submitted: &[&Object], kubernetes: &Kubernetes) -> Result<()> {
    for namespace in BTreeSet::from_iter(changed.iter().map(|changed| changed.namespace.as_str())) {
        let is_submitted = |name: &str| {
            submitted.iter().any(|Object { manifest, target }| {
                manifest.namespace().unwrap_or(&kubernetes.namespace) == namespace
                    && target.object["metadata"]["name"] == name
            })
        };
        for job in kubernetes.jobs(Some(namespace)).await? {
            if !is_submitted(&job.job.name) {
                check_other_job(&job, &names_in(namespace, changed)).map_err(|why| anyhow!(why))?;
            }
        }
    }
    Ok(())
}

fn names_in<'a>(namespace: &str, changed: &'a [ChangedConfigMap]) -> BTreeSet<&'a str> {
    changed.iter().filter(|changed| changed.namespace == namespace).map(|changed| changed.name.as_str()).collect()
}

async fn check_all(submissions: &[Submission<'_>]) -> Result<()> {
    for submission in submissions {
        submission.check().await?;
    }
    Ok(())
}

fn read_manifests(paths: &[PathBuf], events: &Events) -> Result<Vec<Manifest>> {
    let mut manifests = Vec::new();
    for path in input::expand_folders(paths)? {
        let Input { name, bytes } = Input::read(&path)?;
        let file = File::read(&bytes).map_err(|problem| anyhow!("{name}:{}: {}", problem.line, problem.message))?;
        for warning in &file.warnings {
            events.note(format!("{name}:{}: warning: {}", warning.line, warning.message));
        }
        for document in file.documents {
            manifests.push(Manifest { file: name.clone(), document });
        }
    }
    Ok(manifests)
}

/// Tries every object first, so that nothing is changed if anything would be refused.
async fn dry_run_all(objects: &[Object], judge: &Judge, events: &Events) -> Result<Vec<ChangedConfigMap>> {
    let mut changed_config_maps = Vec::new();
    for object in objects {
        match object.dry_run().await {
            Ok(changed) => changed_config_maps.extend(changed),
            // An object cannot be tried if its namespace is still to be created.
            Err(ClusterError::Refused { code: 404, .. }) => {}
            Err(error) => return Err(object.manifest.explain(error, judge, events)),
        }
    }
    Ok(changed_config_maps)
}

impl Object {
    /// Keeps the stored object's upload if that is an archive of the same files, as earlier releases sent. The tree's
    /// digest would count as new code, and run a failed step again or replace a service's replicas.
    async fn keep_equal_archive(&mut self, upload: &Upload, namespace: &str) -> Result<bool> {
        let Some(holder) = self.manifest.document.upload_holder_pointer() else { return Ok(false) };
        let Some(stored) = self.target.stored().await? else { return Ok(false) };
        let pointer = format!("{holder}/upload");
        let stored_digest = stored.data.pointer(&pointer).and_then(|digest| digest.as_str()?.parse().ok());
        let Some(stored_digest) = stored_digest else { return Ok(false) };
        if stored_digest == upload.digest || !upload.equals_archive(namespace, stored_digest).await? {
            return Ok(false);
        }
        if let Some(digest) = self.target.object.pointer_mut(&pointer) {
            *digest = stored_digest.to_string().into();
        }
        Ok(true)
    }

    /// Refuses to remove the upload of a GpuCronJob or a GpuService. For a GpuJob, `decide` does that.
    async fn check_upload_is_kept(&self) -> Result<()> {
        let Some(holder) = self.manifest.document.upload_holder_pointer() else { return Ok(()) };
        let has_upload = |object: &Value| object.pointer(holder).is_some_and(|spec| spec["upload"].is_string());
        if !has_upload(&self.target.object)
            && let Some(stored) = self.target.stored().await?
            && has_upload(&stored.data)
        {
            bail!(forgotten_upload(&stored.name_any()));
        }
        Ok(())
    }

    async fn dry_run(&self) -> Result<Option<ChangedConfigMap>, ClusterError> {
        if self.manifest.is_job() {
            return self.target.try_job().await.map(|()| None);
        }
        let applied = self.target.apply(true).await?;
        if self.manifest.kind() != "ConfigMap" {
            return Ok(None);
        }
        let Some(stored) = self.target.stored().await? else { return Ok(None) };
        let is_changed = ["data", "binaryData"].iter().any(|field| stored.data[field] != applied.data[field]);
        let namespace = applied.namespace().unwrap_or_default();
        Ok(is_changed.then(|| ChangedConfigMap { namespace, name: applied.name_any() }))
    }
}

impl Manifest {
    fn kind(&self) -> &str {
        self.document.value["kind"].as_str().unwrap_or_default()
    }

    fn is_job(&self) -> bool {
        self.kind() == "GpuJob"
    }

    fn namespace(&self) -> Option<&str> {
        self.document.value["metadata"]["namespace"].as_str()
    }

    fn upload_holder(&self) -> Option<&Value> {
        self.document.value.pointer(self.document.upload_holder_pointer()?)
    }

    fn set_upload(&mut self, upload: &Upload) {
        let spec = self
            .document
            .upload_holder_pointer()
            .and_then(|pointer| self.document.value.pointer_mut(pointer)?.as_object_mut());
        if let Some(spec) = spec {
            spec.insert("upload".into(), upload.digest.to_string().into());
        }
    }

    fn check_namespace(&self, namespace_flag: Option<&str>) -> Result<()> {
        let Self { file, document } = self;
        if let Some(given) = namespace_flag
            && let Some(written) = self.namespace()
        {
            ensure!(given == written, "{file}:{}: the namespace is {written}, but -n says {given}", document.line());
        }
        Ok(())
    }

    /// If the API server refuses the object as invalid, prefers this program's messages, which have a line number and a
    /// hint. The API server still decides what is valid, since its CRD may be newer than this program.
    fn explain(&self, error: ClusterError, judge: &Judge, events: &Events) -> anyhow::Error {
        let Self { file, document } = self;
        let problems = judge.problems(document);
        let is_refused_as_invalid = matches!(error, ClusterError::Refused { code: 400 | 413 | 422 | 500, .. });
        if is_refused_as_invalid && let Some((last, others)) = problems.split_last() {
            for problem in others {
                events.note(format!("error: {file}:{}: {}", problem.line, problem.message));
            }
            return anyhow!("{file}:{}: {}", last.line, last.message);
        }
        anyhow::Error::from(error).context(format!("{file}:{}", document.line()))
    }
}
