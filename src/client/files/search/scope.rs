//! What a search is for, and what status and the store say of the steps that it can look in.

use crate::access::protocol::{Results, ResultsQuery};
use crate::access::{AccessError, AccessResult, ErrorKind, status_of};
use crate::files::listing::Lister;
use crate::files::pattern::Pattern;
use crate::files::source::{Pick, Source};
use crate::files::stored::{self, StoredStep};
use crate::files::view::Wanted;
use gpujob_core::api::{Group, JobStatus, Reason, Step, StepStatus};
use gpujob_core::model::objects::JobObject;

#[derive(Clone, Copy, PartialEq)]
pub enum Purpose {
    /// Only what is directly in a folder is wanted.
    List,
    Copy,
}

pub struct Search<'a> {
    pub(super) lister: &'a Lister<'a>,
    pub(super) source: &'a Source,
    /// `None` if the job is deleted.
    pub(super) job: Option<&'a JobObject>,
    /// Set if the wanted run is the latest of a job that exists. Only that run's sandboxes are known.
    pub(super) status: Option<&'a JobStatus>,
    pub(super) wanted: Wanted<'a>,
    pub(super) purpose: Purpose,
}

pub fn not_found(message: impl ToString) -> AccessError {
    ErrorKind::NotFound.error(message)
}

fn is_cached(step: &StepStatus) -> bool {
    step.has_reason(&[Reason::Cached])
}

impl<'a> Search<'a> {
    pub fn new(
        lister: &'a Lister<'a>,
        source: &'a Source,
        job: Option<&'a JobObject>,
        pattern: Option<&'a Pattern>,
        purpose: Purpose,
    ) -> AccessResult<Self> {
        let mut status = job.map(status_of).transpose()?;
        if let (Some(latest), Some(run)) = (status, source.run) {
            if run > latest.run {
                return Err(not_found(format!("the job has no run {run}; its latest is {}", latest.run)));
            }
            status = status.filter(|status| status.run == run);
        }
        let wanted = Wanted { path: &source.path, pattern, is_recursive: purpose == Purpose::Copy };
        Ok(Self { lister, source, job, status, wanted, purpose })
    }

    pub(super) fn has_workspace(&self) -> bool {
        self.job.is_some_and(|job| job.spec.as_ref().is_ok_and(|spec| spec.workspace.is_some()))
    }

    pub(super) fn defaults_to_workspace(&self) -> bool {
        self.has_workspace() && self.source.step.is_none()
    }

    pub(super) fn step_status(&self, name: &str) -> Option<&'a StepStatus> {
        self.status?.steps.iter().find(|step| step.name == name)
    }

    /// The present spec says nothing of an earlier run.
    pub(super) fn declared(&self, name: &str) -> Option<&'a Step> {
        self.status?;
        self.job?.spec.as_ref().ok()?.steps.iter().find(|step| step.name == name)
    }

    pub(super) fn gang_size(&self, name: &str) -> Option<u32> {
        self.declared(name)?.gang_size()
    }

    pub(super) fn has_sandboxes(&self, name: &str) -> bool {
        !self.defaults_to_workspace() && self.step_status(name).is_some_and(|step| !is_cached(step))
    }

    pub(super) async fn results(&self, step: Option<&str>) -> AccessResult<Results> {
        let query = ResultsQuery {
            uid: self.job.map(|job| job.job.uid.clone()),
            run: self.source.run,
            step: step.map(Into::into),
            index: self.source.pick.index(),
            first_only: self.source.pick == Pick::Unnamed && !self.source.is_code,
            from_index: 0,
        };
        self.lister.gateway.results(&self.source.job, query).await
    }

    /// Returns the step that is named or is the default, and then the other steps that have run.
    pub(super) async fn steps(&self) -> AccessResult<(String, Vec<String>)> {
        let mut steps = match self.status {
            Some(status) => {
                let have_run = status.steps.iter().filter(|step| step.attempts > 0 || is_cached(step));
                Vec::from_iter(have_run.map(|step| step.name.clone()))
            }
            None => match self.results(None).await {
                Err(error) if error.kind == ErrorKind::NotFound && self.job.is_none() => {
                    return Err(not_found(self.lister.gateway.kubernetes.no_such_job(&self.source.job)));
                }
                results => results?.steps,
            },
        };
        if steps.is_empty() {
            let why = if self.status.is_some() { "no such step has run" } else { "the store has nothing of that run" };
            return Err(not_found(why));
        }
        if let Some(named) = &self.source.step {
            if !steps.contains(named) {
                let which = if self.status.is_some() { "has run" } else { "is in the store" };
                return Err(not_found(format!("no such step {which}; there is {}", steps.join(", "))));
            }
            return Ok((named.clone(), Vec::new()));
        }
        let has_several_tasks = |name: &String| {
            self.step_status(name).is_some_and(|step| step.array_size.is_some()) || self.gang_size(name).is_some()
        };
        let mut position = steps.len() - 1;
        if self.source.pick.needs_several_tasks() {
            position = steps.iter().rposition(has_several_tasks).unwrap_or(position);
        }
        Ok((steps.remove(position), steps))
    }

    pub(super) async fn stored_by(&self, step: &str) -> AccessResult<StoredStep> {
        let mut stored = match self.results(Some(step)).await {
            // The cluster has no server, or no store.
            Err(error) if error.kind == ErrorKind::NotFound => StoredStep::default(),
            results => stored::search(self.lister.gateway, &self.source.job, &results?, &self.wanted).await?,
        };
        stored.is_array |= self.step_status(step).is_some_and(|step| step.array_size.is_some());
        if !stored.is_array && self.source.pick.needs_several_tasks() && self.gang_size(step).is_none() {
            stored.files.clear();
        }
        // The row of a step with groups is that of its first member that is no helper.
        if self.source.pick != Pick::Unnamed
            && let Some(groups) = self.declared(step).and_then(|step| step.groups.as_ref())
            && let Some(files) = stored.files.remove(&0)
        {
            let helpers = groups.iter().take_while(|group| group.helper == Some(true));
            stored.files.insert(helpers.map(Group::count).fold(0, u32::saturating_add), files);
        }
        Ok(stored)
    }
}
