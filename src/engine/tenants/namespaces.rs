//! Looks up when each namespace was created, to distinguish it from a deleted namespace of the same name.
//!
//! An answer is valid for every job that existed when the lookup began, because a namespace outlasts its jobs. Only a
//! newer job needs another lookup.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use gpujob_core::engine_io::Effect;
use gpujob_core::model::ids::{JobRef, JobUid};
use gpujob_core::model::time::{Alarm, Moment, Uptime, seconds};

const RETRY_PAUSE: Duration = seconds(10);

#[derive(Default)]
pub struct Namespaces {
    answers: BTreeMap<String, Answer>,
    lookups: BTreeMap<String, Lookup>,
}

struct Answer {
    created: Moment,
    /// The creation time of the newest job for which the answer is valid.
    newest_job: Moment,
}

#[derive(Default)]
struct Lookup {
    askers: BTreeSet<JobUid>,
    newest_asker: Moment,
    /// While a request is on its way, the value that `newest_asker` had when it was sent.
    sent_for: Option<Moment>,
    problem: Option<String>,
    retry_at: Uptime,
}

impl Namespaces {
    /// Returns the known time, or else queues a lookup. The error then has the last lookup's failure, if there was one.
    pub fn creation_time(&mut self, job: &JobRef, job_created: Moment) -> Result<Moment, Option<String>> {
        if let Some(answer) = self.answers.get(&job.namespace)
            && job_created <= answer.newest_job
        {
            return Ok(answer.created);
        }
        let lookup = self.lookups.entry(job.namespace.clone()).or_default();
        lookup.askers.insert(job.uid.clone());
        lookup.newest_asker = lookup.newest_asker.max(job_created);
        Err(lookup.problem.clone())
    }

    pub fn start_lookups(&mut self, effects: &mut Vec<Effect>, alarm: &mut Alarm) {
        for (namespace, lookup) in &mut self.lookups {
            if lookup.sent_for.is_none() && !lookup.askers.is_empty() && alarm.due(lookup.retry_at) {
                lookup.sent_for = Some(lookup.newest_asker);
                effects.push(Effect::ReadNamespace { namespace: namespace.clone() });
            }
        }
    }

    /// Returns the jobs that waited for the answer. Those that are newer than the lookup will ask again.
    pub fn answered(&mut self, namespace: String, created: Result<Moment, String>, now: Uptime) -> BTreeSet<JobUid> {
        let Some(Lookup { askers, sent_for: Some(newest_job), .. }) = self.lookups.remove(&namespace) else {
            return BTreeSet::new();
        };
        match created {
            Ok(created) => {
                self.answers.insert(namespace, Answer { created, newest_job });
            }
            Err(why) => {
                let failed = Lookup { problem: Some(why), retry_at: now + RETRY_PAUSE, ..Lookup::default() };
                self.lookups.insert(namespace, failed);
            }
        }
        askers
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use gpujob_core::model::time::Now;

    fn lookups_at(namespaces: &mut Namespaces, uptime: Uptime) -> usize {
        let mut effects = Vec::new();
        namespaces.start_lookups(&mut effects, &mut Alarm::new(Now { uptime, wall: Moment(0) }));
        effects.len()
    }

    #[test]
    fn an_answer_holds_for_the_jobs_that_existed_when_it_was_asked_for() {
        let (job, now) = (JobRef { uid: "job".into(), ..JobRef::default() }, Uptime(0));
        let mut namespaces = Namespaces::default();
        assert_eq!(namespaces.creation_time(&job, Moment(20)), Err(None));
        assert_eq!([(); 2].map(|()| lookups_at(&mut namespaces, now)), [1, 0]);
        assert_eq!(namespaces.creation_time(&job, Moment(30)), Err(None));
        assert_eq!(namespaces.answered(String::new(), Ok(Moment(5)), now), ["job".into()].into());
        assert_eq!(
            [10, 20, 30].map(|created| namespaces.creation_time(&job, Moment(created)).is_ok()),
            [true, true, false]
        );

        assert_eq!(lookups_at(&mut namespaces, now), 1);
        namespaces.answered(String::new(), Err("forbidden".into()), now);
        assert_eq!(namespaces.creation_time(&job, Moment(30)), Err(Some("forbidden".into())));
        assert_eq!([now, now + RETRY_PAUSE].map(|time| lookups_at(&mut namespaces, time)), [0, 1]);
    }
}
