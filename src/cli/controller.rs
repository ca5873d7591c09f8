//! `gpujob controller`

use std::net::SocketAddr;
use std::path::PathBuf;

use anyhow::{Context, anyhow};
use clap::{ArgAction, Args, value_parser};
use tokio::net::TcpListener;
use tokio::signal::unix::{SignalKind, signal};
use tracing::Level;
use tracing_subscriber::filter::Targets;
use tracing_subscriber::prelude::*;

use crate::controller::{Controller, metrics::Metrics, probes};
use crate::engine::config::{Config, Policy, Scoped, UserName, is_dns_label};
use crate::engine::spec::paths::HostPath;
use crate::engine::time::seconds;
use crate::mesos::discovery::Masters;
use crate::mesos::http::{Credentials, Http};
use crate::mesos::session::Identity;

#[derive(Args)]
pub struct Flags {
    /// The masters: host:port or URLs, separated by commas, or zk://host:port,.../path
    #[arg(long, env = "GPUJOB_MESOS_MASTER", hide_env_values = true, value_name = "ADDRESSES")]
    mesos_master: String,
    /// A role to take offers under (repeatable)
    #[arg(long, env = "GPUJOB_MESOS_ROLE", value_delimiter = ',', default_value = "gpujob", value_parser = role, value_name = "ROLE")]
    mesos_role: Vec<String>,
    /// The framework's principal [default: the user name in --mesos-username-file]
    #[arg(long, env = "GPUJOB_MESOS_PRINCIPAL", value_name = "NAME")]
    mesos_principal: Option<String>,
    /// The user name for Basic authentication to the masters
    #[arg(long, env = "GPUJOB_MESOS_USERNAME_FILE", requires = "mesos_password_file", value_name = "FILE")]
    mesos_username_file: Option<PathBuf>,
    /// Its password
    #[arg(long, env = "GPUJOB_MESOS_PASSWORD_FILE", requires = "mesos_username_file", value_name = "FILE")]
    mesos_password_file: Option<PathBuf>,
    /// Instead: the whole value of the Authorization header
    #[arg(long, env = "GPUJOB_MESOS_AUTHORIZATION_FILE", conflicts_with = "mesos_username_file", value_name = "FILE")]
    mesos_authorization_file: Option<PathBuf>,
    /// The Authorization header for reading logs from agents, which never get the masters' credentials
    #[arg(long, env = "GPUJOB_AGENT_AUTHORIZATION_FILE", value_name = "FILE")]
    agent_authorization_file: Option<PathBuf>,
    /// The authorities (PEM) that sign masters' and agents' certificates. Makes host:port and zk:// use TLS
    #[arg(long, env = "GPUJOB_MESOS_CA_FILE", value_name = "FILE")]
    mesos_ca_file: Option<PathBuf>,
    /// Reconnect after this long without a word from the master, which sends one every 15 seconds
    #[arg(long, env = "GPUJOB_MESOS_SILENCE_SECONDS", default_value_t = 50, value_parser = value_parser!(u32).range(16..), value_name = "N")]
    mesos_silence_seconds: u32,
    /// Names the Mesos framework, the Lease and the ConfigMap NAME-framework
    #[arg(long, env = "GPUJOB_FRAMEWORK_NAME", default_value = "gpujob", value_parser = label, value_name = "NAME")]
    framework_name: String,
    /// Holds the Lease and the framework id [default: the pod's, else the context's]
    #[arg(long, env = "GPUJOB_NAMESPACE", value_parser = label)]
    namespace: Option<String>,
    /// A namespace whose jobs to run (repeatable) [default: all]
    #[arg(long, env = "GPUJOB_WATCH_NAMESPACE", value_delimiter = ',', value_parser = label, value_name = "NAMESPACE")]
    watch_namespace: Vec<String>,
    /// Serves /metrics, /healthz and /readyz
    #[arg(long, env = "GPUJOB_METRICS_ADDRESS", default_value = "127.0.0.1:8080", value_name = "IP:PORT")]
    metrics_address: SocketAddr,
    /// How long a standby waits for a leader that has died
    #[arg(long, env = "GPUJOB_LEASE_DURATION_SECONDS", default_value_t = 15, value_parser = value_parser!(u32).range(1..=3600), value_name = "N")]
    lease_duration_seconds: u32,
    /// How long an unreachable task is waited for under onUnreachable: Relaunch, and by a deletion
    #[arg(long, env = "GPUJOB_UNREACHABLE_GRACE_SECONDS", default_value_t = 300, value_name = "N")]
    unreachable_grace_seconds: u32,
    /// How long a step lets smaller ones pass before an agent is drained for it
    #[arg(long, env = "GPUJOB_DRAIN_AFTER_SECONDS", default_value_t = 20, value_name = "N")]
    drain_after_seconds: u32,
    /// How often a step runs again after failures that are not its own
    #[arg(long, env = "GPUJOB_INFRASTRUCTURE_RETRIES", default_value_t = 10, value_name = "N")]
    infrastructure_retries: u32,
    /// The Unix user that steps run as (repeatable) [default: nobody]
    #[arg(long, env = "GPUJOB_TASK_USER", value_delimiter = ',', value_name = "[NAMESPACE=]USER")]
    task_user: Vec<Scoped<UserName>>,
    /// A user that runAsUser may name (repeatable)
    #[arg(long, env = "GPUJOB_ALLOW_USER", value_delimiter = ',', value_name = "[NAMESPACE=]USER")]
    allow_user: Vec<Scoped<UserName>>,
    /// A folder of the agents that volumes, sharedPath and fetch may name, with all below it (repeatable)
    #[arg(long, env = "GPUJOB_ALLOW_HOST_PATH", value_delimiter = ',', value_name = "[NAMESPACE=]PATH")]
    allow_host_path: Vec<Scoped<HostPath>>,
    /// Whether a failed step's last lines of stderr are copied into its status
    #[arg(long, env = "GPUJOB_LOG_TAIL", default_value_t = true, action = ArgAction::Set, value_name = "BOOL")]
    log_tail: bool,
    /// error, warn, info or debug
    #[arg(long, env = "GPUJOB_LOG_LEVEL", default_value = "info", value_name = "LEVEL")]
    log_level: Level,
    /// One line of text, or one JSON object, for each entry
    #[arg(long, env = "GPUJOB_LOG_FORMAT", default_value = "text", value_parser = ["text", "json"], value_name = "FORMAT")]
    log_format: String,
}

fn label(text: &str) -> Result<String, &'static str> {
    is_dns_label(text).then(|| text.into()).ok_or("use 1 to 63 lower-case letters, digits and dashes")
}

fn role(text: &str) -> Result<String, &'static str> {
    let is_part = |part: &str| !matches!(part, "" | "." | ".." | "*") && !part.starts_with('-');
    let valid =
        text == "*" || text.split('/').all(is_part) && !text.contains(|c: char| c.is_whitespace() || c.is_control());
    valid.then(|| text.into()).ok_or("a role is * or names separated by slashes, without spaces or a leading dash")
}

pub fn run(flags: Flags) -> anyhow::Result<()> {
    // Libraries' own logs can quote whole responses, Secrets included.
    let own = Targets::new().with_target("gpujob", flags.log_level);
    let lines = tracing_subscriber::fmt::layer().with_writer(std::io::stderr);
    let lines = if flags.log_format == "json" { lines.json().flatten_event(true).boxed() } else { lines.boxed() };
    tracing_subscriber::registry().with(lines).with(own).init();
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
    let result = runtime.block_on(serve(flags));
    // A name lookup that hangs must not hold up the exit.
    runtime.shutdown_background();
    result
}

async fn serve(flags: Flags) -> anyhow::Result<()> {
    let (mut terminate, mut interrupt) = (signal(SignalKind::terminate())?, signal(SignalKind::interrupt())?);
    let address = flags.metrics_address;
    let controller = build(flags).await?;
    let listener =
        TcpListener::bind(address).await.with_context(|| format!("cannot listen on --metrics-address {address}"))?;
    tracing::info!(address = %listener.local_addr()?, "serving probes");
    tokio::spawn(probes::serve(listener, controller.metrics.clone()));
    let shutdown = async {
        tokio::select! {
            _ = terminate.recv() => {}
            _ = interrupt.recv() => {}
        }
    };
    controller.run(shutdown).await;
    Ok(())
}

async fn build(mut flags: Flags) -> anyhow::Result<Controller> {
    let ca_file = flags.mesos_ca_file.as_deref();
    let masters = Masters::parse(&flags.mesos_master, ca_file.is_some())
        .map_err(|problem| anyhow!("--mesos-master: {problem}"))?;
    let header = |file: Option<PathBuf>| file.map(Credentials::Authorization).unwrap_or_default();
    let credentials = match flags.mesos_username_file.zip(flags.mesos_password_file) {
        Some((username, password)) => Credentials::Basic { username, password },
        None => header(flags.mesos_authorization_file),
    };
    let (master_http, agent_http) =
        (Http::new(ca_file, credentials)?, Http::new(ca_file, header(flags.agent_authorization_file))?);

    let mut kube = kube::Config::infer().await.context("cannot find Kubernetes; set KUBECONFIG, or run in a pod")?;
    // The engine paces its own retries, and must hear of a failure while the offer is still good.
    kube.default_retry = false;
    for list in [&mut flags.mesos_role, &mut flags.watch_namespace] {
        list.sort();
        list.dedup();
    }
    let policy = Policy {
        task_users: flags.task_user,
        allowed_users: flags.allow_user,
        allowed_host_paths: flags.allow_host_path,
    };
    let host = std::fs::read_to_string("/proc/sys/kernel/hostname").unwrap_or("gpujob".into());
    Ok(Controller {
        namespace: flags.namespace.unwrap_or(kube.default_namespace.clone()),
        client: kube.try_into()?,
        instance: format!("{}_{:08x}", host.trim(), fastrand::u32(..)),
        lease_duration: seconds(flags.lease_duration_seconds),
        identity: Identity {
            name: flags.framework_name,
            roles: flags.mesos_role.clone(),
            principal: flags.mesos_principal,
        },
        config: Config {
            unreachable_grace: seconds(flags.unreachable_grace_seconds),
            drain_after: seconds(flags.drain_after_seconds),
            infrastructure_retries: flags.infrastructure_retries,
            log_tail: flags.log_tail,
            roles: flags.mesos_role,
            policy,
        },
        masters,
        watched: flags.watch_namespace,
        metrics: Metrics::new().into(),
        master_http,
        agent_http,
        silence: seconds(flags.mesos_silence_seconds),
    })
}
