//! Keeps the replicas of one GpuService running and published. A replica is a GpuJob, and is never edited.

mod backoff;
mod publisher;
mod replica;
mod report;
mod rollout;

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Duration;

use self::backoff::Backoff;
use self::publisher::Publisher;
use self::replica::Replica;
use self::report::{Report, with_verdict};
use self::rollout::Stage;
use super::registry::{Fault, JobOwner, REPEAT_PERIOD, STALLED};
use crate::interface::JobView;
use gpujob_core::api::{Reason, ServiceStatus};
use gpujob_core::engine_io::Effect;
use gpujob_core::model::ids::{JobRef, JobUid, TaskId};
use gpujob_core::model::objects::{OwnerKind, ServiceObject};
use gpujob_core::model::publication::{Publication, Slice};
use gpujob_core::model::text;
use gpujob_core::model::time::{Alarm, Moment, Uptime, seconds};
use gpujob_core::plan::policy::Policy;
use gpujob_core::plan::service::ServicePlan;

/// Passes are at least this far apart, because a pass looks at every replica.
const PASS_GAP: Duration = Duration::from_millis(250);
/// A request to the API server has landed or is lost after this long.
const LONGEST_REQUEST: Duration = seconds(10);
const CREATIONS_AT_ONCE: usize = 20;
/// A replica is stopped after this long even if its endpoints cannot be withdrawn, since it holds GPUs.
const LONGEST_WITHDRAWAL: Duration = seconds(60);

pub struct Service {
    object: ServiceObject,
    /// The error says why the spec cannot be read.
    plan: Result<Arc<ServicePlan>, String>,
    pub(super) publisher: Publisher,
    backoff: Backoff,
    ready_since: BTreeMap<TaskId, Moment>,
    unready_since: BTreeMap<TaskId, Moment>,
    retired: BTreeMap<JobUid, Retirement>,
    /// The names of the jobs that have been asked for and not seen yet. Asking again for the same name is harmless.
    creating: BTreeSet<String>,
    /// The requested jobs of an earlier template that may still appear, and until when to wait for each.
    abandoned: BTreeMap<String, Uptime>,
    refusal: Option<Refusal>,
    /// The reason of the last fault for which an Event was sent.
    announced: Option<String>,
    last_pass: Option<Uptime>,
}

struct Retirement {
    since: Uptime,
    /// When the replica was first known to be in neither the EndpointSlices nor the stored status.
    withdrawn: Option<Uptime>,
}

struct Refusal {
    why: String,
    since: Uptime,
}

fn plan_of(object: &ServiceObject, policy: &Policy) -> Result<Arc<ServicePlan>, String> {
    Ok(Arc::new(ServicePlan::new(object.spec.as_ref()?, &object.id, policy)))
}

fn stalled_reason(status: &ServiceStatus) -> Option<&String> {
    status.conditions.iter().find(|condition| condition.type_ == STALLED).map(|condition| &condition.reason)
}

/// Gives `None` to leave the Service's ports as they are. New port names wait until a new replica is available, because
/// a Service finds ports by name and would lose the old replicas.
fn ports_to_publish(plan: &ServicePlan, replicas: &[Replica]) -> Option<BTreeMap<String, u16>> {
    let ports = &plan.template.as_ref().ok()?.service_ports;
    let has_other_names = |slice: Slice| !slice.ports.keys().eq(ports.keys());
    let would_cut_off = replicas.iter().filter_map(Replica::slice).any(has_other_names);
    let has_successor = replicas.iter().any(|replica| replica.is_current && replica.stage == Stage::Available);
    if would_cut_off && !has_successor { None } else { Some(ports.clone()) }
}

impl JobOwner for Service {
    const KIND: OwnerKind = OwnerKind::GpuService;
    type Object = ServiceObject;

    fn uid_of(object: &ServiceObject) -> &JobUid {
        &object.id.uid
    }

    fn new(object: ServiceObject, policy: &Policy, _: Moment) -> Self {
        let endpoints = object.status.endpoints.iter();
        Self {
            plan: plan_of(&object, policy),
            publisher: Publisher::default(),
            backoff: Backoff::new(&object.status.restarts),
            ready_since: endpoints
                .filter_map(|own| Some((own.task.clone(), own.ready_time.as_ref()?.into())))
                .collect(),
            unready_since: BTreeMap::new(),
            retired: BTreeMap::new(),
            creating: BTreeSet::new(),
            abandoned: BTreeMap::new(),
            refusal: None,
            announced: stalled_reason(&object.status).cloned(),
            last_pass: None,
            object,
        }
    }

    fn update(&mut self, object: ServiceObject, policy: &Policy, _: Moment) {
        if object.generation != self.object.generation {
            self.plan = plan_of(&object, policy);
            // Forget the refusal, which was about the old template.
            self.refusal = None;
        }
        self.object = object;
    }

    fn earliest_pass(&self) -> Uptime {
        self.last_pass.map_or(Uptime::default(), |last| last + PASS_GAP)
    }

    fn id(&self) -> &JobRef {
        &self.object.id
    }

    fn own_job_changed(&mut self, job: &JobView, _: Moment) {
        if self.creating.remove(&job.id.name) {
            self.refusal = None;
        }
    }

    fn creation_refused(&mut self, why: String, now: Uptime) {
        let since = self.refusal.as_ref().map_or(now, |earlier| earlier.since);
        self.refusal = Some(Refusal { why, since });
    }

    fn needs_pass(&self, _: &mut Alarm) -> bool {
        !self.object.deleted
    }

    fn run_pass(&mut self, mut jobs: Vec<JobView>, effects: &mut Vec<Effect>, alarm: &mut Alarm) {
        let effects_before = effects.len();
        jobs.sort_by_key(|job| (job.id.name.len(), &job.id.name));
        let status = match self.plan.clone() {
            Ok(plan) => self.follow_plan(&plan, &jobs, effects, alarm),
            Err(problem) => {
                with_verdict(self.object.status.clone(), &self.object, &Reason::InvalidSpec, &problem, alarm.now.wall)
            }
        };
        self.report(status, effects);
        self.last_pass = Some(alarm.now.uptime);
        if effects.len() > effects_before {
            alarm.set(alarm.now.uptime + REPEAT_PERIOD);
        }
    }
}

impl Service {
    fn follow_plan(
        &mut self,
        plan: &ServicePlan,
        jobs: &[JobView],
        effects: &mut Vec<Effect>,
        alarm: &mut Alarm,
    ) -> ServiceStatus {
        let mut replicas = self.replicas(plan, jobs, alarm);
        self.time_unready(&mut replicas, alarm.now.wall);
        self.retire(plan, &mut replicas, effects, alarm);
        self.stop_retired(plan, &replicas, effects, alarm);
        self.create(plan, &replicas, effects, alarm);
        let publication = Publication {
            ports: ports_to_publish(plan, &replicas),
            slices: replicas.iter().filter_map(|replica| Some((replica.name().into(), replica.slice()?))).collect(),
        };
        self.publisher.publish(&self.object.id, publication, effects, alarm);

        let names: BTreeSet<&str> = replicas.iter().map(Replica::name).collect();
        self.backoff.forget(&replicas, |name| names.contains(name) || self.creating.contains(name), alarm);
        let fault = self.fault(plan, alarm);
        Report { object: &self.object, plan, replicas: &replicas, backoff: &self.backoff }.status(fault, alarm)
    }

    fn replicas<'a>(&mut self, plan: &ServicePlan, jobs: &[JobView<'a>], alarm: &mut Alarm) -> Vec<Replica<'a>> {
        let ready_before = std::mem::take(&mut self.ready_since);
        let published: BTreeSet<&TaskId> =
            self.object.status.endpoints.iter().filter(|own| own.published).map(|own| &own.task).collect();
        let mut replicas = Vec::new();
        for job in jobs {
            // An invalid template replaces nothing.
            let is_current = plan.template.as_ref().map_or(true, |own| job.id.name.starts_with(&own.name_prefix));
            let mut replica = Replica::new(*job, is_current, self.retired.contains_key(&job.id.uid));
            if let Some(task) = replica.serving_task().filter(|_| replica.is_serving()) {
                let since = ready_before.get(&task.id).copied().unwrap_or(alarm.now.wall).min(alarm.now.wall);
                self.ready_since.insert(task.id.clone(), since);
                replica.ready_since = Some(since);
                // A new leader relies on the stored status until its own first publication.
                replica.is_published = replica.slice().is_some_and(|slice| {
                    self.publisher.has_published(replica.name(), &slice).unwrap_or(published.contains(&task.id))
                });
                if alarm.due_by_wall(since + plan.min_ready) && (replica.is_published || replica.slice().is_none()) {
                    replica.stage = Stage::Available;
                }
            }
            replicas.push(replica);
        }
        replicas
    }

    /// Notes since when each replica has been unready. Status lacks that time, so a new leader counts from now. If an
    /// unready replica has already stalled the service, the leader counts from the task's start, to keep the stall.
    fn time_unready(&mut self, replicas: &mut [Replica], now: Moment) {
        let before = std::mem::take(&mut self.unready_since);
        let takes_over_stall = self.last_pass.is_none() && self.announced == Some(Reason::ReplicaNotReady.to_string());
        for replica in replicas.iter_mut().filter(|replica| replica.stage == Stage::Unready) {
            let Some(task) = replica.serving_task() else { continue };
            let first_seen = task.start_time.as_ref().filter(|_| takes_over_stall).map_or(now, Moment::from);
            let since = before.get(&task.id).copied().unwrap_or(first_seen).min(now);
            self.unready_since.insert(task.id.clone(), since);
            replica.unready_since = Some(since);
        }
    }

    /// Marks surplus, outdated and ended replicas as leaving, which takes them out of the endpoints.
    fn retire(&mut self, plan: &ServicePlan, replicas: &mut [Replica], effects: &mut Vec<Effect>, alarm: &mut Alarm) {
        let mut staying: Vec<&mut Replica> = replicas.iter_mut().filter(|replica| !replica.is_leaving).collect();
        let standings: Vec<_> = staying.iter().map(|replica| replica.standing()).collect();
        for position in rollout::to_retire(&standings, plan.bounds) {
            staying[position].is_leaving = true;
        }
        for replica in staying {
            let can_be_replaced = !replica.is_leaving && replica.is_current && plan.template.is_ok();
            if can_be_replaced && self.backoff.is_due(replica, alarm) {
                replica.is_leaving = true;
                let message =
                    text::line(&format!("{} has ended, and is replaced: {}", replica.name(), replica.message()));
                effects.push(self.warning("ReplicaEnded", message));
            }
            if replica.is_leaving {
                let retirement = Retirement { since: alarm.now.uptime, withdrawn: None };
                self.retired.insert(replica.job.id.uid.clone(), retirement);
            }
        }
    }

    /// Deletes each retired replica once clients have had the time to notice that it is withdrawn.
    fn stop_retired(&mut self, plan: &ServicePlan, replicas: &[Replica], effects: &mut Vec<Effect>, alarm: &mut Alarm) {
        let mut before = std::mem::take(&mut self.retired);
        let listed: BTreeSet<&str> =
            self.object.status.endpoints.iter().map(|endpoint| endpoint.job.as_str()).collect();
        for replica in replicas.iter().filter(|replica| !replica.job.is_deleted) {
            let Some(mut retirement) = before.remove(&replica.job.id.uid) else { continue };
            let is_withdrawn = self.publisher.has_withdrawn(replica.name()) && !listed.contains(replica.name());
            if is_withdrawn || alarm.due(retirement.since + LONGEST_WITHDRAWAL) {
                retirement.withdrawn.get_or_insert(alarm.now.uptime);
            } else if listed.contains(replica.name()) {
                // A status write that was under way has listed the replica again.
                retirement.withdrawn = None;
            }
            let may_have_clients = replica.stage > Stage::NotRunning;
            if !may_have_clients || retirement.withdrawn.is_some_and(|time| alarm.due(time + plan.stop_delay)) {
                effects.push(replica.job.deletion());
            }
            self.retired.insert(replica.job.id.uid.clone(), retirement);
        }
    }

    fn create(&mut self, plan: &ServicePlan, replicas: &[Replica], effects: &mut Vec<Effect>, alarm: &mut Alarm) {
        let Ok(template) = &plan.template else { return self.creating.clear() };
        let taken: BTreeSet<&str> = replicas.iter().map(Replica::name).collect();
        for name in self.creating.extract_if(.., |name| !name.starts_with(&template.name_prefix)) {
            self.abandoned.insert(name, alarm.now.uptime + LONGEST_REQUEST);
        }
        self.abandoned.retain(|name, until| !taken.contains(name.as_str()) && !alarm.due(*until));

        let current = replicas.iter().filter(|replica| replica.is_current && !replica.is_leaving).count();
        let wanted = rollout::to_create(current, replicas.len() + self.abandoned.len(), plan.bounds);
        while self.creating.len() > wanted {
            self.creating.pop_last();
        }
        // Wait until a replaced replica is gone, so that the new replica gets the same name and back-off.
        let being_replaced = replicas.iter().filter(|replica| replica.is_current && replica.is_leaving).count();
        let names = (0..).map(|number: usize| format!("{}{number}", template.name_prefix));
        for name in names.filter(|name| !taken.contains(name.as_str())) {
            let room = wanted.min(plan.bounds.replicas.saturating_sub(current + being_replaced));
            if self.creating.len() >= room.min(CREATIONS_AT_ONCE) {
                break;
            }
            self.creating.insert(name);
        }
        if self.creating.is_empty() {
            self.refusal = None;
        }
        for name in &self.creating {
            effects.push(Effect::CreateJob {
                owner: self.as_owner(),
                name: name.clone(),
                template: template.job.clone(),
            });
        }
    }

    fn fault(&self, plan: &ServicePlan, alarm: &mut Alarm) -> Option<Fault> {
        if let Err(problem) = &plan.template {
            return Some(Fault { reason: Reason::InvalidSpec, message: problem.to_string() });
        }
        // Report only a refusal that lasts. A repeated creation is also refused when the job exists and the watch lags.
        if let Some(refusal) = self.refusal.as_ref().filter(|refusal| alarm.due(refusal.since + REPEAT_PERIOD * 2)) {
            let message = format!("a replica cannot be created: {}", refusal.why);
            return Some(Fault { reason: Reason::CreationRefused, message });
        }
        let message = format!("the endpoints cannot be published: {}", self.publisher.lasting_failure()?);
        Some(Fault { reason: Reason::PublishFailed, message })
    }

    fn report(&mut self, status: ServiceStatus, effects: &mut Vec<Effect>) {
        let stalled = stalled_reason(&status);
        if let Some(reason) = stalled.filter(|reason| Some(*reason) != self.announced.as_ref()) {
            effects.push(self.warning(reason, status.message.clone().unwrap_or_default()));
        }
        self.announced = stalled.cloned();
        if status != self.object.status {
            effects.push(Effect::ReportService {
                service: self.object.id.clone(),
                version: self.object.version,
                status,
            });
        }
    }
}
