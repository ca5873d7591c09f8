//! Builds what a task runs: the executor's instructions, or else the arguments of an image's entrypoint.

mod attempt;
mod contents;
mod environment;
mod image;
pub mod script;
mod size;

use std::collections::BTreeMap;

pub use attempt::{Attempt, Task};
pub use image::repository;
pub use size::check_size;

use super::action::Action;
use super::references::Inputs;
use super::step::StepPlan;
use super::{downloads, variables};
use crate::api::{self, Fetch};
use crate::model::amounts::ResourceKind;
use crate::model::program::{Entrypoint, Program, Work};
use crate::model::time::seconds;
use gpujob_contract::instructions::{self, Given, Gpus, Instructions, Source, Staging, Upload, Warning, WarningSignal};
use gpujob_contract::staging::Start;

pub fn build(step: &StepPlan, inputs: &Inputs, attempt: &Attempt) -> Program {
    build_for_task(step.plan_of_task(attempt.task.index), inputs.of_task(step, attempt.task.index), attempt)
}

pub fn build_environment(step: &StepPlan, inputs: &Inputs, attempt: &Attempt) -> Program {
    let (build, inputs) = environment::as_step(step, inputs);
    build_for_task(&build, inputs, attempt)
}

/// The task that prepares the workspace for a step has no program, and runs outside the step's image.
pub fn prepare_workspace(step: &StepPlan, fetch: &[Fetch], upload: Option<&Upload>, task: &Task) -> Program {
    let contents = contents::of_preparation(fetch, upload, task);
    Program {
        work: Work::Step(Box::new(Instructions { contents, ..Instructions::default() })),
        user: step.user.clone(),
        fetch: downloads::clear_of_sandbox_names(fetch.to_vec()),
        ..Program::default()
    }
}

fn build_for_task(step: &StepPlan, inputs: Inputs, attempt: &Attempt) -> Program {
    let mut variables = variables_of(step, &inputs, attempt);
    let mut fetch = downloads::for_mesos(&step.fetch, |fetch| !step.fetches_once(fetch));
    let common = Program {
        user: step.user.clone(),
        grace: step.grace,
        image: image::of_step(step, &inputs, attempt),
        shared_memory_mib: step.shared_memory_mib,
        ..Program::default()
    };
    let action = match &step.action {
        Action::Command(argv) => instructions::Action::Command(argv.clone()),
        Action::Script(text) => instructions::Action::Script(script::for_task(text, &step.name, &attempt.task)),
        Action::Entrypoint(arguments) => {
            if let Some(Upload { present: Given::Archive(Source::Path(uri) | Source::Url(uri)), .. }) = &inputs.upload {
                fetch.push(downloads::of_upload(uri));
            }
            keep_hip_from_cudas_list(&mut variables, &attempt.gpus);
            let entrypoint = Entrypoint { arguments: arguments.clone(), variables, checks: attempt.checks.clone() };
            let mounts = step.volumes.iter().map(|volume| api::Volume::clone(volume)).collect();
            return Program { work: Work::Entrypoint(Box::new(entrypoint)), fetch, mounts, ..common };
        }
    };
    let mut program = instructions::Program {
        action,
        variables,
        default_variables: default_variables(attempt),
        user_in_image: step.image.as_ref().map(|_| step.user.clone()),
        shared_memory_mib: step.shared_memory_mib,
        outputs: step.outputs.clone(),
        staging: staging(step, attempt),
        time_limit: step.timeout,
        warning: warning(step),
        idle_timeout: step.idle_timeout,
        memory_sample_period: attempt.memory_sample_period,
        checks: attempt.checks.clone(),
        gpus: attempt.gpus.clone(),
        python: python(step, &inputs),
    };
    let (contents, mut mounts) = contents::of_step(step, &inputs, &attempt.task, !fetch.is_empty());
    if let (Some(python), Some(_)) = (&mut program.python, &step.image) {
        contents::mount_python_into_image(python, &mut mounts);
    }
    let instructions = Instructions { contents, program: Some(program), secrets: inputs.secrets, grace: step.grace };
    let fetch = downloads::clear_of_sandbox_names(fetch);
    Program { work: Work::Step(Box::new(instructions)), fetch, mounts, ..common }
}

fn python(step: &StepPlan, inputs: &Inputs) -> Option<instructions::Python> {
    let site = &step.python.as_ref()?.site;
    Some(instructions::Python {
        environments: inputs.python.environments.clone(),
        cache_folder: site.cache_folder.clone(),
        cache_bytes: site.cache_bytes,
    })
}

fn staging(step: &StepPlan, attempt: &Attempt) -> Option<Staging> {
    let run = attempt.saved_run?;
    let start = |max_changed_bytes| Start { run, upload: step.upload.clone(), max_changed_bytes };
    step.stages_files().then(|| Staging {
        artifacts: step.results().artifacts.clone(),
        changes: step.results().max_changed_bytes.map(start),
        is_index: step.array().is_some(),
    })
}

fn variables_of(step: &StepPlan, inputs: &Inputs, attempt: &Attempt) -> BTreeMap<String, String> {
    // A variable that the job sets wins over the controller's. Only CUDA_DEVICE_ORDER can be set by both.
    let mut all = BTreeMap::from_iter(attempt.variables.iter().cloned());
    all.extend(inputs.environment.iter().map(|(name, value)| (name.clone(), value.clone())));
    for variable in &step.env {
        let Some(source) = variable.port().map(|port| variables::of_port(port)) else { continue };
        if let Some(number) = all.get(&source).cloned() {
            all.insert(variable.name.clone(), number);
        }
    }
    all.extend(gpujob_variables(step, attempt));
    all
}

/// On an agent that names no vendor, both vendors' lists of GPUs are set, and only the executor can drop the wrong one.
/// HIP would apply CUDA's list to the GPUs that ROCm's has left, unless it has a list of its own.
fn keep_hip_from_cudas_list(variables: &mut BTreeMap<String, String>, gpus: &Gpus) {
    if gpus.count > 0 && gpus.indexes.is_some() && gpus.vendor.is_none() {
        let all = Vec::from_iter((0..gpus.count).map(|index| index.to_string()));
        variables.entry("HIP_VISIBLE_DEVICES".into()).or_insert(all.join(","));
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

fn default_variables(attempt: &Attempt) -> BTreeMap<String, String> {
    // The default size of thread pools is the CPUs per GPU, since most programs start one process for each GPU.
    let cpus_per_gpu = attempt.given[ResourceKind::Cpu] / attempt.given[ResourceKind::Gpu].max(1000);
    [("PYTHONUNBUFFERED".into(), "1".into()), ("OMP_NUM_THREADS".into(), cpus_per_gpu.max(1).to_string())].into()
}

fn warning(step: &StepPlan) -> Option<Warning> {
    let (timeout, warning) = (step.timeout?, step.warning?);
    let signal = match warning.signal {
        api::WarningSignal::Usr1 => WarningSignal::Usr1,
        api::WarningSignal::Usr2 => WarningSignal::Usr2,
    };
    Some(Warning { signal, after: timeout.saturating_sub(seconds(warning.seconds)) })
}
