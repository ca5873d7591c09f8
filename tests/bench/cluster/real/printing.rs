//! A step that prints a gigabyte, beside the same step with `> file`.

use std::collections::BTreeMap;
use std::fs;
use std::process::Command;

use serde_json::json;
use testbed::run;

use super::on_mesos::{Cluster, Executor, unique_name};
use crate::ours::job;
use crate::table::{Table, Target};

const BYTES: u64 = 1_000_000_000;
const LINE: &str = "epoch 12 step 3456 loss 0.123456 accuracy 0.987654 learning rate 0.000300 eta 1h";

/// Prints the peak memory in KiB and the first argument of each process of the executor, all of which are ancestors of
/// the step. The step looks for itself, since sampling from outside would take CPU time from the timed part.
const PRINT_PEAKS: &str = r#"
pid=$PPID
while [ "$pid" -gt 1 ]; do
  case $(cat /proc/$pid/comm) in gpujob-executor)
    echo $(awk '/^VmHWM:/ {print $2}' /proc/$pid/status) $(tr '\0' '\n' </proc/$pid/cmdline | sed -n 2p)
  esac
  pid=$(awk '/^PPid:/ {print $2}' /proc/$pid/status)
done
"#;

struct Printed {
    seconds: f64,
    /// The name and the peak memory in MB of each of the executor's processes.
    peaks: Vec<(String, f64)>,
}

pub fn measure(table: &mut Table, cluster: &mut Cluster, rounds: usize) {
    eprintln!("Measuring: a step that prints 1 GB");
    cluster.use_executor(Executor::Fetched);
    // Writing is four times as slow into memory that a virtual machine has given back to its host. With this extra run,
    // every timed run starts just after a file of the same size was deleted.
    print(cluster, ">file");
    let (mut to_log, mut to_file) = (Vec::new(), Vec::new());
    for _ in 0..rounds {
        to_log.push(print(cluster, ""));
        to_file.push(print(cluster, ">file"));
    }
    let seconds = |runs: &[Printed]| Vec::from_iter(runs.iter().map(|run| run.seconds));
    table.compare_rounds("A step prints 1 GB, s", seconds(&to_log), "> file", seconds(&to_file), Target::AtMost(1.5));

    let totals = to_log.iter().map(|run| run.peaks.iter().map(|(_, megabytes)| megabytes).sum());
    table.state("  the executor's peak memory, MB", totals.fold(0.0, f64::max), Target::AtMost(20.0));
    let mut highest = BTreeMap::<&str, f64>::new();
    for (process, megabytes) in to_log.iter().flat_map(|run| &run.peaks) {
        let peak = highest.entry(process).or_default();
        *peak = peak.max(*megabytes);
    }
    for (process, megabytes) in highest {
        table.state(&format!("    of that, {process}"), megabytes, Target::None);
    }
}

/// The step times itself, so that the launch, which costs the same on both sides, does not narrow the ratio.
fn print(cluster: &Cluster, redirection: &str) -> Printed {
    let [times, peaks] = ["times", "peaks"].map(|name| cluster.bed.dir.write(name, ""));
    let script = format!(
        "#!/bin/sh
        date +%s.%N >>{times}
        yes {LINE} | head -c {BYTES} {redirection}
        date +%s.%N >>{times}
        exec >{peaks}
        {PRINT_PEAKS}"
    );
    cluster.run(&[job(&unique_name(), [json!({"name": "main", "script": script})])]);
    delete_output(cluster);

    let times = Vec::from_iter(fs::read_to_string(times).unwrap().lines().map(|line| line.parse::<f64>().unwrap()));
    let [start, end] = times[..] else { panic!("the step did not run exactly once: {times:?}") };
    let peaks = Vec::from_iter(fs::read_to_string(peaks).unwrap().lines().map(parse_peak));
    assert!(!peaks.is_empty(), "no ancestor of the step is gpujob-executor");
    Printed { seconds: end - start, peaks }
}

fn parse_peak(line: &str) -> (String, f64) {
    let (kibibytes, argument) = line.split_once(' ').unwrap_or((line, ""));
    let process = format!("gpujob-executor {argument}").trim_end().to_owned();
    (process, kibibytes.parse::<f64>().unwrap() * 1024.0 / 1e6)
}

/// Fails unless the sandbox has a file with all the bytes.
fn delete_output(cluster: &Cluster) {
    let mut find = Command::new("find");
    find.arg(cluster.bed.agents[0].folder.join("work/slaves"));
    let deleted = run(find.args(["-type", "f", "-size", &format!("+{}c", BYTES - 1), "-print", "-delete"]), "");
    assert_ne!(deleted.unwrap(), "", "the step's output is incomplete");
}
