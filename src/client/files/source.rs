//! Names some of a job's files.

#[derive(Clone, Default)]
pub struct Source {
    pub job: String,
    /// Normalised. It is taken as a pattern if nothing has this very path.
    pub path: String,
    /// With a step, the files are that step's even if the job has a workspace.
    pub step: Option<String>,
    pub pick: Pick,
    /// The default is the latest.
    pub run: Option<u32>,
    /// The path is in the upload that the step ran with.
    pub is_code: bool,
}

/// Which of an array's indexes, or of a step's ranks, are meant.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub enum Pick {
    #[default]
    Unnamed,
    Index(u32),
    /// Each index's files are in a folder that is named by the index.
    All,
}

impl Source {
    /// `JOB[:PATH]`
    pub fn title(&self) -> String {
        if self.path.is_empty() { self.job.clone() } else { format!("{}:{}", self.job, self.path) }
    }
}

impl Pick {
    pub(super) fn index(self) -> Option<u32> {
        if let Self::Index(index) = self { Some(index) } else { None }
    }

    /// Whether a step with only one task cannot be meant.
    pub(super) fn needs_several_tasks(self) -> bool {
        !matches!(self, Self::Unnamed | Self::Index(0))
    }
}
