//! A master and its agents, as far as the engine's invariants depend on them.

use std::collections::{BTreeMap, VecDeque};
use std::sync::Arc;
use std::time::Duration;

use super::expected::Fate;
use super::paths::Path;
use gpujob_core::engine_io::{Call, Cause, Input, MesosState as State, TaskLaunch, Update, VolumeUse};
use gpujob_core::model::agent::AgentReport;
use gpujob_core::model::amounts::{Amounts, Capacity, PORTS, ResourceKind};
use gpujob_core::model::hidden::Hidden;
use gpujob_core::model::ids::{AgentId, OfferId, TaskAddress, TaskId, VolumeId};
use gpujob_core::model::matching::{Attribute, Attributes};
use gpujob_core::model::offer::{Offer, OfferedVolume, Piece, sum_pieces};
use gpujob_core::model::outputs::Output;
use gpujob_core::model::report::{Ending, Report, Sample};
use gpujob_core::model::time::{Moment, seconds};
use simulation::allocator::ports;

const VOLUME_SIZE: u64 = 10_000;

/// Is told what really happens on the agents, and decides what each task does.
pub trait Witness {
    /// Returns how the task will end if it is left alone, or `None` if it will not.
    fn started(&mut self, launch: &TaskLaunch, now: Moment) -> Option<Fate>;
    /// Whether the task ends before its start, since none of its Python environments fits its agent.
    fn lacks_platform(&mut self, _launch: &TaskLaunch) -> bool {
        false
    }
    /// A kill has reached a running task.
    fn killed(&mut self, task_id: &TaskId, now: Moment);
    fn ended(&mut self, task_id: &TaskId, fate: Fate);
    fn outputs_of(&self, task_id: &TaskId) -> BTreeMap<String, Output>;
    fn cut_off(&mut self, task_id: &TaskId);
    fn destroyed(&mut self, id: &VolumeId);
    fn reach(&mut self, path: Path);
}

#[derive(Default)]
pub struct Agent {
    total: Amounts,
    pub partitioned: bool,
    /// Each with the role that it is reserved to.
    pub volumes: BTreeMap<VolumeId, String>,
    /// By role.
    filters: BTreeMap<String, Filter>,
    /// Offers go to the roles in turn.
    offers_made: usize,
}

/// Withholds offers that have no more than was refused.
struct Filter {
    refused: Amounts,
    until: Moment,
}

struct OpenOffer {
    agent_id: AgentId,
    role: String,
    amounts: Amounts,
    made: Moment,
}

pub struct Task {
    address: TaskAddress,
    amounts: Amounts,
    ends: Option<(Moment, Fate)>,
    /// Only the oldest is sent, again and again until it is acknowledged.
    unacknowledged: VecDeque<Update>,
    resend_at: Moment,
    forwarded: State,
    /// False for a task under Mesos's command executor, which sends neither a report nor samples.
    sends_reports: bool,
    next_sample: Option<Moment>,
}

#[derive(Default)]
pub struct Mesos {
    pub agents: BTreeMap<AgentId, Agent>,
    pub tasks: BTreeMap<TaskId, Task>,
    pub roles: Vec<String>,
    offers: BTreeMap<OfferId, OpenOffer>,
    pub connected: bool,
    pub calls: VecDeque<Call>,
    pub events: VecDeque<Input>,
    pub suppressed: bool,
    pub attributes: Arc<Attributes>,
    serial: u64,
}

fn from_master(task: &TaskAddress, state: State, cause: Cause) -> Input {
    Input::Update(Update {
        task: task.clone(),
        state,
        cause,
        message: Hidden::default(),
        at: None,
        uuid: None,
        health: Default::default(),
        report: None,
    })
}

impl Agent {
    fn volumes_of(&self, role: &str) -> impl Iterator<Item = &VolumeId> {
        self.volumes.iter().filter(move |(_, owner)| *owner == role).map(|(id, _)| id)
    }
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
            health: Default::default(),
            report: None,
        });
    }

    fn end(&mut self, fate: Fate, now: Moment, audit: &mut impl Witness) {
        self.ends = None;
        audit.ended(&self.address.task_id, fate);
        let (state, message, ending) = match fate {
            Fate::Succeeded => (State::Finished, "Command exited with status 0", Ending::Exited { code: 0 }),
            Fate::Failed => (State::Failed, "Command exited with status 1", Ending::Exited { code: 1 }),
            Fate::Killed => {
                (State::Killed, "Command terminated with signal Terminated", Ending::Signalled { signal: 15 })
            }
            Fate::Lost => return self.report(State::Failed, Cause::ExecutorTerminated, "Executor terminated", now),
        };
        self.report(state, Cause::Command, message, now);
        if self.sends_reports {
            let mut report = Report { peak_memory_mib: Some(200), ..ending.into() };
            if fate == Fate::Succeeded {
                report.outputs = audit.outputs_of(&self.address.task_id);
            } else {
                report.log_tail = "it went wrong".into();
            }
            self.unacknowledged.back_mut().unwrap().report = Some(Hidden(Box::new(report)));
        }
    }
}

impl Mesos {
    pub fn new(agents: usize, roles: Vec<String>) -> Self {
        let total = Amounts::default()
            .with(ResourceKind::Cpu, 3000)
            .with(ResourceKind::Memory, 8_192_000)
            .with(ResourceKind::Gpu, 2000)
            .with(ResourceKind::Disk, 200_000);
        Self {
            agents: (0..agents)
                .map(|index| (format!("agent-{index}").into(), Agent { total, ..Agent::default() }))
                .collect(),
            roles,
            ..Self::default()
        }
    }

    fn emit(&mut self, event: Input) {
        self.events.extend(self.connected.then_some(event));
    }

    fn capacity(&self, agent_id: &AgentId) -> (Amounts, Amounts) {
        let agent = &self.agents[agent_id];
        let total =
            agent.total.minus(Amounts::default().with(ResourceKind::Disk, VOLUME_SIZE * agent.volumes.len() as u64));
        let running = self.tasks.values().filter(|task| task.ends.is_some() && task.address.agent_id == *agent_id);
        (total, running.fold(total, |free, task| free.minus(task.amounts)))
    }

    fn attributes_of(&self, agent_id: &AgentId) -> Arc<Attributes> {
        let mut attributes = Attributes::clone(&self.attributes);
        attributes.insert("hostname".into(), Attribute::Values(vec![agent_id.to_string()]));
        Arc::new(attributes)
    }

    pub fn report(&self) -> Vec<AgentReport> {
        let mut reports = Vec::new();
        for (id, agent) in self.agents.iter().filter(|(_, agent)| !agent.partitioned) {
            let (total, free) = self.capacity(id);
            let ports = BTreeMap::from([(PORTS.to_owned(), ports().amount)]);
            for role in &self.roles {
                reports.push(AgentReport {
                    agent_id: id.clone(),
                    role: role.clone(),
                    is_drained: false,
                    total: Capacity { amounts: total, custom: ports.clone() },
                    free: Capacity { amounts: free, custom: ports.clone() },
                    installed_gpus: total.gpus(),
                    attributes: self.attributes_of(id),
                    volumes: agent.volumes_of(role).cloned().collect(),
                });
            }
        }
        reports
    }

    pub fn tasks_on(&self, agent_id: &AgentId) -> impl Iterator<Item = &TaskId> {
        self.tasks.iter().filter(move |(_, task)| task.address.agent_id == *agent_id).map(|(task_id, _)| task_id)
    }

    pub fn can_read_sandbox(&self, task_id: &TaskId) -> bool {
        self.tasks.get(task_id).is_some_and(|task| !self.agents[&task.address.agent_id].partitioned)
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
        self.offers.clear();
    }

    pub fn tick(&mut self, now: Moment, audit: &mut impl Witness) {
        for task in self.tasks.values_mut() {
            if let Some((_, fate)) = task.ends.filter(|(at, _)| *at <= now) {
                task.end(fate, now, audit);
            }
            // Nothing repeats a sample that is lost.
            if task.next_sample.take_if(|at| *at <= now).is_some()
                && task.ends.is_some()
                && self.connected
                && !self.agents[&task.address.agent_id].partitioned
            {
                let sample = Sample { silent_millis: 0, peak_memory_mib: Some(100), gpu: None };
                self.events.push_back(Input::Sampled { task: task.address.clone(), sample });
            }
            let sends = task.resend_at <= now && !self.agents[&task.address.agent_id].partitioned;
            if let Some(update) = task.unacknowledged.front().filter(|_| sends) {
                (task.resend_at, task.forwarded) = (now + seconds(10), update.state);
                self.events.extend(self.connected.then(|| Input::Update(update.clone())));
            }
        }
        // An offer timeout, which also frees an offer whose answer was discarded.
        self.rescind_if(|offer| now.since(offer.made) > seconds(30));
        for id in self.agents.keys().cloned().collect::<Vec<_>>() {
            // Another framework may hold part of an agent for a moment, and then its resources come in two offers.
            if self.serial.is_multiple_of(5) && self.offers.is_empty() {
                self.allocate(&id, Amounts::default().with(ResourceKind::Cpu, 2500), now);
            }
            self.allocate(&id, Amounts::default(), now);
        }
    }

    /// What a task frees is offered even while an earlier offer of its agent is open.
    fn allocate(&mut self, agent_id: &AgentId, withheld: Amounts, now: Moment) {
        let (_, unused) = self.capacity(agent_id);
        let open: Vec<&OpenOffer> = self.offers.values().filter(|offer| offer.agent_id == *agent_id).collect();
        let free = open.iter().fold(unused.minus(withheld), |free, offer| free.minus(offer.amounts));
        let agent = self.agents.get_mut(agent_id).unwrap();
        if !self.connected || self.suppressed || agent.partitioned || !open.is_empty() && free[ResourceKind::Cpu] == 0 {
            return;
        }
        let is_filtered = |role: &&String| {
            agent.filters.get(*role).is_some_and(|filter| now < filter.until && filter.refused.covers(free))
        };
        let mut roles = self.roles.iter().cycle().skip(agent.offers_made).take(self.roles.len());
        let Some(role) = roles.find(|role| !is_filtered(role)).cloned() else { return };
        agent.offers_made += 1;
        self.serial += 1;
        let id = format!("offer-{}", self.serial);
        self.offers.insert(
            id.as_str().into(),
            OpenOffer { agent_id: agent_id.clone(), role: role.clone(), amounts: free, made: now },
        );
        let piece =
            |kind: ResourceKind| Piece { kind, amount: free[kind], reserved: false, origin: kind.name().into() };
        let volumes = agent
            .volumes_of(&role)
            .map(|id| OfferedVolume { id: id.clone(), is_volume: true, origin: Default::default() })
            .collect();
        let attributes = self.attributes_of(agent_id);
        let (agent_id, pieces) = (agent_id.to_owned(), ResourceKind::ALL.map(piece).into());
        self.emit(Input::Offers(vec![Offer {
            ids: vec![id.into()],
            host: agent_id.to_string(),
            agent_id,
            role,
            address: String::new(),
            ip: Some([10, 0, 0, 1].into()),
            pieces,
            volumes,
            custom_pieces: vec![ports()],
            attributes,
            maintenance: None,
            received: Default::default(),
        }]));
    }

    pub fn rescind(&mut self, agent_id: &AgentId) {
        self.rescind_if(|offer| offer.agent_id == *agent_id);
    }

    fn rescind_if(&mut self, is_rescinded: impl Fn(&OpenOffer) -> bool) {
        let rescinded: Vec<_> = self.offers.extract_if(.., |_, offer| is_rescinded(offer)).collect();
        for (offer_id, _) in rescinded {
            self.emit(Input::Rescinded { offer_id });
        }
    }

    pub fn partition(&mut self, agent_id: &AgentId, partitioned: bool, audit: &mut impl Witness) {
        if std::mem::replace(&mut self.agents.get_mut(agent_id).unwrap().partitioned, partitioned) == partitioned {
            return;
        }
        self.rescind(agent_id);
        for task in self.tasks.values_mut().filter(|task| task.address.agent_id == *agent_id) {
            audit.cut_off(&task.address.task_id);
            let latest = task.unacknowledged.back().map_or(task.forwarded, |update| update.state);
            let (state, cause) = if partitioned { (State::Unreachable, Cause::Other) } else { (latest, Cause::Echo) };
            self.events.extend(self.connected.then(|| from_master(&task.address, state, cause)));
            task.resend_at = Moment::default();
        }
    }

    pub fn reboot(&mut self, agent_id: &AgentId, now: Moment, audit: &mut impl Witness) {
        let running = self.tasks.values_mut().filter(|task| task.address.agent_id == *agent_id && task.ends.is_some());
        running.for_each(|task| task.end(Fate::Lost, now, audit));
    }

    pub fn receive(&mut self, call: Call, now: Moment, audit: &mut impl Witness, random: &mut fastrand::Rng) {
        match call {
            Call::Answer { offer_ids, launches, releases, refuse } => {
                let offers: Vec<OpenOffer> = offer_ids.iter().filter_map(|id| self.offers.remove(id)).collect();
                if launches.is_empty() && releases.is_empty() {
                    for offer in offers {
                        self.set_filter(&offer, offer.amounts, now + refuse);
                    }
                    return;
                }
                assert!(releases.is_empty() || self.suppressed, "a volume is destroyed while it can be offered again");
                if offers.len() < offer_ids.len() {
                    for launch in &launches {
                        self.emit(from_master(&launch.task, State::Dropped, Cause::InvalidOffers));
                    }
                    return;
                }
                for volume in &releases {
                    self.destroy(&offers[0].agent_id, &volume.id, audit);
                }
                let left = self.launch(&offers, &launches, now, audit, random);
                self.set_filter(&offers[0], left, now + refuse);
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
                        audit.killed(&task.task_id, now);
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
                self.agents.values_mut().for_each(|agent| agent.filters.clear());
            }
            Call::Suppress => self.suppressed = true,
        }
    }

    fn set_filter(&mut self, offer: &OpenOffer, refused: Amounts, until: Moment) {
        self.agents.get_mut(&offer.agent_id).unwrap().filters.insert(offer.role.clone(), Filter { refused, until });
    }

    /// Mesos ignores the request while a task uses the volume.
    fn destroy(&mut self, agent_id: &AgentId, id: &VolumeId, audit: &mut impl Witness) {
        if !self.tasks.iter().any(|(task_id, task)| task.ends.is_some() && task_id.starts_with(id.uid.as_str())) {
            audit.destroyed(id);
            self.agents.get_mut(agent_id).unwrap().volumes.remove(id);
        }
    }

    /// Returns what is left of the offers.
    fn launch(
        &mut self,
        offers: &[OpenOffer],
        launches: &[TaskLaunch],
        now: Moment,
        audit: &mut impl Witness,
        random: &mut fastrand::Rng,
    ) -> Amounts {
        let OpenOffer { agent_id, role, .. } = &offers[0];
        let can_merge = offers.iter().all(|offer| offer.agent_id == *agent_id && offer.role == *role);
        assert!(can_merge, "one ACCEPT names the offers of several agents or roles");
        let agent = self.agents.get_mut(agent_id).unwrap();
        let mut left = offers.iter().fold(Amounts::default(), |sum, offer| sum.plus(offer.amounts));
        for launch in launches {
            let mut spent = sum_pieces(&launch.pieces);
            match &launch.volume {
                Some(VolumeUse::New(id, disk)) => {
                    agent.volumes.insert(id.clone(), role.clone());
                    spent = spent.plus(sum_pieces([disk]));
                }
                Some(VolumeUse::Existing(volume)) => {
                    assert_eq!(agent.volumes.get(&volume.id), Some(role), "a volume that is not there");
                }
                None => {}
            }
            assert!(launch.task.agent_id == *agent_id && left.covers(spent), "an offer was overspent");
            left = left.minus(spent);
            self.tasks.insert(launch.task.task_id.clone(), start(launch, now, audit, random));
            if offers.len() > 1 {
                audit.reach(Path::LaunchOnMergedOffers);
            }
            if *role != self.roles[0] {
                audit.reach(Path::LaunchInSecondRole);
            }
        }
        left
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

fn start(launch: &TaskLaunch, now: Moment, audit: &mut impl Witness, random: &mut fastrand::Rng) -> Task {
    let lasts = if random.bool() { random.u64(..100) } else { random.u64(..15_000) };
    let lacks_platform = audit.lacks_platform(launch);
    let ends = match if lacks_platform { None } else { audit.started(launch, now) } {
        Some(fate) => (now + Duration::from_millis(lasts), fate),
        None => (Moment(i64::MAX), Fate::Lost),
    };
    let sends_reports = random.bool();
    let mut task = Task {
        address: launch.task.clone(),
        amounts: sum_pieces(&launch.pieces),
        ends: Some(ends),
        unacknowledged: VecDeque::new(),
        resend_at: now,
        forwarded: State::Starting,
        sends_reports,
        next_sample: sends_reports.then(|| now + seconds(2)),
    };
    if lacks_platform {
        task.ends = None;
        task.report(State::Failed, Cause::Command, "", now);
        task.unacknowledged[0].report = Some(Hidden(Box::new(Ending::OtherPlatform.into())));
        return task;
    }
    if !sends_reports {
        task.report(State::Starting, Cause::Command, "", now);
    } else if random.u8(..20) == 0 {
        // The agent cannot run the executor.
        task.end(Fate::Lost, now, audit);
        return task;
    }
    task.report(State::Running, Cause::Command, "", now);
    task
}
