//! Stored jobs for the unit tests of the commands.

use gpujob_core::api::{GpuJobSpec, JobPhase, JobStatus, StepPhase, StepStatus, TaskRecord, TaskState};
use gpujob_core::model::ids::JobRef;
use gpujob_core::model::objects::JobObject;
use gpujob_core::model::time::Moment;
use gpujob_core::plan::Plan;
use gpujob_core::plan::policy::Policy;

/// `fields` is YAML without the outer braces.
pub fn spec(fields: &str) -> GpuJobSpec {
    serde_yaml::from_str(&format!("{{{fields}}}")).unwrap()
}

pub fn upload(number: u32) -> String {
    format!("upload: 'sha256:{number:064}'")
}

/// `phases` has a character for each step: `+` succeeded, `x` failed, `r` running, `p` pending, and `.` waiting.
pub fn stored_job(fields: &str, phases: &str) -> JobObject {
    let (spec, job) = (spec(fields), JobRef { name: "job".into(), ..JobRef::default() });
    let plan = Plan::new(&spec, &job, &Policy::unlimited()).unwrap();
    let mut status =
        JobStatus { observed_generation: 1, run: 1, retry_id: spec.retry_id.clone(), ..JobStatus::default() };
    for (position, (step, letter)) in plan.steps.iter().zip(phases.chars()).enumerate() {
        let phase = match letter {
            '+' => StepPhase::Succeeded,
            'x' => StepPhase::Failed,
            'r' => StepPhase::Running,
            'p' => StepPhase::Pending,
            _ => StepPhase::Waiting,
        };
        let name = step.name.clone();
        let task = TaskRecord {
            id: name.as_str().into(),
            step: name.clone(),
            state: TaskState::Running,
            ..TaskRecord::default()
        };
        let needs = plan.graph.node(position).needs.iter().map(|needed| needed as u32).collect();
        status.steps.push(StepStatus {
            name,
            phase,
            needed_steps: plan.graph.is_out_of_line(position).then_some(needs),
            array_size: step.known_size(),
            tasks: Vec::from_iter((phase == StepPhase::Running).then_some(task)),
            work_hash: step.work_hash.clone(),
            settings_hash: step.settings_hash.clone(),
            ..StepStatus::default()
        });
    }
    status.phase = Some(match status.first_unfinished_step() {
        Some(_) => JobPhase::Running,
        None if phases.contains('x') => JobPhase::Failed,
        None => JobPhase::Succeeded,
    });
    JobObject {
        job,
        version: 1,
        generation: 1,
        created: Moment::default(),
        deleted: None,
        finalizers: Vec::new(),
        owner: None,
        healthy_when_running: false,
        spec: Ok(spec),
        status: Ok(status),
    }
}
