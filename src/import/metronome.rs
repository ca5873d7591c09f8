//! A Metronome job becomes a GpuJob of one step, or one GpuCronJob for each of its schedules.

use serde_json::{Value, json};

use super::fields::Fields;
use super::launch::{self, Image, Secrets};
use super::manifest::{Draft, Timing};
use super::names::Names;
use super::settings::{self, MAX_RETRIES, listed};
use super::{Namespace, constraints, cron};
use crate::api::{Concurrency, Constraint, GpuJobSpec, Retries};

const DEFAULT_STARTING_DEADLINE_SECONDS: u32 = 900;

pub fn convert(mut job: Fields, namespace: &mut Namespace) -> Result<Vec<Value>, String> {
    let id: String = job.require("id")?;
    if !job.has("run") {
        return Err(job.about("run", "is missing"));
    }
    let mut draft = Draft::new("metronome", &id);
    draft.annotate("kubernetes.io/description", job.text("description")?);
    draft.read_labels(job.object("labels")?)?;
    draft.spec = spec(job.object("run")?, &mut namespace.secrets)?;
    job.skip_state(&["activeRuns", "history", "historySummary"]);

    let lists_schedules = job.has("schedules");
    let schedules = job.objects("schedules")?;
    if !lists_schedules {
        job.note("schedules", "is absent, so the job runs once, when applied; the API needs ?embed=schedules");
    } else if schedules.is_empty() {
        let difference = "is empty, so Metronome ran the job on demand, and a GpuJob starts when it is applied; to hold \
                          it back, add suspend: true to its spec";
        job.note("schedules", difference);
    }
    let invalid = |why| job.about("id", format!("{id} {why}"));
    if schedules.is_empty() {
        return Ok(vec![draft.manifest(&namespace.jobs.claim(&id, &job, "id"), None).map_err(invalid)?]);
    }
    let several = schedules.len() > 1;
    if several {
        job.note("schedules", "each becomes a GpuCronJob, whose concurrencyPolicy sees only its own jobs");
    }
    let mut manifests = Vec::new();
    for mut schedule in schedules {
        let schedule_id = schedule.text("id")?;
        let wanted = schedule_id.as_ref().filter(|_| several).map_or(id.clone(), |own| format!("{id}-{own}"));
        let name = namespace.jobs.claim(&wanted, &job, "id");
        draft.annotate("gpujob.dev/imported-schedule", Some(schedule_id.unwrap_or_default()));
        let timing = timing(schedule)?;
        // Metronome also gives up a run that has found no resources by its starting deadline.
        for step in &mut draft.spec.steps {
            step.settings.queue_timeout_seconds = timing.starting_deadline_seconds;
        }
        manifests.push(draft.manifest(&name, Some(timing)).map_err(invalid)?);
    }
    Ok(manifests)
}

fn spec(mut run: Fields, secret_names: &mut Names) -> Result<GpuJobSpec, String> {
    run.skip_defaults(&json!({"maxLaunchDelay": 3600, "networks": [{"mode": "host"}]}));
    let mut secrets = Secrets::new(run.object("secrets")?, secret_names);
    let image = image(&mut run)?;
    let mut step = launch::step(&mut run, image, &mut secrets)?;
    step.settings.fetch = listed(settings::downloads(&mut run, "artifacts")?);
    step.settings.volumes = listed(settings::volumes(&mut run, ["hostPath", "containerPath"])?);
    step.settings.constraints = listed(placement(run.object("placement")?)?);
    if run.take::<u32>("maxLaunchDelay")?.is_some() {
        run.note(
            "maxLaunchDelay",
            "not carried over: it caps the pause between launches, which here is 6 minutes at most",
        );
    }

    let mut restart = run.object("restart")?;
    let mut active_deadline_seconds = None;
    if restart.choice("policy", &[("NEVER", false), ("ON_FAILURE", true)])? == Some(true) {
        active_deadline_seconds = restart.take("activeDeadlineSeconds")?;
        // No failure comes early enough to be retried.
        if active_deadline_seconds.take_if(|seconds| *seconds == 0).is_none() {
            step.settings.retries = Some(Retries { limit: Some(MAX_RETRIES), ..Retries::default() });
            restart.note("policy", format!("becomes {MAX_RETRIES} retries, with a pause that doubles from 10 seconds"));
        }
    }
    if active_deadline_seconds.is_some() {
        restart.note("activeDeadlineSeconds", "now also stops a running attempt, where it only ended the retries");
    }
    Ok(GpuJobSpec { steps: vec![step], active_deadline_seconds, ..GpuJobSpec::default() })
}

fn image(run: &mut Fields) -> Result<Option<Image>, String> {
    if run.has("docker") {
        let mut docker = run.object("docker")?;
        docker.skip_defaults(&json!({"forcePullImage": false, "privileged": false}));
        return Ok(Some(Image { name: docker.require("image")?, path: docker.path_of("image") }));
    }
    if !run.has("ucr") {
        return Ok(None);
    }
    let mut ucr = run.object("ucr")?;
    ucr.skip_defaults(&json!({"privileged": false}));
    let mut image = ucr.object("image")?;
    image.skip_defaults(&json!({"forcePull": false}));
    if image.choice("kind", &[("docker", false), ("appc", true)])? == Some(true) {
        image.abandon("only Docker images can be run, so the step uses the agent's own programs");
        return Ok(None);
    }
    Ok(Some(Image { name: image.require("id")?, path: image.path_of("id") }))
}

fn placement(mut placement: Fields) -> Result<Vec<Constraint>, String> {
    let mut kept = Vec::new();
    for (index, mut source) in placement.objects("constraints")?.into_iter().enumerate() {
        let (attribute, operator): (String, String) = (source.require("attribute")?, source.require("operator")?);
        let value = source.text("value")?.unwrap_or_default();
        let (constraint, note) = constraints::of_marathon(&attribute, &operator, &value);
        kept.extend(constraint);
        note.inspect(|note| placement.note_at(&format!("{}[{index}]", placement.path_of("constraints")), note));
    }
    Ok(kept)
}

fn timing(mut schedule: Fields) -> Result<Timing, String> {
    schedule.skip_state(&["nextRunAt"]);
    let cron = cron::read(&mut schedule, "cron")?;
    let deadline = schedule.take("startingDeadlineSeconds")?.unwrap_or(DEFAULT_STARTING_DEADLINE_SECONDS);
    let policies = [("ALLOW", Concurrency::Allow), ("FORBID", Concurrency::Forbid)];
    let concurrency = schedule.choice("concurrencyPolicy", &policies)?.unwrap_or(Concurrency::Allow);
    if concurrency == Concurrency::Forbid {
        let difference = format!("a run waits up to {deadline} seconds for the one before, rather than being skipped");
        schedule.note("concurrencyPolicy", difference);
    }
    Ok(Timing {
        schedule: cron.schedule,
        time_zone: cron::time_zone(&mut schedule, "timezone")?,
        concurrency,
        starting_deadline_seconds: Some(deadline),
        suspend: schedule.take("enabled")? == Some(false) || cron.lost_years,
    })
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use crate::import::System::Metronome;
    use crate::import::tests::{assert_noted, import, sample};

    #[test]
    fn each_schedule_becomes_a_cron_job() {
        let imported = import(Metronome, sample("metronome-full"));
        let timings: Vec<_> = (imported.manifests.iter())
            .map(|cron| {
                let spec = &cron["spec"];
                let queue = &spec["jobTemplate"]["spec"]["steps"][0]["queueTimeoutSeconds"];
                let timing = ["schedule", "timeZone", "concurrencyPolicy", "suspend"].map(|key| &spec[key]);
                json!([cron["metadata"]["name"], timing, queue])
            })
            .collect();
        let nightly = json!(["search-reindex-nightly", ["15 3 * * *", "Europe/Lisbon", "Forbid", null], 120]);
        let monthly = json!(["search-reindex-monthly", ["0 6 1-7 * +SUN", null, "Allow", true], 900]);
        assert_eq!(timings[..2], [nightly, monthly]);
        assert_eq!(imported.manifests[2]["kind"], "GpuJob");
        assert_noted(&imported, "[0].schedules[0].concurrencyPolicy", "rather than being skipped");
    }

    #[test]
    fn a_job_for_on_demand_gets_a_warning_and_a_back_off_cap_is_no_timeout() {
        let imported = import(Metronome, json!({"id": "a", "schedules": [], "run": {"cmd": "x", "maxLaunchDelay": 5}}));
        assert_eq!(imported.manifests[0]["spec"]["steps"][0]["queueTimeoutSeconds"], json!(null));
        assert_noted(&imported, "run.maxLaunchDelay", "not carried over");
        assert_noted(&imported, "schedules", "starts when it is applied");
    }

    #[test]
    fn a_run_carries_over_and_the_rest_is_named() {
        let imported = import(Metronome, sample("metronome-full"));
        let secret = json!({"secretKeyRef": {"name": "search-db-password", "key": "value"}});
        let step = json!({
            "name": "main",
            "command": ["/bin/sh", "-c", "./reindex --all"],
            "image": "registry.example/search/indexer:9",
            "resources": {"cpu": "0.25", "memory": "1536Mi", "gpu": 2},
            "env": [{"name": "PASSWORD", "valueFrom": secret}, {"name": "SUFFIX", "value": ""}],
            "fetch": [{"uri": "https://files.example/reindex", "executable": true, "extract": false}],
            "volumes": [{"hostPath": "/data/index", "mountPath": "index"}],
            "constraints": [
                {"attribute": "gpu_model", "operator": "In", "values": ["a100"]},
                {"attribute": "rack", "operator": "NotIn", "values": ["r7", "r8"]},
            ],
            "queueTimeoutSeconds": 120,
            "terminationGracePeriodSeconds": 3,
            "retries": {"limit": 10_000},
        });
        let spec = &imported.manifests[0]["spec"]["jobTemplate"]["spec"];
        assert_eq!(*spec, json!({"steps": [step], "activeDeadlineSeconds": 7200}));
        assert_noted(&imported, "[0].run.env.PASSWORD.secret", "create the Secret search-db-password");
        assert_noted(&imported, "[0].run.restart.activeDeadlineSeconds", "stops a running attempt");
        assert_noted(&imported, "[0].labels.runbook", "becomes an annotation");
        for path in ["[0].run.volumes[1]", "[0].run.networks", "[1].dependencies", "[1].run.docker.parameters"] {
            assert_noted(&imported, path, "not carried over");
        }
    }
}
