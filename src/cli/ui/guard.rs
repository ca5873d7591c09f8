//! Keeps other sites, and other users of this machine, from acting with the user's kubeconfig.

use std::sync::Arc;

use axum::extract::{Query, Request, State};
use axum::middleware::Next;
use axum::response::{IntoResponse, Response};
use base64::Engine;
use base64::prelude::BASE64_URL_SAFE_NO_PAD;
use http::HeaderName;
use http::header::{self, AUTHORIZATION, HOST, ORIGIN};
use serde::Deserialize;

use super::problem::{Problem, ProblemKind};

/// With Trusted Types the browser itself refuses to parse a string as markup.
const CONTENT_POLICY: &str = "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; \
    connect-src 'self'; base-uri 'none'; form-action 'none'; frame-ancestors 'none'; require-trusted-types-for 'script'";
const HEADERS: [(HeaderName, &str); 4] = [
    (header::CONTENT_SECURITY_POLICY, CONTENT_POLICY),
    (header::X_CONTENT_TYPE_OPTIONS, "nosniff"),
    (header::REFERRER_POLICY, "same-origin"),
    (header::CACHE_CONTROL, "no-store"),
];

#[derive(Deserialize)]
struct TokenQuery {
    token: String,
}

pub fn new_secret() -> anyhow::Result<String> {
    let mut bytes = [0; 24];
    openssl::rand::rand_bytes(&mut bytes)?;
    Ok(BASE64_URL_SAFE_NO_PAD.encode(bytes))
}

fn header_text(request: &Request, name: HeaderName) -> Option<&str> {
    request.headers().get(name).map(|value| value.to_str().unwrap_or_default())
}

/// Accepts only loopback names as the host. Another site can point its own name at 127.0.0.1, but the browser then
/// sends that name. Any port is accepted, for `ssh -L`.
pub async fn check_site(request: Request, next: Next) -> Result<Response, Problem> {
    let host = header_text(&request, HOST).unwrap_or_default();
    let name = host.parse::<http::uri::Authority>().map(|authority| authority.host().to_owned());
    if !matches!(name.as_deref(), Ok("127.0.0.1" | "localhost" | "[::1]")) {
        return Err(ProblemKind::Forbidden.because("gpujob ui answers only at 127.0.0.1 and localhost"));
    }
    if header_text(&request, ORIGIN).is_some_and(|origin| origin.strip_prefix("http://") != Some(host)) {
        return Err(ProblemKind::Forbidden.because("gpujob ui answers only its own page"));
    }
    Ok((HEADERS, next.run(request).await).into_response())
}

/// Takes the token from a header, or for a WebSocket from the query. A cookie would not do, since a browser sends a
/// cookie to every port of this machine.
pub async fn check_token(State(token): State<Arc<str>>, request: Request, next: Next) -> Result<Response, Problem> {
    let in_query = Query::<TokenQuery>::try_from_uri(request.uri()).ok().map(|query| query.0.token);
    let in_header = header_text(&request, AUTHORIZATION).and_then(|value| value.strip_prefix("Bearer "));
    let shown = in_header.or(in_query.as_deref()).unwrap_or_default();
    if shown.len() != token.len() || !openssl::memcmp::eq(shown.as_bytes(), token.as_bytes()) {
        return Err(ProblemKind::WrongToken.because("the token is missing, or is that of an earlier run"));
    }
    Ok(next.run(request).await)
}
