//! The paths that the dashboard answers. Only its own page uses them, so they may change with any release.

use std::sync::Arc;

use axum::routing::get;
use axum::{Router, middleware};

use super::dashboard::Dashboard;
use super::{assets, cluster, files, guard, job, lists, logs};

pub fn router(dashboard: Arc<Dashboard>, token: String) -> Router {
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
