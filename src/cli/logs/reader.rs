//! Reads one file of a sandbox, byte for byte, as it grows.

use std::time::Duration;

use super::source::Source;
use crate::mesos::http::{Http, HttpError};
use crate::mesos::sandbox::{CHUNK_BYTES, Chunk, OutputFile, agent_api};

const TIMEOUT: Duration = Duration::from_secs(10);

pub struct Reader<'a> {
    file: OutputFile<'a>,
    offset: u64,
    /// How many lines before the end to start, until that place has been found.
    tail: Option<usize>,
}

impl<'a> Reader<'a> {
    pub fn new(
        http: &'a Http,
        scheme: &str,
        source: &Source,
        name: &str,
        tail: Option<usize>,
    ) -> Result<Self, HttpError> {
        let file =
            OutputFile::new(http, agent_api(scheme, &source.address)?, &source.framework_id, &source.task_id, name);
        Ok(Self { file, offset: 0, tail })
    }

    /// Hands on what the file has gained. The outer error is in writing, and the inner one in reading.
    pub async fn read_to_end(
        &mut self,
        mut write: impl FnMut(&[u8]) -> anyhow::Result<()>,
    ) -> anyhow::Result<Result<(), HttpError>> {
        let mut end = None;
        while end.is_none_or(|end| self.offset < end) {
            match self.next_chunk().await {
                Err(error) => return Ok(Err(error)),
                Ok((bytes, _)) if bytes.is_empty() => break,
                Ok((bytes, size)) => {
                    write(&bytes)?;
                    // A task that writes faster than this reads must not keep it here for ever.
                    end.get_or_insert(size);
                }
            }
        }
        Ok(Ok(()))
    }

    /// The file's first bytes, without moving on.
    pub async fn peek(&self) -> Result<Chunk, HttpError> {
        self.file.read(0, TIMEOUT).await
    }

    async fn next_chunk(&mut self) -> Result<(Vec<u8>, u64), HttpError> {
        if let Some(lines) = self.tail {
            self.offset = self.start_of_last(lines).await?;
            self.tail = None;
        }
        let mut chunk = self.file.read(self.offset, TIMEOUT).await?;
        // The agent has rotated the file.
        if chunk.file_size < self.offset {
            (self.offset, chunk) = (0, self.file.read(0, TIMEOUT).await?);
        }
        self.offset += chunk.bytes.len() as u64;
        Ok((chunk.bytes, chunk.file_size))
    }

    /// Reads backwards, so the cost does not depend on the file's size.
    async fn start_of_last(&self, mut lines: usize) -> Result<u64, HttpError> {
        let size = self.file.read(0, TIMEOUT).await?.file_size;
        if lines == 0 {
            return Ok(size);
        }
        // A line break at the very end starts no line.
        let mut end = size.saturating_sub(1);
        while end > 0 {
            let start = end.saturating_sub(CHUNK_BYTES);
            let bytes = self.file.read(start, TIMEOUT).await?.bytes;
            for (at, _) in
                bytes.iter().enumerate().take((end - start) as usize).rev().filter(|(_, byte)| **byte == b'\n')
            {
                lines -= 1;
                if lines == 0 {
                    return Ok(start + at as u64 + 1);
                }
            }
            end = start;
        }
        Ok(0)
    }
}
