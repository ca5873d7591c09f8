//! Finds and reads the recent files in a task's working directory, one request for each folder and each file.

use std::collections::VecDeque;
use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};

use bytes::Bytes;
use futures::{Stream, StreamExt, TryStreamExt, stream};

use super::download::Download;
use super::{FileInfo, PlainFile, READS_AT_ONCE, Sandbox};
use crate::mesos::http::HttpError;
use gpujob_contract::sandbox::{BYTECODE_FOLDER, OWN_FOLDER, OWN_NAME_PREFIX, WORK_FOLDER};
use gpujob_core::model::sandbox::FoundFile;

/// The search goes level by level, so these limits cut off the deepest files.
const MAX_FOLDERS: usize = 5000;
const MAX_ENTRIES: usize = 200_000;
const MAX_FILES: usize = 20_000;
const MAX_PATH_BYTES: usize = 1024;
const OWNER_MAY_EXECUTE: u32 = 0o100;

#[derive(Default)]
pub struct Search {
    pub files: Vec<FoundFile>,
    /// A limit has struck, or a name is not in UTF-8.
    pub has_skipped: bool,
}

struct Unlisted {
    /// Empty, or else ends with a slash.
    path: String,
    /// A hash of the listing of each folder that leads to this one.
    ancestors: Vec<u64>,
}

/// Finds the plain files in `WORK_FOLDER` that were last modified in or after the second `since`.
pub async fn modified_since(sandbox: &Sandbox, since: i64) -> Result<Search, HttpError> {
    let mut search = Search::default();
    let mut unlisted = VecDeque::from([Unlisted { path: String::new(), ancestors: Vec::new() }]);
    let mut folder_count = 1;
    let mut entry_count = 0;
    while let Some(Unlisted { path: folder, mut ancestors }) = unlisted.pop_front() {
        if entry_count > MAX_ENTRIES {
            search.has_skipped = true;
            break;
        }
        let listed = match sandbox.list(format!("{WORK_FOLDER}/{folder}").trim_end_matches('/')).await {
            Err(error) if error.is_removed_or_replaced() => continue,
            Err(HttpError::TooManyEntries) => {
                search.has_skipped = true;
                entry_count += MAX_ENTRIES / 2;
                continue;
            }
            other => other?,
        };
        entry_count += listed.entry_count;
        // An agent follows links without saying so. A link back to an ancestor shows as a listing that repeats, and a
        // link to the sandbox shows by the executor's folder there.
        let hash = BuildHasherDefault::<DefaultHasher>::default().hash_one(&listed.files);
        if ancestors.contains(&hash) || (!folder.is_empty() && listed.find(OWN_FOLDER).is_some()) {
            continue;
        }
        ancestors.push(hash);
        for file in listed.files.iter().filter(|file| is_wanted(file, since)) {
            let has_room = if file.is_folder() { folder_count < MAX_FOLDERS } else { search.files.len() < MAX_FILES };
            let path = match str::from_utf8(&file.name) {
                Ok(name) if has_room && folder.len() + name.len() <= MAX_PATH_BYTES => format!("{folder}{name}"),
                _ => {
                    search.has_skipped = true;
                    continue;
                }
            };
            if file.is_folder() {
                folder_count += 1;
                unlisted.push_back(Unlisted { path: path + "/", ancestors: ancestors.clone() });
            } else {
                let is_executable = file.mode & OWNER_MAY_EXECUTE != 0;
                search.files.push(FoundFile { path, size: file.size, modified: file.modified, is_executable });
            }
        }
    }
    Ok(search)
}

/// Ignores the names that the executor ignores when it stages changes.
fn is_wanted(file: &FileInfo, since: i64) -> bool {
    let is_ignored = *file.name == *BYTECODE_FOLDER.as_bytes() || file.name.starts_with(OWN_NAME_PREFIX.as_bytes());
    !is_ignored && (file.is_folder() || (file.is_plain() && file.modified >= since))
}

/// `found` must come from `modified_since`, which has seen that the file is plain.
fn plain_file(sandbox: &Sandbox, found: &FoundFile) -> PlainFile {
    PlainFile { sandbox: sandbox.clone(), path: format!("{WORK_FOLDER}/{}", found.path), modified: found.modified }
}

/// Drops each file that is really a link out of the sandbox. An agent lists such a link as a file, and refuses to read it.
pub async fn keep_readable(sandbox: &Sandbox, files: Vec<FoundFile>) -> Result<Vec<FoundFile>, HttpError> {
    let probe = async |found: FoundFile| match plain_file(sandbox, &found).read(found.size).await {
        Err(error) if error.is_bad_request() => Ok(None),
        other => other.map(|_| Some(found)),
    };
    let probed: Vec<_> = stream::iter(files).map(probe).buffered(READS_AT_ONCE).try_collect().await?;
    Ok(probed.into_iter().flatten().collect())
}

/// Yields exactly the bytes of the files, or else an error.
pub fn contents(sandbox: Sandbox, files: Vec<FoundFile>) -> impl Stream<Item = Result<Bytes, HttpError>> {
    let start = move |found: FoundFile| {
        let file = plain_file(&sandbox, &found);
        async move { Download::start(&file, found.size).await.map(Download::into_stream) }
    };
    stream::iter(files.into_iter().filter(|file| file.size > 0)).then(start).try_flatten()
}
