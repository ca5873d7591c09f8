//! Reads a task's files from its agent.
//!
//! Only a `PlainFile` can be read, and only a listing gives one. An agent opens whatever it is asked to read, and a
//! named pipe would hang its file service until the agent restarts.

pub mod activity;
mod download;
pub mod gpus;
mod listing;
pub mod outputs;
pub mod search;
pub mod staged;
pub mod tails;

use std::ops::Range;
use std::time::Duration;

use bytes::Bytes;
use futures::{Stream, StreamExt, TryStreamExt, stream};
use reqwest::Url;

use self::listing::Decoder;
pub use self::listing::FileInfo;
use super::http::{Http, HttpError, in_time};
use super::protocol::wire::{self, agent_call};
use gpujob_core::model::task::SandboxAddress;

const TIMEOUT: Duration = Duration::from_secs(10);
/// A busy agent takes longer than `TIMEOUT` to list 100,000 files.
const LISTING_TIMEOUT: Duration = Duration::from_secs(30);
/// An agent returns at most this much in one read.
pub const CHUNK_BYTES: u64 = 64 * 1024;
const READS_AT_ONCE: usize = 8;
/// Room for 100,000 names of 100 bytes.
const MAX_LISTING_BYTES: usize = 16 << 20;

/// `scheme` must be the master's, because offers say `http` even under TLS.
pub fn agent_api(scheme: &str, address: &str) -> Result<Url, HttpError> {
    Url::parse(&format!("{scheme}://{address}/api/v1")).map_err(|_| HttpError::Malformed)
}

/// Paths are relative to the sandbox. The agent follows links, except out of the sandbox.
#[derive(Clone)]
pub struct Sandbox {
    http: Http,
    api: Url,
    root: String,
    pub agent_address: String,
}

pub struct Chunk {
    pub bytes: Bytes,
    pub file_size: u64,
}

/// A file that a listing has shown to be neither a pipe, a device nor a folder.
#[derive(Clone)]
pub struct PlainFile {
    sandbox: Sandbox,
    path: String,
    /// In Unix time, as of the listing.
    pub modified: i64,
}

/// The entries of a folder that were asked for, in the order of their names.
#[derive(Default)]
pub struct Folder {
    pub files: Vec<FileInfo>,
    /// Counts all entries, including those that were not asked for.
    pub entry_count: usize,
    /// About how much memory `files` takes.
    pub bytes: usize,
}

impl Folder {
    /// Only the last part of `path` counts.
    pub fn find(&self, path: &str) -> Option<&FileInfo> {
        let name = file_name(path).as_bytes();
        self.files.get(self.files.binary_search_by(|file| (*file.name).cmp(name)).ok()?)
    }
}

fn file_name(path: &str) -> &str {
    path.rsplit('/').next().unwrap_or_default()
}

impl Sandbox {
    pub fn new(http: &Http, scheme: &str, address: &SandboxAddress) -> Result<Self, HttpError> {
        let SandboxAddress { agent_address, framework_id, task_id } = address;
        if framework_id.contains('/') || task_id.contains('/') {
            return Err(HttpError::Malformed);
        }
        Ok(Self {
            http: http.clone(),
            api: agent_api(scheme, agent_address)?,
            root: format!("/frameworks/{framework_id}/executors/{task_id}/runs/latest"),
            agent_address: agent_address.clone(),
        })
    }

    pub fn path_on_agent(&self, path: &str) -> String {
        format!("{}/{path}", self.root)
    }

    /// `listed` is what a listing has said of `path`.
    pub fn plain_file(&self, path: &str, listed: &FileInfo) -> Option<PlainFile> {
        listed.is_plain().then(|| PlainFile { sandbox: self.clone(), path: path.into(), modified: listed.modified })
    }

    /// Anything but a folder lists as empty, and is not opened.
    pub async fn list(&self, folder: &str) -> Result<Folder, HttpError> {
        self.list_where(folder, |_| true).await
    }

    /// Keeps only the entries that the last parts of `paths` name, and so works for a folder of any size.
    pub async fn list_only(&self, folder: &str, paths: &[impl AsRef<str>]) -> Result<Folder, HttpError> {
        let names: Vec<&[u8]> = paths.iter().map(|path| file_name(path.as_ref()).as_bytes()).collect();
        self.list_where(folder, |file| names.contains(&&*file.name)).await
    }

    /// Like `list_only`, but a folder that the task has removed or replaced with a link lists as empty.
    pub async fn list_only_if_there(&self, folder: &str, paths: &[impl AsRef<str>]) -> Result<Folder, HttpError> {
        match self.list_only(folder, paths).await {
            Err(error) if error.is_removed_or_replaced() => Ok(Folder::default()),
            other => other,
        }
    }

    async fn list_where(&self, path: &str, is_wanted: impl Fn(&FileInfo) -> bool) -> Result<Folder, HttpError> {
        let list_files = Some(agent_call::ListFiles { path: self.path_on_agent(path) });
        let call = wire::AgentCall { list_files, ..agent_call::Kind::ListFiles.call() };
        let request = self.http.post(self.api.clone(), &call)?.timeout(LISTING_TIMEOUT);
        let mut response = self.http.send_call(request).await?;
        let mut decoder = Decoder::default();
        let mut folder = Folder::default();
        while let Some(chunk) = response.chunk().await? {
            decoder.push(&chunk);
            while let Some(file) = decoder.pop()? {
                folder.entry_count += 1;
                if is_wanted(&file) {
                    folder.bytes += size_of::<FileInfo>() + file.name.len();
                    folder.files.push(file);
                }
            }
            if folder.bytes > MAX_LISTING_BYTES {
                return Err(HttpError::TooManyEntries);
            }
        }
        decoder.finish()?;
        folder.files.sort_unstable_by(|one, other| one.name.cmp(&other.name));
        folder.files.shrink_to_fit();
        Ok(folder)
    }

    /// Returns the plain files among `paths`, which are all in `folder`. Returns none if the sandbox is gone.
    pub async fn plain_files(&self, folder: &str, paths: &[&str]) -> Result<Vec<PlainFile>, HttpError> {
        let listed = self.list_only_if_there(folder, paths).await?;
        Ok(paths.iter().filter_map(|path| self.plain_file(path, listed.find(path)?)).collect())
    }
}

impl PlainFile {
    pub fn path(&self) -> &str {
        &self.path
    }

    /// Reads through the operator API, since `/files/read` answers in JSON and mangles what is not text.
    pub async fn read(&self, offset: u64) -> Result<Chunk, HttpError> {
        let Sandbox { http, api, .. } = &self.sandbox;
        let path = self.sandbox.path_on_agent(&self.path);
        let read_file = Some(agent_call::ReadFile { path, offset, length: CHUNK_BYTES });
        let call = wire::AgentCall { read_file, ..agent_call::Kind::ReadFile.call() };
        let reply: wire::AgentReply = http.call_operator(api.clone(), &call, TIMEOUT, 2 * CHUNK_BYTES as usize).await?;
        let file = reply.file.ok_or(HttpError::Malformed)?;
        Ok(Chunk { bytes: file.data.into(), file_size: file.size })
    }

    /// Gives `None` for a link that leaves the sandbox, and for a file that has gone since it was listed.
    pub async fn first_chunk(&self) -> Result<Option<Chunk>, HttpError> {
        match self.read(0).await {
            Err(error) if error.is_removed_or_replaced() => Ok(None),
            other => other.map(Some),
        }
    }

    /// Yields exactly the bytes of the range, or else an error.
    pub fn read_range(&self, range: Range<u64>) -> impl Stream<Item = Result<Bytes, HttpError>> + use<> {
        let (file, end) = (self.clone(), range.end);
        let read = move |offset: u64| {
            let file = file.clone();
            async move {
                let length = (end - offset).min(CHUNK_BYTES) as usize;
                let bytes = file.read(offset).await?.bytes;
                if bytes.len() < length { Err(HttpError::Shrunk) } else { Ok(bytes.slice(..length)) }
            }
        };
        stream::iter(range.step_by(CHUNK_BYTES as usize)).map(read).buffered(READS_AT_ONCE)
    }

    /// Returns the file's size and its bytes. This is faster than `read_range`, but works only for a whole file.
    pub async fn download(&self) -> Result<(u64, impl Stream<Item = Result<Bytes, HttpError>> + use<>), HttpError> {
        let Sandbox { http, api, .. } = &self.sandbox;
        let mut url = api.join("/files/download").map_err(|_| HttpError::Malformed)?;
        url.query_pairs_mut().append_pair("path", &self.sandbox.path_on_agent(&self.path));
        let response = in_time(TIMEOUT, http.get(url)?.send()).await?;
        let response = match http.check_status(response).await {
            // Ask the operator API whether the file is missing, since a restarting agent answers every download with
            // 404.
            Err(error) if error.is_not_found() => {
                self.sandbox.list(&self.path).await?;
                return Err(HttpError::Transport("it has only just found that file".into()));
            }
            other => other?,
        };
        Ok((response.content_length().ok_or(HttpError::Malformed)?, response.bytes_stream().err_into()))
    }
}
