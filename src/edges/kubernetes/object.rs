//! Kubernetes objects whose spec and status are still JSON text, so that one bad object cannot fail a whole list.

use std::borrow::Cow;
use std::collections::BTreeMap;
use std::marker::PhantomData;

use k8s_openapi::NamespaceResourceScope;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::{ObjectMeta, OwnerReference, Time};
use kube::Resource;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Deserializer};
use serde_json::Value;
use serde_json::value::RawValue;

use gpujob_core::api::{
    GpuCronJob, GpuJob, GpuQuota, GpuService, HEALTHY_WHEN, check_spec_size, decode_field, decode_spec, decode_status,
};
use gpujob_core::model::ids::{JobRef, JobUid};
use gpujob_core::model::objects::{CronObject, JobObject, QuotaObject, ServiceObject};
use gpujob_core::model::time::Moment;

pub type RawJob = Raw<GpuJob>;

#[derive(Clone, Debug, Deserialize)]
#[serde(bound = "")]
pub struct Raw<K> {
    #[serde(deserialize_with = "slim_metadata")]
    metadata: ObjectMeta,
    spec: Option<Box<RawValue>>,
    status: Option<Box<RawValue>>,
    #[serde(skip)]
    kind: PhantomData<K>,
}

impl<K: Resource<DynamicType = ()>> Resource for Raw<K> {
    type DynamicType = ();
    type Scope = NamespaceResourceScope;

    fn kind(unit: &()) -> Cow<'_, str> {
        K::kind(unit)
    }

    fn group(unit: &()) -> Cow<'_, str> {
        K::group(unit)
    }

    fn version(unit: &()) -> Cow<'_, str> {
        K::version(unit)
    }

    fn plural(unit: &()) -> Cow<'_, str> {
        K::plural(unit)
    }

    fn meta(&self) -> &ObjectMeta {
        &self.metadata
    }

    fn meta_mut(&mut self) -> &mut ObjectMeta {
        &mut self.metadata
    }
}

impl<K> Raw<K> {
    /// The string at a JSON pointer.
    pub fn text_in_spec(&self, pointer: &str) -> Option<String> {
        text_at(self.spec.as_ref()?, pointer)
    }

    pub fn text_in_status(&self, pointer: &str) -> Option<String> {
        text_at(self.status.as_ref()?, pointer)
    }

    pub fn status_json(&self) -> &str {
        self.status.as_ref().map_or("", |status| status.get())
    }

    pub fn uid(&self) -> JobUid {
        self.metadata.uid.clone().unwrap_or_default().into()
    }

    fn id(&self) -> JobRef {
        JobRef {
            uid: self.uid(),
            namespace: self.metadata.namespace.clone().unwrap_or_default(),
            name: self.metadata.name.clone().unwrap_or_default(),
        }
    }

    /// A custom resource's versions are integers that only grow.
    fn resource_version(&self) -> u64 {
        self.metadata.resource_version.as_ref().and_then(|version| version.parse().ok()).unwrap_or(0)
    }

    fn spec_text(&self) -> Result<&str, String> {
        let json = json_text(&self.spec);
        check_spec_size(json)?;
        Ok(json)
    }

    fn decoded_spec<S: DeserializeOwned>(&self) -> Result<S, String> {
        decode_field("spec", self.spec_text()?)
    }

    fn created(&self) -> Moment {
        self.metadata.creation_timestamp.as_ref().map(Moment::from).unwrap_or_default()
    }
}

fn text_at(json: &RawValue, pointer: &str) -> Option<String> {
    let value: Value = serde_json::from_str(json.get()).ok()?;
    Some(value.pointer(pointer)?.as_str()?.into())
}

/// Leaves out `managedFields`, which nests as deeply as the spec does and so could exceed the parser's limit.
fn slim_metadata<'de, D: Deserializer<'de>>(deserializer: D) -> Result<ObjectMeta, D::Error> {
    #[derive(Deserialize)]
    #[serde(rename_all = "camelCase")]
    struct Slim {
        name: Option<String>,
        namespace: Option<String>,
        uid: Option<String>,
        resource_version: Option<String>,
        generation: Option<i64>,
        creation_timestamp: Option<Time>,
        deletion_timestamp: Option<Time>,
        finalizers: Option<Vec<String>>,
        annotations: Option<BTreeMap<String, String>>,
        owner_references: Option<Vec<OwnerReference>>,
    }
    let slim = Slim::deserialize(deserializer)?;
    Ok(ObjectMeta {
        name: slim.name,
        namespace: slim.namespace,
        uid: slim.uid,
        resource_version: slim.resource_version,
        generation: slim.generation,
        creation_timestamp: slim.creation_timestamp,
        deletion_timestamp: slim.deletion_timestamp,
        finalizers: slim.finalizers,
        annotations: slim.annotations,
        owner_references: slim.owner_references,
        ..ObjectMeta::default()
    })
}

/// A part that is absent reads as an empty object.
fn json_text(raw: &Option<Box<RawValue>>) -> &str {
    raw.as_ref().map_or("{}", |raw| raw.get())
}

impl Raw<GpuJob> {
    pub fn decode(self) -> Box<JobObject> {
        let metadata = &self.metadata;
        Box::new(JobObject {
            job: self.id(),
            version: self.resource_version(),
            generation: metadata.generation.unwrap_or(0),
            created: self.created(),
            deleted: metadata.deletion_timestamp.as_ref().map(Moment::from),
            finalizers: metadata.finalizers.clone().unwrap_or_default(),
            owner: self.owner_uid(),
            healthy_when_running: self.annotation(HEALTHY_WHEN) == Some("Running"),
            spec: decode_spec(json_text(&self.spec)),
            status: decode_status(json_text(&self.status)),
        })
    }

    fn owner_uid(&self) -> Option<JobUid> {
        let owners = self.metadata.owner_references.as_ref()?;
        let owner =
            owners.iter().find(|owner| owner.kind == GpuCronJob::kind(&()) || owner.kind == GpuService::kind(&()))?;
        Some(owner.uid.as_str().into())
    }

    fn annotation(&self, key: &str) -> Option<&str> {
        self.metadata.annotations.as_ref()?.get(key).map(String::as_str)
    }
}

impl Raw<GpuQuota> {
    pub fn decode(self) -> QuotaObject {
        let JobRef { namespace, name, .. } = self.id();
        QuotaObject {
            namespace,
            name,
            spec: self.decoded_spec(),
            status: serde_json::from_str(json_text(&self.status)).ok(),
        }
    }
}

impl Raw<GpuService> {
    pub fn decode(self) -> ServiceObject {
        ServiceObject {
            id: self.id(),
            version: self.resource_version(),
            generation: self.metadata.generation.unwrap_or(0),
            deleted: self.metadata.deletion_timestamp.is_some(),
            spec: self.decoded_spec(),
            status: serde_json::from_str(json_text(&self.status)).unwrap_or_default(),
        }
    }
}

impl Raw<GpuCronJob> {
    pub fn decode(self) -> CronObject {
        CronObject {
            id: self.id(),
            version: self.resource_version(),
            generation: self.metadata.generation.unwrap_or(0),
            created: self.created(),
            deleted: self.metadata.deletion_timestamp.is_some(),
            spec: self.decoded_spec(),
            template: self.template_as_written().unwrap_or_default(),
            status: serde_json::from_str(json_text(&self.status)).unwrap_or_default(),
        }
    }

    fn template_as_written(&self) -> Option<Value> {
        let mut spec: Value = serde_json::from_str(self.spec_text().ok()?).ok()?;
        spec.get_mut("jobTemplate").map(Value::take)
    }
}
