//! What a step's Python environment means for its tasks: whether the next one builds, what each is given, and what
//! follows from the end of a build. `steps/environment.rs` asks the store.

use std::collections::BTreeMap;

use super::outcome::{Outcome, Verdict};
use crate::jobs::summary::step::{set_queued, set_waiting};
use gpujob_contract::instructions::{Environment, Given, GivenTree};
use gpujob_contract::python::Platform;
use gpujob_core::api::{PythonStatus, Reason, StepStatus, TaskRecord};
use gpujob_core::model::amounts::{Amounts, ResourceKind};
use gpujob_core::model::demand::{Demand, Shape, Site};
use gpujob_core::model::digest::ContentDigest;
use gpujob_core::model::matching::Rule;
use gpujob_core::model::python::{Environments, INDEX_SECRET};
use gpujob_core::model::references::{ReferenceKind, ReferenceName, References};
use gpujob_core::model::report::{Ending, Report};
use gpujob_core::model::results::UsedArtifact;
use gpujob_core::plan::StepPlan;
use gpujob_core::plan::references::PythonInputs;

/// The exit code of a program that does not exist.
const NOT_FOUND: i32 = 127;
/// In thousandths of a MiB. uv needs more than a small step asks for.
const MIN_BUILD_MEMORY: u64 = 1024 * 1000;
/// In thousandths. A build that asked for a whole agent would wait as long as its step.
const MAX_BUILD_CPU: u64 = 8 * 1000;

/// Whether the step's next task is a build.
pub fn needs_build(step: &StepStatus, plan: &StepPlan) -> bool {
    plan.python.is_some() && step.python.as_deref().is_none_or(PythonStatus::needs_build)
}

/// Gives `None` if the step has no environment yet.
pub fn known(python: &PythonStatus) -> Option<Environments> {
    let versions = python.versions.as_ref()?.parse().ok()?;
    let mut by_platform = BTreeMap::new();
    for (platform, digest) in &python.environments {
        by_platform.insert(Platform::try_from(platform.clone()).ok()?, digest.parse().ok()?);
    }
    Some(Environments { versions, by_platform })
}

/// A build has no time limit, and is never preempted. `of_worker` is the shape of the step's first worker.
pub fn demand_of_build(step: &StepStatus, plan: &StepPlan, of_worker: Shape) -> Demand {
    let need_like = |need: Amounts| {
        Amounts::default()
            .with(ResourceKind::Cpu, need[ResourceKind::Cpu].min(MAX_BUILD_CPU))
            .with(ResourceKind::Memory, need[ResourceKind::Memory].max(MIN_BUILD_MEMORY))
    };
    if let Some(host) = step.python.as_ref().and_then(|python| python.build_on.as_ref()) {
        // That agent may suit only the smallest of a gang's members.
        let least = plan.task_plans().map(|task| task.shape.need).fold(of_worker.need, Amounts::least_of);
        let rules = vec![Rule::on_host(host)].into();
        return Demand::anywhere(Shape { need: need_like(least), rules, ..Shape::default() });
    }
    // The first build runs where the step itself could, since other agents may have another Python, or none.
    let shape = Shape { need: need_like(of_worker.need), rules: of_worker.rules.clone(), ..Shape::default() };
    let site = Site::Suiting(Shape { need: of_worker.need.most_of(shape.need), ..of_worker });
    Demand { site, ..Demand::anywhere(shape) }
}

/// What the step's next task has to be given for its environment.
#[derive(Clone, Default)]
pub struct Wanted {
    environments: BTreeMap<Platform, ContentDigest>,
    earlier_versions: Option<ContentDigest>,
    wants_login: bool,
}

impl Wanted {
    pub fn new(step: &StepStatus, plan: &StepPlan) -> Self {
        let Some(python) = &plan.python else { return Self::default() };
        let known = step.python.as_deref().and_then(known);
        if needs_build(step, plan) {
            let earlier_versions = known.map(|known| known.versions);
            return Self { earlier_versions, wants_login: python.site.index.is_some(), ..Self::default() };
        }
        Self { environments: known.map(|known| known.by_platform).unwrap_or_default(), ..Self::default() }
    }

    pub fn names(&self) -> impl Iterator<Item = ReferenceName> {
        let trees = self.environments.values().chain(&self.earlier_versions).copied().map(name_of_tree);
        trees.chain(self.wants_login.then(name_of_login))
    }

    /// Gives `None` if the store has lost any of the trees.
    pub fn take_from(&self, found: &References) -> Option<PythonInputs> {
        let tree = |digest: ContentDigest| -> Option<GivenTree> {
            match found.get(&name_of_tree(digest))?.given()? {
                Given::Tree(tree) => Some(tree),
                Given::Archive(_) => None,
            }
        };
        let mut inputs = PythonInputs::default();
        for (platform, digest) in &self.environments {
            inputs.environments.push(Environment { platform: platform.clone(), tree: tree(*digest)? });
        }
        if let Some(digest) = self.earlier_versions {
            inputs.earlier_versions = Some(tree(digest)?);
        }
        if let (true, Some(secret)) = (self.wants_login, found.get(&name_of_login())) {
            for (key, value) in &secret.data.0 {
                inputs.index_login.insert(key.clone(), String::from_utf8_lossy(value).replace('\0', ""));
            }
        }
        Some(inputs)
    }
}

fn name_of_tree(digest: ContentDigest) -> ReferenceName {
    (ReferenceKind::Artifact, UsedArtifact::Whole(digest).reference_name())
}

fn name_of_login() -> ReferenceName {
    (ReferenceKind::Secret, INDEX_SECRET.into())
}

/// Makes the step look for its environment anew. A build that is under way keeps its key.
pub fn forget(step: &mut StepStatus) {
    if let Some(python) = &mut step.python {
        **python = PythonStatus { key: python.key.take(), build: python.build.take(), ..PythonStatus::default() };
    }
}

/// A build's exit code says that uv has refused, which is no fault of the agent's.
pub fn explain_build(outcome: Outcome, task: &TaskRecord, report: Option<&Report>) -> Outcome {
    if !task.builds_environment || outcome.reason != Reason::ExitCode {
        return outcome;
    }
    let detail = match outcome.exit_code {
        _ if report.is_some_and(|report| matches!(report.ending, Ending::NotStarted { .. })) => outcome.detail,
        Some(NOT_FOUND) => "found no python3; install Python on the agent, or choose an image that has it".into(),
        _ => "failed; correct what the end of its output names".into(),
    };
    Outcome { reason: Reason::EnvironmentFailed, detail, ..outcome }
}

/// Takes in a task's end, as far as it concerns the environment. Returns whether the end needs no further decision.
pub fn take_end(step: &mut StepStatus, plan: Option<&StepPlan>, task: &TaskRecord, outcome: &Outcome) -> bool {
    // A task that was launched before the last build did not have that build's environment to choose from.
    let has_had_every_environment = step.ended_build().is_none_or(|build| build.id.launch() < task.id.launch());
    if let (Reason::OtherPlatform, true, Some(python)) = (&outcome.reason, has_had_every_environment, &mut step.python)
    {
        python.build_on.get_or_insert_with(|| task.host.clone());
    }
    let has_succeeded = outcome.verdict == Verdict::Succeeded;
    // A failed build must not stop an array's running indexes. The build is repeated when those have ended.
    let is_beside_work = step.has_tasks_under_way() || step.is_finished();
    // Nor does a build fail its step if the job has a new upload by now, which may have mended the cause.
    let is_outdated = plan.is_some_and(|plan| plan.upload != task.upload);
    if !task.builds_environment || !(has_succeeded || is_beside_work || is_outdated) {
        return false;
    }
    step.tasks.retain(|other| other.id != task.id);
    if let (Some(python), false) = (&mut step.python, outcome.verdict == Verdict::NeverLaunched) {
        let build = TaskRecord { has_unsaved_results: has_succeeded, unreachable_time: None, ..task.clone() };
        python.build = Some(Box::new(build));
    }
    if has_succeeded && !is_beside_work {
        let detail = format!("waits while its Python environment is saved from {}", task.host);
        set_waiting(step, Reason::BuildingEnvironment, &detail);
    } else if !is_beside_work {
        set_queued(step);
    }
    true
}

/// After a build has failed, the next waits until the step has no task under way, so that its failure counts.
pub fn may_build(step: &StepStatus) -> bool {
    !step.has_tasks_under_way() || step.ended_build().is_none_or(|build| build.reason == Some(Reason::Completed))
}
