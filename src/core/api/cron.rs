//! The `GpuCronJob` resource.

use std::collections::BTreeMap;

use k8s_openapi::apimachinery::pkg::apis::meta::v1::{Condition, Time};
use kube_derive::CustomResource;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::{GpuJobSpec, MAX_SECONDS};

/// When to create a GpuJob, and which.
#[derive(CustomResource, Clone, Debug, Default, Deserialize, Serialize, JsonSchema)]
#[kube(
    crates(kube_core = "::kube_core"),
    group = "gpujob.dev",
    version = "v1",
    kind = "GpuCronJob",
    namespaced,
    shortname = "gcj",
    status = "CronStatus",
    doc = "Creates GpuJobs on a schedule.",
    printcolumn = r#"{"name":"Schedule","type":"string","jsonPath":".spec.schedule"}"#,
    printcolumn = r#"{"name":"Timezone","type":"string","jsonPath":".spec.timeZone"}"#,
    printcolumn = r#"{"name":"Suspend","type":"boolean","jsonPath":".spec.suspend"}"#,
    printcolumn = r#"{"name":"Last Schedule","type":"date","jsonPath":".status.lastScheduleTime"}"#,
    printcolumn = r#"{"name":"Age","type":"date","jsonPath":".metadata.creationTimestamp"}"#,
    printcolumn = r#"{"name":"Ready","type":"string","jsonPath":".status.conditions[?(@.type==\"Ready\")].status"}"#,
    printcolumn = r#"{"name":"Message","type":"string","jsonPath":".status.message","priority":1}"#
)]
#[serde(rename_all = "camelCase")]
pub struct GpuCronJobSpec {
    /// Five cron fields, such as "30 2 * * *", or @hourly, @daily, @weekly, @monthly or @yearly.
    #[schemars(length(min = 1, max = 256))]
    pub schedule: String,
    /// An IANA name, such as Europe/Berlin. Defaults to UTC. A fixed hour that a clock change skips or repeats runs once.
    #[schemars(length(max = 64))]
    pub time_zone: Option<String>,
    /// While an earlier job is unfinished: Allow (the default) starts another, Forbid waits, and Replace deletes it.
    pub concurrency_policy: Option<Concurrency>,
    /// A run that cannot start within this many seconds of its time is left out. By default the latest missed run starts.
    #[schemars(range(min = 0, max = MAX_SECONDS))]
    pub starting_deadline_seconds: Option<u32>,
    /// When true, no job is created. Those that exist go on.
    pub suspend: Option<bool>,
    /// How many succeeded jobs are kept. Older ones are deleted, with their workspace volumes. Unset, it is 3, and jobs
    /// that still have a volume are kept too.
    #[schemars(range(min = 0, max = 10_000))]
    pub successful_jobs_history_limit: Option<u32>,
    /// How many failed jobs are kept. Unset, it is 1, and jobs that still have a volume are kept too.
    #[schemars(range(min = 0, max = 10_000))]
    pub failed_jobs_history_limit: Option<u32>,
    /// The job to create.
    pub job_template: JobTemplate,
}

#[derive(Clone, Copy, Debug, PartialEq, Deserialize, Serialize, JsonSchema)]
pub enum Concurrency {
    Allow,
    Forbid,
    Replace,
}

#[derive(Clone, Debug, Default, Deserialize, Serialize, JsonSchema)]
pub struct JobTemplate {
    /// Labels and annotations for each job.
    pub metadata: Option<TemplateMetadata>,
    /// As in a GpuJob.
    pub spec: GpuJobSpec,
}

#[derive(Clone, Debug, Default, Deserialize, Serialize, JsonSchema)]
pub struct TemplateMetadata {
    /// Copied to each job.
    pub labels: Option<BTreeMap<String, String>>,
    /// Copied to each job.
    pub annotations: Option<BTreeMap<String, String>>,
}

/// What has been scheduled. Written by the controller.
#[derive(Clone, Debug, Default, PartialEq, Deserialize, Serialize, JsonSchema)]
#[serde(rename_all = "camelCase", default)]
pub struct CronStatus {
    /// The jobs that have not finished, up to 100.
    pub active: Vec<ActiveJob>,
    /// The time for which the latest job was created.
    pub last_schedule_time: Option<Time>,
    /// When a job last succeeded.
    pub last_successful_time: Option<Time>,
    /// When the next run is due, or why there is none.
    pub message: Option<String>,
    /// Ready, which is false while no working job can be created; and then also Stalled, as kstatus reads it.
    pub conditions: Vec<Condition>,
    /// The schedule and time zone that the controller has last seen.
    pub observed_schedule: Option<String>,
    /// When it saw them change. No run is started for an earlier time.
    pub schedule_change_time: Option<Time>,
}

/// One job.
#[derive(Clone, Debug, Default, PartialEq, Deserialize, Serialize, JsonSchema)]
pub struct ActiveJob {
    /// Its name.
    pub name: String,
}
