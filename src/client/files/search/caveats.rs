//! Says why files may not be what the user expects.

use gpujob_core::api::StepStatus;

#[derive(Clone, PartialEq, Eq, PartialOrd, Ord)]
pub enum Caveat {
    /// The sandbox is gone.
    StoreOnly,
    /// The sandbox may have more, and this says why it cannot be read.
    SandboxUnread(String),
    Failed,
    /// From `LaterAttempt::doubt`.
    Doubt(String),
    /// The step or index waits to run again.
    BeforeRestart,
}

impl Caveat {
    /// `subject` names the step, or some of its indexes.
    pub fn explain(&self, step: Option<&StepStatus>, subject: &str) -> String {
        let files = format!("these files of {subject}");
        let left_out = step.and_then(|step| step.results.as_ref()?.left_out.as_ref());
        let left_out = left_out.map(|clause| format!("; {clause}")).unwrap_or_default();
        let store_only = format!("{files} come from the store only, which may not have all that was there{left_out}");
        match self {
            Self::StoreOnly => store_only,
            Self::SandboxUnread(why) => format!("warning: {store_only}; {why}"),
            Self::Failed => format!("warning: {files} are from an attempt that did not succeed"),
            Self::Doubt(doubt) => format!("warning: {files} are {doubt}"),
            Self::BeforeRestart => {
                format!("warning: {files} are from before the last edit, retry or runId; the new attempt has not begun")
            }
        }
    }
}
