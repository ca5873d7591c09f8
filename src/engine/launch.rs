//! Turns offers into launches: each is recorded in status first, and its offer is answered once that is stored.

use std::collections::BTreeSet;
use std::time::Duration;

use super::ids::{VolumeId, task_id};
use super::io::{Call, Effect, Hidden, TaskAddress, TaskLaunch, VolumeUse};
use super::job::{Context, Job};
use super::link::Session;
use super::market::REFUSE;
use super::outcome::Outcome;
use super::placement::{Demand, Site, choose};
use super::program::{self, Attempt};
use super::resources::{Amounts, Holding, Kind, Offer, Piece};
use super::supervision::Contact;
use super::time::{Alarm, Moment};
use super::{Engine, references, workspace};
use crate::api::{TaskRecord, WorkspaceState, WorkspaceStatus};

/// One agent's offers, and everything that they will be answered with. An offer can be answered only once.
pub struct Batch {
    left: Offer,
    launches: Vec<Planned>,
    releases: Vec<Holding>,
    /// A launch was withdrawn, so more is left over than `left` shows.
    thinned: bool,
}

struct Planned {
    uid: String,
    task: TaskAddress,
    pieces: Vec<Piece>,
    volume: Option<VolumeUse>,
}

impl Engine {
    /// Spends the offers at hand on the queue, oldest job first. A step that does not fit holds up no other.
    pub(super) fn place(&mut self, now: Moment) {
        let mut offers: Vec<Offer> = std::mem::take(&mut self.offers).into_values().collect();
        let Some(session) = self.link.session.as_ref().filter(|_| !offers.is_empty()) else { return };
        let mut planned: Vec<Vec<Planned>> = offers.iter().map(|_| Vec::new()).collect();
        let mut too_large = BTreeSet::<Amounts>::new();
        self.queue.retain(|(_, uid), waiting| {
            let demand = &waiting.demand;
            if too_large.contains(&demand.need) {
                return true;
            }
            let Some(index) = choose(demand, &offers, &self.fleet) else {
                too_large.extend((demand.site == Site::Anywhere).then_some(demand.need));
                return true;
            };
            self.fleet.taken(&offers[index].pool(), demand.need);
            let job = self.jobs.get_mut(uid);
            planned[index].extend(job.and_then(|job| job.record_launch(demand, &mut offers[index], session, now)));
            self.changed.insert(uid.clone());
            false
        });
        for (mut left, launches) in offers.into_iter().zip(planned) {
            let releases = self.take_releases(&mut left, now);
            self.batches.push(Batch { left, launches, releases, thinned: false });
        }
    }

    /// Answers every offer whose launches are all stored or withdrawn.
    pub(super) fn answer_offers(&mut self, now: Moment) {
        for mut batch in std::mem::take(&mut self.batches) {
            let is_wanted = |planned: &Planned| {
                self.jobs.get(&planned.uid).is_some_and(|job| job.unsent.contains(&planned.task.task_id))
            };
            batch.thinned |= batch.launches.extract_if(.., |planned| !is_wanted(planned)).count() > 0;
            let ready = batch
                .launches
                .iter()
                .map(|planned| self.jobs.get_mut(&planned.uid)?.launch(planned, &mut self.effects, now));
            // Every job is asked, not only those up to the first that is not ready, so that their reads run side by side.
            let Some(launches) = ready.collect::<Vec<_>>().into_iter().collect::<Option<Vec<_>>>() else {
                self.batches.push(batch);
                continue;
            };
            for Planned { uid, task, .. } in batch.launches {
                if let Some(job) = self.jobs.get_mut(&uid) {
                    job.unsent.remove(&task.task_id);
                    job.contacts.insert(task.task_id, Contact::launched(batch.left.ids.clone(), now));
                    job.lookup.forget();
                }
                self.changed.insert(uid);
            }
            // After a release, the next offer is the proof that it worked.
            let refuse = if batch.thinned || !batch.releases.is_empty() { Duration::ZERO } else { REFUSE };
            let offer_ids = batch.left.ids.clone();
            self.effects.push(Effect::Call(Call::Answer { offer_ids, launches, releases: batch.releases, refuse }));
            if !refuse.is_zero() {
                // Steps that joined the queue while this offer was held have not seen it.
                let usable = |offer: &Offer| self.queue.values().any(|waiting| waiting.demand.fits(offer, &self.fleet));
                let missed = batch.left.pieces.iter().any(|piece| piece.amount > 0) && usable(&batch.left);
                self.market.refuse(batch.left, now);
                if missed {
                    self.market.want(|_| true, now);
                }
            }
        }
    }

    /// One stale offer would fail the whole answer, so the others that it was merged with go back unused.
    pub(super) fn rescind(&mut self, offer_id: &String, now: Moment) {
        let pooled =
            self.offers.extract_if(.., |_, offer| offer.ids.contains(offer_id)).map(|(_, offer)| (offer, Vec::new()));
        let batched = self
            .batches
            .extract_if(.., |batch| batch.left.ids.contains(offer_id))
            .map(|batch| (batch.left, batch.launches));
        for (mut offer, launches) in pooled.chain(batched).collect::<Vec<_>>() {
            offer.ids.retain(|id| id != offer_id);
            if !offer.ids.is_empty() {
                self.effects.push(Effect::Call(Call::decline(offer.ids, Duration::ZERO)));
            }
            for planned in launches {
                self.with_job(&planned.uid, now, |job, context| job.withdraw(&planned.task.task_id, context));
            }
        }
    }

    /// Offers die with their connection.
    pub(super) fn drop_offers(&mut self, now: Moment) {
        self.offers.clear();
        for planned in std::mem::take(&mut self.batches).into_iter().flat_map(|batch| batch.launches) {
            self.with_job(&planned.uid, now, |job, context| job.withdraw(&planned.task.task_id, context));
        }
    }
}

impl Job {
    fn withdraw(&mut self, task_id: &str, context: &Context) {
        if self.unsent.contains(task_id) {
            self.end_task(task_id, Outcome::never_launched(), context.now, context);
        }
    }

    fn record_launch(&mut self, demand: &Demand, offer: &mut Offer, session: &Session, now: Moment) -> Option<Planned> {
        let (_, plan) = self.current()?;
        let prepares = workspace::folder_to_prepare(&plan, &self.status).is_some();
        self.status.launches = self.status.launches.checked_add(1)?;
        let volume = match (&demand.site, demand.volume_in(offer)) {
            (_, Some(holding)) => Some(VolumeUse::Existing(holding.clone())),
            (Site::NewVolume { size, .. }, None) => {
                let disk = offer.disk_for_volume(*size).and_then(|index| offer.pieces.get_mut(index))?;
                disk.amount -= size;
                let id = VolumeId {
                    installation: session.installation.clone(),
                    namespace: self.id.namespace.clone(),
                    uid: self.id.uid.clone(),
                    launch: self.status.launches,
                };
                Some(VolumeUse::New(id, Piece { amount: *size, ..disk.clone() }))
            }
            _ => None,
        };
        if let Some(workspace) = &plan.workspace {
            let id = volume.as_ref().map(|(VolumeUse::Existing(Holding { id, .. }) | VolumeUse::New(id, _))| id);
            let state = self.status.workspace_state().filter(|state| *state == WorkspaceState::Ready);
            self.status.workspace = Some(WorkspaceStatus {
                state: state.unwrap_or(WorkspaceState::Creating),
                path: workspace::path(workspace, self.status.run),
                volume_id: id.map(VolumeId::to_string),
                host: id.map(|_| offer.host.clone()),
                agent_id: id.map(|_| offer.agent_id.clone()),
            });
        }
        let id = task_id(&self.id.uid, &plan.name, self.status.launches);
        let (step, _) = self.current()?;
        step.attempts = step.attempts.saturating_add(u32::from(!prepares));
        (step.exit_code, step.log_tail) = (None, None);
        step.tasks = vec![TaskRecord {
            id: id.clone(),
            step: plan.name.clone(),
            attempt: if prepares { 0 } else { step.attempts },
            host: offer.host.clone(),
            agent_id: offer.agent_id.clone(),
            agent_address: offer.address.clone(),
            framework_id: session.framework_id.clone(),
            cpu_millis: demand.need[Kind::Cpu],
            memory_mib: demand.need[Kind::Memory] / 1000,
            gpus: (demand.need[Kind::Gpu] / 1000).try_into().unwrap_or(u32::MAX),
            launch_time: Some(now.stamp()),
            ..TaskRecord::default()
        }];
        self.unsent.insert(id.clone());
        // The step may have waited for days since its Secrets were last read.
        if !references::wanted(&plan).is_empty() {
            self.lookup.forget();
        }
        let task = TaskAddress { task_id: id, agent_id: offer.agent_id.clone() };
        Some(Planned { uid: self.id.uid.clone(), task, pieces: offer.take(demand.need), volume })
    }

    /// `None` until the launch is stored and its inputs are read.
    fn launch(&mut self, planned: &Planned, effects: &mut Vec<Effect>, now: Moment) -> Option<TaskLaunch> {
        let (_, plan) = self.current()?;
        let inputs = self.lookup.inputs(&self.id, &plan, effects, &mut Alarm::new(now))?;
        let task = self.record.stored.live_task(&planned.task.task_id)?;
        let program = match &plan.workspace {
            Some(super::spec::WorkspacePlan::Shared(folder)) if task.prepares_workspace() => {
                program::prepare_workspace(&plan, folder)
            }
            _ => {
                let given = Amounts::of(&planned.pieces);
                program::build(
                    &plan,
                    inputs,
                    &Attempt { job: self.id.clone(), number: task.attempt, run: self.status.run, given },
                )
            }
        };
        Some(TaskLaunch {
            task: planned.task.clone(),
            name: format!("{}/{}/{}", self.id.namespace, self.id.name, plan.name),
            pieces: planned.pieces.clone(),
            volume: planned.volume.clone(),
            program: Hidden(program),
        })
    }
}
