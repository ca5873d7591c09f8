//! One page of the jobs or services that match a search.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet};

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::report::{Report, current_phase};
use super::text::sanitize;
use crate::api::{Endpoint, JobPhase};
use crate::model::ids::JobRef;
use crate::model::objects::{JobObject, ServiceObject};
use crate::model::time::Moment;

const PAGE_ROWS: usize = 50;
const MAX_ENDPOINTS: usize = 20;

/// An empty field matches everything.
#[derive(Default, Deserialize)]
#[serde(default)]
pub struct Filter {
    pub namespace: String,
    pub phase: String,
    /// Each word has to be in the name, the namespace or the message.
    pub search: String,
    /// The page's number, from 0.
    pub page: usize,
}

#[derive(Serialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct Page<Row> {
    pub rows: Vec<Row>,
    pub page: usize,
    pub pages: usize,
    pub matching: usize,
    /// For each phase, how many objects would match if the filter had that phase.
    pub phases: BTreeMap<&'static str, usize>,
    pub namespaces: BTreeSet<String>,
}

pub trait Listed {
    type Row: Serialize;

    fn id(&self) -> &JobRef;
    fn phase(&self) -> &'static str;
    fn message(&self) -> &str;
    /// Objects with a later time come first. Those with the same time are in the order of their names.
    fn sort_time(&self) -> Moment;
    fn row(&self, now: Moment) -> Self::Row;
}

/// Only the rows of the page are worked out, so a long list costs little more than a short one.
pub fn page<'a, T: Listed + 'a>(objects: impl Iterator<Item = &'a T>, filter: &Filter, now: Moment) -> Page<T::Row> {
    let search = filter.search.to_lowercase();
    let mut namespaces = BTreeSet::new();
    let mut phases = BTreeMap::new();
    let mut matching = Vec::new();
    for object in objects {
        let JobRef { namespace, name, .. } = object.id();
        namespaces.insert(namespace);
        let has =
            |word| name.contains(word) || namespace.contains(word) || object.message().to_lowercase().contains(word);
        if (filter.namespace.is_empty() || filter.namespace == *namespace) && search.split_whitespace().all(has) {
            *phases.entry(object.phase()).or_default() += 1;
            if filter.phase.is_empty() || filter.phase == object.phase() {
                matching.push(object);
            }
        }
    }
    matching.sort_by_key(|object| (Reverse(object.sort_time()), &object.id().name));
    let pages = matching.len().div_ceil(PAGE_ROWS).max(1);
    let page = filter.page.min(pages - 1);
    Page {
        rows: matching.iter().skip(page * PAGE_ROWS).take(PAGE_ROWS).map(|object| object.row(now)).collect(),
        page,
        pages,
        matching: matching.len(),
        phases,
        namespaces: namespaces.into_iter().cloned().collect(),
    }
}

#[derive(Serialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct JobRow {
    namespace: String,
    name: String,
    phase: &'static str,
    message: String,
    progress: String,
    gpus: u32,
    gpu_hours: f64,
    age_seconds: u64,
}

impl Listed for JobObject {
    type Row = JobRow;

    fn id(&self) -> &JobRef {
        &self.job
    }

    fn phase(&self) -> &'static str {
        current_phase(self).unwrap_or(JobPhase::Pending).into()
    }

    fn message(&self) -> &str {
        self.status.as_ref().ok().and_then(|status| status.message.as_deref()).unwrap_or_default()
    }

    fn sort_time(&self) -> Moment {
        self.created
    }

    fn row(&self, now: Moment) -> JobRow {
        let report = Report::new(self, now);
        JobRow {
            phase: self.phase(),
            progress: report.progress(),
            gpus: self.status.as_ref().map_or(0, |status| status.gpus),
            gpu_hours: report.gpu_hours,
            age_seconds: now.since(self.created).as_secs(),
            namespace: report.namespace,
            name: report.name,
            message: report.message,
        }
    }
}

#[derive(Serialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct ServiceRow {
    namespace: String,
    name: String,
    phase: &'static str,
    message: String,
    wanted_replicas: u32,
    ready_replicas: u32,
    endpoints: Vec<Endpoint>,
}

impl Listed for ServiceObject {
    type Row = ServiceRow;

    fn id(&self) -> &JobRef {
        &self.id
    }

    fn phase(&self) -> &'static str {
        let is_true = |name: &&str| self.status.conditions.iter().any(|it| it.type_ == *name && it.status == "True");
        let is_current = self.status.observed_generation == self.generation;
        ["Stalled", "Ready"].into_iter().find(is_true).filter(|_| is_current).unwrap_or("Reconciling")
    }

    fn message(&self) -> &str {
        self.status.message.as_deref().unwrap_or_default()
    }

    /// Services are few and last long, so they are listed by name.
    fn sort_time(&self) -> Moment {
        Moment::default()
    }

    fn row(&self, _: Moment) -> ServiceRow {
        ServiceRow {
            namespace: self.id.namespace.clone(),
            name: self.id.name.clone(),
            phase: self.phase(),
            message: sanitize(self.message()),
            wanted_replicas: self.spec.as_ref().ok().and_then(|spec| spec.replicas).unwrap_or(1),
            ready_replicas: self.status.ready_replicas,
            endpoints: self.status.endpoints.iter().take(MAX_ENDPOINTS).cloned().collect(),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::api::JobStatus;

    /// Every third job has failed, and the even ones are in the namespace `vision`.
    fn job(number: i64) -> JobObject {
        let phase = if number % 3 == 0 { JobPhase::Failed } else { JobPhase::Running };
        let namespace = if number % 2 == 0 { "vision" } else { "speech" };
        let status =
            JobStatus { phase: Some(phase), message: Some(format!("train is {phase:?}")), ..JobStatus::default() };
        JobObject {
            job: JobRef { uid: number.to_string().into(), namespace: namespace.into(), name: format!("job-{number}") },
            version: 1,
            generation: 0,
            created: Moment(number * 1000),
            deleted: None,
            finalizers: Vec::new(),
            owner: None,
            healthy_when_running: false,
            spec: Ok(Default::default()),
            status: Ok(status),
        }
    }

    #[test]
    fn a_page_has_the_newest_matches_and_counts_the_rest() {
        let jobs: Vec<JobObject> = (0..10_000).map(job).collect();
        let list = |filter: Filter| page(jobs.iter(), &filter, Moment::default());
        let all = list(Filter::default());
        assert_eq!((all.rows.len(), all.pages, all.rows[0].name.as_str()), (PAGE_ROWS, 200, "job-9999"));

        let failed = list(Filter { namespace: "vision".into(), phase: "Failed".into(), page: 1, ..Filter::default() });
        assert_eq!((failed.matching, failed.rows[0].name.as_str()), (1667, "job-9696"));
        assert_eq!(failed.phases, [("Failed", 1667), ("Running", 3333)].into());
        assert_eq!(failed.namespaces.len(), 2);

        let found = list(Filter { search: " FAILED job-999".into(), page: usize::MAX, ..Filter::default() });
        let names: Vec<&str> = found.rows.iter().map(|row| row.name.as_str()).collect();
        assert_eq!((found.page, names), (0, vec!["job-9999", "job-9996", "job-9993", "job-9990", "job-999"]));
    }
}
