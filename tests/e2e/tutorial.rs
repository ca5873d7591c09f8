//! Runs the commands of `docs/tutorial.md` on a cluster like the demo's, and compares what they print.

use std::fs;
use std::process::Command;

use testbed::{built, tool};

use crate::harness::*;

const TUTORIAL: &str = include_str!("../../docs/tutorial.md");

struct Example {
    command: &'static str,
    /// The command prints these in this order, and may print others in between.
    lines: Vec<&'static str>,
}

fn examples() -> Vec<Example> {
    let mut examples: Vec<Example> = Vec::new();
    for block in TUTORIAL.split("```console\n").skip(1) {
        for line in block.lines().take_while(|line| *line != "```") {
            match line.strip_prefix("$ ") {
                Some(command) => examples.push(Example { command, lines: Vec::new() }),
                None => examples.last_mut().unwrap().lines.push(line),
            }
        }
    }
    examples
}

/// Times, sizes and the widths of columns differ from run to run.
fn without_figures(line: &str) -> String {
    let words = line.replace(|character: char| character.is_ascii_digit() || character == ' ', "");
    // A slow machine's duration has minutes.
    words.replace("stepsms", "stepss")
}

#[test]
fn every_command_prints_what_the_tutorial_shows() {
    let bed = Testbed::start(&[GPU_AGENT]);
    let store = bed.folder_store();
    let _controller = Controller::start_fetching(&bed.dir, &bed.kube.kubeconfig, &bed.master.address(), &[&store]);
    let _server = bed.server(&[&store]);
    let home = bed.dir.open_folder("home");
    let folder_of = |program: std::path::PathBuf| program.parent().unwrap().display().to_string();
    let path =
        format!("{}:{}:{}", folder_of(built("gpujob")), folder_of(tool("kubectl")), std::env::var("PATH").unwrap());
    let last_folder = bed.dir.write("last-folder", env!("CARGO_MANIFEST_DIR"));
    let examples = examples();
    assert!(examples.len() > 15);
    for Example { command, lines } in examples {
        let attempt = || {
            let script =
                format!("cd $(cat {last_folder}); exec 2>&1\n{command}\ncode=$?; pwd >{last_folder}; exit $code");
            let mut shell = Command::new("bash");
            shell.args(["-c", &script]).envs(bed.kube.client_variables()).env("HOME", &home).env("PATH", &path);
            let output = testbed::output(&mut shell, "");
            let text = String::from_utf8_lossy(&output.stdout).into_owned();
            let mut printed = text.lines().map(without_figures);
            let is_as_shown = lines.iter().all(|line| printed.any(|own| own == without_figures(line)));
            let should_fail = lines.last().is_some_and(|line| line.contains("Failed") || line.starts_with("error:"));
            if is_as_shown && output.status.success() != should_fail { Ok(()) } else { Err(text) }
        };
        // A person types these after the job has started.
        if command.starts_with("gpujob logs long") || command == "gpujob top" {
            eventually(command, attempt);
        } else {
            attempt().unwrap_or_else(|text| panic!("{command} printed:\n{text}"));
        }
    }
    assert_eq!(fs::read_to_string(format!("{home}/fit/results/summary.txt")).unwrap(), "y = 3.0x + 1.0\n");
    assert_eq!(files_under(&bed, "home/kept"), ["model.json", "summary.txt", "tables/line.csv"]);
    assert_nothing_left(&bed.master);
}
