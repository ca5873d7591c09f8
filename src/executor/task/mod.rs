//! The process that Mesos starts. It passes the agent's orders on to the step's process, and that one's events back.
//!
//! It stays until the agent has acknowledged the task's end, however long the agent is away.

mod agent;
mod updates;

use std::future::pending;
use std::os::fd::OwnedFd;
use std::os::unix::fs::MetadataExt;
use std::os::unix::net::UnixStream;
use std::path::PathBuf;
use std::time::{Duration, SystemTime};
use std::{env, fs};

use anyhow::{Context, Result};
use base64::prelude::{BASE64_STANDARD, Engine as _};
use nix::unistd::geteuid;
use serde_json::{Value, json};
use tokio::time::{Instant, sleep_until};

use self::agent::{Agent, Events, Refusal, TOKEN_VARIABLE};
use self::updates::Updates;
use crate::channel::{self, Event, Order, Receiver, Sender, StopCause};
use crate::processes::{self, Children, OWN_PROGRAM};
use gpujob_contract::instructions::Instructions;
use gpujob_contract::report::{Ending, Report};
use gpujob_contract::sandbox::{EXECUTOR_COMMAND, EXECUTOR_FILE};

/// A restarted agent waits only 2 seconds for its executors.
const RECONNECT_PAUSE: Duration = Duration::from_millis(200);
/// An update is sent again if the agent has not acknowledged it in this time.
const ACKNOWLEDGEMENT_TIMEOUT: Duration = Duration::from_secs(10);
/// An agent acknowledges nothing of a task whose end it has already passed on. So an end counts as delivered once the
/// agent has accepted it this many times in a row without an answer.
const MAX_UNANSWERED_REPEATS: u32 = 3;
const REPLACEABLE: &str = "the agent authenticates executors, so one that the task's user could replace would give \
                           that user root; have root install it with `gpujob executor --write`, and set --executor-path";

struct Task {
    agent: Agent,
    sandbox: PathBuf,
    /// `None` while the agent is away.
    events: Option<Events>,
    last_heard: Instant,
    last_call: Instant,
    /// `None` before the launch and after the end.
    step: Option<Step>,
    children: Children,
    updates: Updates,
    unanswered_repeats: u32,
    /// The agent will not acknowledge anything more.
    is_abandoned: bool,
}

struct Step {
    orders: Sender,
    events: Receiver,
}

pub async fn run() -> Result<()> {
    // The step runs as the same user, and must not read the token from this process's memory or variables.
    nix::sys::prctl::set_dumpable(false)?;
    let agent = Agent::from_environment()?;
    remove_fetched_program();
    let updates = Updates::new(&agent.task_id);
    let events = agent.subscribe(updates.subscription()).await.context(
        "the agent cannot be reached; one with TLS must have LIBPROCESS_SSL_ENABLED in its \
         --executor_environment_variables",
    )?;
    let mut task = Task {
        agent,
        sandbox: env::var_os("MESOS_SANDBOX").unwrap_or_default().into(),
        events: Some(events),
        last_heard: Instant::now(),
        last_call: Instant::now(),
        step: None,
        children: Children::default(),
        updates,
        unanswered_repeats: 0,
        is_abandoned: false,
    };
    while !task.is_over() {
        task.take_turn().await;
    }
    Ok(())
}

/// A copy in every sandbox would fill the agent's disk, and count against the step's.
fn remove_fetched_program() {
    if let Ok(path) = env::current_exe()
        && path.file_name().is_some_and(|name| name.as_encoded_bytes().starts_with(EXECUTOR_FILE.as_bytes()))
    {
        // An installed executor is mounted under this name in an image, and cannot be removed.
        fs::remove_file(path).ok();
    }
}

fn unix_seconds() -> f64 {
    SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_secs_f64()
}

/// Waits for ever if there is no future.
async fn if_any<T>(future: Option<impl Future<Output = T>>) -> T {
    match future {
        Some(future) => future.await,
        None => pending().await,
    }
}

impl Task {
    fn is_over(&self) -> bool {
        let is_delivered = self.updates.has_ended() && self.updates.are_all_acknowledged();
        self.step.is_none() && (is_delivered || self.is_abandoned)
    }

    async fn take_turn(&mut self) {
        let next_subscription = match &self.events {
            None => Some(self.last_call + RECONNECT_PAUSE),
            Some(_) if self.updates.are_all_acknowledged() => None,
            Some(_) => Some(self.last_call + ACKNOWLEDGEMENT_TIMEOUT),
        };
        tokio::select! {
            biased;
            event = if_any(self.events.as_mut().map(Events::next)) => match event {
                Some(event) => self.agent_says(&event).await,
                None => self.lose_connection(),
            },
            () = if_any(next_subscription.map(sleep_until)) => self.subscribe_again().await,
            event = if_any(self.step.as_mut().map(|step| step.events.receive())) => self.step_says(event).await,
        }
    }

    fn lose_connection(&mut self) {
        if self.events.take().is_some() {
            self.last_heard = Instant::now();
        }
    }

    async fn subscribe_again(&mut self) {
        let is_repeat = self.events.is_some() && self.updates.has_ended();
        self.unanswered_repeats = if is_repeat { self.unanswered_repeats + 1 } else { 0 };
        self.lose_connection();
        let result = self.agent.subscribe(self.updates.subscription()).await;
        self.last_call = Instant::now();
        match result {
            Ok(events) => {
                self.events = Some(events);
                self.is_abandoned |= self.unanswered_repeats > MAX_UNANSWERED_REPEATS;
            }
            Err(error) => {
                let is_forgotten = error.downcast_ref::<Refusal>().is_some_and(Refusal::is_final);
                let is_overdue = self.last_heard.elapsed() > self.agent.recovery_timeout;
                self.is_abandoned |= is_forgotten || !self.sandbox.exists() || is_overdue && !self.updates.has_task();
                if self.is_abandoned || is_overdue {
                    self.stop(None).await;
                }
            }
        }
    }

    async fn agent_says(&mut self, event: &Value) {
        match event["type"].as_str().unwrap_or_default() {
            "LAUNCH" if !self.updates.has_task() => self.launch(&event["launch"]["task"]).await,
            "ACKNOWLEDGED" => self.updates.acknowledged(&event["acknowledged"]["uuid"]),
            "KILL" => {
                let nanoseconds = event["kill"]["kill_policy"]["grace_period"]["nanoseconds"].as_u64();
                self.stop(nanoseconds.map(Duration::from_nanos)).await;
            }
            // The agent destroys the container when its grace period is over, so the wait for its acknowledgement ends.
            "SHUTDOWN" => {
                self.is_abandoned |= !self.updates.has_task();
                self.stop(None).await;
            }
            _ => {}
        }
    }

    async fn stop(&self, grace: Option<Duration>) {
        if let Some(step) = &self.step {
            step.orders.send(&Order::Stop { grace }).await;
        }
    }

    async fn launch(&mut self, task: &Value) {
        let data = BASE64_STANDARD.decode(task["data"].as_str().unwrap_or_default()).unwrap_or_default();
        let instructions = Instructions::decode(&data);
        self.updates.launched(task, instructions.as_ref().ok());
        match instructions.and_then(|instructions| Ok((self.start_step()?, instructions))) {
            Ok((step, instructions)) => self.step.insert(step).orders.send(&Order::Run(instructions.into())).await,
            Err(why) => self.end(Ending::Unusable { why }.into(), None).await,
        }
    }

    fn start_step(&self) -> Result<Step, String> {
        // No step may run under an executor that it could replace, in the agent's cache or in the next task's sandbox.
        let is_replaceable = fs::metadata(OWN_PROGRAM).is_ok_and(|file| file.uid() == geteuid().as_raw());
        if self.agent.token.is_some() && is_replaceable && !geteuid().is_root() {
            return Err(REPLACEABLE.into());
        }
        let start = || {
            let (own, steps) = UnixStream::pair()?;
            let mut command = processes::command(&[EXECUTOR_COMMAND.into(), "step".into()]);
            command.env_remove(TOKEN_VARIABLE).stdin(OwnedFd::from(steps)).spawn()?;
            channel::open(own)
        };
        let (orders, events) = start().map_err(|error| format!("it cannot start a process: {error}"))?;
        Ok(Step { orders, events })
    }

    async fn step_says(&mut self, event: Option<Event>) {
        let update = match event {
            Some(Event::Started) => self.updates.running(unix_seconds()),
            Some(Event::Readiness(result)) => self.updates.readiness(result, unix_seconds()),
            Some(Event::Stopping) => self.updates.stopping(unix_seconds()),
            Some(Event::Sample(sample)) => {
                let data = BASE64_STANDARD.encode(json!(sample).to_string());
                // A sample is dropped while the agent is away, since it would be stale afterwards.
                if self.events.is_some() {
                    self.agent.call("message", json!({"data": data})).await.ok();
                }
                return;
            }
            Some(Event::Ended { report, stop }) => return self.end(report, stop).await,
            None => {
                self.children.kill_all().await;
                return self.end(Ending::ExecutorKilled.into(), None).await;
            }
        };
        self.send(update).await;
    }

    async fn end(&mut self, report: Report, stop: Option<StopCause>) {
        self.step = None;
        let update = self.updates.ended(&report, stop, unix_seconds());
        self.send(update).await;
    }

    /// An update that cannot be sent now goes with the next subscription.
    async fn send(&mut self, update: Value) {
        if self.events.is_none() {
            return;
        }
        self.last_call = Instant::now();
        if self.agent.call("update", update).await.is_err() {
            self.lose_connection();
        }
    }
}
