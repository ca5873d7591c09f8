//! Stages a task's results in its sandbox, for the controller to save. `gpujob_contract::staging` has the form.
//!
//! The task still holds its GPUs meanwhile. So nothing is hashed, and a large file is copied only if it must be.

mod area;
mod artifacts;
mod changes;
mod missing;
mod pack;

use std::fs::{self, File};
use std::io::{self, ErrorKind, Write};
use std::path::{Path, PathBuf};

use gpujob_contract::instructions::{Contents, Staging};
use gpujob_contract::sandbox::OWN_FOLDER;
use gpujob_contract::staging::{FOLDER, MANIFEST_FILE, MAX_MANIFEST_BYTES, Manifest, Problem, START_FILE, StagedTree};
use gpujob_contract::text;

use self::area::Area;
use self::artifacts::Artifact;
use self::changes::Snapshot;
use crate::folder::copy::close;
use crate::folder::tree::{self, At};

/// Takes room while the program runs, so that a manifest can be written if the program fills the disk.
const RESERVE_FILE: &str = ".gpujob.task/reserve";
const RESERVE_BYTES: usize = 64 << 10;
/// The manifest is written under this name first. The file takes room while the trees are staged, as the reserve has.
const UNFINISHED_MANIFEST_FILE: &str = ".gpujob.task/staged/unfinished";
/// What is left of an index's value that would make the manifest too large.
const SHORTENED_VALUE_CHARS: usize = 1000;

pub struct Stager {
    sandbox: PathBuf,
    staging: Staging,
    area: Area,
    /// Set if the program's changes are staged.
    snapshot: Option<Snapshot>,
}

impl Stager {
    /// Call this when the working directory is ready for the program. It blocks.
    pub fn new(sandbox: &Path, directory: &Path, contents: &Contents, staging: Staging) -> Self {
        let area = Area::new(directory, contents);
        let snapshot = staging.changes.as_ref().map(|_| Snapshot::take(&area));
        fs::write(sandbox.join(RESERVE_FILE), vec![0; RESERVE_BYTES]).ok();
        Self { sandbox: sandbox.into(), staging, area, snapshot }
    }

    pub fn is_index(&self) -> bool {
        self.staging.is_index
    }

    /// Call this just before the program starts.
    pub fn mark_start(&self) -> io::Result<()> {
        let Some(start) = &self.staging.changes else { return Ok(()) };
        let path = self.sandbox.join(START_FILE);
        fs::write(&path, serde_json::to_vec(start)?).at("write", &path)
    }

    /// Stages the trees, and writes `manifest` with them. All of the step's processes must have ended. Blocks, and returns
    /// the lines for the log.
    pub fn stage(mut self, mut manifest: Manifest, has_succeeded: bool, secrets: &[String]) -> Vec<String> {
        let mut notes = Vec::new();
        if let Err(error) = self.try_stage(&mut manifest, has_succeeded, secrets, &mut notes) {
            let fix = match error.kind() {
                ErrorKind::StorageFull | ErrorKind::QuotaExceeded => "ask for more resources.disk",
                _ => "leave that folder alone, or have an administrator check the agent's disk",
            };
            notes.push(format!("the results cannot be saved: {error}; {fix}"));
        }
        notes.iter().map(|note| text::line(note)).collect()
    }

    fn try_stage(
        &mut self,
        manifest: &mut Manifest,
        has_succeeded: bool,
        secrets: &[String],
        notes: &mut Vec<String>,
    ) -> io::Result<()> {
        let for_status = |words: &str| text::line(&text::mask(words, secrets));
        if let Some(value) = &mut manifest.value
            && text::holds_secret(value, secrets)
        {
            *value = text::mask(value, secrets);
        }
        let max_bytes = self.staging.changes.as_ref().map_or(0, |start| start.max_changed_bytes);
        let changes = self.snapshot.take().map(|snapshot| snapshot.compare(&self.area, max_bytes));
        self.start_afresh(manifest)?;
        if has_succeeded {
            match self.stage_artifacts(notes) {
                Ok(trees) => manifest.trees = trees,
                Err(Problem { is_missing, why }) => {
                    notes.push(format!("the step exited with code 0, but {why}"));
                    manifest.problem = Some(Problem { is_missing, why: for_status(&why) });
                    self.start_afresh(manifest)?;
                }
            }
        }
        if let Some(mut changes) = changes {
            manifest.trees.extend(changes.stage(&self.sandbox, &self.area, manifest.trees.len()));
            if let Some(left_out) = changes.describe_left_out() {
                notes.push(format!("not saved: {left_out}"));
                manifest.left_out = Some(for_status(&left_out));
            }
        }
        self.write_manifest(manifest)
    }

    /// The step can have created, locked or linked the folders, or forged their files.
    fn start_afresh(&self, manifest: &Manifest) -> io::Result<()> {
        let (own_folder, folder) = (self.sandbox.join(OWN_FOLDER), self.sandbox.join(FOLDER));
        match own_folder.symlink_metadata() {
            Ok(metadata) if metadata.is_dir() => tree::unlock(&own_folder, &metadata),
            _ => {
                tree::remove(&own_folder)?;
                fs::create_dir(&own_folder).at("create", &own_folder)?;
            }
        }
        tree::remove(&self.sandbox.join(RESERVE_FILE))?;
        tree::remove(&folder)?;
        fs::create_dir(&folder).at("create", &folder)?;
        let room = serde_json::to_vec(manifest)?.len() + RESERVE_BYTES / 4;
        fs::write(self.sandbox.join(UNFINISHED_MANIFEST_FILE), vec![0; room]).ok();
        Ok(())
    }

    fn stage_artifacts(&self, notes: &mut Vec<String>) -> Result<Vec<StagedTree>, Problem> {
        let artifacts = self.staging.artifacts.iter().map(|(name, path)| Artifact { name, path });
        artifacts.enumerate().map(|(tree, artifact)| artifact.stage(&self.sandbox, &self.area, tree, notes)).collect()
    }

    fn write_manifest(&self, manifest: &mut Manifest) -> io::Result<()> {
        let mut bytes = serde_json::to_vec(manifest)?;
        // The outputs are bounded, and take under half of the limit. The value only labels the index.
        if bytes.len() as u64 > MAX_MANIFEST_BYTES {
            manifest.value = manifest.value.as_ref().map(|value| format!("{value:.SHORTENED_VALUE_CHARS$}..."));
            bytes = serde_json::to_vec(manifest)?;
        }
        let (unfinished, path) = (self.sandbox.join(UNFINISHED_MANIFEST_FILE), self.sandbox.join(MANIFEST_FILE));
        let write = || {
            // The file is overwritten in place, so that it keeps its room.
            let mut file = File::options().write(true).create(true).truncate(false).open(&unfinished)?;
            file.write_all(&bytes)?;
            file.set_len(bytes.len() as u64)?;
            close(file)?;
            fs::rename(&unfinished, &path)
        };
        write().at("write", &path)
    }
}

#[cfg(test)]
mod tests;
