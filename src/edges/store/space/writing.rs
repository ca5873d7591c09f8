//! Hashes and stores blobs and trees.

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
};

/// One permit for each byte of the blobs that all trees of this process are receiving, hashing or writing.
static BYTES_IN_FLIGHT: Semaphore = Semaphore::const_new(24 << 20);
/// A source that takes longer over one blob gives up its permits until the blob has arrived, so that others can go on.
const SLOW_SOURCE: Duration = Duration::from_millis(500);
/// Smaller chunks are copied together, since each chunk costs a system call and can keep a larger buffer alive.
const MIN_CHUNK_BYTES: usize = 32 << 10;
/// A root takes 37 bytes for a blob. The rest of the root fits in what is left over.
const MAX_PIECES: usize = MAX_ROOT_BYTES / 38;

fn too_large() -> StoreError {
    StoreError::BadTree("the files are too many or too large for one tree; split them among several artifacts".into())
}

async fn room_for(size: usize) -> Option<SemaphorePermit<'static>> {
    BYTES_IN_FLIGHT.acquire_many(size as u32).await.ok()
}

/// What becomes of an object that the namespace lacks.
#[derive(Clone)]
enum IfMissing {
    Write,
    /// For a caller that holds permits of the whole process, and so must not wait for a listing of the namespace.
    WriteWithoutWaiting,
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
        self.put_chunks(bytes.into(), &IfMissing::Write).await
    }

    async fn put_chunks(&self, content: PutPayload, if_missing: &IfMissing) -> Result<ContentDigest, StoreError> {
        let chunks = content.clone();
        let hash = move || Ok(chunks.iter().fold(Sha256::new(), Sha256::chain_update));
        let digest = ContentDigest::from(blocking(hash).await?);
        let key = keys::object(&self.namespace, digest);
        let size = content.content_length() as u64;
        if !self.has(&key, size).await? {
            match if_missing {
                IfMissing::Write => self.charge(&key, size).await?,
                IfMissing::WriteWithoutWaiting => self.charge_at_once(&key, size)?,
            }
            self.store.put(&key, content, Durability::Synced).await?;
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
        let total = entries.iter().map(Entry::size).fold(0, u64::saturating_add);
        if entries.len() > MAX_ENTRIES || total / MAX_BLOB_BYTES as u64 > MAX_PIECES as u64 {
            return Err(too_large().into());
        }
        let content_sizes = content_piece_sizes(entries);
        let listing = listing_pieces(entries);
        if listing.len() + content_sizes.len() > MAX_PIECES {
            return Err(too_large().into());
        }
        let listing_sizes = Vec::from_iter(listing.iter().map(Vec::len));
        // A full quota is no refusal yet, since the namespace may have most of the blobs.
        let listing_bytes = listing_sizes.iter().sum::<usize>() as u64;
        self.read_meter(None, total + listing_bytes).await?.ok();
        let listing = futures::stream::iter(listing.into_iter().map(Bytes::from).map(Ok::<_, StoreError>));
        let listing = self.put_pieces(listing_sizes, listing).await?;
        let contents = self.put_pieces(content_sizes, contents).await?;
        let root = Root { shape, listing, contents }.encode();
        Root::decode(&root).map_err(|_| too_large())?;
        Ok(self.put_object(root.into()).await?)
    }

    async fn put_pieces<E: From<StoreError>>(
        &self,
        sizes: Vec<usize>,
        source: impl Stream<Item = Result<Bytes, E>> + Unpin,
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
            let space = self.clone();
            writes.spawn(async move {
                let piece = space.put_piece(content, is_only_piece).await?;
                drop(room);
                Ok((position, piece))
            });
        }
        if !cutter.unused.is_empty() {
            return Err(StoreError::BadTree("the files are longer than their listing says".into()).into());
        }
        Ok(pieces)
    }

    async fn put_piece(&self, mut content: PutPayload, is_only_piece: bool) -> Result<Piece, StoreError> {
        let size = content.content_length() as u32;
        if is_only_piece {
            let bytes = Bytes::from(content);
            content = bytes.clone().into();
            if let inline @ Piece::Inline(_) = blocking(move || Ok(Piece::of(&bytes, 1))).await? {
                return Ok(inline);
            }
        }
        Ok(Piece::Blob(Blob { digest: self.put_chunks(content, &IfMissing::WriteWithoutWaiting).await?, size }))
    }
}
