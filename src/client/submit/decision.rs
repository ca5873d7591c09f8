//! Decides what applying a manifest may do to a job that exists. No task is stopped unless the user asks for that, and
//! an old result is never passed off as the result of new code.

use std::collections::BTreeSet;
use std::fmt::Debug;

use gpujob_core::api::{GpuJobSpec, JobPhase, JobStatus, StepPhase, StepStatus, TaskRecord};
use gpujob_core::model::objects::JobObject;
use gpujob_core::model::references::ReferenceKind;
use gpujob_core::model::time::Moment;
use gpujob_core::plan::policy::Policy;
use gpujob_core::plan::{Plan, StepPlan, references};
use gpujob_engine::preview::{self, Preview};

const BESIDE_OR_REPLACE: &str = "add --name NAME for another job beside it, or --replace to stop what runs";

pub struct Request<'a> {
    /// The error says why this program cannot decode the manifest's spec.
    pub spec: Result<GpuJobSpec, String>,
    pub replace: bool,
    pub from: Option<&'a str>,
    /// The ConfigMaps in the job's namespace that this command changes.
    pub changed_config_maps: BTreeSet<&'a str>,
    /// A `spec.retryId` that the job has never had.
    pub retry_id: String,
}

#[derive(Debug, Default)]
pub struct Decision {
    /// The steps that run again, as `spec.retryFrom` names them.
    pub retry_from: Option<String>,
    /// The live tasks that the edit leaves running.
    pub tasks_going_on: Vec<TaskRecord>,
    /// The steps whose tasks the edit stops.
    pub stopped_steps: BTreeSet<String>,
    /// The steps that keep results made with a ConfigMap's earlier contents.
    pub results_of_earlier_config_maps: Vec<String>,
    /// Set if the job has ended, and the edit gives it nothing to do.
    pub why_nothing_runs: Option<String>,
    /// The edit runs no new code or steps, so the job keeps its commit annotation.
    pub keeps_code: bool,
}

/// The error is a refusal for the user, which names the flags that would allow the change.
pub fn decide(stored: &JobObject, request: &Request, now: Moment) -> Result<Decision, String> {
    let name = &stored.job.name;
    let status = stored.status.as_ref().map_err(|problem| format!("{name}: {problem}"))?;
    let planned = request.spec.as_ref().map_err(String::clone).and_then(|spec| {
        let plan = Plan::new(spec, &stored.job, &Policy::unlimited()).map_err(|problem| problem.to_string())?;
        Ok((spec, plan))
    });
    let (spec, plan) = match planned {
        Ok(planned) => planned,
        Err(problem) => return decide_without_plan(name, status, request, &problem),
    };
    let preview_from = |steps: &BTreeSet<&str>| {
        let mut spec = spec.clone();
        if !steps.is_empty() {
            spec.retry_id = Some(request.retry_id.clone());
            spec.retry_from = Some(joined(steps, ","));
        }
        preview::of_edit(stored, &spec, now)
    };

    if !request.replace && spec.upload.is_none() && stored.spec.as_ref().is_ok_and(|stored| stored.upload.is_some()) {
        return Err(forgotten_upload(name));
    }
    let mut restarted = BTreeSet::from_iter(request.from);
    let asked = preview_from(&restarted)?;
    let new_code = NewCode::of(stored, spec, &plan, request);
    let mut interrupted = steps_of(asked.stopped.iter().chain(&asked.discarded));
    if !request.replace && !interrupted.is_empty() {
        return Err(format!(
            "{name} is running {}, and this change would throw that work away; {BESIDE_OR_REPLACE}",
            joined(&interrupted, ", ")
        ));
    }
    if let Some(new_code) = &new_code {
        interrupted.extend(steps_at_work(stored, status, new_code.is_config_map));
        if !request.replace && !interrupted.is_empty() {
            return Err(format!(
                "{name} is running {}, and {} would mix two versions in its results; {BESIDE_OR_REPLACE}",
                joined(&interrupted, ", "),
                new_code.description,
            ));
        }
        restarted.extend(interrupted);
    } else {
        restarted.extend(steps_of(&asked.discarded));
    }
    restarted.retain(|step| plan.position(step).is_some());

    let preview = preview_from(&restarted)?;
    let has_nothing_to_run = status.is_finished() && !preview.has_work_left;
    let mut why_nothing_runs = None;
    if has_nothing_to_run {
        why_nothing_runs = Some(explain_idle_job(name, status, &plan, new_code.as_ref(), request)?);
    }
    let keeps_result = |name: &str| {
        let has_result = |step: &StepStatus| step.phase == StepPhase::Succeeded || !step.completed_indexes.is_empty();
        status.steps.iter().any(|step| step.name == name && has_result(step))
            && preview.repeated.iter().all(|work| work.step != name)
    };
    let results_of_earlier_config_maps = (plan.steps.iter())
        .filter(|step| keeps_result(&step.name) && changed_config_map(step, &request.changed_config_maps).is_some())
        .map(|step| step.name.clone())
        .collect();
    let is_stopped = |task: &TaskRecord| preview.stopped.iter().any(|stopped| stopped.id == task.id);
    Ok(Decision {
        retry_from: (!restarted.is_empty()).then(|| joined(&restarted, ",")),
        tasks_going_on: running_tasks(status).filter(|task| !is_stopped(task)).cloned().collect(),
        stopped_steps: preview.stopped.iter().map(|task| task.step.clone()).collect(),
        keeps_code: has_nothing_to_run || new_code.is_none() && only_goes_on(status, &plan, &preview),
        results_of_earlier_config_maps,
        why_nothing_runs,
    })
}

/// The refusal to remove an upload. Steps would otherwise run with the old files in their workspace, or with no code.
pub fn forgotten_upload(name: &str) -> String {
    format!("this removes the upload of {name}; add --upload DIR to send the folder, or --replace to go on without one")
}

/// Allows a spec that this program cannot plan, unless work could be lost. A cluster of a later release may accept it.
fn decide_without_plan(name: &str, status: &JobStatus, request: &Request, problem: &str) -> Result<Decision, String> {
    let running = steps_of(running_tasks(status));
    if request.from.is_some() || !running.is_empty() {
        return Err(format!(
            "what this change does to {name} cannot be told, since {problem}; mend that, or use kubectl apply"
        ));
    }
    Ok(Decision::default())
}

/// A changed upload or ConfigMap. No step's digest covers either.
struct NewCode {
    description: String,
    is_config_map: bool,
}

impl NewCode {
    fn of(stored: &JobObject, spec: &GpuJobSpec, plan: &Plan, request: &Request) -> Option<Self> {
        if let Some(changed) = plan.steps.iter().find_map(|step| changed_config_map(step, &request.changed_config_maps))
        {
            return Some(Self { description: format!("the change to the ConfigMap {changed}"), is_config_map: true });
        }
        let stored_upload = stored.spec.as_ref().ok().and_then(|stored| stored.upload.as_ref());
        if stored_upload == spec.upload.as_ref() {
            return None;
        }
        let description = if spec.upload.is_some() { "a new upload" } else { "removing the upload" };
        Some(Self { description: description.into(), is_config_map: false })
    }
}

/// For an ended job that would run nothing: a note, or a refusal if the old result would mislead.
fn explain_idle_job(
    name: &str,
    status: &JobStatus,
    plan: &Plan,
    new_code: Option<&NewCode>,
    request: &Request,
) -> Result<String, String> {
    let has_succeeded = status.phase == Some(JobPhase::Succeeded);
    let ended = format!("nothing ran: {name} has {} already", if has_succeeded { "succeeded" } else { "failed" });
    let (cause, way_on) = if status.workspace_is_gone() {
        ("its workspace is gone".into(), "add --name NAME for another job, or set a new spec.runId".into())
    } else {
        let cause = match new_code {
            Some(new_code) => format!("{} repeats no step", new_code.description),
            None => "nothing that would run a step again has changed".into(),
        };
        let way_on = if has_succeeded {
            "add --name NAME for another job, or --from STEP to run that step and those after it again".into()
        } else {
            format!("to run what has failed again: gpujob retry {name}")
        };
        (cause, way_on)
    };
    let text = format!("{ended}, and {cause}; {way_on}");
    let has_other_work = new_code.is_some() || status.workspace_is_gone() && !has_same_steps(status, plan);
    if request.from.is_some() || has_succeeded && has_other_work { Err(text) } else { Ok(text) }
}

/// Whether the job is unfinished, and the edit stops, repeats and changes no step.
fn only_goes_on(status: &JobStatus, plan: &Plan, preview: &Preview) -> bool {
    !status.is_finished() && preview.stopped.is_empty() && preview.repeated.is_empty() && has_same_steps(status, plan)
}

fn has_same_steps(status: &JobStatus, plan: &Plan) -> bool {
    let planned = plan.steps.iter().map(|step| (&step.name, &step.work_hash));
    planned.eq(status.steps.iter().map(|step| (&step.name, &step.work_hash)))
}

fn running_tasks(status: &JobStatus) -> impl Iterator<Item = &TaskRecord> {
    status.live_tasks().filter(|task| task.stop_reason.is_none())
}

/// The steps whose results would mix old and new code. Unless the job is suspended, an array counts even between two
/// indexes. If a ConfigMap changes, pending steps count too, since a user who watches the job is told only of edits.
fn steps_at_work<'a>(stored: &JobObject, status: &'a JobStatus, is_config_map: bool) -> BTreeSet<&'a str> {
    let mut steps = steps_of(running_tasks(status).chain(status.tasks_to_collect()));
    if !stored.spec.as_ref().is_ok_and(|spec| spec.suspend == Some(true)) {
        let is_at_work = |step: &&StepStatus| is_config_map || !step.completed_indexes.is_empty();
        steps.extend(status.steps_under_way().filter(is_at_work).map(|step| step.name.as_str()));
    }
    steps
}

fn steps_of<'a>(tasks: impl IntoIterator<Item = &'a TaskRecord>) -> BTreeSet<&'a str> {
    tasks.into_iter().map(|task| task.step.as_str()).collect()
}

fn joined(steps: &BTreeSet<&str>, separator: &str) -> String {
    Vec::from_iter(steps.iter().copied()).join(separator)
}

/// The first of the `changed` ConfigMaps that the step uses. A step reads its ConfigMaps at each launch, and no digest
/// covers them, so the controller would not notice the change.
fn changed_config_map(step: &StepPlan, changed: &BTreeSet<&str>) -> Option<String> {
    let config_maps = references::wanted(step).into_iter().filter(|(kind, _)| *kind == ReferenceKind::ConfigMap);
    config_maps.map(|(_, name)| name).find(|name| changed.contains(name.as_str()))
}

/// Refuses a ConfigMap change that would reach a job which this command does not submit. The jobs of a GpuCronJob or a
/// GpuService are exempt, since they are meant to follow their ConfigMaps.
pub fn check_other_job(other: &JobObject, changed: &BTreeSet<&str>) -> Result<(), String> {
    let (Ok(spec), Ok(status)) = (&other.spec, &other.status) else { return Ok(()) };
    if other.has_ended() || other.deleted.is_some() || other.owner.is_some() {
        return Ok(());
    }
    let Ok(plan) = Plan::new(spec, &other.job, &Policy::unlimited()) else { return Ok(()) };
    let is_finished = |step: &StepPlan| status.steps.iter().any(|own| own.name == step.name && own.is_finished());
    match plan.steps.iter().filter(|step| !is_finished(step)).find_map(|step| changed_config_map(step, changed)) {
        Some(config_map) => Err(format!(
            "this changes the ConfigMap {config_map}, which {0} still has to run with; give the ConfigMap another name, or \
             wait for {0} to end",
            other.job.name
        )),
        None => Ok(()),
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::testing::{spec, stored_job, upload};
    use gpujob_core::api::Indexes;

    const LINE: &str = "steps: [{name: a, script: x}, {name: b, script: x, files: [{configMap: code}]}]";
    const BRANCHES: &str = "steps: [{name: a, script: x}, {name: b, script: x, needs: []}]";

    /// `flags` may have `replace`, `from=STEP` and the names of changed ConfigMaps.
    fn outcome(stored: &JobObject, edited: &str, flags: &str) -> String {
        let request = Request {
            spec: Ok(spec(edited)),
            replace: flags.contains("replace"),
            from: flags.split(' ').find_map(|flag| flag.strip_prefix("from=")),
            changed_config_maps: flags.split(' ').collect(),
            retry_id: "new".into(),
        };
        match decide(stored, &request, Moment::default()) {
            Err(refusal) => format!("refused: {refusal}"),
            Ok(Decision { why_nothing_runs: Some(why), .. }) => why,
            Ok(Decision { retry_from, stopped_steps, .. }) => {
                format!("stops {stopped_steps:?}, restarts [{}]", retry_from.unwrap_or_default())
            }
        }
    }

    #[test]
    fn nothing_is_stopped_unasked_and_new_code_never_gets_an_old_result() {
        let (old, new) = (format!("{LINE}, {}", upload(1)), format!("{LINE}, {}", upload(2)));
        let other_work = old.replace("name: b, script: x", "name: b, script: y");
        let just_applies = "stops {}, restarts []";
        for (phases, edited, flags, expected) in [
            ("+r", &old, "", just_applies),
            ("+r", &old, "replace", just_applies),
            ("+r", &old, "unused", just_applies),
            ("+r", &format!("{old}, priority: 1"), "", just_applies),
            ("r.", &other_work, "", just_applies),
            ("+r", &other_work, "", "refused: job is running b, and this change would throw"),
            ("+r", &other_work, "replace", r#"stops {"b"}, restarts []"#),
            ("+r", &format!("{old}, suspend: true"), "", "refused: job is running b"),
            ("+r", &old, "from=a", "refused: job is running b"),
            ("+r", &old, "from=a replace", r#"stops {"b"}, restarts [a]"#),
            ("+r", &new, "", "refused: job is running b, and a new upload"),
            ("+r", &new, "replace", r#"stops {"b"}, restarts [b]"#),
            ("+r", &LINE.into(), "", "refused: this removes the upload of job"),
            ("+x", &LINE.into(), "", "refused: this removes the upload of job"),
            ("+r", &LINE.into(), "replace", r#"stops {"b"}, restarts [b]"#),
            ("+r", &old, "code", "refused: job is running b, and the change to the ConfigMap code"),
            ("+r", &old, "code replace", r#"stops {"b"}, restarts [b]"#),
            ("+r", &format!("{old}, retryFrom: c"), "replace", "refused: what this change does to job cannot be told"),
            ("+p", &new, "", just_applies),
            ("+p", &old, "code", "refused: job is running b, and the change to the ConfigMap code"),
            ("+p", &old, "code replace", "stops {}, restarts [b]"),
            ("+x", &new, "", just_applies),
            ("+x", &old, "", "nothing ran: job has failed already, and nothing that would run a step"),
            ("+x", &old, "code", "nothing ran: job has failed already, and the change to the ConfigMap code"),
            ("++", &old, "", "nothing ran: job has succeeded already, and nothing that would run a step"),
            ("++", &new, "", "refused: nothing ran: job has succeeded already, and a new upload"),
            ("++", &new, "replace", "refused: nothing ran"),
            ("++", &old, "code", "refused: nothing ran: job has succeeded already, and the change to the ConfigMap"),
            ("++", &new, "from=b", "stops {}, restarts [b]"),
            ("++", &other_work, "", just_applies),
        ] {
            let outcome = outcome(&stored_job(&old, phases), edited, flags);
            assert!(outcome.starts_with(expected), "{phases} {edited} {flags}: {outcome}");
        }
    }

    #[test]
    fn replace_restarts_every_branch_that_is_at_work() {
        let stored = stored_job(&format!("{BRANCHES}, {}", upload(1)), "rr");
        let outcome = outcome(&stored, &format!("{BRANCHES}, {}", upload(2)), "replace");
        assert_eq!(outcome, r#"stops {"a", "b"}, restarts [a,b]"#);
    }

    #[test]
    fn an_array_between_two_indexes_takes_no_new_upload_unless_it_is_suspended() {
        let array = "steps: [{name: a, script: x, array: {count: 3}}]";
        for (suspend, expected) in [(false, "refused: job is running a"), (true, "stops {}, restarts []")] {
            let mut stored = stored_job(&format!("{array}, suspend: {suspend}, {}", upload(1)), "p");
            stored.status.as_mut().unwrap().steps[0].completed_indexes = Indexes::below(1);
            assert!(outcome(&stored, &format!("{array}, {}", upload(2)), "").starts_with(expected));
        }
    }

    #[test]
    fn an_edit_that_can_run_nothing_for_want_of_the_workspace_is_refused() {
        let mut stored = stored_job(LINE, "++");
        stored.status.as_mut().unwrap().workspace.get_or_insert_default().state =
            gpujob_core::api::WorkspaceState::Released;
        assert!(outcome(&stored, LINE, "").starts_with("nothing ran"));
        assert!(outcome(&stored, &LINE.replace("script: x", "script: y"), "").starts_with("refused: nothing ran"));
    }

    #[test]
    fn a_result_that_outlives_its_config_map_is_named() {
        let with_last_step = |script| LINE.replace("}]}]", &format!("}}]}}, {{name: c, script: {script}}}]"));
        for (from, expected) in [(None, &["b"][..]), (Some("b"), &[])] {
            let changed_config_maps = ["code"].into();
            let spec = Ok(spec(&with_last_step("y")));
            let request = Request { spec, replace: false, from, changed_config_maps, retry_id: "new".into() };
            let decision = decide(&stored_job(&with_last_step("x"), "+++"), &request, Moment::default()).unwrap();
            assert_eq!(decision.results_of_earlier_config_maps, expected);
        }
    }

    #[test]
    fn only_a_step_that_may_still_be_launched_is_in_the_way() {
        let steps = "steps: [{name: a, script: x, files: [{configMap: code}]}, {name: b, script: x}]";
        for (phases, changed, is_refused) in [
            ("p.", "code", true),
            ("r.", "code", true),
            ("r.", "other", false),
            ("+r", "code", false),
            ("x+", "code", false),
        ] {
            assert_eq!(check_other_job(&stored_job(steps, phases), &[changed].into()).is_err(), is_refused, "{phases}");
        }
    }
}
