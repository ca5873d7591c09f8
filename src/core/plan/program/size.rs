//! Checks that a step is small enough to launch.

use crate::api::MAX_GROUPS;
use crate::plan::action::Action;
use crate::plan::references::Inputs;
use crate::plan::step::{Membership, StepPlan};

/// The most that a step's text may take. The master and the agent each hold a launch in memory.
const MAX_STEP_BYTES: usize = 1 << 20;
/// Linux's limit on one argument or variable.
const ARGUMENT_LIMIT: usize = 128 * 1024;
/// Bytes of `ARGUMENT_LIMIT` kept free for the image's variables and mounts, and the variables that Mesos and the
/// controller add.
const MESOS_MARGIN: usize = 20 * 1024;
/// The bytes of JSON around one argument, one variable and one download.
const ARGUMENT_OVERHEAD: usize = 3;
const VARIABLE_OVERHEAD: usize = 38;
const DOWNLOAD_OVERHEAD: usize = 80;
/// Mesos passes all downloads to its fetcher in one variable. This leaves room there for the executor's own download.
const MAX_DOWNLOADS_BYTES: usize = 120 * 1024;
/// An upload's signed URL, which can include a session token.
const UPLOAD_BYTES: usize = 4096;
const HOST_NAME_BYTES: usize = 64;
const PORT_BYTES: usize = 7;
/// A variable that is named after a port or a group, without its list of hosts.
const NAMED_VARIABLE_BYTES: usize = 128;

/// An error's text is worded to follow the step's name or path.
pub fn check_size(step: &StepPlan, inputs: &Inputs) -> Result<(), String> {
    if step.gang().is_none() {
        return check_size_of_task(step, inputs);
    }
    step.task_plans().zip(&inputs.of_groups).try_for_each(|(member, inputs)| check_size_of_task(member, inputs))
}

fn check_size_of_task(step: &StepPlan, inputs: &Inputs) -> Result<(), String> {
    let (script, argv) = match &step.action {
        Action::Entrypoint(arguments) => return check_entrypoint(step, inputs, arguments),
        Action::Script(script) => (script.as_str(), &[][..]),
        Action::Command(argv) => ("", &argv[..]),
    };
    let too_long = |what: &str| {
        Err(format!("is too large to launch: {what} is over Linux's 128 KiB for one; put that text in files"))
    };
    if argv.iter().any(|argument| argument.len() >= ARGUMENT_LIMIT) {
        return too_long("an argument");
    }
    if step.array().is_some_and(|array| array.values.iter().any(|value| is_too_long("GPUJOB_VALUE", value))) {
        return too_long("a value of its array");
    }
    if let Some((name, _)) = inputs.environment.iter().find(|(name, value)| is_too_long(name, value)) {
        return too_long(&format!("the variable {name:.70}"));
    }
    check_limit("its fetch takes", fetch_size(step), MAX_DOWNLOADS_BYTES, "download one archive instead")?;
    let arguments: usize = argv.iter().map(|argument| argument.len() + ARGUMENT_OVERHEAD).sum();
    let variables: usize = inputs.environment.iter().map(|(name, value)| name.len() + value.len()).sum();
    let files: usize = inputs.files.iter().map(|(name, content)| name.len() + content.len()).sum();
    let size = script.len() + arguments + variables + files;
    check_limit(
        "its script or command, files and env take",
        size,
        MAX_STEP_BYTES,
        "use fetch or an upload for large content",
    )
}

fn is_too_long(name: &str, value: &str) -> bool {
    name.len() + "=".len() + value.len() >= ARGUMENT_LIMIT
}

/// Mesos's command executor passes the arguments and two copies of the variables on as JSON, all in one argument.
fn check_entrypoint(step: &StepPlan, inputs: &Inputs, arguments: &[String]) -> Result<(), String> {
    let arguments: usize = arguments.iter().map(|argument| json_size(argument) + ARGUMENT_OVERHEAD).sum();
    let upload = if step.upload.is_some() { UPLOAD_BYTES } else { 0 };
    let size = arguments + 2 * variables_size(step, inputs) + fetch_size(step) + upload;
    let what = "as an entrypoint, its args and env (which counts twice) take";
    check_limit(what, size, ARGUMENT_LIMIT - MESOS_MARGIN, "set command, which may take more")
}

fn check_limit(what: &str, size: usize, limit: usize, fix: &str) -> Result<(), String> {
    if size > limit {
        return Err(format!(
            "is too large to launch: {what} {} KiB of at most {} KiB; {fix}",
            size.div_ceil(1024),
            limit / 1024
        ));
    }
    Ok(())
}

/// Besides the job's variables, a task of an array is given its value, and a task of a gang the names of all hosts.
fn variables_size(step: &StepPlan, inputs: &Inputs) -> usize {
    let mut size = 0;
    for (name, value) in &inputs.environment {
        size += name.len() + json_size(value) + VARIABLE_OVERHEAD;
    }
    if let Some(array) = step.array() {
        size += array.values.iter().map(|value| json_size(value)).max().unwrap_or(0);
    }
    match step.membership {
        Some(Membership { gang_size, is_node: true }) => size += gang_size as usize * HOST_NAME_BYTES,
        Some(Membership { gang_size, is_node: false }) => {
            size += gang_size as usize * (HOST_NAME_BYTES + PORT_BYTES) + MAX_GROUPS * NAMED_VARIABLE_BYTES;
        }
        None => {}
    }
    size + step.ports().len() * NAMED_VARIABLE_BYTES
}

fn fetch_size(step: &StepPlan) -> usize {
    let mut size = 0;
    for fetch in &step.fetch {
        size += json_size(&fetch.uri) + fetch.output_file.as_deref().map_or(0, json_size) + DOWNLOAD_OVERHEAD;
    }
    size
}

/// The size of the text in the JSON that Mesos writes, after escaping and without the quotes.
fn json_size(text: &str) -> usize {
    let escaped_size = |byte| match byte {
        b'"' | b'\\' | b'/' | b'\n' | b'\r' | b'\t' => 2,
        // Other control characters are written as \u00XX.
        ..b' ' | 0x7f => 6,
        _ => 1,
    };
    text.bytes().map(escaped_size).sum()
}
