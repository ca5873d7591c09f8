//! Tracks whether each task is ready for requests.
//!
//! Mesos reports a readiness check only when its result changes. So a threshold of N checks in a row counts as reached
//! when a result has lasted for N - 1 periods.

use gpujob_core::api::{JobStatus, TaskReadiness, TaskRecord};
use gpujob_core::model::check::Health;
use gpujob_core::model::time::{Alarm, Moment};
use gpujob_core::plan::Plan;

/// Takes in an update that does not end the task.
pub fn take_in(task: &mut TaskRecord, health: Health, now: Moment) {
    let is_asked = task.readiness.is_some() || task.addresses.is_some();
    if health.is_being_killed && is_asked {
        task.readiness = Some(Box::new(TaskReadiness { is_being_killed: true, ..TaskReadiness::default() }));
    }
    let (Some(readiness), Some(result)) = (&mut task.readiness, health.readiness) else { return };
    if readiness.is_being_killed {
        return;
    }
    readiness.passes = result.passes();
    readiness.result = Some(result.describe());
    if readiness.passes == readiness.ready {
        readiness.change_time = None;
    } else {
        readiness.change_time.get_or_insert(now.stamp());
    }
}

/// `status` must list the steps of `plan`.
pub fn apply_thresholds(status: &mut JobStatus, plan: &Plan, alarm: &mut Alarm) {
    for (step, step_plan) in status.steps.iter_mut().zip(&plan.steps) {
        for task in step.tasks.iter_mut().filter(|task| task.is_live()) {
            let Some(readiness) = &mut task.readiness else { continue };
            let Some(since) = &readiness.change_time else { continue };
            let serving = step_plan.plan_of_task(task.index).serving.as_ref();
            // There is no delay if an edit has removed the check that the task was launched with.
            let delay = serving.and_then(|serving| serving.checks.readiness.as_ref()).map(|check| {
                let threshold =
                    if readiness.passes { check.timing.success_threshold } else { check.timing.failure_threshold };
                check.timing.period * (threshold - 1)
            });
            if delay.is_none_or(|delay| delay.is_zero() || alarm.due_by_wall(Moment::after(since) + delay)) {
                readiness.ready = readiness.passes;
                readiness.change_time = None;
            }
        }
    }
}

pub fn why_unready(task: &TaskRecord) -> Option<String> {
    let readiness = task.readiness.as_ref().filter(|readiness| !readiness.ready)?;
    Some(if readiness.is_being_killed {
        "Mesos is killing it".into()
    } else if readiness.passes {
        "its readiness check has not passed often enough yet".into()
    } else {
        format!("its readiness check gets {}", readiness.result.as_deref().unwrap_or("no answer"))
    })
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::jobs::testing::{NOW, live_task, one_step, status_of};
    use gpujob_core::api::TaskState;
    use gpujob_core::model::check::CheckResult;
    use gpujob_core::model::time::{Now, Uptime, seconds};

    /// `reports` has a character for each second: a result that passes (+) or fails (x), a kill (k), or nothing.
    fn readiness_over(fields: &str, reports: &str) -> String {
        let plan = one_step(&format!("ports: [web], readiness: {{tcp: {{port: web}}, periodSeconds: 2, {fields}}}"));
        let mut status = status_of(&plan);
        let task = TaskRecord { state: TaskState::Running, readiness: Some(Box::default()), ..live_task("a") };
        status.steps[0].tasks.push(task);
        let mut picture = String::new();
        for (second, report) in (0..).zip(reports.chars()) {
            let now = NOW + seconds(second);
            let readiness = "+x".contains(report).then_some(CheckResult::Connected(report == '+'));
            take_in(
                &mut status.steps[0].tasks[0],
                Health { readiness, is_being_killed: report == 'k', is_unhealthy: false },
                now,
            );
            apply_thresholds(&mut status, &plan, &mut Alarm::new(Now { uptime: Uptime(0), wall: now }));
            picture.push(if status.steps[0].tasks[0].is_ready() { 'R' } else { '.' });
        }
        picture
    }

    #[test]
    fn readiness_follows_a_result_that_has_lasted_for_its_threshold() {
        for (fields, reports, expected) in [
            ("", "x +        ", "..RRRRRRRRR"),
            ("", "+ x      + ", "RRRRRRR..RR"),
            ("", "+ x  + x   ", "RRRRRRRRRRR"),
            ("failureThreshold: 1", "+ x +", "RR..R"),
            ("successThreshold: 2", "+ x +    ", ".......RR"),
            ("", "+ k + ", "RR...."),
        ] {
            assert_eq!(readiness_over(fields, reports), expected, "{fields} with {reports}");
        }
    }
}
