//! Collects the spec, labels and annotations of an imported job, and turns them into a valid manifest.

use std::collections::BTreeMap;

use serde_json::{Value, json};

use super::fields::Fields;
use super::names::PLACEHOLDER_NAMESPACE;
use crate::manifest::{Judge, is_label_key, is_label_value};
use gpujob_core::api::{API_VERSION, Concurrency, FieldError, GpuJobSpec, GpuServiceSpec, Step};
use gpujob_core::plan::policy::Policy;

// Allow all users and paths, since only the operator knows the real policy. The importers write notes on them instead.
thread_local!(static JUDGE: Judge = Judge::new(Policy::unlimited(), PLACEHOLDER_NAMESPACE));

#[derive(Default)]
pub struct Draft {
    pub spec: GpuJobSpec,
    labels: BTreeMap<String, String>,
    annotations: BTreeMap<String, String>,
}

pub struct Timing {
    pub schedule: String,
    pub time_zone: Option<String>,
    pub concurrency: Concurrency,
    pub starting_deadline_seconds: Option<u32>,
    pub suspend: bool,
}

impl Draft {
    pub fn new(system: &str, id: &str) -> Self {
        let mut draft = Self::default();
        draft.annotate("gpujob.dev/imported-from", Some(format!("{system}:{id}")));
        draft
    }

    pub fn annotate(&mut self, key: &str, value: Option<String>) {
        if let Some(value) = value {
            self.annotations.insert(key.into(), value);
        }
    }

    pub fn read_labels(&mut self, mut labels: Fields) -> Result<(), FieldError> {
        for key in labels.keys() {
            let value = labels.take(&key)?.unwrap_or_default();
            if let Some(note) = self.add_label(&key, value) {
                labels.note(&key, note);
            }
        }
        Ok(())
    }

    /// Returns a note if the entry was left out, or became an annotation instead.
    pub fn add_label(&mut self, key: &str, value: String) -> Option<&'static str> {
        if !is_label_key(key) {
            Some("not carried over: Kubernetes allows no such label name")
        } else if self.labels.contains_key(key) || self.annotations.contains_key(key) {
            Some("not carried over: the name is already used")
        } else if value.is_empty() || is_label_value(&value) {
            self.labels.insert(key.into(), value);
            None
        } else {
            self.annotations.insert(key.into(), value);
            Some("becomes an annotation, since Kubernetes allows no such label value")
        }
    }

    /// Builds a GpuCronJob if there is a timing, and otherwise a GpuJob. An error says why a cluster would refuse the
    /// manifest, worded to follow the job's name.
    pub fn manifest(&self, name: &str, timing: Option<Timing>) -> Result<Value, String> {
        let (kind, spec) = match timing {
            None => ("GpuJob", json!(self.spec)),
            Some(timing) => ("GpuCronJob", self.cron_spec(timing)),
        };
        self.valid_manifest(kind, name, spec)
    }

    /// Builds a GpuJob with `generateName`, so that each submission is a job of its own.
    pub fn submission_manifest(&self, name: &str) -> Result<Value, String> {
        let mut manifest = self.manifest(name, None)?;
        if let Some(metadata) = manifest["metadata"].as_object_mut() {
            metadata.remove("name");
            metadata.insert("generateName".into(), format!("{name}-").into());
        }
        Ok(manifest)
    }

    pub fn service_manifest(&self, name: &str, spec: &GpuServiceSpec, template: &Step) -> Result<Value, String> {
        let mut template = json!(template);
        if let Some(fields) = template.as_object_mut() {
            fields.remove("name");
        }
        let mut spec = json!(spec);
        spec["template"] = template;
        self.valid_manifest("GpuService", name, without_empty_fields(spec))
    }

    fn valid_manifest(&self, kind: &str, name: &str, spec: Value) -> Result<Value, String> {
        let metadata =
            without_empty_fields(json!({"name": name, "labels": self.labels, "annotations": self.annotations}));
        let manifest = json!({"apiVersion": API_VERSION, "kind": kind, "metadata": metadata, "spec": spec});
        if let Some(error) = JUDGE.with(|judge| judge.errors(&manifest)).first() {
            return Err(format!("cannot become a valid {kind}: {error}"));
        }
        Ok(manifest)
    }

    fn cron_spec(&self, timing: Timing) -> Value {
        let metadata = without_empty_fields(json!({"labels": self.labels}));
        without_empty_fields(json!({
            "schedule": timing.schedule,
            "timeZone": timing.time_zone,
            "concurrencyPolicy": timing.concurrency,
            "startingDeadlineSeconds": timing.starting_deadline_seconds,
            "suspend": timing.suspend.then_some(true),
            "jobTemplate": without_empty_fields(json!({"metadata": metadata, "spec": self.spec})),
        }))
    }
}

fn without_empty_fields(mut object: Value) -> Value {
    if let Some(fields) = object.as_object_mut() {
        fields.retain(|_, value| !value.is_null() && *value != json!({}));
    }
    object
}
