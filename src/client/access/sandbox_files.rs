//! Lists and reads the files in a sandbox.

use std::collections::BTreeSet;
use std::hash::{BuildHasher, RandomState};
use std::sync::Arc;
use std::time::Duration;

use bytes::{Buf, Bytes};
use futures::stream::BoxStream;
use futures::{StreamExt, TryStreamExt, stream};
use tokio::time::{Instant, sleep_until, timeout};

use super::context::Access;
use super::error::{AccessError, AccessResult, ErrorKind, explain, too_many_entries};
use super::folder_cache::{FolderCache, entry_of};
use super::frames::{self, Frame};
use super::protocol::{FilesQuery, ListedFile, Listing, MAX_SMALL_FILE_BYTES};
use gpujob_core::inspect::files::{Entry, Kind, MAX_ENTRIES, join};
use gpujob_core::model::sandbox::OWN_FOLDER;
use gpujob_edges::mesos::sandbox::{FileInfo, PlainFile, Sandbox};

/// A listing or a part of a file must end before the API server cuts the request off at 60 s.
pub const REQUEST_TIME: Duration = Duration::from_secs(40);

/// Two folders with equal listings count as a link loop only if the path between them can be repeated this many more
/// times, since real folders can have equal listings too.
const LOOP_REPEATS: usize = 16;
/// Bounds the memory of one listing.
const MAX_PATH_BYTES: usize = 8 << 20;
const SMALL_FILES_AT_ONCE: usize = 8;
/// Reading in chunks costs an agent about this many times as much as a download of the same bytes.
const COST_OF_CHUNKS: u64 = 5;
/// A download that has to pass over a file's start is given up if that would take longer than `LONGEST_SKIP`, as judged
/// after `SKIP_TRIAL`.
const LONGEST_SKIP: Duration = Duration::from_secs(20);
const SKIP_TRIAL: Duration = Duration::from_secs(1);

pub struct FilePart {
    /// In a read from offset 0, this may differ from the listed size if the file was replaced.
    pub file_size: u64,
    pub content: Content,
}

pub type Content = BoxStream<'static, AccessResult<Bytes>>;

impl Access {
    pub(super) async fn list_sandbox(
        &self,
        sandbox: &Sandbox,
        path: &str,
        is_recursive: bool,
    ) -> AccessResult<Listing> {
        let top = if path.is_empty() {
            Entry::new(String::new(), 0o040_755, 0, 0)
        } else {
            entry_of(String::new(), &self.folders.stat(sandbox, path, false).await?)
        };
        let mut listing = Listing::default();
        let is_folder = top.kind == Kind::Folder;
        if !is_folder {
            check_within_sandbox(sandbox, path).await?;
        }
        listing.entries.push(top);
        if is_folder {
            let walked = timeout(REQUEST_TIME, walk(&self.folders, sandbox, path, is_recursive, &mut listing)).await;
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
    ) -> AccessResult<FilePart> {
        let deadline = Instant::now() + REQUEST_TIME;
        let opened = async {
            let FilePart { file_size, content } = self.open_sandbox_file(sandbox, path, query).await?;
            Ok(FilePart { file_size, content: begin_answer(content, deadline).await? })
        };
        match opened.await {
            Err(error) => Err(self.folders.clarify(sandbox, error).await),
            part => part,
        }
    }

    /// Each file's `entry` is its path in the sandbox.
    pub(super) async fn read_small_files(&self, sandbox: &Sandbox, files: &[ListedFile]) -> AccessResult<Content> {
        let reads = Vec::from_iter(files.iter().map(|file| self.read_small_file(sandbox, file)));
        frames::answer(stream::iter(reads).buffered(SMALL_FILES_AT_ONCE)).await
    }

    /// A lasting error is not reported here. The caller then reads the file by itself, and gets the error's message.
    async fn read_small_file(&self, sandbox: &Sandbox, file: &ListedFile) -> AccessResult<Frame> {
        let read = async {
            let query = FilesQuery { size: file.size, modified: file.modified, ..FilesQuery::default() };
            let part = self.open_sandbox_file(sandbox, &file.entry, &query).await?;
            if part.file_size > MAX_SMALL_FILE_BYTES {
                return Ok(Frame::NotRead);
            }
            let bytes: Vec<u8> = part.content.map_ok(Vec::from).try_concat().await?;
            AccessResult::Ok(Frame::File(bytes.into()))
        };
        match timeout(frames::READ_TIME, read).await {
            Ok(Err(error)) if error.is_passing() => Err(error),
            Ok(Ok(frame)) => Ok(frame),
            Ok(Err(_)) | Err(_) => Ok(Frame::NotRead),
        }
    }

    async fn open_sandbox_file(&self, sandbox: &Sandbox, path: &str, query: &FilesQuery) -> AccessResult<FilePart> {
        // A download has the file's name in a header, where a control character would garble the answer.
        let can_download = !path.contains(char::is_control);
        let is_download = can_download && query.offset == 0;
        let listed = self.folders.stat(sandbox, path, is_download).await?;
        if !is_download || !listed.is_plain() {
            check_within_sandbox(sandbox, path).await?;
        }
        let file =
            sandbox.plain_file(path, &listed).ok_or_else(|| ErrorKind::Invalid.error("it is not a plain file"))?;
        if is_download {
            // A download reads one open file, so it is whole even if the file was replaced after the listing.
            let (file_size, content) = file.download().await.map_err(explain(sandbox))?;
            return Ok(FilePart { file_size, content: content.map_err(explain(sandbox)).boxed() });
        }
        check_unchanged(&listed, query)?;
        let downloaded = if can_download { download_rest(sandbox, &file, query).await? } else { None };
        let chunks =
            downloaded.unwrap_or_else(|| file.read_range(query.offset..query.size).map_err(explain(sandbox)).boxed());
        Ok(FilePart { file_size: query.size, content: self.checked_at_end(chunks, sandbox, &file, query) })
    }

    /// Yields the last chunk only if the file is still unchanged. Each read opens the file by name, so a file that is
    /// replaced meanwhile would give a mix of two versions.
    fn checked_at_end(&self, chunks: Content, sandbox: &Sandbox, file: &PlainFile, query: &FilesQuery) -> Content {
        let mut left = query.size.saturating_sub(query.offset);
        let source = Arc::new((self.folders.clone(), sandbox.clone(), file.path().to_owned(), query.clone()));
        let check_at_end = move |bytes: Bytes| {
            left = left.saturating_sub(bytes.len() as u64);
            let source = source.clone();
            async move {
                let (folders, sandbox, path, query) = &*source;
                if left == 0 {
                    check_unchanged(&folders.stat(sandbox, path, false).await?, query)?;
                }
                Ok(bytes)
            }
        };
        chunks.and_then(check_at_end).boxed()
    }
}

/// Reads the first chunk before answering, since a later error cuts the answer short and loses its message.
pub async fn begin_answer(mut content: Content, deadline: Instant) -> AccessResult<Content> {
    let first = content.try_next().await?;
    Ok(stream::iter(first.map(Ok)).chain(content.take_until(sleep_until(deadline))).boxed())
}

/// An agent downloads only whole files, so this drops the bytes before `query.offset`. Gives `None` if reading the rest
/// in chunks is cheaper, or if dropping takes too long.
async fn download_rest(sandbox: &Sandbox, file: &PlainFile, query: &FilesQuery) -> AccessResult<Option<Content>> {
    if query.size.saturating_sub(query.offset).saturating_mul(COST_OF_CHUNKS) <= query.size {
        return Ok(None);
    }
    let (file_size, content) = file.download().await.map_err(explain(sandbox))?;
    if file_size != query.size {
        return Err(has_changed());
    }
    let mut content = content.map_err(explain(sandbox)).boxed();
    let start = Instant::now();
    let mut dropped = 0;
    while let Ok(next) = timeout(LONGEST_SKIP.saturating_sub(start.elapsed()), content.try_next()).await {
        let mut bytes = next?.ok_or_else(has_changed)?;
        if dropped + bytes.len() as u64 > query.offset {
            bytes.advance((query.offset - dropped) as usize);
            return Ok(Some(stream::iter([Ok(bytes)]).chain(content).boxed()));
        }
        dropped += bytes.len() as u64;
        let time_allowed = LONGEST_SKIP.mul_f64(dropped as f64 / query.offset.max(1) as f64);
        if start.elapsed() > SKIP_TRIAL.max(time_allowed) {
            break;
        }
    }
    Ok(None)
}

fn has_changed() -> AccessError {
    ErrorKind::Failed.error("it has changed while it was being copied; copy it again")
}

/// Listing the parent folder is no such check: it describes a link's target even outside the sandbox. The agent checks
/// only the very path that it is asked about.
async fn check_within_sandbox(sandbox: &Sandbox, path: &str) -> AccessResult<()> {
    sandbox.list_only(path, &[""]).await.map(drop).map_err(explain(sandbox))
}

fn check_unchanged(file: &FileInfo, listed: &FilesQuery) -> AccessResult<()> {
    if (file.size, file.modified) != (listed.size, listed.modified) {
        return Err(has_changed());
    }
    Ok(())
}

fn link_that_leaves(path: String) -> Entry {
    Entry::new(path, 0o120_000, 0, 0)
}

struct Unlisted {
    /// The folder's position in the listing's entries.
    position: usize,
    /// From the top down.
    ancestors: Arc<[Ancestor]>,
}

#[derive(Clone)]
struct Ancestor {
    position: usize,
    listing_hash: u64,
}

async fn walk(
    folders: &FolderCache,
    sandbox: &Sandbox,
    top: &str,
    is_recursive: bool,
    listing: &mut Listing,
) -> AccessResult<()> {
    let hasher = RandomState::new();
    let mut path_bytes = 0;
    let mut owners_within = BTreeSet::new();
    let mut unlisted = vec![Unlisted { position: 0, ancestors: Arc::new([]) }];
    while let Some(Unlisted { position, ancestors }) = unlisted.pop() {
        let folder = listing.entries[position].path.clone();
        let listed = match folders.list(sandbox, &join(top, &folder)).await {
            Ok(listed) => listed,
            Err(error) if position > 0 && error.kind == ErrorKind::Refused => {
                listing.entries[position] = link_that_leaves(folder);
                continue;
            }
            Err(error) if position > 0 && error.kind == ErrorKind::NotFound => continue,
            Err(error) => return Err(error),
        };
        // Detect loops: the agent shows a link as its target, so a link to a parent would be walked for ever.
        let listing_hash = hasher.hash_one(&listed.files);
        if let Some(alike) = ancestors.iter().rfind(|ancestor| ancestor.listing_hash == listing_hash) {
            let way_down = folder[listing.entries[alike.position].path.len()..].trim_start_matches('/');
            let far_below = join(&join(top, &folder), &[way_down; LOOP_REPEATS].join("/"));
            match check_within_sandbox(sandbox, &far_below).await {
                Ok(()) => {
                    listing.entries[position].kind = Kind::Link;
                    continue;
                }
                Err(error) if error.is_passing() => return Err(error),
                Err(_) => {}
            }
        }
        let ancestors: Arc<[Ancestor]> = [&ancestors[..], &[Ancestor { position, listing_hash }]].concat().into();
        for file in &listed.files {
            let mut entry = entry_of(join(&folder, &String::from_utf8_lossy(&file.name)), file);
            path_bytes += entry.path.len();
            if listing.entries.len() >= MAX_ENTRIES || path_bytes > MAX_PATH_BYTES {
                return Err(too_many_entries());
            }
            if str::from_utf8(&file.name).is_err() {
                listing.add_problem(format!("{} has a name that is not UTF-8", entry.path));
            } else if join(top, &entry.path) != OWN_FOLDER {
                // A link must not reveal the size and time of a file outside the sandbox. A step cannot make a file
                // that another user owns, so checking one file for each owner finds the links to other users' files.
                if !owners_within.contains(&file.owner) {
                    match check_within_sandbox(sandbox, &join(top, &entry.path)).await {
                        Ok(()) => drop(owners_within.insert(file.owner)),
                        Err(error) if error.kind == ErrorKind::Refused => entry = link_that_leaves(entry.path),
                        Err(error) if error.kind == ErrorKind::NotFound => continue,
                        Err(error) => return Err(error),
                    }
                }
                if is_recursive && entry.kind == Kind::Folder {
                    unlisted.push(Unlisted { position: listing.entries.len(), ancestors: ancestors.clone() });
                }
                listing.entries.push(entry);
            }
        }
    }
    Ok(())
}
