use proptest::prelude::*;
use serde_json::{Value, json};

use super::{Document, File, Judge, MAX_FILE_BYTES, Problem, to_yaml};
use gpujob_core::plan::policy::Policy;

const CLEAN: &str = "apiVersion: gpujob.dev/v1
kind: GpuJob
metadata: {name: café}
spec:
  steps:
    - name: a
      resources: {gpu: 1}
      script: |
        one
        two
    - name: b
      resources: {gpu: 1}
      script: three
";

fn values(bytes: impl AsRef<[u8]>) -> Vec<Value> {
    File::read(bytes.as_ref()).unwrap().documents.into_iter().map(|document| document.value).collect()
}

fn refusal(bytes: impl AsRef<[u8]>) -> Problem {
    File::read(bytes.as_ref()).err().unwrap()
}

#[test]
fn every_way_of_saving_gives_the_same_object() {
    let clean = values(CLEAN);
    let pretty = serde_json::to_string_pretty(&clean[0]).unwrap();
    for text in [
        CLEAN.replace('\n', "\r\n"),
        format!("\u{feff}{CLEAN}"),
        format!("# a comment\n---\n---\n{}...\n---\n# only this\n", CLEAN.replace("name: b", "name: b # the second")),
        CLEAN.replacen("resources:", "resources: &one", 1).replace("resources: {gpu: 1}", "resources: {<<: *one}"),
        clean[0].to_string().replace('é', "\\u00e9"),
        pretty.replace("  ", "\t").replace('\n', "\r\n"),
        json!({"apiVersion": "v1", "kind": "List", "items": clean}).to_string(),
    ] {
        assert_eq!(values(&text), clean, "{text}");
    }
    for to_bytes in [u16::to_le_bytes, u16::to_be_bytes] {
        assert_eq!(values(Vec::from_iter(format!("\u{feff}{CLEAN}").encode_utf16().flat_map(to_bytes))), clean);
    }
    for twice in [format!("{CLEAN}---\n{CLEAN}"), format!("{pretty}\n{pretty}\n")] {
        assert_eq!(values(twice), [clean[0].clone(), clean[0].clone()]);
    }
    assert_eq!(
        File::read(b"\n{\r\n}\n\n{}{}").unwrap().documents.iter().map(Document::line).collect::<Vec<_>>(),
        [2, 5, 5]
    );
    assert_eq!(values(r#"{"a": "\ud83d\ude00\/"}"#), [json!({"a": "😀/"})]);
}

#[test]
fn what_cannot_be_read_is_refused_with_its_line_and_cause() {
    let laughs = (1..12).map(|level| format!("a{level}: &a{level} [{}]\n", format!("*a{},", level - 1).repeat(9)));
    let chain = (1..99).map(|level| format!("a{level}: &a{level} [*a{}]\n", level - 1));
    for (bytes, line, cause) in [
        (b"a: 1\nb: caf\xe9\n".to_vec(), 2, "not UTF-8"),
        (b"a\0:\0 \0b\0".to_vec(), 1, "not UTF-8"),
        (b"\xff\xfea\0\n\0b".to_vec(), 2, "not UTF-16LE"),
        (b"a: 1\nb: [1\n".to_vec(), 2, "neither YAML nor JSON"),
        (b"a: 1\nb: {{ .Values.b }}\n".to_vec(), 2, "template"),
        (vec![b' '; MAX_FILE_BYTES + 1], 1, "16 MiB"),
        (vec![b'['; 1 << 20], 1, "64 levels"),
        ("- ".repeat(1 << 19).into(), 1, "64 levels"),
        (format!("a0: &a0 x\n{}", chain.collect::<String>()).into(), 65, "64 levels"),
        (format!("a0: &a0 x\n{}", laughs.collect::<String>()).into(), 8, "million values"),
    ] {
        let problem = refusal(bytes);
        assert!(problem.line == line && problem.message.contains(cause), "{cause}: {problem:?}");
    }
}

#[test]
fn a_field_that_is_set_twice_draws_a_warning() {
    let file = File::read(b"a: 1\nb: 2\na: 3\n<<: {b: 4}\n").unwrap();
    assert_eq!(file.documents[0].value, json!({"a": 3, "b": 4}));
    assert_eq!(file.warnings.iter().map(|warning| warning.line).collect::<Vec<_>>(), [3, 4]);
}

#[test]
fn a_placeholder_in_argos_style_draws_a_warning() {
    for (field, warned_of) in [
        ("script: 'train --lr {{inputs.parameters.lr}}'", Some("script")),
        ("command: [train, '{{ parameters.lr }}']", Some("command[1]")),
        ("args: ['{{item}}']", Some("args[0]")),
        ("env: [{name: LR, value: '{{tasks.a.outputs.result}}'}]", Some("env[0].value")),
        ("script: 'docker inspect -f {{.Id}} steps.a'", None),
        ("script: print(f'{{items}}')", None),
    ] {
        let file = File::read(CLEAN.replace("script: three", field).as_bytes()).unwrap();
        let fields = file.warnings.iter().filter_map(|warning| warning.message.split(' ').next());
        let expected = warned_of.map(|field| format!("spec.steps[1].{field}"));
        assert_eq!(Vec::from_iter(fields), Vec::from_iter(expected), "{field}");
    }
}

#[test]
fn a_problem_has_the_line_of_its_field_and_a_hint() {
    let judge = Judge::new(Policy::default(), "default");
    for (written, line, message) in [
        ("resources: {gpus: 1}", 13, "spec.steps[1].resources.gpus is not a field; did you mean gpu?"),
        ("resources:\n        cpus: 1", 14, "spec.steps[1].resources.cpus is not a field; did you mean cpu?"),
        ("resources: {mem: 1Gi}", 13, "spec.steps[1].resources.mem is not a field; did you mean memory?"),
        ("ram: 1Gi", 13, "spec.steps[1].ram is not a field; did you mean resources.memory?"),
        ("onTimeout: Continue", 13, "spec.steps[1].onTimeout is not a field; did you mean retries.onTimeout?"),
        ("retrys: {}", 13, "spec.steps[1].retrys is not a field; did you mean retries?"),
        ("args: [yes]", 13, "spec.steps[1].args[0] must be text, but without quotes it reads as true; quote it"),
        ("command: [x]", 11, "spec.steps[1]: set either script or command, not both"),
        ("fetch:\n        - uri: x", 14, "spec.steps[1].fetch[0].uri must be an absolute path or a URL"),
    ] {
        let text = CLEAN.replace("café", "job").replace("resources: {gpu: 1}\n      script: three", "script: three");
        let problems = judge.problems(&File::read(format!("{text}      {written}\n").as_bytes()).unwrap().documents[0]);
        assert!(matches!(&problems[..], [one] if one.line == line && one.message.starts_with(message)), "{problems:?}");
    }
    let service = "{apiVersion: gpujob.dev/v1, kind: GpuService, metadata: {name: 1a}, spec: {template: {script: x}}}";
    assert!(judge.errors(&values(service)[0])[0].to_string().starts_with("metadata.name must"));
}

#[test]
fn text_that_yaml_1_1_would_misread_is_quoted() {
    for text in ["on", "no", "y", "010", "1e3", "1_000", "12:30", "2027-01-31", "<<"] {
        assert_eq!(to_yaml(&json!({text: text})).unwrap(), format!("\"{text}\": \"{text}\"\n"));
    }
}

proptest! {
    #[test]
    fn what_is_written_reads_back(text in "y|No|OFF|~|<<|\\.inf|[-+0-9_.exob]{0,6}|[\\x01a\"\\\\ \\n:#]{0,6}") {
        let value = json!({"list": [text], format!("{text}x"): {"field": text}});
        let as_yaml_1_2: Value = serde_yaml::from_str(&to_yaml(&value).unwrap()).unwrap();
        prop_assert_eq!(&as_yaml_1_2, &value);
        prop_assert_eq!(values(to_yaml(&value).unwrap()), [value]);
    }

    #[test]
    fn whatever_is_read_can_be_judged(text in "([-:,\\[\\]{}&*!|>'\"# \\n]|<<|é|spec|steps|a){0,40}") {
        thread_local!(static JUDGE: Judge = Judge::new(Policy::default(), "default"));
        let text = format!("apiVersion: gpujob.dev/v1\nkind: GpuJob\n{text}");
        match File::read(text.as_bytes()) {
            Ok(file) => prop_assert!(!JUDGE.with(|judge| judge.problems(&file.documents[0])).is_empty()),
            Err(problem) => prop_assert!(problem.line >= 1),
        }
    }
}
