//! What the `git` program says of a folder.

use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use anyhow::{Context, ensure};

/// A submitted job's annotation that holds the result of `commit`.
pub const COMMIT_ANNOTATION: &str = "gpujob.dev/commit";
/// Removed from Git's environment. A Git hook sets them, and Git would then use the hook's repository everywhere.
const REPOSITORY_VARIABLES: [&str; 4] = ["GIT_DIR", "GIT_WORK_TREE", "GIT_INDEX_FILE", "GIT_COMMON_DIR"];

fn ask(folder: &Path, arguments: &[&str]) -> anyhow::Result<Vec<u8>> {
    let mut git = Command::new("git");
    git.current_dir(folder).arg("--no-optional-locks").args(arguments).stdin(Stdio::null());
    for name in REPOSITORY_VARIABLES {
        git.env_remove(name);
    }
    let output = git.output().context("git cannot be run")?;
    let complaint = String::from_utf8_lossy(&output.stderr);
    ensure!(output.status.success(), "git says {:?}", complaint.lines().next().unwrap_or_default());
    Ok(output.stdout)
}

/// The relative paths of the files that are tracked or not ignored. A nested repository counts as one file.
pub fn files(folder: &Path) -> anyhow::Result<Vec<PathBuf>> {
    let listing = ask(folder, &["ls-files", "-z", "--cached", "--others", "--exclude-standard"])?;
    let names = listing.split(|byte| *byte == 0).filter(|name| !name.is_empty());
    Ok(names.map(|name| OsStr::from_bytes(name).into()).collect())
}

/// Whether the folder itself is ignored, as a folder of build results is.
pub fn ignores(folder: &Path) -> bool {
    ask(folder, &["check-ignore", "--quiet", "--no-index", "."]).is_ok()
}

/// The commit that is checked out, with `-dirty` if any file differs from it or is new. `None` outside a repository.
pub fn commit(folder: &Path) -> Option<String> {
    let head = String::from_utf8(ask(folder, &["rev-parse", "--verify", "HEAD"]).ok()?).ok()?;
    let changes = ask(folder, &["status", "--porcelain", "--untracked-files=normal"]).ok()?;
    Some(format!("{}{}", head.trim(), if changes.is_empty() { "" } else { "-dirty" }))
}
