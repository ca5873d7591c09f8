//! The page's files, which are compiled into the program. They hold no data, and so need no token.

use axum::extract::Path;
use axum::response::{Html, IntoResponse, Response};
use http::StatusCode;
use http::header::CONTENT_TYPE;

macro_rules! by_name {
    ($($name:literal)*) => { [$(($name, include_str!(concat!("page/", $name)))),*] };
}

const FILES: &[(&str, &str)] = &by_name!(
    "api.js" "app.js" "cluster.js" "dom.js" "files.js" "format.js" "graph.js" "icon.svg" "job.js" "lists.js" "logs.js"
    "overview.js" "parts.js" "place.js" "style.css" "usage.js"
);

pub async fn index() -> Html<&'static str> {
    Html(include_str!("page/index.html"))
}

pub async fn file(Path(name): Path<String>) -> Response {
    let Some((_, content)) = FILES.iter().find(|(own, _)| *own == name) else {
        return StatusCode::NOT_FOUND.into_response();
    };
    let media_type = match name.rsplit('.').next() {
        Some("svg") => "image/svg+xml",
        Some("css") => "text/css; charset=utf-8",
        _ => "text/javascript; charset=utf-8",
    };
    ([(CONTENT_TYPE, media_type)], *content).into_response()
}
