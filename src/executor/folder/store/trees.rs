//! Goes through the entries of a stored tree, and through those of the trees that it lists.

use std::io::{self, Read};
use std::mem::take;

use gpujob_contract::digest::ContentDigest;
use gpujob_contract::tree::{Entry, Kind, Root, Shape};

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
