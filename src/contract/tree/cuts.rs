//! Where a tree's streams are cut into pieces.
//!
//! Small files are packed together, so that none costs a request. A run of files that is too large for one pack is
//! split before the file whose path has the lowest hash, and so on. So the cuts hardly depend on sizes, and changing,
//! adding or removing a file leaves the packs far from that file as they were.

use super::listing::Entry;
use crate::digest::ContentDigest;

/// A larger file is cut at multiples of this. One blob has to pass the API server within its 60 s.
pub const MAX_BLOB_BYTES: usize = 4 << 20;
/// An edit of one small file changes one pack of each stream, and those two are to stay well under 1 MB.
const MAX_CONTENT_PACK_BYTES: u64 = 512 << 10;
const MAX_LISTING_PACK_BYTES: u64 = 128 << 10;

/// The sizes of the pieces of the contents. The caller must have bounded the files' total size.
pub fn content_piece_sizes(entries: &[Entry]) -> Vec<usize> {
    let files = entries.iter().filter(|entry| entry.size() > 0);
    piece_sizes(files.map(|file| Item::new(&file.path, file.size())).collect(), MAX_CONTENT_PACK_BYTES)
}

/// Encodes each entry twice, so that the listing is in memory only once.
pub fn listing_pieces(entries: &[Entry]) -> Vec<Vec<u8>> {
    let mut encoded = Vec::new();
    let mut items = Vec::new();
    for entry in entries {
        encoded.clear();
        entry.encode(&mut encoded);
        items.push(Item::new(&entry.path, encoded.len() as u64));
    }
    let mut rest = entries.iter();
    let mut pieces = Vec::new();
    // No entry is as large as a blob, so every cut is between two entries.
    for size in piece_sizes(items, MAX_LISTING_PACK_BYTES) {
        let mut piece = Vec::with_capacity(size);
        while piece.len() < size
            && let Some(entry) = rest.next()
        {
            entry.encode(&mut piece);
        }
        pieces.push(piece);
    }
    pieces
}

struct Item {
    hash: u64,
    size: u64,
}

impl Item {
    fn new(path: &[u8], size: u64) -> Self {
        let [a, b, c, d, e, f, g, h, ..] = ContentDigest::of(path).0;
        Self { hash: u64::from_be_bytes([a, b, c, d, e, f, g, h]), size }
    }
}

/// Splitting run by run could take quadratic time. The same cuts follow in one pass, since the run that an item would
/// split reaches from the nearest earlier item with a lower hash to the nearest later one.
fn piece_sizes(items: Vec<Item>, max_pack_bytes: u64) -> Vec<usize> {
    let mut offsets = vec![0];
    for item in &items {
        offsets.push(item.size.saturating_add(offsets[offsets.len() - 1]));
    }
    let mut starts_piece = vec![false; items.len()];
    // The items, in rising order of their hashes, whose runs have not ended yet.
    let mut open: Vec<usize> = Vec::new();
    for end in 1..=items.len() {
        let ends_run = |splitter: &mut usize| items.get(end).is_none_or(|next| next.hash < items[*splitter].hash);
        while let Some(splitter) = open.pop_if(ends_run) {
            let start = open.last().copied().unwrap_or(0);
            starts_piece[splitter] = offsets[end] - offsets[start] > max_pack_bytes;
        }
        open.push(end);
    }
    let mut sizes = Vec::new();
    let mut start = 0;
    for end in (1..=items.len()).filter(|end| *end == items.len() || starts_piece[*end]) {
        while start < offsets[end] {
            let size = (offsets[end] - start).min(MAX_BLOB_BYTES as u64);
            sizes.push(size as usize);
            start += size;
        }
    }
    sizes
}
