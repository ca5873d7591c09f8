//! Checks the outputs of a step, or of one index of an array.

use std::collections::BTreeMap;

use super::refusal::Refusal;
use crate::api::Reason;
use crate::model::outputs::{MAX_OUTPUT_BYTES, MAX_OUTPUT_BYTES_OF_JOB, Output};
use crate::model::results::MAX_OUTPUT_BYTES_OF_ARRAY;
use crate::model::text;

const USE_AN_ARTIFACT: &str = "write such data to a file, and list that file in the step's artifacts";
const HOLDS_SECRET: &str = "holds a value from a Secret, and status is not secret; give later steps the Secret itself";

/// How large a task's outputs may be together.
#[derive(Clone, Copy)]
pub enum Room {
    /// A step's outputs are kept in status, with those of the job's other steps.
    InStatus {
        taken_bytes: usize,
    },
    OfIndex {
        max_bytes: usize,
    },
}

impl Room {
    fn bytes(self) -> usize {
        match self {
            Self::InStatus { taken_bytes } => MAX_OUTPUT_BYTES_OF_JOB.saturating_sub(taken_bytes),
            Self::OfIndex { max_bytes } => max_bytes.min(MAX_OUTPUT_BYTES_OF_JOB),
        }
    }

    fn exceeded(self) -> String {
        let kibibytes = MAX_OUTPUT_BYTES_OF_JOB >> 10;
        match self {
            Self::OfIndex { max_bytes } if max_bytes < MAX_OUTPUT_BYTES_OF_JOB => format!(
                "its outputs take more than {max_bytes} bytes, an index's share of {} MiB; {USE_AN_ARTIFACT}",
                MAX_OUTPUT_BYTES_OF_ARRAY >> 20
            ),
            Self::OfIndex { .. } => format!("its outputs take more than {kibibytes} KiB; {USE_AN_ARTIFACT}"),
            Self::InStatus { .. } => format!("its outputs take the job's past {kibibytes} KiB; {USE_AN_ARTIFACT}"),
        }
    }
}

/// Returns the text of each named file, if all may be stored. `secrets` are the values that the task was given. A
/// refusal's detail follows "STEP on HOST exited with code 0, but".
pub fn check(
    names: &[String],
    files: &BTreeMap<String, Output>,
    room: Room,
    secrets: &[String],
) -> Result<BTreeMap<String, String>, Refusal> {
    let invalid = |detail| Refusal { reason: Reason::OutputInvalid, detail };
    let mut outputs = BTreeMap::new();
    for name in names {
        let Some(file) = files.get(name) else {
            let detail = format!("it wrote no file $GPUJOB_OUTPUTS/{name}; write it, or remove {name} from outputs");
            return Err(Refusal { reason: Reason::OutputMissing, detail });
        };
        outputs.insert(name.clone(), text_of(name, file, room).map_err(invalid)?.to_owned());
    }
    if outputs.values().map(String::len).sum::<usize>() > room.bytes() {
        return Err(invalid(room.exceeded()));
    }
    // Secrets are searched for only after the sizes are checked, since the search is slow on long outputs.
    if let Some((name, _)) = outputs.iter().find(|(_, value)| text::holds_secret(value, secrets)) {
        return Err(invalid(format!("its output {name} {HOLDS_SECRET}")));
    }
    Ok(outputs)
}

/// The error never quotes the output. A text is checked too, since a report or a manifest can be forged.
fn text_of<'a>(name: &str, output: &'a Output, room: Room) -> Result<&'a str, String> {
    let problem = match output {
        Output::Text(text) if text.len() > MAX_OUTPUT_BYTES => return text_of(name, &Output::TooLarge, room),
        Output::Text(text) if text.contains('\0') => return text_of(name, &Output::NotText, room),
        Output::Text(text) => return Ok(text),
        Output::TooLargeTogether => return Err(room.exceeded()),
        Output::NotAFile => "is not a plain file; write or copy the text there, and make no link".into(),
        Output::NotText => format!("is not text in UTF-8; {USE_AN_ARTIFACT}"),
        Output::TooLarge => format!("is larger than {} KiB; {USE_AN_ARTIFACT}", MAX_OUTPUT_BYTES >> 10),
        Output::HoldsSecret => HOLDS_SECRET.into(),
    };
    Err(format!("its output {name} {problem}"))
}
