//! Creates and removes the jobs of each GpuCronJob. A job is named after its time, so no time can get two.

use std::collections::BTreeMap;
use std::time::Duration;

use super::io::{CronObject, Effect};
use super::job::Job;
use super::schedule::Schedule;
use super::time::{Alarm, Moment, seconds};
use super::{Engine, text};
use crate::api::{ActiveJob, Concurrency, CronStatus, GpuCronJobSpec, JobPhase};

/// Effects are repeated until the watch shows that they took.
const REPEAT: Duration = seconds(2);
const ACTIVE_SHOWN: usize = 100;

#[derive(Default)]
pub struct Crons {
    all: BTreeMap<String, Cron>,
}

struct Cron {
    object: CronObject,
    /// The latest time for which a job was seen, which may have been deleted since.
    last_seen: Option<Moment>,
    refusal: Option<String>,
    next_look: Moment,
    last_effect: Moment,
}

fn scheduled_time(job: &Job) -> Option<Moment> {
    job.id.name.rsplit_once('-')?.1.parse::<i64>().ok()?.checked_mul(60_000).map(Moment)
}

impl Crons {
    pub fn set(&mut self, objects: Vec<CronObject>) {
        let mut before = std::mem::take(&mut self.all);
        for object in objects {
            let (last_seen, refusal, last_effect) = before
                .remove(&object.id.uid)
                .map(|old| (old.last_seen, old.refusal, old.last_effect))
                .unwrap_or_default();
            self.all.insert(
                object.id.uid.clone(),
                Cron { object, last_seen, refusal, last_effect, next_look: Moment::default() },
            );
        }
    }

    pub fn job_changed(&mut self, job: &Job) {
        if let Some(cron) = job.owner.as_ref().and_then(|owner| self.all.get_mut(owner)) {
            cron.next_look = Moment::default();
        }
    }

    pub fn refused(&mut self, uid: &str, why: String) {
        self.all.entry(uid.into()).and_modify(|cron| cron.refusal = Some(why));
    }

    /// Until its time is in the stored status, the job itself is the only record that it was created.
    pub fn can_forget(&self, job: &Job) -> bool {
        let cron = job.owner.as_ref().and_then(|owner| self.all.get(owner));
        cron.is_none_or(|cron| scheduled_time(job) <= cron.object.status.last_schedule_time.as_ref().map(Moment::from))
    }
}

impl Engine {
    pub(super) fn run_crons(&mut self, alarm: &mut Alarm) {
        for cron in self.crons.all.values_mut().filter(|cron| !cron.object.deleted) {
            if alarm.due(cron.next_look.max(cron.last_effect + REPEAT)) {
                let own = |job: &&Job| {
                    job.owner.as_ref() == Some(&cron.object.id.uid) && job.id.namespace == cron.object.id.namespace
                };
                let (jobs, before) = (self.jobs.values().filter(own).collect::<Vec<_>>(), self.effects.len());
                cron.look(jobs, alarm.now, &mut self.effects);
                if self.effects.len() > before {
                    (cron.last_effect, cron.next_look) = (alarm.now, alarm.now + REPEAT);
                }
                alarm.set(cron.next_look);
            }
        }
    }
}

impl Cron {
    fn look(&mut self, mut jobs: Vec<&Job>, now: Moment, effects: &mut Vec<Effect>) {
        let stored = self.object.status.clone();
        let recorded = stored.last_schedule_time.as_ref().map(Moment::from);
        let created = jobs.iter().filter_map(|job| scheduled_time(job)).filter(|time| *time <= now).max();
        self.last_seen = self.last_seen.max(recorded).max(created);
        self.next_look = Moment(i64::MAX);
        jobs.sort_by_key(|job| std::cmp::Reverse((job.place.created, scheduled_time(job))));
        let active: Vec<&Job> = jobs.iter().copied().filter(|job| !job.is_final()).collect();

        let spec = self.object.spec.clone();
        let message =
            spec.as_ref().map_err(String::clone).and_then(|spec| self.start_due_run(spec, &active, now, effects));
        if let Ok(spec) = spec {
            let limits = [
                (JobPhase::Succeeded, spec.successful_jobs_history_limit.unwrap_or(3)),
                (JobPhase::Failed, spec.failed_jobs_history_limit.unwrap_or(1)),
            ];
            for (phase, limit) in limits {
                let ended = jobs
                    .iter()
                    .filter(|job| job.is_final() && job.deleted.is_none() && job.record.stored.phase == Some(phase));
                effects.extend(
                    ended.skip(limit as usize).filter(|job| scheduled_time(job) <= recorded).map(|job| job.deletion()),
                );
            }
        }
        let succeeded = jobs.iter().filter(|job| job.status.phase == Some(JobPhase::Succeeded));
        let status = CronStatus {
            active: active.iter().take(ACTIVE_SHOWN).map(|job| ActiveJob { name: job.id.name.clone() }).collect(),
            last_schedule_time: self.last_seen.map(Moment::stamp),
            last_successful_time: succeeded
                .map(|job| job.status.completion_time.clone())
                .max()
                .flatten()
                .max(stored.last_successful_time.clone()),
            message: Some(text::line(&message.unwrap_or_else(|problem| problem))),
        };
        effects.extend((status != stored).then(|| Effect::ReportCron { cron: self.object.id.clone(), status }));
    }

    /// Returns what there is to say.
    fn start_due_run(
        &mut self,
        spec: &GpuCronJobSpec,
        active: &[&Job],
        now: Moment,
        effects: &mut Vec<Effect>,
    ) -> Result<String, String> {
        let (latest, next) = Schedule::new(&spec.schedule, spec.time_zone.as_deref())?
            .around(now)
            .ok_or("spec.schedule names a day that never comes")?;
        self.next_look = next;
        let upcoming = format!("the next run is due at {}", next.stamp().0);
        let refusal = self.refusal.take();
        let due = match latest.filter(|latest| *latest > self.last_seen.unwrap_or(self.object.created)) {
            _ if spec.suspend == Some(true) => return Ok("suspended".into()),
            None => return Ok(upcoming),
            Some(due) => due,
        };
        // A deadline of 0 still leaves the second in which the run is due.
        if spec.starting_deadline_seconds.is_some_and(|deadline| now.since(due) > seconds(deadline.saturating_add(1))) {
            return Ok(format!("the run due at {} missed its startingDeadlineSeconds; {upcoming}", due.stamp().0));
        }
        if let (Some(policy @ (Concurrency::Forbid | Concurrency::Replace)), Some(job)) =
            (spec.concurrency_policy, active.first())
        {
            let replaced = active.iter().filter(|job| policy == Concurrency::Replace && job.deleted.is_none());
            effects.extend(replaced.map(|job| job.deletion()));
            return Ok(format!("the run due at {} waits for {} to end", due.stamp().0, job.id.name));
        }
        let name = format!("{:.240}-{}", self.object.id.name, due.0 / 60_000);
        let message = refusal.as_ref().map_or(upcoming, |why| format!("{name} cannot be created: {why}"));
        self.refusal = refusal;
        effects.push(Effect::CreateJob { cron: self.object.id.clone(), name, template: self.object.template.clone() });
        Ok(message)
    }
}
