//! Watches jobs until each has ended under its current spec, or an edit has replaced the work of one.

mod awaited;

use std::time::Duration;

use anyhow::bail;
use futures::stream::{LocalBoxStream, SelectAll};
use futures::{FutureExt, StreamExt};

use super::access::status_of;
use super::connect::Kubernetes;
use gpujob_core::model::objects::JobObject;
use gpujob_edges::kubernetes::ClusterError;
use gpujob_edges::kubernetes::watch::{JobEvent, watch_job};

pub use awaited::Awaited;

pub struct Watch<'a> {
    /// Each event comes with its job's position in `awaited`.
    events: SelectAll<LocalBoxStream<'a, (usize, JobEvent)>>,
    awaited: Vec<Awaited>,
    /// The latest version of each job, once its watch has delivered one.
    latest: Vec<Option<Box<JobObject>>>,
    is_disconnected: bool,
}

/// What a user has to be told beside the jobs' progress.
pub enum News {
    /// The API server cannot be reached, and the watch goes on trying. Each outage is reported once.
    Disconnected(ClusterError),
    /// The job's result will not be that of the awaited work.
    Replaced { job: String, why: String },
}

impl<'a> Watch<'a> {
    pub fn new(kubernetes: &Kubernetes, awaited: &'a [Awaited]) -> Self {
        let watch = |(position, awaited): (usize, &'a Awaited)| {
            watch_job(kubernetes.client.clone(), &awaited.job).map(move |event| (position, event)).boxed_local()
        };
        let events = awaited.iter().enumerate().map(watch).collect();
        Self { events, latest: vec![None; awaited.len()], awaited: awaited.to_vec(), is_disconnected: false }
    }

    /// Waits at most `patience` for one change. With `catches_up`, it also takes all changes that have piled up.
    pub async fn wait(&mut self, patience: Duration, catches_up: bool) -> anyhow::Result<Option<News>> {
        let mut next = tokio::time::timeout(patience, self.events.next()).await.ok().flatten();
        while let Some((position, event)) = next {
            if let Some(news) = self.update(position, event)? {
                return Ok(Some(news));
            }
            next = if catches_up { self.events.next().now_or_never().flatten() } else { None };
        }
        Ok(None)
    }

    pub fn jobs(&self) -> Option<Vec<&JobObject>> {
        self.latest.iter().map(Option::as_deref).collect()
    }

    fn update(&mut self, position: usize, event: JobEvent) -> anyhow::Result<Option<News>> {
        // A job's result stands, even if the job is edited or deleted while others still run.
        if self.latest[position].as_deref().is_some_and(JobObject::has_ended) {
            return Ok(None);
        }
        match event {
            JobEvent::Changed(job) => {
                // An unreadable status is an error, since the job would never be seen to end.
                status_of(&job)?;
                if let Some(why) = self.awaited[position].why_replaced(&job) {
                    return Ok(Some(News::Replaced { job: job.job.name, why }));
                }
                self.latest[position] = Some(job);
                self.is_disconnected = false;
                Ok(None)
            }
            JobEvent::Gone => bail!("{} was deleted before it ended", self.awaited[position].job.name),
            JobEvent::Denied(error) => Err(error.into()),
            JobEvent::Interrupted(_) if self.is_disconnected => Ok(None),
            JobEvent::Interrupted(error) => {
                self.is_disconnected = true;
                Ok(Some(News::Disconnected(error)))
            }
        }
    }
}
