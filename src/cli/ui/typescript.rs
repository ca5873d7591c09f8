//! Generates `page/types.d.ts` from the types that the dashboard sends. Add a new type to the list in the test.

use schemars::generate::SchemaSettings;
use serde_json::Value;

use super::cluster::ClusterPage;
use super::files::FilesAnswer;
use super::job::JobPage;
use super::lists::ListPage;
use super::logs::LogReport;
use gpujob_core::inspect::listing::{JobRow, ServiceRow};

const HEADER: &str =
    "// Generated from the Rust types by `GPUJOB_REGENERATE=1 cargo test --workspace --lib typescript`.\n\n";

fn type_of(schema: &Value) -> String {
    let union = |parts: Vec<String>| parts.join(" | ");
    if let Some(reference) = schema["$ref"].as_str() {
        return short_name(reference).into();
    }
    if let Some(value) = schema.get("const") {
        return value.to_string();
    }
    if let Some(values) = schema["enum"].as_array() {
        return union(values.iter().map(Value::to_string).collect());
    }
    if let Some(options) = schema["anyOf"].as_array().or(schema["oneOf"].as_array()) {
        return union(options.iter().map(type_of).collect());
    }
    let kinds = schema["type"].as_array().cloned().unwrap_or(vec![schema["type"].clone()]);
    let of_kind = |kind: &Value| match (kind.as_str().unwrap_or("unknown"), schema["properties"].as_object()) {
        ("object", Some(fields)) => {
            format!("{{ {} }}", Vec::from_iter(fields.keys().map(|name| field(schema, name))).join("; "))
        }
        ("object", None) => format!("Record<string, {}>", type_of(&schema["additionalProperties"])),
        ("array", _) => format!("Array<{}>", type_of(&schema["items"])),
        ("integer", _) => "number".into(),
        (other, _) => other.into(),
    };
    union(kinds.iter().map(of_kind).collect())
}

/// An optional field is never null, since serde omits a field that is `None`.
fn field(object: &Value, name: &str) -> String {
    let of_type = type_of(&object["properties"][name]);
    if object["required"].as_array().is_some_and(|required| required.contains(&name.into())) {
        return format!("{name}: {of_type}");
    }
    format!("{name}?: {}", of_type.trim_end_matches(" | null"))
}

/// Drops the path of a reference, and the package of a Kubernetes type.
fn short_name(name: &str) -> &str {
    name.rsplit(['/', '.']).next().unwrap()
}

#[test]
fn the_committed_types_are_the_generated_ones() {
    let mut generator = SchemaSettings::default().for_serialize().into_generator();
    generator.subschema_for::<(ClusterPage, FilesAnswer, JobPage, JobRow, ListPage<Value>, LogReport, ServiceRow)>();
    let mut generated = HEADER.to_owned();
    for (name, schema) in generator.definitions() {
        generated += &format!("type {} = {};\n", short_name(name), type_of(schema));
    }
    let path = concat!(env!("CARGO_MANIFEST_DIR"), "/ui/page/types.d.ts");
    if std::env::var_os("GPUJOB_REGENERATE").is_some() {
        std::fs::write(path, &generated).unwrap();
    }
    assert!(std::fs::read_to_string(path).unwrap() == generated, "types.d.ts is out of date:\n{HEADER}");
}
