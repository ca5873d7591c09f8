//! Builds plans and statuses for the table tests.

use super::attempts::outcome::{Ending, Outcome};
use super::edits;
use gpujob_core::api::{JobStatus, StepPhase, StepStatus, TaskRecord, TaskState};
use gpujob_core::engine_io::{Cause, MesosState, Update};
use gpujob_core::model::hidden::Hidden;
use gpujob_core::model::ids::{JobRef, TaskAddress};
use gpujob_core::model::time::{Alarm, Moment, Now, Uptime, seconds};
use gpujob_core::plan::Plan;
use gpujob_core::plan::policy::Policy;

pub const NOW: Moment = Moment(1_800_000_000_000);

pub fn alarm() -> Alarm {
    Alarm::new(Now { uptime: Uptime(0), wall: NOW })
}

pub fn plan(yaml: &str) -> Plan {
    Plan::new(&serde_yaml::from_str(yaml).unwrap(), &JobRef::default(), &Policy::unlimited()).unwrap()
}

/// The plan of a job whose one step is called `a`.
pub fn one_step(fields: &str) -> Plan {
    plan(&format!("steps: [{{name: a, script: x, {fields}}}]"))
}

pub fn status_of(plan: &Plan) -> JobStatus {
    let mut status = JobStatus::default();
    edits::apply(&mut status, plan, NOW);
    status
}

/// Each step is given as its name and then its other fields, such as `b, needs: []`.
pub fn workflow(steps: &[&str], fields: &str) -> Plan {
    let steps: Vec<String> = steps.iter().map(|step| format!("{{command: [x], name: {step}}}")).collect();
    plan(&format!("{{steps: [{}], {fields}}}", steps.join(", ")))
}

const PHASES: [(char, StepPhase); 5] = [
    ('.', StepPhase::Waiting),
    ('r', StepPhase::Running),
    ('+', StepPhase::Succeeded),
    ('x', StepPhase::Failed),
    ('-', StepPhase::Skipped),
];

/// `picture` has a character of `PHASES` for each step.
pub fn status_in(plan: &Plan, picture: &str) -> JobStatus {
    let mut status = status_of(plan);
    for (step, symbol) in status.steps.iter_mut().zip(picture.chars()) {
        step.phase = PHASES.iter().find(|(own, _)| *own == symbol).unwrap().1;
        if step.phase == StepPhase::Running {
            step.tasks.push(live_task(&step.name));
        }
    }
    status
}

pub fn phases_of(status: &JobStatus) -> String {
    status.steps.iter().map(|step| PHASES.iter().find(|(_, own)| *own == step.phase).unwrap().0).collect()
}

pub fn live_task(step: &str) -> TaskRecord {
    TaskRecord { id: format!("uid.{step}.1").into(), step: step.into(), attempt: 1, ..TaskRecord::default() }
}

pub fn update(task: &TaskRecord, state: MesosState, cause: Cause, message: &str) -> Update {
    Update {
        task: TaskAddress::of(task),
        state,
        cause,
        message: Hidden(message.into()),
        at: None,
        uuid: None,
        health: Default::default(),
        report: None,
    }
}

/// The ending allows two infrastructure retries.
pub fn ending(outcome: Outcome) -> Ending {
    Ending { outcome, at: NOW, now: NOW, infrastructure_retries: 2 }
}

pub fn array_plan() -> Plan {
    one_step("array: {count: 5, parallelism: 2, maxFailed: 1}, retries: {limit: 1}")
}

/// Each character is an index: `+` succeeded, `x` failed, `r` running, `d` due for a retry, `b` backing off, and `.`
/// not begun.
pub fn array_step(picture: &str) -> StepStatus {
    let mut step = status_of(&array_plan()).steps.remove(0);
    step.phase = StepPhase::Pending;
    for (index, state) in (0..).zip(picture.chars()) {
        let task =
            TaskRecord { id: format!("uid.a.{index}").into(), index: Some(index), attempt: 1, ..TaskRecord::default() };
        let retried_at =
            |at: Moment| TaskRecord { state: TaskState::Ended, retry_time: Some(at.stamp()), ..task.clone() };
        match state {
            '+' => step.completed_indexes.insert(index),
            'x' => step.failed_indexes.insert(index),
            'r' => step.tasks.push(task),
            'd' => step.tasks.push(retried_at(NOW)),
            'b' => step.tasks.push(retried_at(NOW + seconds(10))),
            _ => {}
        }
    }
    step
}
