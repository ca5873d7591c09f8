//! What the tasks really do with their GPUs, the samples that they send, and the audit of every reclaiming.

use fastrand::Rng;

use super::{Cluster, Run};
use crate::script::update;
use gpujob_core::engine_io::Input;
use gpujob_core::model::gpu::{GpuSample, GpuTotals, LONGEST_SAMPLE_PERIOD};
use gpujob_core::model::hidden::Hidden;
use gpujob_core::model::report::{Ending, Report, Sample};

const SAMPLE_PERIOD: u32 = LONGEST_SAMPLE_PERIOD.as_secs() as u32;
pub const BUSY_PERCENT: u32 = 80;
pub const USED_MIB: u64 = 9000;

/// How each task of a job uses its GPUs. The numbers are seconds from the task's start.
#[derive(Clone, Copy, Debug)]
pub enum Habit {
    Busy,
    Idle,
    Unmeasured,
    IdleUntil(u32),
    BusyUntil(u32),
    /// The GPUs are idle, and the readings stop at that second.
    MeasuredUntil(u32),
    BusyOnlyOnAgent(usize),
}

/// The truth about one task's GPUs. All times are in seconds.
#[derive(Clone, Debug, Default)]
pub struct Meter {
    pub measured: u32,
    pub idle: u32,
    /// The present stretch of idleness.
    idle_for: u32,
    /// When a stretch that was long enough for reclaiming ended, if no sample has told the controller since.
    untold_end: Option<u32>,
    /// Since when the stored status has had the task's warning.
    warned_since: Option<u32>,
}

pub struct SampleLoss {
    pub random: Rng,
    pub percent: u8,
}

impl Habit {
    /// Gives `None` while the GPUs are not measured.
    fn is_idle(self, run: &Run, age: u32) -> Option<bool> {
        match self {
            Self::Busy => Some(false),
            Self::Idle => Some(true),
            Self::Unmeasured => None,
            Self::IdleUntil(second) => Some(age <= second),
            Self::BusyUntil(second) => Some(age > second),
            Self::MeasuredUntil(second) => (age <= second).then_some(true),
            Self::BusyOnlyOnAgent(agent) => Some(run.agent != agent),
        }
    }
}

impl Run {
    fn gpu_totals(&self) -> Option<GpuTotals> {
        let Meter { measured, idle, .. } = self.meter;
        Some(GpuTotals {
            mean_utilization_percent: (BUSY_PERCENT * (measured - idle)).checked_div(measured)?,
            measured_millis: self.gpus * u64::from(measured) * 1000,
            idle_millis: self.gpus * u64::from(idle) * 1000,
            peak_memory_mib: Some(if idle == measured { 0 } else { USED_MIB }),
            total_memory_mib: Some(80 << 10),
            never_used: if idle == measured { self.gpus as u32 } else { 0 },
        })
    }

    /// The update has a report if the task's GPUs were measured.
    pub fn last_update(&self) -> Input {
        let Input::Update(mut update) = update(self.task.clone(), self.state) else { unreachable!() };
        let ending = if self.killed.is_some() { Ending::Signalled { signal: 15 } } else { Ending::Exited { code: 0 } };
        let measured = self.gpu_totals().map(|totals| Report { gpu: Some(totals), ..ending.into() });
        update.report = self.report.clone().or(measured).map(|report| Hidden(Box::new(report)));
        Input::Update(update)
    }
}

impl Cluster {
    /// Measures the second that has just passed, and sends the samples that are due.
    pub fn measure_gpus(&mut self) {
        let limit = self.config.reclaim_idle_after.map_or(u32::MAX, |limit| limit.as_secs() as u32);
        for run in self.runs.iter_mut().filter(|run| !run.is_over && run.gpus > 0) {
            let Some(habit) = self.habits.get(&run.job) else { continue };
            let age = self.second - run.started;
            if age == 0 {
                continue;
            }
            let is_idle = habit.is_idle(run, age);
            let meter = &mut run.meter;
            let has_idleness_ended = meter.idle_for > 0 && is_idle != Some(true);
            if has_idleness_ended && meter.idle_for >= limit {
                meter.untold_end = Some(self.second);
            }
            meter.measured += u32::from(is_idle.is_some());
            meter.idle += u32::from(is_idle == Some(true));
            meter.idle_for = if is_idle == Some(true) { meter.idle_for + 1 } else { 0 };

            let is_due = has_idleness_ended || is_idle.is_some() && age.is_multiple_of(SAMPLE_PERIOD);
            if is_due && self.sample_loss.random.u8(..100) >= self.sample_loss.percent {
                meter.untold_end = None;
                let all_idle_millis = u64::from(meter.idle_for) * 1000;
                let gpu = run.gpu_totals().map(|totals| GpuSample { totals, all_idle_millis });
                let sample = Sample { gpu, ..Sample::default() };
                self.kube.watch.push_back(Input::Sampled { task: run.task.clone(), sample });
            }
        }
    }

    /// Notes which tasks' users can read a warning in the stored status.
    pub fn note_warnings(&mut self) {
        for run in self.runs.iter_mut().filter(|run| !run.is_over && self.habits.contains_key(&run.job)) {
            let status = self.kube.jobs[run.job.as_str()].status.as_ref().unwrap();
            let is_named = status.live_task(&run.task.task_id).is_some_and(|task| task.idle_limit_seconds.is_some());
            let is_told = status.message.as_ref().is_some_and(|message| message.contains("it will be stopped if"));
            run.meter.warned_since = (is_named && is_told).then(|| run.meter.warned_since.unwrap_or(self.second));
        }
    }

    /// Checks the first kill of a task. In a cluster that reclaims, a job that is not preemptible has no other.
    pub fn audit_reclaiming(&self, run: &Run) {
        let Some(limit) = self.config.reclaim_idle_after else { return };
        let limit = limit.as_secs() as u32;
        let spec = self.kube.jobs[run.job.as_str()].spec.as_ref().unwrap();
        if spec.preemptible == Some(true) {
            return;
        }
        let is_gang = spec.steps[0].gang_size().is_some();
        let is_in_attempt =
            |other: &&Run| other.task.task_id == run.task.task_id || is_gang && other.job == run.job && !other.is_over;
        let members: Vec<&Run> = self.runs.iter().filter(is_in_attempt).filter(|member| member.gpus > 0).collect();
        assert!(!members.is_empty(), "{run:?} was reclaimed without having GPUs");
        for member in members {
            // The controller cannot know of new work while the samples that tell of it are lost.
            let is_excused = member.meter.untold_end.is_some_and(|end| self.second < end + 2 * SAMPLE_PERIOD);
            assert!(member.meter.idle_for >= limit || is_excused, "{member:?} was reclaimed while not idle");
        }
        let has_had_notice = run.meter.warned_since.is_some_and(|since| self.second >= since + limit / 5);
        assert!(has_had_notice, "{run:?} was reclaimed without notice at {}", self.second);
        let mut others = self.run_times.keys().filter(|job| **job != run.job);
        assert!(others.any(|job| self.waits_for_gpus(job)), "{run:?} was reclaimed while no step waited for GPUs");
    }

    fn waits_for_gpus(&self, job: &str) -> bool {
        let step = serde_json::json!(self.kube.jobs[job].spec.as_ref().unwrap().steps[0]);
        let served = self.runs.iter().filter(|run| run.job == job && !(run.is_over && run.killed.is_some()));
        step["resources"]["gpu"] != 0 && (served.count() as u64) < step["array"]["count"].as_u64().unwrap_or(1)
    }

    /// A job's receipt must be what its ended tasks have really done. Each task may be off by `slack` seconds, since a
    /// new leader takes a start or an end that was not stored yet to be when it hears of it.
    pub fn audit_receipt(&self, job: &str, slack: u64) {
        let ended: Vec<&Run> = self.runs.iter().filter(|run| run.job == job && run.is_over && run.gpus > 0).collect();
        let sum = |of: fn(&Run) -> u32| ended.iter().map(|run| run.gpus * u64::from(of(run))).sum::<u64>();
        let receipt = self.status(job).steps[0].gpu.as_deref().cloned().unwrap_or_default();
        assert_eq!((receipt.tasks as usize, receipt.gpus), (ended.len(), sum(|_| 1)), "{job}: {ended:#?}");
        assert_eq!(receipt.measured.is_some(), sum(|run| run.meter.measured) > 0, "{job}: {ended:#?}");
        let used = receipt.measured.unwrap_or_default();
        for (stated, truth) in [
            (receipt.held_seconds, sum(|run| run.ends - run.started)),
            (used.measured_seconds, sum(|run| run.meter.measured)),
            (used.idle_seconds, sum(|run| run.meter.idle)),
        ] {
            let is_true = stated.abs_diff(truth) <= receipt.gpus * slack;
            assert!(is_true, "{job} states {stated} GPU seconds, not {truth}: {ended:#?}");
        }
    }

    /// The idle GPU seconds in the stored history, and the true ones.
    pub fn stored_and_true_idle_time(&self) -> (u64, u64) {
        let days = self.stored.history.idle_gpu_seconds.values();
        let stored = days.flat_map(|namespaces| namespaces.values()).flat_map(|models| models.values()).sum();
        (stored, self.runs.iter().map(|run| run.gpus * u64::from(run.meter.idle)).sum())
    }
}
