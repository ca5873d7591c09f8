//! Lists and reads the files in a sandbox.

use std::collections::HashMap;
use std::hash::{BuildHasher, RandomState};
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use futures::stream::BoxStream;
use futures::{StreamExt, TryStreamExt, future, stream};
use moka::sync::Cache;

use super::protocol::{FilesQuery, Listing};
use super::{Access, AccessError, ErrorKind};
use crate::inspect::files::{Entry, Kind, MAX_ENTRIES, join, split};
use crate::mesos::http::HttpError;
use crate::mesos::sandbox::{FileInfo, Sandbox};
use crate::model::sandbox::OWN_FOLDER;

const FOLDER_LIFETIME: Duration = Duration::from_secs(10);
/// The API server ends a request after 60 s, so a listing or a part of a file ends before that.
pub const REQUEST_TIME: Duration = Duration::from_secs(40);

pub type Content = BoxStream<'static, Result<Bytes, AccessError>>;
type Folder = Arc<HashMap<Vec<u8>, Entry>>;

/// An agent cannot tell of one file alone, so each file of a large folder would otherwise cost a listing of it all.
pub struct FolderCache(Cache<String, Folder>);

impl FolderCache {
    pub fn new() -> Self {
        let weight = |_: &String, folder: &Folder| u32::try_from(folder.len()).unwrap_or(u32::MAX).saturating_add(1);
        Self(
            Cache::builder().time_to_live(FOLDER_LIFETIME).weigher(weight).max_capacity(2 * MAX_ENTRIES as u64).build(),
        )
    }
}

fn entry_of(path: String, file: &FileInfo) -> Entry {
    Entry::new(path, file.mode, file.size, file.modified)
}

fn explain(sandbox: &Sandbox) -> impl Fn(HttpError) -> AccessError + use<> {
    let address = sandbox.agent_address.clone();
    move |error| AccessError::of_agent(&address, &error)
}

pub fn too_many_entries() -> AccessError {
    ErrorKind::TooLarge
        .error(format!("it has over {MAX_ENTRIES} entries, or takes too long to list; name a folder within it"))
}

impl Access {
    /// The entry has an empty path.
    async fn stat(&self, sandbox: &Sandbox, path: &str, may_be_old: bool) -> Result<Entry, AccessError> {
        let (folder, name) = split(path);
        let key = sandbox.path_on_agent(folder);
        if may_be_old
            && let Some(entry) = self.folders.0.get(&key).and_then(|folder| folder.get(name.as_bytes()).cloned())
        {
            return Ok(entry);
        }
        let missing = || ErrorKind::NotFound.error("there is no such file or folder");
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
        self.folders.0.insert(key, entries.clone());
        entries.get(name.as_bytes()).cloned().ok_or_else(missing)
    }

    pub(super) async fn list_sandbox(
        &self,
        sandbox: &Sandbox,
        path: &str,
        is_recursive: bool,
    ) -> Result<Listing, AccessError> {
        let top = if path.is_empty() {
            Entry::new(String::new(), 0o040_755, 0, 0)
        } else {
            self.stat(sandbox, path, false).await?
        };
        let mut listing = Listing::default();
        if top.kind == Kind::File {
            // The agent has followed any link to list it, and checks where that leads only for a read.
            sandbox.read(path, u64::from(u32::MAX) << 16).await.map_err(explain(sandbox))?;
        }
        let is_folder = top.kind == Kind::Folder;
        listing.entries.push(top);
        if is_folder {
            let walked = tokio::time::timeout(REQUEST_TIME, walk(sandbox, path, is_recursive, &mut listing)).await;
            walked.map_err(|_| too_many_entries())??;
        }
        Ok(listing)
    }

    /// Yields the bytes from `query.offset` on, for as long as one request may take.
    pub(super) async fn read_sandbox_file(
        &self,
        sandbox: &Sandbox,
        path: &str,
        query: &FilesQuery,
    ) -> Result<Content, AccessError> {
        let is_first_part = query.offset == 0;
        let file = self.stat(sandbox, path, is_first_part).await?;
        // Opening a named pipe would hang the agent.
        if file.kind != Kind::File {
            return Err(ErrorKind::Invalid.error("it is not a plain file"));
        }
        if !is_first_part && file.modified != query.modified {
            return Err(ErrorKind::Failed.error("it has changed while it was being copied; copy it again"));
        }
        let mut content = if is_first_part {
            up_to(query.size, sandbox.download(path).await.map_err(explain(sandbox))?.boxed())
        } else {
            sandbox.read_range(path, query.offset..query.size).boxed()
        };
        // An error after the first bytes can only cut the answer short, so one that lasts has to show before them.
        let first = match content.try_next().await.map_err(explain(sandbox))? {
            None if query.offset < query.size => return Err(explain(sandbox)(HttpError::Shrunk)),
            first => first,
        };
        let rest = content.map_err(explain(sandbox)).take_until(tokio::time::sleep(REQUEST_TIME));
        Ok(stream::iter(first.map(Ok)).chain(rest).boxed())
    }
}

/// The file may have grown since it was listed.
fn up_to(
    size: u64,
    content: BoxStream<'static, Result<Bytes, HttpError>>,
) -> BoxStream<'static, Result<Bytes, HttpError>> {
    let cut = |left: &mut u64, chunk: Result<Bytes, HttpError>| {
        if *left == 0 {
            return future::ready(None);
        }
        future::ready(Some(chunk.map(|bytes| {
            let length = (bytes.len() as u64).min(*left);
            *left -= length;
            bytes.slice(..length as usize)
        })))
    };
    content.scan(size, cut).boxed()
}

/// A folder that is still to be listed.
struct Unlisted {
    /// Its position among the entries.
    position: usize,
    /// A hash of the listing of each folder above it.
    ancestors: Vec<u64>,
}

async fn walk(sandbox: &Sandbox, top: &str, is_recursive: bool, listing: &mut Listing) -> Result<(), AccessError> {
    let hasher = RandomState::new();
    let mut unlisted = vec![Unlisted { position: 0, ancestors: Vec::new() }];
    while let Some(Unlisted { position, mut ancestors }) = unlisted.pop() {
        let folder = listing.entries[position].path.clone();
        let files = match sandbox.list(&join(top, &folder)).await.map_err(explain(sandbox)) {
            Ok(files) => files,
            Err(error) if position > 0 && error.kind == ErrorKind::Refused => {
                listing.entries[position].kind = Kind::Link;
                continue;
            }
            Err(error) if position > 0 && error.kind == ErrorKind::NotFound => continue,
            Err(error) => return Err(error),
        };
        // The agent shows a link as what it leads to. A folder that lists just as one above it does is a link to that.
        let hash = hasher.hash_one(&files);
        if ancestors.contains(&hash) && !is_chain_of_folders(&files, ancestors.len()) {
            listing.entries[position].kind = Kind::Link;
            continue;
        }
        ancestors.push(hash);
        for file in &files {
            let Ok(name) = str::from_utf8(&file.name) else {
                let path = join(&folder, &String::from_utf8_lossy(&file.name));
                listing.problems.push(format!("{path} has a name that is not UTF-8"));
                continue;
            };
            let entry = entry_of(join(&folder, name), file);
            if join(top, &entry.path) == OWN_FOLDER {
                continue;
            }
            if is_recursive && entry.kind == Kind::Folder {
                unlisted.push(Unlisted { position: listing.entries.len(), ancestors: ancestors.clone() });
            }
            listing.entries.push(entry);
        }
        if listing.entries.len() > MAX_ENTRIES {
            return Err(too_many_entries());
        }
    }
    Ok(())
}

/// Real folders such as `0/0/0` list alike too, if they were made in the same second.
fn is_chain_of_folders(files: &[FileInfo], depth: usize) -> bool {
    const DEEPEST_CHAIN: usize = 8;
    depth < DEEPEST_CHAIN && files.iter().all(|file| Kind::of_mode(file.mode) == Kind::Folder)
}
