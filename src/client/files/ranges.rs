//! Reads ranges of stored trees as one stream of bytes, and goes on from the same byte after an outage.

use std::collections::VecDeque;
use std::ops::Range;
use std::sync::Arc;

use bytes::Bytes;

use super::download::{Patience, next_chunk};
use crate::access::protocol::{Batch, MAX_BATCH_ITEMS, StoredTree, TreeRanges};
use crate::access::{AccessResult, Content, ErrorKind};
use crate::connect::Gateway;
use crate::events::Outage;

/// Two ranges of a tree that are this close are read as one. The server reads whole blobs, so separate ranges would
/// have it read one blob many times.
const MAX_GAP_BYTES: u64 = 256 << 10;

struct TreeRange {
    tree: Arc<StoredTree>,
    range: Range<u64>,
}

pub struct RangeDownload {
    job: String,
    /// What has not arrived yet.
    ranges: VecDeque<TreeRange>,
    answer: Option<Content>,
}

impl RangeDownload {
    pub fn new(job: &str) -> Self {
        Self { job: job.into(), ranges: VecDeque::new(), answer: None }
    }

    /// Returns how many unwanted bytes the stream has between the last range and this one.
    pub fn add(&mut self, tree: &Arc<StoredTree>, range: Range<u64>) -> u64 {
        if range.is_empty() {
            return 0;
        }
        if let Some(last) = self.ranges.back_mut()
            && Arc::ptr_eq(&last.tree, tree)
            && let Some(gap @ ..=MAX_GAP_BYTES) = range.start.checked_sub(last.range.end)
        {
            last.range.end = range.end;
            return gap;
        }
        self.ranges.push_back(TreeRange { tree: tree.clone(), range });
        0
    }

    pub async fn next_bytes(&mut self, gateway: &Gateway, outage: &Outage) -> AccessResult<Option<Bytes>> {
        let patience = Patience::new(gateway, outage);
        while !self.ranges.is_empty() {
            match self.read_answer(gateway).await {
                Ok(Some(bytes)) => {
                    outage.end();
                    self.advance(bytes.len() as u64)?;
                    return Ok(Some(bytes));
                }
                Ok(None) => {}
                Err(error) => patience.wait_out(error).await?,
            }
            self.answer = None;
        }
        Ok(None)
    }

    /// Asks for a new answer if there is none. Returns `None` at the end of the answer.
    async fn read_answer(&mut self, gateway: &Gateway) -> AccessResult<Option<Bytes>> {
        if let Some(answer) = &mut self.answer {
            return next_chunk(answer).await;
        }
        let batch = Batch::Contents(self.next_request());
        let answer = self.answer.insert(gateway.read_batch(&self.job, &batch).await?);
        next_chunk(answer).await?.map(Some).ok_or_else(|| ErrorKind::Failed.error("the answer has no bytes"))
    }

    fn next_request(&self) -> Vec<TreeRanges> {
        let mut request: Vec<TreeRanges> = Vec::new();
        for TreeRange { tree, range } in self.ranges.iter().take(MAX_BATCH_ITEMS) {
            match request.last_mut() {
                Some(last) if last.tree == **tree => last.ranges.push(range.clone()),
                _ => request.push(TreeRanges { tree: StoredTree::clone(tree), ranges: vec![range.clone()] }),
            }
        }
        request
    }

    fn advance(&mut self, mut byte_count: u64) -> AccessResult<()> {
        while byte_count > 0 {
            let too_long = || ErrorKind::Failed.error("the answer is longer than the files");
            let range = &mut self.ranges.front_mut().ok_or_else(too_long)?.range;
            let taken = byte_count.min(range.end - range.start);
            range.start += taken;
            byte_count -= taken;
            if range.is_empty() {
                self.ranges.pop_front();
            }
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use gpujob_core::model::digest::ContentDigest;

    #[test]
    fn near_ranges_are_joined_and_a_request_asks_only_for_what_has_not_arrived() {
        let tree = |name| Arc::new(StoredTree { uid: "uid".into(), record: None, digest: ContentDigest::of(name) });
        let (one, other) = (tree(b"1"), tree(b"2"));
        let mut download = RangeDownload::new("job");
        let added =
            [(&one, 5..10), (&one, 10..10), (&one, 14..20), (&one, 900_000..900_010), (&other, 900_010..900_020)];
        assert_eq!(added.map(|(tree, range)| download.add(tree, range)), [0, 0, 4, 0, 0]);
        let request = |download: &RangeDownload| {
            format!("{:?}", Vec::from_iter(download.next_request().into_iter().map(|tree| tree.ranges)))
        };
        assert_eq!(request(&download), "[[5..20, 900000..900010], [900010..900020]]");
        download.advance(18).unwrap();
        assert_eq!(request(&download), "[[900003..900010], [900010..900020]]");
        assert!(download.advance(18).is_err());
    }
}
