//! Turns the job definitions of other Mesos frameworks into manifests.
//!
//! Input is read only through [`Fields`], which names whatever was not taken from it, so nothing is dropped in silence.

mod aurora;
mod bindings;
mod constraints;
mod cron;
mod fields;
mod launch;
mod manifest;
mod marathon;
mod metronome;
mod names;
mod settings;
#[cfg(test)]
mod tests;
mod thermos;

use serde_json::Value;

use self::fields::{Fields, Notes};
use self::names::Names;

/// Stands in for the namespace, which is chosen only when the manifest is applied.
const NAMESPACE: &str = "default";

#[derive(Clone, Copy, Debug, clap::ValueEnum)]
pub enum System {
    /// Apache Aurora: what `aurora job inspect --write-json` prints
    Aurora,
    /// Metronome: a v1 job, with its schedules embedded
    Metronome,
    /// Marathon: an app, or a group of them
    Marathon,
}

#[derive(Debug)]
pub struct Imported {
    pub manifests: Vec<Value>,
    /// What was left out or works differently, one line each, starting with a path in the input.
    pub notes: Vec<String>,
}

/// The names given out so far, since all the jobs of one input go to one namespace.
#[derive(Default)]
struct Namespace {
    jobs: Names,
    secrets: Names,
}

/// The error names the field.
pub fn convert(system: System, input: Value) -> Result<Imported, String> {
    let notes = Notes::default();
    let manifests = convert_all(system, input, &notes).map_err(|error| fields::printable(&error))?;
    Ok(Imported { manifests, notes: notes.take() })
}

fn convert_all(system: System, input: Value, notes: &Notes) -> Result<Vec<Value>, String> {
    let mut namespace = Namespace::default();
    let mut manifests = Vec::new();
    for job in jobs(system, input, notes)? {
        manifests.extend(match system {
            System::Aurora => vec![aurora::convert(job, &mut namespace)?],
            System::Metronome => metronome::convert(job, &mut namespace)?,
            System::Marathon => marathon::convert(job, "", &mut namespace)?,
        });
    }
    if manifests.is_empty() { Err("the input lists no jobs".into()) } else { Ok(manifests) }
}

/// One job, a list, or either inside the object in which the system wraps it.
fn jobs(system: System, input: Value, notes: &Notes) -> Result<Vec<Fields>, String> {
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
