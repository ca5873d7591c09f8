//! The plan of one step.

use std::sync::Arc;
use std::time::Duration;

use serde_json::json;

use super::action::Action;
use super::expression::StepExpressions;
use super::json_hash::json_hash;
use super::python::PythonPlan;
use super::results::{NO_RESULTS, ResultsPlan};
use super::serving::Serving;
use super::workspace::{Contribution, WorkspacePlan};
use super::{downloads, variables};
use crate::api::{EnvFrom, EnvVar, Fetch, File, PullPolicy, Retries, Volume, Warning, When};
use crate::model::demand::Shape;

/// A step that has been merged with the defaults, parsed and checked.
#[derive(Clone, Debug)]
pub struct StepPlan {
    pub name: String,
    pub when: When,
    pub action: Action,
    pub shape: Shape,
    pub kind: StepKind,
    /// Set only in the plan of a gang's member.
    pub membership: Option<Membership>,
    /// `None` if the step has neither ports nor checks.
    pub serving: Option<Arc<Serving>>,
    pub shared_memory_mib: Option<u64>,
    pub image: Option<String>,
    pub image_pull_policy: Option<PullPolicy>,
    pub image_pull_secret: Option<String>,
    pub python: Option<Arc<PythonPlan>>,
    /// Sorted by name, and each name only once.
    pub env: Vec<Arc<EnvVar>>,
    pub env_from: Vec<Arc<EnvFrom>>,
    pub files: Vec<Arc<File>>,
    pub fetch: Vec<Arc<Fetch>>,
    pub volumes: Vec<Arc<Volume>>,
    /// `None` if the step has no expressions, or once `bind` has put in their values.
    pub expressions: Option<Arc<StepExpressions>>,
    /// Sorted names.
    pub outputs: Vec<String>,
    /// `None` stands for the default, to save memory. Read it with `results()`.
    pub results: Option<Arc<ResultsPlan>>,
    pub workspace: Option<WorkspacePlan>,
    /// The digest of the job's upload.
    pub upload: Option<String>,
    pub user: String,
    pub timeout: Option<Duration>,
    /// Always `None` without a `timeout`.
    pub warning: Option<Warning>,
    pub idle_timeout: Option<Duration>,
    pub queue_timeout: Option<Duration>,
    /// The time between SIGTERM and SIGKILL.
    pub grace: Duration,
    pub retries: Retries,
    /// The most memory that a retry may be given.
    pub max_memory_mib: Option<u64>,
    pub work_hash: String,
    pub settings_hash: String,
}

#[derive(Clone, Debug)]
pub enum StepKind {
    Single,
    Array(ArrayPlan),
    Gang(Box<GangPlan>),
}

#[derive(Clone, Debug)]
pub struct ArrayPlan {
    /// 0 while the values are still to come from other steps.
    pub size: u32,
    /// An array that is given by `count` has no values.
    pub values: Arc<[String]>,
    pub parallelism: u32,
    pub max_failed: u32,
    /// The other indexes still run once more than `max_failed` have failed.
    pub continues_after_failure: bool,
}

impl ArrayPlan {
    /// A digest of the first `count` values. `None` if there are fewer values than that, or `count` is 0.
    pub fn values_hash(&self, count: u32) -> Option<String> {
        let values = self.values.get(..count as usize)?;
        if values.is_empty() {
            return None;
        }
        Some(json_hash(json!(values)))
    }
}

impl StepPlan {
    pub(super) fn workspace_contribution(&self) -> Contribution<'_> {
        if self.workspace.is_none() {
            return Contribution::default();
        }
        let has_image = self.task_plans().all(|task| task.image.is_some());
        Contribution { step_name: &self.name, files: &self.files, volumes: &self.volumes, has_image }
    }

    pub fn results(&self) -> &ResultsPlan {
        self.results.as_deref().unwrap_or(&NO_RESULTS)
    }

    /// Whether the step cannot run without a store. `saveChanges` is ignored if there is none.
    pub fn needs_store(&self) -> bool {
        let results = self.results();
        let reads_store = !results.uses.is_empty() || results.values_from.is_some();
        self.has_stored_results() || results.is_cached || reads_store || self.python.is_some()
    }

    fn has_stored_results(&self) -> bool {
        !self.results().artifacts.is_empty() || self.array().is_some() && !self.outputs.is_empty()
    }

    /// Whether a task leaves files in its sandbox for the store.
    pub fn stages_files(&self) -> bool {
        self.has_stored_results() || self.results().max_changed_bytes.is_some()
    }

    pub fn array(&self) -> Option<&ArrayPlan> {
        match &self.kind {
            StepKind::Array(array) => Some(array),
            StepKind::Single | StepKind::Gang(_) => None,
        }
    }

    /// The size of the step's array, unless that depends on other steps.
    pub fn known_size(&self) -> Option<u32> {
        if self.awaits_values() { None } else { Some(self.array()?.size) }
    }

    /// Whether the array's values are known only when the step's ancestors have ended.
    pub fn awaits_values(&self) -> bool {
        self.results().values_from.is_some()
            || self.expressions.as_ref().is_some_and(|expressions| expressions.has_values_from())
    }

    pub fn gang(&self) -> Option<&GangPlan> {
        match &self.kind {
            StepKind::Gang(gang) => Some(gang),
            StepKind::Single | StepKind::Array(_) => None,
        }
    }

    /// The plans that tasks are launched from: one for each group of a gang, or else the step's own.
    pub fn task_plans(&self) -> impl Iterator<Item = &StepPlan> {
        let of_groups = self.gang().into_iter().flat_map(|gang| &gang.groups).map(|group| &group.member);
        of_groups.chain(self.gang().is_none().then_some(self))
    }

    /// The place of rank `index`. `None` unless the step is a gang with that rank.
    pub fn place_of(&self, index: Option<u32>) -> Option<Place<'_>> {
        self.gang()?.places().nth(index? as usize)
    }

    pub fn plan_of_task(&self, index: Option<u32>) -> &StepPlan {
        self.place_of(index).map_or(self, |place| &place.group.member)
    }

    /// The plan of the task that writes the step's outputs and artifacts. The Python environment is built like that task.
    pub fn first_worker(&self) -> &StepPlan {
        self.plan_of_task(self.gang().map(GangPlan::first_worker))
    }

    pub fn ports(&self) -> &[String] {
        self.serving.as_ref().map_or(&[], |serving| &serving.ports)
    }

    /// The `downloads::identity` of each download with `once`.
    pub fn downloads_once(&self) -> Vec<String> {
        self.fetch.iter().filter(|fetch| self.fetches_once(fetch)).map(|fetch| downloads::identity(fetch)).collect()
    }

    /// Checks that this step may set a variable of that name.
    pub fn check_variable(&self, name: &str) -> Result<(), String> {
        if self.membership.is_some_and(|membership| membership.is_node) && variables::RANK_NAMES.contains(&name) {
            return Err(format!("{name} is set by nodes; choose another name"));
        }
        if !self.is_entrypoint() {
            return variables::check(name);
        }
        if self.serving.as_ref().is_some_and(|serving| serving.has_http_check()) {
            variables::check_for_curl(name)?;
        }
        variables::check_for_entrypoint(name)
    }

    /// `once` counts only with a workspace, since otherwise every attempt starts in an empty sandbox.
    pub fn fetches_once(&self, fetch: &Fetch) -> bool {
        self.workspace.is_some() && fetch.once == Some(true)
    }

    pub fn is_entrypoint(&self) -> bool {
        matches!(self.action, Action::Entrypoint(_))
    }
}

#[derive(Clone, Debug)]
pub struct GangPlan {
    /// Ranks are numbered through the groups in this order.
    pub groups: Vec<GroupPlan>,
    pub same_attribute: Option<String>,
}

#[derive(Clone, Debug)]
pub struct GroupPlan {
    /// A step with `nodes` has one group, which has no name.
    pub name: Option<String>,
    pub count: u32,
    pub is_helper: bool,
    /// The plan of one member, as if it were a step by itself.
    pub member: StepPlan,
}

/// What a member's own plan knows of its gang.
#[derive(Clone, Copy, Debug)]
pub struct Membership {
    pub gang_size: u32,
    pub is_node: bool,
}

/// Where one rank is among the groups.
pub struct Place<'a> {
    pub position: usize,
    pub group: &'a GroupPlan,
    pub rank_in_group: u32,
}

impl GangPlan {
    pub fn size(&self) -> u32 {
        self.groups.iter().map(|group| group.count).sum()
    }

    /// Whether the gang comes from `nodes`, whose members never share an agent.
    pub fn is_of_nodes(&self) -> bool {
        self.groups.iter().all(|group| group.name.is_none())
    }

    /// The place of each member, in the order of ranks.
    pub fn places(&self) -> impl Iterator<Item = Place<'_>> {
        self.groups.iter().enumerate().flat_map(|(position, group)| {
            (0..group.count).map(move |rank_in_group| Place { position, group, rank_in_group })
        })
    }

    /// The first rank that is not a helper. That rank writes the step's outputs.
    pub fn first_worker(&self) -> u32 {
        self.groups.iter().take_while(|group| group.is_helper).map(|group| group.count).sum()
    }
}
