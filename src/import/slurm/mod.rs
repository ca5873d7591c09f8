//! Turns an sbatch script into a GpuJob of one step.
//!
//! The script itself is not changed. The step runs it under the shell programs in `runtime/`, which stand in for Slurm.

mod allocation;
mod array;
mod commands;
mod directives;
mod folders;
mod gpus;
mod lifetime;
mod option_table;
mod placement;
#[cfg(test)]
mod tests;
mod values;
mod variables;

use std::path::Path;

use serde_json::Value;
use sha2::{Digest, Sha256};

use self::directives::Directives;
pub use self::folders::Folder;
use self::variables::Variables;
use crate::shared::draft::Draft;
use crate::shared::names::job_name;
use crate::shared::settings::non_empty;
use gpujob_core::api::{File, Step, StepSettings};
use gpujob_core::plan::program::script;

const STEP: &str = "batch";
const BATCH: &str = include_str!("runtime/batch.sh");
/// Where `BATCH` expects the script.
const SCRIPT_PATH: &str = ".slurm/script";
const COMMANDS: [(&str, &str); 4] = [
    ("scontrol", include_str!("runtime/scontrol.sh")),
    ("slurm-file", include_str!("runtime/slurm-file.sh")),
    ("slurm-tasks", include_str!("runtime/slurm-tasks.sh")),
    ("srun", include_str!("runtime/srun.sh")),
];
/// The script goes into a manifest, and `kubectl apply` keeps a copy of that in an annotation of at most 256 KiB.
const MAX_SCRIPT_BYTES: usize = 64 << 10;

/// What a call of sbatch would be given.
#[derive(Default)]
pub struct Submission {
    pub script: String,
    /// `None` for standard input.
    pub file_name: Option<String>,
    /// The options of `--sbatch`. Each is read as one more `#SBATCH` line.
    pub options: Vec<String>,
    pub arguments: Vec<String>,
    pub folder: Folder,
}

pub fn convert(submission: &Submission) -> Result<(Value, Vec<String>), String> {
    let mut script = checked_script(&submission.script)?;
    let mut directives = Directives::read(&script, &submission.options)?;
    if !script.starts_with("#!") {
        directives.note_on_script("the first line does not start with #!, so bash runs the script");
    }
    let mut variables = Variables::default();
    let name = read_name(&mut directives, submission, &mut variables);
    let mut draft = Draft::new("slurm", submission.file_name.as_deref().unwrap_or("-"));
    read_start(&mut directives, &mut draft)?;

    let placement = placement::read(&mut directives)?;
    let allocation = allocation::read(&mut directives, placement.listed_nodes, &mut variables)?;
    let nodes = allocation.nodes;
    let array = match directives.take("array") {
        Some(directive) if nodes > 1 => {
            return Err(directive.error("does not go with several nodes here; import a job for each task"));
        }
        Some(directive) => Some(array::read(&mut directives, &directive, &mut variables)?),
        None => None,
    };
    draft.spec.workspace =
        folders::read_workspace(&mut directives, &submission.folder, nodes, array.is_some(), &mut variables)?;
    folders::read_output(&mut directives, array.is_some(), &mut variables)?;
    let timeout_seconds = lifetime::read_limit(&mut directives)?;
    lifetime::read_signal(&mut directives, timeout_seconds, commands::uses_srun(&script), &mut variables)?;
    let retries = lifetime::read_requeue(&mut directives, &mut variables);
    read_exports(&mut directives, &mut variables);
    add_arguments(&submission.arguments, &mut variables);
    commands::add_notes(&mut directives, &script, nodes, allocation.tasks);
    commands::note_unset_variables(&mut directives, &script, |name| variables.has(name) || is_set_by_runtime(name));

    if !script.starts_with("#!") {
        script.insert_str(0, "#!/usr/bin/env bash\n");
    }
    // Put the script's digest in its path, so that jobs which share a `--chdir` folder never run each other's script.
    let script_path = format!(".slurm/{:.16x}/script", Sha256::digest(&script));
    let batch = BATCH.replace(SCRIPT_PATH, &script_path);
    let settings = StepSettings {
        resources: Some(allocation.resources),
        agent_selector: allocation.gpu_model.map(|model| [("gpu_model".into(), model)].into()),
        constraints: non_empty(placement.constraints),
        env: Some(variables.into_env()),
        files: Some(files(script_path, script)),
        timeout_seconds,
        retries,
        ..StepSettings::default()
    };
    let nodes = Some(nodes).filter(|nodes| *nodes > 1);
    draft.spec.steps = vec![Step { name: STEP.into(), script: Some(batch), array, nodes, settings, ..Step::default() }];
    let manifest = draft.submission_manifest(&name).map_err(|problem| format!("{name} {problem}"))?;
    Ok((manifest, directives.into_notes(advice)))
}

fn checked_script(written: &str) -> Result<String, String> {
    if written.len() > MAX_SCRIPT_BYTES {
        return Err(format!(
            "the script is over {} KiB; move its work to a file that it calls",
            MAX_SCRIPT_BYTES >> 10
        ));
    }
    if written.trim().is_empty() {
        return Err("the script is empty".into());
    }
    Ok(script::clean(written))
}

fn read_name(directives: &mut Directives, submission: &Submission, variables: &mut Variables) -> String {
    let file_name = submission.file_name.as_deref().unwrap_or("sbatch");
    let Some(directive) = directives.take("job-name") else {
        variables.set("SLURM_JOB_NAME", file_name);
        return job_name(&Path::new(file_name).file_stem().unwrap_or_default().to_string_lossy());
    };
    variables.set("SLURM_JOB_NAME", &directive.value);
    let name = job_name(&directive.value);
    if name != directive.value {
        directives.note(&directive, format!("the GpuJob's name starts with {name}"));
    }
    name
}

/// Reads the options on when the job starts. A job that should wait is suspended, so that it cannot start early.
fn read_start(directives: &mut Directives, draft: &mut Draft) -> Result<(), String> {
    if directives.take("hold").is_some() {
        draft.spec.suspend = Some(true);
    }
    for name in ["dependency", "begin", "test-only"] {
        if let Some(directive) = directives.take(name) {
            directives.note(&directive, "not carried over, so the job is suspended until `gpujob resume`");
            draft.spec.suspend = Some(true);
        }
    }
    let negated = |text: &str| if text.is_empty() { Some(-100) } else { text.parse::<i32>().ok()?.checked_neg() };
    draft.spec.priority = directives.take_parsed("nice", negated, "a whole number")?;
    Ok(())
}

fn read_exports(directives: &mut Directives, variables: &mut Variables) {
    let Some(directive) = directives.take("export") else { return };
    for entry in directive.value.split(',') {
        match entry.split_once('=') {
            Some((name, value)) => variables.set(name, value),
            None if ["", "NONE", "NIL"].contains(&entry.to_ascii_uppercase().as_str()) => {}
            None => directives.note(&directive, "your own variables are not carried over; give each as NAME=VALUE"),
        }
    }
}

fn add_arguments(arguments: &[String], variables: &mut Variables) {
    for (number, argument) in (1..).zip(arguments) {
        variables.set(&format!("SBATCH_ARGUMENT_{number}"), argument);
        variables.set("SBATCH_ARGUMENTS", number);
    }
}

fn is_set_by_runtime(name: &str) -> bool {
    let assignment = format!(" {name}=");
    BATCH.contains(&assignment) || COMMANDS.iter().any(|(_, code)| code.contains(&assignment))
}

fn files(script_path: String, script: String) -> Vec<File> {
    let file = |name: String, content: String| File { config_map: None, name: Some(name), content: Some(content) };
    let commands = COMMANDS.map(|(name, code)| file(format!(".slurm/bin/{name}"), code.into()));
    [file(script_path, script)].into_iter().chain(commands).collect()
}

fn advice(option: &str) -> Option<&'static str> {
    Some(match option {
        "partition" | "reservation" | "prefer" => "to choose agents, add an agentSelector to the step",
        "account" | "qos" => "shares and quotas go by the namespace",
        "exclusive" => "ask for all the CPUs, memory and GPUs that the script should have",
        "mail-type" | "mail-user" => "a further step with `when: Always` can send mail",
        "container" => "give the step an image",
        "gpus-per-socket" | "tres-per-task" => "ask with --gpus-per-node and --cpus-per-task",
        "input" => "the script's input is empty",
        _ => return None,
    })
}
