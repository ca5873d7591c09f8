//! Looks for a path in the rows that one step has stored.

use std::collections::{BTreeMap, BTreeSet};

use super::download::read_frames;
use super::pattern::Pattern;
use super::view::{Selected, View, Wanted, is_within};
use crate::access::frames::Frame;
use crate::access::protocol::{Batch, MAX_BATCH_ITEMS, Results, StoredRecord, StoredTree};
use crate::access::{AccessResult, ErrorKind};
use crate::connect::Gateway;
use crate::events::Outage;
use gpujob_contract::tree::{self, Shape, decode_listing};
use gpujob_core::inspect::files::normalise;
use gpujob_core::model::digest::ContentDigest;
use gpujob_core::model::results::Row;

/// What one index has stored at the wanted path.
pub struct StoredFiles {
    pub selected: Selected,
    pub has_failed: bool,
    /// Why the files may be out of date, as a clause.
    pub doubt: Option<String>,
}

#[derive(Default)]
pub struct StoredStep {
    pub is_array: bool,
    /// The indexes that have a row. A step that is no array has index 0.
    pub indexes: BTreeSet<u32>,
    /// As in `Results`.
    pub last_index: Option<u32>,
    /// Only the indexes that have stored something at the path.
    pub files: BTreeMap<u32, StoredFiles>,
    /// Why an index's stored files cannot be used.
    pub refusals: BTreeMap<u32, crate::access::AccessError>,
}

pub enum TreeListing {
    Tree { shape: Shape, entries: Vec<tree::Entry> },
    Archive { size: u64 },
}

/// One of a row's trees.
struct Part<'a> {
    /// `None` for the changes.
    artifact: Option<&'a str>,
    path: String,
    tree: StoredTree,
}

pub async fn search(gateway: &Gateway, job: &str, results: &Results, wanted: &Wanted<'_>) -> AccessResult<StoredStep> {
    let mut rows = Vec::new();
    let mut trees = BTreeMap::new();
    for stored in &results.records {
        for row in &stored.record.rows {
            let parts = parts_of(results, stored, row, wanted);
            trees.extend(parts.iter().map(|part| (part.tree.digest, part.tree.clone())));
            rows.push((stored, row, parts));
        }
    }
    let mut trees = Vec::from_iter(trees.into_values());
    // The server reads a record once for each run of its trees.
    trees.sort_by(|one, other| one.record.cmp(&other.record));
    let listings = read_listings(gateway, job, trees).await?;
    let mut step = StoredStep { last_index: results.last_index, ..StoredStep::default() };
    for (stored, row, parts) in rows {
        let index = row.index.unwrap_or(0);
        step.is_array |= row.index.is_some();
        step.indexes.insert(index);
        if parts.is_empty() {
            continue;
        }
        let mut view = View::new(stored.written);
        for Part { artifact, path, tree } in parts {
            let Some(TreeListing::Tree { shape, entries }) = listings.get(&tree.digest) else { continue };
            match artifact {
                Some(name) => view.add_artifact(name, &path, *shape, entries, tree),
                None => view.add_tree(&path, *shape, entries, tree),
            }
        }
        match view.select(wanted) {
            Ok(Some(selected)) => {
                let doubt = stored.later_attempt.as_ref().map(|later| later.doubt(&stored.place.step, results.run));
                step.files.insert(index, StoredFiles { selected, has_failed: stored.record.has_failed, doubt });
            }
            Ok(None) => {}
            Err(refusal) => drop(step.refusals.insert(index, refusal)),
        }
    }
    Ok(step)
}

/// The row's trees that can have the wanted path, with the changes first.
fn parts_of<'a>(results: &Results, stored: &StoredRecord, row: &'a Row, wanted: &Wanted) -> Vec<Part<'a>> {
    let tree = |digest| StoredTree { uid: results.uid.clone(), record: Some(stored.place.clone()), digest };
    let mut parts =
        Vec::from_iter(row.changes.map(|digest| Part { artifact: None, path: String::new(), tree: tree(digest) }));
    let top = wanted.pattern.map_or(wanted.path, |pattern: &Pattern| &pattern.folder);
    for (name, digest) in &row.artifacts {
        let Ok(path) = normalise(stored.record.paths.get(name).unwrap_or(name)) else { continue };
        // A link among the changes can lead into any artifact.
        if row.changes.is_some() || is_within(top, &path) || is_within(&path, top) || is_within(top, name) {
            parts.push(Part { artifact: Some(name), path, tree: tree(*digest) });
        }
    }
    parts
}

pub async fn read_listings(
    gateway: &Gateway,
    job: &str,
    trees: Vec<StoredTree>,
) -> AccessResult<BTreeMap<ContentDigest, TreeListing>> {
    let outage = Outage::default();
    let mut listings = BTreeMap::new();
    let mut unread = &trees[..];
    while !unread.is_empty() {
        let asked = &unread[..unread.len().min(MAX_BATCH_ITEMS)];
        let frames = read_frames(gateway, job, &Batch::Listings(asked.into()), asked.len(), &outage).await?;
        unread = &unread[frames.len()..];
        for (tree, frame) in asked.iter().zip(frames) {
            let damaged = |why: &str| ErrorKind::Failed.error(format!("the tree {} is damaged: {why}", tree.digest));
            let (shape, bytes) = match frame {
                Frame::ListingOfFile(bytes) => (Shape::File, bytes),
                Frame::ListingOfFolder(bytes) => (Shape::Folder, bytes),
                Frame::Archive { size } => {
                    listings.insert(tree.digest, TreeListing::Archive { size });
                    continue;
                }
                Frame::File(_) | Frame::NotRead => return Err(damaged("the server has sent no listing")),
            };
            let entries = decode_listing(&bytes, shape).map_err(|damage| damaged(&damage.0))?;
            listings.insert(tree.digest, TreeListing::Tree { shape, entries });
        }
    }
    Ok(listings)
}
