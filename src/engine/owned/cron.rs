//! Creates and deletes the jobs of one GpuCronJob. A job is named after its scheduled time, so no time can get two jobs.

use std::cmp::Reverse;

use k8s_openapi::apimachinery::pkg::apis::meta::v1::{Condition, Time};

use super::registry::{Fault, JobOwner, REPEAT_PERIOD, STALLED};
use crate::interface::JobView;
use gpujob_core::api::{ActiveJob, Concurrency, CronStatus, GpuCronJobSpec, JobPhase, Reason};
use gpujob_core::engine_io::Effect;
use gpujob_core::model::conditions::Conditions;
use gpujob_core::model::cron::runs_around;
use gpujob_core::model::ids::{JobRef, JobUid};
use gpujob_core::model::objects::{CronObject, OwnerKind};
use gpujob_core::model::text;
use gpujob_core::model::time::{Alarm, Moment, Uptime, seconds};
use gpujob_core::plan::Plan;
use gpujob_core::plan::policy::Policy;

const ACTIVE_JOBS_SHOWN: usize = 100;
const MINUTE_IN_MILLISECONDS: i64 = 60_000;

pub struct Cron {
    object: CronObject,
    /// The latest scheduled time among the jobs seen. That job may have been deleted since.
    last_scheduled: Option<Moment>,
    /// The run for which `Replace` is deleting the earlier job. That run's starting deadline no longer applies, because
    /// the run was on time when the deletion began.
    replacing_for: Option<Moment>,
    /// Why the API server would not create the last job.
    refusal: Option<String>,
    /// The schedule with its time zone.
    schedule: Option<String>,
    /// When the schedule last changed, if ever.
    schedule_changed: Option<Moment>,
    template_problem: Option<String>,
    /// The last fault for which an Event was sent.
    announced_fault: Option<Fault>,
    /// Another pass is needed: something has changed, or the watch has not yet shown the result of an effect.
    is_stale: bool,
    last_effect: Uptime,
    next_run: Option<Moment>,
}

/// Parses the scheduled minute from the end of the job's name.
fn scheduled_time(job: &JobView) -> Option<Moment> {
    let (_, minutes) = job.id.name.rsplit_once('-')?;
    minutes.parse::<i64>().ok()?.checked_mul(MINUTE_IN_MILLISECONDS).map(Moment)
}

impl JobOwner for Cron {
    const KIND: OwnerKind = OwnerKind::GpuCronJob;
    type Object = CronObject;

    fn uid_of(object: &CronObject) -> &JobUid {
        &object.id.uid
    }

    fn new(object: CronObject, policy: &Policy, now: Moment) -> Self {
        let mut cron = Self {
            schedule: object.status.observed_schedule.clone(),
            schedule_changed: object.status.schedule_change_time.as_ref().map(Moment::from),
            object,
            last_scheduled: None,
            replacing_for: None,
            refusal: None,
            template_problem: None,
            announced_fault: None,
            is_stale: true,
            last_effect: Uptime::default(),
            next_run: None,
        };
        cron.read_spec(policy, now);
        cron
    }

    fn update(&mut self, object: CronObject, policy: &Policy, now: Moment) {
        let is_edited = object.generation != self.object.generation;
        self.object = object;
        self.is_stale = true;
        if is_edited {
            self.read_spec(policy, now);
        }
    }

    fn id(&self) -> &JobRef {
        &self.object.id
    }

    fn own_job_changed(&mut self, job: &JobView, now: Moment) {
        // Ignore a time in the future. Anyone can choose a job's name, and such a time would block every run until
        // then.
        self.last_scheduled = self.last_scheduled.max(scheduled_time(job).filter(|time| *time <= now));
        self.is_stale = true;
    }

    fn wall_clock_set(&mut self) {
        self.is_stale = true;
    }

    fn creation_refused(&mut self, why: String, _: Uptime) {
        self.refusal = Some(why);
    }

    fn earliest_pass(&self) -> Uptime {
        Uptime::default()
    }

    fn needs_pass(&self, alarm: &mut Alarm) -> bool {
        if self.object.deleted {
            return false;
        }
        self.next_run.is_some_and(|at| alarm.due_by_wall(at))
            || self.is_stale && alarm.due(self.last_effect + REPEAT_PERIOD)
    }

    fn run_pass(&mut self, mut jobs: Vec<JobView>, effects: &mut Vec<Effect>, alarm: &mut Alarm) {
        let now = alarm.now.wall;
        let effects_before = effects.len();
        self.last_scheduled = self.last_scheduled.max(self.stored_schedule_time());
        for job in &jobs {
            self.own_job_changed(job, now);
        }
        jobs.sort_by_key(|job| Reverse((job.status.and_then(|status| status.start_time.clone()), scheduled_time(job))));
        let active: Vec<JobView> = jobs.iter().copied().filter(|job| !job.has_ended).collect();

        self.next_run = None;
        let message = self.object.spec.clone().and_then(|spec| self.start_due_run(&spec, &active, now, effects));
        let fault = self.fault(&message);
        self.announce(&fault, effects);
        self.delete_old_jobs(&jobs, effects);
        let status = CronStatus {
            active: active.iter().take(ACTIVE_JOBS_SHOWN).map(|job| ActiveJob { name: job.id.name.clone() }).collect(),
            last_schedule_time: self.last_scheduled.map(Moment::stamp),
            last_successful_time: last_success(&jobs).max(self.object.status.last_successful_time.clone()),
            message: match &fault {
                Some(fault) => Some(fault.message.clone()),
                None => message.ok().map(|message| text::line(&message)),
            },
            conditions: self.conditions(fault.as_ref(), now),
            observed_schedule: self.schedule.clone(),
            schedule_change_time: self.schedule_changed.map(Moment::stamp),
        };
        if status != self.object.status {
            effects.push(Effect::ReportCron { cron: self.object.id.clone(), version: self.object.version, status });
        }

        self.is_stale = effects.len() > effects_before;
        if self.is_stale {
            self.last_effect = alarm.now.uptime;
            alarm.set(self.last_effect + REPEAT_PERIOD);
        }
        if let Some(next_run) = self.next_run {
            alarm.due_by_wall(next_run);
        }
    }
}

impl Cron {
    /// A changed schedule counts from now, even if it was edited while no controller ran. Missing a run is safer than
    /// starting an extra one.
    fn read_spec(&mut self, policy: &Policy, now: Moment) {
        let Ok(spec) = &self.object.spec else { return };
        let fields: Vec<&str> = spec.schedule.split_whitespace().collect();
        let schedule = format!("{} {}", fields.join(" "), spec.time_zone.as_deref().unwrap_or("UTC"));
        if self.schedule.as_ref().is_some_and(|before| *before != schedule) {
            self.schedule_changed = Some(now);
        }
        self.schedule = Some(schedule);
        let plan = Plan::new(&spec.job_template.spec, &self.object.id, policy);
        self.template_problem = plan.err().map(|problem| format!("spec.jobTemplate.{problem}"));
    }

    pub fn has_stored_time_of(&self, job: &JobView) -> bool {
        scheduled_time(job) <= self.stored_schedule_time()
    }

    fn stored_schedule_time(&self) -> Option<Moment> {
        self.object.status.last_schedule_time.as_ref().map(Moment::from)
    }

    /// Creates the job of the latest run, if that is due. Returns the message for status, or what is wrong with the
    /// schedule.
    fn start_due_run(
        &mut self,
        spec: &GpuCronJobSpec,
        active: &[JobView],
        now: Moment,
        effects: &mut Vec<Effect>,
    ) -> Result<String, String> {
        let (latest, next) = runs_around(spec, now)?;
        self.next_run = Some(next);
        let upcoming = format!("the next run is due at {}", next.stamp().0);
        // Keep a refusal only while the refused job is still being requested.
        let refusal = self.refusal.take();
        if spec.suspend == Some(true) {
            return Ok("suspended".into());
        }
        let done_up_to = self.last_scheduled.unwrap_or(self.object.created);
        if done_up_to >= next {
            return Ok(format!(
                "no run is due until after {}, when the last run was due or this object was created; the controller's \
                 clock is behind that, or another clock was ahead",
                done_up_to.stamp().0
            ));
        }
        let is_new = |run: &Moment| *run > done_up_to && self.schedule_changed.is_none_or(|changed| *run > changed);
        let Some(due) = latest.filter(is_new) else { return Ok(upcoming) };
        let run = format!("the run due at {}", due.stamp().0);

        // A deadline of 0 still leaves the second in which the run is due.
        let is_late = |deadline: u32| now.since(due) > seconds(deadline.saturating_add(1));
        if spec.starting_deadline_seconds.is_some_and(is_late) && self.replacing_for != Some(due) {
            return Ok(format!("{run} missed its startingDeadlineSeconds; {upcoming}"));
        }
        if let Some(earlier) = active.first() {
            let waits = format!("{run} waits for {} to end", earlier.id.name);
            match spec.concurrency_policy {
                None | Some(Concurrency::Allow) => {}
                Some(Concurrency::Forbid) => {
                    self.replacing_for = None;
                    return Ok(waits);
                }
                Some(Concurrency::Replace) => {
                    self.replacing_for = Some(due);
                    effects.extend(active.iter().filter(|job| !job.is_deleted).map(JobView::deletion));
                    return Ok(waits);
                }
            }
        }
        let name = format!("{:.240}-{}", self.object.id.name, due.0 / MINUTE_IN_MILLISECONDS);
        let message = refusal.as_ref().map_or(upcoming, |why| format!("{name} cannot be created: {why}"));
        self.refusal = refusal;
        effects.push(Effect::CreateJob { owner: self.as_owner(), name, template: self.object.template.clone() });
        Ok(message)
    }

    fn fault(&self, message: &Result<String, String>) -> Option<Fault> {
        let (reason, message) = match (message, &self.template_problem) {
            (Err(problem), _) | (Ok(_), Some(problem)) => (Reason::InvalidSpec, problem),
            (Ok(message), None) if self.refusal.is_some() => (Reason::CreationRefused, message),
            (Ok(_), None) => return None,
        };
        Some(Fault { reason, message: text::line(message) })
    }

    /// Sends one Event for each new fault. A fault in the stored status is not new: an earlier leader has sent its Event.
    fn announce(&mut self, fault: &Option<Fault>, effects: &mut Vec<Effect>) {
        if *fault != self.announced_fault
            && let Some(Fault { reason, message }) = fault
        {
            let is_same = |stored: &Condition| stored.reason == reason.to_string() && stored.message == *message;
            if !self.object.status.conditions.iter().any(is_same) {
                effects.push(self.warning(reason, message.clone()));
            }
        }
        self.announced_fault = fault.clone();
    }

    fn conditions(&self, fault: Option<&Fault>, now: Moment) -> Vec<Condition> {
        let conditions = Conditions {
            before: &self.object.status.conditions,
            reason: fault.map_or(&Reason::Scheduled, |fault| &fault.reason),
            message: fault.map_or("", |fault| &fault.message),
            generation: self.object.generation,
            now,
        };
        if fault.is_some() { conditions.build(false, &[STALLED]) } else { conditions.build(true, &[]) }
    }

    /// `jobs` must be sorted newest first.
    fn delete_old_jobs(&self, jobs: &[JobView], effects: &mut Vec<Effect>) {
        let Ok(spec) = &self.object.spec else { return };
        let limits = [
            (JobPhase::Succeeded, spec.successful_jobs_history_limit, 3),
            (JobPhase::Failed, spec.failed_jobs_history_limit, 1),
        ];
        for (phase, limit, default_limit) in limits {
            let ended = jobs.iter().filter(|job| job.has_ended && !job.is_deleted && job.stored_phase == Some(phase));
            for job in ended.skip(limit.unwrap_or(default_limit) as usize) {
                // A default limit spares a job that has a volume, because deleting the job destroys the volume.
                let has_volume = job.status.is_some_and(|status| status.volume().is_some());
                let is_saving = job.status.is_some_and(|status| status.tasks_to_save().next().is_some());
                if self.has_stored_time_of(job) && !is_saving && (limit.is_some() || !has_volume) {
                    effects.push(job.deletion());
                }
            }
        }
    }
}

fn last_success(jobs: &[JobView]) -> Option<Time> {
    let succeeded = jobs.iter().filter_map(|job| job.status).filter(|status| status.phase == Some(JobPhase::Succeeded));
    succeeded.filter_map(|status| status.completion_time.clone()).max()
}
