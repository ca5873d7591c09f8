//! Jobs written for Aurora, Metronome and Marathon are accepted and run.

use std::process::Command;

use serde_json::Value;
use testbed::{built, run};

use crate::harness::*;
use crate::services::service_shows;

fn sample_path(name: &str) -> String {
    format!("{}/tests/e2e/samples/{name}.json", env!("CARGO_MANIFEST_DIR"))
}

fn sample(name: &str) -> String {
    std::fs::read_to_string(sample_path(name)).unwrap()
}

fn import(arguments: &[&str], input: &str) -> Result<String, String> {
    run(Command::new(built("gpujob")).arg("import").args(arguments), input)
}

#[test]
fn an_imported_job_of_each_kind_runs_and_the_api_server_takes_every_feature() {
    let bed = Testbed::start(&[GPU_AGENT]);
    let files = bed.dir.open_folder("files");
    bed.dir.write("files/tool", "#!/bin/sh\necho \"tool got $1\"");
    let _controller = bed.controller(&["--allow-host-path", &files]);
    for system in ["aurora", "metronome", "marathon"] {
        bed.kube.apply(&import(&[system, "-"], &sample(system).replace("@DIR", &files)).unwrap());
    }

    // Each instance's second process read the file and the profile that its first one wrote.
    let status = bed.ends("nobody-test-tally", "Succeeded");
    assert_eq!(column(&status, "name"), json!(["write", "read", "publish"]));
    for index in 0..2 {
        let expected = format!("part {index} of default-nobody-test-tally-{index} costs $5 hello\n");
        assert_eq!(bed.file(&format!("aurora-{index}")), expected);
    }
    bed.ends("reports-daily", "Succeeded");
    assert_eq!(bed.file("metronome"), "tool got it's $HOME `here`\n");
    bed.ends("tools-greeter", "Succeeded");
    assert_eq!(bed.file("marathon"), "no 1_000 1 256\n");

    for (system, kinds) in [
        ("aurora", json!(["GpuCronJob", "GpuJob"])),
        ("metronome", json!(["GpuCronJob", "GpuCronJob", "GpuJob"])),
        ("marathon", json!(["GpuJob"])),
    ] {
        let accepted = |format| {
            let manifests = import(&[system, &sample_path(&format!("{system}-full")), "-o", format], "").unwrap();
            let apply = ["apply", "--server-side", "--dry-run=server", "--validate=strict", "-o", "json", "-f", "-"];
            let answer: Value = serde_json::from_str(&bed.kube.try_kubectl(&apply, &manifests).unwrap()).unwrap();
            let objects = answer["items"].as_array().cloned().unwrap_or(vec![answer]);
            objects.iter().map(|one| json!([one["kind"], one["metadata"]["labels"], one["spec"]])).collect::<Vec<_>>()
        };
        let objects = accepted("yaml");
        assert_eq!(objects.iter().map(|object| object[0].clone()).collect::<Value>(), kinds);
        assert_eq!(objects, accepted("json"));
    }
}

#[test]
fn an_imported_app_and_an_imported_aurora_service_answer_on_their_ports() {
    let bed = Testbed::start(&[&with_free_ports(GPU_AGENT, 5)]);
    let _controller = bed.controller(&[]);
    for system in ["marathon", "aurora"] {
        bed.kube.apply(&import(&[system, "--service", &sample_path(&format!("{system}-service"))], "").unwrap());
    }
    let address = |endpoint: &Value, name: &str| {
        let address = endpoint["addresses"][name].as_str().unwrap().to_owned();
        let (host, port) = address.split_once(':').map(|(host, port)| (host.to_owned(), port.to_owned())).unwrap();
        (address, host, port)
    };
    let endpoints = service_shows(&bed, "vision-pages", "Available")["endpoints"].as_array().unwrap().clone();
    assert_eq!(endpoints.len(), 2);
    for endpoint in &endpoints {
        let ((api, host, api_port), (admin, _, admin_port)) = (address(endpoint, "api"), address(endpoint, "admin"));
        assert_eq!(http_get(&api, "/").unwrap(), format!("/vision/pages {host} {api_port},{admin_port} 1\n"));
        assert_eq!(http_get(&admin, "/").unwrap(), format!("{admin_port}\n"));
    }
    let status = service_shows(&bed, "nobody-test-pages", "Available");
    let (http, _, port) = address(&status["endpoints"][0], "http");
    assert_eq!(http_get(&http, "/").unwrap(), format!("instance 0 on {port}\n"));
    assert_eq!(status["restarts"], json!([]));
}

#[test]
fn import_warns_on_stderr_and_keeps_stdout_for_the_manifest() {
    let output = Command::new(built("gpujob")).args(["import", "marathon", &sample_path("marathon")]).output().unwrap();
    assert!(output.status.success());
    let warnings = String::from_utf8(output.stderr).unwrap();
    assert!(warnings.lines().all(|line| line.starts_with("warning: ")), "{warnings}");
    assert_says(warnings, &["is a service", "healthChecks: not carried over"]);
    let with_byte_order_mark = import(&["marathon", "-"], &format!("\u{feff}{}", sample("marathon")));
    assert_eq!(with_byte_order_mark.unwrap().as_bytes(), output.stdout);
}

#[test]
fn import_says_what_is_wrong_with_its_input() {
    assert_says(import(&["aurora", "-"], "jobs = []").unwrap_err(), &["is not JSON", "line 1"]);
    assert_says(import(&["aurora", &sample_path("absent")], "").unwrap_err(), &["cannot read", "absent.json"]);
    assert_says(import(&["aurora", &sample_path("marathon")], "").unwrap_err(), &["error: task: is missing"]);
}
