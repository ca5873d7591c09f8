//! Records what `cp` has written on this machine, so that a later `cp` can tell copies from the user's files.
//!
//! The record is in the user's state folder, with one file for each folder that was copied into. A missing or damaged
//! record makes `cp` replace less, never more.

use std::collections::BTreeMap;
use std::fmt::Debug;
use std::fs::{self, DirBuilder, File};
use std::io::{self, Read, Seek, Write};
use std::os::unix::fs::DirBuilderExt;
use std::path::{Path, PathBuf};

use anyhow::Context;
use serde::{Deserialize, Serialize};
use sha2::{Digest, Sha256};

use gpujob_core::model::digest::ContentDigest;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Fingerprint {
    /// The SHA-256 of the file's bytes.
    File(String),
    /// The SHA-256 of the link's target.
    Link(String),
}

impl Fingerprint {
    /// Follows no link. A folder, a pipe or a device has no fingerprint.
    pub fn of(path: &Path) -> io::Result<Option<Self>> {
        let metadata = path.symlink_metadata()?;
        if metadata.is_symlink() {
            return Ok(Some(Self::Link(hash_of_path(&fs::read_link(path)?))));
        }
        if !metadata.is_file() {
            return Ok(None);
        }
        let mut hasher = Sha256::new();
        io::copy(&mut File::open(path)?, &mut hasher)?;
        Ok(Some(Self::of_contents(hasher)))
    }

    /// `hasher` has been given all of a file's bytes.
    pub fn of_contents(hasher: Sha256) -> Self {
        Self::File(ContentDigest::from(hasher).hex())
    }
}

fn hash_of_path(path: &Path) -> String {
    format!("{:x}", Sha256::digest(path.as_os_str().as_encoded_bytes()))
}

type ByName = BTreeMap<String, Fingerprint>;

/// Every path that a `Record` is given must be absolute, and have no link before its last part.
pub struct Record {
    /// `None` if the user has no home.
    state_folder: Option<PathBuf>,
    /// What earlier copies wrote, by folder. Loaded on demand.
    earlier: BTreeMap<PathBuf, ByName>,
    /// What this copy has written, by folder.
    written: BTreeMap<PathBuf, ByName>,
}

impl Record {
    pub fn of_user() -> Self {
        let named = std::env::var_os("XDG_STATE_HOME").map(PathBuf::from).filter(|path| path.is_absolute());
        let state = named.or_else(|| Some(std::env::home_dir()?.join(".local/state")));
        Self::new(state.map(|state| state.join("gpujob/copies")))
    }

    pub fn new(state_folder: Option<PathBuf>) -> Self {
        Self { state_folder, earlier: BTreeMap::new(), written: BTreeMap::new() }
    }

    /// What the last copy before this one wrote at `path`.
    pub fn last_written(&mut self, path: &Path) -> Option<&Fingerprint> {
        let (folder, name) = (path.parent()?, path.file_name()?.to_str()?);
        let file = self.state_folder.as_ref()?.join(hash_of_path(folder));
        let read = || {
            let mut file = File::open(file).ok()?;
            file.lock_shared().ok();
            Some(parse(&mut file))
        };
        self.earlier.entry(folder.into()).or_insert_with(|| read().unwrap_or_default()).get(name)
    }

    pub fn add(&mut self, path: &Path, fingerprint: Fingerprint) {
        if let (Some(folder), Some(name)) = (path.parent(), path.file_name().and_then(|name| name.to_str())) {
            self.written.entry(folder.into()).or_default().insert(name.into(), fingerprint);
        }
    }

    pub fn save(self) -> anyhow::Result<()> {
        for (folder, written) in self.written {
            let state_folder = self.state_folder.as_ref().context("there is no home folder")?;
            merge(state_folder, &folder, written)
                .with_context(|| format!("cannot write to {}", state_folder.display()))?;
        }
        Ok(())
    }
}

fn parse(file: &mut File) -> ByName {
    let mut bytes = Vec::new();
    file.read_to_end(&mut bytes).ok();
    serde_json::from_slice(&bytes).unwrap_or_default()
}

/// Reads the folder's record again under a lock, because another `cp` may have added to it meanwhile.
fn merge(state_folder: &Path, folder: &Path, written: ByName) -> io::Result<()> {
    DirBuilder::new().recursive(true).mode(0o700).create(state_folder)?;
    let path = state_folder.join(hash_of_path(folder));
    let mut file = File::options().create(true).truncate(false).read(true).write(true).open(path)?;
    file.lock().ok();
    let mut all = parse(&mut file);
    all.retain(|name, _| folder.join(name).symlink_metadata().is_ok());
    all.extend(written);
    file.set_len(0)?;
    file.rewind()?;
    file.write_all(&serde_json::to_vec(&all)?)
}
