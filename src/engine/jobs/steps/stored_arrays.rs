//! What an array asks of the store: its values before it begins, and the record of all its indexes before it succeeds.

use std::sync::Arc;

use super::{array, uses};
use crate::jobs::attempts::saves;
use crate::jobs::attempts::store_requests::{Progress, StoreRequests, Subject};
use crate::jobs::summary::step::{Failure, set_failed, set_phase, set_waiting};
use gpujob_core::api::{JobStatus, Reason, StepPhase};
use gpujob_core::engine_io::Effect;
use gpujob_core::model::ids::JobRef;
use gpujob_core::model::store_requests::{Gather, StoreAction, StoreAnswer};
use gpujob_core::model::time::Alarm;
use gpujob_core::plan::StepPlan;
use gpujob_core::plan::results::ArtifactName;

pub struct StoredArray<'a> {
    pub job: &'a JobRef,
    pub status: &'a mut JobStatus,
    pub position: usize,
    pub requests: &'a mut StoreRequests,
    pub effects: &'a mut Vec<Effect>,
}

impl StoredArray<'_> {
    /// Gives `None` if the step has to wait, or has failed.
    pub fn read_lines(self, source: &ArtifactName, alarm: &mut Alarm) -> Option<Arc<[String]>> {
        let subject = Subject::Lines { step: self.status.steps[self.position].name.clone() };
        let progress = match uses::digest_of(self.status, source) {
            Ok(digest) => self.requests.ask(self.job, &subject, || StoreAction::ReadLines(digest), self.effects, alarm),
            Err(failure) => Progress::Failed(failure),
        };
        let step = &mut self.status.steps[self.position];
        match progress {
            Progress::Answered(StoreAnswer::Lines(lines)) => return Some(lines),
            // A step with tasks has had good values, and the results of those tasks count.
            _ if step.has_tasks_under_way() => {}
            Progress::Failed(Failure { reason, detail }) => {
                let field = if reason == Reason::ExpressionFailed { "array.valuesFrom " } else { "" };
                set_failed(step, reason, &format!("{} cannot run: {field}{detail}", step.name), alarm.now.wall);
            }
            Progress::Waiting(Some(failure)) => {
                let detail = format!("waits for its values, which cannot be read: {}", failure.cause());
                set_waiting(step, Reason::StoreUnavailable, &detail);
            }
            Progress::Waiting(None) | Progress::Answered(_) => {
                set_waiting(step, Reason::WaitingForStep, "reads its values")
            }
        }
        None
    }

    /// Ends the step once its record is stored. All of its indexes must have ended.
    pub fn gather(self, plan: &StepPlan, alarm: &mut Alarm) {
        let (run, last_launch) = (self.status.run, self.status.launches);
        let step = &mut self.status.steps[self.position];
        let action = || {
            let is_whole = step.array_size == Some(step.completed_indexes.count());
            StoreAction::Gather(Gather {
                run,
                step: step.name.clone(),
                indexes: step.completed_indexes.clone(),
                last_launch,
                paths: plan.results().artifacts.clone(),
                cache_key: if is_whole { saves::key_to_publish(step) } else { None },
            })
        };
        let subject = Subject::Gather { step: plan.name.clone() };
        let state = match self.requests.ask(self.job, &subject, action, self.effects, alarm) {
            Progress::Answered(StoreAnswer::Saved { artifacts, .. }) => {
                saves::record_artifacts(step, &artifacts);
                return array::finish(step, alarm.now.wall);
            }
            Progress::Failed(Failure { reason, detail }) => {
                let fix = format!("gpujob retry --from {} runs them again", step.name);
                let message = format!("{}, but their results are lost: {detail}; {fix}", array::tally(step));
                return set_failed(step, reason, &message, alarm.now.wall);
            }
            Progress::Waiting(Some(failure)) => format!("cannot be gathered yet: {}", failure.cause()),
            Progress::Waiting(None) | Progress::Answered(_) => "are being gathered".into(),
        };
        let message = format!("{}; their results {state}", array::tally(step));
        set_phase(step, StepPhase::Running, Reason::SavingResults, &message);
    }
}
