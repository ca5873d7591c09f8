//! Destroys persistent volumes: those that their job has released, and after a while those whose job has vanished.
//!
//! A volume can be destroyed only in answer to an offer that contains it, and Mesos never says whether that worked.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use crate::readiness::Session;
use gpujob_core::engine_io::Effect;
use gpujob_core::model::agent::AgentReport;
use gpujob_core::model::history::LeakedVolumes;
use gpujob_core::model::ids::{AgentId, JobUid, VolumeId};
use gpujob_core::model::offer::{Offer, OfferedVolume};
use gpujob_core::model::time::{Alarm, Jump, Moment, Now, Uptime, seconds};

/// How long offers are requested to find a gone job's volume. An unknown owner is also looked up at most this often.
const SEARCH_TIME: Duration = seconds(60);
/// After each try to destroy a volume, offers are requested for this long, which spans several decline filters.
const SEARCH_TIME_AFTER_DESTROY: Duration = seconds(20);
/// Tries to destroy one volume are this far apart, because a master that refuses does so without an error.
const DESTROY_GAP: Duration = seconds(3);

/// A lookup lists a whole namespace, so owners are gathered for this long and looked up together.
const GATHER_TIME: Duration = seconds(2);
/// The master offers an agent to each of the framework's roles within this time.
const TIME_FOR_ALL_ROLES: Duration = seconds(30);
/// Both limits are safe: a forgotten release or leak only keeps a volume for longer.
const MAX_RELEASES_REMEMBERED: usize = 10_000;
const MAX_LEAKS_STORED: usize = 1000;

#[derive(Default)]
pub struct VolumeCollector {
    keep_leaked_for: Duration,
    /// Gone jobs whose volumes may be destroyed at once: the job released the volume, or `keep_leaked_for` has passed.
    released_owners: BTreeSet<JobUid>,
    /// When each job was found to have vanished without releasing its volume, as after a restore from a backup.
    leaked_since: BTreeMap<JobUid, Moment>,
    releasing: BTreeMap<JobUid, Release>,
    /// The jobs to look up, by namespace.
    owners_to_check: BTreeMap<String, BTreeSet<JobUid>>,
    next_check: Option<Uptime>,
    /// Gone jobs whose volumes are being searched for and destroyed. The values of this map and the next two are expiry
    /// times.
    gone_owners: BTreeMap<JobUid, Uptime>,
    checked_owners: BTreeMap<JobUid, Uptime>,
    recently_destroyed: BTreeMap<VolumeId, Uptime>,
}

/// What offers have shown of a volume since its job released it.
#[derive(Default)]
struct Release {
    /// The role to which the volume is reserved, if that is known.
    role: Option<String>,
    missing_since: Option<Uptime>,
}

impl Release {
    /// A volume is in every offer of its agent and role, so such an offer without the volume shows that it is gone. A
    /// mistake is harmless: the volume is still destroyed when it turns up.
    fn is_gone_by(&mut self, job: &JobUid, offer: &Offer, now: Uptime) -> bool {
        if offer.has_volume_of(job) {
            self.role = Some(offer.role.clone());
            return false;
        }
        match &self.role {
            Some(role) => *role == offer.role,
            None => now.since(*self.missing_since.get_or_insert(now)) >= TIME_FOR_ALL_ROLES,
        }
    }
}

impl VolumeCollector {
    pub fn new(keep_leaked_for: Duration) -> Self {
        Self { keep_leaked_for, ..Self::default() }
    }

    pub fn has_releases(&self) -> bool {
        !self.releasing.is_empty()
    }

    /// Returns whether the release is new. `roles` are the framework's roles.
    pub fn start_release(&mut self, job: &JobUid, roles: &[String]) -> bool {
        if self.releasing.contains_key(job) {
            return false;
        }
        let role = if let [only] = roles { Some(only.clone()) } else { None };
        self.releasing.insert(job.clone(), Release { role, missing_since: None });
        true
    }

    /// Ends the releases whose volume the offer shows to be gone, and returns their jobs. `agent_of` asks a job where its
    /// volume is.
    pub fn take_gone_by_offer<'a>(
        &mut self,
        offer: &Offer,
        agent_of: impl Fn(&JobUid) -> Option<&'a AgentId>,
        now: Uptime,
    ) -> Vec<JobUid> {
        let gone = self.releasing.extract_if(.., |job, release| {
            agent_of(job) == Some(&offer.agent_id) && release.is_gone_by(job, offer, now)
        });
        gone.map(|(job, _)| job).collect()
    }

    /// Ends the releases whose agent is listed without the volume, and returns their jobs.
    pub fn take_gone_by_list<'a>(
        &mut self,
        agents: &[AgentReport],
        agent_of: impl Fn(&JobUid) -> Option<&'a AgentId>,
    ) -> Vec<JobUid> {
        let listed: BTreeSet<&AgentId> = agents.iter().map(|agent| &agent.agent_id).collect();
        let owners: BTreeSet<&JobUid> = agents.iter().flat_map(|agent| &agent.volumes).map(|id| &id.uid).collect();
        let is_gone = |job: &JobUid| agent_of(job).is_some_and(|agent| listed.contains(agent)) && !owners.contains(job);
        self.releasing.extract_if(.., |job, _| is_gone(job)).map(|(job, _)| job).collect()
    }

    pub fn end_release(&mut self, job: &JobUid) {
        self.releasing.remove(job);
    }

    /// Queues a lookup of a job that has a volume and is not known here. The watch may lag, so only a live read shows
    /// that the job is gone.
    pub fn check_owner_soon(&mut self, id: &VolumeId, session: Option<&Session>, now: Uptime) {
        let is_checked = self.gone_owners.contains_key(&id.uid)
            || self.checked_owners.contains_key(&id.uid)
            || self.leaked_since.contains_key(&id.uid);
        if is_checked || !is_own(id, session) {
            return;
        }
        self.checked_owners.insert(id.uid.clone(), now + SEARCH_TIME);
        self.owners_to_check.entry(id.namespace.clone()).or_default().insert(id.uid.clone());
        self.next_check.get_or_insert(now + GATHER_TIME);
    }

    pub fn advance(&mut self, effects: &mut Vec<Effect>, alarm: &mut Alarm) {
        if self.next_check.take_if(|at| alarm.due(*at)).is_some() {
            for (namespace, uids) in std::mem::take(&mut self.owners_to_check) {
                effects.push(Effect::CheckOwners { namespace, uids });
            }
        }
        self.expire(alarm);
    }

    /// Notes that a job is gone, and that its stored status had released its volume.
    pub fn owner_released(&mut self, job: JobUid) {
        if self.released_owners.len() == MAX_RELEASES_REMEMBERED {
            self.released_owners.pop_first();
        }
        self.released_owners.insert(job);
    }

    /// Notes that a live read did not find the job. Unless the job had released its volume, that volume is now a leak.
    pub fn owner_gone(&mut self, job: JobUid, now: Now) {
        if self.released_owners.contains(&job) || self.keep_leaked_for.is_zero() {
            self.gone_owners.insert(job, now.uptime + SEARCH_TIME);
        } else {
            self.leaked_since.entry(job).or_insert(now.wall);
        }
    }

    /// Returns the leaks to store in the history, so that a new leader does not restart their waiting time.
    pub fn leaks(&self) -> LeakedVolumes {
        self.leaked_since.iter().take(MAX_LEAKS_STORED).map(|(job, since)| (job.clone(), since.0 / 1000)).collect()
    }

    pub fn adopt_leaks(&mut self, stored: &LeakedVolumes) {
        self.leaked_since.extend(stored.iter().map(|(job, since)| (job.clone(), Moment(since.saturating_mul(1000)))));
    }

    pub fn wall_clock_set(&mut self, jump: Jump) {
        for since in self.leaked_since.values_mut() {
            *since = since.after_jump(jump);
        }
    }

    /// Takes the volumes to destroy out of the offer. `has_given_up` asks a volume's job, and returns `None` if the job
    /// is gone.
    pub fn take_unwanted(
        &mut self,
        offer: &mut Offer,
        session: Option<&Session>,
        has_given_up: impl Fn(&JobUid) -> Option<bool>,
        now: Uptime,
    ) -> Vec<OfferedVolume> {
        let is_unwanted = |OfferedVolume { id, .. }: &mut OfferedVolume| {
            is_own(id, session)
                && !self.recently_destroyed.contains_key(id)
                && !self.leaked_since.contains_key(&id.uid)
                && has_given_up(&id.uid).unwrap_or(self.gone_owners.contains_key(&id.uid))
        };
        let unwanted: Vec<OfferedVolume> = offer.volumes.extract_if(.., is_unwanted).collect();
        for OfferedVolume { id, .. } in &unwanted {
            self.recently_destroyed.insert(id.clone(), now + DESTROY_GAP);
            // Keep searching, because Mesos ignores a destroy while an orphaned task still uses the volume.
            if let Some(until) = self.gone_owners.get_mut(&id.uid) {
                *until = now + SEARCH_TIME_AFTER_DESTROY;
            }
        }
        unwanted
    }

    fn expire(&mut self, alarm: &mut Alarm) {
        let overdue = self.leaked_since.extract_if(.., |_, since| alarm.due_by_wall(*since + self.keep_leaked_for));
        for (job, _) in overdue.collect::<Vec<_>>() {
            self.owner_released(job.clone());
            self.owner_gone(job, alarm.now);
        }
        self.gone_owners.retain(|_, until| !alarm.due(*until));
        self.checked_owners.retain(|_, until| !alarm.due(*until));
        self.recently_destroyed.retain(|_, until| *until > alarm.now.uptime);
    }

    pub fn needs_offers(&self) -> bool {
        self.has_releases() || !self.gone_owners.is_empty()
    }
}

/// Several installations can share a Mesos cluster, and none may touch another's volumes.
fn is_own(id: &VolumeId, session: Option<&Session>) -> bool {
    session.is_some_and(|session| id.installation == session.installation)
}
