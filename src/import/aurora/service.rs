//! Converts an Aurora service: one task for all its processes, a health check and an update policy.

use std::collections::BTreeSet;

use serde_json::json;

use super::bindings::{self, Binding};
use super::command::{self, CommandContext, SET_HOME};
use super::order::{self, Order};
use super::process::{self, DEFAULT_FINALIZATION_SECONDS, DEFAULT_PAUSE_SECONDS, Process};
use crate::shared::fields::Fields;
use crate::shared::settings;
use gpujob_core::api::{Check, FieldError, GpuServiceSpec, Step};

/// Aurora checks a task over HTTP if it has a port of this name.
pub const HEALTH_PORT: &str = "health";

/// The command that runs all the processes, or `None` if there are none.
pub fn command(
    mut processes: Vec<Process>,
    task: &mut Fields,
    context: &CommandContext,
) -> Result<Option<Vec<String>>, FieldError> {
    let mut ephemeral = BTreeSet::new();
    for process in processes.iter_mut().filter(|process| process.is_ephemeral) {
        // An ephemeral process keeps its place in the order here, since the launcher does not wait for it to end.
        process.is_ephemeral = false;
        ephemeral.insert(process.name.clone());
    }
    let Order { mut sequence, all_needs, .. } = order::order(processes, task)?;
    for process in sequence.extract_if(.., |process| process.is_final) {
        process.fields.leave_out("a replica has no final process; trap TERM in another");
    }
    let is_alone = sequence.len() == 1;
    for process in &mut sequence {
        process.cmdline = bindings::fill(&process.cmdline, &[Binding::new("name", &process.name)]);
        let defaults = json!({
            "daemon": false, "max_failures": 1, "min_duration": DEFAULT_PAUSE_SECONDS, "logger": process::default_logger(),
        });
        process.fields.skip_defaults(&defaults);
        // Do not report a lone process's restart settings, since the replica is replaced when that process ends.
        if is_alone {
            process.fields.skip_defaults(&json!({"daemon": true, "max_failures": 0}));
        }
    }
    task.skip_defaults(
        &json!({"max_failures": 1, "max_concurrency": 0, "finalization_wait": DEFAULT_FINALIZATION_SECONDS}),
    );
    Ok(match &sequence[..] {
        [] => None,
        [only] => Some(command::build(&only.cmdline, &only.fields, context)),
        _ => Some(launcher(&sequence, &all_needs, &ephemeral, context)),
    })
}

/// A bash command that starts each process once its needs have succeeded, and ends when one fails or all succeed.
fn launcher(
    sequence: &[Process],
    all_needs: &[BTreeSet<usize>],
    ephemeral: &BTreeSet<String>,
    context: &CommandContext,
) -> Vec<String> {
    let mut script = vec![SET_HOME.to_owned()];
    let mut lines = Vec::new();
    for (position, (process, needs)) in sequence.iter().zip(all_needs).enumerate() {
        let (line, setup) = command::line_and_setup(&process.cmdline, &process.fields, context);
        lines.push(line);
        script.push(format!("(\n  line=${{{}}}", lines.len()));
        script.extend(needs.iter().map(|needed| format!("  until [ -e .succeeded-{needed} ]; do sleep 1; done")));
        script.extend(setup.iter().map(|line| format!("  {line}")));
        script.push(format!("  /bin/bash -c \"$line\" && : >.succeeded-{position}\n) &"));
        if ephemeral.contains(&process.name) {
            script.push("disown".into());
        }
    }
    let awaited = sequence.iter().filter(|process| !ephemeral.contains(&process.name)).count();
    script.push(format!("for ((left = {awaited}; left > 0; left--)); do wait -n || exit; done"));
    [vec!["/bin/bash".into(), "-c".into(), script.join("\n"), "launcher".into()], lines].concat()
}

pub fn set_checks(job: &mut Fields, context: &CommandContext, step: &mut Step) -> Result<(), FieldError> {
    let mut config = job.object("health_check_config")?;
    let mut checker = config.object("health_checker")?;
    let mut http = checker.object("http")?;
    let path = http.text("endpoint")?.unwrap_or("/health".into());
    http.skip_defaults(&json!({"expected_response": "ok", "expected_response_code": 0}));
    let mut shell = checker.object("shell")?;
    let probe = if let Some(line) = shell.text("shell_command")? {
        Some(settings::command_check(command::build(&line, &shell, context)))
    } else {
        context.ports.label_of(HEALTH_PORT).map(|port| {
            job.note("health_check_config", "any status from 200 to 399 passes, whatever the answer's text");
            settings::http_check(port.clone(), Some(path))
        })
    };

    let mut seconds =
        |key, default: f64| Ok::<_, FieldError>(Some(config.amount(key)?.unwrap_or(default).ceil() as u32));
    let period_seconds = seconds("interval_secs", 10.0)?;
    let timeout_seconds = seconds("timeout_secs", 1.0)?;
    let startup_seconds = seconds("initial_interval_secs", 15.0)?;
    let tolerated: u32 = config.take("max_consecutive_failures")?.unwrap_or(0);
    let success_threshold = config.take::<u32>("min_consecutive_successes")?.filter(|successes| *successes > 1);
    if let Some(probe) = probe {
        let check =
            Check { period_seconds, timeout_seconds, failure_threshold: Some(tolerated.saturating_add(1)), ..probe };
        step.readiness = Some(Check { success_threshold, ..check.clone() });
        step.liveness = Some(Check { startup_seconds, ..check });
    }
    Ok(())
}

/// The service's spec without its template.
pub fn spec(job: &mut Fields) -> Result<GpuServiceSpec, FieldError> {
    let mut update = job.object("update_config")?;
    let spec = GpuServiceSpec {
        replicas: Some(job.take("instances")?.unwrap_or(1)),
        max_unavailable: Some(update.take("batch_size")?.unwrap_or(1)),
        min_ready_seconds: Some(update.take("watch_secs")?.unwrap_or(45)),
        ..GpuServiceSpec::default()
    };
    if update.take("rollback_on_failure")?.unwrap_or(true) {
        job.note("update_config", "an edit that fails stops at the first replicas, and is not rolled back");
    }
    update.skip_defaults(&json!({
        "max_per_shard_failures": 0, "max_total_failures": 0, "wait_for_batch_completion": false, "sla_aware": false,
    }));
    // The field is dropped without a note, since Aurora ignores it for a service.
    job.take::<i32>("max_task_failures")?;
    Ok(spec)
}
