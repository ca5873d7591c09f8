//! Serves liveness, readiness and metrics.

use std::sync::Arc;

use axum::Router;
use axum::http::header::CONTENT_TYPE;
use axum::routing::get;
use tokio::net::TcpListener;

use super::metrics::Metrics;

/// The probes are answered on the controller's only thread, so an answer shows that the thread is not stuck.
///
/// The probes check nothing else. A standby is ready, because a rolling update would otherwise wait for ever. A
/// controller without a master is healthy, because a restart would not bring the master back.
pub async fn serve(listener: TcpListener, metrics: Arc<Metrics>) -> std::io::Result<()> {
    let ok = get(async || "ok\n");
    let metrics = get(async move || ([(CONTENT_TYPE, "text/plain; version=0.0.4")], metrics.encode()));
    let router = Router::new().route("/metrics", metrics).route("/healthz", ok.clone()).route("/readyz", ok);
    axum::serve(listener, router).await
}
