//! The limits that hold for both forms of upload.

use axum::body::Body;
use futures::TryStreamExt;

use crate::server::limiter::Limiter;
use gpujob_client::access::protocol::UploadState;
use gpujob_client::access::{AccessResult, ErrorKind};
use gpujob_core::api::quantity::format_mebibytes;

/// These two limits bound the server's memory.
const PARTS_AT_ONCE: usize = 8;
const PARTS_PER_NAMESPACE: usize = 3;

pub struct Bounds {
    max_bytes: u64,
    /// Admits the requests that carry a part of an archive, or blobs.
    pub parts: Limiter,
}

impl Bounds {
    pub fn new(max_bytes: u64) -> Self {
        Self { max_bytes, parts: Limiter::new(PARTS_AT_ONCE, PARTS_PER_NAMESPACE) }
    }

    /// The answer that says nothing but the size limit.
    pub fn state(&self) -> UploadState {
        UploadState { max_bytes: self.max_bytes, ..UploadState::default() }
    }

    pub fn check_size(&self, size: u64) -> AccessResult<()> {
        if size <= self.max_bytes {
            return Ok(());
        }
        let limit = format_mebibytes(self.max_bytes >> 20);
        Err(ErrorKind::TooLarge.error(format!("an upload may have at most {limit}, by the server's --max-upload")))
    }
}

/// Gives `None` if the body has over `max_bytes`.
pub async fn read_body(body: Body, max_bytes: usize) -> AccessResult<Option<Vec<u8>>> {
    let mut bytes = Vec::with_capacity(max_bytes);
    let mut pieces = body.into_data_stream();
    while let Some(piece) = pieces.try_next().await.map_err(|error| ErrorKind::Outage.error(error))? {
        if bytes.len() + piece.len() > max_bytes {
            return Ok(None);
        }
        bytes.extend_from_slice(&piece);
    }
    Ok(Some(bytes))
}
