//! An Aurora job becomes a GpuJob with a step for each process, or with a `cron_schedule` a GpuCronJob.

use serde_json::{Value, json};

use super::bindings::{self, PROFILE, Surroundings};
use super::fields::Fields;
use super::manifest::{Draft, Timing};
use super::settings::{self, MAX_RETRIES, listed};
use super::{Namespace, constraints, cron, thermos};
use crate::api::{Concurrency, EnvVar, GpuJobSpec, OnUnreachable, Step, StepSettings, Workspace};

const BYTES_PER_MEBIBYTE: f64 = 1024.0 * 1024.0;
const FALLBACK_WORKSPACE_MEBIBYTES: f64 = 1024.0;
/// Long enough to create a job, and short enough that a run which has to wait is left out, as `CANCEL_NEW` has it.
const CANCEL_NEW_DEADLINE_SECONDS: u32 = 60;

fn defaults() -> Value {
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

pub fn convert(mut job: Fields, namespace: &mut Namespace) -> Result<Value, String> {
    if !job.has("task") {
        return Err(job.about("task", "is missing; give what `aurora job inspect --write-json` prints"));
    }
    let mut task = job.object("task")?;
    let processes = thermos::read(&mut task)?;
    let first = processes.first().map(|process| ("processes[0].name", process.name.clone()));
    let task_name = task.text("name")?.unwrap_or("{{processes[0].name}}".into());
    let task_name = bindings::fill(&task_name, first.as_slice());

    let (role, environment): (String, String) = (job.require("role")?, job.require("environment")?);
    let cluster = job.text("cluster")?;
    let mut known = vec![("task.name", task_name), ("role", role.clone()), ("environment", environment.clone())];
    known.extend(cluster.clone().map(|cluster| ("cluster", cluster)));
    let own_name = bindings::fill(&job.text("name")?.unwrap_or("{{task.name}}".into()), &known);
    let key = cluster.into_iter().chain([role.clone(), environment.clone(), own_name.clone()]).collect::<Vec<_>>();
    let key = key.join("/");
    let name = namespace.jobs.claim(&format!("{role}-{environment}-{own_name}"), &job, "name");

    let mut draft = Draft::new("aurora", &key);
    draft.annotate("gpujob.dev/contact", job.text("contact")?);
    for mut entry in job.objects("metadata")? {
        let label: String = entry.require("key")?;
        draft.add_label(&label, entry.require("value")?).inspect(|note| entry.note("key", note));
    }
    let sequence = thermos::sequence(processes, &mut task)?;
    draft.spec = spec(&mut job, task, sequence, role, known)?;
    let timing = timing(&mut job)?;
    job.skip_defaults(&defaults());
    draft.manifest(&name, timing).map_err(|why| job.about("name", format!("{key} {why}")))
}

fn spec(
    job: &mut Fields,
    mut task: Fields,
    sequence: Vec<thermos::Process>,
    role: String,
    known: Vec<(&'static str, String)>,
) -> Result<GpuJobSpec, String> {
    let instances = job.take("instances")?.unwrap_or(1);
    let array = settings::array(job, "instances", instances);
    let around = Surroundings {
        known,
        is_array: array.is_some(),
        has_workspace: sequence.len() > 1,
        has_profile: sequence.iter().any(|process| process.cmdline.contains(PROFILE)),
    };
    let mut defaults = shared_settings(job, role, &around)?;

    let mut amounts = task.object("resources")?;
    let mut resources = settings::resources(&mut amounts, ["cpu", "ram", "gpu"], BYTES_PER_MEBIBYTE)?;
    let disk = amounts.amount("disk")?.unwrap_or(0.0) / BYTES_PER_MEBIBYTE;
    let workspace = around.has_workspace.then(|| workspace(&amounts, disk, instances));
    resources.disk = settings::size(disk).filter(|_| workspace.is_none());
    defaults.resources = Some(resources);

    let task_runs = task_runs(job)?;
    let mut steps = thermos::steps(sequence, &mut task, task_runs, &around)?;
    if steps.is_empty() {
        if defaults.image.is_none() {
            return Err(task.about("processes", "there is nothing to run"));
        }
        steps.push(thermos::entrypoint(task_runs));
    }
    let on_unreachable = on_unreachable(job)?;
    for Step { array: own_array, settings, .. } in &mut steps {
        own_array.clone_from(&array);
        if on_unreachable.is_some() {
            settings.retries.get_or_insert_default().on_unreachable = on_unreachable;
        }
    }
    let priority = job.take("priority")?.filter(|priority| *priority != 0);
    if priority.is_some() {
        job.note("priority", "orders the namespace's waiting jobs, but preempts none");
    }
    let suspend = (instances == 0).then_some(true);
    Ok(GpuJobSpec { steps, defaults: Some(defaults), workspace, priority, suspend, ..GpuJobSpec::default() })
}

fn shared_settings(job: &mut Fields, role: String, around: &Surroundings) -> Result<StepSettings, String> {
    // Aurora runs a task as the Unix user that has the role's name.
    settings::note_user(job, "role", Some(&role));
    let mut container = job.object("container")?;
    let image = image(&mut container)?.map(|image| bindings::fill(&image, &around.known));
    let mut volumes = settings::volumes(&mut container, ["host_path", "container_path"])?;
    if around.is_array && around.has_workspace {
        for volume in volumes.extract_if(.., |volume| !volume.mount_path.starts_with('/')) {
            let why = "instances that share a workspace need an absolute path";
            container.note("volumes", format!("the mount at {} is not carried over: {why}", volume.mount_path));
        }
    }
    let constraints = constraints::of_aurora(job.object("constraints")?)?;
    for (key, carried) in [("container", json!(volumes)), ("constraints", json!(constraints))] {
        for binding in bindings::find(&carried.to_string()) {
            job.note(key, format!("{binding} is left as written"));
        }
    }
    let user_variable = |name: &str| EnvVar { name: name.into(), value: Some(role.clone()), value_from: None };
    Ok(StepSettings {
        env: Some(["LOGNAME", "USER"].map(user_variable).into()),
        image,
        volumes: listed(volumes),
        constraints: listed(constraints),
        run_as_user: Some(role),
        ..StepSettings::default()
    })
}

/// The JSON does not say which kind of container it is, so the shape has to.
fn image(container: &mut Fields) -> Result<Option<String>, String> {
    if container.has_object("image") {
        let mut image = container.object("image")?;
        if image.has("image_id") {
            image.abandon("only Docker images can be run, so the steps use the agent's own programs");
            return Ok(None);
        }
        return Ok(Some(format!("{}:{}", image.require::<String>("name")?, image.require::<String>("tag")?)));
    }
    let mut wrapped = container.object("docker")?;
    let docker = if wrapped.has("image") { &mut wrapped } else { container };
    let image = docker.text("image")?;
    if image.is_some() {
        docker.note("image", "runs under the Mesos containerizer rather than Docker");
    }
    Ok(image)
}

/// Stands in for the sandbox that the processes of each instance shared.
fn workspace(amounts: &Fields, disk: f64, instances: u32) -> Workspace {
    let mut each = disk.ceil();
    if each == 0.0 {
        each = FALLBACK_WORKSPACE_MEBIBYTES;
        amounts.note("disk", "is not set, so the workspace has 1Gi for each instance");
    }
    if instances > 1 {
        amounts.note(
            "disk",
            "becomes one workspace with a folder for each instance, so all run on one agent, and all finish a step \
             before any starts the next; use workspace.sharedPath to spread them",
        );
    }
    Workspace { size: settings::size(each * f64::from(instances.max(1))), ..Workspace::default() }
}

fn task_runs(job: &mut Fields) -> Result<u32, String> {
    let written: i32 = job.take("max_task_failures")?.unwrap_or(1);
    if job.flag("service")? {
        job.note(
            "service",
            format!(
                "a GpuJob is a batch job, not a service: it ends when its steps succeed. A failed step is retried \
                 {MAX_RETRIES} times, whatever max_task_failures says"
            ),
        );
        return Ok(u32::MAX);
    }
    let runs = if written == -1 { u32::MAX } else { written.max(1).unsigned_abs() };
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

fn on_unreachable(job: &mut Fields) -> Result<Option<OnUnreachable>, String> {
    if !job.has("partition_policy") {
        return Ok(None);
    }
    let mut policy = job.object("partition_policy")?;
    policy.skip_defaults(&json!({"delay_secs": 0}));
    Ok(policy.take("reschedule")?.unwrap_or(true).then_some(OnUnreachable::Relaunch))
}

fn timing(job: &mut Fields) -> Result<Option<Timing>, String> {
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
    let starting_deadline_seconds = (concurrency == Concurrency::Forbid).then_some(CANCEL_NEW_DEADLINE_SECONDS);
    job.note(
        "cron_collision_policy",
        match starting_deadline_seconds {
            Some(seconds) => {
                format!("becomes Forbid: a run waits {seconds} seconds for the one before, then is skipped")
            }
            None => "becomes Replace; the latest run missed during an outage is made up afterwards".into(),
        },
    );
    Ok(Some(Timing {
        schedule: cron.schedule,
        time_zone: None,
        concurrency,
        starting_deadline_seconds,
        suspend: cron.lost_years,
    }))
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use crate::import::System::Aurora;
    use crate::import::convert;
    use crate::import::tests::{assert_noted, import, noted_paths, sample};

    fn job(names: &[&str], orders: Value) -> Value {
        let processes: Vec<_> = names.iter().map(|name| json!({"name": name, "cmdline": "echo {{name}}"})).collect();
        let constraints: Vec<_> = orders.as_array().unwrap().iter().map(|order| json!({"order": order})).collect();
        let resources = json!({"cpu": 1.0, "ram": 1_048_577, "disk": 1_048_576});
        let task = json!({"processes": processes, "constraints": constraints, "resources": resources});
        json!({"role": "r", "environment": "test", "task": task})
    }

    fn column(spec: &Value, field: &str) -> Value {
        spec["steps"].as_array().unwrap().iter().map(|step| step[field].clone()).collect()
    }

    #[test]
    fn a_full_job_carries_over_and_the_rest_is_named() {
        let imported = import(Aurora, sample("aurora-full"));
        let cron = &imported.manifests[0];
        assert_eq!(cron["metadata"]["name"], "speech-prod-weekly-tune");
        assert_eq!(
            json!([cron["spec"]["schedule"], cron["spec"]["concurrencyPolicy"]]),
            json!(["0 4 * * SAT", "Forbid"])
        );
        let spec = &cron["spec"]["jobTemplate"]["spec"];
        let defaults = json!({
            "resources": {"cpu": "4", "memory": "16Gi", "gpu": 2},
            "image": "registry.example/speech/tuner:3",
            "volumes": [{"hostPath": "/data/audio", "mountPath": "/audio", "readOnly": true}],
            "constraints": [
                {"attribute": "gpu_model", "operator": "In", "values": ["a100", "h100"]},
                {"attribute": "rack", "operator": "NotIn", "values": ["r9"]},
            ],
            "runAsUser": "speech",
            "env": [{"name": "LOGNAME", "value": "speech"}, {"name": "USER", "value": "speech"}],
        });
        assert_eq!(
            json!([spec["defaults"], spec["workspace"], spec["priority"]]),
            json!([defaults, {"size": "20Gi"}, 5])
        );
        assert_eq!(column(spec, "name"), json!(["get-audio", "get-text", "tune", "report"]));
        assert_eq!(column(spec, "when"), json!([null, null, null, "Always"]));
        assert_eq!(column(spec, "timeoutSeconds"), json!([null, null, null, 45]));
        assert_eq!(spec["steps"][0]["retries"], json!({"limit": 5, "backoffSeconds": 20, "onUnreachable": "Relaunch"}));
        assert_eq!(spec["steps"][3]["retries"], json!({"onUnreachable": "Relaunch"}));
        assert_noted(&imported, "jobs[0].task.processes", "get_audio, get_text, tune, report");
        assert_noted(&imported, "jobs[0].task.processes[1].cmdline", "{{thermos.ports[http]}} is left as written");
        assert_noted(&imported, "jobs[0].cron_schedule", "UTC");
        assert_noted(&imported, "jobs[1].service", "not a service");
        for path in ["jobs[0].constraints.host", "jobs[0].task.processes[4]", "jobs[0].tier", "jobs[1].announce"] {
            assert_noted(&imported, path, "not carried over");
        }
    }

    #[test]
    fn the_defaults_that_inspect_prints_cause_no_notes() {
        let imported = import(Aurora, sample("aurora"));
        let expected =
            ["instances", "role", "task.resources.disk", "task.processes[1].cmdline", "task.processes[2].final"];
        assert_eq!(noted_paths(&imported), expected);
    }

    #[test]
    fn one_process_needs_no_workspace_and_bytes_round_up() {
        let job = &import(Aurora, job(&["only"], json!([]))).manifests[0];
        assert_eq!(job["metadata"]["name"], "r-test-only");
        assert_eq!(job["spec"]["defaults"]["resources"], json!({"cpu": "1", "memory": "2Mi", "disk": "1Mi"}));
        let step = json!({"name": "only", "command": ["/bin/bash", "-c", "export HOME=\"$PWD\"\necho only"]});
        assert_eq!(json!([job["spec"]["steps"], job["spec"]["workspace"]]), json!([[step], null]));
    }

    #[test]
    fn steps_follow_the_constraints_and_get_distinct_names() {
        let imported = import(Aurora, job(&["a_b", "c", "A.B"], json!([["c", "a_b"], ["A.B", "c"]])));
        assert_eq!(column(&imported.manifests[0]["spec"], "name"), json!(["a-b", "c", "a-b-2"]));
        assert!(!noted_paths(&imported).contains(&"task.processes"));
    }

    #[test]
    fn an_impossible_order_is_refused() {
        for (names, orders, error) in [
            (["a", "b"], json!([["a", "b"], ["b", "a"]]), "task.constraints: the order has a cycle"),
            (["a", "b"], json!([["a", "c"]]), "task.constraints[0].order: there is no process \"c\""),
            (["a", "a"], json!([]), "task.processes[1].name: repeats \"a\""),
        ] {
            assert_eq!(convert(Aurora, job(&names, orders)).unwrap_err(), error);
        }
    }
}
