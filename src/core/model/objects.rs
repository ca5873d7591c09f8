//! Kubernetes objects, decoded as far as possible. A part that cannot be decoded is an `Err` with the reason.

use strum::Display;

use super::ids::{JobRef, JobUid};
use super::time::Moment;
use crate::api::{
    CronStatus, GpuCronJobSpec, GpuJobSpec, GpuQuotaSpec, GpuServiceSpec, JobStatus, QuotaStatus, ServiceStatus,
};

#[derive(Clone, Debug)]
pub struct JobObject {
    pub job: JobRef,
    /// The `resourceVersion`. A write is refused if the object has changed since this version.
    pub version: u64,
    pub generation: i64,
    pub created: Moment,
    pub deleted: Option<Moment>,
    pub finalizers: Vec<String>,
    /// The UID of the GpuCronJob or GpuService that made the job.
    pub owner: Option<JobUid>,
    pub healthy_when_running: bool,
    pub spec: Result<GpuJobSpec, String>,
    pub status: Result<JobStatus, String>,
}

impl JobObject {
    /// Whether the job has succeeded or failed under its present spec.
    pub fn has_ended(&self) -> bool {
        self.status.as_ref().is_ok_and(|status| status.is_finished() && status.observed_generation == self.generation)
    }
}

#[derive(Clone, Debug)]
pub struct QuotaObject {
    pub namespace: String,
    pub name: String,
    pub spec: Result<GpuQuotaSpec, String>,
    pub status: Option<QuotaStatus>,
}

#[derive(Clone, Debug)]
pub struct CronObject {
    pub id: JobRef,
    /// The `resourceVersion`, as in `JobObject`.
    pub version: u64,
    pub generation: i64,
    pub created: Moment,
    pub deleted: bool,
    pub spec: Result<GpuCronJobSpec, String>,
    /// Jobs are made from this undecoded template, so that an unknown field fails the job instead of being dropped.
    pub template: serde_json::Value,
    pub status: CronStatus,
}

#[derive(Clone, Debug)]
pub struct ServiceObject {
    pub id: JobRef,
    /// The `resourceVersion`, as in `JobObject`.
    pub version: u64,
    pub generation: i64,
    pub deleted: bool,
    pub spec: Result<GpuServiceSpec, String>,
    pub status: ServiceStatus,
}

#[derive(Clone, Debug)]
pub struct Owner {
    pub kind: OwnerKind,
    pub id: JobRef,
}

#[derive(Clone, Copy, Debug, Display)]
pub enum OwnerKind {
    GpuCronJob,
    GpuService,
}
