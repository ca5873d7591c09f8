use std::collections::BTreeSet;

use super::backoff::Backoff;
use super::replica::Replica;
use super::rollout::Stage;
use crate::owned::registry::{Fault, STALLED};
use gpujob_core::api::{Reason, SERVICE_LABEL, ServiceStatus};
use gpujob_core::model::conditions::Conditions;
use gpujob_core::model::objects::ServiceObject;
use gpujob_core::model::text;
use gpujob_core::model::time::{Alarm, Moment};
use gpujob_core::plan::service::ServicePlan;

/// A service is stalled once a replica has ended this often in a row. A single end can be chance.
const ENDS_THAT_STALL: u32 = 2;

pub struct Report<'a> {
    pub object: &'a ServiceObject,
    pub plan: &'a ServicePlan,
    pub replicas: &'a [Replica<'a>],
    pub backoff: &'a Backoff,
}

impl Report<'_> {
    /// `fault` is the service's own fault, which takes precedence over a replica's.
    pub fn status(&self, fault: Option<Fault>, alarm: &mut Alarm) -> ServiceStatus {
        let fault = fault.or_else(|| self.staying().find_map(|replica| self.fault_of(replica, alarm)));
        let fault = fault.or_else(|| self.fault_of_one_being_replaced());
        let count = |test: fn(&Replica) -> bool| self.replicas.iter().filter(|replica| test(replica)).count() as u32;
        let status = ServiceStatus {
            replicas: count(|replica| !replica.job.is_deleted),
            ready_replicas: count(|replica| replica.is_serving()),
            updated_replicas: count(|replica| replica.is_current && !replica.is_leaving),
            endpoints: self.replicas.iter().filter_map(Replica::endpoint).collect(),
            restarts: self.backoff.all().cloned().collect(),
            ..ServiceStatus::default()
        };
        let mut message = self.tally(&status);
        let unfinished = self.what_is_unfinished();
        if let Some(remark) = fault.as_ref().map(|fault| &fault.message).or(unfinished.as_ref()) {
            message += &format!("; {remark}");
        } else if self.has_unpublishable_replica() {
            message += "; those on a loopback or link-local address are not in the Service";
        }
        let reason = match (fault, unfinished) {
            (Some(fault), _) => fault.reason,
            (None, Some(_)) => Reason::Progressing,
            (None, None) => Reason::Available,
        };
        with_verdict(status, self.object, &reason, &message, alarm.now.wall)
    }

    fn staying(&self) -> impl Iterator<Item = &Replica<'_>> {
        self.replicas.iter().filter(|replica| !replica.is_leaving)
    }

    fn tally(&self, status: &ServiceStatus) -> String {
        let mut tally = format!("{} of {} replicas ready", status.ready_replicas, self.plan.bounds.replicas);
        if self.replicas.iter().any(|replica| !replica.is_current && !replica.job.is_deleted) {
            tally += &format!(", {} up to date", status.updated_replicas);
        }
        tally
    }

    fn fault_of(&self, replica: &Replica, alarm: &mut Alarm) -> Option<Fault> {
        // Ignore the faults of a replica with an old template, since the rollout is replacing that replica.
        if !replica.is_current || replica.stage == Stage::Available {
            return None;
        }
        let ends = self.backoff.ends_in_a_row(replica);
        if ends >= ENDS_THAT_STALL {
            let earlier = self.backoff.restarts_of(replica.name()).filter(|_| replica.stage != Stage::Ended);
            let how = earlier.map_or(replica.message(), |restarts| &restarts.message);
            return Some(keeps_ending(replica.name(), ends, how));
        }
        let since = replica.unready_since?;
        let deadline = self.plan.progress_deadline;
        let message =
            format!("{} has not been ready for {}s: {}", replica.name(), deadline.as_secs(), replica.message());
        alarm.due_by_wall(since + deadline).then_some(Fault { reason: Reason::ReplicaNotReady, message })
    }

    /// The fault of a failing replica whose replacement does not exist yet. The service stays stalled during that gap.
    fn fault_of_one_being_replaced(&self) -> Option<Fault> {
        let prefix = &self.plan.template.as_ref().ok()?.name_prefix;
        let unended: BTreeSet<&str> =
            self.replicas.iter().filter(|replica| replica.stage != Stage::Ended).map(Replica::name).collect();
        let failing = self.backoff.all().find(|restarts| {
            restarts.count >= ENDS_THAT_STALL
                && restarts.job.starts_with(prefix)
                && !unended.contains(restarts.job.as_str())
        })?;
        Some(keeps_ending(&failing.job, failing.count, &failing.message))
    }

    /// Gives `None` if the service is as its spec says.
    fn what_is_unfinished(&self) -> Option<String> {
        let worst = self.staying().min_by_key(|replica| (!replica.is_current, replica.stage));
        if let Some(replica) = worst.filter(|replica| replica.stage != Stage::Available) {
            let name = replica.name();
            return Some(match replica.stage {
                Stage::Ended if replica.is_current => {
                    format!(
                        "{name} is replaced after {}s: {}",
                        self.backoff.pause_of(replica).as_secs(),
                        replica.message()
                    )
                }
                Stage::Ready => format!("{name} has to stay ready for {}s", self.plan.min_ready.as_secs()),
                _ => format!("{name}: {}", replica.message()),
            });
        }
        let has_all = self.staying().filter(|replica| replica.is_current).count() == self.plan.bounds.replicas;
        let is_awaited = |replica: &&Replica| replica.is_leaving && (!has_all || !replica.job.is_deleted);
        match self.replicas.iter().find(is_awaited) {
            Some(leaving) if leaving.job.is_deleted => Some(format!("{}: {}", leaving.name(), leaving.message())),
            Some(leaving) => Some(format!("{} is being withdrawn", leaving.name())),
            None if has_all && self.staying().all(|replica| replica.is_current) => None,
            None => Some("replicas are being created".into()),
        }
    }

    fn has_unpublishable_replica(&self) -> bool {
        let has_ports = |replica: &&Replica| replica.serving_task().is_some_and(|task| task.addresses.is_some());
        self.staying().filter(has_ports).any(|replica| replica.slice().is_none())
    }
}

fn keeps_ending(name: &str, ends: u32, how: &str) -> Fault {
    Fault { reason: Reason::ReplicaFailing, message: format!("{name} has ended {ends} times in a row: {how}") }
}

/// Any reason but `Available` and `Progressing` stalls the service.
pub fn with_verdict(
    status: ServiceStatus,
    object: &ServiceObject,
    reason: &Reason,
    message: &str,
    now: Moment,
) -> ServiceStatus {
    let message = text::line(message);
    let conditions =
        Conditions { before: &object.status.conditions, reason, message: &message, generation: object.generation, now };
    let conditions = match reason {
        Reason::Available => conditions.build(true, &[]),
        Reason::Progressing => conditions.build(false, &["Reconciling"]),
        _ => conditions.build(false, &[STALLED]),
    };
    let selector = Some(format!("{SERVICE_LABEL}={}", object.id.name));
    ServiceStatus { observed_generation: object.generation, selector, message: Some(message), conditions, ..status }
}
