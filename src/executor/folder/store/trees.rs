//! Goes through the entries of a stored tree, and through those of the trees that it lists.

use std::io::{self, Read};
use std::mem::take;
use std::ops::Range;

use gpujob_contract::digest::ContentDigest;
use gpujob_contract::tree::{Entry, Kind, Root, Shape, compare_paths};

use super::failure::damaged;
use super::fetcher::{Awaited, Fetcher, Stream};
use super::listing::Listing;
use super::ticket::Ticket;

/// These two bound the memory that blobs take, since the task's own limit can be as low as 128 MiB.
const CONTENT_BYTES_AHEAD: u64 = 20 << 20;
const LISTING_BYTES_AHEAD: u64 = 512 << 10;

/// Gets the name of the index whose tree has the entry, or else an empty name, and then the entry and its content.
pub type Visit<'a> = &'a mut dyn FnMut(&[u8], &Entry, &mut dyn Read) -> io::Result<()>;

pub struct StoredTree {
    fetcher: Fetcher,
    root: Root,
}

struct Part {
    /// Empty unless the tree is an index's.
    index: Vec<u8>,
    root: Root,
}

impl StoredTree {
    pub(super) fn open(ticket: Ticket, digest: ContentDigest) -> io::Result<Self> {
        let fetcher = Fetcher::new(ticket);
        let root = decode_root(fetcher.ask_for_root(digest)?)?;
        Ok(Self { fetcher, root })
    }

    pub fn shape(&self) -> Shape {
        self.root.shape
    }

    /// Does not count the trees that this one lists.
    pub fn content_bytes(&self) -> u64 {
        self.root.content_bytes()
    }

    /// Reads the listing only up to where the path would be.
    pub fn has(&self, path: &[u8]) -> io::Result<bool> {
        let mut listing = self.listing();
        while let Some(entries) = listing.next_batch()? {
            if let Some(entry) = entries.iter().find(|entry| compare_paths(&entry.path, path).is_ge()) {
                return Ok(entry.path == path);
            }
        }
        Ok(false)
    }

    fn listing(&self) -> Listing<Stream<'_>> {
        Listing::new(Stream::new(&self.fetcher, self.root.listing.clone(), LISTING_BYTES_AHEAD), self.root.shape)
    }

    /// Calls `visit` with each entry, and where its bytes are in the contents. The tree lists no other trees.
    fn for_each_entry(&self, mut visit: impl FnMut(&Entry, Range<u64>) -> io::Result<()>) -> io::Result<()> {
        let (mut listing, all_bytes) = (self.listing(), self.root.content_bytes());
        let mut start: u64 = 0;
        while let Some(entries) = listing.next_batch()? {
            for entry in &entries {
                let end = start.checked_add(entry.size()).filter(|end| *end <= all_bytes).ok_or_else(sizes_differ)?;
                visit(entry, start..end)?;
                start = end;
            }
        }
        if start < all_bytes { Err(sizes_differ()) } else { Ok(()) }
    }

    /// As `read` of a folder, but visits only the wanted entries, and fetches only the pieces that have their bytes.
    pub fn read_only(self, is_wanted: &dyn Fn(&Entry) -> bool, visit: Visit) -> io::Result<()> {
        let mut piece_ends = Vec::new();
        for piece in &self.root.contents {
            piece_ends.push(piece_ends.last().unwrap_or(&0) + piece.size());
        }
        let piece_at = |offset: u64| piece_ends.partition_point(|end| *end <= offset);
        let mut is_needed = vec![false; piece_ends.len()];
        self.for_each_entry(|entry, bytes| {
            if !bytes.is_empty() && is_wanted(entry) {
                is_needed[piece_at(bytes.start)..=piece_at(bytes.end - 1)].fill(true);
            }
            Ok(())
        })?;

        let (mut needed, mut bytes_left_out_before, mut bytes_left_out) = (Vec::new(), Vec::new(), 0);
        for (piece, is_needed) in self.root.contents.iter().zip(is_needed) {
            bytes_left_out_before.push(bytes_left_out);
            if is_needed {
                needed.push(piece.clone());
            } else {
                bytes_left_out += piece.size();
            }
        }
        let mut contents = Stream::new(&self.fetcher, needed, CONTENT_BYTES_AHEAD);
        let mut bytes_read = 0;
        self.for_each_entry(|entry, bytes| {
            if !is_wanted(entry) {
                return Ok(());
            }
            if !bytes.is_empty() {
                let start = bytes.start - bytes_left_out_before[piece_at(bytes.start)];
                io::copy(&mut (&mut contents).take(start - bytes_read), &mut io::sink())?;
                bytes_read = start + entry.size();
            }
            let mut content = (&mut contents).take(entry.size());
            visit(b"", entry, &mut content)?;
            io::copy(&mut content, &mut io::sink()).map(drop)
        })
    }

    /// Succeeds only if every byte of the tree has been read and checked. An index's own entry, a `Kind::Tree`, is
    /// visited before the entries of that index's tree.
    pub fn read(self, visit: Visit) -> io::Result<()> {
        let Self { fetcher, root } = self;
        if root.shape != Shape::Indexes {
            return read_parts(&fetcher, vec![Part { index: Vec::new(), root }], visit);
        }
        if root.content_bytes() > 0 {
            return Err(sizes_differ());
        }
        let mut listing = Listing::new(Stream::new(&fetcher, root.listing, LISTING_BYTES_AHEAD), Shape::Indexes);
        while let Some(indexes) = listing.next_batch()? {
            let mut awaited = Vec::new();
            for index in &indexes {
                let Kind::Tree(digest) = index.kind else { return Err(damaged("one of its indexes is no tree")) };
                awaited.push(fetcher.ask_for_root(digest)?);
            }
            let mut parts = Vec::new();
            for (index, awaited) in indexes.into_iter().zip(awaited) {
                visit(b"", &index, &mut io::empty())?;
                let root = decode_root(awaited)?;
                if root.shape == Shape::Indexes {
                    return Err(damaged("one of its indexes has indexes"));
                }
                parts.push(Part { index: index.path, root });
            }
            read_parts(&fetcher, parts, visit)?;
        }
        Ok(())
    }
}

/// The trees share their two streams, so that one tree's blobs are fetched while an earlier tree is written.
fn read_parts(fetcher: &Fetcher, mut parts: Vec<Part>, visit: Visit) -> io::Result<()> {
    let listing_sizes = Vec::from_iter(parts.iter().map(|part| part.root.listing_bytes()));
    let content_sizes = Vec::from_iter(parts.iter().map(|part| part.root.content_bytes()));
    let (mut listing_pieces, mut content_pieces) = (Vec::new(), Vec::new());
    for part in &mut parts {
        listing_pieces.extend(take(&mut part.root.listing));
        content_pieces.extend(take(&mut part.root.contents));
    }
    let mut listings = Stream::new(fetcher, listing_pieces, LISTING_BYTES_AHEAD);
    let mut contents = Stream::new(fetcher, content_pieces, CONTENT_BYTES_AHEAD);

    for (position, part) in parts.iter().enumerate() {
        let mut listing = Listing::new((&mut listings).take(listing_sizes[position]), part.root.shape);
        let mut unclaimed_bytes = content_sizes[position];
        while let Some(entries) = listing.next_batch()? {
            for entry in &entries {
                unclaimed_bytes = unclaimed_bytes.checked_sub(entry.size()).ok_or_else(sizes_differ)?;
                let mut content = (&mut contents).take(entry.size());
                visit(&part.index, entry, &mut content)?;
                if content.limit() > 0 {
                    io::copy(&mut content, &mut io::sink())?;
                }
            }
        }
        if unclaimed_bytes > 0 {
            return Err(sizes_differ());
        }
    }
    Ok(())
}

fn decode_root(awaited: Awaited) -> io::Result<Root> {
    Root::decode(&awaited.wait()?).map_err(|damage| damaged(&damage.0))
}

fn sizes_differ() -> io::Error {
    damaged("its listing and its contents differ in size")
}
