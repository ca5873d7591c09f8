//! Has the output of each ended task archived, and withholds the acknowledgement of its end until then.
//!
//! That is all the memory it needs. An agent keeps a sandbox, and repeats the update, for as long as that is not
//! acknowledged. So after a crash the next leader hears of the task again. No job waits for any of this.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::time::Duration;

use super::io::{Call, Effect, Notice};
use crate::model::ids::{JobUid, TaskId, job_of_task};
use crate::model::task::LaunchedTask;
use crate::model::text;
use crate::model::time::{Alarm, Uptime, backoff, seconds};
use crate::model::wakeups::Wakeups;

const AT_ONCE: usize = 8;
const FIRST_PAUSE: Duration = seconds(2);
const MAX_PAUSE: Duration = seconds(120);
/// Draining an agent waits for acknowledgements too, so a store that stays away must not hold them for ever.
const PATIENCE: Duration = seconds(3600);

#[derive(Default)]
pub struct Archiver {
    /// Each is in exactly one of `ready` and `retries`, or else in flight.
    unarchived: BTreeMap<TaskId, Unarchived>,
    ready: Turns,
    retries: Wakeups<TaskId>,
    in_flight: usize,
    /// The jobs that have had an Event about the present trouble. One is enough for a whole array.
    warned: BTreeSet<JobUid>,
}

struct Unarchived {
    /// The id of the update that ended the task.
    uuid: Vec<u8>,
    known: Option<Box<LaunchedTask>>,
    /// It is set at the first failure, so every task has at least one try.
    give_up_at: Option<Uptime>,
    failures: u32,
    /// It is here once the result is stored.
    acknowledgement: Option<Call>,
}

impl Archiver {
    pub fn task_ended(&mut self, task_id: &TaskId, uuid: &[u8], known: Option<LaunchedTask>) {
        if self.unarchived.contains_key(task_id) {
            return;
        }
        let task = Unarchived {
            uuid: uuid.into(),
            known: known.map(Box::new),
            give_up_at: None,
            failures: 0,
            acknowledgement: None,
        };
        self.unarchived.insert(task_id.clone(), task);
        self.ready.push(task_id.clone());
    }

    pub fn archived(&mut self, task_id: &TaskId, result: Result<(), String>, effects: &mut Vec<Effect>, now: Uptime) {
        self.in_flight = self.in_flight.saturating_sub(1);
        let (Err(why), Some(task)) = (result, self.unarchived.get_mut(task_id)) else {
            return self.release(task_id, effects);
        };
        self.retries.set(task_id, Some(now + backoff(FIRST_PAUSE, task.failures, MAX_PAUSE)));
        task.failures += 1;
        task.give_up_at.get_or_insert(now + PATIENCE);
        match &task.known {
            Some(known) if self.warned.insert(known.job.uid.clone()) => {
                let title = known.label.title();
                let message =
                    text::line(&format!("the output of {title} is not archived, and is tried for an hour: {why}"));
                let notice = Notice { warning: true, reason: "OutputNotArchived".into(), message };
                effects.push(Effect::Notify { job: known.job.clone(), notice });
            }
            None if task.failures == 1 => {
                effects.push(Effect::Warn(format!("the output of task {task_id} is not archived yet: {why}")));
            }
            Some(_) | None => {}
        }
    }

    /// Takes out of a turn's effects the acknowledgements that have to wait, and adds the copies that can start.
    pub fn advance(&mut self, effects: &mut Vec<Effect>, alarm: &mut Alarm) {
        if self.unarchived.is_empty() {
            return;
        }
        effects.retain(|effect| !self.withhold(effect));
        for task_id in self.retries.take_due(alarm.now.uptime) {
            self.ready.push(task_id);
        }
        while self.in_flight < AT_ONCE
            && let Some(task_id) = self.ready.pop()
        {
            let Some(task) = self.unarchived.get(&task_id) else { continue };
            if task.give_up_at.is_some_and(|at| alarm.now.uptime >= at) {
                effects.push(Effect::Warn(format!("gave up on archiving the output of task {task_id}")));
                self.release(&task_id, effects);
            } else {
                self.in_flight += 1;
                effects.push(Effect::Archive { known: task.known.clone(), task_id });
            }
        }
        self.retries.set_alarm(alarm);
    }

    fn withhold(&mut self, effect: &Effect) -> bool {
        let Effect::Call(call @ Call::Acknowledge { task, uuid }) = effect else { return false };
        match self.unarchived.get_mut(&task.task_id) {
            Some(unarchived) if unarchived.uuid == *uuid => {
                unarchived.acknowledgement = Some(call.clone());
                true
            }
            Some(_) | None => false,
        }
    }

    fn release(&mut self, task_id: &TaskId, effects: &mut Vec<Effect>) {
        if let Some(acknowledgement) = self.unarchived.remove(task_id).and_then(|task| task.acknowledgement) {
            effects.push(Effect::Call(acknowledgement));
        }
        if self.unarchived.is_empty() {
            self.warned.clear();
        }
    }
}

/// A queue in which jobs take turns, so that one array's output does not keep every other job's waiting.
#[derive(Default)]
struct Turns {
    jobs: VecDeque<JobUid>,
    tasks: BTreeMap<JobUid, VecDeque<TaskId>>,
}

impl Turns {
    fn push(&mut self, task_id: TaskId) {
        let job: JobUid = job_of_task(&task_id).unwrap_or_default().into();
        let tasks = self.tasks.entry(job.clone()).or_default();
        if tasks.is_empty() {
            self.jobs.push_back(job);
        }
        tasks.push_back(task_id);
    }

    fn pop(&mut self) -> Option<TaskId> {
        let job = self.jobs.pop_front()?;
        let tasks = self.tasks.get_mut(&job)?;
        let task_id = tasks.pop_front();
        if tasks.is_empty() {
            self.tasks.remove(&job);
        } else {
            self.jobs.push_back(job);
        }
        task_id
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn jobs_take_turns() {
        let mut turns = Turns::default();
        for task_id in ["a.s.1", "a.s.2", "a.s.3", "b.s.1"] {
            turns.push(task_id.into());
        }
        assert_eq!(Vec::from_iter(std::iter::from_fn(|| turns.pop())), ["a.s.1", "b.s.1", "a.s.2", "a.s.3"]);
    }
}
