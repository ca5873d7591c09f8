//! Downloads a whole file of a known size, however long that takes, as long as bytes keep coming.

use std::time::Duration;

use bytes::Bytes;
use futures::stream::{self, BoxStream};
use futures::{Stream, StreamExt, TryStreamExt};

use super::PlainFile;
use crate::mesos::http::{HttpError, in_time};

const STALL_TIMEOUT: Duration = Duration::from_secs(30);

pub struct Download {
    body: BoxStream<'static, Result<Bytes, HttpError>>,
    /// The bytes that have arrived and have not been taken.
    arrived: Bytes,
    size: u64,
}

impl Download {
    /// Fails with `Shrunk` if the file has another size.
    pub async fn start(file: &PlainFile, size: u64) -> Result<Self, HttpError> {
        let (found_size, body) = file.download().await?;
        if found_size != size {
            return Err(HttpError::Shrunk);
        }
        Ok(Self { body: body.boxed(), arrived: Bytes::new(), size })
    }

    /// Takes at least one byte, and at most `limit`.
    pub(super) async fn take_some(&mut self, limit: u64) -> Result<Bytes, HttpError> {
        while self.arrived.is_empty() {
            let next = in_time(STALL_TIMEOUT, self.body.try_next()).await?;
            self.arrived = next.ok_or_else(|| HttpError::Transport("it ended a download early".into()))?;
        }
        Ok(self.arrived.split_to(limit.min(self.arrived.len() as u64) as usize))
    }

    /// The caller must have bounded `length`.
    pub async fn take_exactly(&mut self, length: u64) -> Result<Vec<u8>, HttpError> {
        let mut bytes = Vec::with_capacity(length as usize);
        while (bytes.len() as u64) < length {
            bytes.extend_from_slice(&self.take_some(length - bytes.len() as u64).await?);
        }
        Ok(bytes)
    }

    /// Yields exactly the file's bytes, or else an error. Nothing may have been taken before.
    pub fn into_stream(self) -> impl Stream<Item = Result<Bytes, HttpError>> {
        stream::try_unfold((self.size, self), |(left, mut download)| async move {
            if left == 0 {
                return Ok(None);
            }
            let bytes = download.take_some(left).await?;
            let left = left - bytes.len() as u64;
            Ok(Some((bytes, (left, download))))
        })
    }
}
