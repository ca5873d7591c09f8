//! The hash function behind every digest that is stored in status.

use serde_json::Value;
use sha2::{Digest, Sha256};

const HEX_DIGITS: usize = 24;

/// The result is stored, so it must be the same in every release. Keys are sorted. Top-level fields that are null or
/// empty are left out, so that a release can add a field without changing old digests.
pub fn json_hash(mut value: Value) -> String {
    if let Some(fields) = value.as_object_mut() {
        fields.retain(|_, field| !is_unset(field));
    }
    value.sort_all_objects();
    format!("{:.HEX_DIGITS$x}", Sha256::digest(value.to_string()))
}

fn is_unset(field: &Value) -> bool {
    match field {
        Value::Null => true,
        Value::Array(items) => items.is_empty(),
        Value::Object(fields) => fields.is_empty(),
        Value::Bool(_) | Value::Number(_) | Value::String(_) => false,
    }
}
