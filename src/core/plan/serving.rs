//! The ports and the checks of a step's tasks.

use std::collections::BTreeMap;

use super::action::{check_no_nul, check_program_name};
use crate::api::{self, FieldError, MAX_CHECK_SECONDS, MAX_PORTS, MAX_THRESHOLD};
use crate::model::check::{Check, Checks, Probe, Timing};
use crate::model::ids::is_dns_label;
use crate::model::time::seconds;

#[derive(Clone, Debug, Default)]
pub struct Serving {
    /// In the order in which they were written.
    pub ports: Vec<String>,
    pub checks: Checks<String>,
}

#[derive(Clone, Copy)]
pub struct ServingFields<'a> {
    pub path: &'a str,
    pub ports: &'a Option<Vec<String>>,
    pub readiness: &'a Option<api::Check>,
    pub liveness: &'a Option<api::Check>,
}

impl Serving {
    /// `levels` has the step's fields, then a group's if any. Ports are joined, and a group's check wins.
    pub fn new(levels: &[ServingFields], is_entrypoint: bool) -> Result<Option<Self>, FieldError> {
        let mut serving = Self::default();
        for level in levels {
            serving.add_ports(level)?;
        }
        let last = |check_of: fn(ServingFields) -> &Option<api::Check>| {
            levels.iter().rev().find_map(|level| Some((level.path, check_of(*level).as_ref()?)))
        };
        if let Some((path, check)) = last(|level| level.readiness) {
            let path = format!("{path}.readiness");
            if check.startup_seconds.is_some() {
                return Err(FieldError::new(format!("{path}.startupSeconds"), "is only for liveness; remove it"));
            }
            serving.checks.readiness = Some(serving.plan_check(&path, check, is_entrypoint)?);
        }
        if let Some((path, check)) = last(|level| level.liveness) {
            let path = format!("{path}.liveness");
            if check.success_threshold.is_some_and(|threshold| threshold != 1) {
                return Err(FieldError::new(format!("{path}.successThreshold"), "is only for readiness; remove it"));
            }
            serving.checks.liveness = Some(serving.plan_check(&path, check, is_entrypoint)?);
        }
        let is_empty = serving.ports.is_empty() && serving.all_checks().next().is_none();
        Ok(if is_empty { None } else { Some(serving) })
    }

    fn add_ports(&mut self, level: &ServingFields) -> Result<(), FieldError> {
        for (index, name) in level.ports.iter().flatten().enumerate() {
            let error = |message: String| Err(FieldError::new(format!("{}.ports[{index}]", level.path), message));
            if !is_dns_label(name) {
                return error("must be a name of 1 to 63 lower-case letters, digits and dashes".into());
            }
            if self.ports.contains(name) {
                return error(format!("repeats {name}; name each port once"));
            }
            if self.ports.len() == MAX_PORTS {
                return error(format!("is one more than the {MAX_PORTS} ports that a task may have; remove it"));
            }
            self.ports.push(name.clone());
        }
        Ok(())
    }

    fn plan_check(&self, path: &str, check: &api::Check, is_entrypoint: bool) -> Result<Check<String>, FieldError> {
        let probe = match (&check.http, &check.tcp, &check.command) {
            (Some(http), None, None) => {
                let url_path = http.path.clone().unwrap_or("/".into());
                if !url_path.starts_with('/') || !url_path.bytes().all(|byte| byte.is_ascii_graphic()) {
                    let message = "must start with a slash, and have spaces and other such characters percent-encoded";
                    return Err(FieldError::new(format!("{path}.http.path"), message));
                }
                Probe::Http { port: self.declared_port(&format!("{path}.http.port"), &http.port)?, path: url_path }
            }
            (None, Some(tcp), None) => Probe::Tcp { port: self.declared_port(&format!("{path}.tcp.port"), &tcp.port)? },
            (None, None, Some(command)) => plan_command(&format!("{path}.command"), command, is_entrypoint)?,
            _ => return Err(FieldError::with_colon(path, "set exactly one of http, tcp and command")),
        };
        let duration = |written: Option<u32>, default| seconds(written.unwrap_or(default).min(MAX_CHECK_SECONDS));
        let timing = Timing {
            initial_delay: duration(check.initial_delay_seconds, 0),
            period: duration(check.period_seconds, 10).max(seconds(1)),
            timeout: duration(check.timeout_seconds, 1).max(seconds(1)),
            failure_threshold: check.failure_threshold.unwrap_or(3).clamp(1, MAX_THRESHOLD),
            success_threshold: check.success_threshold.unwrap_or(1).clamp(1, MAX_THRESHOLD),
            startup: duration(check.startup_seconds, 300),
        };
        Ok(Check { probe, timing })
    }

    pub fn declared_port(&self, field: &str, name: &String) -> Result<String, FieldError> {
        if self.ports.contains(name) {
            return Ok(name.clone());
        }
        let fix = if self.ports.is_empty() {
            "add that name to ports".into()
        } else {
            format!("add it there, or use one of {}", self.ports.join(", "))
        };
        Err(FieldError::new(field, format!("is {name:?}, which is not in ports; {fix}")))
    }

    fn all_checks(&self) -> impl Iterator<Item = &Check<String>> {
        self.checks.readiness.iter().chain(&self.checks.liveness)
    }

    pub fn has_http_check(&self) -> bool {
        self.all_checks().any(|check| matches!(check.probe, Probe::Http { .. }))
    }

    /// The checks of a task that was given these ports.
    pub fn checks_for(&self, ports: &BTreeMap<&str, u16>) -> Checks<u16> {
        let for_task = |check: &Option<Check<String>>| {
            let Check { probe, timing } = check.as_ref()?;
            let probe = match probe {
                Probe::Http { port, path } => Probe::Http { port: *ports.get(port.as_str())?, path: path.clone() },
                Probe::Tcp { port } => Probe::Tcp { port: *ports.get(port.as_str())? },
                Probe::Command(command) => Probe::Command(command.clone()),
            };
            Some(Check { probe, timing: *timing })
        };
        Checks { readiness: for_task(&self.checks.readiness), liveness: for_task(&self.checks.liveness) }
    }
}

fn plan_command(field: &str, command: &[String], is_entrypoint: bool) -> Result<Probe<String>, FieldError> {
    if is_entrypoint {
        return Err(FieldError::new(
            field,
            "would run as root, since the step runs an entrypoint; set its command, or use http or tcp",
        ));
    }
    check_no_nul(field, command)?;
    check_program_name(field, command)?;
    Ok(Probe::Command(command.into()))
}
