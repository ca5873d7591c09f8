//! One job, and what can be done to it.

use std::sync::Arc;

use axum::Json;
use axum::extract::State;
use serde::{Deserialize, Serialize};

use super::dashboard::{Dashboard, JobPath};
use super::problem::{Problem, ProblemKind};
use gpujob_client::edit::{Action, LostWork, patch_for};
use gpujob_client::reports::report_with_values;
use gpujob_core::api::{StepPhase, TaskState};
use gpujob_core::inspect::report::{Report, Step, current_phase};
use gpujob_core::inspect::timing::{RunningPeriod, Span};
use gpujob_core::model::ids::JobUid;
use gpujob_core::model::objects::JobObject;

const MAX_VALUES: usize = 100;

#[derive(Serialize)]
#[cfg_attr(test, derive(schemars::JsonSchema))]
#[serde(rename_all = "camelCase")]
pub struct JobPage {
    version: Version,
    report: Report,
    span: Span,
    /// One for each step of the report.
    timeline: Vec<StepTimes>,
    actions: Vec<Button>,
    has_workspace: bool,
}

/// The state of the job that the page has shown. A click is refused if the job is no longer in that state.
#[derive(Serialize, Deserialize)]
#[cfg_attr(test, derive(schemars::JsonSchema))]
#[serde(rename_all = "camelCase")]
struct Version {
    uid: JobUid,
    generation: i64,
    /// If set, the page asks before a retry, which would start a second copy beside one that may still be running.
    has_unreachable_task: bool,
    /// What a retry would throw away, as words that follow "A retry". The page asks first about that too.
    lost_by_retry: Option<String>,
}

#[derive(Serialize)]
#[cfg_attr(test, derive(schemars::JsonSchema))]
#[serde(rename_all = "camelCase")]
struct StepTimes {
    span: Span,
    running_periods: Vec<RunningPeriod>,
    live_tasks: usize,
    /// The number of the step's indexes or members, if the step has any.
    size: Option<u32>,
}

#[derive(Clone, Copy, PartialEq, Serialize, Deserialize)]
#[cfg_attr(test, derive(schemars::JsonSchema))]
enum Button {
    Suspend,
    Resume,
    Retry,
    Cancel,
}

#[derive(Deserialize)]
pub struct Click {
    version: Version,
    action: Button,
}

impl Version {
    fn of(job: &JobObject) -> Self {
        let mut live_tasks = job.status.iter().flat_map(|status| status.live_tasks());
        let has_unreachable_task = live_tasks.any(|task| task.state == TaskState::Unreachable);
        let lost_work = if Button::Retry.is_offered_for(job) { LostWork::of_retry(job, None) } else { None };
        let lost_by_retry = lost_work.map(|lost| lost.to_string());
        Self { uid: job.job.uid.clone(), generation: job.generation, has_unreachable_task, lost_by_retry }
    }

    /// A change in the work that a retry would lose refuses only a retry, since steps start and end all the time.
    fn allows(&self, click: &Click) -> bool {
        let shown = &click.version;
        (&self.uid, self.generation, self.has_unreachable_task)
            == (&shown.uid, shown.generation, shown.has_unreachable_task)
            && (click.action != Button::Retry || self.lost_by_retry == shown.lost_by_retry)
    }
}

impl Button {
    fn action(self) -> Action {
        match self {
            Self::Suspend => Action::Suspend,
            Self::Resume => Action::Resume,
            Self::Retry => Action::Retry { from: None },
            Self::Cancel => Action::Cancel,
        }
    }

    fn is_offered_for(self, job: &JobObject) -> bool {
        let is_set = |flag: Option<bool>| flag == Some(true);
        let is_suspended = job.spec.as_ref().is_ok_and(|spec| is_set(spec.suspend));
        let is_cancelled = job.spec.as_ref().is_ok_and(|spec| is_set(spec.cancel));
        let would_change_something = match self {
            Self::Suspend => !is_suspended && !is_cancelled,
            Self::Resume => is_suspended,
            // Hide Retry until the controller has seen the last edit, since status still shows the old failure.
            Self::Retry => current_phase(job).is_some(),
            Self::Cancel => !is_cancelled,
        };
        would_change_something && job.deleted.is_none() && patch_for(&self.action(), job).is_ok()
    }
}

pub async fn show(dashboard: State<Arc<Dashboard>>, JobPath(name): JobPath) -> Result<Json<JobPage>, Problem> {
    let job = dashboard.job(&name).await?;
    let mut report = report_with_values(&job);
    for array in report.steps.iter_mut().filter_map(|step| step.array.as_mut()) {
        array.values.sort_by_key(|value| (value.phase != StepPhase::Failed, value.index));
        array.values.truncate(MAX_VALUES);
    }
    let live_tasks: Vec<_> = job.status.iter().flat_map(|status| status.live_tasks()).collect();
    let step_specs = job.spec.as_ref().map_or(&[][..], |spec| &spec.steps);
    let times_of = |step: &Step| {
        let gang_size = step_specs.iter().find(|spec| spec.name == step.name).and_then(|spec| spec.gang_size());
        StepTimes {
            span: step.span,
            running_periods: step.running_periods.clone(),
            live_tasks: live_tasks.iter().filter(|task| task.step == step.name).count(),
            size: step.array.as_ref().map(|array| array.size).or(gang_size),
        }
    };
    let buttons = [Button::Suspend, Button::Resume, Button::Retry, Button::Cancel];
    Ok(Json(JobPage {
        version: Version::of(&job),
        span: report.span,
        timeline: report.steps.iter().map(times_of).collect(),
        actions: buttons.into_iter().filter(|button| button.is_offered_for(&job)).collect(),
        has_workspace: job.spec.as_ref().is_ok_and(|spec| spec.workspace.is_some()),
        report,
    }))
}

pub async fn act(
    dashboard: State<Arc<Dashboard>>,
    JobPath(name): JobPath,
    Json(click): Json<Click>,
) -> Result<Json<()>, Problem> {
    let job = dashboard.job(&name).await?;
    if !Version::of(&job).allows(&click) {
        return Err(ProblemKind::Failed.because("the job has been changed meanwhile; look at it again first"));
    }
    Ok(Json(patch_for(&click.action.action(), &job)?.send(&dashboard.installation.kubernetes).await?))
}
