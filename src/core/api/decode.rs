//! Decodes spec and status apart, so that a fault in one leaves the other usable, with errors that name the field.

use serde::de::DeserializeOwned;
use serde_json::{Value, json};

use super::job::GpuJobSpec;
use super::packing::{MAX_STATUS_VALUES, unpack};
use super::settings::StepSettings;
use super::status::JobStatus;
use super::value_count::{VALUES_PER_MAP, has_more_values};

const MAX_SPEC_VALUES: usize = 120_000;

/// This comes before any decoding, which takes memory for each value.
pub fn check_spec_size(json: &str) -> Result<(), String> {
    if has_more_values(json.as_bytes(), MAX_SPEC_VALUES).map_err(|error| format!("spec cannot be read: {error}"))? {
        return Err(format!(
            "spec has more than {MAX_SPEC_VALUES} values, with each map counted as {VALUES_PER_MAP}; move what the steps \
             share to spec.defaults, and long lists to a file"
        ));
    }
    Ok(())
}

pub fn decode_spec(json: &str) -> Result<GpuJobSpec, String> {
    check_spec_size(json)?;
    let mut written: Value = serde_json::from_str(json).map_err(|error| format!("spec cannot be read: {error}"))?;
    // Serde loses the path inside a flattened struct, so a step's settings are tried by themselves first.
    for (index, step) in written["steps"].as_array().into_iter().flatten().enumerate() {
        decode_value::<StepSettings>(&format!("spec.steps[{index}]"), step)?;
    }
    let mut spec: GpuJobSpec = decode_value("spec", &written)?;

    // A newer CRD admits fields that this controller would ignore, and it would then run something other than what was
    // asked. Such a field is missing when the spec is encoded again, which is done a step at a time to save memory.
    let steps = std::mem::take(&mut spec.steps);
    let written_steps = written.get_mut("steps").map(Value::take).unwrap_or_default();
    let in_steps = steps.iter().enumerate().find_map(|(index, step)| {
        first_dropped_field(&written_steps[index], &json!(step)).map(|path| format!(".steps[{index}]{path}"))
    });
    match first_dropped_field(&written, &json!(spec)).or(in_steps) {
        Some(path) => Err(format!("spec{path} is unknown to this controller; remove it or upgrade the controller")),
        None => Ok(GpuJobSpec { steps, ..spec }),
    }
}

pub fn decode_status(json: &str) -> Result<JobStatus, String> {
    if has_more_values(json.as_bytes(), MAX_STATUS_VALUES).map_err(|error| format!("status cannot be read: {error}"))? {
        return Err("status has more values than the controller ever writes".into());
    }
    let status = decode_field("status", json)?;
    unpack(status).ok_or("status.packedTasks cannot be read".into())
}

/// Decodes one top-level field of an object. `root` is its name, with which every error begins.
pub fn decode_field<T: DeserializeOwned>(root: &str, json: &str) -> Result<T, String> {
    if let Ok(decoded) = serde_json::from_str(json) {
        return Ok(decoded);
    }
    // This second way is slower, and is only for finding the field at fault.
    let value = serde_json::from_str(json).map_err(|error| format!("{root} cannot be read: {error}"))?;
    decode_value(root, &value)
}

fn decode_value<T: DeserializeOwned>(root: &str, value: &Value) -> Result<T, String> {
    serde_path_to_error::deserialize(value).map_err(|error| match error.path().to_string().as_str() {
        "." => format!("{root}: {}", error.inner()),
        path => format!("{root}.{path}: {}", error.inner()),
    })
}

/// Returns the path, such as `.steps[0].tpu`, of the first field that `written` has and `kept` lacks.
fn first_dropped_field(written: &Value, kept: &Value) -> Option<String> {
    match written {
        Value::Object(fields) => {
            for (name, value) in fields {
                if value.is_null() {
                    continue;
                }
                let Some(kept_value) = kept.get(name) else { return Some(format!(".{name}")) };
                if let Some(rest) = first_dropped_field(value, kept_value) {
                    return Some(format!(".{name}{rest}"));
                }
            }
        }
        Value::Array(items) => {
            for (index, item) in items.iter().enumerate() {
                if let Some(rest) = first_dropped_field(item, &kept[index]) {
                    return Some(format!("[{index}]{rest}"));
                }
            }
        }
        _ => {}
    }
    None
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
