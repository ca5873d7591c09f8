//! Hashes and stores blobs and trees.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex, PoisonError};
use std::time::Duration;

use bytes::{Bytes, BytesMut};
use futures::{Stream, TryStreamExt};
use object_store::PutPayload;
use sha2::{Digest, Sha256};
use tokio::sync::{Semaphore, SemaphorePermit};
use tokio::task::JoinSet;

use super::handle::Space;
use crate::store::error::{StoreError, blocking};
use crate::store::folder::Durability;
use crate::store::keys;
use crate::store::requests::REQUESTS_AT_ONCE;
use gpujob_contract::digest::ContentDigest;
use gpujob_contract::tree::{
    Blob, Entry, MAX_BLOB_BYTES, MAX_ENTRIES, MAX_ROOT_BYTES, Piece, Root, Shape, content_piece_sizes, listing_pieces,
    total_size,
};

/// One permit for each byte of the blobs that all trees of this process are receiving, hashing or writing.
static BYTES_IN_FLIGHT: Semaphore = Semaphore::const_new(24 << 20);
/// A source that takes longer over one blob gives up its permits until the blob has arrived, so that others can go on.
const SLOW_SOURCE: Duration = Duration::from_millis(500);
/// Smaller chunks are copied together, since each chunk costs a system call and can keep a larger buffer alive.
const MIN_CHUNK_BYTES: usize = 32 << 10;
/// A root takes 37 bytes for a blob. The rest of the root fits in what is left over.
const MAX_PIECES: usize = MAX_ROOT_BYTES / 38;
/// About what a listing takes for an entry, besides the path.
const ENTRY_BYTES: u64 = 70;

fn too_large() -> StoreError {
    StoreError::BadTree("the files are too many or too large for one tree; split them among several artifacts".into())
}

async fn room_for(size: usize) -> Option<SemaphorePermit<'static>> {
    BYTES_IN_FLIGHT.acquire_many(size as u32).await.ok()
}

/// Where the objects of a tree go that the namespace lacks.
#[derive(Clone)]
pub enum Destination {
    /// A write goes by the quota's last reading, since it holds permits of the whole process and so must not wait for
    /// a listing. `Space::check_room` brings that reading up to date.
    Store,
    /// Nothing is written.
    Tally(MissingObjects),
}

/// The sizes of the objects that some trees would add to a namespace. Clones share one tally.
#[derive(Clone, Default)]
pub struct MissingObjects(Arc<Mutex<BTreeMap<ContentDigest, u64>>>);

impl MissingObjects {
    pub fn bytes(&self) -> u64 {
        self.0.lock().unwrap_or_else(PoisonError::into_inner).values().sum()
    }

    fn add(&self, digest: ContentDigest, size: u64) {
        self.0.lock().unwrap_or_else(PoisonError::into_inner).insert(digest, size);
    }
}

/// A tree that lacks only its contents and its root, which need none of its entries in memory.
pub struct ListedTree {
    shape: Shape,
    listing: Vec<Piece>,
    content_sizes: Vec<usize>,
    destination: Destination,
}

pub(super) async fn digest_of(content: PutPayload) -> Result<ContentDigest, StoreError> {
    Ok(blocking(move || Ok(content.iter().fold(Sha256::new(), Sha256::chain_update))).await?.into())
}

/// Cuts a stream into pieces without copying its large chunks.
struct Cutter<S> {
    source: S,
    unused: Bytes,
}

impl<E: From<StoreError>, S: Stream<Item = Result<Bytes, E>> + Unpin> Cutter<S> {
    async fn take(&mut self, size: usize) -> Result<PutPayload, E> {
        let mut chunks = Vec::new();
        let mut small = BytesMut::new();
        let mut left = size;
        while left > 0 {
            if self.unused.is_empty() {
                let too_short = || StoreError::BadTree("the files are shorter than their listing says".into());
                self.unused = self.source.try_next().await?.ok_or_else(too_short)?;
            }
            let chunk = self.unused.split_to(self.unused.len().min(left));
            left -= chunk.len();
            if chunk.len() < MIN_CHUNK_BYTES {
                small.extend_from_slice(&chunk);
                continue;
            }
            chunks.extend([std::mem::take(&mut small).freeze(), chunk]);
        }
        chunks.push(small.freeze());
        Ok(chunks.into_iter().filter(|chunk| !chunk.is_empty()).collect())
    }
}

impl Space {
    /// Hashes `bytes`, which are a blob or a root, and stores them unless the namespace has them. Fails with the fix if
    /// the quota is full.
    pub async fn put_object(&self, bytes: Bytes) -> Result<ContentDigest, StoreError> {
        let (size, content) = (bytes.len() as u64, PutPayload::from(bytes));
        let digest = digest_of(content.clone()).await?;
        let key = keys::object(&self.namespace, digest);
        if !self.has(&key, size).await? {
            self.charge(&key, size).await?;
            self.store.put(&key, content, Durability::Synced).await?;
        }
        Ok(digest)
    }

    async fn put_chunks(&self, content: PutPayload, destination: &Destination) -> Result<ContentDigest, StoreError> {
        let digest = digest_of(content.clone()).await?;
        let key = keys::object(&self.namespace, digest);
        let size = content.content_length() as u64;
        if !self.has(&key, size).await? {
            match destination {
                Destination::Store => {
                    self.charge_at_once(&key, size)?;
                    self.store.put(&key, content, Durability::Synced).await?;
                }
                Destination::Tally(missing) => missing.add(digest, size),
            }
        }
        Ok(digest)
    }

    /// Cuts, hashes and stores a tree in bounded memory. `contents` yields the bytes of the files in `entries`.
    pub async fn put_tree<E: From<StoreError>>(
        &self,
        shape: Shape,
        entries: &[Entry],
        contents: impl Stream<Item = Result<Bytes, E>> + Unpin,
    ) -> Result<ContentDigest, E> {
        let sizes = entries.iter().map(|entry| entry.size().saturating_add(entry.path.len() as u64 + ENTRY_BYTES));
        // A full quota is no refusal yet, since the namespace may have most of the blobs.
        self.read_meter(None, sizes.fold(0, u64::saturating_add)).await?.ok();
        let tree = self.put_listing(shape, entries, Destination::Store).await?;
        self.put_contents(tree, contents).await
    }

    /// The first half of `put_tree`.
    pub async fn put_listing(
        &self,
        shape: Shape,
        entries: &[Entry],
        destination: Destination,
    ) -> Result<ListedTree, StoreError> {
        let total = total_size(entries);
        if entries.len() > MAX_ENTRIES || total / MAX_BLOB_BYTES as u64 > MAX_PIECES as u64 {
            return Err(too_large());
        }
        let content_sizes = content_piece_sizes(entries);
        let listing = listing_pieces(entries);
        if listing.len() + content_sizes.len() > MAX_PIECES {
            return Err(too_large());
        }
        let listing_sizes = Vec::from_iter(listing.iter().map(Vec::len));
        let listing = futures::stream::iter(listing.into_iter().map(Bytes::from).map(Ok::<_, StoreError>));
        let listing = self.put_pieces(listing_sizes, listing, &destination).await?;
        Ok(ListedTree { shape, listing, content_sizes, destination })
    }

    /// The second half of `put_tree`.
    pub async fn put_contents<E: From<StoreError>>(
        &self,
        ListedTree { shape, listing, content_sizes, destination }: ListedTree,
        contents: impl Stream<Item = Result<Bytes, E>> + Unpin,
    ) -> Result<ContentDigest, E> {
        let contents = self.put_pieces(content_sizes, contents, &destination).await?;
        let root = Root { shape, listing, contents }.encode();
        Root::decode(&root).map_err(|_| too_large())?;
        Ok(match destination {
            Destination::Store => self.put_object(root.into()).await?,
            Destination::Tally(_) => self.put_chunks(root.into(), &destination).await?,
        })
    }

    async fn put_pieces<E: From<StoreError>>(
        &self,
        sizes: Vec<usize>,
        source: impl Stream<Item = Result<Bytes, E>> + Unpin,
        destination: &Destination,
    ) -> Result<Vec<Piece>, E> {
        let mut cutter = Cutter { source, unused: Bytes::new() };
        let is_only_piece = sizes.len() == 1;
        let mut pieces = vec![Piece::Inline(Vec::new()); sizes.len()];
        // Each write is a task, so that it ends and frees its permits even while the source stalls.
        let mut writes: JoinSet<Result<(usize, Piece), StoreError>> = JoinSet::new();
        let mut sizes = sizes.into_iter().enumerate();
        loop {
            let written = if writes.len() >= REQUESTS_AT_ONCE || sizes.len() == 0 {
                writes.join_next().await
            } else {
                writes.try_join_next()
            };
            if let Some(written) = written {
                let (position, piece) = written.map_err(StoreError::from)??;
                pieces[position] = piece;
                continue;
            }
            let Some((position, size)) = sizes.next() else { break };
            let mut room = room_for(size).await;
            let mut arriving = std::pin::pin!(cutter.take(size));
            let in_time = tokio::time::timeout(SLOW_SOURCE, &mut arriving).await.ok().transpose()?;
            let content = match in_time {
                Some(content) => content,
                None => {
                    drop(room);
                    let content = arriving.await?;
                    room = room_for(size).await;
                    content
                }
            };
            let (space, destination) = (self.clone(), destination.clone());
            writes.spawn(async move {
                let piece = space.put_piece(content, is_only_piece, &destination).await?;
                drop(room);
                Ok((position, piece))
            });
        }
        if !cutter.unused.is_empty() {
            return Err(StoreError::BadTree("the files are longer than their listing says".into()).into());
        }
        Ok(pieces)
    }

    async fn put_piece(
        &self,
        mut content: PutPayload,
        is_only_piece: bool,
        destination: &Destination,
    ) -> Result<Piece, StoreError> {
        let size = content.content_length() as u32;
        if is_only_piece {
            let bytes = Bytes::from(content);
            content = bytes.clone().into();
            if let inline @ Piece::Inline(_) = blocking(move || Ok(Piece::of(&bytes, 1))).await? {
                return Ok(inline);
            }
        }
        Ok(Piece::Blob(Blob { digest: self.put_chunks(content, destination).await?, size }))
    }
}
