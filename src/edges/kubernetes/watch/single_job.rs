//! Watches one job, for the command line.

use std::future::ready;

use futures::{Stream, StreamExt};
use kube::runtime::watcher::{self, Event};
use kube::{Api, Client};

use super::stream;
use crate::kubernetes::object::RawJob;
use crate::kubernetes::request::ClusterError;
use gpujob_core::model::ids::{JobRef, JobUid};
use gpujob_core::model::objects::JobObject;

pub enum JobEvent {
    Changed(Box<JobObject>),
    Gone,
    Denied(ClusterError),
    /// The watch tries again by itself.
    Interrupted(ClusterError),
}

/// The first event gives the job's present state.
pub fn watch_job(client: Client, job: &JobRef) -> impl Stream<Item = JobEvent> {
    let api = Api::<RawJob>::namespaced(client, &job.namespace);
    let config = watcher::Config::default().fields(&format!("metadata.name={}", job.name));
    let mut watch = JobWatch { uid: &job.uid, is_listed: false, was_allowed: false };
    stream::events(api, config).filter_map(move |event| ready(watch.interpret(event)))
}

struct JobWatch<'a> {
    uid: &'a JobUid,
    /// Whether the job has been seen since the latest list began.
    is_listed: bool,
    /// Whether any list has shown the job, which proves that the user may read it.
    was_allowed: bool,
}

impl JobWatch<'_> {
    fn interpret(&mut self, event: watcher::Result<Event<RawJob>>) -> Option<JobEvent> {
        match event {
            Ok(Event::Init) => {
                self.is_listed = false;
                None
            }
            Ok(Event::InitApply(object) | Event::Apply(object)) => {
                // Another UID means that a new job has taken the name.
                if object.uid() != *self.uid {
                    return Some(JobEvent::Gone);
                }
                self.is_listed = true;
                self.was_allowed = true;
                Some(JobEvent::Changed(object.decode()))
            }
            Ok(Event::InitDone) if self.is_listed => None,
            Ok(Event::InitDone | Event::Delete(_)) => Some(JobEvent::Gone),
            Err(watcher::Error::InitialListFailed(error) | watcher::Error::WatchStartFailed(error)) => {
                Some(self.interpret_failure(error.into()))
            }
            Err(_) => None,
        }
    }

    fn interpret_failure(&self, error: ClusterError) -> JobEvent {
        match error.code() {
            Some(401) => JobEvent::Denied(error),
            // Retry a 403 once a list has succeeded, because an API server briefly refuses valid requests after it
            // starts.
            Some(403) if !self.was_allowed => JobEvent::Denied(error),
            _ => JobEvent::Interrupted(error),
        }
    }
}

#[cfg(test)]
mod tests {
    use kube::core::Status;
    use serde_json::json;

    use super::*;

    fn forbidden() -> watcher::Result<Event<RawJob>> {
        let status = Status::failure("no", "Forbidden").with_code(403);
        Err(watcher::Error::InitialListFailed(kube::Error::Api(status.boxed())))
    }

    #[test]
    fn a_refusal_is_final_only_until_the_job_has_been_seen() {
        let uid = "own".into();
        let mut watch = JobWatch { uid: &uid, is_listed: false, was_allowed: false };
        watch.interpret(Ok(Event::Init));
        assert!(matches!(watch.interpret(forbidden()), Some(JobEvent::Denied(_))));

        let job = json!({"metadata": {"name": "a", "namespace": "team", "uid": "own"}, "spec": {}});
        watch.interpret(Ok(Event::InitApply(serde_json::from_str(&job.to_string()).unwrap())));
        watch.interpret(Ok(Event::InitDone));
        watch.interpret(Ok(Event::Init));
        assert!(matches!(watch.interpret(forbidden()), Some(JobEvent::Interrupted(_))));
    }
}
