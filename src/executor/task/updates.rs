//! Turns the step's events into Mesos's updates, and keeps each until the agent has acknowledged it.

use base64::prelude::{BASE64_STANDARD, Engine as _};
use serde_json::{Value, json};

use crate::channel::StopCause;
use gpujob_contract::instructions::{Instructions, Probe};
use gpujob_contract::report::{CheckResult, Ending, Report};

pub struct Updates {
    task_id: String,
    /// The task's name and ids, as Mesos sent them.
    task: Option<Value>,
    /// Every update repeats the readiness, since the master tells a new controller only of the latest update.
    check_status: Option<Value>,
    unacknowledged: Vec<Value>,
    has_ended: bool,
}

impl Updates {
    pub fn new(task_id: &str) -> Self {
        Self { task_id: task_id.into(), task: None, check_status: None, unacknowledged: Vec::new(), has_ended: false }
    }

    pub fn launched(&mut self, task: &Value, instructions: Option<&Instructions>) {
        self.task = Some(json!({"name": task["name"], "task_id": task["task_id"], "agent_id": task["agent_id"]}));
        let readiness = instructions.and_then(|own| own.program.as_ref()?.checks.readiness.as_ref());
        self.check_status = readiness.map(|check| match check.probe {
            Probe::Http { .. } => json!({"type": "HTTP", "http": {}}),
            Probe::Tcp { .. } => json!({"type": "TCP", "tcp": {}}),
            Probe::Command(_) => json!({"type": "COMMAND", "command": {}}),
        });
    }

    pub fn has_task(&self) -> bool {
        self.task.is_some()
    }

    pub fn has_ended(&self) -> bool {
        self.has_ended
    }

    pub fn are_all_acknowledged(&self) -> bool {
        self.unacknowledged.is_empty()
    }

    /// The content of a SUBSCRIBE call. It always names the task, since a restarted agent drops a task that is still
    /// being set up unless the executor knows of it.
    pub fn subscription(&self) -> Value {
        json!({"unacknowledged_tasks": self.task.as_slice(), "unacknowledged_updates": self.unacknowledged})
    }

    pub fn acknowledged(&mut self, uuid: &Value) {
        self.unacknowledged.retain(|update| update["status"]["uuid"] != *uuid);
    }

    pub fn running(&mut self, unix_seconds: f64) -> Value {
        self.add(json!({"state": "TASK_RUNNING"}), unix_seconds)
    }

    pub fn stopping(&mut self, unix_seconds: f64) -> Value {
        self.add(json!({"state": "TASK_KILLING"}), unix_seconds)
    }

    pub fn readiness(&mut self, result: CheckResult, unix_seconds: f64) -> Value {
        if let Some(status) = &mut self.check_status {
            let probe = status["type"].as_str().unwrap_or_default().to_lowercase();
            status[probe] = match result {
                CheckResult::NoAnswer => json!({}),
                CheckResult::HttpStatus(code) => json!({"status_code": code}),
                CheckResult::Connected(succeeded) => json!({"succeeded": succeeded}),
                CheckResult::ExitCode(code) => json!({"exit_code": code}),
            };
        }
        self.running(unix_seconds)
    }

    /// A step that was stopped is killed even if it exits with 0, since it may have saved its work without finishing it.
    pub fn ended(&mut self, report: &Report, stop: Option<StopCause>, unix_seconds: f64) -> Value {
        self.has_ended = true;
        let state = match (stop, &report.ending) {
            (Some(_), _) => "TASK_KILLED",
            (None, Ending::Exited { code: 0 }) => "TASK_FINISHED",
            (None, _) => "TASK_FAILED",
        };
        // The message is for Mesos's own pages, and is worded as its executor would. The master publishes it, so the
        // step's words are only in the data.
        let message = match report.ending.exit_code() {
            Some(code) => format!("Command exited with status {code}"),
            None => "The step did not run to its end; see gpujob status".into(),
        };
        let data = BASE64_STANDARD.encode(serde_json::to_vec(report).unwrap_or_default());
        let mut status = json!({"state": state, "message": message, "data": data});
        if stop == Some(StopCause::Unhealthy) {
            status["healthy"] = false.into();
        }
        self.add(status, unix_seconds)
    }

    /// Returns the content of an UPDATE call.
    fn add(&mut self, mut status: Value, unix_seconds: f64) -> Value {
        status["task_id"] = json!({"value": self.task_id});
        status["executor_id"] = json!({"value": self.task_id});
        status["source"] = "SOURCE_EXECUTOR".into();
        status["timestamp"] = unix_seconds.into();
        status["uuid"] = BASE64_STANDARD.encode(random_uuid()).into();
        if let Some(check_status) = &self.check_status {
            status["check_status"] = check_status.clone();
        }
        let update = json!({"status": status});
        self.unacknowledged.push(update.clone());
        update
    }
}

/// Mesos refuses a UUID that lacks the bits of its version and variant.
fn random_uuid() -> [u8; 16] {
    let mut bytes = fastrand::u128(..).to_be_bytes();
    bytes[6] = bytes[6] & 0x0f | 0x40;
    bytes[8] = bytes[8] & 0x3f | 0x80;
    bytes
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_an_exit_with_0_that_no_stop_has_caused_is_a_success() {
        for (ending, stop, state) in [
            (Ending::Exited { code: 0 }, None, "TASK_FINISHED"),
            (Ending::Exited { code: 0 }, Some(StopCause::Ordered), "TASK_KILLED"),
            (Ending::Exited { code: 1 }, None, "TASK_FAILED"),
            (Ending::Signalled { signal: 9 }, None, "TASK_FAILED"),
            (Ending::LeftUnfinished { process: "sort".into() }, None, "TASK_FAILED"),
            (Ending::ExecutorKilled, None, "TASK_FAILED"),
        ] {
            assert_eq!(Updates::new("a").ended(&ending.into(), stop, 0.0)["status"]["state"], state);
        }
    }

    #[test]
    fn each_subscription_repeats_what_is_unacknowledged_in_order_and_has_none_of_the_tasks_data() {
        let mut updates = Updates::new("a");
        updates.launched(&json!({"name": "n", "task_id": {"value": "a"}, "data": "hunter2"}), None);
        let (running, ended) = (updates.running(1.0), updates.ended(&Ending::Exited { code: 0 }.into(), None, 2.0));
        assert_eq!(updates.subscription()["unacknowledged_updates"], json!([running, ended]));
        assert!(!updates.subscription().to_string().contains("hunter2"));
        updates.acknowledged(&running["status"]["uuid"]);
        assert_eq!(updates.subscription()["unacknowledged_updates"], json!([ended]));
        updates.acknowledged(&ended["status"]["uuid"]);
        assert!(updates.are_all_acknowledged());
    }
}
