//! Decodes spec and status separately, so that a fault in one leaves the other usable.

use serde::de::DeserializeOwned;
use serde_json::{Value, json};

use super::field_error::FieldError;
use super::job::GpuJobSpec;
use super::packing::{MAX_STATUS_VALUES, unpack};
use super::settings::StepSettings;
use super::status::JobStatus;
use super::value_count::{VALUES_PER_MAP, has_more_values};

const MAX_SPEC_VALUES: usize = 120_000;

impl GpuJobSpec {
    pub fn decode(json: &str) -> Result<Self, FieldError> {
        check_spec_size(json)?;
        let mut written: Value = serde_json::from_str(json).map_err(unreadable("spec"))?;
        // A step's settings are first decoded by themselves, since serde loses the path inside a flattened struct.
        for (index, step) in written["steps"].as_array().into_iter().flatten().enumerate() {
            decode_value::<StepSettings>(&format!("spec.steps[{index}]"), step)?;
        }
        let mut spec: Self = decode_value("spec", &written)?;

        // Unknown fields are refused, or a newer CRD could make this controller run something other than what was asked.
        // They are found by encoding the spec again, a step at a time to save memory, and looking for what is missing.
        let steps = std::mem::take(&mut spec.steps);
        let written_steps = written.get_mut("steps").map(Value::take).unwrap_or_default();
        let in_steps = steps.iter().enumerate().find_map(|(index, step)| {
            first_dropped_field(&written_steps[index], &json!(step)).map(|path| format!(".steps[{index}]{path}"))
        });
        if let Some(path) = first_dropped_field(&written, &json!(spec)).or(in_steps) {
            let message = "is unknown to this controller; remove it or upgrade the controller";
            return Err(FieldError::new(format!("spec{path}"), message));
        }
        Ok(Self { steps, ..spec })
    }
}

/// The spec as a `JobObject` keeps it, with any error as text.
pub fn decode_spec(json: &str) -> Result<GpuJobSpec, String> {
    Ok(GpuJobSpec::decode(json)?)
}

/// Call this before decoding a spec, since decoding takes memory for each value.
pub fn check_spec_size(json: &str) -> Result<(), FieldError> {
    if has_more_values(json.as_bytes(), MAX_SPEC_VALUES).map_err(unreadable("spec"))? {
        let message = format!(
            "has more than {MAX_SPEC_VALUES} values, with each map counted as {VALUES_PER_MAP}; move what the steps \
             share to spec.defaults, and long lists to a file"
        );
        return Err(FieldError::new("spec", message));
    }
    Ok(())
}

pub fn decode_status(json: &str) -> Result<JobStatus, String> {
    if has_more_values(json.as_bytes(), MAX_STATUS_VALUES).map_err(unreadable("status"))? {
        return Err("status has more values than the controller ever writes".into());
    }
    unpack(decode_field("status", json)?).ok_or("status.packedTasks cannot be read".into())
}

/// Decodes one top-level field of an object. `root` is the field's name, with which every error begins.
pub fn decode_field<T: DeserializeOwned>(root: &str, json: &str) -> Result<T, String> {
    if let Ok(decoded) = serde_json::from_str(json) {
        return Ok(decoded);
    }
    // Tracking the path is slow, so it is done only to find the field at fault.
    Ok(decode_value(root, &serde_json::from_str(json).map_err(unreadable(root))?)?)
}

pub fn decode_value<T: DeserializeOwned>(root: &str, value: &Value) -> Result<T, FieldError> {
    serde_path_to_error::deserialize(value).map_err(|error| match error.path().to_string().as_str() {
        "." => FieldError::with_colon(root, error.inner()),
        path => FieldError::with_colon(format!("{root}.{path}"), error.inner()),
    })
}

fn unreadable(root: &str) -> impl Fn(serde_json::Error) -> FieldError {
    move |error| FieldError::new(root, format!("cannot be read: {error}"))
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
            let error = GpuJobSpec::decode(json).unwrap_err();
            assert!(error.to_string().starts_with(field), "{error}");
            assert_eq!(field.split([':', ' ']).next(), Some(error.path.as_str()));
        }
    }
}
