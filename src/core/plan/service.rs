//! The plan of a GpuService.

use std::collections::BTreeMap;
use std::time::Duration;

use serde_json::{Value, json};

use super::job::Plan;
use super::json_hash::json_hash;
use super::policy::Policy;
use crate::api::{FieldError, GpuJobSpec, GpuServiceSpec, HEALTHY_WHEN, MAX_REPLICAS, NOT_IN_TEMPLATE, SERVICE_LABEL};
use crate::model::ids::JobRef;
use crate::model::time::seconds;

const STEP_NAME: &str = "serve";
const FIRST_SERVICE_PORT: u16 = 80;
const DIGEST_LENGTH: usize = 8;

pub struct ServicePlan {
    pub bounds: Bounds,
    pub min_ready: Duration,
    pub stop_delay: Duration,
    pub progress_deadline: Duration,
    /// An invalid template is kept as an error, since the replicas can still be scaled down and published.
    pub template: Result<Template, FieldError>,
}

#[derive(Clone, Copy, Debug)]
pub struct Bounds {
    pub replicas: usize,
    pub max_unavailable: usize,
    pub max_surge: usize,
}

pub struct Template {
    /// Starts the name of each replica that has this template.
    pub name_prefix: String,
    /// The metadata and the spec of each replica.
    pub job: Value,
    pub service_ports: BTreeMap<String, u16>,
}

impl ServicePlan {
    pub fn new(spec: &GpuServiceSpec, service: &JobRef, policy: &Policy) -> Self {
        let count = |written: Option<u32>, default| written.unwrap_or(default).min(MAX_REPLICAS) as usize;
        Self {
            bounds: Bounds {
                replicas: count(spec.replicas, 1),
                max_unavailable: count(spec.max_unavailable, 1),
                max_surge: count(spec.max_surge, 0),
            },
            min_ready: seconds(spec.min_ready_seconds.unwrap_or(10)),
            stop_delay: seconds(spec.stop_delay_seconds.unwrap_or(5)),
            progress_deadline: seconds(spec.progress_deadline_seconds.unwrap_or(600)),
            template: Template::new(spec, service, policy),
        }
    }
}

impl Template {
    fn new(spec: &GpuServiceSpec, service: &JobRef, policy: &Policy) -> Result<Self, FieldError> {
        if let Some(field) = NOT_IN_TEMPLATE.iter().find(|field| spec.template.contains_key(**field)) {
            return Err(FieldError::new(format!("spec.template.{field}"), "has no meaning in a service; remove it"));
        }
        let mut uses = spec.template.get("uses").and_then(Value::as_array).into_iter().flatten();
        if let Some(index) = uses.position(|used| used["job"].is_null()) {
            let message = "needs job, since a service has no other step; name the GpuJob that makes the artifact";
            return Err(FieldError::new(format!("spec.template.uses[{index}]"), message));
        }
        // A replica is not called as its service is, so it may use the artifacts of a GpuJob of the service's name.
        let replica = JobRef { name: name_prefix(spec, service), ..service.clone() };
        let mut job_spec = json!({"steps": [step_of(spec)]});
        if let Some(upload) = &spec.upload {
            job_spec["upload"] = json!(upload);
        }
        let plan = GpuJobSpec::decode(&job_spec.to_string())
            .and_then(|job_spec| Plan::new(&job_spec, &replica, policy))
            .map_err(|error| error.moved("spec.steps[0]", "spec.template"))?;
        let with_ports = plan.steps.iter().flat_map(|step| step.task_plans()).find(|task| !task.ports().is_empty());
        let metadata = json!({"labels": {SERVICE_LABEL: service.name}, "annotations": {HEALTHY_WHEN: "Running"}});
        Ok(Self {
            name_prefix: replica.name,
            job: json!({"metadata": metadata, "spec": job_spec}),
            service_ports: service_ports(spec, with_ports.map_or(&[], |task| task.ports()))?,
        })
    }
}

/// The prefix must never change between releases, or an upgrade would replace every replica, so the template is
/// digested as written. The UID avoids clashes with the jobs of a deleted service of the same name.
fn name_prefix(spec: &GpuServiceSpec, service: &JobRef) -> String {
    let mut digested = vec![json!(service.uid), json!(spec.template)];
    digested.extend(spec.upload.as_deref().map(Value::from));
    let digest = json_hash(json!(digested));
    format!("{}-{}-", service.name, &digest[..DIGEST_LENGTH])
}

fn step_of(spec: &GpuServiceSpec) -> Value {
    let mut step = spec.template.clone();
    step.insert("name".into(), STEP_NAME.into());
    // By default an unreachable replica is relaunched: a duplicate server does no harm, but a missing one does.
    if let Value::Object(retries) = step.entry("retries").or_insert(json!({})) {
        retries.entry("onUnreachable").or_insert("Relaunch".into());
    }
    step.into()
}

fn service_ports(spec: &GpuServiceSpec, names: &[String]) -> Result<BTreeMap<String, u16>, FieldError> {
    let mut ports = BTreeMap::new();
    for (name, &number) in spec.service_ports.iter().flatten() {
        let field = format!("spec.servicePorts.{name}");
        if !names.contains(name) {
            return Err(FieldError::new(field, "is not in spec.template.ports; add it there, or remove it"));
        }
        if ports.values().any(|other| *other == number) {
            return Err(FieldError::new(field, format!("repeats the number {number}; give each port its own")));
        }
        ports.insert(name.clone(), number);
    }
    for name in names {
        let is_free = |number: &u16| ports.values().all(|other| other != number);
        if !ports.contains_key(name)
            && let Some(number) = (FIRST_SERVICE_PORT..u16::MAX).find(is_free)
        {
            ports.insert(name.clone(), number);
        }
    }
    Ok(ports)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn template(yaml: &str) -> Result<Template, String> {
        let service = JobRef { uid: "uid".into(), namespace: "team".into(), name: "web".into() };
        let plan = ServicePlan::new(&serde_yaml::from_str(yaml).unwrap(), &service, &Policy::default());
        plan.template.map_err(|error| error.to_string())
    }

    /// A changed prefix would make an upgrade replace every replica.
    #[test]
    fn names_are_the_same_in_every_release_and_follow_only_the_template() {
        let prefix = |yaml| template(yaml).unwrap().name_prefix;
        assert_eq!(prefix("template: {script: x, ports: [a]}"), "web-0c6307e2-");
        assert_eq!(prefix("{replicas: 2, servicePorts: {a: 1}, template: {ports: [a], script: x}}"), "web-0c6307e2-");
        assert_ne!(prefix("template: {script: y, ports: [a]}"), "web-0c6307e2-");
    }

    #[test]
    fn replicas_get_the_upload_and_a_new_one_replaces_them() {
        let digests = ["a", "b"].map(|digit| format!("sha256:{}", digit.repeat(64)));
        let [first, second] = digests
            .each_ref()
            .map(|digest| template(&format!("{{upload: '{digest}', template: {{script: x}}}}")).unwrap());
        assert_eq!(first.job["spec"]["upload"], digests[0]);
        assert_ne!(first.name_prefix, second.name_prefix);
    }

    #[test]
    fn a_replica_may_use_the_artifact_of_a_job_that_is_called_as_the_service() {
        let replica = template("template: {script: x, uses: [{job: web, step: a, artifact: b}]}").unwrap().job;
        assert_eq!(replica["spec"]["steps"][0]["uses"][0]["job"], "web");
    }

    #[test]
    fn ports_without_a_number_get_the_free_ones_from_80() {
        let ports = template("{servicePorts: {b: 80}, template: {script: x, ports: [c, b, a]}}").unwrap().service_ports;
        assert_eq!(json!(ports), json!({"a": 82, "b": 80, "c": 81}));
    }

    #[test]
    fn faults_are_named_by_the_fields_of_the_service() {
        for (yaml, expected) in [
            ("template: {}", "spec.template has nothing to run"),
            ("template: {script: x, readiness: {tcp: {port: a}}}", "spec.template.readiness.tcp.port is \"a\""),
            ("template: {script: x, resources: {gpu: a}}", "spec.template.resources.gpu: "),
            ("template: {script: x, array: {count: 2}}", "spec.template.array has no meaning"),
            ("template: {script: x, artifacts: {a: a}}", "spec.template.artifacts has no meaning"),
            ("template: {script: x, cache: true}", "spec.template.cache has no meaning"),
            ("template: {script: x, saveChanges: {maxSize: 1Gi}}", "spec.template.saveChanges has no meaning"),
            ("template: {script: x, after: [{job: a}]}", "spec.template.after has no meaning"),
            ("template: {script: x, uses: [{step: a, artifact: b}]}", "spec.template.uses[0] needs job"),
            ("{servicePorts: {a: 1}, template: {script: x}}", "spec.servicePorts.a is not in spec.template.ports"),
            ("{servicePorts: {a: 1, b: 1}, template: {script: x, ports: [a, b]}}", "spec.servicePorts.b repeats"),
        ] {
            let error = template(yaml).map(drop).unwrap_err();
            assert!(error.starts_with(expected), "{yaml}: {error}");
        }
    }
}
