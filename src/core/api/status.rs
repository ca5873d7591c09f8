//! The status: what people read, and all that a restarted controller knows. It holds no floats and no secrets.

use std::collections::BTreeMap;
use std::net::IpAddr;
use std::sync::Arc;

use k8s_openapi::apimachinery::pkg::apis::meta::v1::{Condition, Time};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_with::skip_serializing_none;

use super::{AfterStatus, AgentId, GpuUse, Indexes, Reason, StepGpuUse, StepResults, StopReason, TaskId};

/// The most memory that a task is believed to use, of its host or of a GPU. A step can claim any amount, and the API
/// server refuses a status with a number that is too large.
pub const MAX_MEMORY_MIB: u64 = 1 << 30;

/// In a job's message, this separates one step's message from the counts of the other steps.
pub const OTHER_STEPS: &str = "; other steps: ";

/// What has happened so far. Written by the controller.
#[skip_serializing_none]
#[derive(Clone, Debug, Default, PartialEq, Deserialize, Serialize, JsonSchema)]
#[serde(rename_all = "camelCase", default)]
// Atomic, so that the API server tracks one owner for the status and not one a field. That makes writes cheaper.
#[schemars(extend("x-kubernetes-map-type" = "atomic"))]
pub struct JobStatus {
    /// The generation of the spec that this status describes, or -1 until the controller has seen the job.
    pub observed_generation: i64,
    /// Pending until a step starts, then Running or Suspended, and finally Succeeded or Failed.
    pub phase: Option<JobPhase>,
    /// One line on what the job is doing, what it waits for, or why it failed.
    pub message: Option<String>,
    /// Complete, Failed and Suspended as on a Job; Ready, Reconciling and Stalled as kstatus reads them.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub conditions: Vec<Condition>,
    /// Steps that succeeded, out of all steps.
    pub progress: Option<String>,
    /// The step that is waiting or running, or the first that failed. Of several that are under way it lists three,
    /// with commas, and then +N for the rest.
    pub current_step: Option<String>,
    /// The GPUs that the job holds now.
    pub gpus: u32,
    /// GPUs multiplied by the seconds they were held, over all attempts that have ended.
    pub gpu_seconds: u64,
    /// When the job was last started, resumed or run again.
    pub start_time: Option<Time>,
    /// When the job succeeded or failed.
    pub completion_time: Option<Time>,
    /// The steps, in the order of the spec.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub steps: Vec<StepStatus>,
    /// Tasks whose step was edited or removed, or whose fellow node failed. Their step, its ancestors and its
    /// descendants launch nothing until they have ended.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub detached_tasks: Vec<TaskRecord>,
    /// The tasks past the first twenty of detachedTasks and of each step, as a JSON list of lists, in zlib and base64.
    pub packed_tasks: Option<String>,
    /// The last 20 attempts that did not succeed, oldest first.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub past_attempts: Vec<TaskRecord>,
    /// Where the workspace is.
    pub workspace: Option<WorkspaceStatus>,
    /// How far spec.after has come.
    pub after: Option<Box<AfterStatus>>,
    /// The number of this run. It starts at 1, and each new runId adds one.
    pub run: u32,
    /// The last spec.runId acted on.
    pub run_id: Option<String>,
    /// The last spec.retryId acted on.
    pub retry_id: Option<String>,
    /// The number of task ids handed out. It never goes back, so that no id is used twice.
    pub launches: u64,
    /// A count of the steps, tasks and indexes recorded here, which shows when an outdated CRD is hiding some.
    pub records: u64,
    /// The number of times the controller has written this status.
    pub revision: u64,
}

#[derive(Clone, Copy, Debug, PartialEq, Deserialize, Serialize, JsonSchema, strum::IntoStaticStr)]
pub enum JobPhase {
    Pending,
    Running,
    Suspended,
    Succeeded,
    Failed,
}

/// One step.
#[skip_serializing_none]
#[derive(Clone, Debug, Default, PartialEq, Deserialize, Serialize, JsonSchema)]
#[serde(rename_all = "camelCase", default)]
pub struct StepStatus {
    /// The step's name.
    pub name: String,
    /// The positions in this list of the steps that it needs, as ranges such as 0-2,5. Unset means the step before.
    #[schemars(with = "Option<String>")]
    pub needed_steps: Option<Indexes>,
    /// Waiting for its turn, Pending until its command starts, Running, then Succeeded, Failed or Skipped.
    pub phase: StepPhase,
    /// One word on why the step is in this phase.
    #[schemars(with = "Option<String>")]
    pub reason: Option<Reason>,
    /// The same, as a sentence.
    pub message: Option<String>,
    /// The Mesos ids of up to 64 agents that are reserved for it, while it waits with the reason ClusterBusy.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub reserved_agents: Vec<AgentId>,
    /// The exit code of the last attempt. Death by signal N shows as 128+N.
    pub exit_code: Option<i32>,
    /// How many attempts were launched.
    pub attempts: u32,
    /// How much of retries.limit is spent.
    pub retries_used: Option<u32>,
    /// How many attempts were lost through no fault of the job.
    pub infrastructure_failures: Option<u32>,
    /// How often it was started again after its time limit, by retries.onTimeout.
    pub continuations: Option<u32>,
    /// The memory of the next attempt, once retries.memoryGrowthPercent has raised it.
    #[serde(rename = "grownMemoryMiB")]
    pub grown_memory_mib: Option<u64>,
    /// The same for each group.
    #[serde(rename = "grownMemoryMiBByGroup")]
    pub grown_memory_mib_by_group: Option<Arc<BTreeMap<String, u64>>>,
    /// When an edit, a retryId or a runId made the job go on from this step.
    pub restart_time: Option<Time>,
    /// When the latest attempt joined the queue, or will join it after a pause.
    pub queued_time: Option<Time>,
    /// When the first attempt's command started.
    pub start_time: Option<Time>,
    /// When the step succeeded or failed.
    pub completion_time: Option<Time>,
    /// The indexes of an array that have succeeded, as ranges such as 0-41,43.
    #[serde(skip_serializing_if = "Indexes::is_empty")]
    #[schemars(with = "String")]
    pub completed_indexes: Indexes,
    /// The indexes that have failed and have no retry left.
    #[serde(skip_serializing_if = "Indexes::is_empty")]
    #[schemars(with = "String")]
    pub failed_indexes: Indexes,
    /// The indexes that do not run, because they have not succeeded in a step that is needed with perIndex.
    #[serde(skip_serializing_if = "Indexes::is_empty")]
    #[schemars(with = "String")]
    pub skipped_indexes: Indexes,
    /// The upload with which each of completedIndexes ran, oldest first.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub indexes_by_upload: Vec<IndexesOfUpload>,
    /// The number of indexes.
    pub array_size: Option<u32>,
    /// A digest of the array's values, which tells an array that has grown from one that has changed.
    pub values_hash: Option<String>,
    /// With an image proxy, the digest that its tasks run, for each image that it names.
    pub image_digests: Option<Arc<BTreeMap<String, String>>>,
    /// The indexes that ran another digest than that of imageDigests before a retry, oldest first.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub indexes_by_earlier_image: Vec<IndexesOfImage>,
    /// The tasks of the current or last attempt. For an array, those of the indexes under way.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub tasks: Vec<TaskRecord>,
    /// How well its ended tasks have used their GPUs.
    pub gpu: Option<Box<StepGpuUse>>,
    /// It has had its Event IdleGpus, for a task that did not use a GPU for an hour.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub was_warned_of_unused_gpus: bool,
    /// The longest idleness for which its tasks were reclaimed, since its last success or edit. It takes only GPUs that
    /// have been idle at least twice as long.
    pub reclaimed_after_seconds: Option<u32>,
    /// The text of each of its outputs, with Unix line endings and without one last newline.
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    pub outputs: BTreeMap<String, String>,
    /// What it has put in the store, and taken from there.
    pub results: Option<Box<StepResults>>,
    /// Its Python environment.
    pub python: Option<Box<PythonStatus>>,
    /// The last lines that a failed attempt wrote to stderr, or else to stdout, with the step's secret values masked.
    pub log_tail: Option<String>,
    /// A digest of what the step does. When it changes, the step and its descendants run again.
    pub work_hash: String,
    /// A digest of how the step is run. When it changes, a failed step is revived.
    pub settings_hash: String,
}

#[skip_serializing_none]
#[derive(Clone, Debug, Default, PartialEq, Deserialize, Serialize, JsonSchema)]
#[serde(default)]
pub struct IndexesOfImage {
    /// The image's digest. Unset for the entry that stands for all digests before the last four.
    pub digest: Option<String>,
    /// As ranges such as 0-41,43.
    #[schemars(with = "String")]
    pub indexes: Indexes,
}

#[skip_serializing_none]
#[derive(Clone, Debug, Default, PartialEq, Deserialize, Serialize, JsonSchema)]
#[serde(rename_all = "camelCase", default)]
pub struct PythonStatus {
    /// A digest of all that the key was worked out from, the upload included.
    pub source: String,
    /// A digest of what decides the packages, such as the lock file. Steps with one key share their environments.
    pub key: Option<String>,
    /// The digest of the list of installed versions, which the builds for further platforms keep to.
    pub versions: Option<String>,
    /// The digest of the environment for each platform.
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    pub environments: BTreeMap<String, String>,
    /// The host name of an agent that none of these environments fits, so that one is built there.
    pub build_on: Option<String>,
    /// The last task of this step that has built an environment. Unset if the store had the environment already.
    pub build: Option<Box<TaskRecord>>,
}

/// The indexes that have succeeded with one upload.
#[skip_serializing_none]
#[derive(Clone, Debug, Default, PartialEq, Deserialize, Serialize, JsonSchema)]
#[serde(default)]
pub struct IndexesOfUpload {
    /// The upload's digest. Unset for the entry that stands for all uploads before the last four.
    pub upload: Option<String>,
    /// As ranges such as 0-41,43.
    #[schemars(with = "String")]
    pub indexes: Indexes,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Deserialize, Serialize, JsonSchema)]
pub enum StepPhase {
    #[default]
    Waiting,
    Pending,
    Running,
    Succeeded,
    Failed,
    Skipped,
}

/// One Mesos task. It is recorded here before Mesos is asked to launch it.
#[skip_serializing_none]
#[derive(Clone, Debug, Default, PartialEq, Deserialize, Serialize, JsonSchema)]
#[serde(rename_all = "camelCase", default)]
pub struct TaskRecord {
    /// The Mesos task id.
    pub id: TaskId,
    /// The step it belongs to.
    pub step: String,
    /// The attempt's number, from 1. A task that prepares the workspace or builds the Python environment has 0.
    pub attempt: u32,
    /// It builds the step's Python environment.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub builds_environment: bool,
    /// Its index in an array, or its rank among nodes or among the members of all groups.
    pub index: Option<u32>,
    /// Its place in the step's groups.
    pub member: Option<Box<Member>>,
    /// How much of retries.limit its index has spent.
    pub retries_used: Option<u32>,
    /// How many attempts its index has lost through no fault of the job.
    pub infrastructure_failures: Option<u32>,
    /// How often its index was started again after its time limit.
    pub continuations: Option<u32>,
    /// When its index may run again.
    pub retry_time: Option<Time>,
    /// Launching, Running, Unreachable or Ended.
    pub state: TaskState,
    /// The agent's host name.
    pub host: String,
    /// The agent's Mesos id.
    pub agent_id: AgentId,
    /// The host and port at which the agent serves the task's sandbox, with its stdout and stderr.
    pub agent_address: String,
    /// The host and port for each name in the step's ports.
    pub addresses: Option<Arc<BTreeMap<String, String>>>,
    /// The agent's IP address, if the task has ports.
    #[serde(rename = "hostIP")]
    #[schemars(with = "Option<String>")]
    pub host_ip: Option<IpAddr>,
    /// What its readiness check has shown.
    pub readiness: Option<Box<TaskReadiness>>,
    /// The Mesos framework that launched it.
    pub framework_id: String,
    /// The CPUs it was given, in thousandths.
    pub cpu_millis: u64,
    /// The memory it was given.
    #[serde(rename = "memoryMiB")]
    pub memory_mib: u64,
    /// The most resident memory that a sample has shown. A short peak can fall between samples.
    #[serde(rename = "peakMemoryMiB")]
    pub peak_memory_mib: Option<u64>,
    /// The GPUs it was given.
    pub gpus: u32,
    /// The indexes of those GPUs, on an agent that does not fence them.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub devices: Vec<u32>,
    /// How well it has used them. Unset means unknown. Until the task ends, this is as of the status's last write.
    pub gpu: Option<Box<GpuUse>>,
    /// Set as a warning: once its GPUs have been idle for this long, it is stopped if another step needs them.
    pub idle_limit_seconds: Option<u32>,
    /// For how long its GPUs had been idle when it was stopped for that.
    pub reclaimed_after_seconds: Option<u32>,
    /// The limit on its run time that holds.
    pub timeout_seconds: Option<u32>,
    /// How long after its start it gets its warning. An edit does not change that.
    pub warned_after_seconds: Option<u32>,
    /// When it was given its resources.
    pub launch_time: Option<Time>,
    /// When its command started.
    pub start_time: Option<Time>,
    /// Since when its agent cannot be reached.
    pub unreachable_time: Option<Time>,
    /// When it ended.
    pub end_time: Option<Time>,
    /// Why the controller is stopping it.
    #[schemars(with = "Option<String>")]
    pub stop_reason: Option<StopReason>,
    /// Why it ended.
    #[schemars(with = "Option<String>")]
    pub reason: Option<Reason>,
    /// Its exit code, if its command ran to an end.
    pub exit_code: Option<i32>,
    /// A digest of the resource versions, not the values, of the Secrets it was given.
    pub secret_versions: Option<String>,
    /// The upload that it runs with, or that it unpacks if it prepares the workspace.
    pub upload: Option<String>,
    /// It writes the step's outputs, and they have not been read from its sandbox yet.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub has_unread_outputs: bool,
    /// What it leaves is kept in the store, and is not there yet.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub has_unsaved_results: bool,
    /// It was started on an agent that is reserved for another step, and is preempted when that step needs the room.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub borrows_room: bool,
}

#[derive(Clone, Debug, Default, PartialEq, Deserialize, Serialize, JsonSchema)]
#[serde(default)]
pub struct Member {
    /// Its group's name.
    pub group: String,
    /// Its rank within the group, from 0.
    pub rank: u32,
    /// It is stopped once all members that are no helpers have succeeded.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub helper: bool,
    /// How a helper has ended, for as long as the other members may still turn out to have succeeded.
    #[serde(rename = "heldEnd", skip_serializing_if = "Option::is_none")]
    pub held_end: Option<HelperEnd>,
}

#[derive(Clone, Debug, Default, PartialEq, Deserialize, Serialize, JsonSchema)]
#[serde(default)]
pub struct HelperEnd {
    /// What it would cost the step, such as OwnFailure or InfrastructureFailure.
    pub verdict: String,
    /// What the step's message would say of it.
    pub detail: String,
}

#[skip_serializing_none]
#[derive(Clone, Debug, Default, PartialEq, Deserialize, Serialize, JsonSchema)]
#[serde(rename_all = "camelCase", default)]
pub struct TaskReadiness {
    /// Whether it is ready for requests. This follows passes once the check's threshold is reached.
    pub ready: bool,
    /// Whether the latest check has passed.
    pub passes: bool,
    /// What the latest check has found.
    pub result: Option<String>,
    /// Since when passes has differed from ready.
    pub change_time: Option<Time>,
    /// Mesos has begun to kill it, so it will not be ready again.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub is_being_killed: bool,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Deserialize, Serialize, JsonSchema)]
pub enum TaskState {
    #[default]
    Launching,
    Running,
    Unreachable,
    Ended,
}

#[skip_serializing_none]
#[derive(Clone, Debug, Default, PartialEq, Deserialize, Serialize, JsonSchema)]
#[serde(rename_all = "camelCase", default)]
pub struct WorkspaceStatus {
    /// Creating, Ready, Releasing, Released or Lost.
    pub state: WorkspaceState,
    /// This run's folder: an absolute path under sharedPath, or a path within the volume.
    pub path: String,
    /// The Mesos persistence id of the volume, which is also its folder's name on the agent.
    pub volume_id: Option<String>,
    /// The host name of the agent that has the volume.
    pub host: Option<String>,
    /// The Mesos id under which that agent was last seen.
    pub agent_id: Option<AgentId>,
    /// Digests of the downloads marked once that are in this run's folder.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub fetched: Vec<String>,
    /// The upload that was last unpacked into this run's folder.
    pub upload: Option<String>,
    /// The first 20 files that the last upload, or a download marked once, did not replace, since a step had written them.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub kept_files: Vec<String>,
    /// How many such files there are.
    pub kept_file_count: Option<u32>,
    /// The workspace has a record of the files that its upload brought.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub has_upload_record: bool,
    /// The upload of which that record is being made.
    pub unrecorded_upload: Option<String>,
    /// With workspace.from, the persistence id of the other job's volume.
    pub borrowed_volume_id: Option<String>,
    /// With workspace.from, for a job that brings files and so has a folder of its own: the name of the other job's
    /// folder, which is beside it.
    pub lender_folder: Option<String>,
    /// The job worked in the other job's folder before it got its own, so files there may be its results.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub began_in_lender_folder: bool,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Deserialize, Serialize, JsonSchema)]
pub enum WorkspaceState {
    #[default]
    Creating,
    Ready,
    Releasing,
    Released,
    Lost,
}

impl JobStatus {
    pub fn is_finished(&self) -> bool {
        matches!(self.phase, Some(JobPhase::Succeeded | JobPhase::Failed))
    }

    pub fn first_unfinished_step(&self) -> Option<&StepStatus> {
        self.steps.iter().find(|step| !step.is_finished())
    }

    pub fn steps_under_way(&self) -> impl Iterator<Item = &StepStatus> {
        self.steps.iter().filter(|step| matches!(step.phase, StepPhase::Pending | StepPhase::Running))
    }

    /// The positions of the steps that the step at `position` needs. All are lower than `position`.
    pub fn needs_of(&self, position: usize) -> Vec<usize> {
        match &self.steps[position].needed_steps {
            Some(needed) => (0..position).filter(|earlier| needed.contains(*earlier as u32)).collect(),
            None => position.checked_sub(1).into_iter().collect(),
        }
    }

    /// Whether any step needs something other than the step before it.
    pub fn has_branches(&self) -> bool {
        self.steps.iter().any(|step| step.needed_steps.is_some())
    }

    /// What `records` should be. The result must never change for a status that this release can write, since the
    /// stored count is compared with it. A later release may count only new fields.
    pub fn count_records(&self) -> u64 {
        let of_step = |step: &StepStatus| {
            let indexes = u64::from(step.completed_indexes.count()) + u64::from(step.failed_indexes.count());
            let of_workflow = u64::from(step.needed_steps.is_some())
                + step.outputs.len() as u64
                + u64::from(step.tasks.iter().any(|task| task.has_unread_outputs));
            let of_cluster = u64::from(step.tasks.iter().any(|task| task.member.is_some()))
                + u64::from(step.tasks.iter().any(|task| task.addresses.is_some()));
            let of_store =
                u64::from(step.results.is_some()) + u64::from(step.tasks.iter().any(|task| task.has_unsaved_results));
            u64::from(!step.work_hash.is_empty())
                + step.tasks.len() as u64
                + indexes
                + of_workflow
                + of_cluster
                + of_store
                + u64::from(step.python.is_some())
        };
        self.steps.iter().map(of_step).sum::<u64>()
            + self.detached_tasks.len() as u64
            + self.workspace.as_ref().map_or(0, |workspace| 1 + workspace.fetched.len() as u64)
    }

    /// The tasks that may hold resources on Mesos.
    pub fn live_tasks(&self) -> impl Iterator<Item = &TaskRecord> {
        self.steps.iter().flat_map(|step| &step.tasks).chain(&self.detached_tasks).filter(|task| task.is_live())
    }

    pub fn live_tasks_mut(&mut self) -> impl Iterator<Item = &mut TaskRecord> {
        let attached = self.steps.iter_mut().flat_map(|step| &mut step.tasks);
        attached.chain(&mut self.detached_tasks).filter(|task| task.is_live())
    }

    /// The tasks that have succeeded, and whose outputs are only in their sandboxes so far.
    pub fn tasks_to_read(&self) -> impl Iterator<Item = &TaskRecord> {
        self.steps.iter().filter_map(StepStatus::task_to_read)
    }

    /// The tasks that have succeeded, and whose results are not in the store yet.
    pub fn tasks_to_save(&self) -> impl Iterator<Item = &TaskRecord> {
        self.steps.iter().flat_map(StepStatus::tasks_to_save)
    }

    /// The tasks that have succeeded, and whose sandboxes are still needed for their outputs or their results.
    pub fn tasks_to_collect(&self) -> impl Iterator<Item = &TaskRecord> {
        self.tasks_to_read().chain(self.tasks_to_save())
    }

    pub fn live_task(&self, id: &TaskId) -> Option<&TaskRecord> {
        self.live_tasks().find(|task| task.id == *id)
    }

    /// Every task that status records. A task that has just failed appears twice: in its step and in `past_attempts`.
    pub fn recorded_tasks(&self) -> impl Iterator<Item = &TaskRecord> {
        let of_steps = self.steps.iter().flat_map(|step| step.tasks.iter().chain(step.ended_build()));
        of_steps.chain(&self.detached_tasks).chain(&self.past_attempts)
    }

    /// Every task of a step that is still on record, in the order of their launches.
    pub fn tasks_of(&self, step: &str) -> Vec<&TaskRecord> {
        let mut tasks: Vec<&TaskRecord> = self.recorded_tasks().filter(|task| task.step == step).collect();
        // One step's ids differ only in the launch number, so sorting by length and then text sorts by that number.
        tasks.sort_by_key(|task| (task.id.len(), &task.id));
        tasks.dedup_by_key(|task| &task.id);
        tasks
    }

    pub fn workspace_is_gone(&self) -> bool {
        use WorkspaceState::{Lost, Released, Releasing};
        matches!(self.workspace_state(), Some(Releasing | Released | Lost))
    }

    pub fn workspace_state(&self) -> Option<WorkspaceState> {
        self.workspace.as_ref().map(|workspace| workspace.state)
    }

    /// The persistent volume, for as long as it may exist.
    pub fn volume(&self) -> Option<&WorkspaceStatus> {
        self.workspace.as_ref().filter(|workspace| {
            workspace.volume_id.is_some() && !matches!(workspace.state, WorkspaceState::Released | WorkspaceState::Lost)
        })
    }

    pub fn holds_something(&self) -> bool {
        self.live_tasks().next().is_some() || self.volume().is_some()
    }
}

impl StepStatus {
    pub fn is_finished(&self) -> bool {
        matches!(self.phase, StepPhase::Succeeded | StepPhase::Failed | StepPhase::Skipped)
    }

    pub fn live_task(&self) -> Option<&TaskRecord> {
        self.tasks.iter().find(|task| task.is_live())
    }

    pub fn task_to_read(&self) -> Option<&TaskRecord> {
        self.tasks.iter().find(|task| task.has_unread_outputs && !task.is_live())
    }

    pub fn tasks_to_save(&self) -> impl Iterator<Item = &TaskRecord> {
        self.tasks.iter().filter(|task| task.awaits_saving())
    }

    /// The last task that has built the step's Python environment, or has tried to, and is no longer in `tasks`.
    pub fn ended_build(&self) -> Option<&TaskRecord> {
        self.python.as_ref()?.build.as_deref()
    }

    /// The task that has built an environment which is only in its sandbox so far.
    pub fn build_to_save(&self) -> Option<&TaskRecord> {
        self.ended_build().filter(|task| task.has_unsaved_results && !self.is_finished())
    }

    /// Whether an environment is being built or saved.
    pub fn is_building(&self) -> bool {
        self.build_to_save().is_some() || self.tasks.iter().any(|task| task.builds_environment && task.is_live())
    }

    /// Whether a task is live, or has succeeded and does not count yet.
    pub fn has_tasks_under_way(&self) -> bool {
        self.tasks.iter().any(|task| task.is_live() || task.has_unread_outputs || task.has_unsaved_results)
    }

    /// Whether some of the step's result exists or is being made. A failed attempt leaves none.
    pub fn has_begun_work(&self) -> bool {
        self.has_tasks_under_way() || !self.completed_indexes.is_empty()
    }

    /// Whether the step's own `when` or `if` has skipped it, and not the indexes that it needs.
    pub fn is_skipped_whole(&self) -> bool {
        self.phase == StepPhase::Skipped && self.skipped_indexes.is_empty()
    }

    pub fn results_mut(&mut self) -> &mut StepResults {
        self.results.get_or_insert_default()
    }

    pub fn has_ended_index(&self, index: u32) -> bool {
        self.completed_indexes.contains(index) || self.failed_indexes.contains(index)
    }

    /// How many of an array's indexes have not succeeded, failed or been skipped.
    pub fn unfinished_indexes(&self) -> u32 {
        let sets = [&self.completed_indexes, &self.failed_indexes, &self.skipped_indexes];
        sets.iter().fold(self.array_size.unwrap_or(0), |left, ended| left.saturating_sub(ended.count()))
    }

    pub fn has_reason(&self, reasons: &[Reason]) -> bool {
        self.reason.as_ref().is_some_and(|reason| reasons.contains(reason))
    }
}

impl PythonStatus {
    pub fn needs_build(&self) -> bool {
        self.environments.is_empty() || self.build_on.is_some()
    }
}

impl TaskRecord {
    pub fn is_live(&self) -> bool {
        self.state != TaskState::Ended
    }

    pub fn awaits_saving(&self) -> bool {
        self.has_unsaved_results && !self.is_live()
    }

    pub fn is_helper(&self) -> bool {
        self.member.as_ref().is_some_and(|member| member.helper)
    }

    /// Whether the task is running, is not being stopped, and passes its readiness check if it has one.
    pub fn is_ready(&self) -> bool {
        self.state == TaskState::Running
            && self.stop_reason.is_none()
            && !self.is_preparation()
            && self.readiness.as_ref().is_none_or(|readiness| readiness.ready)
    }

    /// The name and number of each of the task's ports.
    pub fn ports(&self) -> impl Iterator<Item = (&str, u16)> {
        let addresses = self.addresses.iter().flat_map(|addresses| addresses.iter());
        addresses.filter_map(|(name, address)| {
            let (_host, port) = address.rsplit_once(':')?;
            Some((name.as_str(), port.parse().ok()?))
        })
    }

    pub fn role(&self) -> TaskRole {
        TaskRole::of(self.attempt, self.index)
    }

    pub fn is_preparation(&self) -> bool {
        self.role() == TaskRole::Preparation
    }

    pub fn prepares_workspace(&self) -> bool {
        self.is_preparation() && !self.builds_environment
    }
}

/// What a task is for. The role is not stored, but follows from the task's attempt and index.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum TaskRole {
    /// The task runs the step's command.
    Work,
    /// The task prepares the workspace, or builds the Python environment, ahead of the step.
    Preparation,
    /// The record keeps the place of an array's index whose first attempt was never launched.
    Placeholder,
}

impl TaskRole {
    pub fn of(attempt: u32, index: Option<u32>) -> Self {
        match (attempt, index) {
            (1.., _) => Self::Work,
            (0, None) => Self::Preparation,
            (0, Some(_)) => Self::Placeholder,
        }
    }
}
