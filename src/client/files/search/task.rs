//! Chooses between what one task has stored and its sandbox.

use super::caveats::Caveat;
use super::scope::{Search, not_found};
use crate::access::protocol::FilesQuery;
use crate::access::{AccessResult, ErrorKind, has_current_attempt};
use crate::files::found::Found;
use crate::files::stored::StoredFiles;
use crate::files::view::Extent;

pub struct OfTask {
    pub found: Found,
    pub caveats: Vec<Caveat>,
}

impl Search<'_> {
    /// With `may_wait`, an agent that is away is waited for, unless the store has all of a file or an artifact.
    pub(super) async fn find_in_task(
        &self,
        task: FilesQuery,
        stored: Option<StoredFiles>,
        may_wait: bool,
    ) -> AccessResult<OfTask> {
        let extent = stored.as_ref().map(|stored| stored.selected.extent);
        // With a workspace, a stored path is relative to that, so the same path in the sandbox is another file.
        let is_whole = extent == Some(Extent::Whole) && !self.has_workspace();
        let step = task.step.as_deref().unwrap_or_default();
        let mut why_part = Caveat::StoreOnly;
        if !is_whole && self.has_sandboxes(step) {
            let waits_for_agent = may_wait && extent.is_none_or(|extent| extent == Extent::Part);
            match self.lister.find(&task, &self.wanted, waits_for_agent).await {
                Ok(found) => {
                    let is_old = self.is_from_before_restart(step, task.index.unwrap_or(0), &found);
                    return Ok(OfTask {
                        found,
                        caveats: if is_old { vec![Caveat::BeforeRestart] } else { Vec::new() },
                    });
                }
                Err(error) if stored.is_none() || error.kind == ErrorKind::TooLarge => return Err(error),
                Err(error) if error.kind == ErrorKind::NotFound => {}
                Err(error) => why_part = Caveat::SandboxUnread(error.message),
            }
        }
        let missing = || not_found(format!("the step {step} has not stored such a file or folder"));
        let StoredFiles { selected, has_failed, doubt } = stored.ok_or_else(missing)?;
        let mut caveats = Vec::new();
        if selected.extent == Extent::Part {
            caveats.push(why_part);
        }
        if has_failed {
            caveats.push(Caveat::Failed);
        }
        caveats.extend(doubt.map(Caveat::Doubt));
        Ok(OfTask { found: selected.found, caveats })
    }

    /// A task that was launched after status was read is the new attempt.
    fn is_from_before_restart(&self, step: &str, index: u32, found: &Found) -> bool {
        let (Some(status), Some(step)) = (self.status, self.step_status(step)) else { return false };
        !has_current_attempt(step, index) && found.launch().is_none_or(|launch| launch <= status.launches)
    }
}
