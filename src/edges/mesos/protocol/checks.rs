//! Encodes a task's checks, and decodes what its updates say of them.

use super::wire::{self, ProbeKind};
use gpujob_core::model::check::{Check, CheckResult, Health, Probe};

/// Mesos's two kinds of check have the same probes in different fields.
struct Probes {
    kind: ProbeKind,
    command: Option<wire::Command>,
    http: Option<wire::HttpProbe>,
    tcp: Option<wire::TcpProbe>,
}

impl Probes {
    fn of(probe: &Probe<u16>) -> Self {
        let blank = |kind| Self { kind, command: None, http: None, tcp: None };
        match probe {
            Probe::Http { port, path } => Self {
                http: Some(wire::HttpProbe { port: (*port).into(), path: path.clone() }),
                ..blank(ProbeKind::Http)
            },
            Probe::Tcp { port } => Self { tcp: Some(wire::TcpProbe { port: (*port).into() }), ..blank(ProbeKind::Tcp) },
            Probe::Command(argv) => {
                let command =
                    wire::Command { program: argv.first().cloned(), argv: argv.clone(), ..Default::default() };
                Self { command: Some(command), ..blank(ProbeKind::Command) }
            }
        }
    }
}

pub fn encode_readiness(Check { probe, timing }: &Check<u16>) -> wire::Check {
    let Probes { kind, command, http, tcp } = Probes::of(probe);
    wire::Check {
        kind: kind.into(),
        command: command.map(|command| wire::check::CommandProbe { command }),
        http,
        tcp,
        delay_seconds: timing.initial_delay.as_secs_f64(),
        interval_seconds: timing.period.as_secs_f64(),
        timeout_seconds: timing.timeout.as_secs_f64(),
    }
}

pub fn encode_liveness(Check { probe, timing }: &Check<u16>) -> wire::HealthCheck {
    let Probes { kind, command, http, tcp } = Probes::of(probe);
    wire::HealthCheck {
        kind: kind.into(),
        command,
        http,
        tcp,
        delay_seconds: timing.initial_delay.as_secs_f64(),
        interval_seconds: timing.period.as_secs_f64(),
        timeout_seconds: timing.timeout.as_secs_f64(),
        consecutive_failures: timing.failure_threshold,
        grace_period_seconds: timing.startup.as_secs_f64(),
    }
}

pub fn decode_health(status: &wire::Status) -> Health {
    Health {
        readiness: status.check_status.as_ref().map(decode_result),
        is_unhealthy: status.healthy == Some(false),
        is_being_killed: status.state == i32::from(wire::status::State::Killing),
    }
}

fn decode_result(status: &wire::CheckStatus) -> CheckResult {
    let exit_code = status.command.and_then(|command| command.exit_code).map(CheckResult::ExitCode);
    let http_status = status.http.and_then(|http| http.status_code).map(CheckResult::HttpStatus);
    let connection = status.tcp.and_then(|tcp| tcp.succeeded).map(CheckResult::Connected);
    exit_code.or(http_status).or(connection).unwrap_or(CheckResult::NoAnswer)
}
