//! The queue, and telling each step in it why it is still there.

use std::time::Duration;

use super::io::{AgentReport, Effect};
use super::placement::Demand;
use super::time::{Alarm, Moment, seconds};
use super::{Engine, attempt};
use crate::api::{StepPhase, reason};

/// Most steps are launched sooner than this, and cost no look at the agents.
const FIRST_LOOK: Duration = Duration::from_millis(1500);
const BUSY_PERIOD: Duration = seconds(5);
/// Finds leaked volumes while offers are suppressed.
const IDLE_PERIOD: Duration = seconds(300);
const DIAGNOSES: [&str; 4] =
    [reason::CLUSTER_BUSY, reason::NO_AGENT_FITS, reason::NO_OFFERS, reason::WORKSPACE_UNAVAILABLE];

/// A job's creation time and UID, so that it keeps its place from step to step and across restarts.
pub type Place = (Moment, String);

pub struct Waiting {
    pub demand: Demand,
    since: Moment,
    /// Whether the numbers in the step's message are this demand's.
    explained: bool,
}

/// Paces the reading of agents from the operator API.
#[derive(Default)]
pub struct Survey {
    last: Option<Moment>,
    wanted_at: Option<Moment>,
    in_flight: bool,
}

impl Survey {
    pub fn restart(&mut self) {
        self.last = None;
    }

    pub fn want(&mut self, now: Moment) {
        self.wanted_at.get_or_insert(now + FIRST_LOOK);
    }
}

impl Engine {
    pub(super) fn enqueue(&mut self, place: Place, demand: Option<Demand>, now: Moment) {
        match demand {
            None => drop(self.queue.remove(&place)),
            Some(demand) if self.queue.get(&place).is_some_and(|waiting| waiting.demand == demand) => {}
            Some(demand) => {
                self.market.want(|offer| demand.fits(offer, &self.fleet), now);
                self.survey.want(now);
                self.queue.insert(place, Waiting { demand, since: now, explained: false });
            }
        }
    }

    pub(super) fn survey_agents(&mut self, alarm: &mut Alarm) {
        let busy = !self.queue.is_empty() || !self.sweep.releasing.is_empty();
        let periodic = self.survey.last.map_or(alarm.now, |last| last + if busy { BUSY_PERIOD } else { IDLE_PERIOD });
        self.survey.wanted_at = self.survey.wanted_at.filter(|_| busy);
        if !self.survey.in_flight && alarm.due(self.survey.wanted_at.map_or(periodic, |at| at.min(periodic))) {
            self.survey = Survey { last: Some(alarm.now), wanted_at: None, in_flight: true };
            self.effects.push(Effect::ListAgents);
        }
    }

    pub(super) fn agents_listed(&mut self, reports: Option<Vec<AgentReport>>, now: Moment) {
        self.survey.in_flight = false;
        if let Some(reports) = &reports {
            self.confirm_by_list(reports, now);
            reports.iter().flat_map(|agent| &agent.volumes).for_each(|id| self.check_owner(id, now));
        }
        self.fleet.list(reports);
        for ((_, uid), waiting) in &mut self.queue {
            if now.since(waiting.since) < FIRST_LOOK {
                self.survey.want(now);
                continue;
            }
            let Some((step, plan)) = self.jobs.get_mut(uid).and_then(|job| job.current()) else { continue };
            let before = step.message.clone();
            match self.fleet.diagnose(&waiting.demand, waiting.since, now) {
                // What is free changes all the time, and is not worth a write to every waiting job.
                Some((reason::CLUSTER_BUSY, _)) if waiting.explained && step.has_reason(&[reason::CLUSTER_BUSY]) => {}
                None if step.has_reason(&[reason::CLUSTER_BUSY]) || !step.has_reason(&DIAGNOSES) => continue,
                None => attempt::queue(step),
                Some((why, text)) => attempt::set(step, StepPhase::Pending, why, &format!("{} {text}", plan.name)),
            }
            waiting.explained = true;
            if step.message != before {
                self.changed.insert(uid.clone());
            }
        }
    }
}
