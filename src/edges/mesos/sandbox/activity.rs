//! Measures how much a task that runs its image's entrypoint has written.

use super::Sandbox;
use crate::mesos::http::HttpError;
use gpujob_core::model::sandbox::{Activity, MESOS_STDERR, MESOS_STDOUT};

pub async fn read(sandbox: &Sandbox) -> Result<Activity, HttpError> {
    let names = [MESOS_STDOUT, MESOS_STDERR];
    let top = sandbox.list_only("", &names).await?;
    let sizes = names.map(|name| top.find(name).map_or(0, |file| file.size));
    Ok(Activity { output_bytes: sizes.into_iter().fold(0, u64::wrapping_add) })
}
