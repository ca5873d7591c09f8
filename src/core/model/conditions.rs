//! Builds the conditions of an object's status.

use k8s_openapi::apimachinery::pkg::apis::meta::v1::Condition;

use super::time::Moment;
use crate::api::Reason;

pub const READY: &str = "Ready";

pub struct Conditions<'a> {
    pub before: &'a [Condition],
    pub reason: &'a Reason,
    pub message: &'a str,
    pub generation: i64,
    pub now: Moment,
}

impl Conditions<'_> {
    /// Builds `Ready`, whether true or false, and a true condition for each of `others`.
    pub fn build(&self, is_ready: bool, others: &[&str]) -> Vec<Condition> {
        let mut conditions = vec![self.condition(READY, is_ready)];
        conditions.extend(others.iter().map(|kind| self.condition(kind, true)));
        conditions
    }

    /// The transition time changes only when the condition's status does.
    fn condition(&self, kind: &str, is_true: bool) -> Condition {
        let truth = if is_true { "True" } else { "False" };
        let before = self.before.iter().find(|old| old.type_ == kind && old.status == truth);
        Condition {
            type_: kind.into(),
            status: truth.into(),
            reason: self.reason.to_string(),
            message: self.message.into(),
            observed_generation: Some(self.generation),
            last_transition_time: before.map_or(self.now.stamp(), |old| old.last_transition_time.clone()),
        }
    }
}
