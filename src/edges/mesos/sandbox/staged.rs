//! Reads the files that an executor has staged for saving, as `contract/staging.rs` lays them out.

use std::collections::VecDeque;

use bytes::Bytes;
use futures::{Stream, stream};

use super::download::Download;
use super::{Folder, PlainFile, Sandbox};
use crate::mesos::http::HttpError;
use gpujob_contract::sandbox::OWN_FOLDER;
use gpujob_contract::staging::{
    FOLDER, LARGE_FILE_BYTES, MANIFEST_FILE, MAX_MANIFEST_BYTES, START_FILE, Start, large_file, pack_file,
};
use gpujob_contract::tree::Entry;

#[derive(Debug)]
pub enum StagedError {
    /// A later try may work.
    Agent(HttpError),
    /// The agent has answered that it lacks the sandbox or a staged file.
    Gone,
    /// No executor would leave such files. The text is a clause.
    Damaged(String),
}

impl From<HttpError> for StagedError {
    fn from(error: HttpError) -> Self {
        match error {
            HttpError::Shrunk => Self::Damaged("a file's size has changed".into()),
            HttpError::TooManyEntries => Self::Damaged("there are too many".into()),
            _ if error.is_bad_request() => Self::Damaged("a link leads out of the sandbox".into()),
            _ if error.is_not_found() => Self::Gone,
            _ => Self::Agent(error),
        }
    }
}

pub struct Started {
    pub start: Start,
    /// In Unix time.
    pub at: i64,
}

/// Gives `None` if the task has no such file, or if the file is not as an executor writes it.
pub async fn read_start(sandbox: &Sandbox) -> Result<Option<Started>, HttpError> {
    let Some(file) = sandbox.plain_files(OWN_FOLDER, &[START_FILE]).await?.pop() else { return Ok(None) };
    let Some(chunk) = file.first_chunk().await? else { return Ok(None) };
    Ok(serde_json::from_slice(&chunk.bytes).ok().map(|start| Started { start, at: file.modified }))
}

pub struct StagedFolder {
    sandbox: Sandbox,
    listed: Folder,
}

impl StagedFolder {
    /// The folder of a task that has staged nothing lists as empty, if the task's sandbox is still there.
    pub async fn list(sandbox: &Sandbox) -> Result<Self, StagedError> {
        let listed = match sandbox.list(FOLDER).await {
            Err(error) if error.is_removed_or_replaced() => {
                // List the sandbox too, because an agent gives the same answer when the whole sandbox is gone.
                sandbox.list_only("", &[OWN_FOLDER]).await?;
                Folder::default()
            }
            other => other?,
        };
        Ok(Self { sandbox: sandbox.clone(), listed })
    }

    pub fn total_bytes(&self) -> u64 {
        self.listed.files.iter().map(|file| file.size).fold(0, u64::saturating_add)
    }

    pub async fn manifest(&self) -> Result<Option<Vec<u8>>, StagedError> {
        if self.listed.find(MANIFEST_FILE).is_none() {
            return Ok(None);
        }
        let StagedFile { file, size } = self.file(MANIFEST_FILE)?;
        if size > MAX_MANIFEST_BYTES {
            return Err(StagedError::Damaged("their manifest is too large".into()));
        }
        Ok(Some(Download::start(&file, size).await?.take_exactly(size).await?))
    }

    /// Starts to download the pack of the manifest's `tree`th tree, and returns the listing at the pack's start.
    pub async fn open_pack(&self, tree: usize, listing_bytes: u64) -> Result<(Vec<u8>, Pack), StagedError> {
        let StagedFile { file, size } = self.file(&pack_file(tree))?;
        let content_bytes = size.checked_sub(listing_bytes).ok_or_else(|| wrong_size(&file))?;
        let mut download = Download::start(&file, size).await?;
        let listing = download.take_exactly(listing_bytes).await?;
        Ok((listing, Pack { tree, file, download, content_bytes }))
    }

    /// Yields exactly the bytes of the files in `entries`, or else an error. Every size is checked first.
    pub fn contents(
        &self,
        pack: Pack,
        entries: &[Entry],
    ) -> Result<impl Stream<Item = Result<Bytes, StagedError>> + use<>, StagedError> {
        let mut parts = VecDeque::new();
        let mut large_count = 0;
        let mut packed_bytes = 0;
        for size in entries.iter().map(Entry::size) {
            if size >= LARGE_FILE_BYTES {
                let large = self.file(&large_file(pack.tree, large_count))?;
                if large.size != size {
                    return Err(wrong_size(&large.file));
                }
                large_count += 1;
                parts.push_back(Part { large_file: Some(large.file), size });
                continue;
            }
            packed_bytes += size;
            match parts.back_mut() {
                Some(Part { large_file: None, size: earlier }) => *earlier += size,
                _ => parts.push_back(Part { large_file: None, size }),
            }
        }
        if packed_bytes != pack.content_bytes {
            return Err(wrong_size(&pack.file));
        }
        let reader = ContentReader { pack: pack.download, parts, large: None, left: 0 };
        Ok(stream::try_unfold(
            reader,
            |mut reader| async move { Ok(reader.next().await?.map(|bytes| (bytes, reader))) },
        ))
    }

    fn file(&self, path: &str) -> Result<StagedFile, StagedError> {
        let listed = self.listed.find(path).ok_or(StagedError::Gone)?;
        match self.sandbox.plain_file(path, listed) {
            Some(file) => Ok(StagedFile { file, size: listed.size }),
            None => Err(StagedError::Damaged(format!("{path} is not a plain file"))),
        }
    }
}

fn wrong_size(file: &PlainFile) -> StagedError {
    StagedError::Damaged(format!("{} has the wrong size", file.path()))
}

struct StagedFile {
    file: PlainFile,
    size: u64,
}

/// A pack whose listing has been read.
pub struct Pack {
    tree: usize,
    file: PlainFile,
    download: Download,
    content_bytes: u64,
}

/// One large file, or else a run of small files in the pack.
struct Part {
    large_file: Option<PlainFile>,
    size: u64,
}

struct ContentReader {
    pack: Download,
    parts: VecDeque<Part>,
    /// Set while the present part is a large file.
    large: Option<Download>,
    /// How many bytes of the present part are unread.
    left: u64,
}

impl ContentReader {
    async fn next(&mut self) -> Result<Option<Bytes>, HttpError> {
        while self.left == 0 {
            self.large = None;
            let Some(Part { large_file, size }) = self.parts.pop_front() else { return Ok(None) };
            if let Some(file) = large_file {
                self.large = Some(Download::start(&file, size).await?);
            }
            self.left = size;
        }
        let bytes = self.large.as_mut().unwrap_or(&mut self.pack).take_some(self.left).await?;
        self.left -= bytes.len() as u64;
        Ok(Some(bytes))
    }
}
