//! The paths that the server answers. Each handler has its caller authorized before it does any work.

use std::sync::Arc;

use axum::body::Body;
use axum::extract::ws::WebSocketUpgrade;
use axum::extract::ws::rejection::WebSocketUpgradeRejection;
use axum::extract::{FromRequestParts, Path, Query, State};
use axum::response::{IntoResponse, Response};
use axum::routing::{get, post};
use axum::{Json, Router};
use futures::StreamExt;
use http::HeaderMap;
use http::header::{CONTENT_TYPE, ORIGIN, X_CONTENT_TYPE_OPTIONS};
use http::request::Parts;
use serde::Serialize;
use serde_json::{Value, json};

use super::authentication::{Authenticator, Caller};
use super::authorization::{Action, Authorizer};
use super::limiter::{Limiter, keep_until_sent};
use super::listener::ClientCertificates;
use super::storage::Storage;
use super::uploads::Uploads;
use super::websocket;
use gpujob_client::access::protocol::{
    API_PATH, Batch, FilesAction, FilesQuery, FreeRequest, GROUP, LogQuery, MAX_BATCH_BYTES, PutQuery, ResultsQuery,
    SIZE_HEADER, START_HEADER, SessionQuery, UploadRequest,
};
use gpujob_client::access::{Access, AccessError, Content, ErrorKind, JobName};
use gpujob_core::model::ids::{is_dns_label, is_subdomain};
use gpujob_edges::fair_semaphore::{FairSemaphore, Permits};
use gpujob_edges::store::uploads::UploadKey;

/// The headers for a job's raw bytes. They keep a browser behind `kubectl proxy` from rendering a file as a page.
const BYTES: [(http::HeaderName, &str); 2] =
    [(CONTENT_TYPE, "application/octet-stream"), (X_CONTENT_TYPE_OPTIONS, "nosniff")];
const MAX_REQUEST_BYTES: usize = 4096;
/// Room for the UIDs of 100,000 jobs.
const MAX_FREE_REQUEST_BYTES: usize = 4 << 20;
const NO_STORE: &str =
    "the gpujob server has no store; whoever runs the cluster has to set --store (in Helm, store.url)";

pub struct Services {
    pub authenticator: Authenticator,
    pub authorizer: Authorizer,
    pub access: Access,
    pub listings: Limiter,
    pub log_reads: Limiter,
    pub transfers: Limiter,
    pub batches: Limiter,
    pub samples: Limiter,
    pub sessions: FairSemaphore,
    pub storage: Option<Storage>,
    pub uploads: Option<Uploads>,
}

type Shared = State<Arc<Services>>;
type Answer = Result<Response, AccessError>;

pub fn router(services: Arc<Services>) -> Router {
    let namespaced = |rest: &str| format!("{API_PATH}/namespaces/{{namespace}}/{rest}");
    Router::new()
        // Readiness ignores Mesos and the store, because no namespace finishes deleting while this API is unavailable.
        .route("/healthz", get(async || "ok\n"))
        .route("/readyz", get(async |services: Shared| services.authenticator.check_ready().map(|()| "ok\n")))
        .route(API_PATH, get(discovery))
        .route(&namespaced("gpujobs/{name}/log"), get(log))
        .route(&namespaced("gpujobs/{name}/files"), get(files).post(read_batch))
        .route(&namespaced("gpujobs/{name}/results"), get(results))
        .route(&namespaced("gpujobs/{name}/usage"), get(usage))
        .route(&namespaced("gpujobs/{name}/exec"), get(exec))
        .route(&namespaced("gpujobs/{name}/portforward"), get(port_forward))
        .route(&namespaced("storage"), post(free_storage))
        .route(&namespaced("storage/usage"), get(storage_usage))
        .route(&namespaced("uploads"), post(create_upload))
        .route(&namespaced("uploads/{digest}"), get(get_upload).put(put_upload))
        .with_state(services)
}

impl FromRequestParts<Arc<Services>> for Caller {
    type Rejection = AccessError;

    async fn from_request_parts(request: &mut Parts, services: &Arc<Services>) -> Result<Self, AccessError> {
        let certificates = request.extensions.get::<ClientCertificates>().map_or(&[][..], |shown| &shown.0);
        services.authenticator.caller(certificates, &request.headers)
    }
}

impl Services {
    /// Waits for the limiter before authorizing, so that the limiter also bounds access reviews at the API server.
    async fn admit_to_job(
        &self,
        limiter: &Limiter,
        caller: Caller,
        verb: &'static str,
        path: (String, String),
        subresource: &'static str,
    ) -> Result<(JobName, Permits), AccessError> {
        let job = job_name(path)?;
        let permits = limiter.admit(&job.namespace).await?;
        self.authorize_job(caller, verb, &job, subresource).await?;
        Ok((job, permits))
    }

    async fn authorize_job(
        &self,
        caller: Caller,
        verb: &'static str,
        job: &JobName,
        subresource: &'static str,
    ) -> Result<(), AccessError> {
        let action = Action {
            verb,
            resource: "gpujobs",
            subresource: Some(subresource),
            namespace: job.namespace.clone(),
            name: Some(job.name.clone()),
        };
        self.authorizer.check(caller, action).await
    }

    /// A session needs the verb `create`. The API server has checked only `get`, since a WebSocket opens with a GET,
    /// and many roles have `get`.
    async fn authorize_session(
        &self,
        caller: Caller,
        headers: &HeaderMap,
        path: (String, String),
        subresource: &'static str,
    ) -> Result<(JobName, Permits), AccessError> {
        // Refuse browsers, since any web page could otherwise open a session through `kubectl proxy`.
        if headers.contains_key(ORIGIN) {
            return Err(ErrorKind::Forbidden.error("a web page may not open a session"));
        }
        let job = job_name(path)?;
        self.authorize_job(caller, "create", &job, subresource).await?;
        let too_many = "the gpujob server has too many sessions open, in this namespace or in all; close some";
        let permits = self.sessions.try_acquire(&job.namespace).ok_or_else(|| ErrorKind::Failed.error(too_many))?;
        Ok((job, permits))
    }

    async fn authorize_upload(
        &self,
        caller: Caller,
        verb: &'static str,
        namespace: &str,
        digest: Option<&str>,
    ) -> Result<&Uploads, AccessError> {
        self.authorize_resource(caller, verb, "uploads", namespace, digest).await?;
        self.uploads.as_ref().ok_or_else(|| ErrorKind::Failed.error(NO_STORE))
    }

    async fn authorize_storage(
        &self,
        caller: Caller,
        verb: &'static str,
        namespace: &str,
        name: Option<&str>,
    ) -> Result<&Storage, AccessError> {
        self.authorize_resource(caller, verb, "storage", namespace, name).await?;
        self.storage.as_ref().ok_or_else(|| ErrorKind::Failed.error(NO_STORE))
    }

    async fn authorize_resource(
        &self,
        caller: Caller,
        verb: &'static str,
        resource: &'static str,
        namespace: &str,
        name: Option<&str>,
    ) -> Result<(), AccessError> {
        if !is_dns_label(namespace) {
            return Err(ErrorKind::Invalid.error("that is not the name of a namespace"));
        }
        let action =
            Action { verb, resource, subresource: None, namespace: namespace.into(), name: name.map(Into::into) };
        self.authorizer.check(caller, action).await
    }
}

fn job_name((namespace, name): (String, String)) -> Result<JobName, AccessError> {
    if !is_dns_label(&namespace) || !is_subdomain(&name) {
        return Err(ErrorKind::Invalid.error("that is not the name of a namespace and a job"));
    }
    Ok(JobName { namespace, name })
}

fn json_answer(value: impl Serialize, permits: Permits) -> Answer {
    let json = serde_json::to_vec(&value).map_err(|error| ErrorKind::Failed.error(error))?;
    Ok(([(CONTENT_TYPE, "application/json")], keep_until_sent(permits, json.into())).into_response())
}

fn upload_key(namespace: String, digest: &str) -> Result<UploadKey, AccessError> {
    let digest = digest.parse().map_err(|problem| ErrorKind::Invalid.error(format!("an upload's name {problem}")))?;
    Ok(UploadKey { namespace, digest })
}

async fn discovery(_: Caller) -> Json<Value> {
    let resource = |name: &str, kind: &str, verbs: &[&str]| json!({"name": name, "singularName": "", "namespaced": true, "kind": kind, "verbs": verbs});
    Json(json!({
        "apiVersion": "v1",
        "kind": "APIResourceList",
        "groupVersion": format!("{GROUP}/v1"),
        "resources": [
            resource("gpujobs/log", "GpuJobLog", &["get"]),
            resource("gpujobs/files", "GpuJobFiles", &["create", "get"]),
            resource("gpujobs/results", "GpuJobResults", &["get"]),
            resource("gpujobs/usage", "GpuJobUsage", &["get"]),
            resource("gpujobs/exec", "GpuJobExec", &["create", "get"]),
            resource("gpujobs/portforward", "GpuJobPortForward", &["create", "get"]),
            resource("storage", "Storage", &["create", "get"]),
            resource("uploads", "Upload", &["create", "get", "update"]),
        ],
    }))
}

async fn log(
    caller: Caller,
    services: Shared,
    Path(path): Path<(String, String)>,
    Query(query): Query<LogQuery>,
) -> Answer {
    let (job, permits) = services.admit_to_job(&services.log_reads, caller, "get", path, "log").await?;
    if query.launch.is_none() {
        return json_answer(services.access.tasks(&job, &query).await?, permits);
    }
    let piece = services.access.read_log(&job, &query).await?;
    let place = [(START_HEADER, piece.start.to_string()), (SIZE_HEADER, piece.file_size.to_string())];
    Ok((BYTES, place, keep_until_sent(permits, piece.bytes)).into_response())
}

async fn files(
    caller: Caller,
    services: Shared,
    Path(path): Path<(String, String)>,
    Query(query): Query<FilesQuery>,
) -> Answer {
    let limiter = match query.action {
        FilesAction::List | FilesAction::Open => &services.listings,
        FilesAction::Read | FilesAction::Close => &services.transfers,
    };
    // Require the verb `create`: files show what a shell in the task would, and reading a workspace starts a job.
    let (job, permits) = services.admit_to_job(limiter, caller, "create", path, "files").await?;
    let access = &services.access;
    match query.action {
        FilesAction::List | FilesAction::Open => json_answer(access.list_files(&job, &query).await?, permits),
        FilesAction::Read => {
            let part = access.read_file(&job, &query).await?;
            Ok((BYTES, [(SIZE_HEADER, part.file_size.to_string())], streamed(part.content, permits)).into_response())
        }
        FilesAction::Close => Ok(access.close_files(&job, &query).await?.into_response()),
    }
}

async fn read_batch(caller: Caller, services: Shared, Path(path): Path<(String, String)>, body: Body) -> Answer {
    let (job, permits) = services.admit_to_job(&services.batches, caller, "create", path, "files").await?;
    let body = axum::body::to_bytes(body, MAX_BATCH_BYTES).await.map_err(|error| ErrorKind::Invalid.error(error))?;
    let batch: Batch = serde_json::from_slice(&body).map_err(|error| ErrorKind::Invalid.error(error))?;
    Ok((BYTES, streamed(services.access.read_batch(&job, batch).await?, permits)).into_response())
}

fn streamed(content: Content, permits: Permits) -> Body {
    Body::from_stream(content.map(move |bytes| {
        let _kept_with_the_stream = &permits;
        bytes
    }))
}

async fn results(
    caller: Caller,
    services: Shared,
    Path(path): Path<(String, String)>,
    Query(query): Query<ResultsQuery>,
) -> Answer {
    let (job, permits) = services.admit_to_job(&services.listings, caller, "get", path, "results").await?;
    json_answer(services.access.results(&job, &query).await?, permits)
}

async fn usage(caller: Caller, services: Shared, Path(path): Path<(String, String)>) -> Answer {
    let (job, permits) = services.admit_to_job(&services.samples, caller, "get", path, "usage").await?;
    json_answer(services.access.usage(&job).await?, permits)
}

async fn exec(
    caller: Caller,
    services: Shared,
    headers: HeaderMap,
    Path(path): Path<(String, String)>,
    Query(query): Query<SessionQuery>,
    upgrade: Result<WebSocketUpgrade, WebSocketUpgradeRejection>,
) -> Answer {
    let (job, permits) = services.authorize_session(caller, &headers, path, "exec").await?;
    let upgrade = upgrade
        .map_err(|_| ErrorKind::Invalid.error("exec needs a WebSocket; a proxy on the way may not pass those on"))?;
    Ok(websocket::accept(upgrade, services.access.exec(&job, &query).await?, permits))
}

async fn port_forward(
    caller: Caller,
    services: Shared,
    headers: HeaderMap,
    Path(path): Path<(String, String)>,
    Query(query): Query<SessionQuery>,
    upgrade: Result<WebSocketUpgrade, WebSocketUpgradeRejection>,
) -> Answer {
    let (job, permits) = services.authorize_session(caller, &headers, path, "portforward").await?;
    Ok(match upgrade {
        Ok(upgrade) => websocket::accept(upgrade, services.access.connect(&job, &query).await?, permits),
        Err(_) => Json(services.access.port_target(&job, &query).await?).into_response(),
    })
}

async fn storage_usage(caller: Caller, services: Shared, Path(namespace): Path<String>) -> Answer {
    let storage = services.authorize_storage(caller, "get", &namespace, Some("usage")).await?;
    Ok(Json(storage.usage(&namespace).await?).into_response())
}

async fn free_storage(
    caller: Caller,
    services: Shared,
    headers: HeaderMap,
    Path(namespace): Path<String>,
    body: Body,
) -> Answer {
    // Refuse browsers, since any web page could otherwise delete results through `kubectl proxy`.
    if headers.contains_key(ORIGIN) {
        return Err(ErrorKind::Forbidden.error("a web page may not delete from the store"));
    }
    let storage = services.authorize_storage(caller, "create", &namespace, None).await?;
    let body =
        axum::body::to_bytes(body, MAX_FREE_REQUEST_BYTES).await.map_err(|error| ErrorKind::Invalid.error(error))?;
    let request: FreeRequest = serde_json::from_slice(&body).map_err(|error| ErrorKind::Invalid.error(error))?;
    Ok(Json(storage.free(&namespace, request).await?).into_response())
}

async fn create_upload(caller: Caller, services: Shared, Path(namespace): Path<String>, body: Body) -> Answer {
    let uploads = services.authorize_upload(caller, "create", &namespace, None).await?;
    let body = axum::body::to_bytes(body, MAX_REQUEST_BYTES).await.map_err(|error| ErrorKind::Invalid.error(error))?;
    let request: UploadRequest = serde_json::from_slice(&body).map_err(|error| ErrorKind::Invalid.error(error))?;
    Ok(Json(uploads.create(&namespace, request).await?).into_response())
}

async fn get_upload(caller: Caller, services: Shared, Path((namespace, digest)): Path<(String, String)>) -> Answer {
    let uploads = services.authorize_upload(caller, "get", &namespace, Some(&digest)).await?;
    Ok(Json(uploads.get(upload_key(namespace, &digest)?).await?).into_response())
}

async fn put_upload(
    caller: Caller,
    services: Shared,
    Path((namespace, digest)): Path<(String, String)>,
    Query(query): Query<PutQuery>,
    body: Body,
) -> Answer {
    let uploads = services.authorize_upload(caller, "update", &namespace, Some(&digest)).await?;
    Ok(uploads.put(upload_key(namespace, &digest)?, query, body).await?.into_response())
}
