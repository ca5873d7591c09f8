//! Runs the readiness and liveness checks.

use std::future::pending;
use std::process::Stdio;
use std::time::Duration;

use http::Request;
use nix::sys::signal::{Signal, killpg};
use tokio::net::TcpStream;
use tokio::time::{Instant, sleep, timeout};

use crate::channel::{Event, Sender};
use crate::enter::Surroundings;
use crate::processes::{Children, failure_to_start};
use gpujob_contract::instructions::{Check, Probe, Timing};
use gpujob_contract::report::CheckResult;

pub struct Checker<'a> {
    pub children: &'a Children,
    pub surroundings: &'a Surroundings,
}

impl Checker<'_> {
    /// Reports each change of the result, and never returns. The controller applies the thresholds.
    pub async fn report_readiness(&self, check: Option<&Check<u16>>, events: &Sender) {
        let Some(check) = check else { return pending().await };
        let mut last = CheckResult::NoAnswer;
        sleep(check.timing.initial_delay).await;
        loop {
            let result = self.probe(check).await;
            if result != last {
                events.send(&Event::Readiness(result)).await;
            }
            last = result;
            sleep(check.timing.period).await;
        }
    }

    /// Returns the last result, once the check has failed often enough in a row.
    pub async fn until_unhealthy(&self, check: Option<&Check<u16>>) -> CheckResult {
        let Some(check) = check else { return pending().await };
        let (start, mut failures) = (Instant::now(), Failures::default());
        sleep(check.timing.initial_delay).await;
        loop {
            let result = self.probe(check).await;
            if failures.are_fatal_after(result, start.elapsed(), &check.timing) {
                return result;
            }
            sleep(check.timing.period).await;
        }
    }

    async fn probe(&self, Check { probe, timing }: &Check<u16>) -> CheckResult {
        let result = match probe {
            Probe::Http { port, path } => timeout(timing.timeout, get(*port, path)).await.ok().flatten(),
            Probe::Tcp { port } => {
                let connection = timeout(timing.timeout, TcpStream::connect(("127.0.0.1", *port))).await;
                connection.ok().map(|connection| CheckResult::Connected(connection.is_ok()))
            }
            Probe::Command(argv) => self.run(argv, timing.timeout).await,
        };
        result.unwrap_or(CheckResult::NoAnswer)
    }

    async fn run(&self, argv: &[String], limit: Duration) -> Option<CheckResult> {
        let mut command = self.surroundings.command(argv);
        let child = match self.children.spawn(command.stdin(Stdio::null()).stdout(Stdio::null()).stderr(Stdio::null()))
        {
            Ok(child) => child,
            Err(error) => return Some(CheckResult::ExitCode(failure_to_start("", &error).0.into())),
        };
        let Ok(status) = timeout(limit, child.end).await else {
            killpg(child.group, Signal::SIGKILL).ok();
            return None;
        };
        Some(CheckResult::ExitCode(status.ok()?.code()?))
    }
}

async fn get(port: u16, path: &str) -> Option<CheckResult> {
    let request = Request::get(format!("http://127.0.0.1:{port}{path}")).body(Default::default()).ok()?;
    Some(CheckResult::HttpStatus(crate::http::send(request, None).await.ok()?.status().as_u16().into()))
}

#[derive(Default)]
struct Failures {
    in_a_row: u32,
    has_passed: bool,
}

impl Failures {
    fn are_fatal_after(&mut self, result: CheckResult, since_start: Duration, timing: &Timing) -> bool {
        if result.passes() {
            *self = Self { in_a_row: 0, has_passed: true };
        } else if self.has_passed || since_start > timing.startup {
            self.in_a_row += 1;
        }
        self.in_a_row >= timing.failure_threshold
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn failures_count_in_a_row_and_only_after_the_first_success_or_the_startup() {
        let second = Duration::from_secs(1);
        let timing = Timing {
            initial_delay: Duration::ZERO,
            period: second,
            timeout: second,
            failure_threshold: 2,
            success_threshold: 1,
            startup: 4 * second,
        };
        // Each character is the result of one second.
        for (results, fatal_at) in [("xxxxxxx", Some(6)), ("+xx", Some(2)), ("+x+x+x+x+", None)] {
            let mut failures = Failures::default();
            let fatal = (0..).zip(results.chars()).find(|(elapsed, result)| {
                failures.are_fatal_after(CheckResult::Connected(*result == '+'), *elapsed * second, &timing)
            });
            assert_eq!(fatal.map(|(elapsed, _)| elapsed), fatal_at, "{results}");
        }
    }
}
