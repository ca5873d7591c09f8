//! What differs from one launch of a step to the next.

use std::time::Duration;

use crate::model::amounts::Amounts;
use crate::model::check::Checks;
use crate::model::ids::{JobRef, JobUid};
use crate::model::image::PinnedImage;
use gpujob_contract::instructions::Gpus;

#[derive(Clone, Debug, Default)]
pub struct Attempt {
    pub job: JobRef,
    pub number: u32,
    /// The job's run, if what this task leaves is saved in the store.
    pub saved_run: Option<u32>,
    pub task: Task,
    /// The resources that the task gets.
    pub given: Amounts,
    pub gpus: Gpus,
    /// The variables that the controller sets for this launch.
    pub variables: Vec<(String, String)>,
    pub checks: Checks<u16>,
    /// The agent's copy of the image must not be used, whatever the step's pull policy is.
    pub must_pull: bool,
    /// What the agent pulls instead of the image that the step names, if there is an image proxy.
    pub pinned_image: Option<Box<PinnedImage>>,
    /// `None` if the task's memory is not measured.
    pub memory_sample_period: Option<Duration>,
}

#[derive(Clone, Debug, Default)]
pub struct Task {
    /// The run's folder in the workspace, from `status.workspace.path`.
    pub run_path: Option<String>,
    /// The other job's folder that this run's folder links to, from `status.workspace.lenderFolder`.
    pub lender_folder: Option<String>,
    /// The borrowed folder may contain this job's own results, which an upload or a download must not hide.
    pub began_in_lender_folder: bool,
    /// The job's UID, if it uses another job's workspace. The UID keeps the two jobs' script files apart.
    pub borrower: Option<JobUid>,
    /// The task's index in an array, or its rank in a gang.
    pub index: Option<u32>,
}
