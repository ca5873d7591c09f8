//! The files that an upload or a download has left as they were, as the task that prepares the workspace names them.

use gpujob_core::api::WorkspaceStatus;
use gpujob_core::model::report::{KEPT_COUNT_PREFIX, KEPT_NAME_PREFIX, KeptFiles, MAX_KEPT_NAMES};
use gpujob_core::model::text;

/// The job's message is one line, so it names only this many files.
const NAMES_IN_MESSAGE: usize = 3;

pub fn record(workspace: &mut WorkspaceStatus, kept: &KeptFiles) {
    let names = &kept.first_names[..MAX_KEPT_NAMES.min(kept.first_names.len())];
    workspace.kept_files.extend(names.iter().map(|name| text::line(name)));
    workspace.kept_files.truncate(MAX_KEPT_NAMES);
    let count = workspace.kept_file_count.unwrap_or(0).saturating_add(kept.count.max(names.len() as u32));
    // Kubernetes may check the field as a signed number of 32 bits.
    workspace.kept_file_count = (count > 0).then_some(count.min(i32::MAX as u32));
}

/// Finds the files in the stderr of a task that has ended without a report.
pub fn named_in(stderr: &[String]) -> KeptFiles {
    let mut kept = KeptFiles::default();
    for line in stderr {
        if let Some(name) = line.strip_prefix(KEPT_NAME_PREFIX) {
            kept.count = kept.count.saturating_add(1);
            kept.first_names.push(name.into());
        } else if let Some(total) = line.strip_prefix(KEPT_COUNT_PREFIX).and_then(|total| total.parse::<u32>().ok()) {
            kept.count = kept.count.saturating_add(total.saturating_sub(MAX_KEPT_NAMES as u32));
        }
    }
    kept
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
        let mut stderr: Vec<String> = (0..20).map(|number| format!("{KEPT_NAME_PREFIX}f{number}")).collect();
        stderr.extend([
            format!("{KEPT_COUNT_PREFIX}500"),
            "tar: a warning".into(),
            format!("{KEPT_NAME_PREFIX}download"),
        ]);
        let mut workspace = WorkspaceStatus::default();
        assert_eq!(remark(&workspace), None);
        record(&mut workspace, &named_in(&stderr));
        assert_eq!((workspace.kept_files.len(), workspace.kept_file_count), (20, Some(501)));
        assert!(remark(&workspace).unwrap().contains("f0, f1, f2 and 498 more"));
    }

    #[test]
    fn a_forged_list_is_bounded() {
        for (names, count, expected) in
            [(0, 0, (0, None)), (99, 0, (20, Some(20))), (1, u32::MAX, (1, Some(2_147_483_647)))]
        {
            let mut workspace = WorkspaceStatus::default();
            record(&mut workspace, &KeptFiles { first_names: vec!["\x1b[2Jx".repeat(999); names], count });
            assert_eq!((workspace.kept_files.len(), workspace.kept_file_count), expected);
            assert!(workspace.kept_files.iter().all(|name| name.len() <= 600 && !name.contains('\x1b')));
        }
    }
}
