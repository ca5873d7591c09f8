//! Turns the processes of an Aurora task into steps. Thermos is the executor that runs them in Aurora.

use std::collections::BTreeSet;

use serde_json::{Value, json};

use super::bindings::{self, Binding};
use super::command::{self, CommandContext};
use crate::shared::fields::Fields;
use crate::shared::names::Names;
use crate::shared::settings::{MAX_RETRIES, non_empty};
use gpujob_core::api::{FieldError, Need, Retries, Step, When};

/// Aurora applies these two limits whatever the job says.
const MAX_PROCESS_RUNS: u32 = 100;
const MAX_FINALIZATION_SECONDS: u32 = 60;
pub const DEFAULT_FINALIZATION_SECONDS: u32 = 30;
pub const DEFAULT_PAUSE_SECONDS: u32 = 5;

pub struct Process {
    pub name: String,
    pub cmdline: String,
    /// A final process runs after the ordinary ones, even if they have failed.
    pub is_final: bool,
    /// The task does not wait for an ephemeral process to end.
    pub is_ephemeral: bool,
    /// The positions, after sorting, of the processes that must end first. `None` means the previous process.
    pub needs: Option<BTreeSet<usize>>,
    /// The fields that have not been read yet.
    pub fields: Fields,
}

pub fn read(task: &mut Fields) -> Result<Vec<Process>, FieldError> {
    let mut processes = Vec::new();
    for mut fields in task.objects("processes")? {
        processes.push(Process {
            name: fields.require("name")?,
            cmdline: fields.require("cmdline")?,
            is_final: fields.flag("final")?,
            is_ephemeral: fields.flag("ephemeral")?,
            needs: None,
            fields,
        });
    }
    Ok(processes)
}

/// `task_runs` is how many times Aurora would run the whole task before giving up.
pub fn steps(
    processes: Vec<Process>,
    task: &mut Fields,
    task_runs: u32,
    context: &CommandContext,
) -> Result<Vec<Step>, FieldError> {
    if task.take::<u32>("max_failures")?.is_some_and(|tolerated| tolerated != 1) {
        task.note("max_failures", "not carried over: the first step that fails for good fails the job");
    }
    let finalization_seconds = finalization_seconds(task, &processes)?;
    let mut names = Names::default();
    let mut steps: Vec<Step> = Vec::new();
    for Process { name, cmdline, is_final, needs, mut fields, .. } in processes {
        let cmdline = bindings::fill(&cmdline, &[Binding::new("name", &name)]);
        let mut step = Step { name: names.assign(&name, &fields, "name"), ..Step::default() };
        step.needs = needs.map(|needs| needs.iter().map(|needed| Need::Name(steps[*needed].name.clone())).collect());
        step.command = Some(command::build(&cmdline, &fields, context));
        step.ports = non_empty(context.ports.used_by(&cmdline));
        step.settings.retries = retries(&mut fields, if is_final { 1 } else { task_runs })?;
        if is_final {
            step.when = Some(When::Always);
            step.settings.timeout_seconds = Some(finalization_seconds);
            fields.note("final", "becomes when: Always; its failure now fails the job, and deleting the job skips it");
        }
        if fields.flag("daemon")? {
            fields.note("daemon", "not carried over: a step that succeeds is not run again");
        }
        fields.skip_defaults(&json!({"logger": default_logger()}));
        steps.push(step);
    }
    Ok(steps)
}

pub fn default_logger() -> Value {
    json!({"destination": "file", "mode": "standard"})
}

/// How long a final process may run. Without final processes, `finalization_wait` is left unread, so that it is
/// reported as not carried over.
fn finalization_seconds(task: &mut Fields, processes: &[Process]) -> Result<u32, FieldError> {
    task.skip_defaults(&json!({"finalization_wait": DEFAULT_FINALIZATION_SECONDS}));
    if !processes.iter().any(|process| process.is_final) {
        return Ok(DEFAULT_FINALIZATION_SECONDS);
    }
    let seconds = task.take("finalization_wait")?.unwrap_or(DEFAULT_FINALIZATION_SECONDS);
    Ok(seconds.clamp(1, MAX_FINALIZATION_SECONDS))
}

/// The step of a task that has an image and no processes.
pub fn entrypoint_step(task_runs: u32) -> Step {
    let mut step = Step { name: "main".into(), ..Step::default() };
    step.settings.retries = retry_limit(task_runs).map(|limit| Retries { limit: Some(limit), ..Retries::default() });
    step
}

fn retry_limit(runs: u32) -> Option<u32> {
    if runs > 1 { Some(MAX_RETRIES.min(runs - 1)) } else { None }
}

fn retries(process: &mut Fields, task_runs: u32) -> Result<Option<Retries>, FieldError> {
    let process_runs = match process.take("max_failures")?.unwrap_or(1) {
        // Zero means no limit.
        0 => MAX_PROCESS_RUNS,
        runs => MAX_PROCESS_RUNS.min(runs),
    };
    let Some(limit) = retry_limit(process_runs.saturating_mul(task_runs)) else {
        process.skip_defaults(&json!({"min_duration": DEFAULT_PAUSE_SECONDS}));
        return Ok(None);
    };
    let pause = process.take("min_duration")?.unwrap_or(DEFAULT_PAUSE_SECONDS);
    if process_runs > 1 {
        let note = format!("becomes {limit} retries, with a pause that doubles from {pause} seconds");
        process.note("max_failures", note);
    }
    Ok(Some(Retries { limit: Some(limit), backoff_seconds: Some(pause), ..Retries::default() }))
}
