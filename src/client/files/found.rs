//! The files that a source names, and where each file's bytes are.

use std::fs::File;
use std::sync::Arc;

use crate::access::protocol::{FilesQuery, Listing, StoredTree};
use gpujob_core::inspect::files::{Entry, Kind, join};

#[derive(Clone, Default)]
pub struct Found {
    /// The name that the first item gets in a folder. Empty if the items go straight into that folder.
    pub name: String,
    /// The first item is the path itself. There are none only while `waiting` is set.
    pub items: Vec<Item>,
    /// What could not be listed.
    pub problems: Vec<String>,
    /// What the user must know of where the files are from.
    pub notes: Vec<String>,
    /// Why the workspace's reader has not answered yet. Only `browse` sets this.
    pub waiting: Option<String>,
}

#[derive(Clone)]
pub struct Item {
    pub entry: Entry,
    pub(super) origin: Origin,
}

#[derive(Clone)]
pub(super) enum Origin {
    /// A folder that only leads to other items.
    None,
    /// `entry` is the path in the listing that has this source.
    Listed {
        source: Arc<FilesQuery>,
        entry: String,
        pack_offset: Option<u64>,
    },
    Stored {
        tree: Arc<StoredTree>,
        offset: u64,
    },
    /// An upload's archive, which has been downloaded whole.
    Archive {
        archive: Arc<File>,
        offset: u64,
    },
}

impl Item {
    pub(super) fn folder(path: String, modified: i64) -> Self {
        Self { entry: Entry::new(path, 0o040_755, 0, modified), origin: Origin::None }
    }

    /// Tells the file from one of the same path, size and time that another task or tree has.
    pub(super) fn version(&self) -> Vec<u8> {
        match &self.origin {
            Origin::None => Vec::new(),
            Origin::Listed { source, .. } => source.launch.unwrap_or(0).to_be_bytes().into(),
            Origin::Stored { tree, .. } => tree.digest.0.into(),
            // No later copy goes on from an unfinished file, since the archive is downloaded again anyway.
            Origin::Archive { archive, .. } => format!("{} {archive:p}", std::process::id()).into(),
        }
    }
}

impl Found {
    pub(super) fn of_listing(name: &str, listing: Listing) -> Self {
        let Listing { waiting, source, entries, problems, pack_offsets } = listing;
        let source = Arc::new(source);
        let item = |(position, entry): (usize, Entry)| {
            let pack_offset = pack_offsets.get(&position).copied();
            Item { origin: Origin::Listed { source: source.clone(), entry: entry.path.clone(), pack_offset }, entry }
        };
        let items = entries.into_iter().enumerate().map(item).collect();
        Self { name: name.into(), items, problems, notes: Vec::new(), waiting }
    }

    /// The task whose sandbox has the files.
    pub(super) fn launch(&self) -> Option<u64> {
        self.items
            .iter()
            .find_map(|item| if let Origin::Listed { source, .. } = &item.origin { source.launch } else { None })
    }

    pub fn is_folder(&self) -> bool {
        self.items.first().is_some_and(|top| top.entry.kind == Kind::Folder)
    }

    /// Adds one index's files, as they would be copied into a folder that is named by the index.
    pub(super) fn add_index(&mut self, index: u32, found: Self) {
        let folder = join(&index.to_string(), &found.name);
        for mut item in found.items {
            // A link is judged before its path grows, since the longer path would let it reach other indexes' files.
            if !item.entry.is_link_within() {
                item.entry.target = None;
            }
            item.entry.path = join(&folder, &item.entry.path);
            self.items.push(item);
        }
        self.problems.extend(found.problems.iter().map(|problem| format!("index {index}: {problem}")));
    }
}
