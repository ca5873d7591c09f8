//! Looks at how much a running task has written.

use reqwest::StatusCode;

use super::http::HttpError;
use super::sandbox::{FileInfo, Sandbox};
use crate::model::sandbox::{Activity, MESOS_STDERR, MESOS_STDOUT, OWN_FOLDER};

/// Two files in the wrapper's own folder.
const BOTH_STREAMS: &str = "both";
const HEARTBEAT: &str = "heartbeat";

/// It only lists folders, since reading a file that the task has replaced with a pipe would hang the agent.
pub async fn read(sandbox: &Sandbox) -> Result<Activity, HttpError> {
    let own = match sandbox.list(OWN_FOLDER).await {
        Err(HttpError::Status(StatusCode::NOT_FOUND)) => Vec::new(),
        other => other?,
    };
    let last_heartbeat = find(&own, HEARTBEAT).map_or(0, |file| file.modified);
    if let Some(both) = find(&own, BOTH_STREAMS) {
        return Ok(Activity { output_bytes: both.size, last_heartbeat });
    }
    // An image's entrypoint, or an image without tee, writes to Mesos's files alone.
    let top = sandbox.list("").await?;
    let sizes = [MESOS_STDOUT, MESOS_STDERR].map(|name| find(&top, name).map_or(0, |file| file.size));
    Ok(Activity { output_bytes: sizes.into_iter().fold(0, u64::wrapping_add), last_heartbeat })
}

fn find<'a>(listing: &'a [FileInfo], name: &str) -> Option<&'a FileInfo> {
    listing.iter().find(|file| file.name == name.as_bytes())
}
