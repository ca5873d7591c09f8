//! Stands in for Mesos's command executor, which the Mesos package lacks. `tests/stock.rs` holds it to the real one.

mod checks;
mod command;

use std::env;
use std::process::exit;
use std::sync::mpsc::{Sender, channel};
use std::thread::{sleep, spawn};
use std::time::{Duration, Instant, SystemTime};

use base64::prelude::{BASE64_STANDARD, Engine};
use nix::sys::signal::Signal;
use serde_json::{Value, json};
use testbed::glog::info;
use testbed::recordio::{events, post_with_header};

use crate::checks::Health;

/// Like the real executor, this one passes its token on to no other program.
const TOKEN_VARIABLE: &str = "MESOS_EXECUTOR_AUTHENTICATION_TOKEN";
const DEFAULT_GRACE: Duration = Duration::from_secs(3);
const ACKNOWLEDGEMENT_PATIENCE: Duration = Duration::from_secs(60);
const TICK: Duration = Duration::from_millis(200);

enum Happening {
    Event(Value),
    Disconnected,
    Exited { success: bool, message: String },
    Checked(Value),
    HealthChecked(Health),
}

struct Executor {
    happenings: Sender<Happening>,
    task: Value,
    pid: Option<u32>,
    kills_are_reported: bool,
    unacknowledged: Vec<Value>,
    task_acknowledged: bool,
    disconnected_since: Option<Instant>,
    deadline: Option<Instant>,
    escalation: Option<Instant>,
    grace: Duration,
    /// The state and reason to end with, once a stop has begun.
    stopped_as: Option<(&'static str, Option<&'static str>)>,
    ended: Option<Instant>,
    /// Each report of a check repeats the last update, with its own result changed.
    last_status: Value,
    is_killed_for_health: bool,
}

fn setting(name: &str) -> String {
    env::var(name).unwrap_or_else(|_| panic!("{name} is not set"))
}

fn duration_setting(name: &str) -> Option<Duration> {
    let text = env::var(name).ok()?;
    let (number, unit) = text.split_at(text.find(char::is_alphabetic)?);
    let units = [
        ("ns", 1e-9),
        ("us", 1e-6),
        ("ms", 1e-3),
        ("secs", 1.0),
        ("mins", 60.0),
        ("hrs", 3600.0),
        ("days", 86400.0),
        ("weeks", 604800.0),
    ];
    Some(Duration::from_secs_f64(number.parse::<f64>().ok()? * units.iter().find(|(name, _)| *name == unit)?.1))
}

fn nanoseconds(duration: &Value) -> Option<Duration> {
    duration["nanoseconds"].as_u64().map(Duration::from_nanos)
}

fn call(kind: &str, body: Value) -> Result<ureq::Body, ureq::Error> {
    let call = json!({
        "type": kind, kind.to_lowercase(): body,
        "framework_id": {"value": setting("MESOS_FRAMEWORK_ID")}, "executor_id": {"value": setting("MESOS_EXECUTOR_ID")},
    });
    let url = format!("http://{}/api/v1/executor", setting("MESOS_AGENT_ENDPOINT"));
    let bearer = env::var(TOKEN_VARIABLE).ok().map(|token| format!("Bearer {token}"));
    Ok(post_with_header(&url, bearer.as_deref().map(|bearer| ("Authorization", bearer)), &call)?.into_body())
}

fn main() {
    if let Some(launch) = env::args().nth(1).as_deref().and_then(|flag| flag.strip_prefix(command::LAUNCH_FLAG)) {
        command::become_task(launch);
    }
    info("executor.cpp:210", "Version: 1.11.0");
    let url = format!("http://{}/slave(1)/api/v1/executor", setting("MESOS_AGENT_ENDPOINT"));
    info("executor.cpp:286", format!("Using URL {url} for the executor API endpoint"));
    let (happenings, inbox) = channel();
    let mut executor = Executor {
        happenings,
        task: Value::Null,
        pid: None,
        kills_are_reported: false,
        unacknowledged: Vec::new(),
        task_acknowledged: false,
        disconnected_since: Some(Instant::now()),
        deadline: None,
        escalation: None,
        grace: Duration::ZERO,
        stopped_as: None,
        ended: None,
        last_status: Value::Null,
        is_killed_for_health: false,
    };
    loop {
        executor.tick();
        match inbox.recv_timeout(TICK) {
            Ok(Happening::Event(event)) => executor.handle(&event),
            Ok(Happening::Disconnected) => executor.disconnected_since = Some(Instant::now()),
            Ok(Happening::Exited { success, message }) => {
                info("executor.cpp:1041", format!("{message} (pid: {})", executor.pid.unwrap_or_default()));
                let (state, reason) =
                    executor.stopped_as.unwrap_or((if success { "TASK_FINISHED" } else { "TASK_FAILED" }, None));
                (executor.ended, executor.deadline, executor.escalation) = (Some(Instant::now()), None, None);
                executor.report(state, reason, Some(message));
            }
            Ok(Happening::Checked(_) | Happening::HealthChecked(_)) if executor.is_ending() => {}
            Ok(Happening::Checked(result)) => {
                executor.report_check("REASON_TASK_CHECK_STATUS_UPDATED", "check_status", result);
            }
            Ok(Happening::HealthChecked(health)) => {
                let is_healthy = json!(matches!(health, Health::Good));
                executor.report_check("REASON_TASK_HEALTH_CHECK_STATUS_UPDATED", "healthy", is_healthy);
                if matches!(health, Health::Fatal) {
                    executor.is_killed_for_health = true;
                    executor.kill(None);
                }
            }
            Err(_) => {}
        }
    }
}

impl Executor {
    fn tick(&mut self) {
        if let Some(since) = self.disconnected_since {
            self.subscribe();
            if since.elapsed() > duration_setting("MESOS_RECOVERY_TIMEOUT").unwrap_or(TICK * 5) {
                self.shut_down();
            }
        }
        let due = |at: &mut Instant| *at <= Instant::now();
        if self.deadline.take_if(due).is_some() {
            self.stop(Duration::ZERO, ("TASK_FAILED", Some("REASON_MAX_COMPLETION_TIME_REACHED")));
        } else if let (Some(_), Some(pid)) = (self.escalation.take_if(due), self.pid) {
            let grace = self.grace.as_secs();
            info(
                "executor.cpp:1082",
                format!("Process {pid} did not terminate after {grace}secs, sending SIGKILL to process tree at {pid}"),
            );
            let tree = command::signal_tree(pid, Signal::SIGKILL);
            info("executor.cpp:1102", format!("Killed the following process trees:\n{tree}"));
        }
        match self.ended {
            Some(_) if self.unacknowledged.is_empty() => {
                info("process.cpp:935", "Stopped the socket accept loop");
                exit(0)
            }
            Some(ended) if ended.elapsed() > ACKNOWLEDGEMENT_PATIENCE => exit(1),
            _ => {}
        }
    }

    fn subscribe(&mut self) {
        let tasks: Vec<&Value> =
            Some(&self.task).filter(|task| !task.is_null() && !self.task_acknowledged).into_iter().collect();
        let Ok(stream) =
            call("SUBSCRIBE", json!({"unacknowledged_tasks": tasks, "unacknowledged_updates": self.unacknowledged}))
        else {
            return;
        };
        self.disconnected_since = None;
        let happenings = self.happenings.clone();
        spawn(move || {
            events(stream).for_each(|event| drop(happenings.send(Happening::Event(event))));
            sleep(TICK);
            happenings.send(Happening::Disconnected).ok();
        });
    }

    fn handle(&mut self, event: &Value) {
        let kind = event["type"].as_str().unwrap_or_default();
        info("executor.cpp:190", format!("Received {kind} event"));
        match kind {
            "SUBSCRIBED" => {
                let host = event["subscribed"]["agent_info"]["hostname"].as_str().unwrap_or_default();
                info("executor.cpp:194", format!("Subscribed executor on {host}"));
                self.kills_are_reported =
                    event["subscribed"]["framework_info"]["capabilities"].to_string().contains("TASK_KILLING_STATE")
            }
            "LAUNCH" if self.task.is_null() => self.launch(event["launch"]["task"].clone()),
            "KILL" => self.kill(nanoseconds(&event["kill"]["kill_policy"]["grace_period"])),
            "SHUTDOWN" => self.shut_down(),
            "ACKNOWLEDGED" => {
                self.task_acknowledged = true;
                self.unacknowledged.retain(|update| update["status"]["uuid"] != event["acknowledged"]["uuid"]);
            }
            _ => {}
        }
    }

    fn launch(&mut self, task: Value) {
        self.task = task;
        self.report("TASK_STARTING", None, None);
        self.deadline = nanoseconds(&self.task["max_completion_time"]).map(|limit| Instant::now() + limit);
        let happenings = self.happenings.clone();
        info("executor.cpp:722", format!("Starting task {}", setting("MESOS_EXECUTOR_ID")));
        self.pid = command::start(&self.task, move |success, message| {
            drop(happenings.send(Happening::Exited { success, message }))
        });
        info("executor.cpp:740", format!("Forked command at {}", self.pid.unwrap_or_default()));
        self.report("TASK_RUNNING", None, None);
        if let Some(check) = self.task.get("check") {
            let happenings = self.happenings.clone();
            checks::start_check(check, move |result| happenings.send(Happening::Checked(result)).is_ok());
        }
        if let Some(check) = self.task.get("health_check") {
            let happenings = self.happenings.clone();
            checks::start_health_check(check, move |health| happenings.send(Happening::HealthChecked(health)).is_ok());
        }
    }

    fn is_ending(&self) -> bool {
        self.ended.is_some() || self.stopped_as.is_some()
    }

    fn shut_down(&mut self) {
        if self.task.is_null() {
            exit(0);
        }
        self.kill(
            duration_setting("MESOS_EXECUTOR_SHUTDOWN_GRACE_PERIOD")
                .map(|grace| grace.saturating_sub(Duration::from_secs(2))),
        );
    }

    fn kill(&mut self, grace: Option<Duration>) {
        if !self.is_ending() {
            if self.kills_are_reported {
                self.report("TASK_KILLING", None, None);
            }
            let grace = grace.or(nanoseconds(&self.task["kill_policy"]["grace_period"]));
            let grace = grace.unwrap_or(DEFAULT_GRACE);
            let task = setting("MESOS_EXECUTOR_ID");
            info(
                "executor.cpp:835",
                format!("Received kill for task {task} with grace period of {}secs", grace.as_secs()),
            );
            self.stop(grace, ("TASK_KILLED", None));
        }
    }

    fn stop(&mut self, grace: Duration, ending: (&'static str, Option<&'static str>)) {
        (self.stopped_as, self.deadline, self.escalation) = (Some(ending), None, Some(Instant::now() + grace));
        self.grace = grace;
        if let Some(pid) = self.pid {
            info("executor.cpp:956", format!("Sending SIGTERM to process tree at pid {pid}"));
            let tree = command::signal_tree(pid, Signal::SIGTERM);
            info("executor.cpp:969", format!("Sent SIGTERM to the following process trees:\n{tree}"));
            info("executor.cpp:973", format!("Scheduling escalation to SIGKILL in {}secs from now", grace.as_secs()));
        }
    }

    fn report(&mut self, state: &str, reason: Option<&str>, message: Option<String>) {
        self.send(json!({
            "task_id": self.task["task_id"], "executor_id": {"value": setting("MESOS_EXECUTOR_ID")}, "source": "SOURCE_EXECUTOR",
            "state": state, "reason": reason, "message": message,
            "check_status": self.task.get("check").map(|check| checks::check_status(check, Value::Null)),
            "healthy": (self.is_killed_for_health && self.ended.is_some()).then_some(false),
        }));
    }

    fn report_check(&mut self, reason: &str, field: &str, result: Value) {
        let mut status = self.last_status.clone();
        status["reason"] = json!(reason);
        status[field] = result;
        self.send(status);
    }

    fn send(&mut self, mut status: Value) {
        status["uuid"] = json!(BASE64_STANDARD.encode(testbed::hollow::uuid()));
        status["timestamp"] = json!(SystemTime::UNIX_EPOCH.elapsed().unwrap().as_secs_f64());
        status.as_object_mut().unwrap().retain(|_, value| !value.is_null());
        self.last_status = status.clone();
        self.unacknowledged.push(json!({"status": status}));
        // Like the real executor, it repeats a lost update only when it next subscribes.
        call("UPDATE", json!({"status": status})).ok();
    }
}
