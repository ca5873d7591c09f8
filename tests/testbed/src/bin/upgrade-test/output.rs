//! What `logs` must show of a task that a release has started, and that ends under today's controller.

use testbed::{eventually, until};

use crate::cluster::Cluster;
use crate::release::Release;

/// The lines of the job `printing`, which writes the first of each pair before the upgrade.
const STDOUT: [&str; 2] = ["out 1", "out 2"];
const STDERR: [&str; 2] = ["err 1", "err 2"];

pub fn check_while_running(cluster: &Cluster, release: Release) {
    eventually("the output of a running task", || compare(cluster, release, 1));
}

pub fn check_after_end(cluster: &Cluster, release: Release) {
    let job = cluster.await_phase("printing", "Succeeded");
    compare(cluster, release, 2).unwrap();
    if release >= Release::Second {
        // The controller acknowledges a task's end only once the output is archived.
        let uid = job["metadata"]["uid"].as_str().unwrap();
        until("the archive", || {
            !cluster.bed.master.tasks().iter().any(|task| task["task_id"].to_string().contains(uid))
        });
        // Without the job, only the archive can have the output.
        cluster.bed.kube.kubectl("delete gj printing");
        compare(cluster, release, 2).unwrap();
    }
}

/// Expects the first `count` lines of each stream.
fn compare(cluster: &Cluster, release: Release, count: usize) -> Result<(), String> {
    let expect = |what: &str, found: Vec<&str>, expected: &[&str]| {
        if found == expected { Ok(()) } else { Err(format!("{what} has {found:?}, and not {expected:?}")) }
    };
    let (stdout, stderr) = (&STDOUT[..count], &STDERR[..count]);
    expect("stdout", logs(cluster, "")?.lines().collect(), stdout)?;
    // Mesos's own notes are among the lines of stderr.
    expect("stderr", logs(cluster, " --stderr")?.lines().filter(|line| is_of_the_step(line)).collect(), stderr)?;
    // The first release kept no file with both streams.
    if release >= Release::Second {
        // The release interleaved the streams only roughly, so the order counts only within a stream.
        let both = logs(cluster, " --both")?;
        let (of_stdout, others) = both.lines().partition(|line| STDOUT.contains(line));
        expect("--both", of_stdout, stdout)?;
        expect("--both", others, stderr)?;
    }
    Ok(())
}

fn is_of_the_step(line: &str) -> bool {
    STDOUT.contains(&line) || STDERR.contains(&line)
}

fn logs(cluster: &Cluster, flags: &str) -> Result<String, String> {
    let ran = cluster.gpujob(&format!("logs printing{flags}"));
    if ran.status.success() { Ok(String::from_utf8(ran.stdout).unwrap()) } else { Err(format!("{ran:?}")) }
}
