//! `gpujob controller`

use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use anyhow::Context;
use clap::{ArgAction, Args, value_parser};
use tokio::net::TcpListener;

use super::executor_flags::ExecutorFlags;
use super::flags::{LogFlags, StoreFlags};
use super::image_flags::ImageProxyFlags;
use super::python_flags::PythonFlags;
use crate::shared::flags::{KubeFlags, MesosFlags, PolicyFlags, parse_dns_label};
use crate::shared::signals::stop_signal;
use gpujob_core::model::history::StoredRules;
use gpujob_core::model::time::{hours, seconds};
use gpujob_core::plan::policy::{Policy, TrustedNamespace};
use gpujob_daemons::controller::metrics::Metrics;
use gpujob_daemons::controller::{Controller, StoreClients, probes};
use gpujob_edges::mesos::directory::Directory;
use gpujob_edges::mesos::session::Identity;
use gpujob_engine::config::{Config, Scheduling};

#[derive(Args)]
#[command(mut_arg("mesos_master", |flag| flag.required(true)))]
pub struct Flags {
    /// A role to take offers under (repeatable)
    #[arg(long, env = "GPUJOB_MESOS_ROLE", value_delimiter = ',', default_value = "gpujob", value_parser = parse_role, value_name = "ROLE")]
    mesos_role: Vec<String>,
    /// The framework's principal [default: the one that the credentials stand for]
    #[arg(long, env = "GPUJOB_MESOS_PRINCIPAL", value_name = "NAME")]
    mesos_principal: Option<String>,
    /// Reconnect after this long without a word from the master, which sends one every 15 seconds
    #[arg(long, env = "GPUJOB_MESOS_SILENCE_SECONDS", default_value_t = 50, value_parser = value_parser!(u32).range(16..), value_name = "N")]
    mesos_silence_seconds: u32,
    /// Holds the Lease and the framework id [default: the pod's, else the context's]
    #[arg(short, long, env = "GPUJOB_NAMESPACE", value_parser = parse_dns_label)]
    namespace: Option<String>,
    /// A namespace whose jobs to run (repeatable) [default: all]
    #[arg(long, env = "GPUJOB_WATCH_NAMESPACE", value_delimiter = ',', value_parser = parse_dns_label, value_name = "NAMESPACE")]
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
    /// How long a step lets smaller ones pass before agents are reserved for it
    #[arg(long, env = "GPUJOB_DRAIN_AFTER_SECONDS", default_value_t = 20, value_name = "N")]
    drain_after_seconds: u32,
    /// How long a step waits before it goes ahead of higher priorities and lighter users; 0 for never
    #[arg(long, env = "GPUJOB_PROMOTE_AFTER_HOURS", default_value_t = 40, value_name = "N")]
    promote_after_hours: u32,
    /// How long a task of a preemptible job runs before it may be preempted
    #[arg(long, env = "GPUJOB_MIN_RUN_SECONDS", default_value_t = 600, value_name = "N")]
    min_run_seconds: u32,
    /// How long all of a task's GPUs may be idle before it is stopped for any step that waits for them; 0 for never
    #[arg(long, env = "GPUJOB_RECLAIM_IDLE_MINUTES", default_value = "0", value_parser = parse_minutes, value_name = "N")]
    reclaim_idle_minutes: Duration,
    /// After how long a namespace's past use counts half in the order; 0 to forget it at once
    #[arg(long, env = "GPUJOB_SHARE_HALF_LIFE_HOURS", default_value_t = 168, value_name = "N")]
    share_half_life_hours: u32,
    /// The agent attribute that names the GPU model, for `gpujob usage`
    #[arg(long, env = "GPUJOB_MODEL_ATTRIBUTE", default_value = "gpu_model", value_name = "NAME")]
    model_attribute: String,
    /// How long an agent gets no work after it has failed work that then succeeded elsewhere; 0 for no quarantines
    #[arg(long, env = "GPUJOB_QUARANTINE_SECONDS", default_value_t = 3600, value_name = "N")]
    quarantine_seconds: u32,
    /// How often a step runs again after failures that are not its own
    #[arg(long, env = "GPUJOB_INFRASTRUCTURE_RETRIES", default_value_t = 10, value_name = "N")]
    infrastructure_retries: u32,
    /// How long a workspace's volume is kept if its job vanishes without releasing it, as in a restore from a backup
    #[arg(long, env = "GPUJOB_KEEP_LEAKED_VOLUMES_HOURS", default_value_t = 168, value_name = "N")]
    keep_leaked_volumes_hours: u32,
    #[command(flatten)]
    policy: PolicyFlags,
    /// Namespaces that may share a Unix user and private images, or * for all [default: none]
    #[arg(long, env = "GPUJOB_TRUSTED_NAMESPACES", value_delimiter = ',', value_name = "A,B")]
    trusted_namespaces: Vec<TrustedNamespace>,
    /// Whether a failed step's last lines of output are copied into its status
    #[arg(long, env = "GPUJOB_LOG_TAIL", default_value_t = true, action = ArgAction::Set, value_name = "BOOL")]
    log_tail: bool,
    /// How often the executor measures a running step's memory for peakMemoryMiB; 0 for never
    #[arg(long, env = "GPUJOB_MEMORY_SAMPLE_SECONDS", default_value_t = 10, value_name = "N")]
    memory_sample_seconds: u32,
    #[command(flatten)]
    log: LogFlags,
    #[command(flatten)]
    mesos: MesosFlags,
    #[command(flatten)]
    store: StoreFlags,
    #[command(flatten)]
    executor: ExecutorFlags,
    #[command(flatten)]
    images: ImageProxyFlags,
    #[command(flatten)]
    python: PythonFlags,
}

fn parse_role(text: &str) -> Result<String, &'static str> {
    if text != "*" && !text.split('/').all(is_role_segment) {
        return Err("a role is * or names separated by slashes, without spaces or a leading dash");
    }
    Ok(text.into())
}

fn is_role_segment(segment: &str) -> bool {
    !matches!(segment, "" | "." | ".." | "*")
        && !segment.starts_with('-')
        && !segment.contains(|character: char| character.is_whitespace() || character.is_control())
}

pub async fn run(flags: Flags, kube: &KubeFlags, executor: Option<&'static [u8]>) -> anyhow::Result<()> {
    flags.log.start_logging();
    let shutdown = stop_signal()?;
    let address = flags.metrics_address;
    let controller = build_controller(flags, kube, executor).await?;
    let listener =
        TcpListener::bind(address).await.with_context(|| format!("cannot listen on --metrics-address {address}"))?;
    tracing::info!(address = %listener.local_addr()?, "serving probes");
    tokio::spawn(probes::serve(listener, controller.metrics.clone()));
    controller.run(shutdown).await;
    Ok(())
}

async fn build_controller(
    flags: Flags,
    kube: &KubeFlags,
    executor: Option<&'static [u8]>,
) -> anyhow::Result<Controller> {
    let mesos = flags.mesos.settings();
    let masters = mesos.masters()?.context("--mesos-master is required")?;
    let master_http = mesos.master_http()?;
    let store = match flags.store.store()? {
        Some(store) => Some(StoreClients { store, agent_http: mesos.agent_http()? }),
        None => None,
    };
    let agent_http = master_http.with_credentials(mesos.agent_credentials)?;
    let store_authorities = flags.store.authorities()?;
    let kubernetes = kube.connect().await?;
    let namespace = flags.namespace.unwrap_or(kubernetes.namespace);
    let executor = flags.executor.into_source(executor, &kubernetes.client, &namespace)?;
    let roles = sorted_and_deduplicated(flags.mesos_role);
    let policy = Policy {
        cannot_reserve: roles == ["*"],
        lacks_image_proxy: flags.images.proxy().is_none(),
        trusted_namespaces: flags.trusted_namespaces,
        python: Arc::new(flags.python.into()),
        ..flags.policy.into()
    };
    let host = std::fs::read_to_string("/proc/sys/kernel/hostname").unwrap_or("gpujob".into());
    Ok(Controller {
        namespace,
        client: kubernetes.client,
        instance: format!("{}_{:08x}", host.trim(), fastrand::u32(..)),
        lease_duration: seconds(flags.lease_duration_seconds),
        identity: Identity { name: mesos.framework_name, roles: roles.clone(), principal: flags.mesos_principal },
        config: Config {
            unreachable_grace: seconds(flags.unreachable_grace_seconds),
            scheduling: Scheduling::from(StoredRules {
                drain_after_seconds: flags.drain_after_seconds,
                promote_after_hours: flags.promote_after_hours,
                min_run_seconds: flags.min_run_seconds,
                share_half_life_hours: flags.share_half_life_hours,
            }),
            reclaim_idle_after: unless_zero(flags.reclaim_idle_minutes),
            infrastructure_retries: flags.infrastructure_retries,
            quarantine: unless_zero(seconds(flags.quarantine_seconds)),
            keep_leaked_volumes: hours(flags.keep_leaked_volumes_hours),
            log_tail: flags.log_tail,
            has_store: store.is_some(),
            memory_sample_period: unless_zero(seconds(flags.memory_sample_seconds)),
            model_attribute: flags.model_attribute,
            image_proxy: flags.images.proxy(),
            roles,
            watched: sorted_and_deduplicated(flags.watch_namespace),
            policy,
            ..Config::default()
        },
        directory: Directory::new(masters.clone(), master_http.clone()),
        store,
        store_authorities,
        image_resolver: flags.images.resolver()?,
        executor,
        masters,
        metrics: Metrics::default().into(),
        master_http,
        agent_http,
        silence: seconds(flags.mesos_silence_seconds),
    })
}

/// Rounds to whole seconds, but never down to zero, which would turn the setting off.
fn parse_minutes(text: &str) -> Result<Duration, String> {
    const MOST_MINUTES: f64 = 1_000_000.0;
    match text.parse::<f64>() {
        Ok(0.0) => Ok(Duration::ZERO),
        Ok(minutes) if (0.0..=MOST_MINUTES).contains(&minutes) => Ok(seconds(((minutes * 60.0).round() as u32).max(1))),
        _ => Err(format!("give a number of minutes from 0 to {MOST_MINUTES}, such as 30 or 0.5")),
    }
}

fn unless_zero(duration: Duration) -> Option<Duration> {
    Some(duration).filter(|duration| !duration.is_zero())
}

fn sorted_and_deduplicated(mut names: Vec<String>) -> Vec<String> {
    names.sort();
    names.dedup();
    names
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn minutes_can_have_a_fraction() {
        for (text, expected) in [("0", 0), ("30", 1800), ("0.1", 6), ("0.0001", 1)] {
            assert_eq!(parse_minutes(text), Ok(seconds(expected)), "{text}");
        }
        for text in ["-1", "NaN", "inf", "1e9", "30m", ""] {
            assert!(parse_minutes(text).is_err(), "{text}");
        }
    }
}
