//! Reads one listed file, or one batch of frames, and goes on after an outage.

use std::time::{Duration, Instant};

use bytes::Bytes;
use futures::TryStreamExt;
use tokio::time::{sleep, timeout};

use crate::access::frames::{self, Frame};
use crate::access::protocol::{Batch, FilesAction, FilesQuery};
use crate::access::{AccessError, AccessResult, Content, ErrorKind};
use crate::connect::{Gateway, RETRY_PAUSE, TRANSFER_PATIENCE};
use crate::events::Outage;
use gpujob_core::inspect::files::Entry;

const STALL_TIMEOUT: Duration = Duration::from_secs(30);

/// Decides whether one request is repeated.
pub struct Patience<'a> {
    gateway: &'a Gateway,
    outage: &'a Outage,
    start: Instant,
}

impl<'a> Patience<'a> {
    pub fn new(gateway: &'a Gateway, outage: &'a Outage) -> Self {
        Self { gateway, outage, start: Instant::now() }
    }

    /// Pauses if the error may pass, and otherwise returns the error.
    pub async fn wait_out(&self, error: AccessError) -> AccessResult<()> {
        if !error.is_passing() || self.start.elapsed() >= TRANSFER_PATIENCE {
            return Err(error);
        }
        self.outage.report(&self.gateway.kubernetes.events, error);
        sleep(RETRY_PAUSE).await;
        Ok(())
    }
}

pub async fn next_chunk(answer: &mut Content) -> AccessResult<Option<Bytes>> {
    timeout(STALL_TIMEOUT, answer.try_next()).await.map_err(|_| ErrorKind::Outage.error("nothing arrives any more"))?
}

/// Returns the frames for the first things in a batch of `count`, and for at least one.
pub async fn read_frames(
    gateway: &Gateway,
    job: &str,
    batch: &Batch,
    count: usize,
    outage: &Outage,
) -> AccessResult<Vec<Frame>> {
    let patience = Patience::new(gateway, outage);
    let answer = loop {
        match read_whole_answer(gateway, job, batch).await {
            Ok(answer) => break answer,
            Err(error) => patience.wait_out(error).await?,
        }
    };
    outage.end();
    let frames = frames::decode(answer.into()).filter(|frames| (1..=count).contains(&frames.len()));
    frames.ok_or_else(|| ErrorKind::Failed.error("the answer does not fit the request"))
}

async fn read_whole_answer(gateway: &Gateway, job: &str, batch: &Batch) -> AccessResult<Vec<u8>> {
    let mut answer = gateway.read_batch(job, batch).await?;
    let mut bytes = Vec::new();
    while let Some(chunk) = next_chunk(&mut answer).await? {
        bytes.extend_from_slice(&chunk);
    }
    Ok(bytes)
}

pub struct Download {
    pub job: String,
    /// `query.offset` is the next byte to read.
    pub query: FilesQuery,
    /// The response being read. The server ends each response after a while, so a long file takes several.
    answer: Option<Content>,
}

impl Download {
    /// `source` is the `Listing::source` of the listing that has the file.
    pub fn new(job: &str, source: &FilesQuery, listed_path: &str, file: &Entry, offset: u64) -> Self {
        let (entry, size, modified) = (listed_path.into(), file.size, file.modified);
        let query = FilesQuery { action: FilesAction::Read, entry, size, modified, offset, ..source.clone() };
        Self { job: job.into(), query, answer: None }
    }

    /// The size of the reader's pack comes with the first answer.
    pub fn of_pack(job: &str, source: &FilesQuery, offset: u64) -> Self {
        let query = FilesQuery { action: FilesAction::Read, pack: true, size: u64::MAX, offset, ..source.clone() };
        Self { job: job.into(), query, answer: None }
    }

    pub async fn next_bytes(&mut self, gateway: &Gateway, outage: &Outage) -> AccessResult<Option<Bytes>> {
        let patience = Patience::new(gateway, outage);
        while self.query.offset < self.query.size {
            let is_under_way = self.answer.is_some();
            match self.read_answer(gateway).await {
                Ok(Some(bytes)) if bytes.len() as u64 > self.query.size.saturating_sub(self.query.offset) => {
                    return Err(ErrorKind::Failed.error("the answer is longer than the file"));
                }
                Ok(Some(bytes)) => {
                    outage.end();
                    self.query.offset += bytes.len() as u64;
                    return Ok(Some(bytes));
                }
                Ok(None) => {}
                // Only the start of an answer tells a missing file from a missing sandbox.
                Err(error) if is_under_way && error.kind == ErrorKind::NotFound => {}
                Err(error) => patience.wait_out(error).await?,
            }
            self.answer = None;
        }
        Ok(None)
    }

    /// Asks for a new answer if there is none. Returns `None` at the end of the answer.
    async fn read_answer(&mut self, gateway: &Gateway) -> AccessResult<Option<Bytes>> {
        let is_new = self.answer.is_none();
        let answer = match &mut self.answer {
            Some(answer) => answer,
            none => {
                let part = gateway.read_file(&self.job, &self.query).await?;
                // A running step may have replaced the file since it was listed. The download is then of the new file.
                self.query.size = part.file_size;
                none.insert(part.content)
            }
        };
        match next_chunk(answer).await? {
            None if is_new && self.query.size > 0 => Err(ErrorKind::Failed.error("the answer has no bytes")),
            chunk => Ok(chunk),
        }
    }
}
