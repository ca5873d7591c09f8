//! Serves liveness, readiness and metrics.

use std::sync::Arc;

use axum::Router;
use axum::http::header::CONTENT_TYPE;
use axum::routing::get;
use tokio::net::TcpListener;

/// Answered on the controller's only thread, so an answer shows that it is not stuck. A standby is ready too, or a
/// rolling update would wait for ever, and a restart would not mend a master that is away.
pub async fn serve(listener: TcpListener, metrics: Arc<super::metrics::Metrics>) -> std::io::Result<()> {
    let ok = get(async || "ok\n");
    let metrics = get(async move || ([(CONTENT_TYPE, "text/plain; version=0.0.4")], metrics.encode()));
    axum::serve(listener, Router::new().route("/metrics", metrics).route("/healthz", ok.clone()).route("/readyz", ok))
        .await
}
