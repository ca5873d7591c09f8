//! Counts which situations the runs have reached, since an invariant says nothing about one that never arises.

use std::collections::BTreeMap;

use strum::{EnumIter, IntoEnumIterator};

use gpujob_core::api::{JobStatus, Reason, StepPhase};

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, EnumIter)]
pub enum Path {
    BranchesAtOnce,
    BranchesShareVolume,
    Burst,
    ClockSetBack,
    ClockSetForward,
    Deadline,
    Drain,
    ExecutorLost,
    ExecutorUnavailable,
    GangRetry,
    FailureWhileInvalid,
    HelperStopped,
    IndexOvertookItsSource,
    IndexSkipped,
    InsertedStepRan,
    LaunchInSecondRole,
    LaunchOnMergedOffers,
    MembersShareAgent,
    OutputUnavailable,
    PackedTasks,
    PeakSampled,
    QueueTimeout,
    QuotaExceeded,
    RelaunchOfUnreachable,
    RemovedStepStopped,
    ReviveByEdit,
    ReviveByRetryId,
    SuccessStoredBeforeOutputs,
    Timeout,
    ValueFromOutput,
    VolumeDestroyed,
}

/// How many runs reached each path.
#[derive(Debug, Default)]
pub struct Paths(BTreeMap<Path, u64>);

impl Paths {
    pub fn reach(&mut self, path: Path) {
        self.0.insert(path, 1);
    }

    pub fn add(&mut self, run: Self) {
        for (path, count) in run.0 {
            *self.0.entry(path).or_default() += count;
        }
    }

    pub fn never_reached(&self) -> Vec<Path> {
        Path::iter().filter(|path| !self.0.contains_key(path)).collect()
    }

    /// Notes the paths that show in a write of status.
    pub fn status_stored(&mut self, before: &JobStatus, after: &JobStatus) {
        for (index, step) in after.steps.iter().enumerate() {
            match step.reason {
                Some(Reason::DeadlineExceeded) => self.reach(Path::Deadline),
                Some(Reason::ExecutorLost) => self.reach(Path::ExecutorLost),
                Some(Reason::ExecutorUnavailable) => self.reach(Path::ExecutorUnavailable),
                Some(Reason::InvalidSpec) => self.reach(Path::FailureWhileInvalid),
                Some(Reason::QueueTimeout) => self.reach(Path::QueueTimeout),
                Some(Reason::QuotaExceeded) => self.reach(Path::QuotaExceeded),
                Some(Reason::Timeout) => self.reach(Path::Timeout),
                Some(Reason::OutputUnavailable) => self.reach(Path::OutputUnavailable),
                Some(Reason::ReadingOutputs) => self.reach(Path::SuccessStoredBeforeOutputs),
                _ => {}
            }
            if step.live_task().is_some_and(|task| task.peak_memory_mib.is_some()) {
                self.reach(Path::PeakSampled);
            }
            if !step.skipped_indexes.is_empty() {
                self.reach(Path::IndexSkipped);
            }
            if step.message.as_ref().is_some_and(|message| message.contains("are reserved for a larger")) {
                self.reach(Path::Drain);
            }
            let Some(old) = before.steps.get(index) else { continue };
            let is_same_work = old.name == step.name && old.work_hash == step.work_hash && before.run == after.run;
            if is_same_work && old.phase == StepPhase::Failed && !step.is_finished() {
                if before.retry_id != after.retry_id {
                    self.reach(Path::ReviveByRetryId);
                } else if old.settings_hash != step.settings_hash {
                    self.reach(Path::ReviveByEdit);
                }
            }
        }
    }
}
