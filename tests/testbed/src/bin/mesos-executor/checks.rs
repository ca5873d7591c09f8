//! Runs a task's `check` and its `health_check`.

use std::net::TcpStream;
use std::process::{Command, Stdio};
use std::thread::{sleep, spawn};
use std::time::{Duration, Instant};

use nix::sys::signal::Signal;
use serde_json::{Value, json};

use crate::command::signal_tree;

fn seconds(check: &Value, field: &str, default: f64) -> Duration {
    Duration::from_secs_f64(check[field].as_f64().unwrap_or(default))
}

/// Calls `take` with each result, until that returns false. A probe that times out or cannot be made gives null.
fn repeat(check: Value, command: Value, mut take: impl FnMut(Value) -> bool + Send + 'static) {
    spawn(move || {
        sleep(seconds(&check, "delay_seconds", 15.0));
        while take(probe(&check, &command, seconds(&check, "timeout_seconds", 20.0))) {
            sleep(seconds(&check, "interval_seconds", 10.0));
        }
    });
}

fn probe(check: &Value, command: &Value, timeout: Duration) -> Value {
    match check["type"].as_str().unwrap() {
        "HTTP" => {
            let url =
                format!("http://127.0.0.1:{}{}", check["http"]["port"], check["http"]["path"].as_str().unwrap_or("/"));
            let config =
                ureq::Agent::config_builder().http_status_as_error(false).proxy(None).timeout_global(Some(timeout));
            json!(config.build().new_agent().get(url).call().ok().map(|response| response.status().as_u16()))
        }
        "TCP" => json!(TcpStream::connect(format!("127.0.0.1:{}", check["tcp"]["port"])).is_ok()),
        _ => json!(exit_code(command, timeout)),
    }
}

fn exit_code(command: &Value, timeout: Duration) -> Option<i32> {
    let mut argv = vec!["sh", "-c", command["value"].as_str()?];
    if command["shell"] == false {
        argv = command["arguments"].as_array()?.iter().filter_map(Value::as_str).collect();
    }
    let mut child = Command::new(argv[0])
        .args(&argv[1..])
        .env_remove(crate::TOKEN_VARIABLE)
        .stdin(Stdio::null())
        .stdout(std::io::stderr())
        .spawn()
        .ok()?;
    let started = Instant::now();
    while child.try_wait().unwrap().is_none() {
        if started.elapsed() > timeout {
            signal_tree(child.id(), Signal::SIGKILL);
        }
        sleep(Duration::from_millis(10));
    }
    child.wait().unwrap().code()
}

/// The `check_status` of an update, for a result that may be null.
pub fn check_status(check: &Value, result: Value) -> Value {
    let (kind, field) = match check["type"].as_str().unwrap() {
        "HTTP" => ("http", "status_code"),
        "TCP" => ("tcp", "succeeded"),
        _ => ("command", "exit_code"),
    };
    json!({"type": check["type"], kind: if result.is_null() { json!({}) } else { json!({field: result}) }})
}

/// `changed` gets each new `check_status`.
pub fn start_check(check: &Value, changed: impl Fn(Value) -> bool + Send + 'static) {
    let (own, mut last) = (check.clone(), Value::Null);
    repeat(check.clone(), check["command"]["command"].clone(), move |result| {
        result == std::mem::replace(&mut last, result.clone()) || changed(check_status(&own, result))
    });
}

pub enum Health {
    Good,
    Bad,
    /// The task is to be killed.
    Fatal,
}

pub fn start_health_check(check: &Value, report: impl Fn(Health) -> bool + Send + 'static) {
    let grace_ends = Instant::now() + seconds(check, "grace_period_seconds", 10.0);
    let limit = check["consecutive_failures"].as_u64().unwrap_or(3);
    let is_http = check["type"] == "HTTP";
    let mut has_ever_passed = false;
    let mut failures = 0;
    repeat(check.clone(), check["command"].clone(), move |result| {
        let passes = if is_http {
            result.as_u64().is_some_and(|status| (200..400).contains(&status))
        } else {
            result == 0 || result == true
        };
        if passes {
            let is_news = !has_ever_passed || failures > 0;
            has_ever_passed = true;
            failures = 0;
            return !is_news || report(Health::Good);
        }
        if !has_ever_passed && Instant::now() < grace_ends {
            return true;
        }
        failures += 1;
        report(if failures >= limit { Health::Fatal } else { Health::Bad })
    });
}
