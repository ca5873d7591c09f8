//! Shares listings of the folders in sandboxes.
//!
//! An agent cannot stat a single file, and takes seconds and over 100 MB to list 100,000. So a folder is never listed
//! twice at once, and one listing serves the reads of all its files.

use std::collections::HashMap;
use std::sync::{Arc, Mutex, PoisonError, Weak};
use std::time::{Duration, Instant};

use moka::policy::EvictionPolicy;
use moka::sync::Cache;

use super::error::{AccessError, AccessResult, ErrorKind, explain, missing_file};
use gpujob_contract::sandbox::{LOG_FILE, OWN_FOLDER};
use gpujob_core::inspect::files::{Entry, parent};
use gpujob_core::model::sandbox::OUTPUT_FILES;
use gpujob_edges::mesos::sandbox::{FileInfo, Folder, PlainFile, Sandbox};

/// Larger listings are reused for longer, so that an agent spends little of its time listing any folder.
const LIFETIME_PER_ENTRY: Duration = Duration::from_millis(2);
const SHORTEST_LIFETIME: Duration = Duration::from_secs(10);
/// Up to this size a folder is listed again for every read of a log, so that a step's late `mkfifo stdout` is seen.
const SMALL_FOLDER_ENTRIES: usize = 1000;
const CACHE_BYTES: u64 = 48 << 20;
const BYTES_BESIDE_THE_ENTRIES: usize = 512;
const FORGOTTEN_AFTER: Duration = Duration::from_secs(300);

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
enum Entries {
    All,
    OutputFiles,
}

#[derive(Clone, PartialEq, Eq, Hash)]
struct Key {
    path_on_agent: String,
    entries: Entries,
}

#[derive(Clone)]
struct Answer {
    asked: Instant,
    folder: AccessResult<Arc<Folder>>,
}

/// A caller that has waited for a folder's lock may reuse the answer inside.
type FolderLock = tokio::sync::Mutex<Option<Answer>>;

#[derive(Clone)]
pub struct FolderCache {
    listings: Cache<Key, (Instant, Arc<Folder>)>,
    locks: Arc<Mutex<HashMap<Key, Weak<FolderLock>>>>,
}

impl FolderCache {
    pub fn new() -> Self {
        let weight = |_: &Key, (_, folder): &(Instant, Arc<Folder>)| {
            u32::try_from(folder.bytes + BYTES_BESIDE_THE_ENTRIES).unwrap_or(u32::MAX)
        };
        // LRU, since the default policy would refuse a new listing in favour of old ones that were used often.
        let listings = Cache::builder().eviction_policy(EvictionPolicy::lru()).time_to_idle(FORGOTTEN_AFTER);
        Self { listings: listings.weigher(weight).max_capacity(CACHE_BYTES).build(), locks: Arc::default() }
    }

    /// Returns a listing that began no earlier than this call.
    pub async fn list(&self, sandbox: &Sandbox, folder: &str) -> AccessResult<Arc<Folder>> {
        self.list_since(Instant::now(), sandbox, folder, Entries::All).await
    }

    pub async fn stat(&self, sandbox: &Sandbox, path: &str, may_be_old: bool) -> AccessResult<FileInfo> {
        let folder = parent(path);
        if may_be_old {
            match self.list_if_old(sandbox, folder, Entries::All).await {
                Ok(ref listed) if let Some(file) = listed.find(path) => return Ok(file.clone()),
                Err(error) if error.kind != ErrorKind::NotFound => return Err(error),
                Ok(_) | Err(_) => {}
            }
        }
        match self.list(sandbox, folder).await {
            Ok(listed) => listed.find(path).cloned().ok_or_else(missing_file),
            Err(error) => Err(self.clarify(sandbox, error).await),
        }
    }

    /// Lists the top folder after a "not found", since the agent says that both of a file and of a whole sandbox.
    pub async fn clarify(&self, sandbox: &Sandbox, error: AccessError) -> AccessError {
        if error.kind != ErrorKind::NotFound {
            return error;
        }
        self.list_since(Instant::now(), sandbox, "", Entries::OutputFiles).await.err().unwrap_or_else(missing_file)
    }

    /// Whether gpujob's executor runs or ran in the sandbox.
    pub async fn has_log(&self, sandbox: &Sandbox) -> AccessResult<bool> {
        // Only a listing with the log is reused, since the task may have started after a listing without the log.
        let key = Key { path_on_agent: sandbox.path_on_agent(OWN_FOLDER), entries: Entries::OutputFiles };
        if self.listings.get(&key).is_some_and(|(_, listed)| listed.find(LOG_FILE).is_some()) {
            return Ok(true);
        }
        match self.list_since(Instant::now(), sandbox, OWN_FOLDER, Entries::OutputFiles).await {
            Ok(listed) => Ok(listed.find(LOG_FILE).is_some()),
            Err(error) if matches!(error.kind, ErrorKind::NotFound | ErrorKind::Refused) => Ok(false),
            Err(error) => Err(error),
        }
    }

    /// Returns the file and its size. `path` is one of `OUTPUT_FILES`.
    pub async fn output_file(&self, sandbox: &Sandbox, path: &str) -> AccessResult<(PlainFile, u64)> {
        let folder = parent(path);
        let key = Key { path_on_agent: sandbox.path_on_agent(folder), entries: Entries::OutputFiles };
        let listed = if self.listings.get(&key).is_some_and(|(_, old)| old.entry_count > SMALL_FOLDER_ENTRIES) {
            self.list_if_old(sandbox, folder, Entries::OutputFiles).await?
        } else {
            self.list_since(Instant::now(), sandbox, folder, Entries::OutputFiles).await?
        };
        let missing = || ErrorKind::NotFound.error(format!("its sandbox is gone, or has no {path}"));
        let found = listed.find(path).ok_or_else(missing)?;
        let file = sandbox.plain_file(path, found).map(|file| (file, found.size));
        file.ok_or_else(|| ErrorKind::Refused.error(format!("the step has replaced {path} with what is no plain file")))
    }

    async fn list_if_old(&self, sandbox: &Sandbox, folder: &str, entries: Entries) -> AccessResult<Arc<Folder>> {
        let now = Instant::now();
        if let Some((asked, listed)) = self.listings.get(&Key { path_on_agent: sandbox.path_on_agent(folder), entries })
            && asked.elapsed() < lifetime(listed.entry_count)
        {
            return Ok(listed);
        }
        self.list_since(now.checked_sub(SHORTEST_LIFETIME).unwrap_or(now), sandbox, folder, entries).await
    }

    async fn list_since(
        &self,
        earliest: Instant,
        sandbox: &Sandbox,
        folder: &str,
        entries: Entries,
    ) -> AccessResult<Arc<Folder>> {
        let key = Key { path_on_agent: sandbox.path_on_agent(folder), entries };
        let mut lock = self.lock_of(&key).lock_owned().await;
        if let Some(answer) = lock.as_ref().filter(|answer| answer.asked >= earliest) {
            return answer.folder.clone();
        }
        let (listings, sandbox, folder) = (self.listings.clone(), sandbox.clone(), folder.to_owned());
        // The spawned task keeps the lock if the caller leaves, since the agent goes on listing anyway.
        let listing = tokio::spawn(async move {
            let asked = Instant::now();
            let listed = match entries {
                Entries::All => sandbox.list(&folder).await,
                Entries::OutputFiles => sandbox.list_only(&folder, &OUTPUT_FILES).await,
            };
            let folder = listed.map(Arc::new).map_err(explain(&sandbox));
            if let Ok(folder) = &folder {
                listings.insert(key, (asked, folder.clone()));
            }
            *lock = Some(Answer { asked, folder: folder.clone() });
            folder
        });
        listing.await.map_err(|error| ErrorKind::Failed.error(error))?
    }

    fn lock_of(&self, key: &Key) -> Arc<FolderLock> {
        let mut locks = self.locks.lock().unwrap_or_else(PoisonError::into_inner);
        locks.retain(|_, lock| lock.strong_count() > 0);
        locks.get(key).and_then(Weak::upgrade).unwrap_or_else(|| {
            let lock = Arc::default();
            locks.insert(key.clone(), Arc::downgrade(&lock));
            lock
        })
    }
}

fn lifetime(entry_count: usize) -> Duration {
    LIFETIME_PER_ENTRY.saturating_mul(entry_count.try_into().unwrap_or(u32::MAX)).max(SHORTEST_LIFETIME)
}

pub fn entry_of(path: String, file: &FileInfo) -> Entry {
    Entry::new(path, file.mode, file.size, file.modified)
}
