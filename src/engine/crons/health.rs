//! Whether a GpuCronJob can create jobs that work, as conditions.

use k8s_openapi::apimachinery::pkg::apis::meta::v1::Condition;

use gpujob_core::api::Reason;
use gpujob_core::engine_io::Notice;
use gpujob_core::model::conditions::Conditions;
use gpujob_core::model::objects::CronObject;
use gpujob_core::model::text;
use gpujob_core::model::time::Moment;

#[derive(Clone, PartialEq)]
pub struct Fault {
    pub reason: Reason,
    pub message: String,
}

impl Fault {
    pub fn new(reason: Reason, message: &str) -> Self {
        Self { reason, message: text::line(message) }
    }

    pub fn notice(&self) -> Notice {
        Notice { warning: true, reason: self.reason.to_string(), message: self.message.clone() }
    }

    /// If the fault is stored, an earlier leader has sent its Event.
    pub fn is_stored_in(&self, cron: &CronObject) -> bool {
        cron.status
            .conditions
            .iter()
            .any(|stored| stored.reason == self.reason.to_string() && stored.message == self.message)
    }
}

pub fn conditions(cron: &CronObject, fault: Option<&Fault>, now: Moment) -> Vec<Condition> {
    let conditions = Conditions {
        before: &cron.status.conditions,
        reason: fault.map_or(&Reason::Scheduled, |fault| &fault.reason),
        message: fault.map_or("", |fault| &fault.message),
        generation: cron.generation,
        now,
    };
    match fault {
        None => conditions.build(true, &[]),
        Some(_) => conditions.build(false, &["Stalled"]),
    }
}
