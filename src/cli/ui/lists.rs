//! The lists of jobs and of services, a page at a time.

use std::sync::Arc;

use axum::Json;
use axum::extract::{Query, State};
use axum::response::{IntoResponse, Response};
use serde::Serialize;

use super::dashboard::{Dashboard, Mirrors, Visible};
use super::problem::Problem;
use gpujob_core::inspect::listing::{Filter, Listed, Page, page};

#[derive(Serialize)]
#[cfg_attr(test, derive(schemars::JsonSchema))]
#[serde(rename_all = "camelCase")]
pub struct ListPage<Row> {
    #[serde(flatten)]
    page: Page<Row>,
    only_namespace: Option<String>,
}

pub async fn jobs(dashboard: State<Arc<Dashboard>>, filter: Query<Filter>) -> Result<Response, Problem> {
    list(&dashboard, &dashboard.jobs, &filter).await
}

pub async fn services(dashboard: State<Arc<Dashboard>>, filter: Query<Filter>) -> Result<Response, Problem> {
    list(&dashboard, &dashboard.services, &filter).await
}

async fn list<T: Listed + Send + Sync + 'static>(
    dashboard: &Dashboard,
    mirrors: &Mirrors<T>,
    filter: &Filter,
) -> Result<Response, Problem> {
    let read = |objects: Vec<&T>| page(objects.into_iter(), filter, gpujob_edges::clock::wall());
    let Visible { result, only_namespace } =
        mirrors.read(&dashboard.installation.kubernetes, &filter.namespace, read).await?;
    Ok(Json(ListPage { page: result, only_namespace }).into_response())
}
