//! Tests that cover Aurora, Marathon and Metronome together, and helpers for each system's own tests.

use serde_json::{Value, json};

use super::System::{Aurora, Marathon, Metronome};
use super::{Imported, Options, System, convert};

pub const AS_SERVICES: Options = Options { parallel: false, service: true };

/// Each full sample, with each set of options that suits it.
fn full_samples() -> [(System, &'static str, Options); 7] {
    [
        (Aurora, "aurora-full", Options::default()),
        (Aurora, "aurora-full", AS_SERVICES),
        (Aurora, "aurora-service", AS_SERVICES),
        (Metronome, "metronome-full", Options::default()),
        (Marathon, "marathon-full", Options::default()),
        (Marathon, "marathon-full", AS_SERVICES),
        (Marathon, "marathon-service", AS_SERVICES),
    ]
}

pub fn sample(name: &str) -> Value {
    let path = format!("{}/../../tests/e2e/samples/{name}.json", env!("CARGO_MANIFEST_DIR"));
    serde_json::from_str(&std::fs::read_to_string(path).unwrap()).unwrap()
}

#[track_caller]
pub fn import(system: System, input: Value) -> Imported {
    convert(system, Options::default(), input).unwrap()
}

pub fn template(imported: &Imported) -> &Value {
    &imported.manifests[0]["spec"]["template"]
}

pub fn noted_paths(imported: &Imported) -> Vec<&str> {
    imported.notes.iter().map(|note| note.split_once(": ").unwrap().0).collect()
}

#[track_caller]
pub fn assert_noted(imported: &Imported, path: &str, part: &str) {
    let says_so = |note: &String| note.starts_with(&format!("{path}: ")) && note.contains(part);
    assert!(imported.notes.iter().any(says_so), "no note on {path} has {part:?}: {:#?}", imported.notes);
}

/// Where a value is in the input: as a JSON pointer, and as the path that a note gives.
struct Place {
    pointer: String,
    path: String,
}

/// The place of every value within `value`, which is itself at `pointer` and `path`.
fn places(value: &Value, pointer: &str, path: &str) -> Vec<Place> {
    let mut found = Vec::new();
    let mut visit = |child: &Value, pointer: String, path: String| {
        found.extend(places(child, &pointer, &path));
        found.push(Place { pointer, path });
    };
    match value {
        Value::Object(fields) => {
            for (key, field) in fields {
                let path = if path.is_empty() { key.clone() } else { format!("{path}.{key}") };
                visit(field, format!("{pointer}/{key}"), path);
            }
        }
        Value::Array(items) => {
            for (index, item) in items.iter().enumerate() {
                visit(item, format!("{pointer}/{index}"), format!("{path}[{index}]"));
            }
        }
        _ => {}
    }
    found
}

#[test]
fn an_unknown_field_in_any_object_is_carried_or_named() {
    for (system, name, options) in full_samples() {
        let original = sample(name);
        for Place { pointer, path } in places(&original, "", "") {
            let mut input = original.clone();
            let Some(object) = input.pointer_mut(&pointer).unwrap().as_object_mut() else { continue };
            object.insert("novelty".into(), json!("novel"));
            let imported = convert(system, options, input).unwrap();
            let path = format!("{path}.novelty");
            let covers = |noted: &String| noted.split_once(": not carried").is_some_and(|(at, _)| path.starts_with(at));
            let carried = json!(imported.manifests).to_string().contains("novel");
            assert!(carried || imported.notes.iter().any(covers), "{name}: {path}");
        }
    }
}

#[test]
fn any_value_in_any_place_gives_printable_notes_or_an_error() {
    let oddities = [json!(null), json!(-1), json!(1e300), json!(u32::MAX), json!("é\0\n{{"), json!([[]]), json!({})];
    for (system, name, options) in full_samples() {
        let original = sample(name);
        for Place { pointer, path } in places(&original, "", "") {
            for oddity in &oddities {
                let mut input = original.clone();
                *input.pointer_mut(&pointer).unwrap() = oddity.clone();
                let lines = convert(system, options, input).map_or_else(|error| vec![error], |imported| imported.notes);
                assert!(lines.iter().all(|line| !line.contains(char::is_control)), "{name}: {path} = {oddity}");
            }
        }
    }
}

#[test]
fn errors_name_the_field() {
    let app = |key: &str, value: Value| json!({"id": "a", "cmd": "x", key: value});
    let many: serde_json::Map<_, _> = (0..257).map(|index| (format!("V{index}"), json!(""))).collect();
    let zone = json!([{"cron": "0 0 * * *", "timezone": "+02:00"}]);
    for (system, input, parts) in [
        (Marathon, json!(3), ["the input", "object"]),
        (Marathon, json!({"apps": []}), ["the input", "no jobs"]),
        (Marathon, json!([app("mem", json!("lots"))]), ["[0].mem: ", "invalid type"]),
        (Marathon, app("cpus", json!(-1)), ["cpus: ", "negative"]),
        (Marathon, app("env", json!({"A": 1})), ["env.A: ", "expected a string"]),
        (Marathon, app("env", json!({"A": {"secret": "s"}})), ["env.A.secret: ", "not among"]),
        (Marathon, app("args", json!(["y"])), ["cmd: ", "args"]),
        (Marathon, app("env", many.into()), ["id: a cannot", "env must have at most 256 entries"]),
        (Marathon, app("user", json!("a b")), ["id: a cannot", "runAsUser cannot be"]),
        (Marathon, app("cmd", json!("x".repeat(200_000))), ["id: a cannot", "too large"]),
        (Metronome, app("labels", json!({})), ["run: ", "missing"]),
        (Metronome, json!({"id": "a", "run": {"cmd": "x"}, "schedules": zone}), ["schedules[0].timezone: ", "IANA"]),
        (Aurora, json!({"task": {"processes": [7]}}), ["task.processes[0]: ", "object"]),
    ] {
        let error = convert(system, Options::default(), input).unwrap_err();
        assert!(error.starts_with(parts[0]) && error.contains(parts[1]), "{parts:?}: {error}");
    }
}
