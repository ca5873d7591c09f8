//! Tells what kind of file a path in a sandbox is.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use moka::sync::Cache;

use super::error::{AccessError, ErrorKind, explain};
use crate::inspect::files::{Entry, split};
use crate::mesos::sandbox::{FileInfo, Sandbox};

const FOLDER_LIFETIME: Duration = Duration::from_secs(10);
const CACHE_BYTES: u64 = 24 << 20;
const BYTES_BESIDE_A_NAME: usize = 128;

type Folder = Arc<HashMap<Vec<u8>, Entry>>;

/// An agent cannot tell of one file alone, so each file of a large folder would otherwise cost a listing of it all.
#[derive(Clone)]
pub struct FolderCache {
    folders: Cache<String, Folder>,
}

impl FolderCache {
    pub fn new() -> Self {
        let weight = |path: &String, folder: &Folder| {
            let bytes: usize = folder.keys().map(|name| name.len() + BYTES_BESIDE_A_NAME).sum();
            u32::try_from(path.len() + bytes).unwrap_or(u32::MAX)
        };
        let folders = Cache::builder().time_to_live(FOLDER_LIFETIME).weigher(weight).max_capacity(CACHE_BYTES).build();
        Self { folders }
    }

    /// The entry has an empty path.
    pub async fn stat(&self, sandbox: &Sandbox, path: &str, may_be_old: bool) -> Result<Entry, AccessError> {
        let (folder, name) = split(path);
        let key = sandbox.path_on_agent(folder);
        if may_be_old
            && let Some(cached) = self.folders.get(&key)
            && let Some(entry) = cached.get(name.as_bytes())
        {
            return Ok(entry.clone());
        }
        let missing = || ErrorKind::NotFound.error("there is no such file or folder in the task's sandbox");
        let files = match sandbox.list(folder).await.map_err(explain(sandbox)) {
            Ok(files) => files,
            Err(error) if error.kind == ErrorKind::NotFound => {
                sandbox.list("").await.map_err(explain(sandbox))?;
                return Err(missing());
            }
            Err(error) => return Err(error),
        };
        let entries: Folder =
            Arc::new(files.iter().map(|file| (file.name.clone(), entry_of(String::new(), file))).collect());
        self.folders.insert(key, entries.clone());
        entries.get(name.as_bytes()).cloned().ok_or_else(missing)
    }
}

pub fn entry_of(path: String, file: &FileInfo) -> Entry {
    Entry::new(path, file.mode, file.size, file.modified)
}
