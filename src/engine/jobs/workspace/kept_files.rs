//! The files that an upload or a download has left as they were. The task that prepares the workspace names them on its
//! stderr, in the words of `placing.sh`.

use gpujob_core::api::WorkspaceStatus;
use gpujob_core::model::text;

const NAME_PREFIX: &str = "gpujob: not replaced, since a step has written it: ";
const COUNT_PREFIX: &str = "gpujob: files not replaced in all: ";
const NAMES_KEPT: usize = 20;
/// The job's message is one line, so it names only this many files.
const NAMES_IN_MESSAGE: usize = 3;

pub fn record(workspace: &mut WorkspaceStatus, stderr: &[String]) {
    let mut count = workspace.kept_file_count.unwrap_or(0);
    for line in stderr {
        if let Some(name) = line.strip_prefix(NAME_PREFIX) {
            count = count.saturating_add(1);
            workspace.kept_files.push(text::line(name));
        } else if let Some(total) = line.strip_prefix(COUNT_PREFIX).and_then(|total| total.parse::<u32>().ok()) {
            count = count.saturating_add(total.saturating_sub(NAMES_KEPT as u32));
        }
    }
    workspace.kept_files.truncate(NAMES_KEPT);
    workspace.kept_file_count = (count > 0).then_some(count);
}

pub fn remark(workspace: &WorkspaceStatus) -> Option<String> {
    let count = workspace.kept_file_count? as usize;
    let named = &workspace.kept_files[..NAMES_IN_MESSAGE.min(workspace.kept_files.len())];
    let mut names = named.join(", ");
    if count > named.len() {
        names += &format!(" and {} more", count - named.len());
    }
    Some(format!("kept the workspace's own {names}, which a step has written"))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_first_names_and_the_count_are_kept() {
        let mut stderr: Vec<String> = (0..20).map(|number| format!("{NAME_PREFIX}f{number}")).collect();
        stderr.extend([format!("{COUNT_PREFIX}500"), "tar: a warning".into(), format!("{NAME_PREFIX}download")]);
        let mut workspace = WorkspaceStatus::default();
        assert_eq!(remark(&workspace), None);
        record(&mut workspace, &stderr);
        assert_eq!((workspace.kept_files.len(), workspace.kept_file_count), (20, Some(501)));
        assert!(remark(&workspace).unwrap().contains("f0, f1, f2 and 498 more"));
    }
}
