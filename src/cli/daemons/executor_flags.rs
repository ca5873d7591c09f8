//! The controller's flags that say how agents get the executor.

use std::net::{IpAddr, Ipv6Addr, SocketAddr};

use anyhow::Context;
use clap::Args;
use kube::Client;

use crate::shared::flags::parse_dns_label;
use gpujob_daemons::controller::executor::{Advertised, ExecutorServer, ExecutorSource};

#[derive(Args)]
#[command(next_help_heading = "Executor")]
pub struct ExecutorFlags {
    /// Where `gpujob executor --write` has installed it on every agent [default: agents fetch it from the controller]
    #[arg(long, env = "GPUJOB_EXECUTOR_PATH", value_parser = parse_path, conflicts_with_all = ["advertise_address", "executor_address", "executor_service"], value_name = "PATH")]
    executor_path: Option<String>,
    /// Where agents fetch it from the controller [default: the --executor-address]
    #[arg(long, env = "GPUJOB_ADVERTISE_ADDRESS", value_parser = parse_host_and_port, value_name = "HOST:PORT")]
    advertise_address: Option<HostAndPort>,
    /// Serves it, and nothing else [default: the IP that routes to the master; the advertised port, else 5057, else any]
    #[arg(long, env = "GPUJOB_EXECUTOR_ADDRESS", value_name = "IP:PORT")]
    executor_address: Option<SocketAddr>,
    /// In a pod: advertise the node port of this Service, which is in the controller's namespace
    #[arg(long, env = "GPUJOB_EXECUTOR_SERVICE", value_parser = parse_dns_label, requires = "node_ip", conflicts_with = "advertise_address", value_name = "NAME")]
    executor_service: Option<String>,
    /// The address of the pod's node, for --executor-service
    #[arg(long, env = "GPUJOB_NODE_IP", value_name = "IP")]
    node_ip: Option<IpAddr>,
}

#[derive(Clone, Debug, PartialEq)]
struct HostAndPort {
    /// An IPv6 address has no brackets here.
    host: String,
    port: u16,
}

impl ExecutorFlags {
    pub fn into_source(
        self,
        carried: Option<&'static [u8]>,
        client: &Client,
        namespace: &str,
    ) -> anyhow::Result<ExecutorSource> {
        if let Some(path) = self.executor_path {
            return Ok(ExecutorSource::Installed { path });
        }
        let program = carried.context(
            "only a gpujob that is built for Linux can serve the executor; install it on the agents with \
             `gpujob executor --write` there, and set --executor-path",
        )?;
        let advertised = match (self.advertise_address, self.executor_service, self.node_ip) {
            (Some(HostAndPort { host, port }), _, _) => Advertised::Given { host, port },
            (None, Some(service), Some(node_ip)) => {
                Advertised::NodePort { node_ip, client: client.clone(), namespace: namespace.into(), service }
            }
            _ => Advertised::ListeningAddress,
        };
        let server = ExecutorServer::new(program, advertised, self.executor_address);
        Ok(ExecutorSource::Served(Box::new(server.context("cannot listen on --executor-address")?)))
    }
}

fn parse_path(text: &str) -> Result<String, &'static str> {
    if !text.starts_with('/') || text.ends_with('/') {
        return Err("give the file's absolute path on the agents, such as /usr/local/bin/gpujob-executor");
    }
    Ok(text.into())
}

fn parse_host_and_port(text: &str) -> Result<HostAndPort, &'static str> {
    const MALFORMED: &str = "give a host and a port, such as gpujob.example.org:5057, 10.0.0.5:5057 or [fd00::5]:5057";
    let (host, port) = text.rsplit_once(':').ok_or(MALFORMED)?;
    let port = port.parse().ok().filter(|port| *port != 0).ok_or(MALFORMED)?;
    let in_brackets = host.strip_prefix('[').and_then(|rest| rest.strip_suffix(']'));
    let is_valid = match in_brackets {
        Some(address) => address.parse::<Ipv6Addr>().is_ok(),
        None => !host.is_empty() && host.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"-._".contains(&byte)),
    };
    if !is_valid {
        return Err(MALFORMED);
    }
    let host = in_brackets.unwrap_or(host);
    if host.parse::<IpAddr>().is_ok_and(|ip| ip.is_unspecified()) {
        return Err("agents cannot connect to that; to listen on every interface, give it to --executor-address");
    }
    Ok(HostAndPort { host: host.into(), port })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_advertised_address_is_a_host_and_a_port_that_an_agent_can_connect_to() {
        for (text, host) in [("a.example:80", "a.example"), ("10.0.0.5:80", "10.0.0.5"), ("[fd00::5]:80", "fd00::5")] {
            assert_eq!(parse_host_and_port(text), Ok(HostAndPort { host: host.into(), port: 80 }));
        }
        for text in
            ["a", ":80", "a:0", "a:65536", "http://a:80", "a:80/b", "me@a:80", "::5:80", "0.0.0.0:80", "[::]:80"]
        {
            assert!(parse_host_and_port(text).is_err(), "{text}");
        }
    }
}
