//! Scripts run as their author meant, however they were saved.

use crate::harness::*;

#[test]
fn windows_line_endings_a_blank_first_line_and_options_change_nothing() {
    let bed = Testbed::start(&[CPU_AGENT]);
    let _controller = bed.controller(&[]);
    let stops = "#!/bin/bash\r\nset -e\r\necho began\r\nfalse\r\necho carried on\r\n";
    let python = "\n#!/usr/bin/env python3 -O\nprint('began')\nraise SystemExit(1 + __debug__)\n";
    let scripts = [("windows", stops.to_owned()), ("marked", format!("\u{feff}{stops}")), ("python", python.into())];
    for (name, script) in &scripts {
        bed.submit(
            name,
            &format!("steps: [{{name: a, script: {}}}]", json!(script).to_string().replace('\u{feff}', "\\ufeff")),
        );
        let file = bed.dir.write(&format!("{name}/run.sh"), script);
        bed.kube.kubectl(&format!("create configmap {name} --from-file={file}"));
        bed.submit(
            &format!("{name}-file"),
            &format!("steps: [{{name: a, files: [{{configMap: {name}}}], script: ./run.sh}}]"),
        );
    }
    for name in scripts.iter().flat_map(|(name, _)| [name.to_string(), format!("{name}-file")]) {
        let step = bed.ends(&name, "Failed")["steps"][0].clone();
        assert_eq!((&step["exitCode"], &step["logTail"]), (&json!(1), &json!("began")), "{name}");
    }
}

#[test]
fn validate_and_run_warn_of_a_script_that_a_comment_swallows() {
    let bed = Testbed::start(&[CPU_AGENT]);
    let _controller = bed.controller(&[]);
    let manifest = |style: &str, lines: &[&str]| {
        let head = "apiVersion: gpujob.dev/v1\nkind: GpuJob\nmetadata: {name: job}\nspec:\n  steps:\n  - name: a";
        format!("{head}\n    script: {style}\n      {}\n", lines.join("\n      "))
    };
    let folded = manifest(">", &["# train the model", "python3 -V"]);
    let warning = ":7: warning: spec.steps[0].script is folded by >";
    assert_says(gpujob(&bed, &["validate", "-"], &folded).exits(0).text(), &[warning, "script: |"]);
    assert_says(gpujob(&bed, &["run", "-f", "-"], &folded).exits(0).stderr, &[warning]);
    for (style, lines, warns) in [
        (">-", &["cd /tmp # somewhere", "python3 -V"][..], true),
        (">", &["#!/bin/sh", "python3 -V"], true),
        ("\"# train", &["python3 -V\""], true),
        (">", &["python3", "-V"], false),
        (">", &["#!/bin/sh", "", "python3 -V"], false),
        ("|", &["# train the model", "python3 -V"], false),
    ] {
        let said = gpujob(&bed, &["validate", "-"], &manifest(style, lines)).exits(0).text();
        assert_eq!(said.contains("warning"), warns, "{style} {lines:?}");
    }
}
