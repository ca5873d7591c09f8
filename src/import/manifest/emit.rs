//! Writes YAML that means the same to readers of version 1.1, such as kubectl, and to readers of version 1.2.

use serde_json::Value;

/// Text that either version would read as something else, such as `on`, `010` or `12:30`, is quoted.
pub fn to_yaml(value: &Value) -> Result<String, serde_saphyr::SerializeError> {
    // Long lines are not folded, so that a command can be searched for and copied whole.
    let options = serde_saphyr::ser_options! { folded_wrap_chars: usize::MAX };
    serde_saphyr::to_string_with_options(value, options)
}
