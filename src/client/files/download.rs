//! Reads one listed file, and goes on from the same byte after an outage.

use std::time::{Duration, Instant};

use bytes::Bytes;
use futures::TryStreamExt;
use tokio::time::{sleep, timeout};

use crate::access::protocol::{FilesAction, FilesQuery};
use crate::access::{AccessResult, Content, ErrorKind};
use crate::connect::{Gateway, RETRY_PAUSE, TRANSFER_PATIENCE};
use crate::events::Outage;
use gpujob_core::inspect::files::Entry;

const STALL_TIMEOUT: Duration = Duration::from_secs(30);

pub struct Download {
    pub job: String,
    /// `query.offset` is the next byte to read.
    pub query: FilesQuery,
    /// The response being read. The server ends each response after a while, so a long file takes several.
    answer: Option<Content>,
}

impl Download {
    /// `source` is the `Listing::source` of the listing that has the file.
    pub fn new(job: &str, source: &FilesQuery, file: &Entry, offset: u64) -> Self {
        let (entry, size, modified) = (file.path.clone(), file.size, file.modified);
        let query = FilesQuery { action: FilesAction::Read, entry, size, modified, offset, ..source.clone() };
        Self { job: job.into(), query, answer: None }
    }

    pub async fn next_bytes(&mut self, gateway: &Gateway, outage: &Outage) -> AccessResult<Option<Bytes>> {
        let start = Instant::now();
        while self.query.offset < self.query.size {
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
                Err(error) if error.is_passing() && start.elapsed() < TRANSFER_PATIENCE => {
                    outage.report(&gateway.kubernetes.events, error);
                    sleep(RETRY_PAUSE).await;
                }
                Err(error) => return Err(error),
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
        match timeout(STALL_TIMEOUT, answer.try_next()).await {
            Ok(Ok(None)) if is_new && self.query.size > 0 => Err(ErrorKind::Failed.error("the answer has no bytes")),
            Ok(read) => read,
            Err(_) => Err(ErrorKind::Outage.error("nothing arrives any more")),
        }
    }
}
