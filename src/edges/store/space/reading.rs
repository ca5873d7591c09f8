//! Reads roots, listings, contents and archives.

use std::ops::Range;

use bytes::Bytes;
use futures::stream::{self, BoxStream};
use futures::{StreamExt, TryStreamExt};
use object_store::path::Path;

use super::handle::Space;
use super::writing::digest_of;
use crate::store::error::{StoreError, blocking};
use crate::store::keys;
use crate::store::listing_memory::memory_for_listing;
use gpujob_contract::digest::ContentDigest;
use gpujob_contract::tree::{Blob, Damage, Entry, MAX_ROOT_BYTES, Piece, Root};

/// The first request gets all of most roots, and little of an archive.
const FIRST_READ_BYTES: u64 = 128 << 10;
const READ_AHEAD_BYTES: u64 = 8 << 20;
const MAX_READS_AHEAD: u64 = 8;
const ARCHIVE_READ_BYTES: u64 = 2 << 20;

/// What a digest names.
pub enum Object {
    Tree(Root),
    /// An upload that is one tar archive.
    Archive {
        size: u64,
    },
}

/// Where a root or an archive is.
#[derive(Clone)]
pub struct Place {
    pub key: Path,
    pub size: u64,
}

pub enum Found {
    Whole {
        object: Object,
        place: Place,
    },
    /// The stored bytes have another digest.
    Damaged,
    Nothing,
}

pub fn bad_tree(damage: Damage) -> StoreError {
    StoreError::BadTree(format!("the tree is damaged: {damage}"))
}

impl Space {
    pub async fn object(&self, digest: ContentDigest) -> Result<Option<Object>, StoreError> {
        match self.find(digest).await? {
            Found::Whole { object, .. } => Ok(Some(object)),
            Found::Damaged | Found::Nothing => Ok(None),
        }
    }

    pub(super) async fn find(&self, digest: ContentDigest) -> Result<Found, StoreError> {
        let mut found = Found::Nothing;
        for key in keys::places_of_upload(&self.namespace, digest) {
            let got = self.store.get_range(&key, 0..FIRST_READ_BYTES).await?;
            let Some(mut got) = got.filter(|got| self.owns(&got.head)) else { continue };
            let size = got.head.size;
            let is_root = Root::is_root(&got.bytes);
            if is_root && size > MAX_ROOT_BYTES as u64 {
                return Err(bad_tree(Damage("it has too many parts".into())));
            }
            if is_root && size > FIRST_READ_BYTES {
                let Some(whole) = self.store.get_range(&key, 0..size).await? else { continue };
                got = whole;
            }
            if (is_root || size <= FIRST_READ_BYTES) && digest_of(got.bytes.clone().into()).await? != digest {
                found = Found::Damaged;
                continue;
            }
            let object = if is_root {
                Object::Tree(Root::decode(&got.bytes).map_err(bad_tree)?)
            } else {
                Object::Archive { size }
            };
            return Ok(Found::Whole { object, place: Place { key, size } });
        }
        Ok(found)
    }

    /// Yields a tree's listing as it is stored. Whoever decodes the listing has to check its form.
    pub fn read_listing(&self, root: &Root) -> BoxStream<'static, Result<Bytes, StoreError>> {
        self.read_pieces(&root.listing, 0..root.listing_bytes())
    }

    pub async fn entries(&self, root: &Root) -> Result<Vec<Entry>, StoreError> {
        let memory = memory_for_listing(root.listing_bytes()).await;
        let mut pieces = self.read_listing(root);
        let mut listing = Vec::with_capacity(root.listing_bytes() as usize);
        while let Some(bytes) = pieces.try_next().await? {
            listing.extend_from_slice(&bytes);
        }
        let root = root.clone();
        let decode = move || {
            let entries = root.entries(&listing);
            drop((listing, memory));
            Ok(entries)
        };
        blocking(decode).await?.map_err(bad_tree)
    }

    /// Yields exactly that range of a tree's contents, or else an error. Reads ahead, and checks each blob's digest.
    pub fn read_contents(&self, root: &Root, range: Range<u64>) -> BoxStream<'static, Result<Bytes, StoreError>> {
        if range.end > root.content_bytes() {
            let error = StoreError::BadTree(format!("the tree has only {} bytes", root.content_bytes()));
            return stream::iter([Err(error)]).boxed();
        }
        self.read_pieces(&root.contents, range)
    }

    fn read_pieces(&self, pieces: &[Piece], range: Range<u64>) -> BoxStream<'static, Result<Bytes, StoreError>> {
        let mut wanted = Vec::new();
        let mut largest = 1;
        let mut start = 0;
        for piece in pieces {
            let within = range.start.saturating_sub(start)..range.end.saturating_sub(start).min(piece.size());
            if !within.is_empty() {
                largest = piece.size().max(largest);
                wanted.push((piece.clone(), within.start as usize..within.end as usize));
            }
            start += piece.size();
        }
        let space = self.clone();
        let reads = stream::iter(wanted).map(move |(piece, within)| {
            let space = space.clone();
            // A task goes on reading while the stream's consumer is busy.
            tokio::spawn(async move {
                let bytes = match piece {
                    Piece::Inline(bytes) => bytes.into(),
                    Piece::Blob(blob) => space.read_blob(blob).await?,
                };
                Ok(bytes.slice(within))
            })
        });
        reads.buffered((READ_AHEAD_BYTES / largest).clamp(1, MAX_READS_AHEAD) as usize).map(|joined| joined?).boxed()
    }

    async fn read_blob(&self, blob: Blob) -> Result<Bytes, StoreError> {
        let key = keys::object(&self.namespace, blob.digest);
        let got = self.store.get_range(&key, 0..blob.size.into()).await?;
        let got = got.filter(|got| self.owns(&got.head) && got.head.size == u64::from(blob.size));
        let bytes = got.ok_or(StoreError::Missing(blob.digest))?.bytes;
        if digest_of(bytes.clone().into()).await? != blob.digest {
            return Err(StoreError::damaged(&key));
        }
        Ok(bytes)
    }

    /// Yields the bytes of an `Object::Archive` from `offset` on.
    pub fn read_archive(&self, digest: ContentDigest, offset: u64) -> BoxStream<'static, Result<Bytes, StoreError>> {
        let space = self.clone();
        let chunks = async move {
            let Found::Whole { place, .. } = space.find(digest).await? else { return Err(StoreError::Missing(digest)) };
            let starts = stream::iter((offset..place.size).step_by(ARCHIVE_READ_BYTES as usize));
            let reads = starts.map(move |start| {
                let (store, place) = (space.store.clone(), place.clone());
                tokio::spawn(async move {
                    let got = store.get_range(&place.key, start..start + ARCHIVE_READ_BYTES).await?;
                    let got = got.filter(|got| got.head.size == place.size);
                    got.map(|got| got.bytes).ok_or(StoreError::Missing(digest))
                })
            });
            Ok(reads.buffered(2).map(|joined| joined?))
        };
        stream::once(chunks).try_flatten().boxed()
    }
}
