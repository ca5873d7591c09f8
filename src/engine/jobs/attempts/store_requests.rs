//! Sends a job's requests to the store, and repeats each until it is answered or can never be.
//!
//! Nothing is stored for this. Whoever wants an answer asks in every turn, by what status says, so a new leader asks too.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use crate::jobs::summary::step::Failure;
use gpujob_core::api::{JobStatus, Reason};
use gpujob_core::engine_io::Effect;
use gpujob_core::model::ids::{JobRef, TaskId};
use gpujob_core::model::store_requests::{StoreAction, StoreAnswer, StoreFailure, StoreRequest};
use gpujob_core::model::time::{Alarm, Uptime, backoff, seconds};

const FIRST_PAUSE: Duration = seconds(1);
const MAX_PAUSE: Duration = seconds(15);
/// Files count as lost only when they have been missing for this long, which is enough for an agent to restart.
const PATIENCE: Duration = seconds(60);
/// A try that has lasted this long is moving data, since a silent agent fails sooner. The last failure is then forgotten.
const HEALTHY_AFTER: Duration = seconds(60);
/// Limits one job's saves, since a thousand indexes can end at once.
const SAVES_AT_ONCE: usize = 32;

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Subject {
    Save(TaskId),
    Gather { step: String },
    LookUp { step: String },
    Lines { step: String },
    FindEnvironment { step: String, source: String },
    SaveEnvironment(TaskId),
}

pub enum Progress {
    /// With the failure of the last try, if that has failed.
    Waiting(Option<StoreFailure>),
    Answered(StoreAnswer),
    /// The detail is that of `StoreFailure::Refused`, or for `ArtifactUnavailable` that of `Gone`.
    Failed(Failure),
}

#[derive(Clone, Copy, PartialEq)]
pub enum Try {
    None,
    InFlight,
    /// In flight after a failure, and for `HEALTHY_AFTER`.
    Recovered,
}

#[derive(Default)]
pub struct StoreRequests {
    /// Requests are numbered, so that a late answer to a forgotten request is ignored.
    pub last_number: u64,
    requests: BTreeMap<Subject, Request>,
    saves_in_flight: usize,
}

#[derive(Default)]
struct Request {
    number_in_flight: Option<u64>,
    sent: Uptime,
    answer: Option<StoreAnswer>,
    failure: Option<StoreFailure>,
    failures: u32,
    retry_at: Uptime,
    gone_since: Option<Uptime>,
}

impl StoreRequests {
    /// Sends the request if that is due. Gives an answer or a final failure only once.
    pub fn ask(
        &mut self,
        job: &JobRef,
        subject: &Subject,
        action: impl FnOnce() -> StoreAction,
        effects: &mut Vec<Effect>,
        alarm: &mut Alarm,
    ) -> Progress {
        let request = self.requests.entry(subject.clone()).or_default();
        if let Some(end) = request.take_end() {
            self.keep_only(|other| other != subject);
            return end;
        }
        let is_save = matches!(subject, Subject::Save(_));
        let has_slot = !is_save || self.saves_in_flight < SAVES_AT_ONCE;
        if request.number_in_flight.is_none() && has_slot && alarm.due(request.retry_at) {
            self.last_number += 1;
            self.saves_in_flight += usize::from(is_save);
            request.number_in_flight = Some(self.last_number);
            request.sent = alarm.now.uptime;
            let request = StoreRequest { job: job.clone(), number: self.last_number, action: action() };
            effects.push(Effect::AskStore(Box::new(request)));
        }
        let has_failed_before = request.number_in_flight.is_some() && request.failure.is_some();
        if is_save && has_failed_before && alarm.due(request.sent + HEALTHY_AFTER) {
            request.failure = None;
        }
        Progress::Waiting(request.failure.clone())
    }

    pub fn try_of(&self, subject: &Subject) -> Try {
        match self.requests.get(subject) {
            Some(Request { number_in_flight: None, .. }) | None => Try::None,
            Some(Request { failures: 1.., failure: None, .. }) => Try::Recovered,
            Some(_) => Try::InFlight,
        }
    }

    /// Returns the subject, if the request has failed and will be repeated.
    pub fn answered(
        &mut self,
        number: u64,
        result: Result<StoreAnswer, StoreFailure>,
        now: Uptime,
    ) -> Option<&Subject> {
        let (subject, request) = self.requests.iter_mut().find(|(_, own)| own.number_in_flight == Some(number))?;
        request.number_in_flight = None;
        self.saves_in_flight -= usize::from(matches!(subject, Subject::Save(_)));
        let mut failure = match result {
            Ok(answer) => {
                request.answer = Some(answer);
                return None;
            }
            Err(failure) => failure,
        };
        if let StoreFailure::Gone(why) = &failure {
            if now.since(*request.gone_since.get_or_insert(now)) >= PATIENCE {
                failure = StoreFailure::Refused { reason: Reason::ArtifactUnavailable, detail: why.clone() };
            }
        } else {
            request.gone_since = None;
        }
        let is_repeated = !matches!(failure, StoreFailure::Refused { .. });
        request.failure = Some(failure);
        request.retry_at = now + backoff(FIRST_PAUSE, request.failures, MAX_PAUSE);
        request.failures = request.failures.saturating_add(1);
        is_repeated.then_some(subject)
    }

    pub fn last_failure(&self, subject: &Subject) -> Option<&StoreFailure> {
        self.requests.get(subject)?.failure.as_ref()
    }

    /// Forgets the saves of the tasks that an edit or a deletion has dropped.
    pub fn forget_saves_other_than(&mut self, status: &JobStatus) {
        if !self.requests.is_empty() {
            let unsaved: BTreeSet<&TaskId> = status.tasks_to_save().map(|task| &task.id).collect();
            self.keep_only(|subject| !matches!(subject, Subject::Save(task_id) if !unsaved.contains(task_id)));
        }
    }

    pub fn keep_only(&mut self, is_kept: impl Fn(&Subject) -> bool) {
        self.requests.retain(|subject, _| is_kept(subject));
        let in_flight = self.requests.iter().filter(|(_, request)| request.number_in_flight.is_some());
        self.saves_in_flight = in_flight.filter(|(subject, _)| matches!(subject, Subject::Save(_))).count();
        // Replace an emptied map: it keeps its last node, which adds up to megabytes over thousands of jobs.
        if self.requests.is_empty() {
            self.requests = BTreeMap::new();
        }
    }
}

impl Request {
    fn take_end(&mut self) -> Option<Progress> {
        if let Some(StoreFailure::Refused { reason, detail }) = &self.failure {
            return Some(Progress::Failed(Failure { reason: reason.clone(), detail: detail.clone() }));
        }
        self.answer.take().map(Progress::Answered)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use gpujob_core::model::digest::ContentDigest;
    use gpujob_core::model::time::{Moment, Now};

    /// Fails every try for ten minutes. Returns how many were made, and whether the request was given up.
    fn fail_with(failure: impl Fn(usize) -> StoreFailure) -> (usize, bool) {
        let (mut requests, mut effects) = (StoreRequests::default(), Vec::new());
        for second in 0..600 {
            let now = Now { uptime: Uptime(second * 1000), wall: Moment(0) };
            let action = || StoreAction::ReadLines(ContentDigest::of(b""));
            let subject = Subject::Lines { step: "a".into() };
            let progress = requests.ask(&JobRef::default(), &subject, action, &mut effects, &mut Alarm::new(now));
            if matches!(progress, Progress::Failed(_)) {
                return (effects.len(), true);
            }
            requests.answered(requests.last_number, Err(failure(effects.len())), now.uptime);
        }
        (effects.len(), false)
    }

    #[test]
    fn a_failure_is_forgotten_once_the_next_try_of_a_save_has_lasted() {
        let (mut requests, subject) = (StoreRequests::default(), Subject::Save("uid.a.1".into()));
        let ask = |requests: &mut StoreRequests, second: i64| {
            let mut alarm = Alarm::new(Now { uptime: Uptime(second * 1000), wall: Moment(0) });
            let action = || StoreAction::ReadLines(ContentDigest::of(b""));
            requests.ask(&JobRef::default(), &subject, action, &mut Vec::new(), &mut alarm);
            (requests.try_of(&subject), requests.last_failure(&subject).is_some())
        };
        assert!(ask(&mut requests, 0) == (Try::InFlight, false));
        requests.answered(1, Err(StoreFailure::Agent("silent".into())), Uptime(0));
        assert!(ask(&mut requests, 0) == (Try::None, true));
        assert!(ask(&mut requests, 1) == (Try::InFlight, true));
        assert!(ask(&mut requests, 61) == (Try::Recovered, false));
    }

    #[test]
    fn only_a_refusal_or_files_that_stay_gone_end_the_tries() {
        let (store, gone) = (|| StoreFailure::Store("full".into()), || StoreFailure::Gone("gone".into()));
        assert_eq!(fail_with(|_| store()), (43, false));
        assert_eq!(fail_with(|_| StoreFailure::Agent("silent".into())), (43, false));
        assert_eq!(fail_with(|tries| if tries % 2 == 0 { store() } else { gone() }), (43, false));
        assert_eq!(fail_with(|_| gone()), (8, true));
        assert_eq!(
            fail_with(|_| StoreFailure::Refused { reason: Reason::ArtifactMissing, detail: "".into() }),
            (1, true)
        );
    }
}
