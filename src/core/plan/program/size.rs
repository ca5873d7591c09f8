//! Checks that a step is small enough for Mesos to launch.
//!
//! Mesos's executor passes the command and two copies of the environment on as JSON, all in a single argument.

use super::attempt::Task;
use super::payload::Payload;
use super::wrapper::json_size;
use crate::api::MAX_GROUPS;
use crate::plan::WorkspacePlan;
use crate::plan::references::Inputs;
use crate::plan::step::{Membership, StepPlan};

/// Linux's limit on the size of one argument.
const ARGUMENT_LIMIT: usize = 128 * 1024;
/// Bytes of `ARGUMENT_LIMIT` kept free for the variables that Mesos and the controller add.
const HOST_MARGIN: usize = 8 * 1024;
/// Replaces `HOST_MARGIN` for a step with an image, to also cover the image's variables and mounts.
const IMAGE_MARGIN: usize = 20 * 1024;
/// A step is charged this many bytes for the wrapper's source. `HOST_MARGIN` or `IMAGE_MARGIN` covers the rest. Never
/// raise this number, or a job that fits today would be refused.
const WRAPPER_SHARE: usize = 940;
/// The bytes of JSON around one argument, one variable and one download.
const ARGUMENT_OVERHEAD: usize = 3;
const VARIABLE_OVERHEAD: usize = 38;
const DOWNLOAD_OVERHEAD: usize = 80;
/// An upload's signed URL, which can include a session token, and the wrapper's code for unpacking.
const UPLOAD_BYTES: usize = 4096;
/// The wrapper's code for the folder of outputs.
const OUTPUTS_BYTES: usize = 128;
/// The wrapper's code for the heartbeat file.
const HEARTBEAT_BYTES: usize = 128;
/// The wrapper's code for sending a warning.
const WARNING_BYTES: usize = 1024;
/// The wrapper's code for putting downloads into a workspace.
pub(super) const PLACING_BYTES: usize = 3328;
/// The wrapper's code for the links to another job's workspace.
pub(super) const BORROWING_BYTES: usize = 2048;
/// Room for a borrowed workspace's path, which is not known yet and may be under the longest `sharedPath`.
const BORROWED_PATH_BYTES: usize = 1200;
const HOST_NAME_BYTES: usize = 64;
const PORT_BYTES: usize = 7;
/// A variable that is named after a port or a group, without its list of hosts.
const NAMED_VARIABLE_BYTES: usize = 128;
const ENVIRONMENT_COPIES: usize = 2;

/// An error's text is worded to follow the step's name or path.
pub fn check_size(step: &StepPlan, inputs: &Inputs) -> Result<(), String> {
    if step.gang().is_none() {
        return check_size_of_task(step, inputs);
    }
    step.task_plans().zip(&inputs.of_groups).try_for_each(|(member, inputs)| check_size_of_task(member, inputs))
}

fn check_size_of_task(step: &StepPlan, inputs: &Inputs) -> Result<(), String> {
    // The highest run number gives the longest paths.
    let longest_borrowed = || format!("/{}/run", "x".repeat(BORROWED_PATH_BYTES));
    let run_path =
        step.workspace.as_ref().map(|workspace| workspace.path_of_run(u32::MAX).unwrap_or_else(longest_borrowed));
    let payload = Payload::new(step, inputs, &Task { run_path, ..Task::default() });
    let size = command_size(step, &payload) + ENVIRONMENT_COPIES * environment_size(step, &payload) + fetch_size(step);
    let margin = if step.image.is_some() { IMAGE_MARGIN } else { HOST_MARGIN };
    let limit = ARGUMENT_LIMIT - margin;
    if size <= limit {
        return Ok(());
    }
    Err(format!(
        "is too large for Mesos to launch: its script or command, files and env (which counts twice) take {} KiB of at \
         most {} KiB; download large content with fetch",
        size.div_ceil(1024),
        limit / 1024
    ))
}

fn command_size(step: &StepPlan, payload: &Payload) -> usize {
    let wrapper_parts = [
        (!step.is_entrypoint(), WRAPPER_SHARE),
        (!step.outputs.is_empty(), OUTPUTS_BYTES),
        (step.idle_timeout.is_some(), HEARTBEAT_BYTES),
        (step.warning.is_some(), WARNING_BYTES),
        (step.downloads_into_workspace(), PLACING_BYTES),
        (matches!(step.workspace, Some(WorkspacePlan::Borrowed(_))), BORROWING_BYTES),
    ];
    let mut size: usize = wrapper_parts.iter().filter(|(is_used, _)| *is_used).map(|(_, bytes)| bytes).sum();
    for argument in payload.wrapper.instructions().iter().chain(&payload.argv) {
        size += json_size(argument) + ARGUMENT_OVERHEAD;
    }
    size
}

/// Besides the job's variables, a task of an array is given its value, and a task of a gang the names of all hosts.
fn environment_size(step: &StepPlan, payload: &Payload) -> usize {
    let mut size = 0;
    for (name, value) in &payload.environment {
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
    size += step.ports().len() * NAMED_VARIABLE_BYTES;
    size
}

fn fetch_size(step: &StepPlan) -> usize {
    let mut size = if step.upload.is_some() && step.workspace.is_none() { UPLOAD_BYTES } else { 0 };
    for fetch in &step.fetch {
        size += json_size(&fetch.uri) + fetch.output_file.as_deref().map_or(0, json_size) + DOWNLOAD_OVERHEAD;
    }
    size
}
