//! Reads what the executor has last noted of its task's GPUs.

use super::Sandbox;
use crate::mesos::http::HttpError;
use gpujob_contract::gpu::LiveGpus;
use gpujob_contract::sandbox::{GPUS_FILE, OWN_FOLDER};

pub enum GpusFile {
    /// There is no plain file of that name within the sandbox.
    Missing,
    Malformed,
    /// The step may have written `content`. `modified` is in Unix time, by the agent's clock.
    Read {
        content: LiveGpus,
        modified: i64,
    },
}

/// Reads only the first chunk, which is far more than the executor writes.
pub async fn read(sandbox: &Sandbox) -> Result<GpusFile, HttpError> {
    // Close each connection, since idle connections to thousands of agents would use up the caller's descriptors.
    let sandbox = Sandbox { http: sandbox.http.without_keep_alive(), ..sandbox.clone() };
    let Some(file) = sandbox.plain_files(OWN_FOLDER, &[GPUS_FILE]).await?.pop() else { return Ok(GpusFile::Missing) };
    let Some(chunk) = file.first_chunk().await? else { return Ok(GpusFile::Missing) };
    Ok(match serde_json::from_slice(&chunk.bytes) {
        Ok(content) => GpusFile::Read { content, modified: file.modified },
        Err(_) => GpusFile::Malformed,
    })
}
