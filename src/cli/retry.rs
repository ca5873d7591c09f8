//! `gpujob retry`, which asks before it throws away work that has succeeded or is running.

use std::collections::BTreeSet;
use std::fmt;
use std::io::{self, IsTerminal, Write};

use anyhow::{bail, ensure};
use clap::Args;

use super::shared::kubernetes::{KubeFlags, parse_dns_label};
use super::shared::output::note;
use super::spec_patch::{self, Action, new_retry_id, patch_for};
use gpujob_core::api::{GpuJobSpec, TaskState};
use gpujob_core::model::objects::JobObject;
use gpujob_engine::preview;

#[derive(Args)]
#[group(skip)]
pub struct Flags {
    #[command(flatten)]
    jobs: spec_patch::Flags,
    /// Run this step and all that follow from it again, even those that succeeded, and no other
    #[arg(long, value_parser = parse_dns_label, value_name = "STEP")]
    from: Option<String>,
    /// Repeat work that has succeeded or is running without asking
    #[arg(short, long)]
    yes: bool,
}

/// The steps whose work a retry throws away.
#[derive(Debug, PartialEq)]
pub struct LostWork {
    running: BTreeSet<String>,
    succeeded: BTreeSet<String>,
}

/// No job is changed unless the retry makes sense, and is agreed to, for all of them.
pub async fn run(flags: Flags, kube: &KubeFlags) -> anyhow::Result<()> {
    let kubernetes = kube.connect().await?;
    let (action, from) = (Action::Retry { from: flags.from.clone() }, flags.from.as_deref());
    let has_terminal = io::stdin().is_terminal() && io::stderr().is_terminal();
    let mut patches = Vec::new();
    for name in &flags.jobs.jobs {
        let job = kubernetes.job(name).await?;
        patches.push(patch_for(&action, &job)?);
        let Some(lost) = LostWork::of_retry(&job, from) else { continue };
        note(format!("a retry of {name} {lost}"));
        // --from names the work to repeat. A person is still asked about a running task, which may have been overlooked.
        if flags.yes || from.is_some() && (lost.running.is_empty() || !has_terminal) {
            continue;
        }
        ensure!(has_terminal, "nothing was changed; to retry all the same, add --yes");
        if !agrees()? {
            bail!("nothing was changed");
        }
        let latest = kubernetes.job(name).await?;
        let is_as_shown = (&latest.job.uid, latest.generation) == (&job.job.uid, job.generation)
            && LostWork::of_retry(&latest, from).is_none_or(|now| now.steps().is_subset(&lost.steps()));
        ensure!(is_as_shown, "{name} has changed meanwhile, so nothing was retried; run the command again");
    }
    spec_patch::send(&kubernetes, patches).await
}

fn agrees() -> io::Result<bool> {
    write!(io::stderr(), "Go on? [y/N] ")?;
    let mut answer = String::new();
    io::stdin().read_line(&mut answer)?;
    Ok(["y", "yes"].contains(&answer.trim().to_lowercase().as_str()))
}

impl LostWork {
    /// Gives `None` if the retry repeats only what has failed. A job with an invalid spec repeats nothing.
    pub fn of_retry(job: &JobObject, from: Option<&str>) -> Option<Self> {
        let (retry_id, retry_from) = (Some(new_retry_id()), from.map(String::from));
        let spec = GpuJobSpec { retry_id, retry_from, cancel: None, ..job.spec.clone().ok()? };
        let preview = preview::of_edit(job, &spec, gpujob_edges::clock::wall()).ok()?;
        // Giving up on an unreachable task is what a retry is for.
        let tasks = preview.stopped.into_iter().chain(preview.discarded);
        let running: BTreeSet<String> =
            tasks.filter(|task| task.state != TaskState::Unreachable).map(|task| task.step).collect();
        let repeated = preview.repeated.into_iter().map(|work| work.step);
        let succeeded: BTreeSet<String> = repeated.filter(|step| !running.contains(step)).collect();
        if running.is_empty() && succeeded.is_empty() { None } else { Some(Self { running, succeeded }) }
    }

    fn steps(&self) -> BTreeSet<&String> {
        self.running.union(&self.succeeded).collect()
    }
}

/// Continues "a retry".
impl fmt::Display for LostWork {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let mut parts = Vec::new();
        for (what, steps) in [("throws away the running", &self.running), ("repeats the finished", &self.succeeded)] {
            if !steps.is_empty() {
                parts.push(format!("{what} work of {}", Vec::from_iter(steps.iter().cloned()).join(", ")));
            }
        }
        f.write_str(&parts.join(", and "))
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::testing::stored_job;

    #[test]
    fn a_retry_names_the_work_that_it_throws_away() {
        let spec = "steps: [{name: sweep, script: x, array: {count: 2, maxFailed: 1}}, {name: train, script: x},
                            {name: report, script: x}]";
        for (phases, has_failed_index, from, expected) in [
            ("+x.", false, None, ""),
            ("+r.", true, None, "throws away the running work of train"),
            ("++r", true, None, "throws away the running work of report, and repeats the finished work of train"),
            ("++x", true, None, "repeats the finished work of train"),
            ("+++", false, Some("train"), "repeats the finished work of report, train"),
        ] {
            let mut job = stored_job(spec, phases);
            if has_failed_index {
                job.status.as_mut().unwrap().steps[0].failed_indexes.insert(1);
            }
            let lost = LostWork::of_retry(&job, from).map(|lost| lost.to_string());
            assert_eq!(lost.unwrap_or_default(), expected, "{phases}");
        }
    }
}
