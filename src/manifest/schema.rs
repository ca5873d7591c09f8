//! Holds a value to a CRD's schema, as far as this project's CRDs use the schema language. The CEL rules come later.

use std::collections::{BTreeMap, BTreeSet};

use regex_lite::Regex;
use serde_json::Value;

/// What users of Mesos, Aurora and Pods write, and what it is called here.
const OTHER_NAMES: [(&str, &str); 7] = [
    ("gpus", "gpu"),
    ("nvidia.com/gpu", "gpu"),
    ("cpus", "cpu"),
    ("mem", "memory"),
    ("ram", "memory"),
    ("cmd", "script"),
    ("nodeSelector", "agentSelector"),
];

/// Each message starts with the path of its field.
#[derive(Default)]
pub struct Checker {
    pub messages: Vec<String>,
    patterns: BTreeMap<String, Option<Regex>>,
}

impl Checker {
    /// Removes fields that are null, as the API server does.
    pub fn check(&mut self, path: &str, schema: &Value, value: &mut Value) {
        if let Some(wanted) = wrong_type(schema, value) {
            let is_bare = wanted == "text" && (value.is_boolean() || value.is_number());
            let hint = if is_bare { format!(", but without quotes it reads as {value}; quote it") } else { "".into() };
            return self.messages.push(format!("{path} must be {wanted}{hint}"));
        }
        match value {
            Value::Object(_) if schema["type"] == "object" => self.check_fields(path, schema, value),
            Value::Array(items) if schema["type"] == "array" => self.check_items(path, schema, items),
            Value::String(text) => self.check_text(path, schema, text),
            Value::Number(number) => self.bound(path, schema, ["minimum", "maximum"], number.as_f64(), "be", ""),
            _ => {}
        }
    }

    fn bound(&mut self, path: &str, schema: &Value, keys: [&str; 2], seen: Option<f64>, verb: &str, unit: &str) {
        let [least, most] = keys.map(|key| schema[key].as_f64());
        let limit = match (least.filter(|least| seen < Some(*least)), most.filter(|most| seen > Some(*most))) {
            (Some(least), _) => format!("at least {least}"),
            (_, Some(most)) => format!("at most {most}"),
            _ => return,
        };
        self.messages.push(format!("{path} must {verb} {limit}{unit}"));
    }

    fn check_text(&mut self, path: &str, schema: &Value, text: &str) {
        self.bound(path, schema, ["minLength", "maxLength"], Some(text.chars().count() as f64), "have", " characters");
        let choices: Vec<&str> = schema["enum"].as_array().into_iter().flatten().filter_map(Value::as_str).collect();
        if !choices.is_empty() && !choices.contains(&text) {
            self.messages.push(format!("{path} must be one of {}", choices.join(", ")));
        }
        let Some(pattern) = schema["pattern"].as_str() else { return };
        let regex = self.patterns.entry(pattern.into()).or_insert_with(|| Regex::new(pattern).ok());
        if !regex.as_ref().is_some_and(|regex| regex.is_match(text)) {
            // The field's description says in words what the pattern does, and for a size its rule says more.
            let words = schema["x-kubernetes-validations"][0]["message"].as_str();
            let words =
                words.filter(|_| schema["x-kubernetes-int-or-string"] == true).or(schema["description"].as_str());
            self.messages.push(format!("{path} cannot be {:?}: {}", format!("{text:.80}"), words.unwrap_or(pattern)));
        }
    }

    fn check_items(&mut self, path: &str, schema: &Value, items: &mut [Value]) {
        self.bound(path, schema, ["minItems", "maxItems"], Some(items.len() as f64), "have", " entries");
        let (key, mut seen) = (schema["x-kubernetes-list-map-keys"][0].as_str(), BTreeSet::new());
        for (index, item) in items.iter_mut().enumerate() {
            self.check(&format!("{path}[{index}]"), &schema["items"], item);
            if let Some((key, name)) = key.and_then(|key| Some((key, item.get(key)?.to_string())))
                && !seen.insert(name.clone())
            {
                self.messages.push(format!("{path}[{index}].{key} repeats {name}; give each its own"));
            }
        }
    }

    fn check_fields(&mut self, path: &str, schema: &Value, value: &mut Value) {
        let Some(fields) = value.as_object_mut() else { return };
        let schema_of = |name: &str| schema["properties"].get(name).or(schema.get("additionalProperties"));
        fields.retain(|name, field| !field.is_null() || schema_of(name).is_none());
        self.bound(path, schema, ["minProperties", "maxProperties"], Some(fields.len() as f64), "have", " entries");
        let below = |name: &str| if path.is_empty() { name.to_owned() } else { format!("{path}.{name}") };
        for name in schema["required"].as_array().into_iter().flatten().filter_map(Value::as_str) {
            self.messages.extend((!fields.contains_key(name)).then(|| format!("{} is missing; add it", below(name))));
        }
        for (name, field) in fields {
            match schema_of(name) {
                Some(own) => self.check(&below(name), own, field),
                None => self.messages.push(format!("{} is not a field; {}", below(name), advice(schema, name))),
            }
        }
    }
}

fn wrong_type(schema: &Value, value: &Value) -> Option<&'static str> {
    let (fits, wanted) = match schema["type"].as_str() {
        Some("object") => (value.is_object(), "a map of fields"),
        Some("array") => (value.is_array(), "a list"),
        Some("string") => (value.is_string(), "text"),
        Some("integer") => (value.is_i64(), "a whole number"),
        Some("number") => (value.is_number(), "a number"),
        Some("boolean") => (value.is_boolean(), "true or false"),
        _ if schema["x-kubernetes-int-or-string"] == true => {
            (value.is_i64() || value.is_string(), "a size, such as 4Gi")
        }
        _ => return None,
    };
    (!fits).then_some(wanted)
}

fn advice(schema: &Value, unknown: &str) -> String {
    let names =
        |schema: &Value| schema["properties"].as_object().into_iter().flat_map(|all| all.keys().cloned()).collect();
    let known: Vec<String> = names(schema);
    let meant = OTHER_NAMES.iter().find(|(other, _)| *other == unknown).map_or(unknown, |(_, own)| own);
    if names(&schema["properties"]["resources"]).iter().any(|name| name == meant) {
        return format!("did you mean resources.{meant}?");
    }
    let meant = format!("{meant:.64}").to_lowercase();
    let distances = known.iter().map(|name| (strsim::osa_distance(&name.to_lowercase(), &meant), name));
    match distances.min().filter(|(distance, name)| *distance <= name.len().div_ceil(4)) {
        Some((_, name)) => format!("did you mean {name}?"),
        None => format!("use one of {}", known.join(", ")),
    }
}
