//! Archives each ended task's output, and until then withholds the acknowledgement of the task's end.
//!
//! Nothing needs to be stored for this. Until an end is acknowledged, the agent keeps the sandbox and repeats the
//! update, so after a crash the next leader hears of the task again. No job waits for an archive.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::time::Duration;

use gpujob_core::api::TaskRecord;
use gpujob_core::engine_io::{Call, Effect, MesosState, Notice, Update};
use gpujob_core::model::ids::{AgentId, JobRef, JobUid, TaskAddress, TaskId};
use gpujob_core::model::task::LaunchedTask;
use gpujob_core::model::text;
use gpujob_core::model::time::{Alarm, Uptime, backoff, seconds};
use gpujob_core::model::wakeups::Wakeups;

/// Limits on copies in flight. No agent or namespace may take every slot, since a copy from a silent agent keeps its
/// slot until it times out.
const AT_ONCE: usize = 16;
const PER_NAMESPACE: usize = 8;
const PER_AGENT: usize = 4;
/// An agent whose last copy has failed gets one slot, and all such agents together get this many.
const FOR_FAILING_AGENTS: usize = 4;
const FIRST_PAUSE: Duration = seconds(2);
const MAX_PAUSE: Duration = seconds(120);
/// A copy is given up this long after its first failure. Otherwise a broken store would withhold acknowledgements for
/// ever, and an agent's drain waits for those.
const PATIENCE: Duration = seconds(3600);

#[derive(Default)]
pub struct Archiver {
    has_store: bool,
    /// Each of these tasks is in `ready`, in `retries` or in flight, and in only one of them.
    unarchived: BTreeMap<TaskId, Unarchived>,
    /// The tasks to copy, served round robin by namespace, then by job, then by agent.
    ready: RoundRobin<RoundRobin<RoundRobin<VecDeque<TaskId>>>>,
    retries: Wakeups<TaskId>,
    slots: Slots,
    /// The last search found no ready task with a free slot, and nothing has changed since.
    is_stalled: bool,
    /// The jobs that have had an Event about a failed copy. A job gets only one, since an array would send thousands.
    warned: BTreeSet<JobUid>,
}

struct Unarchived {
    source: Source,
    /// The id of the update that ended the task.
    uuid: Vec<u8>,
    known: Option<Box<LaunchedTask>>,
    has_failed: bool,
    /// Set at the first failure, so that every task gets at least one try.
    give_up_at: Option<Uptime>,
    failures: u32,
    /// The withheld acknowledgement. The job sends it once the task's result is stored.
    acknowledgement: Option<Call>,
}

impl Archiver {
    pub fn new(has_store: bool) -> Self {
        Self { has_store, ..Self::default() }
    }

    /// Queues a copy if the update is the agent's own report of the task's end. Only such a report has an id.
    pub fn task_updated(&mut self, update: &Update, job: Option<&JobRef>, record: Option<&TaskRecord>) {
        if self.has_store
            && update.state.is_terminal()
            && let Some(uuid) = &update.uuid
        {
            let known = job.zip(record).map(|(job, record)| LaunchedTask::of(job, record));
            let has_failed = update.state != MesosState::Finished;
            self.task_ended(&update.task, job.map(|job| job.namespace.as_str()), uuid, known, has_failed);
        }
    }

    /// The tasks whose namespace is not known count as one namespace.
    fn task_ended(
        &mut self,
        address: &TaskAddress,
        namespace: Option<&str>,
        uuid: &[u8],
        known: Option<LaunchedTask>,
        has_failed: bool,
    ) {
        let task_id = &address.task_id;
        if self.unarchived.contains_key(task_id) {
            return;
        }
        let task = Unarchived {
            source: Source { namespace: namespace.unwrap_or_default().into(), agent: address.agent_id.clone() },
            uuid: uuid.into(),
            known: known.map(Box::new),
            has_failed,
            give_up_at: None,
            failures: 0,
            acknowledgement: None,
        };
        self.unarchived.insert(task_id.clone(), task);
        self.make_ready(task_id.clone());
    }

    fn make_ready(&mut self, task_id: TaskId) {
        let Some(Unarchived { source, .. }) = self.unarchived.get(&task_id) else { return };
        let job = task_id.job().unwrap_or_default();
        self.ready.of(&source.namespace).of(job).of(&source.agent).push_back(task_id);
        self.is_stalled = false;
    }

    fn next_with_slot(&mut self) -> Option<TaskId> {
        if self.is_stalled || self.slots.in_flight.len() >= AT_ONCE {
            return None;
        }
        let slots = &self.slots;
        let next = self.ready.take(|namespace, jobs| {
            if !slots.namespace_has_room(namespace) {
                return None;
            }
            jobs.take(|_, agents| agents.take(|agent, tasks| tasks.pop_front_if(|_| slots.agent_has_room(agent))))
        });
        self.is_stalled = next.is_none();
        next
    }

    pub fn archived(&mut self, task_id: &TaskId, result: Result<(), String>, effects: &mut Vec<Effect>, now: Uptime) {
        self.slots.free(task_id, result.is_ok());
        self.is_stalled = false;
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
            self.make_ready(task_id);
        }
        while let Some(task_id) = self.next_with_slot() {
            let Some(task) = self.unarchived.get(&task_id) else { continue };
            if task.give_up_at.is_some_and(|at| alarm.now.uptime >= at) {
                effects.push(Effect::Warn(format!("gave up on archiving the output of task {task_id}")));
                self.release(&task_id, effects);
            } else {
                self.slots.in_flight.insert(task_id.clone(), task.source.clone());
                effects.push(Effect::Archive { known: task.known.clone(), has_failed: task.has_failed, task_id });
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
            self.slots.failing_agents.clear();
        }
    }
}

#[derive(Clone)]
struct Source {
    namespace: String,
    agent: AgentId,
}

#[derive(Default)]
struct Slots {
    in_flight: BTreeMap<TaskId, Source>,
    failing_agents: BTreeSet<AgentId>,
}

impl Slots {
    fn count(&self, is_counted: impl Fn(&Source) -> bool) -> usize {
        self.in_flight.values().filter(|source| is_counted(source)).count()
    }

    fn namespace_has_room(&self, namespace: &str) -> bool {
        self.count(|source| source.namespace == namespace) < PER_NAMESPACE
    }

    fn agent_has_room(&self, agent: &str) -> bool {
        let copies = self.count(|source| source.agent == agent);
        if !self.failing_agents.contains(agent) {
            return copies < PER_AGENT;
        }
        copies == 0 && self.count(|source| self.failing_agents.contains(&source.agent)) < FOR_FAILING_AGENTS
    }

    fn free(&mut self, task_id: &TaskId, has_succeeded: bool) {
        let Some(Source { agent, .. }) = self.in_flight.remove(task_id) else { return };
        if has_succeeded {
            self.failing_agents.remove(&agent);
        } else {
            self.failing_agents.insert(agent);
        }
    }
}

trait Queue: Default {
    fn is_empty(&self) -> bool;
}

impl Queue for VecDeque<TaskId> {
    fn is_empty(&self) -> bool {
        self.front().is_none()
    }
}

/// Named queues that are served in rotation, so that one array's output does not keep all other output waiting.
#[derive(Default)]
struct RoundRobin<Q> {
    order: VecDeque<String>,
    queues: BTreeMap<String, Q>,
}

impl<Q: Queue> Queue for RoundRobin<Q> {
    fn is_empty(&self) -> bool {
        self.order.is_empty()
    }
}

impl<Q: Queue> RoundRobin<Q> {
    /// Returns the named queue. The caller must add to it, because `order` may list only queues that are not empty.
    fn of(&mut self, name: &str) -> &mut Q {
        self.queues.entry(name.into()).or_insert_with(|| {
            self.order.push_back(name.into());
            Q::default()
        })
    }

    /// Asks the queues in order. The first queue that gives a task moves to the back.
    fn take(&mut self, mut take_from: impl FnMut(&str, &mut Q) -> Option<TaskId>) -> Option<TaskId> {
        let (position, task_id) = self
            .order
            .iter()
            .enumerate()
            .find_map(|(position, name)| Some((position, take_from(name, self.queues.get_mut(name)?)?)))?;
        let name = self.order.remove(position)?;
        if self.queues.get(&name).is_none_or(Q::is_empty) {
            self.queues.remove(&name);
        } else {
            self.order.push_back(name);
        }
        Some(task_id)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use gpujob_core::model::time::{Moment, Now};

    /// Each task's id is `JOB.AGENT.NUMBER`, and a job's namespace is its first letter.
    fn end_tasks(archiver: &mut Archiver, job: &str, agent: &str, count: usize) {
        for number in 0..count {
            let address = TaskAddress { task_id: format!("{job}.{agent}.{number}").into(), agent_id: agent.into() };
            archiver.task_ended(&address, Some(&job[..1]), &[], None, false);
        }
    }

    fn start_copies(archiver: &mut Archiver) -> Vec<TaskId> {
        let mut effects = Vec::new();
        archiver.advance(&mut effects, &mut Alarm::new(Now { uptime: Uptime(0), wall: Moment(0) }));
        let task_of = |effect| if let Effect::Archive { task_id, .. } = effect { Some(task_id) } else { None };
        effects.into_iter().filter_map(task_of).collect()
    }

    /// Copies from agents whose names start with `dead` never end. Returns the others, in the order of their starts.
    fn archive_what_answers(archiver: &mut Archiver) -> Vec<TaskId> {
        let mut archived = Vec::new();
        loop {
            let started: Vec<TaskId> = start_copies(archiver).into_iter().filter(|id| !id.contains(".dead")).collect();
            if started.is_empty() {
                return archived;
            }
            for task_id in started {
                archiver.archived(&task_id, Ok(()), &mut Vec::new(), Uptime(0));
                archived.push(task_id);
            }
        }
    }

    #[test]
    fn namespaces_and_their_jobs_take_turns() {
        let mut archiver = Archiver::default();
        for (job, count) in [("a1", 2), ("a2", 1), ("b", 1)] {
            end_tasks(&mut archiver, job, "x", count);
        }
        assert_eq!(archive_what_answers(&mut archiver), ["a1.x.0", "b.x.0", "a2.x.0", "a1.x.1"]);
    }

    #[test]
    fn neither_a_silent_agent_nor_a_namespace_on_many_takes_every_slot() {
        let one_agent = vec![("a", "dead".to_owned()), ("b", "dead".into()), ("c", "dead".into())];
        let one_namespace = (0..20).map(|number| ("a", format!("dead{number}"))).collect();
        for stuck in [one_agent, one_namespace] {
            let mut archiver = Archiver::default();
            stuck.iter().for_each(|(job, agent)| end_tasks(&mut archiver, job, agent, 100));
            start_copies(&mut archiver);
            end_tasks(&mut archiver, "b2", "alive", 200);
            assert_eq!(archive_what_answers(&mut archiver).len(), 200);
        }
    }

    #[test]
    fn agents_that_have_failed_share_a_few_slots_however_many_namespaces_they_ran() {
        let mut archiver = Archiver::default();
        for (number, job) in ["a", "b", "c", "d", "e", "f"].into_iter().enumerate() {
            end_tasks(&mut archiver, job, &format!("dead{number}"), 100);
        }
        for task_id in start_copies(&mut archiver) {
            archiver.archived(&task_id, Err("no answer".into()), &mut Vec::new(), Uptime(0));
        }
        assert_eq!(start_copies(&mut archiver).len(), FOR_FAILING_AGENTS);
        end_tasks(&mut archiver, "a2", "alive", 200);
        assert_eq!(archive_what_answers(&mut archiver).len(), 200);
    }
}
