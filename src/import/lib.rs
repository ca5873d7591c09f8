//! Turns sbatch scripts, and the job definitions of other Mesos frameworks, into manifests.
//!
//! A JSON definition is read only through [`Fields`], which writes a note (a warning to the user) on every field that
//! was not read. So nothing is left out silently.
#![cfg_attr(not(test), deny(clippy::unwrap_used, clippy::expect_used, clippy::panic))]

mod aurora;
pub mod manifest;
mod marathon;
mod metronome;
mod shared;
mod slurm;
#[cfg(test)]
mod tests;

use serde_json::Value;

pub use self::shared::Options;
use self::shared::fields::{Fields, Notes, printable};
use self::shared::names::ObjectNames;
pub use self::slurm::{Folder, Submission};
use gpujob_core::api::FieldError;

#[derive(Clone, Copy, Debug)]
pub enum System {
    Aurora,
    Metronome,
    Marathon,
}

#[derive(Debug)]
pub struct Imported {
    pub manifests: Vec<Value>,
    /// What was left out or works differently. Each note is one line that starts with its place in the input.
    pub notes: Vec<String>,
}

/// The error is one printable line that names the field.
pub fn convert(system: System, options: Options, input: Value) -> Result<Imported, String> {
    let notes = Notes::default();
    let manifests = convert_all(system, options, input, &notes).map_err(|error| printable(&error.to_string()))?;
    Ok(Imported { manifests, notes: notes.take() })
}

/// The error is one printable line.
pub fn convert_script(submission: &Submission) -> Result<Imported, String> {
    let (manifest, notes) = slurm::convert(submission).map_err(|error| printable(&error))?;
    Ok(Imported { manifests: vec![manifest], notes: notes.iter().map(|note| printable(note)).collect() })
}

fn convert_all(system: System, options: Options, input: Value, notes: &Notes) -> Result<Vec<Value>, FieldError> {
    let mut names = ObjectNames::default();
    let mut manifests = Vec::new();
    for job in jobs(system, input, notes)? {
        match system {
            System::Aurora => manifests.push(aurora::convert(job, options, &mut names)?),
            System::Metronome => manifests.extend(metronome::convert(job, &mut names)?),
            System::Marathon => manifests.extend(marathon::convert(job, options, &mut names)?),
        }
    }
    if manifests.is_empty() {
        return Err(FieldError::without_path("the input lists no jobs"));
    }
    Ok(manifests)
}

/// The input is one job or a list of jobs, and the system may have wrapped it in an object.
fn jobs(system: System, input: Value, notes: &Notes) -> Result<Vec<Fields>, FieldError> {
    if let Value::Array(items) = input {
        return Fields::list("", items, notes);
    }
    let mut root = Fields::new(String::new(), input, notes)?;
    match system {
        System::Aurora if root.has("jobs") => root.objects("jobs"),
        System::Marathon if root.has("app") => Ok(vec![root.object("app")?]),
        _ => Ok(vec![root]),
    }
}
