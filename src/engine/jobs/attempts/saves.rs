//! Has what a task has left saved in the store, before its step or its index counts as succeeded.
//!
//! The task has ended, so it holds no GPU. Its end is not acknowledged, which keeps its sandbox on the agent. A store or
//! an agent that does not answer never runs the step again. Status says which tasks are unsaved, so a new leader carries on.

use std::collections::BTreeMap;

use super::end;
use super::outcome::{Ending, Outcome, Verdict};
use super::store_requests::{Progress, StoreRequests, Subject, Try};
use crate::jobs::context::Context;
use crate::jobs::spec::JobSpec;
use crate::jobs::summary::step::{Failure, set_phase, task_on_host};
use gpujob_core::api::{JobStatus, OnUnreachable, Reason, StepPhase, StepStatus, TaskRecord};
use gpujob_core::engine_io::{Effect, Measurement};
use gpujob_core::model::digest::ContentDigest;
use gpujob_core::model::ids::TaskId;
use gpujob_core::model::outputs::MAX_OUTPUT_BYTES_OF_JOB;
use gpujob_core::model::results::{CacheKey, MAX_OUTPUT_BYTES_OF_ARRAY, RecordPlace};
use gpujob_core::model::store_requests::{Save, SavedOutputs, StoreAction, StoreAnswer, StoreFailure};
use gpujob_core::model::text;
use gpujob_core::model::time::{Alarm, Moment};
use gpujob_core::plan::StepPlan;

/// Also goes on in a job that has ended, since an array can fail while some of its indexes are being saved.
pub fn advance(
    spec: &JobSpec,
    status: &mut JobStatus,
    requests: &mut StoreRequests,
    context: &mut Context,
    alarm: &mut Alarm,
) {
    for position in 0..status.steps.len() {
        let step = &status.steps[position];
        // A gang's files count only once all its ranks have succeeded, and a record has the step's outputs.
        let is_early = step.array_size.is_none() && (step.live_task().is_some() || step.task_to_read().is_some());
        if is_early || step.tasks_to_save().next().is_none() {
            continue;
        }
        // While the spec is invalid, the files wait on the agent.
        let Some(plan) = spec.step(&step.name).filter(|plan| plan.work_hash == step.work_hash) else { continue };
        let step = &mut status.steps[position];
        let mut ended = Vec::new();
        for place in 0..step.tasks.len() {
            let task = &step.tasks[place];
            if !task.awaits_saving() {
                continue;
            }
            let action = || StoreAction::Save(save_of(task, step, plan, status.run));
            let subject = Subject::Save(task.id.clone());
            let outcome = match requests.ask(&spec.id, &subject, action, context.effects, alarm) {
                Progress::Waiting(failure) => {
                    wait(&mut step.tasks[place], failure, requests.try_of(&subject), plan, context, alarm)
                }
                Progress::Answered(answer) => saved(step, answer),
                Progress::Failed(failure) => Some(not_saved(failure)),
            };
            if let Some(outcome) = outcome {
                ended.push((step.tasks[place].id.clone(), outcome));
            }
        }
        // Finishing can take a task out of the step, so finishing waits until all tasks have been visited.
        for (task_id, outcome) in ended {
            finish(status, &task_id, outcome, context);
        }
    }
}

fn save_of(task: &TaskRecord, step: &StepStatus, plan: &StepPlan, run: u32) -> Save {
    let mut save = Save {
        place: RecordPlace { run, step: step.name.clone(), index: None, launch: task.id.launch() },
        sandbox: plan.stages_files().then(|| task.into()),
        paths: plan.results().artifacts.clone(),
        outputs: SavedOutputs::InStatus(step.outputs.clone()),
        upload: task.upload.as_ref().and_then(|upload| upload.parse().ok()),
        cache_key: key_to_publish(step),
    };
    if let Some(size) = step.array_size {
        let max_bytes = MAX_OUTPUT_BYTES_OF_JOB.min(MAX_OUTPUT_BYTES_OF_ARRAY / size.max(1) as usize);
        save.outputs = SavedOutputs::Staged { names: plan.outputs.clone(), max_bytes };
        save.place.index = task.index;
        save.cache_key = None;
    }
    save
}

/// The key with which all of the step's tasks have run, if there is one.
pub fn key_to_publish(step: &StepStatus) -> Option<CacheKey> {
    if step.results.as_ref()?.has_mixed_keys { None } else { key_of(step) }
}

pub fn key_of(step: &StepStatus) -> Option<CacheKey> {
    let results = step.results.as_ref()?;
    Some(CacheKey { digest: results.cache_key.as_ref()?.parse().ok()?, parts: results.cache_key_parts.clone() })
}

fn saved(step: &mut StepStatus, answer: StoreAnswer) -> Option<Outcome> {
    let StoreAnswer::Saved { artifacts, left_out } = answer else { return None };
    if step.array_size.is_none() {
        record_artifacts(step, &artifacts);
    }
    if let Some(left_out) = left_out {
        step.results_mut().left_out = Some(text::line(&left_out));
    }
    Some(Outcome::new(Verdict::Succeeded, Reason::Completed, "succeeded"))
}

fn not_saved(Failure { reason, detail }: Failure) -> Outcome {
    let detail = if reason == Reason::ArtifactUnavailable {
        format!("succeeded, but its results are lost: {detail}; gpujob retry runs it again")
    } else {
        format!("exited with code 0, but {detail}")
    };
    Outcome::new(Verdict::OwnFailure, reason, detail)
}

/// Notes since when the agent is silent. Returns an outcome if the step's policy gives up on the agent.
fn wait(
    task: &mut TaskRecord,
    last_failure: Option<StoreFailure>,
    present_try: Try,
    plan: &StepPlan,
    context: &Context,
    alarm: &mut Alarm,
) -> Option<Outcome> {
    if !matches!(last_failure, Some(StoreFailure::Agent(_))) {
        // A new leader keeps the time until its own first try has ended.
        if last_failure.is_some() || present_try == Try::Recovered {
            task.unreachable_time = None;
        }
        return None;
    }
    let since = Moment::after(task.unreachable_time.get_or_insert(context.now.wall.stamp()));
    // A try that is in flight may be saving the results, so only its failure can lead to giving up.
    let may_give_up = plan.retries.on_unreachable == Some(OnUnreachable::Relaunch) && present_try == Try::None;
    if !may_give_up || !alarm.due_by_wall(since + context.config.unreachable_grace) {
        return None;
    }
    let detail = "succeeded, but stayed unreachable before its results were saved";
    Some(Outcome::new(Verdict::InfrastructureFailure, Reason::Unreachable, detail))
}

pub fn record_artifacts(step: &mut StepStatus, artifacts: &BTreeMap<String, ContentDigest>) {
    for (name, digest) in artifacts {
        step.results_mut().artifacts.insert(name.clone(), digest.to_string());
    }
}

/// Ends the wait for the task's results. Does nothing unless the task is unsaved.
pub fn finish(status: &mut JobStatus, task_id: &TaskId, outcome: Outcome, context: &mut Context) {
    if outcome.is_failure() {
        context.effects.push(Effect::Measure(Measurement::Failed { reason: outcome.reason.clone() }));
    }
    let (now, infrastructure_retries) = (context.now.wall, context.config.infrastructure_retries);
    let outcome = Outcome { exit_code: Some(0), ..outcome };
    end::apply_save(status, task_id, &Ending { outcome, at: now, now, infrastructure_retries });
}

/// Stops waiting for the step's results, so that its tasks' ends can be acknowledged.
pub fn forget_unsaved(step: &mut StepStatus) {
    if step.array_size.is_some() {
        step.tasks.retain(|task| !task.awaits_saving());
    }
    for task in &mut step.tasks {
        task.has_unsaved_results = false;
    }
}

/// Says in the step's message what is being saved, or why that cannot be done yet. `has_other_work` is for an array
/// with indexes that run or could start, whose message is about those.
pub fn describe(step: &mut StepStatus, requests: &StoreRequests, has_other_work: bool, has_branches: bool) {
    let failure_of = |task: &TaskRecord| requests.last_failure(&Subject::Save(task.id.clone()));
    let Some(task) = step.tasks_to_save().min_by_key(|task| failure_of(task).is_none()) else { return };
    // With branches, a new retryId would retry only another branch's failure, if there is one.
    let fix = if has_branches { "set the step's retries.onUnreachable to Relaunch" } else { "set a new spec.retryId" };
    let mut message = format!("{} succeeded; ", task_on_host(task));
    message += &match failure_of(task) {
        None => "its results are being saved".into(),
        Some(StoreFailure::Agent(why)) => {
            format!("its results cannot be saved until its agent answers: {why}; wait, or to run it again {fix}")
        }
        Some(failure) => format!("its results wait on the agent, and cannot be saved yet: {}", failure.cause()),
    };
    if !has_other_work {
        set_phase(step, StepPhase::Running, Reason::SavingResults, &message);
    } else if failure_of(task).is_some() && step.live_task().is_some() {
        step.message = Some(text::line(&format!("{}; {message}", step.message.as_deref().unwrap_or_default())));
    }
}
