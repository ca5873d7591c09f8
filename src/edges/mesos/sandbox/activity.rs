//! Measures how much a running task has written.

use super::Sandbox;
use crate::mesos::http::HttpError;
use gpujob_core::model::sandbox::{Activity, MESOS_STDERR, MESOS_STDOUT, OWN_BOTH, OWN_FOLDER};

/// A file in `OWN_FOLDER`.
const HEARTBEAT: &str = "heartbeat";

pub async fn read(sandbox: &Sandbox) -> Result<Activity, HttpError> {
    let own = sandbox.list_only_if_there(OWN_FOLDER, &[OWN_BOTH, HEARTBEAT]).await?;
    let last_heartbeat = own.find(HEARTBEAT).map_or(0, |file| file.modified);
    if let Some(both) = own.find(OWN_BOTH) {
        return Ok(Activity { output_bytes: both.size, last_heartbeat });
    }
    // An image's entrypoint, or an image without tee, writes to Mesos's files alone.
    let names = [MESOS_STDOUT, MESOS_STDERR];
    let top = sandbox.list_only("", &names).await?;
    let sizes = names.map(|name| top.find(name).map_or(0, |file| file.size));
    Ok(Activity { output_bytes: sizes.into_iter().fold(0, u64::wrapping_add), last_heartbeat })
}
