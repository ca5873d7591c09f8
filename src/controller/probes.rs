//! Liveness and readiness.

use axum::Router;
use axum::routing::get;
use tokio::net::TcpListener;

/// Answered on the controller's only thread, so an answer shows that it is not stuck. A standby is ready too, or a
/// rolling update would wait for ever, and a restart would not mend a master that is away.
pub async fn serve(listener: TcpListener) -> std::io::Result<()> {
    let ok = get(async || "ok\n");
    axum::serve(listener, Router::new().route("/healthz", ok.clone()).route("/readyz", ok)).await
}
