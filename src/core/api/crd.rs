//! The CustomResourceDefinitions, generated from the types.

use kube_core::CustomResourceExt;
use serde_json::{Value, json};

use super::cron::GpuCronJob;
use super::job::GpuJob;
use super::quota::GpuQuota;
use super::service::{GpuService, MAX_SERVICE_NAME, NOT_IN_TEMPLATE};

pub const API_VERSION: &str = "gpujob.dev/v1";
/// The JSON pointer to the schema in a CRD.
pub const SCHEMA: &str = "/spec/versions/0/schema/openAPIV3Schema";
const RULES: &str = "x-kubernetes-validations";

const GENERATORS: [fn() -> Value; 4] = [job_crd, quota_crd, cron_crd, service_crd];

pub fn all_crds() -> [Value; 4] {
    GENERATORS.map(|generator| generator())
}

fn job_crd() -> Value {
    generate::<GpuJob>(default_to_unobserved)
}

fn quota_crd() -> Value {
    generate::<GpuQuota>(|_| {})
}

/// A field that is immutable in a job may change in a GpuCronJob's template.
fn cron_crd() -> Value {
    generate::<GpuCronJob>(remove_immutability_rules)
}

fn service_crd() -> Value {
    generate::<GpuService>(|schema| {
        default_to_unobserved(schema);
        // The name must suit a Service, which gets the same one, and leave room for the replicas' suffixes.
        schema[RULES] = json!([{
            "rule": format!("!has(self.metadata.name) || self.metadata.name.matches('^[a-z]([-a-z0-9]{{0,{}}}[a-z0-9])?$')", MAX_SERVICE_NAME - 2),
            "message": format!("metadata.name must be up to {MAX_SERVICE_NAME} lower-case letters, digits and dashes, and start with a letter"),
        }]);
        let spec = &mut schema["properties"]["spec"]["properties"];
        // The default is stored, since the scale subresource would read a missing number as 0.
        spec["replicas"]["default"] = json!(1);
        turn_step_into_template(&mut spec["template"]);
    })
}

/// Keeps kstatus from taking an object for healthy before the controller has seen it.
fn default_to_unobserved(schema: &mut Value) {
    schema["properties"]["status"]["default"] = json!({"observedGeneration": -1});
}

fn turn_step_into_template(schema: &mut Value) {
    let Some(node) = schema.as_object_mut() else { return };
    node.remove("required");
    if let Some(Value::Object(fields)) = node.get_mut("properties") {
        fields.retain(|name, _| !NOT_IN_TEMPLATE.contains(&name.as_str()));
    }
    if let Some(Value::Array(rules)) = node.get_mut(RULES) {
        rules.retain(|rule| !rule["rule"].as_str().is_some_and(|text| text.contains("self.array")));
    }
}

fn generate<K: CustomResourceExt>(adjust: fn(&mut Value)) -> Value {
    let mut crd = json!(K::crd());
    if let Some(schema) = crd.pointer_mut(SCHEMA) {
        tidy(schema);
        adjust(schema);
    }
    crd
}

/// Removes what the generator writes and the API server should not get, at every depth.
fn tidy(schema: &mut Value) {
    let Some(node) = schema.as_object_mut() else { return };
    // Defaults are left to the controller. Without `nullable`, the API server prunes nulls.
    node.remove("default");
    node.remove("nullable");
    // Rust's integer formats draw a warning at install.
    if node.get("type").is_some_and(|kind| kind == "integer" || kind == "number") {
        node.remove("format");
    }
    if let Some(Value::Array(choices)) = node.get_mut("enum") {
        choices.retain(|choice| !choice.is_null());
    }
    if let Some(Value::String(description)) = node.get_mut("description") {
        *description = description.replace('\n', " ");
    }
    if let Some(Value::Object(fields)) = node.get_mut("properties") {
        for field in fields.values_mut() {
            tidy(field);
        }
    }
    for key in ["items", "additionalProperties"] {
        if let Some(element) = node.get_mut(key) {
            tidy(element);
        }
    }
}

/// Removes the CEL rules that compare a field with its old value, at every depth.
fn remove_immutability_rules(schema: &mut Value) {
    let Some(node) = schema.as_object_mut() else { return };
    if let Some(Value::Array(rules)) = node.get_mut(RULES) {
        rules.retain(|rule| !rule["rule"].as_str().is_some_and(|text| text.contains("oldSelf")));
    }
    node.retain(|key, value| key != RULES || *value != json!([]));
    for child in node.values_mut() {
        remove_immutability_rules(child);
    }
}

/// Returns the fields that this controller uses and the `installed` CRD would drop.
pub fn missing_fields(name: &str, installed: &Value) -> Vec<String> {
    let mut missing = Vec::new();
    // The CRDs are generated one at a time, so that none after the wanted one is made.
    if let Some(own) = GENERATORS.iter().map(|generator| generator()).find(|crd| crd["metadata"]["name"] == name)
        && let Some(wanted) = own.pointer(SCHEMA)
    {
        collect_missing("", wanted, v1_schema(installed), &mut missing);
    }
    missing
}

fn v1_schema(crd: &Value) -> &Value {
    let mut versions = crd["spec"]["versions"].as_array().into_iter().flatten();
    match versions.find(|version| version["name"] == "v1") {
        Some(version) => &version["schema"]["openAPIV3Schema"],
        None => &Value::Null,
    }
}

fn collect_missing(path: &str, wanted: &Value, installed: &Value, missing: &mut Vec<String>) {
    if let (Some(wanted), Some(installed)) = (wanted.get("items"), installed.get("items")) {
        return collect_missing(path, wanted, installed, missing);
    }
    let Some(wanted_fields) = wanted["properties"].as_object() else { return };
    for (name, wanted) in wanted_fields {
        let path = if path.is_empty() { name.clone() } else { format!("{path}.{name}") };
        match installed["properties"].get(name) {
            Some(installed) => collect_missing(&path, wanted, installed, missing),
            None if installed["x-kubernetes-preserve-unknown-fields"] == true => {}
            None => missing.push(path),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn undescribed(path: &str, schema: &Value) -> Vec<String> {
        let fields = schema.get("items").unwrap_or(schema)["properties"].as_object().into_iter().flatten();
        let mut found = Vec::new();
        for (name, field) in fields {
            let path = format!("{path}.{name}");
            found.extend(undescribed(&path, field));
            if field["description"].as_str().is_none_or(str::is_empty) {
                found.push(path);
            }
        }
        found
    }

    #[test]
    fn every_field_has_a_description() {
        for crd in all_crds() {
            assert_eq!(undescribed("", crd.pointer(SCHEMA).unwrap()), Vec::<String>::new());
        }
    }

    #[test]
    fn a_field_that_the_installed_crd_lacks_is_named() {
        let mut installed = job_crd();
        assert!(missing_fields(GpuJob::crd_name(), &installed).is_empty());
        let step = format!("{SCHEMA}/properties/status/properties/steps/items/properties");
        installed.pointer_mut(&step).unwrap().as_object_mut().unwrap().remove("tasks");
        assert_eq!(missing_fields(GpuJob::crd_name(), &installed), ["status.steps.tasks"]);
    }
}
