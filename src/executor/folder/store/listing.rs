//! Decodes a listing a batch at a time, since a million entries would not fit in a small task's memory.

use std::io::{self, BufRead, Read};

use gpujob_contract::tree::{Entry, Kind, Shape, decode_listing, encode_listing};

use super::failure::damaged;

/// An array's trees are fetched a batch at a time too, so this also bounds the roots that are in memory.
const BATCH_ENTRIES: usize = 128;
/// More than any field that a listing may have.
const FIELD_LIMIT: u64 = 8 << 10;

pub struct Listing<R> {
    bytes: R,
    shape: Shape,
    /// The last entry so far, after the folders that lead to it. Each batch is decoded behind these entries, so that
    /// the batch is checked as it would be in the whole listing.
    context: Vec<Entry>,
}

impl<R: BufRead> Listing<R> {
    pub fn new(bytes: R, shape: Shape) -> Self {
        Self { bytes, shape, context: Vec::new() }
    }

    pub fn next_batch(&mut self) -> io::Result<Option<Vec<Entry>>> {
        let mut bytes = encode_listing(&self.context);
        // An entry is two fields, and a NUL ends each.
        for _ in 0..2 * BATCH_ENTRIES {
            if (&mut self.bytes).take(FIELD_LIMIT).read_until(0, &mut bytes)? == 0 {
                break;
            }
        }
        let mut entries = decode_listing(&bytes, self.shape).map_err(|damage| damaged(&damage.0))?;
        let batch = entries.split_off(self.context.len());
        let Some(last) = batch.last() else { return Ok(None) };
        let slashes = (0..last.path.len()).filter(|position| last.path[*position] == b'/');
        self.context = slashes.map(|slash| Entry { path: last.path[..slash].into(), kind: Kind::Folder }).collect();
        self.context.push(last.clone());
        Ok(Some(batch))
    }
}
