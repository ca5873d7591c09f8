//! `gpujob ui`: a web page on loopback, which acts with the user's own kubeconfig.
//!
//! The page in `page/` only draws. Its data is worked out here, by the same code as for the other commands.

mod assets;
mod cluster;
mod dashboard;
mod files;
mod guard;
mod job;
mod lists;
mod logs;
mod problem;
#[cfg(test)]
mod typescript;

use std::net::Ipv4Addr;
use std::sync::Arc;

use anyhow::Context;
use axum::routing::get;
use axum::{Router, middleware};
use clap::Args;
use tokio::net::TcpListener;

use self::dashboard::Dashboard;
use super::shared::flags::{GatewayFlags, KubeFlags};
use super::shared::output::{self, note};
use super::shared::signals::stop_signal;
use gpujob_client::events::Events;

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
    let mut installation = flags.gateway.installation.connect(kube).await?;
    // The page shows its own problems, so the terminal gets no notes.
    installation.kubernetes.events = Events::default();
    let port = flags.port.unwrap_or(0);
    let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, port)).await;
    let listener = listener.with_context(|| format!("cannot listen on port {port}; choose another --port"))?;
    let token = guard::new_secret()?;
    let stopped = stop_signal()?;

    let first_filter = kube.namespace.as_ref().map(|namespace| format!("&namespace={namespace}")).unwrap_or_default();
    output::print([format!("http://{}/?token={token}{first_filter}", listener.local_addr()?)])?;
    note("Open that address in a browser. Whoever has it can act as you until you press Ctrl-C.");

    let dashboard = Arc::new(Dashboard::new(installation, flags.gateway.direct, flags.model_attribute));
    tokio::select! {
        result = axum::serve(listener, router(dashboard.clone(), token)) => Ok(result?),
        () = dashboard.end_idle_watches() => Ok(()),
        () = stopped => Ok(()),
    }
}

/// Only the dashboard's own page uses these paths, so they may change with any release.
fn router(dashboard: Arc<Dashboard>, token: String) -> Router {
    let with_token = Router::new()
        .route("/api/jobs", get(lists::jobs))
        .route("/api/services", get(lists::services))
        .route("/api/cluster", get(cluster::show).with_state((dashboard.clone(), Arc::default())))
        .route("/api/jobs/{namespace}/{name}", get(job::show).post(job::act))
        .route("/api/jobs/{namespace}/{name}/log", get(logs::follow))
        .route("/api/jobs/{namespace}/{name}/files", get(files::list).post(files::prepare_download))
        .route_layer(middleware::from_fn_with_state(Arc::<str>::from(token), guard::check_token));
    Router::new()
        .merge(with_token)
        .route("/download/{ticket}", get(files::download))
        .route("/page/{file}", get(assets::file))
        .route("/", get(assets::index))
        .route("/jobs/{namespace}/{name}", get(assets::index))
        .route("/services", get(assets::index))
        .route("/cluster", get(assets::index))
        .layer(middleware::from_fn(guard::check_site))
        .with_state(dashboard)
}
