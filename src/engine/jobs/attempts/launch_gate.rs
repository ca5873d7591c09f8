//! Enforces "stored before launched": Mesos hears of a task only once, after the API server has stored its record.
//!
//! The gate holds each launch's data, and only `dispatch` gives that data out. The gate is not stored, so a new leader
//! can ask Mesos about a recorded task, but can never launch that task again.

use std::collections::BTreeMap;

use super::environment;
use crate::jobs::workspace::preparation::Preparation;
use gpujob_core::api::JobStatus;
use gpujob_core::engine_io::{TaskLaunch, VolumeUse};
use gpujob_core::model::hidden::Hidden;
use gpujob_core::model::ids::{TaskAddress, TaskId, task_name};
use gpujob_core::model::offer::{CustomPiece, Piece};
use gpujob_core::plan::program::{self, Attempt};
use gpujob_core::plan::references::Inputs;
use gpujob_core::plan::{Plan, StepPlan};

/// What a task is launched for.
#[derive(Clone)]
pub enum Purpose {
    Environment,
    Workspace(Preparation),
    Work,
}

impl Purpose {
    /// The environment comes first, since a step that cannot have one needs no workspace.
    pub fn of_next_task(step: &StepPlan, position: usize, plan: &Plan, status: &JobStatus) -> Self {
        if environment::needs_build(&status.steps[position], step) {
            return Self::Environment;
        }
        Preparation::needed(step, plan, status).map_or(Self::Work, Self::Workspace)
    }
}

/// The data needed to launch a task that is recorded in status.
pub struct RecordedLaunch {
    pub step: String,
    pub task: TaskAddress,
    /// The job's launch counter, including this task.
    pub number: u64,

    pub attempt: Attempt,
    pub purpose: Purpose,
    pub pieces: Vec<Piece>,
    pub custom_pieces: Vec<CustomPiece>,
    pub volume: Option<VolumeUse>,
}

#[derive(Default)]
pub struct LaunchGate {
    /// Tasks that are in the job's status, and that Mesos has not been asked to launch.
    unsent: BTreeMap<TaskId, Box<RecordedLaunch>>,
}

impl LaunchGate {
    pub fn add(&mut self, launch: RecordedLaunch) {
        self.unsent.insert(launch.task.task_id.clone(), Box::new(launch));
    }

    pub fn is_unsent(&self, task_id: &TaskId) -> bool {
        self.unsent.contains_key(task_id)
    }

    pub fn unsent(&self) -> impl Iterator<Item = &TaskId> {
        self.unsent.keys()
    }

    pub fn unsent_of_step(&self, step: &str) -> impl Iterator<Item = &TaskId> {
        self.unsent.iter().filter(move |(_, launch)| launch.step == step).map(|(task_id, _)| task_id)
    }

    /// `stored` is the status that the API server has confirmed. The counter and the record are written together, and a
    /// launch whose record is taken out of status is withdrawn. So a status that has counted the launch has its record.
    pub fn is_stored(&self, task_id: &TaskId, stored: &JobStatus) -> bool {
        self.unsent.get(task_id).is_some_and(|launch| launch.number <= stored.launches)
    }

    /// Returns the task to send to Mesos, at most once, and only if its record is stored.
    pub fn dispatch(
        &mut self,
        task_id: &TaskId,
        stored: &JobStatus,
        plan: &StepPlan,
        inputs: &Inputs,
    ) -> Option<TaskLaunch> {
        if !self.is_stored(task_id, stored) {
            return None;
        }
        let launch = self.remove(task_id)?;
        let attempt = &launch.attempt;
        let program = match &launch.purpose {
            Purpose::Environment => program::build_environment(plan, inputs, attempt),
            Purpose::Workspace(preparation) => {
                let upload = if preparation.upload.is_some() { inputs.upload.as_ref() } else { None };
                program::prepare_workspace(plan, &preparation.downloads, upload, &attempt.task)
            }
            Purpose::Work => program::build(plan, inputs, attempt),
        };
        Some(TaskLaunch {
            name: task_name(&attempt.job, &launch.step, attempt.task.index),
            attempt: attempt.number,
            task: launch.task,
            pieces: launch.pieces,
            custom_pieces: launch.custom_pieces,
            volume: launch.volume,
            program: Hidden(program),
        })
    }

    pub fn withdraw(&mut self, task_id: &TaskId) {
        self.remove(task_id);
    }

    fn remove(&mut self, task_id: &TaskId) -> Option<Box<RecordedLaunch>> {
        let launch = self.unsent.remove(task_id);
        // Replace an emptied map: it keeps its last node, which adds up to megabytes over thousands of jobs.
        if self.unsent.is_empty() {
            self.unsent = BTreeMap::new();
        }
        launch
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::jobs::testing::{live_task, one_step};

    #[test]
    fn a_launch_is_dispatched_once_and_only_when_it_is_stored_and_still_wanted() {
        let plan = one_step("");
        let task = TaskAddress::of(&live_task("a"));
        for (stored_launches, is_withdrawn, dispatched) in [(0, false, 0), (1, false, 1), (2, false, 1), (1, true, 0)] {
            let mut gate = LaunchGate::default();
            gate.add(RecordedLaunch {
                step: "a".into(),
                task: task.clone(),
                number: 1,

                attempt: Default::default(),
                purpose: Purpose::Work,
                pieces: Vec::new(),
                custom_pieces: Vec::new(),
                volume: None,
            });
            if is_withdrawn {
                gate.withdraw(&task.task_id);
            }
            let stored = JobStatus { launches: stored_launches, ..JobStatus::default() };
            let tries =
                (0..3).filter_map(|_| gate.dispatch(&task.task_id, &stored, &plan.steps[0], &Inputs::default()));
            assert_eq!(tries.count(), dispatched, "{stored_launches} stored, withdrawn: {is_withdrawn}");
        }
    }
}
