//! The CustomResourceDefinitions, generated from the types.

use kube::CustomResourceExt;
use serde_json::{Value, json};

use super::{GpuCronJob, GpuJob, GpuQuota};

pub const SCHEMA: &str = "/spec/versions/0/schema/openAPIV3Schema";

pub fn all_crds() -> [Value; 3] {
    [crd(), quota_crd(), cron_crd()]
}

fn tidy_crd<K: CustomResourceExt>() -> Value {
    let mut crd = json!(K::crd());
    crd.pointer_mut(SCHEMA).map(tidy);
    crd
}

fn quota_crd() -> Value {
    tidy_crd::<GpuQuota>()
}

fn cron_crd() -> Value {
    let mut crd = tidy_crd::<GpuCronJob>();
    crd.pointer_mut(SCHEMA).map(unfreeze);
    crd
}

/// What is fixed in a job may change in a template.
fn unfreeze(schema: &mut Value) {
    let Some(node) = schema.as_object_mut() else { return };
    if let Some(Value::Array(rules)) = node.get_mut("x-kubernetes-validations") {
        rules.retain(|rule| !rule["rule"].as_str().is_some_and(|rule| rule.contains("oldSelf")));
    }
    node.retain(|key, value| key != "x-kubernetes-validations" || *value != json!([]));
    node.values_mut().for_each(unfreeze);
}

fn crd() -> Value {
    let mut crd = tidy_crd::<GpuJob>();
    if let Some(schema) = crd.pointer_mut(SCHEMA) {
        // Until the controller has seen a job, kstatus must not take it for healthy.
        schema["properties"]["status"]["default"] = json!({"observedGeneration": -1});
    }
    crd
}

fn tidy(schema: &mut Value) {
    let Some(node) = schema.as_object_mut() else { return };
    // Defaults are the controller's to apply, and a null should be pruned rather than stored.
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
        fields.values_mut().for_each(tidy);
    }
    node.get_mut("items").map(tidy);
    node.get_mut("additionalProperties").map(tidy);
}

/// The fields that this controller uses and the `installed` CRD would drop.
pub fn missing_fields(name: &str, installed: &Value) -> Vec<String> {
    let served = installed["spec"]["versions"].as_array().into_iter().flatten().find(|version| version["name"] == "v1");
    let mut missing = Vec::new();
    let own = [crd, quota_crd, cron_crd].into_iter().map(|make| make()).find(|crd| crd["metadata"]["name"] == name);
    if let Some(wanted) = own.as_ref().and_then(|crd| crd.pointer(SCHEMA)) {
        compare("", wanted, served.map_or(&Value::Null, |version| &version["schema"]["openAPIV3Schema"]), &mut missing);
    }
    missing
}

fn compare(path: &str, wanted: &Value, installed: &Value, missing: &mut Vec<String>) {
    if let (Some(wanted), Some(installed)) = (wanted.get("items"), installed.get("items")) {
        return compare(path, wanted, installed, missing);
    }
    for (name, wanted) in wanted["properties"].as_object().into_iter().flatten() {
        let path = if path.is_empty() { name.clone() } else { format!("{path}.{name}") };
        match installed["properties"].get(name) {
            Some(installed) => compare(&path, wanted, installed, missing),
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
        fields
            .flat_map(|(name, field)| {
                let path = format!("{path}.{name}");
                let mut found = undescribed(&path, field);
                found.extend(field["description"].as_str().is_none_or(str::is_empty).then_some(path));
                found
            })
            .collect()
    }

    #[test]
    fn every_field_has_a_description() {
        for crd in all_crds() {
            assert_eq!(undescribed("", crd.pointer(SCHEMA).unwrap()), Vec::<String>::new());
        }
    }

    #[test]
    fn a_field_that_the_installed_crd_lacks_is_named() {
        let mut installed = crd();
        assert!(missing_fields(GpuJob::crd_name(), &installed).is_empty());
        let step = format!("{SCHEMA}/properties/status/properties/steps/items/properties");
        installed.pointer_mut(&step).unwrap().as_object_mut().unwrap().remove("tasks");
        assert_eq!(missing_fields(GpuJob::crd_name(), &installed), ["status.steps.tasks"]);
    }
}
