//! `gpujob server`

use std::net::SocketAddr;
use std::path::PathBuf;
use std::pin::pin;
use std::time::Duration;

use anyhow::Context;
use clap::{Args, value_parser};
use tokio::net::TcpListener;

use super::flags::{LogFlags, StoreFlags};
use super::image_flags::RegistryFlags;
use crate::shared::flags::{KubeFlags, MesosFlags};
use crate::shared::signals::stop_signal;
use gpujob_client::access::{Access, Settings};
use gpujob_core::api::quantity::Size;
use gpujob_daemons::server::{Certificate, Issuer, Server};
use gpujob_edges::mesos::directory::Directory;

/// S3 allows only 10,000 parts for one object, which bounds an upload's size.
const LARGEST_UPLOAD_MIB: u64 = 64 << 10;

#[derive(Args)]
#[command(mut_arg("mesos_master", |flag| flag.required(true)))]
pub struct Flags {
    /// Serves the API, /healthz and /readyz, all over TLS
    #[arg(long, env = "GPUJOB_ADDRESS", default_value = "127.0.0.1:8443", value_name = "IP:PORT")]
    address: SocketAddr,
    /// The certificate (PEM), which must name SERVICE.NAMESPACE.svc
    #[arg(long, env = "GPUJOB_TLS_CERT_FILE", value_name = "FILE")]
    tls_cert_file: PathBuf,
    /// Its key
    #[arg(long, env = "GPUJOB_TLS_KEY_FILE", value_name = "FILE")]
    tls_key_file: PathBuf,
    /// Issue the certificate: keep it in this Secret, which must exist, write it to those files, and have the APIService trust it
    #[arg(long, env = "GPUJOB_TLS_SECRET", value_name = "NAME")]
    tls_secret: Option<String>,
    /// The largest upload
    #[arg(long, env = "GPUJOB_MAX_UPLOAD", default_value = "5Gi", value_parser = parse_upload_limit, value_name = "SIZE")]
    max_upload: u64,
    /// How long the store keeps uploads, results and output that no job names any more
    #[arg(long, env = "GPUJOB_RETENTION_DAYS", default_value_t = 30, value_parser = value_parser!(u64).range(1..=36_500), value_name = "N")]
    retention_days: u64,
    #[command(flatten)]
    log: LogFlags,
    #[command(flatten)]
    mesos: MesosFlags,
    #[command(flatten)]
    store: StoreFlags,
    #[command(flatten)]
    registry: RegistryFlags,
}

fn parse_upload_limit(text: &str) -> Result<u64, String> {
    let mebibytes = Size::from(text).mebibytes().map_err(|problem| problem.to_string())?;
    if mebibytes > LARGEST_UPLOAD_MIB {
        return Err("must be at most 64Gi".into());
    }
    Ok(mebibytes << 20)
}

pub async fn run(flags: Flags, kube: &KubeFlags) -> anyhow::Result<()> {
    flags.log.start_logging();
    let mut shutdown = pin!(stop_signal()?);
    let mesos = flags.mesos.settings();
    let masters = mesos.masters()?.context("--mesos-master is required")?;
    let store = flags.store.store()?;
    let registry = flags.registry.listen().await?;
    let client = kube.connect().await?.client;
    let issuer = flags.tls_secret.map(|secret_name| Issuer {
        client: client.clone(),
        secret_name,
        certificate_file: flags.tls_cert_file.clone(),
        key_file: flags.tls_key_file.clone(),
    });
    if let Some(issuer) = issuer {
        tokio::select! {
            () = issuer.install() => {}
            () = &mut shutdown => return Ok(()),
        }
        tokio::spawn(async move { issuer.keep_installed().await });
    }
    let certificate = Certificate::load("--tls", flags.tls_cert_file, flags.tls_key_file)?;
    let access = Access::new(Settings {
        client: client.clone(),
        agent_http: mesos.agent_http()?,
        agent_scheme: masters.scheme(),
        directory: Ok(Directory::new(masters, mesos.master_http()?)),
        checks_agents: true,
        store: store.clone(),
    });
    let retention = Duration::from_secs(flags.retention_days * 24 * 3600);
    let server = Server { client, certificate, access, store, max_upload_bytes: flags.max_upload, retention };
    let address = flags.address;
    let listener = TcpListener::bind(address).await.with_context(|| format!("cannot listen on --address {address}"))?;
    tracing::info!(address = %listener.local_addr()?, "serving");
    if let Some(registry) = registry {
        tokio::spawn(registry.run());
    }
    // The server stops without finishing its requests, since every command repeats a request that is cut off.
    tokio::select! {
        () = server.run(listener) => {}
        () = shutdown => {}
    }
    Ok(())
}
