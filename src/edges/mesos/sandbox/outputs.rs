//! Reads the files that a task has left in `$GPUJOB_OUTPUTS`.

use std::collections::BTreeMap;

use super::{CHUNK_BYTES, Sandbox};
use crate::mesos::http::HttpError;
use gpujob_contract::outputs::{MAX_OUTPUT_BYTES, Output};
use gpujob_contract::sandbox::OUTPUTS_FOLDER;

// One chunk must be larger than an output may be, so that a single read shows whether a file is too large.
const _: () = assert!(CHUNK_BYTES >= 2 * MAX_OUTPUT_BYTES as u64);

/// Fails only if the sandbox cannot be read, and a later try may then work. A missing or invalid file is no error.
pub async fn read(sandbox: &Sandbox, names: &[String]) -> Result<BTreeMap<String, Output>, HttpError> {
    let mut files = BTreeMap::new();
    let listing = match sandbox.list_only(OUTPUTS_FOLDER, names).await {
        Err(error) if error.is_removed_or_replaced() => {
            // List the sandbox too, because an agent gives the same answer when the whole sandbox is gone.
            sandbox.list_only("", names).await?;
            return Ok(files);
        }
        other => other?,
    };
    for name in names {
        let Some(entry) = listing.find(name) else { continue };
        let mut file = Output::NotAFile;
        if let Some(plain) = sandbox.plain_file(&format!("{OUTPUTS_FOLDER}/{name}"), entry) {
            match plain.read(0).await {
                Ok(chunk) => file = Output::of_file(&chunk.bytes),
                Err(error) if error.is_bad_request() => {}
                Err(error) => return Err(error),
            }
        }
        files.insert(name.clone(), file);
    }
    Ok(files)
}
