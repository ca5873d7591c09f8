//! A tree's root, which lists the pieces of the tree's two streams.
//!
//! The form is `MAGIC`, the shape's letter, and then the listing's pieces and the contents' pieces. Each of the two lists
//! starts with its length. A piece is `b`, its size and its SHA-256, or else `i`, its size and its bytes. Numbers have 32
//! bits, and are big-endian. Only a list's sole piece may be an `i`, since many tiny pieces would take much memory.

use bytes::{Buf, BufMut};

use super::cuts::MAX_BLOB_BYTES;
use super::listing::{Damage, MAX_LISTING_BYTES, Shape};
use crate::digest::ContentDigest;

/// No tar archive starts like this, since a name in a tar archive ends at the first NUL.
const MAGIC: &[u8] = b"\0gpujob tree 1\n";
/// Room for over 400,000 blobs, which is 100 GiB in small files or 1.7 TiB in large ones.
pub const MAX_ROOT_BYTES: usize = 16 << 20;
/// A whole stream of up to this size is in the root itself, so that a small tree costs one request.
const MAX_INLINE_BYTES: usize = 32 << 10;

#[derive(Clone, Debug, PartialEq)]
pub struct Root {
    pub shape: Shape,
    pub listing: Vec<Piece>,
    pub contents: Vec<Piece>,
}

#[derive(Clone, Debug, PartialEq)]
pub enum Piece {
    Inline(Vec<u8>),
    Blob(Blob),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Blob {
    pub digest: ContentDigest,
    pub size: u32,
}

impl Piece {
    /// `bytes` is one of a stream's `piece_count` pieces.
    pub fn of(bytes: &[u8], piece_count: usize) -> Self {
        if piece_count == 1 && bytes.len() <= MAX_INLINE_BYTES {
            return Self::Inline(bytes.into());
        }
        Self::Blob(Blob { digest: ContentDigest::of(bytes), size: bytes.len() as u32 })
    }

    pub fn size(&self) -> u64 {
        match self {
            Self::Inline(bytes) => bytes.len() as u64,
            Self::Blob(blob) => blob.size.into(),
        }
    }
}

impl Root {
    /// Whether an object that starts with these bytes is a root. An upload can also be a tar archive.
    pub fn is_root(start: &[u8]) -> bool {
        start.starts_with(MAGIC)
    }

    /// The listing's blobs, and then those of the contents. A blob can occur more than once.
    pub fn blobs(&self) -> impl Iterator<Item = Blob> {
        self.listing.iter().chain(&self.contents).filter_map(|piece| match piece {
            Piece::Blob(blob) => Some(*blob),
            Piece::Inline(_) => None,
        })
    }

    pub fn content_bytes(&self) -> u64 {
        self.contents.iter().map(Piece::size).sum()
    }

    pub fn listing_bytes(&self) -> u64 {
        self.listing.iter().map(Piece::size).sum()
    }

    pub fn encode(&self) -> Vec<u8> {
        let mut bytes = MAGIC.to_vec();
        bytes.push(match self.shape {
            Shape::File => b'f',
            Shape::Folder => b'd',
            Shape::Indexes => b'a',
        });
        for pieces in [&self.listing, &self.contents] {
            bytes.put_u32(pieces.len() as u32);
            for piece in pieces {
                let (letter, body) = match piece {
                    Piece::Inline(inline) => (b'i', &inline[..]),
                    Piece::Blob(blob) => (b'b', &blob.digest.0[..]),
                };
                bytes.push(letter);
                bytes.put_u32(piece.size() as u32);
                bytes.put_slice(body);
            }
        }
        bytes
    }

    pub fn decode(bytes: &[u8]) -> Result<Self, Damage> {
        let root = read_root(bytes).ok_or_else(|| Damage("its root cannot be read".into()))?;
        if bytes.len() > MAX_ROOT_BYTES || root.listing_bytes() > MAX_LISTING_BYTES {
            return Err(Damage("it has too many parts".into()));
        }
        Ok(root)
    }
}

fn read_root(bytes: &[u8]) -> Option<Root> {
    let mut rest = bytes.strip_prefix(MAGIC)?;
    let shape = match rest.try_get_u8().ok()? {
        b'f' => Shape::File,
        b'd' => Shape::Folder,
        b'a' => Shape::Indexes,
        _ => return None,
    };
    let root = Root { shape, listing: read_pieces(&mut rest)?, contents: read_pieces(&mut rest)? };
    if rest.is_empty() { Some(root) } else { None }
}

fn read_pieces(rest: &mut &[u8]) -> Option<Vec<Piece>> {
    let mut pieces = Vec::new();
    let piece_count = rest.try_get_u32().ok()?;
    for _ in 0..piece_count {
        let letter = rest.try_get_u8().ok()?;
        let size = rest.try_get_u32().ok()?;
        if !(1..=MAX_BLOB_BYTES).contains(&(size as usize)) {
            return None;
        }
        pieces.push(match letter {
            b'i' if piece_count == 1 && size as usize <= MAX_INLINE_BYTES => {
                Piece::Inline(rest.split_off(..size as usize)?.into())
            }
            b'b' => Piece::Blob(Blob { digest: ContentDigest(rest.split_off(..32)?.try_into().ok()?), size }),
            _ => return None,
        });
    }
    Some(pieces)
}
