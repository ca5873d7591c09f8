//! Converts a Marathon app's ports, checks and upgrade strategy for a GpuService.

use std::collections::BTreeMap;

use serde_json::json;

use super::task::{self, GivenVariables};
use crate::shared::fields::Fields;
use crate::shared::names::Names;
use crate::shared::settings::{self, non_empty};
use gpujob_core::api::{Check, EnvVar, FieldError, GpuServiceSpec, Step, TcpCheck, ValueFrom};
use gpujob_core::plan::variables;

pub struct Ports(Vec<Port>);

struct Port {
    /// The port's name in the manifest.
    name: String,
    written_name: Option<String>,
    /// The port's number in the app's variables, as in `PORT_8080`.
    known_number: Option<u16>,
    /// The port's number for clients.
    service_port: Option<u16>,
}

impl Ports {
    pub fn read(app: &mut Fields, container: &mut Fields, docker: &mut Fields) -> Result<Self, FieldError> {
        // Older versions of the API repeat the numbers of the other fields in `ports`.
        let numbers: Option<Vec<u16>> = app.take("ports")?;
        let has_definitions = app.has("portDefinitions");
        let mut mappings = container.objects("portMappings")?;
        mappings.extend(docker.objects("portMappings")?);
        let is_mapped = !mappings.is_empty();
        let entries = if is_mapped { mappings } else { app.objects("portDefinitions")? };
        settings::check_port_count(app, "id", entries.len().max(numbers.as_ref().map_or(0, Vec::len)))?;

        let mut names = Names::default();
        let mut ports = Vec::new();
        for (index, entry) in entries.into_iter().enumerate() {
            ports.push(Port::read(entry, index, is_mapped, &mut names)?);
        }
        if !is_mapped && !has_definitions {
            // Marathon gives one port to an app that declares none.
            for (index, number) in numbers.unwrap_or(vec![0]).into_iter().enumerate() {
                let number = Some(number).filter(|number| *number > 0);
                let name = format!("port{index}");
                ports.push(Port { name, written_name: None, known_number: number, service_port: number });
            }
        }
        Ok(Self(ports))
    }

    pub fn variables(&self, app_id: &str) -> GivenVariables {
        let app_id = format!("/{}", app_id.trim_start_matches('/'));
        let mut env = vec![EnvVar::literal("MARATHON_APP_ID", app_id)];
        for (index, port) in self.0.iter().enumerate() {
            let names = [
                (index == 0).then(|| "PORT".to_owned()),
                Some(format!("PORT{index}")),
                port.written_name.as_ref().map(|name| format!("PORT_{}", variables::suffix(name))),
                port.known_number.map(|number| format!("PORT_{number}")),
            ];
            let value_from = Some(ValueFrom { port: Some(port.name.clone()), ..ValueFrom::default() });
            env.extend(names.into_iter().flatten().map(|name| EnvVar {
                name,
                value: None,
                value_from: value_from.clone(),
            }));
        }
        GivenVariables { env, in_shell: self.shell_variables() }
    }

    fn shell_variables(&self) -> Vec<(&'static str, String)> {
        if self.0.is_empty() {
            return Vec::new();
        }
        let numbers: Vec<_> = self.0.iter().map(|port| format!("${}", variables::of_port(&port.name))).collect();
        vec![("HOST", "$GPUJOB_HOST".into()), ("PORTS", numbers.join(","))]
    }

    fn service_ports(&self) -> Option<BTreeMap<String, u16>> {
        let mut numbers = BTreeMap::new();
        for port in &self.0 {
            // A repeated number is left out. An app may have one number twice, for TCP and for UDP.
            if let Some(number) = port.service_port.filter(|number| numbers.values().all(|other| other != number)) {
                numbers.insert(port.name.clone(), number);
            }
        }
        Some(numbers)
    }
}

impl Port {
    fn read(mut entry: Fields, index: usize, is_mapped: bool, names: &mut Names) -> Result<Self, FieldError> {
        let written_name = entry.text("name")?;
        let name = names.assign(written_name.as_ref().unwrap_or(&format!("port{index}")), &entry, "name");
        // Zero lets Marathon choose the port.
        let mut number = |key| Ok::<_, FieldError>(entry.take::<u16>(key)?.filter(|number| *number > 0));
        let known_number = number(if is_mapped { "containerPort" } else { "port" })?;
        let service_port = number("servicePort")?.or(known_number);
        if is_mapped && let Some(number) = known_number {
            let note =
                format!("a task shares the agent's network, so it has to listen on $PORT{index}, not on {number}");
            entry.note("containerPort", note);
        }
        if entry.text("protocol")?.is_some_and(|protocol| protocol != "tcp") {
            entry.note("protocol", "the task may use the port for UDP, but the Service forwards only TCP");
        }
        entry.skip_defaults(&json!({"hostPort": 0}));
        Ok(Self { name, written_name, known_number, service_port })
    }
}

/// Gives the step its ports and checks, and returns the rest of the service's spec.
pub fn spec(app: &mut Fields, ports: &Ports, step: &mut Step) -> Result<GpuServiceSpec, FieldError> {
    step.ports = non_empty(ports.0.iter().map(|port| port.name.clone()).collect());
    for mut written in app.objects("healthChecks")? {
        if step.readiness.is_some() {
            written.leave_out("a task has one check of its health, and an earlier one was taken");
            continue;
        }
        match probe(&mut written, ports, step)? {
            Ok(probe) => set_health_check(written, probe, step)?,
            Err(why) => written.leave_out(why),
        }
    }
    for (index, written) in app.objects("readinessChecks")?.into_iter().enumerate() {
        if index > 0 {
            written.leave_out("a task has one check of its readiness");
        } else {
            step.readiness = Some(readiness_check(written, ports)?);
        }
    }

    drop_curl_variables(app, step);
    let replicas = app.take("instances")?.unwrap_or(1);
    let mut strategy = app.object("upgradeStrategy")?;
    let count = f64::from(replicas).max(1.0);
    let healthy = (count * strategy.amount("minimumHealthCapacity")?.unwrap_or(1.0)).ceil();
    let max_unavailable = (count - healthy).max(0.0) as u32;
    let mut max_surge = (count * strategy.amount("maximumOverCapacity")?.unwrap_or(1.0)).floor() as u32;
    if max_unavailable == 0 {
        // Allow at least one extra replica, as Marathon does. Otherwise no edit could be rolled out.
        max_surge = max_surge.max(1);
        if step.settings.resources.as_ref().is_some_and(|resources| resources.gpu.is_some()) {
            let note = "becomes maxUnavailable 0, so an edit waits until the GPUs for one more replica are free";
            app.note("upgradeStrategy", note);
        }
    }
    Ok(GpuServiceSpec {
        replicas: Some(replicas),
        max_unavailable: Some(max_unavailable),
        max_surge: Some(max_surge),
        service_ports: ports.service_ports(),
        ..GpuServiceSpec::default()
    })
}

/// Removes the variables that `variables::check_for_curl` refuses for an image's entrypoint with an HTTP check.
fn drop_curl_variables(app: &Fields, step: &mut Step) {
    let has_http_check = step.readiness.iter().chain(&step.liveness).any(|check| check.http.is_some());
    let Some(env) = step.settings.env.as_mut().filter(|_| has_http_check && step.command.is_none()) else { return };
    env.retain(|variable| {
        let checked = variables::check_for_curl(&variable.name);
        checked.inspect_err(|why| app.note("env", format!("not carried over: {why}"))).is_ok()
    });
}

#[derive(Clone, Copy, PartialEq)]
enum Protocol {
    Http,
    Https,
    Tcp,
    Command,
}

/// Returns a check without its timing, or why there can be none.
fn probe(written: &mut Fields, ports: &Ports, step: &Step) -> Result<Result<Check, &'static str>, FieldError> {
    let protocols = [
        ("HTTP", Protocol::Http),
        ("MESOS_HTTP", Protocol::Http),
        ("HTTPS", Protocol::Https),
        ("MESOS_HTTPS", Protocol::Https),
        ("TCP", Protocol::Tcp),
        ("MESOS_TCP", Protocol::Tcp),
        ("COMMAND", Protocol::Command),
    ];
    let protocol = written.choice("protocol", &protocols)?.unwrap_or(Protocol::Http);
    let path = written.text("path")?;
    let index = written.take::<usize>("portIndex")?.unwrap_or(0);
    if protocol == Protocol::Command {
        let line: String = written.object("command")?.require("value")?;
        let mut known = step.settings.env.iter().flatten().map(|variable| variable.name.clone()).collect();
        let line = task::exports(&ports.shell_variables(), &mut known) + &line;
        task::note_lost_variables(written, "command", &line, &known);
        if step.command.is_none() {
            return Ok(Err("an image's entrypoint cannot be checked by a command; give it an http or tcp check"));
        }
        return Ok(Ok(settings::command_check(vec!["/bin/sh".into(), "-c".into(), line])));
    }
    let port = match written.take::<u16>("port")? {
        Some(number) => ports.0.iter().find(|port| port.known_number == Some(number)),
        None => ports.0.get(index),
    };
    Ok(port.map(|port| port_check(written, protocol, port, path)).ok_or("its port is not one of the app's"))
}

/// Returns a check without its timing.
fn port_check(written: &Fields, protocol: Protocol, port: &Port, path: Option<String>) -> Check {
    if protocol == Protocol::Http {
        return settings::http_check(port.name.clone(), path);
    }
    if protocol == Protocol::Https {
        written.note("protocol", "becomes a check that the port takes a connection");
    }
    Check { tcp: Some(TcpCheck { port: port.name.clone() }), ..Check::default() }
}

/// One health check becomes both readiness and liveness, since in Marathon one failure takes a task out of the load
/// balancer, and several in a row kill the task.
fn set_health_check(mut written: Fields, probe: Check, step: &mut Step) -> Result<(), FieldError> {
    let check = Check {
        initial_delay_seconds: Some(written.take("delaySeconds")?.unwrap_or(15)),
        period_seconds: Some(written.take("intervalSeconds")?.unwrap_or(60)),
        timeout_seconds: Some(written.take("timeoutSeconds")?.unwrap_or(20)),
        ..probe
    };
    let startup_seconds = Some(written.take("gracePeriodSeconds")?.unwrap_or(300));
    // Zero means that the task is never killed.
    let failures = written.take("maxConsecutiveFailures")?.unwrap_or(3);
    if failures > 0 {
        step.liveness = Some(Check { failure_threshold: Some(failures), startup_seconds, ..check.clone() });
    }
    step.readiness = Some(Check { failure_threshold: Some(1), ..check });
    written.skip_defaults(&json!({"ignoreHttp1xx": false, "ipProtocol": "IPv4"}));
    Ok(())
}

fn readiness_check(mut written: Fields, ports: &Ports) -> Result<Check, FieldError> {
    let name = written.text("portName")?.unwrap_or("http-api".into());
    let Some(port) = ports.0.iter().find(|port| port.written_name.as_ref() == Some(&name)) else {
        return Err(written.error("portName", format!("the app has no port named {name:?}")));
    };
    let path = written.text("path")?;
    let period_seconds = Some(written.take("intervalSeconds")?.unwrap_or(30));
    let timeout_seconds = Some(written.take("timeoutSeconds")?.unwrap_or(10));
    let protocol = written.choice("protocol", &[("HTTP", Protocol::Http), ("HTTPS", Protocol::Https)])?;
    let probe = port_check(&written, protocol.unwrap_or(Protocol::Http), port, path);
    written.text("name")?;
    written.skip_defaults(&json!({"httpStatusCodesForReady": [200], "preserveLastResponse": false}));
    Ok(Check { period_seconds, timeout_seconds, ..probe })
}
