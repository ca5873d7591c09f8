//! The processes of an Aurora task, which its executor Thermos runs, become steps.

use std::collections::{BTreeMap, BTreeSet};

use serde_json::json;

use super::bindings::{self, Surroundings};
use super::fields::Fields;
use super::names::Names;
use super::settings::MAX_RETRIES;
use crate::api::{Retries, Step, When};

/// Aurora's caps, which hold whatever the job says.
const MAX_PROCESS_RUNS: u32 = 100;
const MAX_FINALIZATION_SECONDS: u32 = 60;
const DEFAULT_FINALIZATION_SECONDS: u32 = 30;
const DEFAULT_PAUSE_SECONDS: u32 = 5;

pub struct Process {
    pub name: String,
    pub cmdline: String,
    is_final: bool,
    is_ephemeral: bool,
    rest: Fields,
}

/// The processes as written.
pub fn read(task: &mut Fields) -> Result<Vec<Process>, String> {
    let read_one = |mut rest: Fields| {
        Ok(Process {
            name: rest.require("name")?,
            cmdline: rest.require("cmdline")?,
            is_final: rest.flag("final")?,
            is_ephemeral: rest.flag("ephemeral")?,
            rest,
        })
    };
    task.objects("processes")?.into_iter().map(read_one).collect()
}

/// Those that become steps, in an order that meets the task's constraints, finalizers last.
pub fn sequence(processes: Vec<Process>, task: &mut Fields) -> Result<Vec<Process>, String> {
    let mut waits_for = predecessors(&processes, task)?;
    let mut waiting: BTreeMap<_, _> = processes.into_iter().enumerate().collect();
    let mut sequence = Vec::new();
    let mut overlapped = false;
    while !waiting.is_empty() {
        let ready: Vec<_> = waiting.iter().filter(|(at, _)| waits_for.get(at).is_none_or(BTreeSet::is_empty)).collect();
        // Ephemeral ones go first, so that the processes behind them count as ready.
        let next = ready.iter().min_by_key(|(_, process)| (process.is_final, !process.is_ephemeral));
        let Some(&(&index, next)) = next else { return Err(task.about("constraints", "the order has a cycle")) };
        overlapped |=
            !next.is_ephemeral && ready.iter().filter(|(_, other)| other.is_final == next.is_final).count() > 1;
        waits_for.values_mut().for_each(|earlier| _ = earlier.remove(&index));
        match waiting.remove(&index) {
            Some(process) if process.is_ephemeral => process.rest.abandon(format!(
                "{:?} is ephemeral, and as a step could hold up the job for ever; start it within the step it serves",
                process.name
            )),
            process => sequence.extend(process),
        }
    }
    let one_at_a_time = task.take::<u32>("max_concurrency")? == Some(1);
    if overlapped && !one_at_a_time {
        let names: Vec<_> = sequence.iter().map(|process| process.name.as_str()).collect();
        task.note("processes", format!("those that ran side by side now run in turn: {}", names.join(", ")));
    }
    Ok(sequence)
}

/// For each process, by position, those that must end before it starts.
fn predecessors(processes: &[Process], task: &mut Fields) -> Result<BTreeMap<usize, BTreeSet<usize>>, String> {
    let mut by_name = BTreeMap::new();
    for (index, process) in processes.iter().enumerate() {
        if by_name.insert(&process.name, (index, process.is_final)).is_some() {
            return Err(process.rest.about("name", format!("repeats {:?}", process.name)));
        }
    }
    let mut waits_for: BTreeMap<usize, BTreeSet<usize>> = BTreeMap::new();
    for mut constraint in task.objects("constraints")? {
        let mut previous = None;
        for name in constraint.take::<Vec<String>>("order")?.unwrap_or_default() {
            let unknown = || constraint.about("order", format!("there is no process {name:?}"));
            let (index, is_final) = *by_name.get(&name).ok_or_else(unknown)?;
            if let Some((earlier, was_final)) = previous.replace((index, is_final)) {
                if was_final != is_final {
                    return Err(constraint.about("order", "mixes final processes with others"));
                }
                waits_for.entry(index).or_default().insert(earlier);
            }
        }
    }
    Ok(waits_for)
}

/// `task_runs` is how often Aurora would run the whole task before giving up.
pub fn steps(
    sequence: Vec<Process>,
    task: &mut Fields,
    task_runs: u32,
    around: &Surroundings,
) -> Result<Vec<Step>, String> {
    if task.take::<u32>("max_failures")?.is_some_and(|tolerated| tolerated != 1) {
        task.note("max_failures", "not carried over: the first step that fails for good fails the job");
    }
    task.skip_defaults(&json!({"finalization_wait": DEFAULT_FINALIZATION_SECONDS}));
    let mut finalization = DEFAULT_FINALIZATION_SECONDS;
    if sequence.iter().any(|process| process.is_final) {
        finalization = task.take("finalization_wait")?.unwrap_or(finalization).clamp(1, MAX_FINALIZATION_SECONDS);
    }
    let mut names = Names::default();
    let mut steps = Vec::new();
    for Process { name, cmdline, is_final, mut rest, .. } in sequence {
        let cmdline = bindings::fill(&cmdline, &[("name", name.clone())]);
        let mut step = Step { name: names.claim(&name, &rest, "name"), ..Step::default() };
        step.command = Some(bindings::command(&cmdline, &rest, around));
        step.settings.retries = retries(&mut rest, if is_final { 1 } else { task_runs })?;
        if is_final {
            step.when = Some(When::Always);
            step.settings.timeout_seconds = Some(finalization);
            rest.note("final", "becomes when: Always; its failure now fails the job, and deleting the job skips it");
        }
        if rest.flag("daemon")? {
            rest.note("daemon", "not carried over: a step that succeeds is not run again");
        }
        rest.skip_defaults(&json!({"logger": {"destination": "file", "mode": "standard"}}));
        steps.push(step);
    }
    Ok(steps)
}

/// The step of a task that has an image and no processes.
pub fn entrypoint(task_runs: u32) -> Step {
    let mut step = Step { name: "main".into(), ..Step::default() };
    step.settings.retries = retry_limit(task_runs).map(|limit| Retries { limit: Some(limit), ..Retries::default() });
    step
}

fn retry_limit(runs: u32) -> Option<u32> {
    (runs > 1).then(|| MAX_RETRIES.min(runs - 1))
}

fn retries(process: &mut Fields, task_runs: u32) -> Result<Option<Retries>, String> {
    let runs = match process.take("max_failures")?.unwrap_or(1) {
        0 => MAX_PROCESS_RUNS,
        runs => MAX_PROCESS_RUNS.min(runs),
    };
    let Some(limit) = retry_limit(runs.saturating_mul(task_runs)) else {
        process.skip_defaults(&json!({"min_duration": DEFAULT_PAUSE_SECONDS}));
        return Ok(None);
    };
    let pause = process.take("min_duration")?.unwrap_or(DEFAULT_PAUSE_SECONDS);
    if runs > 1 {
        process
            .note("max_failures", format!("becomes {limit} retries, with a pause that doubles from {pause} seconds"));
    }
    Ok(Some(Retries { limit: Some(limit), backoff_seconds: Some(pause), ..Retries::default() }))
}
