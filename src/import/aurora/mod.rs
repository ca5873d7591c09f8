//! An Aurora job becomes a GpuJob with a step for each process. A job with a `cron_schedule` becomes a GpuCronJob,
//! and a service can become a GpuService.

mod bindings;
mod command;
mod order;
mod ports;
mod process;
mod service;
#[cfg(test)]
mod tests;

use serde_json::{Value, json};

use self::bindings::Binding;
use self::command::{CommandContext, THERMOS_PROFILE};
use self::ports::Ports;
use self::process::Process;
use crate::shared::draft::{Draft, Timing};
use crate::shared::fields::Fields;
use crate::shared::names::ObjectNames;
use crate::shared::settings::{self, MAX_RETRIES, NO_SPREADING, ResourceKeys, VolumeKeys, constraint, non_empty};
use crate::shared::{Options, cron};
use gpujob_core::api::{
    Concurrency, Constraint, EnvVar, FieldError, GpuJobSpec, OnUnreachable, Operator, Step, StepSettings, Workspace,
};

const BYTES_PER_MEBIBYTE: f64 = 1024.0 * 1024.0;
const FALLBACK_WORKSPACE_MEBIBYTES: f64 = 1024.0;
/// A starting deadline just long enough to create a job. It imitates `CANCEL_NEW`, which skips a run that would wait.
const CANCEL_NEW_DEADLINE_SECONDS: u32 = 60;
const UNLIMITED_RUNS: u32 = u32::MAX;

const AURORA_RESOURCES: ResourceKeys =
    ResourceKeys { cpu: "cpu", memory: "ram", gpu: "gpu", memory_units_per_mebibyte: BYTES_PER_MEBIBYTE };
const AURORA_VOLUME: VolumeKeys = VolumeKeys { host_path: "host_path", mount_path: "container_path" };

/// Aurora's defaults for the fields that are not converted. A field with its default value gets no note.
fn aurora_defaults() -> Value {
    let http = json!({"endpoint": "/health", "expected_response": "ok", "expected_response_code": 0});
    json!({
        "cron_collision_policy": "KILL_EXISTING",
        "enable_hooks": false,
        "executor_config": {"name": "AuroraExecutor"},
        "health_check_config": {
            "health_checker": {"http": http}, "initial_interval_secs": 15, "interval_secs": 10, "timeout_secs": 1,
            "max_consecutive_failures": 0, "min_consecutive_successes": 1,
        },
        "lifecycle": {"http": {
            "port": "health", "graceful_shutdown_endpoint": "/quitquitquit", "shutdown_endpoint": "/abortabortabort",
            "graceful_shutdown_wait_secs": 5, "shutdown_wait_secs": 5,
        }},
        "production": false,
        "update_config": {
            "batch_size": 1, "watch_secs": 45, "max_per_shard_failures": 0, "max_total_failures": 0,
            "rollback_on_failure": true, "wait_for_batch_completion": false, "sla_aware": false,
        },
    })
}

pub fn convert(mut job: Fields, options: Options, names: &mut ObjectNames) -> Result<Value, FieldError> {
    if !job.has("task") {
        return Err(job.error("task", "is missing; give what `aurora job inspect --write-json` prints"));
    }
    let mut task = job.object("task")?;
    let processes = process::read(&mut task)?;
    let task_name = task_name(&mut task, &processes)?;
    let key = JobKey::read(&mut job, task_name)?;
    let is_service = options.service && job.flag("service")?;
    let wanted = format!("{}-{}-{}", key.role, key.environment, key.name);
    let name = if is_service {
        names.jobs.assign_for_service(&wanted, &job, "name")
    } else {
        names.jobs.assign(&wanted, &job, "name")
    };

    let mut draft = Draft::new("aurora", &key.to_path());
    draft.annotate("gpujob.dev/contact", job.text("contact")?);
    for mut entry in job.objects("metadata")? {
        let label: String = entry.require("key")?;
        if let Some(note) = draft.add_label(&label, entry.require("value")?) {
            entry.note("key", note);
        }
    }
    let cmdlines: Vec<&str> = processes.iter().map(|process| process.cmdline.as_str()).collect();
    let ports = if options.service { Ports::read(&mut job, &cmdlines)? } else { Ports::default() };
    let has_profile = cmdlines.iter().any(|cmdline| cmdline.contains(THERMOS_PROFILE));
    let context = CommandContext {
        bindings: &key.bindings,
        ports: &ports,
        is_service,
        is_array: false,
        has_workspace: false,
        has_profile,
    };
    let manifest = if is_service {
        let template = template(&mut job, task, processes, &key.role, context)?;
        job.skip_defaults(
            &json!({"priority": 0, "cron_schedule": "", "partition_policy": {"reschedule": true, "delay_secs": 0}}),
        );
        draft.service_manifest(&name, &service::spec(&mut job)?, &template)
    } else {
        let processes = order::sort(processes, &mut task, options.parallel)?;
        draft.spec = spec(&mut job, task, processes, &key.role, context)?;
        note_ports_of_steps(&job, &draft.spec.steps, &ports);
        draft.manifest(&name, timing(&mut job)?)
    };
    job.skip_defaults(&aurora_defaults());
    manifest.map_err(|why| job.error("name", format!("{} {why}", key.to_path())))
}

fn template(
    job: &mut Fields,
    mut task: Fields,
    processes: Vec<Process>,
    role: &str,
    context: CommandContext,
) -> Result<Step, FieldError> {
    let has_branches = false;
    let mut settings = shared_settings(job, role, &context, has_branches)?;
    let mut task_resources = task.object("resources")?;
    let mut resources = settings::resources(&mut task_resources, AURORA_RESOURCES)?;
    resources.disk = settings::size(task_resources.amount("disk")?.unwrap_or(0.0) / BYTES_PER_MEBIBYTE);
    settings.resources = Some(resources);
    let command = service::command(processes, &mut task, &context)?;
    if command.is_none() && settings.image.is_none() {
        return Err(task.error("processes", "there is nothing to run"));
    }
    let mut step = Step { command, ports: non_empty(context.ports.names.clone()), settings, ..Step::default() };
    service::set_checks(job, &context, &mut step)?;
    Ok(step)
}

fn note_ports_of_steps(job: &Fields, steps: &[Step], ports: &Ports) {
    for name in &ports.names {
        if steps.iter().filter(|step| step.ports.iter().flatten().any(|own| own == name)).count() > 1 {
            job.note("task", format!("each step that uses the port {name} gets a number of its own"));
        }
    }
    if ports.label_of(service::HEALTH_PORT).is_some() {
        job.note("health_check_config", "is only for a service; give the step that has the port a liveness check");
    }
}

/// A task without a name is named after its first process.
fn task_name(task: &mut Fields, processes: &[Process]) -> Result<String, FieldError> {
    let name = task.text("name")?.unwrap_or("{{processes[0].name}}".into());
    let Some(first) = processes.first() else { return Ok(name) };
    Ok(bindings::fill(&name, &[Binding::new("processes[0].name", &first.name)]))
}

struct JobKey {
    cluster: Option<String>,
    role: String,
    environment: String,
    name: String,
    /// The bindings by which other fields can refer to these values.
    bindings: Vec<Binding>,
}

impl JobKey {
    /// A job without a name is named after its task.
    fn read(job: &mut Fields, task_name: String) -> Result<Self, FieldError> {
        let role: String = job.require("role")?;
        let environment: String = job.require("environment")?;
        let cluster = job.text("cluster")?;
        let mut bindings = vec![
            Binding::new("task.name", &task_name),
            Binding::new("role", &role),
            Binding::new("environment", &environment),
        ];
        if let Some(cluster) = &cluster {
            bindings.push(Binding::new("cluster", cluster));
        }
        let name = bindings::fill(&job.text("name")?.unwrap_or("{{task.name}}".into()), &bindings);
        Ok(Self { cluster, role, environment, name, bindings })
    }

    /// The key as Aurora writes it, such as `west/speech/prod/tune`.
    fn to_path(&self) -> String {
        let Self { role, environment, name, .. } = self;
        match &self.cluster {
            Some(cluster) => format!("{cluster}/{role}/{environment}/{name}"),
            None => format!("{role}/{environment}/{name}"),
        }
    }
}

fn spec(
    job: &mut Fields,
    mut task: Fields,
    processes: Vec<Process>,
    role: &str,
    context: CommandContext,
) -> Result<GpuJobSpec, FieldError> {
    let instances = job.take("instances")?.unwrap_or(1);
    let array = settings::array(job, "instances", instances);
    let context = CommandContext { is_array: array.is_some(), has_workspace: processes.len() > 1, ..context };
    let has_branches = processes.iter().any(|process| process.needs.is_some());
    let mut defaults = shared_settings(job, role, &context, has_branches)?;

    let mut task_resources = task.object("resources")?;
    let mut resources = settings::resources(&mut task_resources, AURORA_RESOURCES)?;
    let disk_mebibytes = task_resources.amount("disk")?.unwrap_or(0.0) / BYTES_PER_MEBIBYTE;
    let mut spec = GpuJobSpec::default();
    if context.has_workspace {
        spec.workspace = Some(workspace(&task_resources, disk_mebibytes, instances));
    } else {
        resources.disk = settings::size(disk_mebibytes);
    }
    defaults.resources = Some(resources);

    spec.steps = steps(job, &mut task, processes, &context, defaults.image.is_some())?;
    for step in &mut spec.steps {
        step.array = array.clone();
    }
    spec.defaults = Some(defaults);
    spec.priority = priority(job)?;
    if instances == 0 {
        spec.suspend = Some(true);
    }
    Ok(spec)
}

fn steps(
    job: &mut Fields,
    task: &mut Fields,
    processes: Vec<Process>,
    context: &CommandContext,
    has_image: bool,
) -> Result<Vec<Step>, FieldError> {
    let task_runs = task_runs(job)?;
    let mut steps = process::steps(processes, task, task_runs, context)?;
    if steps.is_empty() {
        if !has_image {
            return Err(task.error("processes", "there is nothing to run"));
        }
        steps.push(process::entrypoint_step(task_runs));
    }
    if reschedules_when_partitioned(job)? {
        for step in &mut steps {
            step.settings.retries.get_or_insert_default().on_unreachable = Some(OnUnreachable::Relaunch);
        }
    }
    Ok(steps)
}

fn priority(job: &mut Fields) -> Result<Option<i32>, FieldError> {
    let priority = job.take("priority")?.unwrap_or(0);
    if priority == 0 {
        return Ok(None);
    }
    job.note("priority", "orders the namespace's waiting jobs, but preempts none");
    Ok(Some(priority))
}

/// The settings that all steps have in common, apart from the resources.
fn shared_settings(
    job: &mut Fields,
    role: &str,
    context: &CommandContext,
    has_branches: bool,
) -> Result<StepSettings, FieldError> {
    // Aurora runs a task as the Unix user that has the role's name.
    settings::note_user(job, "role", Some(role));
    let mut container = job.object("container")?;
    let image = image(&mut container)?.map(|image| bindings::fill(&image, context.bindings));
    let mut volumes = settings::volumes(&mut container, AURORA_VOLUME)?;
    if context.is_array && context.has_workspace || has_branches && image.is_none() {
        let sharers = if context.is_array { "instances" } else { "parallel steps" };
        for volume in volumes.extract_if(.., |volume| !volume.mount_path.starts_with('/')) {
            let why = format!("{sharers} that share a workspace need an absolute path");
            container.note("volumes", format!("the mount at {} is not carried over: {why}", volume.mount_path));
        }
    }
    let constraints = constraints(job.object("constraints")?)?;
    note_unfilled_bindings(job, "container", &json!(volumes));
    note_unfilled_bindings(job, "constraints", &json!(constraints));
    Ok(StepSettings {
        env: Some(["LOGNAME", "USER"].map(|name| EnvVar::literal(name, role)).into()),
        image,
        volumes: non_empty(volumes),
        constraints: non_empty(constraints),
        run_as_user: Some(role.into()),
        ..StepSettings::default()
    })
}

/// Reads Aurora's map from an attribute to `a,b`, `!a,b` or `limit:N`.
fn constraints(mut source: Fields) -> Result<Vec<Constraint>, FieldError> {
    let mut constraints = Vec::new();
    for attribute in source.keys() {
        let text: String = source.require(&attribute)?;
        if text.starts_with("limit:") {
            source.note(&attribute, format!("not carried over: {NO_SPREADING}"));
            continue;
        }
        if attribute == "dedicated" {
            source.note(&attribute, "selects these agents, but does not keep other jobs off them");
        }
        let (operator, values) = match text.strip_prefix('!') {
            Some(values) => (Operator::NotIn, values),
            None => (Operator::In, text.as_str()),
        };
        constraints.push(constraint(&attribute, operator, values.split(',').map(Into::into).collect()));
    }
    Ok(constraints)
}

fn note_unfilled_bindings(job: &Fields, key: &str, converted: &Value) {
    for binding in bindings::find(&converted.to_string()) {
        job.note(key, format!("{binding} is left as written"));
    }
}

/// Infers the kind of container from its fields, since the JSON does not name the kind. A Mesos container has an object
/// under `image`. A Docker container has text there, and may be wrapped in a field `docker`.
fn image(container: &mut Fields) -> Result<Option<String>, FieldError> {
    if container.has_object("image") {
        let mut image = container.object("image")?;
        if image.has("image_id") {
            image.leave_out("only Docker images can be run, so the steps use the agent's own programs");
            return Ok(None);
        }
        let name: String = image.require("name")?;
        let tag: String = image.require("tag")?;
        return Ok(Some(format!("{name}:{tag}")));
    }
    let mut wrapped = container.object("docker")?;
    let docker = if wrapped.has("image") { &mut wrapped } else { container };
    let image = docker.text("image")?;
    if image.is_some() {
        docker.note("image", "runs under the Mesos containerizer rather than Docker");
    }
    Ok(image)
}

/// The workspace replaces the sandbox that the processes of each instance shared.
fn workspace(task_resources: &Fields, disk_mebibytes: f64, instances: u32) -> Workspace {
    let mut per_instance = disk_mebibytes.ceil();
    if per_instance == 0.0 {
        per_instance = FALLBACK_WORKSPACE_MEBIBYTES;
        task_resources.note("disk", "is not set, so the workspace has 1Gi for each instance");
    }
    if instances > 1 {
        task_resources.note(
            "disk",
            "becomes one workspace with a folder for each instance, so all run on one agent, and all finish a step \
             before any starts the next; use workspace.sharedPath to spread them",
        );
    }
    Workspace { size: settings::size(per_instance * f64::from(instances.max(1))), ..Workspace::default() }
}

/// How many times Aurora would run the whole task before giving up.
fn task_runs(job: &mut Fields) -> Result<u32, FieldError> {
    let max_failures: i32 = job.take("max_task_failures")?.unwrap_or(1);
    if job.flag("service")? {
        job.note(
            "service",
            format!(
                "a GpuJob is a batch job, not a service: it ends when its steps succeed. A failed step is retried \
                 {MAX_RETRIES} times, whatever max_task_failures says; --service keeps it a service"
            ),
        );
        return Ok(UNLIMITED_RUNS);
    }
    let runs = if max_failures == -1 { UNLIMITED_RUNS } else { max_failures.max(1).unsigned_abs() };
    if runs > 1 {
        job.note(
            "max_task_failures",
            format!(
                "multiplies each step's attempts, up to {MAX_RETRIES} retries; a retry repeats only the step that \
                 failed, after a pause that doubles, and finds the workspace as it was left"
            ),
        );
    }
    Ok(runs)
}

fn reschedules_when_partitioned(job: &mut Fields) -> Result<bool, FieldError> {
    if !job.has("partition_policy") {
        return Ok(false);
    }
    let mut policy = job.object("partition_policy")?;
    policy.skip_defaults(&json!({"delay_secs": 0}));
    Ok(policy.take("reschedule")?.unwrap_or(true))
}

fn timing(job: &mut Fields) -> Result<Option<Timing>, FieldError> {
    job.skip_defaults(&json!({"cron_schedule": ""}));
    if !job.has("cron_schedule") {
        return Ok(None);
    }
    let cron = cron::read(job, "cron_schedule")?;
    job.note("cron_schedule", "is taken to be in UTC; set timeZone if the Aurora scheduler had -cron_timezone");
    let policies = [
        ("KILL_EXISTING", Concurrency::Replace),
        ("CANCEL_NEW", Concurrency::Forbid),
        ("RUN_OVERLAP", Concurrency::Forbid),
    ];
    let concurrency = job.choice("cron_collision_policy", &policies)?.unwrap_or(Concurrency::Replace);
    let mut starting_deadline_seconds = None;
    if concurrency == Concurrency::Forbid {
        let seconds = CANCEL_NEW_DEADLINE_SECONDS;
        starting_deadline_seconds = Some(seconds);
        let note = format!("becomes Forbid: a run waits {seconds} seconds for the one before, then is skipped");
        job.note("cron_collision_policy", note);
    } else {
        let note = "becomes Replace; the latest run missed during an outage is made up afterwards";
        job.note("cron_collision_policy", note);
    }
    Ok(Some(Timing {
        schedule: cron.schedule,
        time_zone: None,
        concurrency,
        starting_deadline_seconds,
        suspend: cron.lost_years,
    }))
}
