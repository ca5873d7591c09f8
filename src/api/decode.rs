//! Decodes spec and status apart, so that a fault in one leaves the other usable, with errors that name the field.

use serde::de::DeserializeOwned;
use serde_json::Value;

use super::{GpuJobSpec, JobStatus, StepSettings};

pub fn decode_spec(json: &str) -> Result<GpuJobSpec, String> {
    let written: Value = serde_json::from_str(json).map_err(|error| format!("spec cannot be read: {error}"))?;
    // Serde loses the path inside a flattened struct, so a step's settings are tried by themselves first.
    for (index, step) in written["steps"].as_array().into_iter().flatten().enumerate() {
        decode::<StepSettings>(&format!("spec.steps[{index}]"), step)?;
    }
    let spec: GpuJobSpec = decode("spec", &written)?;
    match dropped_field(&written, &serde_json::json!(spec)) {
        Some(path) => Err(format!("spec{path} is unknown to this controller; remove it or upgrade the controller")),
        None => Ok(spec),
    }
}

pub fn decode_status(json: &str) -> Result<JobStatus, String> {
    super::packing::unpack(decode_field("status", json)?).ok_or("status.packedTasks cannot be read".into())
}

pub fn decode_field<T: DeserializeOwned>(root: &str, json: &str) -> Result<T, String> {
    // The second, slower way is only for finding the field at fault.
    serde_json::from_str(json).or_else(|_| {
        decode(root, &serde_json::from_str(json).map_err(|error| format!("{root} cannot be read: {error}"))?)
    })
}

fn decode<T: DeserializeOwned>(root: &str, value: &Value) -> Result<T, String> {
    serde_path_to_error::deserialize(value).map_err(|error| match error.path().to_string().as_str() {
        "." => format!("{root}: {}", error.inner()),
        path => format!("{root}.{path}: {}", error.inner()),
    })
}

/// A newer CRD admits fields that this controller would ignore, and so run something other than what was asked.
fn dropped_field(written: &Value, kept: &Value) -> Option<String> {
    match written {
        Value::Object(fields) => fields.iter().filter(|(_, value)| !value.is_null()).find_map(|(name, value)| {
            let below = kept.get(name).map_or(Some(String::new()), |kept| dropped_field(value, kept))?;
            Some(format!(".{name}{below}"))
        }),
        Value::Array(items) => items
            .iter()
            .enumerate()
            .find_map(|(index, item)| Some(format!("[{index}]{}", dropped_field(item, &kept[index])?))),
        _ => None,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn errors_name_the_field() {
        for (json, field) in [
            (r#"{"steps":[{"name":"a","resources":{"gpu":0.5}}]}"#, "spec.steps[0].resources.gpu:"),
            (r#"{"steps":[{"name":"a","command":"ls"}]}"#, "spec.steps[0].command:"),
            (r#"{"steps":[{"name":"a","resources":{"tpu":1}}]}"#, "spec.steps[0].resources.tpu is unknown"),
            ("{}", "spec: missing field `steps`"),
        ] {
            let error = decode_spec(json).unwrap_err();
            assert!(error.starts_with(field), "{error}");
        }
    }
}
