//! The fine-tuning example, with the real libraries and the real model.

use std::process::Command;
use std::time::Duration;

use serde_json::Value;
use testbed::{run, within};

use crate::containers::isolating;
use crate::harness::*;
use crate::python::{builds, has_gpus};

const EXAMPLE: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/examples/finetune/finetune.yaml");
const PATIENCE: Duration = Duration::from_secs(900);

/// What a site would set on its agents: how the package index and the model hub are reached. They have only Python.
fn agent_environment() -> String {
    let is_for_downloads = |name: &str| {
        name.starts_with("HF_HUB_")
            || name.starts_with("UV_")
            || ["SSL_CERT_FILE", "REQUESTS_CA_BUNDLE"].contains(&name)
    };
    let mut environment = Value::from_iter(std::env::vars().filter(|(name, _)| is_for_downloads(name)));
    environment["PATH"] = json!("/usr/bin:/bin");
    environment.to_string()
}

#[test]
#[ignore = "needs root, a package index and the Hugging Face hub, and downloads gigabytes"]
fn the_fine_tuning_example_is_stopped_and_goes_on_from_its_checkpoint() {
    let bed = isolating(&[("MESOS_EXECUTOR_ENVIRONMENT_VARIABLES", &agent_environment())]).expect("root");
    let (store, cache) = (bed.folder_store(), bed.python_cache());
    let _controller = bed.controller(&["--lease-duration-seconds=60", &store, &cache]);
    let _server = bed.server(&[&store]);
    bed.kube.try_kubectl(&["apply", "-f", EXAMPLE], "").unwrap();
    let output = |step| gpujob(&bed, &["logs", "finetune", step, "--both"], "").text();
    let has_ended = || bed.status("finetune")["completionTime"].is_string();

    within(PATIENCE, "a checkpoint", || {
        (output("train").contains("saved step") || has_ended()).then_some(()).ok_or("")
    });
    assert!(!has_ended(), "{:#}", bed.status("finetune"));
    gpujob(&bed, &["suspend", "finetune"], "").exits(0);
    bed.shows("finetune", "Suspended");
    let before = output("train");
    assert_says(&before, &["starting after step 0, as nobody"]);

    gpujob(&bed, &["resume", "finetune"], "").exits(0);
    within(PATIENCE, "the end", || has_ended().then_some(()).ok_or(""));
    let status = bed.ends("finetune", "Succeeded");
    assert_eq!(column(&status, "attempts"), json!([1, 2, 1]));
    let after = output("train");
    assert!(after.contains("starting after step") && !after.contains("step 1: "), "{after}");
    assert_says(output("plot"), &["plotted 40 steps"]);

    let builds = builds(&bed);
    assert!(builds.len() == 1 && !has_gpus(&builds[0]), "{builds:?}");
    let python = "python: {packages: [torch, transformers, matplotlib]}";
    bed.submit("second", &format!("steps: [{{name: a, {python}, command: [python, -c, 'import torch']}}]"));
    assert_eq!(bed.ends("second", "Succeeded")["steps"][0]["python"]["build"], json!(null));

    let mut find = Command::new("find");
    find.arg(bed.agents[0].folder.join("work/volumes")).args(["-name", "loss.png", "-user", "nobody"]);
    let plot = std::fs::read(run(&mut find, "").unwrap().trim()).unwrap();
    assert!(plot.starts_with(b"\x89PNG"));
    println!("{}\n{before}\n{after}\n{}", output("download"), gpujob(&bed, &["status", "finetune"], "").text());
}
