//! A master and its agents, as far as the engine's invariants depend on them.

use std::collections::{BTreeMap, VecDeque};
use std::sync::Arc;
use std::time::Duration;

use super::audit::{Audit, Fate};
use crate::engine::fleet::Stock;
use crate::engine::ids::VolumeId;
use crate::engine::io::{
    AgentReport, Call, Cause, Hidden, Input, MesosState as State, TaskAddress, TaskLaunch, Update, VolumeUse,
};
use crate::engine::matching::Attributes;
use crate::engine::resources::{Amounts, Extra, Holding, Kind, Offer, PORTS, Piece};
use crate::engine::time::{Moment, seconds};

const ROLE: &str = "gpujob";
const VOLUME_SIZE: u64 = 10_000;

#[derive(Default)]
pub struct Agent {
    total: Amounts,
    pub partitioned: bool,
    pub volumes: Vec<VolumeId>,
    offer: Option<(String, Amounts, Moment)>,
    filter: Option<(Amounts, Moment)>,
}

pub struct Task {
    address: TaskAddress,
    amounts: Amounts,
    ends: Option<(Moment, Fate)>,
    /// Only the oldest is sent, again and again until it is acknowledged.
    unacknowledged: VecDeque<Update>,
    resend_at: Moment,
    forwarded: State,
}

#[derive(Default)]
pub struct Mesos {
    pub agents: BTreeMap<String, Agent>,
    pub tasks: BTreeMap<String, Task>,
    pub connected: bool,
    pub calls: VecDeque<Call>,
    pub events: VecDeque<Input>,
    pub suppressed: bool,
    pub attributes: Arc<Attributes>,
    serial: u64,
}

fn from_master(task: &TaskAddress, state: State, cause: Cause) -> Input {
    Input::Update(Update { task: task.clone(), state, cause, message: Hidden::default(), at: None, uuid: None })
}

impl Task {
    fn report(&mut self, state: State, cause: Cause, message: &str, now: Moment) {
        let uuid = Some(format!("{state:?}").into_bytes());
        self.unacknowledged.push_back(Update {
            task: self.address.clone(),
            state,
            cause,
            message: Hidden(message.into()),
            at: Some(now),
            uuid,
        });
    }

    fn end(&mut self, fate: Fate, now: Moment, audit: &mut Audit) {
        self.ends = None;
        audit.ended(&self.address.task_id, fate);
        match fate {
            Fate::Succeeded => self.report(State::Finished, Cause::Command, "Command exited with status 0", now),
            Fate::Failed => self.report(State::Failed, Cause::Command, "Command exited with status 1", now),
            Fate::Killed => {
                self.report(State::Killed, Cause::Command, "Command terminated with signal Terminated", now)
            }
            Fate::Lost => self.report(State::Failed, Cause::Other, "Executor terminated", now),
        }
    }
}

impl Mesos {
    pub fn new(agents: usize) -> Self {
        let total = Amounts::default()
            .with(Kind::Cpu, 3000)
            .with(Kind::Memory, 8_192_000)
            .with(Kind::Gpu, 2000)
            .with(Kind::Disk, 200_000);
        Self {
            agents: (0..agents).map(|index| (format!("agent-{index}"), Agent { total, ..Agent::default() })).collect(),
            ..Self::default()
        }
    }

    fn emit(&mut self, event: Input) {
        self.events.extend(self.connected.then_some(event));
    }

    fn capacity(&self, agent_id: &str) -> (Amounts, Amounts) {
        let agent = &self.agents[agent_id];
        let total = agent.total.minus(Amounts::default().with(Kind::Disk, VOLUME_SIZE * agent.volumes.len() as u64));
        let running = self.tasks.values().filter(|task| task.ends.is_some() && task.address.agent_id == agent_id);
        (total, running.fold(total, |free, task| free.minus(task.amounts)))
    }

    pub fn report(&self) -> Vec<AgentReport> {
        let report = |(id, agent): (&String, &Agent)| {
            let (total, free) = self.capacity(id);
            let ([total, free], installed_gpus) =
                ([total, free].map(|amounts| Stock { amounts, ..Stock::default() }), total[Kind::Gpu]);
            let (attributes, volumes) = (self.attributes.clone(), agent.volumes.clone());
            AgentReport {
                pool: (id.clone(), ROLE.into()),
                is_drained: false,
                total,
                free,
                installed_gpus,
                attributes,
                volumes,
            }
        };
        self.agents.iter().filter(|(_, agent)| !agent.partitioned).map(report).collect()
    }

    pub fn connect(&mut self) {
        (self.connected, self.suppressed) = (true, false);
        self.events.push_back(Input::Connected { framework_id: "framework".into(), installation: "own".into() });
        self.tasks.values_mut().for_each(|task| task.resend_at = Moment::default());
    }

    pub fn disconnect(&mut self) {
        self.connected = false;
        self.calls.clear();
        self.events.clear();
        self.agents.values_mut().for_each(|agent| agent.offer = None);
    }

    pub fn tick(&mut self, now: Moment, audit: &mut Audit) {
        for task in self.tasks.values_mut() {
            if let Some((_, fate)) = task.ends.filter(|(at, _)| *at <= now) {
                task.end(fate, now, audit);
            }
            let sends = task.resend_at <= now && !self.agents[&task.address.agent_id].partitioned;
            if let Some(update) = task.unacknowledged.front().filter(|_| sends) {
                (task.resend_at, task.forwarded) = (now + seconds(10), update.state);
                self.events.extend(self.connected.then(|| Input::Update(update.clone())));
            }
        }
        for id in self.agents.keys().cloned().collect::<Vec<_>>() {
            // An offer timeout, which also frees an offer whose answer was discarded.
            if self.agents[&id].offer.as_ref().is_some_and(|(.., made)| now.since(*made) > seconds(30)) {
                self.rescind(&id);
            }
            self.allocate(&id, now);
        }
    }

    fn allocate(&mut self, agent_id: &str, now: Moment) {
        let (_, free) = self.capacity(agent_id);
        let agent = self.agents.get_mut(agent_id).unwrap();
        let filtered = agent.filter.is_some_and(|(refused, until)| now < until && refused.covers(free));
        if !self.connected || self.suppressed || agent.partitioned || agent.offer.is_some() || filtered {
            return;
        }
        self.serial += 1;
        let id = format!("offer-{}", self.serial);
        agent.offer = Some((id.clone(), free, now));
        let piece = |kind: Kind| Piece { kind, amount: free[kind], reserved: false, origin: kind.name().into() };
        let holdings = agent
            .volumes
            .iter()
            .map(|id| Holding { id: id.clone(), is_volume: true, origin: Default::default() })
            .collect();
        let (agent_id, pieces) = (agent_id.to_owned(), Kind::ALL.map(piece).into());
        self.emit(Input::Offers(vec![Offer {
            ids: vec![id],
            host: agent_id.clone(),
            agent_id,
            role: ROLE.into(),
            address: String::new(),
            pieces,
            holdings,
            extras: vec![Extra {
                name: PORTS.into(),
                amount: 1000,
                items: vec!["31000".into()],
                origin: Default::default(),
            }],
            attributes: self.attributes.clone(),
            maintenance: None,
            received: now,
        }]));
    }

    pub fn rescind(&mut self, agent_id: &str) {
        if let Some((offer_id, ..)) = self.agents.get_mut(agent_id).unwrap().offer.take() {
            self.emit(Input::Rescinded { offer_id });
        }
    }

    pub fn partition(&mut self, agent_id: &str, partitioned: bool, audit: &mut Audit) {
        if std::mem::replace(&mut self.agents.get_mut(agent_id).unwrap().partitioned, partitioned) == partitioned {
            return;
        }
        self.rescind(agent_id);
        for task in self.tasks.values_mut().filter(|task| task.address.agent_id == agent_id) {
            audit.cut_off(&task.address.task_id);
            let latest = task.unacknowledged.back().map_or(task.forwarded, |update| update.state);
            let (state, cause) = if partitioned { (State::Unreachable, Cause::Other) } else { (latest, Cause::Echo) };
            self.events.extend(self.connected.then(|| from_master(&task.address, state, cause)));
            task.resend_at = Moment::default();
        }
    }

    pub fn reboot(&mut self, agent_id: &str, now: Moment, audit: &mut Audit) {
        let running = self.tasks.values_mut().filter(|task| task.address.agent_id == agent_id && task.ends.is_some());
        running.for_each(|task| task.end(Fate::Lost, now, audit));
    }

    pub fn receive(&mut self, call: Call, now: Moment, audit: &mut Audit, random: &mut fastrand::Rng) {
        match call {
            Call::Answer { offer_ids, launches, releases, refuse } if offer_ids.len() > 1 => {
                assert!(launches.is_empty() && releases.is_empty(), "one ACCEPT names the offers of several agents");
                offer_ids.into_iter().for_each(|id| self.receive(Call::decline(vec![id], refuse), now, audit, random));
            }
            Call::Answer { offer_ids, launches, releases, refuse } => {
                assert!(releases.is_empty() || self.suppressed, "a volume is destroyed while it can be offered again");
                let found = self
                    .agents
                    .iter_mut()
                    .find(|(_, agent)| agent.offer.as_ref().is_some_and(|(id, ..)| offer_ids == [id.clone()]));
                let Some((agent_id, agent)) = found else {
                    return launches
                        .iter()
                        .for_each(|launch| self.emit(from_master(&launch.task, State::Dropped, Cause::InvalidOffers)));
                };
                let (_, mut left, _) = agent.offer.take().unwrap();
                let in_use = |id: &VolumeId| {
                    self.tasks.iter().any(|(task_id, task)| task.ends.is_some() && task_id.starts_with(&id.uid))
                };
                for holding in releases.into_iter().filter(|holding| !in_use(&holding.id)).collect::<Vec<_>>() {
                    audit.destroyed(&holding.id);
                    agent.volumes.retain(|id| *id != holding.id);
                }
                for launch in launches {
                    let mut spent = launch.pieces.clone();
                    match &launch.volume {
                        Some(VolumeUse::New(id, disk)) => {
                            agent.volumes.push(id.clone());
                            spent.push(disk.clone());
                        }
                        Some(VolumeUse::Existing(holding)) => {
                            assert!(agent.volumes.contains(&holding.id), "a volume that is not there")
                        }
                        None => {}
                    }
                    assert!(
                        launch.task.agent_id == *agent_id && left.covers(Amounts::of(&spent)),
                        "an offer was overspent"
                    );
                    left = left.minus(Amounts::of(&spent));
                    self.tasks.insert(launch.task.task_id.clone(), start(&launch, now, audit, random));
                }
                agent.filter = Some((left, now + refuse));
            }
            Call::Acknowledge { task, uuid } => {
                let Some(known) =
                    self.tasks.get_mut(&task.task_id).filter(|_| !self.agents[&task.agent_id].partitioned)
                else {
                    return;
                };
                let Some(update) = known.unacknowledged.pop_front_if(|update| update.uuid.as_ref() == Some(&uuid))
                else {
                    return;
                };
                known.resend_at = now;
                if update.state.is_terminal() {
                    self.tasks.remove(&task.task_id);
                }
            }
            Call::Kill { task } => {
                match self.tasks.get_mut(&task.task_id).filter(|_| !self.agents[&task.agent_id].partitioned) {
                    Some(Task { ends: Some(ends), .. }) if ends.1 != Fate::Killed => {
                        *ends = (now + Duration::from_millis(random.u64(..3000)), Fate::Killed)
                    }
                    Some(_) => {}
                    None => self.reconcile(&task),
                }
            }
            Call::Reconcile(mut tasks) => {
                if tasks.is_empty() {
                    tasks.extend(
                        self.tasks
                            .values()
                            .map(|task| task.address.clone())
                            .filter(|task| !self.agents[&task.agent_id].partitioned),
                    );
                }
                tasks.iter().for_each(|task| self.reconcile(task));
            }
            Call::Revive => {
                self.suppressed = false;
                self.agents.values_mut().for_each(|agent| agent.filter = None);
            }
            Call::Suppress => self.suppressed = true,
        }
    }

    fn reconcile(&mut self, task: &TaskAddress) {
        let (state, cause) = match self.tasks.get(&task.task_id) {
            _ if self.agents[&task.agent_id].partitioned => (State::Unreachable, Cause::NotKnown),
            Some(known) => (known.forwarded, Cause::Echo),
            None => (State::Gone, Cause::NotKnown),
        };
        self.emit(from_master(task, state, cause));
    }
}

fn start(launch: &TaskLaunch, now: Moment, audit: &mut Audit, random: &mut fastrand::Rng) -> Task {
    let lasts = if random.bool() { random.u64(..100) } else { random.u64(..15_000) };
    let mut task = Task {
        address: launch.task.clone(),
        amounts: Amounts::of(&launch.pieces),
        ends: Some((now + Duration::from_millis(lasts), audit.started(launch))),
        unacknowledged: VecDeque::new(),
        resend_at: now,
        forwarded: State::Starting,
    };
    task.report(State::Starting, Cause::Command, "", now);
    task.report(State::Running, Cause::Command, "", now);
    task
}
