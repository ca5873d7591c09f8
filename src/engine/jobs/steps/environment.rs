//! Gets a ready step its Python environment: from the store, from another step that is building it, or by a build.
//!
//! Status has the key together with a digest of all that the key was worked out from. No task is sent unless that digest
//! is the one of the very upload and files that the task is given. A build can safely be repeated, so whatever goes wrong
//! between its end and the store leads to another build.

use std::time::Duration;

use crate::jobs::attempts::environment;
use crate::jobs::attempts::store_requests::{Progress, StoreRequests, Subject};
use crate::jobs::context::Context;
use crate::jobs::equal_work::Mark;
use crate::jobs::summary::step::{Failure, set_failed, set_queued, set_waiting, task_on_host};
use gpujob_core::api::{JobStatus, PythonStatus, Reason, StepStatus};
use gpujob_core::model::digest::ContentDigest;
use gpujob_core::model::ids::JobRef;
use gpujob_core::model::python::{Environments, record_step};
use gpujob_core::model::results::RecordPlace;
use gpujob_core::model::store_requests::{FindEnvironment, SaveEnvironment, StoreAction, StoreAnswer, StoreFailure};
use gpujob_core::model::time::{Alarm, Moment, Uptime, seconds};
use gpujob_core::plan::StepPlan;
use gpujob_core::plan::python_sources::{self, Sources};

/// A build for a further platform waits this long for its one agent. The step then tries the agents again.
const WAIT_FOR_HOST: Duration = seconds(120);

/// The ready steps that have looked in the store since the last edit. They are few, so they are a list.
#[derive(Default)]
pub struct Searches {
    steps: Vec<Search>,
}

struct Search {
    step: String,
    began: Mark,
    missed: Option<Uptime>,
}

#[derive(Clone, Copy, PartialEq)]
pub enum Standing {
    /// The step waits, or has failed.
    Waiting,
    /// Status has changed, so the step has to read its references again.
    Changed,
    MustBuild,
    Ready,
}

pub struct PythonStep<'a> {
    pub job: &'a JobRef,
    pub plan: &'a StepPlan,
    pub position: usize,
    pub status: &'a mut JobStatus,
    pub requests: &'a mut StoreRequests,
}

impl Searches {
    /// The step must have no unsent launch, and no build under way.
    pub fn advance(
        &mut self,
        own: PythonStep,
        sources: &Sources,
        context: &mut Context,
        alarm: &mut Alarm,
    ) -> Standing {
        let step = &mut own.status.steps[own.position];
        if sources.are_those_of(step, own.plan) {
            if !environment::needs_build(step, own.plan) {
                return Standing::Ready;
            }
            if let Some(worker) = context.equal_work.other_builder(own.job, step) {
                let builder = worker.name_as_seen_from(own.job);
                let detail = format!("waits for {builder} to build the same Python environment");
                set_waiting(step, Reason::BuildingEnvironment, &detail);
                return Standing::Waiting;
            }
            if let Some(missed) = self.standing_miss(own.job, step, context) {
                if let Some(python) = &mut step.python
                    && python.build_on.is_some()
                    && alarm.due(missed + WAIT_FOR_HOST)
                {
                    python.build_on = None;
                    self.forget(&own.plan.name);
                    return Standing::Changed;
                }
                return Standing::MustBuild;
            }
        }
        self.search(own, sources, context, alarm)
    }

    /// Whether the store lacks the environment, and no other step is about to add it.
    pub fn lets_build(&self, job: &JobRef, step: &StepStatus, context: &Context) -> bool {
        self.standing_miss(job, step, context).is_some() && context.equal_work.other_builder(job, step).is_none()
    }

    /// When the store was found to lack the environment, unless a build has ended since that search began.
    fn standing_miss(&self, job: &JobRef, step: &StepStatus, context: &Context) -> Option<Uptime> {
        let search = self.steps.iter().find(|search| search.step == step.name)?;
        if context.equal_work.has_any_build_ended_since(job, step, search.began) { None } else { search.missed }
    }

    fn search(&mut self, own: PythonStep, sources: &Sources, context: &mut Context, alarm: &mut Alarm) -> Standing {
        let PythonStep { job, plan, position, status, requests } = own;
        let Some(python) = &plan.python else { return Standing::Ready };
        let place = place(status, plan, status.launches);
        let step = &mut status.steps[position];
        if !self.steps.iter().any(|search| search.step == plan.name && search.missed.is_none()) {
            self.forget(&plan.name);
            self.steps.push(Search { step: plan.name.clone(), began: context.equal_work.mark(), missed: None });
        }
        let source = sources.digest(step, plan);
        let action = || {
            StoreAction::FindEnvironment(FindEnvironment {
                place,
                declaration: python.declaration.clone(),
                basis: python_sources::basis(step, plan),
                upload: plan.upload.as_ref().and_then(|upload| upload.parse().ok()),
                files: sources.files.clone(),
                variables: sources.variables.clone(),
            })
        };
        let subject = Subject::FindEnvironment { step: plan.name.clone(), source: source.clone() };
        // An answer for other sources would be out of date by the time that those came back.
        requests.keep_only(|other| {
            *other == subject || !matches!(other, Subject::FindEnvironment { step, .. } if *step == plan.name)
        });
        match requests.ask(job, &subject, action, context.effects, alarm) {
            Progress::Answered(StoreAnswer::Environments { key, found }) => {
                let python = step.python.get_or_insert_default();
                python.source = source;
                take_found(python, key, found);
                if !python.needs_build() {
                    self.forget(&plan.name);
                } else if let Some(search) = self.steps.iter_mut().find(|search| search.step == plan.name) {
                    search.missed = Some(context.now.uptime);
                }
                Standing::Changed
            }
            Progress::Answered(_) => Standing::Changed,
            Progress::Failed(Failure { reason, detail }) => {
                // An array's running indexes are left to end. Each end gives the step another turn.
                if !step.has_tasks_under_way() {
                    set_failed(step, reason, &format!("{} cannot run: {detail}", plan.name), context.now.wall);
                }
                Standing::Waiting
            }
            Progress::Waiting(failure) => {
                if let Some(failure) = failure {
                    let detail = format!("cannot look for its Python environment: {}", failure.cause());
                    set_waiting(step, Reason::StoreUnavailable, &detail);
                }
                Standing::Waiting
            }
        }
    }

    fn forget(&mut self, step: &str) {
        self.steps.retain(|search| search.step != step);
    }

    pub fn forget_finished(&mut self, status: &JobStatus) {
        self.steps.retain(|search| status.steps.iter().any(|step| !step.is_finished() && step.name == search.step));
        self.steps.shrink_to_fit();
    }
}

fn place(status: &JobStatus, plan: &StepPlan, launch: u64) -> RecordPlace {
    RecordPlace { run: status.run, step: record_step(&plan.name), index: None, launch }
}

/// A step keeps its versions for as long as its key stays the same, whatever the store has by now.
fn take_found(python: &mut PythonStatus, key: ContentDigest, found: Option<Environments>) {
    let key = Some(key.to_string());
    if python.key != key {
        *python = PythonStatus { source: std::mem::take(&mut python.source), key, ..PythonStatus::default() };
    }
    let Some(found) = found else { return };
    let versions = found.versions.to_string();
    let has_new_platform =
        found.by_platform.keys().any(|platform| !python.environments.contains_key(platform.as_str()));
    if has_new_platform && python.versions.as_ref().is_none_or(|own| *own == versions) {
        record(python, &found);
    }
}

fn record(python: &mut PythonStatus, found: &Environments) {
    python.versions = Some(found.versions.to_string());
    let environments = found.by_platform.iter();
    python.environments =
        environments.map(|(platform, digest)| (platform.as_str().into(), digest.to_string())).collect();
    python.build_on = None;
}

/// Has the environment of the step's ended build saved. Returns whether that has come to an end, either way.
pub fn save(own: PythonStep, context: &mut Context, alarm: &mut Alarm) -> bool {
    let PythonStep { job, plan, position, status, requests } = own;
    let Some(build) = status.steps[position].build_to_save().cloned() else { return false };
    let place = place(status, plan, build.id.launch());
    let step = &mut status.steps[position];
    let Some(python) = &mut step.python else { return false };
    let subject = Subject::SaveEnvironment(build.id.clone());
    let progress = match python.key.as_ref().and_then(|key| key.parse().ok()) {
        Some(key) => {
            let request =
                || SaveEnvironment { place, sandbox: (&build).into(), key, known: environment::known(python) };
            requests.ask(job, &subject, || StoreAction::SaveEnvironment(request()), context.effects, alarm)
        }
        None => Progress::Failed(lost("status does not have its key")),
    };
    let Some(record_of_build) = &mut python.build else { return false };
    let failure = match progress {
        Progress::Answered(StoreAnswer::Environments { found: Some(found), .. }) => {
            record_of_build.has_unsaved_results = false;
            record_of_build.unreachable_time = None;
            record(python, &found);
            set_queued(step);
            return true;
        }
        Progress::Answered(_) => lost("the store has not kept it"),
        Progress::Failed(failure) => failure,
        Progress::Waiting(None) => return false,
        Progress::Waiting(Some(failure)) => {
            let is_agent_silent = matches!(failure, StoreFailure::Agent(_));
            if !is_agent_silent {
                record_of_build.unreachable_time = None;
            }
            let since =
                is_agent_silent.then(|| &*record_of_build.unreachable_time.get_or_insert(context.now.wall.stamp()));
            if !since.is_some_and(|since| alarm.due_by_wall(Moment::after(since) + context.config.unreachable_grace)) {
                let detail = format!("cannot save its Python environment from {} yet: {}", build.host, failure.cause());
                set_waiting(step, Reason::BuildingEnvironment, &detail);
                return false;
            }
            requests.keep_only(|other| *other != subject);
            lost("its agent does not answer")
        }
    };
    record_of_build.has_unsaved_results = false;
    record_of_build.unreachable_time = None;
    record_of_build.reason = Some(failure.reason.clone());
    let is_lost = failure.reason == Reason::ArtifactUnavailable;
    let losses = step.infrastructure_failures.unwrap_or(0).saturating_add(u32::from(is_lost));
    if step.has_tasks_under_way() || is_lost && losses <= context.config.infrastructure_retries {
        step.infrastructure_failures = (losses > 0).then_some(losses);
        set_queued(step);
    } else {
        let message = format!("{} exited with code 0, but {}", task_on_host(&build), failure.detail);
        set_failed(step, Reason::EnvironmentFailed, &message, context.now.wall);
    }
    true
}

fn lost(why: &str) -> Failure {
    Failure { reason: Reason::ArtifactUnavailable, detail: format!("the environment is lost, since {why}") }
}
