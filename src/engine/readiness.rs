//! Whether the engine can launch anything at all. It needs Mesos, an up-to-date CRD and the list of quotas.

use std::time::Duration;

use super::interface::Wait;
use gpujob_core::api::Reason;
use gpujob_core::model::time::{Alarm, Uptime, seconds};

/// Jobs are told only of an outage that lasts this long, since telling them costs a write to every job.
const BRIEF_OUTAGE: Duration = seconds(3);
/// Replaces `BRIEF_OUTAGE` for the first connection, because a new leader lists all jobs before it connects.
const FIRST_CONNECTION: Duration = seconds(9);

pub struct Readiness {
    started: Uptime,
    connection: Connection,
    /// The jobs have been told of an outage.
    is_outage_shown: bool,
    quotas: QuotaListing,
    crd_problem: Option<String>,
}

/// A subscription to Mesos.
pub struct Session {
    pub framework_id: String,
    /// Labels this installation's volumes.
    pub installation: String,
}

enum Connection {
    Up(Session),
    Down { why: String, shown_from: Uptime },
}

#[derive(PartialEq)]
enum QuotaListing {
    Awaited,
    Failed(String),
    Done,
}

impl Readiness {
    pub fn new(now: Uptime) -> Self {
        Self {
            started: now,
            connection: Connection::Down { why: "still connecting".into(), shown_from: now + FIRST_CONNECTION },
            is_outage_shown: false,
            quotas: QuotaListing::Awaited,
            crd_problem: None,
        }
    }

    pub fn started(&self) -> Uptime {
        self.started
    }

    pub fn session(&self) -> Option<&Session> {
        match &self.connection {
            Connection::Up(session) => Some(session),
            Connection::Down { .. } => None,
        }
    }

    pub fn connected(&mut self, session: Session) {
        self.connection = Connection::Up(session);
    }

    /// Returns whether anything has changed.
    pub fn disconnected(&mut self, why: String, now: Uptime) -> bool {
        let mut shown_from = now + BRIEF_OUTAGE;
        let mut has_changed = true;
        if let Connection::Down { why: old_why, shown_from: old_from } = &self.connection {
            shown_from = shown_from.min(*old_from);
            has_changed = *old_why != why;
        }
        self.connection = Connection::Down { why, shown_from };
        has_changed
    }

    /// Returns whether anything has changed.
    pub fn crd_checked(&mut self, missing_fields: &[String]) -> bool {
        let problem = missing_fields.first().map(|field| {
            format!(
                "the installed CRD is older than the controller and lacks {field}; apply the output of `gpujob crd`"
            )
        });
        let has_changed = problem != self.crd_problem;
        self.crd_problem = problem;
        has_changed
    }

    /// Returns whether anything has changed.
    pub fn quotas_listed(&mut self, failure: Option<String>) -> bool {
        let listing = failure.map_or(QuotaListing::Done, QuotaListing::Failed);
        let has_changed = listing != self.quotas;
        self.quotas = listing;
        has_changed
    }

    /// Returns whether the jobs' messages must change: an outage has lasted long enough to show, or a shown one has
    /// ended.
    pub fn check_outage(&mut self, alarm: &mut Alarm) -> bool {
        let is_shown = match &self.connection {
            Connection::Down { shown_from, .. } => alarm.due(*shown_from),
            Connection::Up(_) => false,
        };
        let has_changed = is_shown != self.is_outage_shown;
        self.is_outage_shown = is_shown;
        has_changed
    }

    /// Why Mesos cannot be reached. A brief outage gives `None`.
    pub fn outage(&self, now: Uptime) -> Option<&str> {
        match &self.connection {
            Connection::Down { why, shown_from } if *shown_from <= now => Some(why),
            _ => None,
        }
    }

    pub fn crd_problem(&self) -> Option<&String> {
        self.crd_problem.as_ref()
    }

    /// Why no step can be launched, if there is a reason to show.
    pub fn obstacle(&self, now: Uptime) -> Option<Wait> {
        if let Some(problem) = &self.crd_problem {
            return Some(Wait::new(Reason::CrdOutdated, format!("waits: {problem}")));
        }
        if let QuotaListing::Failed(why) = &self.quotas {
            return Some(Wait::new(Reason::QuotasUnknown, format!("waits: GpuQuotas cannot be listed: {why}")));
        }
        let why = self.outage(now)?;
        Some(Wait::new(Reason::NoMaster, format!("waits: no Mesos master can be reached: {why}")))
    }

    pub fn can_launch(&self) -> bool {
        self.session().is_some() && self.crd_problem.is_none() && self.quotas == QuotaListing::Done
    }
}
