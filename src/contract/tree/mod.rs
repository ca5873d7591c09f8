//! A tree is a file or a folder as the store keeps it: an upload, an artifact, or the files that a step has changed.
//!
//! A tree is two streams of bytes. The **listing** names the entries in order, and the **contents** are the bytes of the
//! listed files, one after another. Each stream is cut into **blobs**, and the **root** lists those by their SHA-256.
//! The SHA-256 of the root names the tree.
//!
//! The same files always give the same root, and a tree's blobs hold nothing but that tree's own bytes. So trees share
//! the blobs that they have in common, and whoever is given a tree's blobs can read no other file.
//!
//! Later releases read these forms, so they never change.

mod cuts;
mod listing;
mod root;

use std::io::{self, Read};

pub use self::cuts::{MAX_BLOB_BYTES, content_piece_sizes, listing_pieces};
pub use self::listing::{
    Damage, Entry, Kind, MAX_ENTRIES, MAX_LISTING_BYTES, Shape, compare_paths, decode_listing, encode_listing,
    link_stays_inside, total_size,
};
pub use self::root::{Blob, MAX_ROOT_BYTES, Piece, Root};

impl Root {
    /// `entries` must be sorted by `compare_paths`, and `contents` must yield their files' bytes. Calls `keep` with each
    /// blob that the root names.
    pub fn build(
        shape: Shape,
        entries: &[Entry],
        mut contents: impl Read,
        mut keep: impl FnMut(Blob, &[u8]) -> io::Result<()>,
    ) -> io::Result<Self> {
        let mut piece_of = |bytes: &[u8], piece_count: usize| -> io::Result<Piece> {
            let piece = Piece::of(bytes, piece_count);
            if let Piece::Blob(blob) = &piece {
                keep(*blob, bytes)?;
            }
            Ok(piece)
        };
        let mut root = Self { shape, listing: Vec::new(), contents: Vec::new() };
        let listing = listing_pieces(entries);
        for bytes in &listing {
            root.listing.push(piece_of(bytes, listing.len())?);
        }
        let sizes = content_piece_sizes(entries);
        let mut buffer = Vec::new();
        for size in &sizes {
            buffer.resize(*size, 0);
            contents.read_exact(&mut buffer)?;
            root.contents.push(piece_of(&buffer, sizes.len())?);
        }
        Ok(root)
    }

    /// Reads the whole listing's bytes, and checks that the entries fit this root.
    pub fn entries(&self, listing: &[u8]) -> Result<Vec<Entry>, Damage> {
        let entries = decode_listing(listing, self.shape)?;
        if total_size(&entries) != self.content_bytes() {
            return Err(Damage("its listing and its contents differ in size".into()));
        }
        Ok(entries)
    }
}

#[cfg(test)]
mod tests;
