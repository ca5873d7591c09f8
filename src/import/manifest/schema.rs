//! Checks a value against a CRD's OpenAPI schema. CEL rules are not checked here.
//!
//! Only the parts of the schema language that this project's CRDs use are implemented.

use std::collections::{BTreeMap, BTreeSet};

use regex_lite::Regex;
use serde_json::{Map, Value};

use gpujob_core::api::FieldError;
use gpujob_core::model::spelling;

/// Pairs a field's name in Mesos, Aurora, Argo or a Pod with its name in gpujob.
const FOREIGN_NAMES: [(&str, &str); 11] = [
    ("dependencies", "needs"),
    ("depends", "needs"),
    ("withItems", "array"),
    ("withParam", "array"),
    ("gpus", "gpu"),
    ("nvidia.com/gpu", "gpu"),
    ("cpus", "cpu"),
    ("mem", "memory"),
    ("ram", "memory"),
    ("cmd", "script"),
    ("nodeSelector", "agentSelector"),
];

/// The schema's keywords for a lower and an upper limit, and the words of the error: "must {verb} at most 3{unit}".
struct Bounds {
    min_keyword: &'static str,
    max_keyword: &'static str,
    verb: &'static str,
    unit: &'static str,
}

const NUMBER_RANGE: Bounds = Bounds { min_keyword: "minimum", max_keyword: "maximum", verb: "be", unit: "" };
const TEXT_LENGTH: Bounds =
    Bounds { min_keyword: "minLength", max_keyword: "maxLength", verb: "have", unit: " characters" };
const LIST_LENGTH: Bounds = Bounds { min_keyword: "minItems", max_keyword: "maxItems", verb: "have", unit: " entries" };
const MAP_SIZE: Bounds =
    Bounds { min_keyword: "minProperties", max_keyword: "maxProperties", verb: "have", unit: " entries" };

/// Returns every error, and removes the fields that are null, as the API server does.
pub fn check(schema: &Value, object: &mut Value) -> Vec<FieldError> {
    let mut checker = Checker::default();
    checker.check_value("", schema, object);
    checker.errors
}

#[derive(Default)]
struct Checker {
    errors: Vec<FieldError>,
    /// Caches compiled patterns. A pattern that does not compile matches nothing.
    patterns: BTreeMap<String, Option<Regex>>,
}

impl Checker {
    fn report(&mut self, path: &str, message: String) {
        self.errors.push(FieldError::new(path, message));
    }

    fn check_value(&mut self, path: &str, schema: &Value, value: &mut Value) {
        if let Some(message) = type_mismatch(schema, value) {
            self.report(path, message);
            return;
        }
        match value {
            // A schema without a type allows text or a map, and has `properties` for the map.
            Value::Object(fields) if schema["type"] == "object" || schema["properties"].is_object() => {
                self.check_fields(path, schema, fields)
            }
            Value::Array(items) if schema["type"] == "array" => self.check_items(path, schema, items),
            Value::String(text) => self.check_text(path, schema, text),
            Value::Number(number) => {
                if let Some(number) = number.as_f64() {
                    self.check_bounds(path, schema, NUMBER_RANGE, number);
                }
            }
            _ => {}
        }
    }

    fn check_bounds(&mut self, path: &str, schema: &Value, bounds: Bounds, actual: f64) {
        let Bounds { min_keyword, max_keyword, verb, unit } = bounds;
        if let Some(min) = schema[min_keyword].as_f64()
            && actual < min
        {
            self.report(path, format!("must {verb} at least {min}{unit}"));
        } else if let Some(max) = schema[max_keyword].as_f64()
            && actual > max
        {
            self.report(path, format!("must {verb} at most {max}{unit}"));
        }
    }

    fn check_text(&mut self, path: &str, schema: &Value, text: &str) {
        self.check_bounds(path, schema, TEXT_LENGTH, text.chars().count() as f64);
        let choices = strings(&schema["enum"]);
        if !choices.is_empty() && !choices.contains(&text) {
            self.report(path, format!("must be one of {}", choices.join(", ")));
        }
        if let Some(pattern) = schema["pattern"].as_str()
            && !self.matches(pattern, text)
        {
            let excerpt = format!("{text:.80}");
            self.report(path, format!("cannot be {excerpt:?}: {}", pattern_in_words(schema).unwrap_or(pattern)));
        }
    }

    fn matches(&mut self, pattern: &str, text: &str) -> bool {
        let regex = self.patterns.entry(pattern.into()).or_insert_with(|| Regex::new(pattern).ok());
        regex.as_ref().is_some_and(|regex| regex.is_match(text))
    }

    fn check_items(&mut self, path: &str, schema: &Value, items: &mut [Value]) {
        self.check_bounds(path, schema, LIST_LENGTH, items.len() as f64);
        let unique_field = schema["x-kubernetes-list-map-keys"][0].as_str();
        let mut seen = BTreeSet::new();
        for (index, item) in items.iter_mut().enumerate() {
            let item_path = format!("{path}[{index}]");
            self.check_value(&item_path, &schema["items"], item);
            if let Some(field) = unique_field
                && let Some(value) = item.get(field)
                && !seen.insert(value.to_string())
            {
                self.report(&field_path(&item_path, field), format!("repeats {value}; give each its own"));
            }
        }
    }

    fn check_fields(&mut self, path: &str, schema: &Value, fields: &mut Map<String, Value>) {
        // An unknown field is kept even if it is null, so that it is reported.
        fields.retain(|name, field| !field.is_null() || field_schema(schema, name).is_none());
        self.check_bounds(path, schema, MAP_SIZE, fields.len() as f64);
        for name in strings(&schema["required"]) {
            if !fields.contains_key(name) {
                self.report(&field_path(path, name), "is missing; add it".into());
            }
        }
        for (name, field) in fields {
            let path = field_path(path, name);
            match field_schema(schema, name) {
                Some(field_schema) => self.check_value(&path, field_schema, field),
                None => self.report(&path, format!("is not a field; {}", suggestion(schema, name))),
            }
        }
    }
}

fn field_path(parent: &str, name: &str) -> String {
    if parent.is_empty() { name.into() } else { format!("{parent}.{name}") }
}

fn field_schema<'a>(schema: &'a Value, name: &str) -> Option<&'a Value> {
    schema["properties"].get(name).or(schema.get("additionalProperties"))
}

fn field_names(schema: &Value) -> Vec<&str> {
    let Some(properties) = schema["properties"].as_object() else { return Vec::new() };
    properties.keys().map(String::as_str).collect()
}

fn strings(list: &Value) -> Vec<&str> {
    let Some(items) = list.as_array() else { return Vec::new() };
    items.iter().filter_map(Value::as_str).collect()
}

/// Sizes are the only fields of these CRDs that may be either a number or text.
fn is_size(schema: &Value) -> bool {
    schema["x-kubernetes-int-or-string"] == true
}

/// What the field's pattern allows, in words: the message of a size's CEL rule, or else the field's description.
fn pattern_in_words(schema: &Value) -> Option<&str> {
    if is_size(schema)
        && let Some(message) = schema["x-kubernetes-validations"][0]["message"].as_str()
    {
        return Some(message);
    }
    schema["description"].as_str()
}

/// The message for a value that does not have the schema's type.
fn type_mismatch(schema: &Value, value: &Value) -> Option<String> {
    let expected = match schema["type"].as_str() {
        Some("string") if value.is_boolean() || value.is_number() => {
            return Some(format!("must be text, but without quotes it reads as {value}; quote it"));
        }
        Some("string") if !value.is_string() => "text",
        Some("object") if !value.is_object() => "a map of fields",
        Some("array") if !value.is_array() => "a list",
        Some("integer") if !value.is_i64() => "a whole number",
        Some("number") if !value.is_number() => "a number",
        Some("boolean") if !value.is_boolean() => "true or false",
        None if is_size(schema) && !value.is_i64() && !value.is_string() => "a size, such as 4Gi",
        _ => return None,
    };
    Some(format!("must be {expected}"))
}

/// Says what to write in place of an unknown field.
fn suggestion(schema: &Value, unknown: &str) -> String {
    let meant = match FOREIGN_NAMES.iter().find(|(foreign, _)| *foreign == unknown) {
        Some((_, own)) => own,
        None => unknown,
    };
    for parent in ["resources", "retries"] {
        if field_names(&schema["properties"][parent]).contains(&meant) {
            return format!("did you mean {parent}.{meant}?");
        }
    }
    spelling::suggestion(meant, &field_names(schema))
}
