//! `gpujob ui`: a web page on loopback, which acts with the user's own kubeconfig.
//!
//! The page in `page/` only draws. What it draws is worked out here, by the same code as for the other commands.

mod assets;
mod cluster;
mod dashboard;
mod files;
mod guard;
mod job;
mod lists;
mod logs;
mod problem;
mod routes;

use std::net::Ipv4Addr;
use std::sync::Arc;

use anyhow::Context;
use clap::Args;
use tokio::net::TcpListener;

use self::dashboard::Dashboard;
use super::shared::daemon::stop_signal;
use super::shared::gateway::GatewayFlags;
use super::shared::kubernetes::KubeFlags;
use super::shared::output::{self, note};

#[derive(Args)]
pub struct Flags {
    /// The port on 127.0.0.1 [default: any that is free]
    #[arg(long)]
    port: Option<u16>,

    /// The agent attribute that names the GPU model
    #[arg(long, default_value = "gpu_model", value_name = "NAME")]
    model_attribute: String,

    #[command(flatten)]
    gateway: GatewayFlags,
}

pub async fn run(flags: Flags, kube: &KubeFlags) -> anyhow::Result<()> {
    let kubernetes = kube.connect().await?;
    let port = flags.port.unwrap_or(0);
    let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, port)).await;
    let listener = listener.with_context(|| format!("cannot listen on port {port}; choose another --port"))?;
    let token = guard::new_secret()?;
    let stopped = stop_signal()?;

    let first_filter = kube.namespace.as_ref().map(|namespace| format!("&namespace={namespace}")).unwrap_or_default();
    output::print([format!("http://{}/?token={token}{first_filter}", listener.local_addr()?)])?;
    note("Open that address in a browser. Whoever has it can act as you until you press Ctrl-C.");

    let dashboard = Arc::new(Dashboard::new(kubernetes, flags.gateway, flags.model_attribute));
    tokio::select! {
        result = axum::serve(listener, routes::router(dashboard.clone(), token)) => Ok(result?),
        () = dashboard.end_idle_watches() => Ok(()),
        () = stopped => Ok(()),
    }
}
