//! The API server's rules for `metadata`, which no CRD spells out.

use serde_json::{Value, json};

use gpujob_core::api::FieldError;
use gpujob_core::model::ids::{is_dns_label, is_subdomain};

const MAX_ANNOTATION_BYTES: usize = 256 << 10;
const NAME_RULE: &str =
    "must be up to 253 lower-case letters, digits, dashes and dots, with a letter or digit at each end";
const LABEL_RULE: &str = "up to 63 letters, digits, dashes, underscores and dots, with a letter or digit at each end";

/// The fields that the server fills in may have any type here, so that a manifest saved from a cluster passes.
pub fn schema() -> Value {
    let text = json!({"type": "string"});
    let text_map = json!({"type": "object", "additionalProperties": text});
    let anything = json!({});
    json!({"type": "object", "properties": {
        "name": text,
        "generateName": text,
        "namespace": text,
        "labels": text_map,
        "annotations": text_map,
        "finalizers": {"type": "array", "items": text},
        "ownerReferences": {"type": "array"},
        "managedFields": anything,
        "uid": text,
        "resourceVersion": text,
        "generation": anything,
        "selfLink": anything,
        "creationTimestamp": anything,
        "deletionTimestamp": anything,
        "deletionGracePeriodSeconds": anything,
    }})
}

pub fn is_label_value(text: &str) -> bool {
    let is_alphanumeric = |c: char| c.is_ascii_alphanumeric();
    text.len() <= 63
        && text.starts_with(is_alphanumeric)
        && text.ends_with(is_alphanumeric)
        && text.chars().all(|c| is_alphanumeric(c) || "-_.".contains(c))
}

pub fn is_label_key(text: &str) -> bool {
    match text.split_once('/') {
        Some((prefix, name)) => is_subdomain(prefix) && is_label_value(name),
        None => is_label_value(text),
    }
}

/// The API server treats an empty string as a field that is not set.
pub fn text_field<'a>(metadata: &'a Value, field: &str) -> Option<&'a str> {
    metadata[field].as_str().filter(|text| !text.is_empty())
}

/// Checks only values. [`schema`] covers the types.
pub fn check(metadata: &Value) -> Vec<FieldError> {
    let mut errors = Vec::from_iter(check_name(metadata).err());
    if text_field(metadata, "namespace").is_some_and(|namespace| !is_dns_label(namespace)) {
        errors.push(FieldError::new("metadata.namespace", "must be 1 to 63 lower-case letters, digits and dashes"));
    }
    errors.extend(check_labels_and_annotations("metadata", metadata));
    errors
}

fn check_name(metadata: &Value) -> Result<(), FieldError> {
    match (text_field(metadata, "name"), text_field(metadata, "generateName")) {
        (Some(name), _) if !is_subdomain(name) => Err(FieldError::new("metadata.name", NAME_RULE)),
        (_, Some(prefix)) if !is_subdomain(prefix.trim_end_matches('-')) => {
            Err(FieldError::new("metadata.generateName", NAME_RULE))
        }
        (None, None) => Err(FieldError::new("metadata.name", "is missing; add it")),
        _ => Ok(()),
    }
}

pub fn check_labels_and_annotations(path: &str, metadata: &Value) -> Vec<FieldError> {
    let bad_key = |field| FieldError::new(field, format!("needs a name of {LABEL_RULE}, perhaps after example.org/"));
    let mut errors = Vec::new();
    for (key, value) in text_entries(&metadata["labels"]) {
        let field = format!("{path}.labels.{key}");
        if !is_label_key(key) {
            errors.push(bad_key(field.clone()));
        }
        if !value.is_empty() && !is_label_value(value) {
            errors.push(FieldError::new(field, format!("must be {LABEL_RULE}")));
        }
    }
    let mut annotation_bytes = 0;
    for (key, value) in text_entries(&metadata["annotations"]) {
        if !is_label_key(&key.to_lowercase()) {
            errors.push(bad_key(format!("{path}.annotations.{key}")));
        }
        annotation_bytes += key.len() + value.len();
    }
    if annotation_bytes > MAX_ANNOTATION_BYTES {
        let message = format!("may hold {} KiB in all", MAX_ANNOTATION_BYTES >> 10);
        errors.push(FieldError::new(format!("{path}.annotations"), message));
    }
    errors
}

fn text_entries(map: &Value) -> Vec<(&str, &str)> {
    let Some(entries) = map.as_object() else { return Vec::new() };
    entries.iter().map(|(key, value)| (key.as_str(), value.as_str().unwrap_or_default())).collect()
}
