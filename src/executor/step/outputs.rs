//! Reads what a step that has succeeded has left in `$GPUJOB_OUTPUTS`.

use std::collections::BTreeMap;
use std::fs::File;
use std::io::{self, Read};
use std::path::Path;

use gpujob_contract::outputs::{MAX_OUTPUT_BYTES, MAX_OUTPUT_BYTES_OF_JOB, Output};
use gpujob_contract::sandbox::OUTPUTS_FOLDER;
use gpujob_contract::text::holds_secret;

/// Leaves out the names that have no file. A value that has a Secret does not leave the agent.
pub fn read(sandbox: &Path, names: &[String], secrets: &[String]) -> BTreeMap<String, Output> {
    let mut outputs = BTreeMap::new();
    let mut total_bytes = 0;
    for name in names {
        let mut output = match read_one(sandbox, name) {
            Ok(output) => output,
            Err(error) if error.kind() == io::ErrorKind::NotFound => continue,
            Err(_) => Output::NotAFile,
        };
        if let Output::Text(value) = &output {
            total_bytes += value.len();
            if total_bytes > MAX_OUTPUT_BYTES_OF_JOB {
                output = Output::TooLargeTogether;
            } else if holds_secret(value, secrets) {
                output = Output::HoldsSecret;
            }
        }
        outputs.insert(name.clone(), output);
    }
    outputs
}

/// A link must not leave the sandbox, since the controller reads the file through the agent if this report is lost.
fn read_one(sandbox: &Path, name: &str) -> io::Result<Output> {
    let path = sandbox.join(OUTPUTS_FOLDER).join(name).canonicalize()?;
    if !path.starts_with(sandbox.canonicalize()?) || !path.is_file() {
        return Ok(Output::NotAFile);
    }
    let mut bytes = Vec::new();
    File::open(path)?.take(2 * MAX_OUTPUT_BYTES as u64).read_to_end(&mut bytes)?;
    Ok(Output::of_file(&bytes))
}
