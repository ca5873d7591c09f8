//! What one stored row shows of a step's working directory: its changes at the top, and each artifact at its path.

use std::collections::BTreeMap;
use std::sync::Arc;

use super::found::{Found, Item, Origin};
use super::pattern::Pattern;
use crate::access::protocol::StoredTree;
use crate::access::{AccessResult, ErrorKind};
use gpujob_contract::tree::{self, Shape};
use gpujob_core::inspect::files::{Entry, Kind, file_name, join, parent};

/// As many as Linux follows in one path.
const MAX_LINKS: usize = 40;

/// What is to be found.
pub struct Wanted<'a> {
    pub path: &'a str,
    pub pattern: Option<&'a Pattern>,
    /// All that is under a folder is wanted, and not only what is directly in it.
    pub is_recursive: bool,
}

pub struct Selected {
    pub found: Found,
    pub extent: Extent,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Extent {
    /// The step had nothing else at that path.
    Whole,
    /// The step may have had more in that folder than it has stored.
    Part,
    /// No stored path matches, and the path starts with an artifact's name.
    ByName,
}

pub struct View {
    items: BTreeMap<String, Item>,
    /// By the artifact's name.
    artifact_paths: BTreeMap<String, String>,
    /// The paths of the entries that are left out, since their names are not UTF-8.
    unnamed: Vec<String>,
    /// A tree has no times, so all entries get this one.
    modified: i64,
}

/// Whether `path` is `folder` or within it.
pub fn is_within(path: &str, folder: &str) -> bool {
    folder.is_empty() || path.strip_prefix(folder).is_some_and(|rest| rest.is_empty() || rest.starts_with('/'))
}

impl View {
    pub fn new(modified: i64) -> Self {
        let items = [(String::new(), Item::folder(String::new(), modified))].into();
        Self { items, artifact_paths: BTreeMap::new(), unnamed: Vec::new(), modified }
    }

    /// Call this after adding the changes, which an artifact replaces.
    pub fn add_artifact(&mut self, name: &str, path: &str, shape: Shape, entries: &[tree::Entry], tree: StoredTree) {
        self.artifact_paths.insert(name.into(), path.into());
        self.add_tree(path, shape, entries, tree);
    }

    pub fn add_tree(&mut self, top: &str, shape: Shape, entries: &[tree::Entry], tree: StoredTree) {
        let tree = Arc::new(tree);
        if shape == Shape::Folder {
            self.add(Item::folder(top.into(), self.modified));
        }
        let mut offset = 0;
        for listed in entries {
            let origin = Origin::Stored { tree: tree.clone(), offset };
            offset = offset.saturating_add(listed.size());
            let (mode, target) = match &listed.kind {
                tree::Kind::Folder => (0o040_755, None),
                tree::Kind::File { is_executable: true, .. } => (0o100_755, None),
                tree::Kind::File { is_executable: false, .. } => (0o100_644, None),
                tree::Kind::Link { target } => (0o120_777, String::from_utf8(target.clone()).ok()),
                tree::Kind::Tree(_) => (0, None),
            };
            let path = match str::from_utf8(&listed.path) {
                _ if shape == Shape::File && !top.is_empty() => top.into(),
                Ok(path) => join(top, path),
                Err(_) => {
                    self.unnamed.push(join(top, &String::from_utf8_lossy(&listed.path)));
                    continue;
                }
            };
            self.add(Item { entry: Entry { target, ..Entry::new(path, mode, listed.size(), self.modified) }, origin });
        }
    }

    /// Makes a folder of each part of the item's path but the last.
    pub fn add(&mut self, item: Item) {
        let mut folder = parent(&item.entry.path);
        while !folder.is_empty() && self.items.get(folder).is_none_or(|known| known.entry.kind != Kind::Folder) {
            self.items.insert(folder.into(), Item::folder(folder.into(), self.modified));
            folder = parent(folder);
        }
        self.items.insert(item.entry.path.clone(), item);
    }

    pub fn item(&self, path: &str) -> Option<&Item> {
        self.items.get(path)
    }

    /// Tries the path as it is, then as a pattern, and then both with its first part as an artifact's name.
    pub fn select(&self, wanted: &Wanted) -> AccessResult<Option<Selected>> {
        if let Some(selected) = self.select_as(wanted, |path| Some(path.into()))? {
            return Ok(Some(selected));
        }
        let by_name = self.select_as(wanted, |path| {
            let (name, rest) = path.split_once('/').unwrap_or((path, ""));
            Some(join(self.artifact_paths.get(name)?, rest))
        })?;
        Ok(by_name.map(|selected| Selected { extent: Extent::ByName, ..selected }))
    }

    fn select_as(&self, wanted: &Wanted, locate: impl Fn(&str) -> Option<String>) -> AccessResult<Option<Selected>> {
        if let Some(path) = locate(wanted.path)
            && let Some(mut selected) = self.list(&path, wanted.is_recursive)?
        {
            // An artifact that is the whole working directory has no name but its own.
            selected.found.name = file_name(if path.is_empty() { wanted.path } else { &path }).into();
            return Ok(Some(selected));
        }
        if let Some(pattern) = wanted.pattern
            && let Some(folder) = locate(&pattern.folder)
            && let Some(Selected { found, extent }) = self.list(&folder, wanted.is_recursive || pattern.is_deep)?
        {
            return Ok(pattern.select(found, wanted.is_recursive).map(|found| Selected { found, extent }));
        }
        Ok(None)
    }

    fn list(&self, path: &str, is_recursive: bool) -> AccessResult<Option<Selected>> {
        let Some(top) = self.resolve(path)? else { return Ok(None) };
        let path = top.entry.path.as_str();
        let relative = |item: &Item, start: usize| {
            let mut item = item.clone();
            item.entry.path.drain(..start);
            item
        };
        let mut found = Found { items: vec![relative(top, path.len())], ..Found::default() };
        if top.entry.kind != Kind::Folder {
            return Ok(Some(Selected { found, extent: Extent::Whole }));
        }
        let start = if path.is_empty() { String::new() } else { format!("{path}/") };
        let is_listed = |path: &str| !path.is_empty() && (is_recursive || !path[start.len()..].contains('/'));
        let below = self.items.range(start.clone()..).take_while(|(path, _)| path.starts_with(&start));
        found.items.extend(below.filter(|(path, _)| is_listed(path)).map(|(_, item)| relative(item, start.len())));
        let unnamed = self.unnamed.iter().filter(|path| path.starts_with(&start) && is_listed(path));
        found.problems.extend(unnamed.take(20).map(|path| format!("{path} has a name that is not UTF-8")));
        let is_whole = self.artifact_paths.values().any(|artifact| is_within(path, artifact));
        Ok(Some(Selected { found, extent: if is_whole { Extent::Whole } else { Extent::Part } }))
    }

    /// Follows the links in the path, as an agent does in a sandbox.
    fn resolve(&self, path: &str) -> AccessResult<Option<&Item>> {
        let leaves = || ErrorKind::Refused.error("it is, or is behind, a link that leaves the stored files");
        let mut reached = "";
        let mut names = Vec::from_iter(path.rsplit('/'));
        let mut link_count = 0;
        while let Some(name) = names.pop() {
            match name {
                "" | "." => {}
                ".." if reached.is_empty() => return Err(leaves()),
                ".." => reached = parent(reached),
                name => {
                    let Some(Item { entry, .. }) = self.items.get(&join(reached, name)) else { return Ok(None) };
                    if entry.kind != Kind::Link {
                        reached = &entry.path;
                        continue;
                    }
                    link_count += 1;
                    match &entry.target {
                        Some(target) if !target.starts_with('/') && link_count <= MAX_LINKS => {
                            names.extend(target.rsplit('/'));
                        }
                        _ => return Err(leaves()),
                    }
                }
            }
        }
        Ok(self.items.get(reached))
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use gpujob_core::model::digest::ContentDigest;

    /// `PATH/` is a folder, `PATH>TARGET` a link, and anything else a file of 10 bytes.
    fn entries(items: &str) -> Vec<tree::Entry> {
        let entry = |item: &str| match (item.strip_suffix('/'), item.split_once('>')) {
            (Some(path), _) => tree::Entry { path: path.into(), kind: tree::Kind::Folder },
            (_, Some((path, to))) => tree::Entry { path: path.into(), kind: tree::Kind::Link { target: to.into() } },
            _ => tree::Entry { path: item.into(), kind: tree::Kind::File { size: 10, is_executable: false } },
        };
        items.split(' ').map(entry).collect()
    }

    fn view() -> View {
        let tree = || StoredTree { uid: "uid".into(), record: None, digest: ContentDigest::of(b"") };
        let mut view = View::new(0);
        let changes = "a[1] a1 away>/etc best>out/ckpt/2.pt log.txt loop>loop out/ out/notes out-2 table up>..";
        view.add_tree("", Shape::Folder, &entries(changes), tree());
        view.add_artifact("steps", "out/ckpt", Shape::Folder, &entries("1.pt 2.pt deep/ deep/3.pt"), tree());
        view.add_artifact("model", "final/model.pt", Shape::File, &entries("model.pt"), tree());
        view.add_artifact("table", "rows.csv", Shape::File, &entries("rows.csv"), tree());
        view
    }

    fn select(path: &str, is_recursive: bool) -> AccessResult<Option<Selected>> {
        view().select(&Wanted { path, pattern: Pattern::new(path).as_ref(), is_recursive })
    }

    #[test]
    fn a_path_means_what_it_does_in_the_sandbox_and_else_an_artifacts_name() {
        use Extent::{ByName, Part, Whole};
        // Each file is shown with its offset in its tree.
        for (path, is_recursive, extent, name, items) in [
            ("log.txt", true, Whole, "log.txt", "@20"),
            ("final/model.pt", true, Whole, "model.pt", "@0"),
            ("final", true, Part, "final", " model.pt@0"),
            ("out", false, Part, "out", " ckpt notes@30"),
            ("out/ckpt", true, Whole, "ckpt", " 1.pt@0 2.pt@10 deep deep/3.pt@20"),
            ("best", true, Whole, "best", "@10"),
            ("model", true, ByName, "model.pt", "@0"),
            ("steps/deep", true, ByName, "deep", " 3.pt@20"),
            ("steps/*.pt", true, ByName, "", " 1.pt@0 2.pt@10"),
            ("table", true, Whole, "table", "@50"),
            ("a[1]", true, Whole, "a[1]", "@0"),
            ("a[0-9]", true, Part, "", " a1@10"),
            ("out/ckpt/**/3.pt", false, Whole, "", " deep/3.pt@20"),
        ] {
            let Selected { found, extent: found_extent } = select(path, is_recursive).unwrap().unwrap();
            let describe = |item: &Item| match (&item.origin, item.entry.kind) {
                (Origin::Stored { offset, .. }, Kind::File) => format!("{}@{offset}", item.entry.path),
                _ => item.entry.path.clone(),
            };
            let found_items = Vec::from_iter(found.items.iter().map(describe)).join(" ");
            assert_eq!((found_extent, found.name.as_str(), found_items.as_str()), (extent, name, items), "{path}");
        }
    }

    #[test]
    fn no_path_leads_out_through_a_link_and_a_missing_one_is_no_error() {
        for path in ["away", "away/passwd", "up/x", "loop"] {
            assert_eq!(select(path, true).err().map(|error| error.kind), Some(ErrorKind::Refused), "{path}");
        }
        for path in ["absent", "log.txt/x", "*.absent", "model/x", "log.txt/*"] {
            assert!(select(path, true).unwrap().is_none(), "{path}");
        }
    }
}
