//! Holds the editors' schema to a JSON Schema validator that shares no code with gpujob.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use serde::Deserialize;
use serde_json::Value;

const ROOT: &str = env!("CARGO_MANIFEST_DIR");
const SCHEMA: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/crds/gpujob.schema");
const POINTER: &str = "# yaml-language-server: $schema=";

struct Validator {
    schemas: boon::Schemas,
    index: boon::SchemaIndex,
}

impl Validator {
    /// Compiling also checks the schema against the rules of its draft.
    fn new() -> Self {
        let mut schemas = boon::Schemas::new();
        let index = boon::Compiler::new().compile(SCHEMA, &mut schemas).unwrap();
        Self { schemas, index }
    }

    fn check(&self, yaml: &str) -> Result<(), String> {
        for document in serde_yaml::Deserializer::from_str(yaml) {
            let mut object = serde_yaml::Value::deserialize(document).unwrap();
            object.apply_merge().unwrap();
            let object: Value = serde_json::to_value(object).unwrap();
            self.schemas.validate(&object, self.index).map_err(|error| error.to_string())?;
        }
        Ok(())
    }
}

fn yaml_files(folder: &Path) -> Vec<PathBuf> {
    let mut files = Vec::new();
    for entry in fs::read_dir(folder).unwrap() {
        let path = entry.unwrap().path();
        if path.is_dir() {
            files.extend(yaml_files(&path));
        } else if path.extension().is_some_and(|extension| extension == "yaml") {
            files.push(path);
        }
    }
    files
}

#[test]
fn the_committed_schema_is_the_one_that_the_program_prints() {
    let printed = Command::new(env!("CARGO_BIN_EXE_gpujob")).arg("schema").output().unwrap().stdout;
    assert!(printed == fs::read(SCHEMA).unwrap(), "run `cargo run -- schema > crds/gpujob.schema`");
}

#[test]
fn every_example_points_to_the_schema_and_is_valid_by_it() {
    let validator = Validator::new();
    let mut checked = 0;
    for path in yaml_files(&Path::new(ROOT).join("examples")) {
        let text = fs::read_to_string(&path).unwrap();
        // An editor reads the pointer of each document by itself.
        for document in text.split("\n---\n").filter(|document| document.contains("apiVersion: gpujob.dev/v1\n")) {
            let target = document.lines().find_map(|line| line.strip_prefix(POINTER));
            let target = target.unwrap_or_else(|| panic!("{} lacks the line {POINTER}", path.display()));
            assert_eq!(path.with_file_name(target).canonicalize().ok(), Path::new(SCHEMA).canonicalize().ok());
            checked += 1;
        }
        assert_eq!(validator.check(&text), Ok(()), "{}", path.display());
    }
    assert!(checked > 10, "the examples were not found");
}

#[test]
fn mistakes_are_found_in_every_kind_and_other_kinds_pass() {
    let validator = Validator::new();
    let object = |kind: &str, spec: &str| {
        format!("{{apiVersion: gpujob.dev/v1, kind: {kind}, metadata: {{name: a}}, spec: {{{spec}}}}}")
    };
    let step = |fields: &str| object("GpuJob", &format!("steps: [{{name: a, script: x, {fields}}}]"));
    for good in [
        step("resources: {cpu: 0.5, memory: 4Gi, custom: {fpga: 1}}, needs: [b, {step: c, perIndex: true}]"),
        step("resources: {cpu: 500m}"),
        object("GpuQuota", "gpu: 4"),
        object("GpuCronJob", "schedule: '@daily', jobTemplate: {spec: {steps: [{name: a, script: x}]}}"),
        "{apiVersion: v1, kind: Secret, stringData: {a: b}}".into(),
    ] {
        assert_eq!(validator.check(&good), Ok(()), "{good}");
    }
    for (bad, place) in [
        (step("resources: {gpus: 1}"), "gpus"),
        (step("resources: {memory: 4096}"), "/resources/memory"),
        (step("resources: {memory: 4GB}"), "/resources/memory"),
        (step("resources: {cpu: [1]}"), "/resources/cpu"),
        (step("needs: [{step: b, eachIndex: true}]"), "eachIndex"),
        (step("needs: [1]"), "/needs/0"),
        (step("when: always"), "/when"),
        (step("env: [{name: A, value: 1}]"), "/env/0/value"),
        (object("GpuJob", ""), "steps"),
        (step("").replace("{name: a}", "{nmae: a}"), "nmae"),
        (object("Gpujob", ""), "/kind"),
        (object("GpuQuota", "gpu: four"), "/spec/gpu"),
        (object("GpuService", "template: {script: x, array: {count: 2}}"), "array"),
        (object("GpuCronJob", "schedule: '@daily', jobTemplate: {spec: {steps: []}}"), "/jobTemplate/spec/steps"),
    ] {
        let error = validator.check(&bad).expect_err(&bad);
        assert!(error.contains(place), "{bad}: {error}");
    }
}
