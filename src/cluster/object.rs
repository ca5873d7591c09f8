//! A GpuJob as it arrives. Spec and status stay raw here, so that no object can make a whole list undecodable.

use k8s_openapi::apimachinery::pkg::apis::meta::v1::{ObjectMeta, Time};
use kube::Resource;
use serde::{Deserialize, Deserializer};
use serde_json::value::RawValue;

use crate::api::{GpuJob, decode_spec, decode_status};
use crate::engine::io::{JobObject, JobRef};
use crate::engine::time::Moment;

#[derive(Clone, Debug, Deserialize, Resource)]
#[resource(inherit = GpuJob)]
pub struct RawJob {
    #[serde(deserialize_with = "slim_metadata")]
    pub metadata: ObjectMeta,
    spec: Option<Box<RawValue>>,
    status: Option<Box<RawValue>>,
}

/// Leaves out `managedFields`, which nests as deeply as the spec does and so could exceed the parser's limit.
pub fn slim_metadata<'de, D: Deserializer<'de>>(deserializer: D) -> Result<ObjectMeta, D::Error> {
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
    }
    let Slim { name, namespace, uid, resource_version, generation, creation_timestamp, deletion_timestamp, finalizers } =
        Slim::deserialize(deserializer)?;
    let rest = ObjectMeta::default();
    Ok(ObjectMeta {
        name,
        namespace,
        uid,
        resource_version,
        generation,
        creation_timestamp,
        deletion_timestamp,
        finalizers,
        ..rest
    })
}

impl RawJob {
    pub fn uid(&self) -> String {
        self.metadata.uid.clone().unwrap_or_default()
    }

    pub fn decode(self) -> Box<JobObject> {
        let uid = self.uid();
        let text = |raw: Option<Box<RawValue>>| raw.map_or("{}".into(), Box::<str>::from);
        let metadata = self.metadata;
        Box::new(JobObject {
            job: JobRef {
                uid,
                namespace: metadata.namespace.unwrap_or_default(),
                name: metadata.name.unwrap_or_default(),
            },
            // A custom resource's versions are integers that only grow.
            version: metadata.resource_version.and_then(|version| version.parse().ok()).unwrap_or(0),
            generation: metadata.generation.unwrap_or(0),
            created: metadata.creation_timestamp.as_ref().map(Moment::from).unwrap_or_default(),
            deleted: metadata.deletion_timestamp.as_ref().map(Moment::from),
            finalizers: metadata.finalizers.unwrap_or_default(),
            spec: decode_spec(&text(self.spec)),
            status: decode_status(&text(self.status)),
        })
    }
}
