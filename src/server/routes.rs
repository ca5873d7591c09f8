//! The paths that the server answers. Each handler begins by having its caller authorized.

use std::sync::Arc;

use axum::body::Body;
use axum::extract::{FromRequestParts, Path, Query, State};
use axum::response::{IntoResponse, Response};
use axum::routing::{get, post};
use axum::{Json, Router};
use http::header::{CONTENT_TYPE, X_CONTENT_TYPE_OPTIONS};
use http::request::Parts;
use serde_json::{Value, json};

use super::authentication::{Authenticator, Caller};
use super::authorization::{Action, Authorizer};
use super::limiter::Limiter;
use super::listener::ClientCertificates;
use super::uploads::Uploads;
use crate::access::protocol::{
    API_PATH, FilesAction, FilesQuery, GROUP, LogQuery, PartQuery, SIZE_HEADER, START_HEADER, UploadRequest,
};
use crate::access::{Access, AccessError, ErrorKind, JobName};
use crate::model::ids::{is_dns_label, is_subdomain};
use crate::store::uploads::{Arriving, UploadKey};

/// A browser that reaches this through `kubectl proxy` must not take a job's file for a page.
const BYTES: [(http::HeaderName, &str); 2] =
    [(CONTENT_TYPE, "application/octet-stream"), (X_CONTENT_TYPE_OPTIONS, "nosniff")];
const MAX_REQUEST_BYTES: usize = 4096;

pub struct Services {
    pub authenticator: Authenticator,
    pub authorizer: Authorizer,
    pub access: Access,
    pub listings: Limiter,
    /// `None` without a store.
    pub uploads: Option<Uploads>,
}

type Shared = State<Arc<Services>>;
type Answer = Result<Response, AccessError>;

pub fn router(services: Arc<Services>) -> Router {
    let namespaced = |rest: &str| format!("{API_PATH}/namespaces/{{namespace}}/{rest}");
    Router::new()
        // Readiness says nothing of Mesos or the store. While this API is down, no namespace finishes deleting.
        .route("/healthz", get(async || "ok\n"))
        .route("/readyz", get(async |services: Shared| services.authenticator.check_ready().map(|()| "ok\n")))
        .route(API_PATH, get(discovery))
        .route(&namespaced("gpujobs/{name}/log"), get(log))
        .route(&namespaced("gpujobs/{name}/files"), get(files))
        .route(&namespaced("gpujobs/{name}/usage"), get(usage))
        .route(&namespaced("uploads"), post(create_upload))
        .route(&namespaced("uploads/{digest}"), get(get_upload).put(put_part))
        .with_state(services)
}

impl FromRequestParts<Arc<Services>> for Caller {
    type Rejection = AccessError;

    async fn from_request_parts(request: &mut Parts, services: &Arc<Services>) -> Result<Self, AccessError> {
        let certificates = request.extensions.get::<ClientCertificates>().map_or(&[][..], |shown| &shown.0);
        services.authenticator.caller(certificates, &request.headers)
    }
}

/// It is a Kubernetes `Status`, so that kubectl shows the message too.
impl IntoResponse for AccessError {
    fn into_response(self) -> Response {
        let code = self.kind.status();
        let status = json!({"apiVersion": "v1", "kind": "Status", "status": "Failure", "code": code.as_u16(), "message": self.message});
        (code, Json(status)).into_response()
    }
}

impl Services {
    async fn authorize_job(
        &self,
        caller: Caller,
        path: (String, String),
        subresource: &'static str,
    ) -> Result<JobName, AccessError> {
        let (namespace, name) = path;
        if !is_dns_label(&namespace) || !is_subdomain(&name) {
            return Err(ErrorKind::Invalid.error("that is not the name of a namespace and a job"));
        }
        let action = Action {
            verb: "get",
            resource: "gpujobs",
            subresource: Some(subresource),
            namespace: namespace.clone(),
            name: Some(name.clone()),
        };
        self.authorizer.check(caller, action).await?;
        Ok(JobName { namespace, name })
    }

    async fn authorize_upload(
        &self,
        caller: Caller,
        verb: &'static str,
        namespace: &str,
        digest: Option<&str>,
    ) -> Result<&Uploads, AccessError> {
        if !is_dns_label(namespace) {
            return Err(ErrorKind::Invalid.error("that is not the name of a namespace"));
        }
        let action = Action {
            verb,
            resource: "uploads",
            subresource: None,
            namespace: namespace.into(),
            name: digest.map(Into::into),
        };
        self.authorizer.check(caller, action).await?;
        let no_store =
            "the gpujob server has no store; whoever runs the cluster has to set --store (in Helm, store.url)";
        self.uploads.as_ref().ok_or_else(|| ErrorKind::Failed.error(no_store))
    }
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
            resource("gpujobs/files", "GpuJobFiles", &["get"]),
            resource("gpujobs/usage", "GpuJobUsage", &["get"]),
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
    let job = services.authorize_job(caller, path, "log").await?;
    if query.launch.is_none() {
        return Ok(Json(services.access.tasks(&job, &query).await?).into_response());
    }
    let piece = services.access.read_log(&job, &query).await?;
    let place = [(START_HEADER, piece.start.to_string()), (SIZE_HEADER, piece.file_size.to_string())];
    Ok((BYTES, place, piece.bytes).into_response())
}

async fn files(
    caller: Caller,
    services: Shared,
    Path(path): Path<(String, String)>,
    Query(query): Query<FilesQuery>,
) -> Answer {
    let job = services.authorize_job(caller, path, "files").await?;
    let access = &services.access;
    Ok(match query.action {
        FilesAction::List | FilesAction::Open => {
            let _permit = services.listings.acquire(&job.namespace).await;
            Json(access.list_files(&job, &query).await?).into_response()
        }
        FilesAction::Read => {
            let part = access.read_file(&job, &query).await?;
            (BYTES, [(SIZE_HEADER, part.file_size.to_string())], Body::from_stream(part.content)).into_response()
        }
        FilesAction::Close => access.close_files(&job, &query).await?.into_response(),
    })
}

async fn usage(caller: Caller, services: Shared, Path(path): Path<(String, String)>) -> Answer {
    let job = services.authorize_job(caller, path, "usage").await?;
    Ok(Json(services.access.usage(&job).await?).into_response())
}

async fn create_upload(caller: Caller, services: Shared, Path(namespace): Path<String>, body: Body) -> Answer {
    let uploads = services.authorize_upload(caller, "create", &namespace, None).await?;
    let body = axum::body::to_bytes(body, MAX_REQUEST_BYTES).await.map_err(|error| ErrorKind::Invalid.error(error))?;
    let request: UploadRequest = serde_json::from_slice(&body).map_err(|error| ErrorKind::Invalid.error(error))?;
    Ok(Json(uploads.create(namespace, request).await?).into_response())
}

async fn get_upload(caller: Caller, services: Shared, Path((namespace, digest)): Path<(String, String)>) -> Answer {
    let uploads = services.authorize_upload(caller, "get", &namespace, Some(&digest)).await?;
    Ok(Json(uploads.get(upload_key(namespace, &digest)?).await?).into_response())
}

async fn put_part(
    caller: Caller,
    services: Shared,
    Path((namespace, digest)): Path<(String, String)>,
    Query(query): Query<PartQuery>,
    body: Body,
) -> Answer {
    let uploads = services.authorize_upload(caller, "update", &namespace, Some(&digest)).await?;
    let upload = Arriving { key: upload_key(namespace, &digest)?, size: query.size };
    Ok(uploads.put_part(&upload, query.part, body).await?.into_response())
}
