//! The page's files, which are compiled into the program. They hold no data, and so need no token.

use axum::extract::Path;
use axum::response::{Html, IntoResponse, Response};
use http::StatusCode;
use http::header::CONTENT_TYPE;

const SCRIPT: &str = "text/javascript; charset=utf-8";

struct Asset {
    name: &'static str,
    media_type: &'static str,
    content: &'static str,
}

macro_rules! asset {
    ($name:literal, $media_type:expr) => {
        Asset { name: $name, media_type: $media_type, content: include_str!(concat!("page/", $name)) }
    };
}

const ASSETS: &[Asset] = &[
    asset!("api.js", SCRIPT),
    asset!("app.js", SCRIPT),
    asset!("cluster.js", SCRIPT),
    asset!("dom.js", SCRIPT),
    asset!("files.js", SCRIPT),
    asset!("format.js", SCRIPT),
    asset!("graph.js", SCRIPT),
    asset!("icon.svg", "image/svg+xml"),
    asset!("job.js", SCRIPT),
    asset!("lists.js", SCRIPT),
    asset!("logs.js", SCRIPT),
    asset!("overview.js", SCRIPT),
    asset!("parts.js", SCRIPT),
    asset!("place.js", SCRIPT),
    asset!("style.css", "text/css; charset=utf-8"),
    asset!("usage.js", SCRIPT),
];

pub async fn index() -> Html<&'static str> {
    Html(include_str!("page/index.html"))
}

pub async fn file(Path(name): Path<String>) -> Response {
    match ASSETS.iter().find(|asset| asset.name == name) {
        Some(asset) => ([(CONTENT_TYPE, asset.media_type)], asset.content).into_response(),
        None => StatusCode::NOT_FOUND.into_response(),
    }
}
