//! Reads one file that was found, for a caller that passes the bytes on.

use bytes::Bytes;

use super::download::Download;
use super::found::{Item, Origin};
use super::ranges::RangeDownload;
use crate::access::{AccessResult, ErrorKind};
use crate::connect::Gateway;
use crate::events::Outage;

pub struct SingleFile(Reading);

enum Reading {
    Listed(Box<Download>),
    Stored { download: RangeDownload, size: u64 },
}

impl SingleFile {
    pub fn new(job: &str, file: &Item) -> AccessResult<Self> {
        Ok(Self(match &file.origin {
            Origin::Listed { source, entry, .. } => {
                Reading::Listed(Box::new(Download::new(job, source, entry, &file.entry, 0)))
            }
            Origin::Stored { tree, offset } => {
                let mut download = RangeDownload::new(job);
                download.add(tree, *offset..offset.saturating_add(file.entry.size));
                Reading::Stored { download, size: file.entry.size }
            }
            Origin::None | Origin::Archive { .. } => {
                return Err(ErrorKind::Invalid.error("only `gpujob cp` reads that"));
            }
        }))
    }

    /// A running step may replace the file, so the size is certain only once the first bytes have come.
    pub fn size(&self) -> u64 {
        match &self.0 {
            Reading::Listed(download) => download.query.size,
            Reading::Stored { size, .. } => *size,
        }
    }

    pub async fn next_bytes(&mut self, gateway: &Gateway) -> AccessResult<Option<Bytes>> {
        match &mut self.0 {
            Reading::Listed(download) => download.next_bytes(gateway, &Outage::default()).await,
            Reading::Stored { download, .. } => download.next_bytes(gateway, &Outage::default()).await,
        }
    }
}
