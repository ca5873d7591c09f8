//! A Metronome job becomes a GpuJob of one step, or one GpuCronJob for each of its schedules.

#[cfg(test)]
mod tests;

use serde_json::{Value, json};

use crate::marathon::constraints;
use crate::marathon::task::{self, GivenVariables, Image, MARATHON_VOLUME, Secrets};
use crate::shared::cron;
use crate::shared::draft::{Draft, Timing};
use crate::shared::fields::Fields;
use crate::shared::names::{Names, ObjectNames};
use crate::shared::settings::{self, MAX_RETRIES, non_empty};
use gpujob_core::api::{Concurrency, Constraint, FieldError, GpuJobSpec, Retries};

const DEFAULT_STARTING_DEADLINE_SECONDS: u32 = 900;

pub fn convert(mut job: Fields, names: &mut ObjectNames) -> Result<Vec<Value>, FieldError> {
    let id: String = job.require("id")?;
    if !job.has("run") {
        return Err(job.error("run", "is missing"));
    }
    let mut draft = Draft::new("metronome", &id);
    draft.annotate("kubernetes.io/description", job.text("description")?);
    draft.read_labels(job.object("labels")?)?;
    draft.spec = spec(job.object("run")?, &mut names.secrets)?;
    job.skip_state(&["activeRuns", "history", "historySummary"]);

    let schedules = schedules(&mut job)?;
    let invalid = |why| job.error("id", format!("{id} {why}"));
    if schedules.is_empty() {
        let name = names.jobs.assign(&id, &job, "id");
        return Ok(vec![draft.manifest(&name, None).map_err(invalid)?]);
    }
    let has_several = schedules.len() > 1;
    let mut manifests = Vec::new();
    for mut schedule in schedules {
        let schedule_id = schedule.text("id")?;
        let wanted_name = match &schedule_id {
            Some(schedule_id) if has_several => format!("{id}-{schedule_id}"),
            _ => id.clone(),
        };
        let name = names.jobs.assign(&wanted_name, &job, "id");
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

/// Takes the job's schedules, with a note unless there is exactly one.
fn schedules(job: &mut Fields) -> Result<Vec<Fields>, FieldError> {
    let is_present = job.has("schedules");
    let schedules = job.objects("schedules")?;
    if !is_present {
        job.note("schedules", "is absent, so the job runs once, when applied; the API needs ?embed=schedules");
    } else if schedules.is_empty() {
        let difference = "is empty, so Metronome ran the job on demand, and a GpuJob starts when it is applied; to \
                          hold it back, add suspend: true to its spec";
        job.note("schedules", difference);
    } else if schedules.len() > 1 {
        job.note("schedules", "each becomes a GpuCronJob, whose concurrencyPolicy sees only its own jobs");
    }
    Ok(schedules)
}

fn spec(mut run: Fields, secret_names: &mut Names) -> Result<GpuJobSpec, FieldError> {
    run.skip_defaults(&json!({"maxLaunchDelay": 3600, "networks": [{"mode": "host"}]}));
    let mut secrets = Secrets::new(run.object("secrets")?, secret_names);
    let image = image(&mut run)?;
    let mut step = task::step(&mut run, image, GivenVariables::default(), &mut secrets)?;
    step.settings.fetch = non_empty(task::downloads(&mut run, "artifacts")?);
    step.settings.volumes = non_empty(settings::volumes(&mut run, MARATHON_VOLUME)?);
    step.settings.constraints = non_empty(placement(run.object("placement")?)?);
    if run.take::<u32>("maxLaunchDelay")?.is_some() {
        run.note(
            "maxLaunchDelay",
            "not carried over: it caps the pause between launches, which here is 6 minutes at most",
        );
    }

    let mut restart = run.object("restart")?;
    let restarts_on_failure = restart.choice("policy", &[("NEVER", false), ("ON_FAILURE", true)])?.unwrap_or(false);
    let active_deadline_seconds = if restarts_on_failure { restart.take("activeDeadlineSeconds")? } else { None };
    // Metronome retries only until the deadline, so with a deadline of 0 it retries nothing.
    if !restarts_on_failure || active_deadline_seconds == Some(0) {
        return Ok(GpuJobSpec { steps: vec![step], ..GpuJobSpec::default() });
    }
    step.settings.retries = Some(Retries { limit: Some(MAX_RETRIES), ..Retries::default() });
    restart.note("policy", format!("becomes {MAX_RETRIES} retries, with a pause that doubles from 10 seconds"));
    if active_deadline_seconds.is_some() {
        restart.note("activeDeadlineSeconds", "now also stops a running attempt, where it only ended the retries");
    }
    Ok(GpuJobSpec { steps: vec![step], active_deadline_seconds, ..GpuJobSpec::default() })
}

fn image(run: &mut Fields) -> Result<Option<Image>, FieldError> {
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
    let is_appc = image.choice("kind", &[("docker", false), ("appc", true)])?.unwrap_or(false);
    if is_appc {
        image.leave_out("only Docker images can be run, so the step uses the agent's own programs");
        return Ok(None);
    }
    Ok(Some(Image { name: image.require("id")?, path: image.path_of("id") }))
}

fn placement(mut placement: Fields) -> Result<Vec<Constraint>, FieldError> {
    let mut kept = Vec::new();
    for (index, mut source) in placement.objects("constraints")?.into_iter().enumerate() {
        let attribute: String = source.require("attribute")?;
        let operator: String = source.require("operator")?;
        let value = source.text("value")?.unwrap_or_default();
        let path = placement.path_of_item("constraints", index);
        kept.extend(constraints::convert(&attribute, &operator, &value).with_note_on(&placement, &path));
    }
    Ok(kept)
}

fn timing(mut schedule: Fields) -> Result<Timing, FieldError> {
    schedule.skip_state(&["nextRunAt"]);
    let cron = cron::read(&mut schedule, "cron")?;
    let deadline = schedule.take("startingDeadlineSeconds")?.unwrap_or(DEFAULT_STARTING_DEADLINE_SECONDS);
    let policies = [("ALLOW", Concurrency::Allow), ("FORBID", Concurrency::Forbid)];
    let concurrency = schedule.choice("concurrencyPolicy", &policies)?.unwrap_or(Concurrency::Allow);
    if concurrency == Concurrency::Forbid {
        let difference = format!("a run waits up to {deadline} seconds for the one before, rather than being skipped");
        schedule.note("concurrencyPolicy", difference);
    }
    let time_zone = cron::time_zone(&mut schedule, "timezone")?;
    let is_enabled = schedule.take("enabled")?.unwrap_or(true);
    Ok(Timing {
        schedule: cron.schedule,
        time_zone,
        concurrency,
        starting_deadline_seconds: Some(deadline),
        suspend: !is_enabled || cron.lost_years,
    })
}
