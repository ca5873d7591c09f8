//! Reads the blobs that the store lacks, and puts several in each request.

use std::ops::Range;

use anyhow::Result;

use super::project::Project;
use crate::access::protocol::BlobBatch;
use gpujob_contract::tree::{Blob, Piece, Root, listing_pieces};

pub struct MissingBlob {
    pub blob: Blob,
    source: Source,
}

enum Source {
    Listing { piece: usize },
    Contents { offset: u64 },
}

/// `positions` count in `Root::blobs`, and are in order.
pub fn missing_blobs(root: &Root, positions: &[Range<usize>]) -> Vec<MissingBlob> {
    let mut blobs = Vec::new();
    for (piece, listed) in root.listing.iter().enumerate() {
        if let Piece::Blob(blob) = listed {
            blobs.push(MissingBlob { blob: *blob, source: Source::Listing { piece } });
        }
    }
    let mut offset = 0;
    for piece in &root.contents {
        if let Piece::Blob(blob) = piece {
            blobs.push(MissingBlob { blob: *blob, source: Source::Contents { offset } });
        }
        offset += piece.size();
    }
    let is_missing = |position: usize| {
        let range = positions.get(positions.partition_point(|range| range.end <= position));
        range.is_some_and(|range| range.contains(&position))
    };
    blobs.into_iter().enumerate().filter(|(position, _)| is_missing(*position)).map(|(_, blob)| blob).collect()
}

/// Stops early if `take` returns false.
pub fn read_batches(project: &Project, blobs: &[MissingBlob], take: impl Fn(BlobBatch) -> bool) -> Result<()> {
    let listing = listing_pieces(project.entries());
    let mut batch = BlobBatch::default();
    for MissingBlob { blob, source } in blobs {
        if !batch.has_room_for(*blob) && !take(std::mem::take(&mut batch)) {
            return Ok(());
        }
        match source {
            Source::Listing { piece } => batch.add(*blob).copy_from_slice(&listing[*piece]),
            Source::Contents { offset } => project.read_again(*offset, batch.add(*blob))?,
        }
    }
    take(batch);
    Ok(())
}

#[cfg(test)]
mod tests {
    use std::cell::RefCell;

    use gpujob_contract::digest::ContentDigest;

    use super::*;
    use crate::events::Events;
    use crate::submit::upload::Folders;

    #[test]
    fn just_the_missing_blobs_of_the_listing_and_the_contents_share_a_request() {
        let dir = testbed::Workdir::default();
        for number in 0..300 {
            dir.write(&format!("project/{number:0200}"), format!("{number:04}").repeat(2000));
        }
        let mut project =
            Project::scan(Folders::of_project(&dir.path.join("project")), false, u64::MAX, &Events::default()).unwrap();
        let root = project.pack(&Events::default()).unwrap();
        let missing = missing_blobs(&root, &[0..1, 3..usize::MAX]);
        let batches = RefCell::new(Vec::new());
        let take = |batch: BlobBatch| {
            batches.borrow_mut().push(BlobBatch::decode(batch.into_bytes()).unwrap());
            true
        };
        read_batches(&project, &missing, take).unwrap();
        let [sent] = &batches.into_inner()[..] else { panic!("the blobs took several requests") };
        let mut expected = Vec::from_iter(root.blobs().map(|blob| blob.digest));
        expected.drain(1..3);
        assert_eq!(Vec::from_iter(sent.iter().map(|blob| ContentDigest::of(&blob.bytes))), expected);
    }
}
