//! Validates an object without a cluster: whether the API server would store it, and the controller would then run it.
//!
//! The checks are the CRDs' own schemas and CEL rules and the controller's own code, so they cannot diverge from a
//! cluster's.

use std::collections::BTreeMap;

use kube_cel::{CompiledSchema, Validator, compile_schema};
use serde_json::{Value, json};

use super::file::Document;
use super::problem::Problem;
use super::{metadata, schema};
use gpujob_core::api::{API_VERSION, FieldError, GpuJobSpec, SCHEMA, all_crds, decode_value};
use gpujob_core::model::cron::runs_around;
use gpujob_core::model::ids::JobRef;
use gpujob_core::model::time::Moment;
use gpujob_core::plan::Plan;
use gpujob_core::plan::policy::Policy;
use gpujob_core::plan::quota::caps;
use gpujob_core::plan::service::ServicePlan;

/// etcd's default limit on a request.
const MAX_OBJECT_BYTES: usize = 1536 << 10;
/// As long as a real UID, so that the limit on a launch's size is checked correctly.
const PLACEHOLDER_UID: &str = "00000000-0000-0000-0000-000000000000";

pub struct Judge {
    crds_by_kind: BTreeMap<String, Crd>,
    cel_validator: Validator,
    policy: Policy,
    /// The namespace of an object that names none.
    default_namespace: String,
}

struct Crd {
    schema: Value,
    cel_rules: CompiledSchema,
}

impl Crd {
    fn new(definition: &Value) -> Option<Self> {
        let mut schema = definition.pointer(SCHEMA)?.clone();
        let cel_rules = compile_schema(&schema);
        // Add the fields that every Kubernetes object has, since a CRD leaves them out.
        let properties = schema["properties"].as_object_mut()?;
        properties.insert("apiVersion".into(), json!({}));
        properties.insert("kind".into(), json!({}));
        properties.insert("metadata".into(), metadata::schema());
        Some(Self { schema, cel_rules })
    }
}

impl Judge {
    pub fn new(policy: Policy, namespace: &str) -> Self {
        let mut crds_by_kind = BTreeMap::new();
        for definition in all_crds() {
            if let Some(kind) = definition["spec"]["names"]["kind"].as_str()
                && let Some(crd) = Crd::new(&definition)
            {
                crds_by_kind.insert(kind.into(), crd);
            }
        }
        Self { crds_by_kind, cel_validator: Validator::new(), policy, default_namespace: namespace.into() }
    }

    /// The document's errors, in the order of their lines.
    pub fn problems(&self, document: &Document) -> Vec<Problem> {
        let mut problems: Vec<_> = self.errors(&document.value).iter().map(|error| document.locate(error)).collect();
        problems.sort_by_key(|problem| problem.line);
        problems
    }

    /// An object that belongs to another project is not checked, and so has no errors.
    pub fn errors(&self, object: &Value) -> Vec<FieldError> {
        let (Some(version), Some(kind)) = (object["apiVersion"].as_str(), object["kind"].as_str()) else {
            return vec![FieldError::without_path("this is not a Kubernetes object: it needs apiVersion and kind")];
        };
        let Some(crd) = self.crds_by_kind.get(kind) else {
            if self.is_meant_for_this_project(version, kind) {
                return vec![FieldError::new("kind", "must be GpuJob, GpuCronJob, GpuService or GpuQuota")];
            }
            return Vec::new();
        };
        if version != API_VERSION {
            return vec![FieldError::new("apiVersion", format!("must be {API_VERSION}"))];
        }

        let mut object = object.clone();
        if let Some(fields) = object.as_object_mut() {
            fields.remove("status");
        }
        if object.to_string().len() > MAX_OBJECT_BYTES {
            let message = "is larger than the 1.5 MiB that Kubernetes stores; download large data with fetch";
            return vec![FieldError::new("spec", message)];
        }

        // Each stage runs only if those before it have passed: the CEL rules rely on the schema's types and sizes, and
        // the controller relies on the rules.
        let mut errors = schema::check(&crd.schema, &mut object);
        if errors.is_empty() {
            errors = self.check_cel_rules(crd, &object);
        }
        if errors.is_empty()
            && let Err(error) = self.check_as_controller(kind, &object)
        {
            errors.push(error);
        }
        errors.extend(metadata::check(&object["metadata"]));
        errors
    }

    fn is_meant_for_this_project(&self, version: &str, kind: &str) -> bool {
        version.starts_with("gpujob.") || self.crds_by_kind.keys().any(|own| own.eq_ignore_ascii_case(kind))
    }

    fn check_cel_rules(&self, crd: &Crd, object: &Value) -> Vec<FieldError> {
        let Err(errors) = self.cel_validator.validate_compiled(&crd.cel_rules, object, None) else {
            return Vec::new();
        };
        let errors = errors.into_vec().into_iter().map(|error| match error.field_path.as_str() {
            "" => FieldError::without_path(error.message),
            path => FieldError::with_colon(path, error.message),
        });
        errors.collect()
    }

    fn check_as_controller(&self, kind: &str, object: &Value) -> Result<(), FieldError> {
        let namespace = metadata::text_field(&object["metadata"], "namespace").unwrap_or(&self.default_namespace);
        let name = metadata::text_field(&object["metadata"], "name").unwrap_or_default();
        let job = JobRef { uid: PLACEHOLDER_UID.into(), namespace: namespace.into(), name: name.into() };
        let spec = &object["spec"];
        match kind {
            "GpuQuota" => caps(&Ok(decode_value("spec", spec)?)).map(drop),
            "GpuCronJob" => self.check_cron_job(spec, &job),
            "GpuService" => ServicePlan::new(&decode_value("spec", spec)?, &job, &self.policy).template.map(drop),
            _ => self.check_job(spec, &job),
        }
    }

    fn check_job(&self, spec: &Value, job: &JobRef) -> Result<(), FieldError> {
        Plan::new(&GpuJobSpec::decode(&spec.to_string())?, job, &self.policy).map(drop)
    }

    fn check_cron_job(&self, spec: &Value, job: &JobRef) -> Result<(), FieldError> {
        runs_around(&decode_value("spec", spec)?, Moment(jiff::Timestamp::now().as_millisecond()))?;
        let template = &spec["jobTemplate"];
        self.check_job(&template["spec"], job).map_err(|error| error.within("spec.jobTemplate"))?;
        let errors = metadata::check_labels_and_annotations("spec.jobTemplate.metadata", &template["metadata"]);
        errors.into_iter().next().map_or(Ok(()), Err)
    }
}
