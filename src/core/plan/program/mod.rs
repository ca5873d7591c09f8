//! Builds what a task runs. The job's text reaches the wrapper only as arguments and variables.

mod attempt;
mod image;
mod payload;
#[cfg(test)]
mod placing_tests;
pub mod script;
mod size;
mod workspace;
mod wrapper;

pub use attempt::{Attempt, Task};
pub use image::repository;
use payload::Payload;
pub use size::check_size;
pub use workspace::prepare_workspace;
use wrapper::Wrapper;

use super::references::Inputs;
use super::step::StepPlan;
use super::{downloads, variables};
use crate::api::quantity::format_mebibytes;
use crate::api::{Warning, WarningSignal};
use crate::model::amounts::ResourceKind;
use crate::model::program::Program;

pub fn build(step: &StepPlan, inputs: &Inputs, attempt: &Attempt) -> Program {
    let Some(place) = step.place_of(attempt.task.index) else { return build_for_task(step, inputs.clone(), attempt) };
    let own = Inputs { upload: inputs.upload.clone(), ..inputs.of_groups[place.position].clone() };
    build_for_task(&place.group.member, own, attempt)
}

fn build_for_task(step: &StepPlan, mut inputs: Inputs, attempt: &Attempt) -> Program {
    if step.image.is_some() && attempt.given.has_gpus() {
        for (name, value) in &mut inputs.environment {
            *value = image::with_driver(name, value);
        }
    }
    for variable in &step.env {
        let Some(source) = variable.port().map(|port| variables::of_port(port)) else { continue };
        if let Some((_, number)) = attempt.variables.iter().find(|(name, _)| *name == source) {
            inputs.environment.insert(variable.name.clone(), number.clone());
        }
    }
    let payload = Payload::new(step, &inputs, &attempt.task);
    let argv = if step.is_entrypoint() {
        payload.argv
    } else {
        let mut wrapper = standard_setup(step, attempt);
        wrapper.append(payload.wrapper);
        wrapper.add("run", &[]);
        [wrapper.into_argv(), payload.argv].concat()
    };

    let mut environment = payload.environment;
    environment.extend(gpujob_variables(step, attempt));
    for (name, value) in &attempt.variables {
        // A variable that the job sets wins over the controller's. Only CUDA_DEVICE_ORDER can be set by both.
        if !inputs.environment.contains_key(name) {
            environment.push((name.clone(), value.clone()));
        }
    }

    let mut fetch = downloads::for_mesos(&step.fetch, |fetch| !step.fetches_once(fetch));
    if let Some(upload) = &inputs.upload
        && step.workspace.is_none()
    {
        fetch.push(downloads::of_upload(&upload.present, !step.is_entrypoint()));
    }

    Program {
        argv,
        entrypoint: step.is_entrypoint(),
        environment,
        user: step.user.clone(),
        grace: step.grace,
        image: image::of_step(step, &inputs, attempt.must_pull),
        fetch,
        mounts: workspace::mounts(step, &attempt.task),
        shared_memory_mib: step.shared_memory_mib,
        checks: attempt.checks.clone(),
    }
}

fn gpujob_variables(step: &StepPlan, attempt: &Attempt) -> [(String, String); 8] {
    [
        ("GPUJOB_NAME", attempt.job.name.clone()),
        ("GPUJOB_NAMESPACE", attempt.job.namespace.clone()),
        ("GPUJOB_UID", attempt.job.uid.to_string()),
        ("GPUJOB_STEP", step.name.clone()),
        ("GPUJOB_ATTEMPT", attempt.number.to_string()),
        ("GPUJOB_CPUS", ResourceKind::Cpu.format(attempt.given[ResourceKind::Cpu])),
        ("GPUJOB_MEMORY_MIB", (attempt.given[ResourceKind::Memory] / 1000).to_string()),
        ("GPUJOB_GPUS", attempt.given.gpus().to_string()),
    ]
    .map(|(name, value)| (name.into(), value))
}

/// The instructions that provide what a program would find in a container or a login shell: enough shared memory, and
/// variables such as `USER` and `HOME`.
fn standard_setup(step: &StepPlan, attempt: &Attempt) -> Wrapper {
    let mut wrapper = Wrapper::default();
    if let Some(size) = step.shared_memory_mib {
        let complaint = format!(
            "and resources.sharedMemory asks for {}; ask for less, or use an agent with namespaces/ipc, at least twice \
             that much RAM and no --default_container_shm_size",
            format_mebibytes(size)
        );
        wrapper.add("shm", &[&size.to_string(), &complaint]);
    }
    // The user's name is passed only with an image, which may not know that user. Without one, the wrapper looks the
    // name up, since the agent may not have switched to the step's user.
    let user = if step.image.is_some() { step.user.as_str() } else { "" };
    // The default size of thread pools is the CPUs per GPU, since most programs start one process for each GPU.
    let cpus_per_gpu = attempt.given[ResourceKind::Cpu] / attempt.given[ResourceKind::Gpu].max(1000);
    let threads = cpus_per_gpu.max(1);
    wrapper.add("defaults", &[user, &threads.to_string()]);
    if !step.outputs.is_empty() {
        wrapper.add("outputs", &[]);
    }
    if step.idle_timeout.is_some() {
        wrapper.add("heartbeat", &[]);
    }
    if let Some(timeout) = step.timeout {
        wrapper.add("deadline", &[&timeout.as_secs().to_string()]);
        if let Some(Warning { signal, seconds }) = step.warning {
            let name = match signal {
                WarningSignal::Usr1 => "USR1",
                WarningSignal::Usr2 => "USR2",
            };
            wrapper.add("warning", &[name, &timeout.as_secs().saturating_sub(seconds.into()).to_string()]);
        }
    }
    wrapper
}
