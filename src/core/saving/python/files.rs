//! A step's working directory as a build sees it: the upload, overlaid with the step's `files`.

use std::cell::Cell;
use std::collections::BTreeMap;
use std::ops::Range;

use gpujob_contract::tree::{Entry, Kind};

/// Linux gives up after as many.
const MAX_LINKS_FOLLOWED: usize = 40;
/// Bounds the time for resolving paths, since every link of an upload can lead through one long chain of others.
const MAX_BYTES_RESOLVED: usize = 32 << 20;
const FOLDERS_OF_INSTALLED_PACKAGES: [&str; 3] = ["site-packages", "dist-packages", "node_modules"];
/// Only these folders of a virtual environment are ignored, since a project can be a virtual environment itself.
const FOLDERS_OF_VIRTUAL_ENVIRONMENT: [&str; 7] = ["bin", "lib", "lib64", "include", "share", "Lib", "Scripts"];

enum Node<'a> {
    Folder,
    File(Content<'a>),
    Link(String),
}

#[derive(Clone)]
pub enum Content<'a> {
    /// One of the step's `files`.
    Given(&'a [u8]),
    /// That range of the upload's contents.
    Uploaded(Range<u64>),
}

/// What a path leads to. Each `path` here has no links.
pub enum Target<'a> {
    File {
        path: String,
        content: Content<'a>,
    },
    Folder {
        path: String,
    },
    /// A link leads out of the working directory, to this path.
    Outside {
        path: String,
    },
    Nothing,
}

pub struct Files<'a> {
    nodes: BTreeMap<String, Node<'a>>,
    bytes_resolved: Cell<usize>,
}

impl<'a> Files<'a> {
    pub fn new(upload: Vec<Entry>, given: &'a BTreeMap<String, Vec<u8>>) -> Self {
        let mut nodes = BTreeMap::new();
        let mut offset: u64 = 0;
        for entry in upload {
            let start = offset;
            offset = offset.saturating_add(entry.size());
            let node = match entry.kind {
                Kind::File { .. } => Node::File(Content::Uploaded(start..offset)),
                Kind::Link { target } => Node::Link(String::from_utf8_lossy(&target).into()),
                Kind::Folder | Kind::Tree(_) => Node::Folder,
            };
            nodes.insert(String::from_utf8_lossy(&entry.path).into(), node);
        }
        for (path, bytes) in given {
            for folder in folders_above(path).filter(|folder| !folder.is_empty()) {
                nodes.insert(folder.into(), Node::Folder);
            }
            nodes.insert(path.clone(), Node::File(Content::Given(bytes)));
        }
        Self { nodes, bytes_resolved: Cell::new(0) }
    }

    /// The paths of all files and links, except those of packages that were installed on the user's machine.
    pub fn own_paths(&self) -> impl Iterator<Item = &str> {
        let files_and_links = self.nodes.iter().filter(|(_, node)| !matches!(node, Node::Folder));
        files_and_links.map(|(path, _)| path.as_str()).filter(|path| !self.is_installed(path))
    }

    fn is_installed(&self, path: &str) -> bool {
        folders_above(path).any(|folder| {
            let name = name_of(folder);
            FOLDERS_OF_INSTALLED_PACKAGES.contains(&name)
                || FOLDERS_OF_VIRTUAL_ENVIRONMENT.contains(&name)
                    && self.nodes.contains_key(&join(folder_of(folder), "pyvenv.cfg"))
        })
    }

    pub fn is_link(&self, path: &str) -> bool {
        matches!(self.nodes.get(path), Some(Node::Link(_)))
    }

    /// Once this is true, every path leads to `Target::Nothing`.
    pub fn has_given_up(&self) -> bool {
        self.bytes_resolved.get() > MAX_BYTES_RESOLVED
    }

    pub fn resolve(&self, path: &str) -> Target<'a> {
        let mut reached = String::new();
        // The next name is the last.
        let mut names = Vec::from_iter(path.rsplit('/'));
        let mut links_followed = 0;
        let outside = |start: &str, names: &[&str]| Target::Outside {
            path: names.iter().rev().fold(start.to_owned(), |path, name| path + "/" + name),
        };
        while let Some(name) = names.pop() {
            if self.has_given_up() {
                return Target::Nothing;
            }
            self.bytes_resolved.update(|bytes| bytes + reached.len() + 1 + name.len());
            match name {
                "" | "." => continue,
                ".." if reached.is_empty() => return outside("..", &names),
                ".." => {
                    reached.truncate(folder_of(&reached).len());
                    continue;
                }
                _ => {}
            }
            let path = join(&reached, name);
            match self.nodes.get(&path) {
                Some(Node::Folder) => reached = path,
                Some(Node::File(content)) if names.is_empty() => {
                    return Target::File { path, content: content.clone() };
                }
                Some(Node::Link(target)) if target.starts_with('/') => return outside(target, &names),
                Some(Node::Link(target)) if links_followed < MAX_LINKS_FOLLOWED => {
                    links_followed += 1;
                    names.extend(target.rsplit('/'));
                }
                _ => return Target::Nothing,
            }
        }
        Target::Folder { path: reached }
    }
}

/// The working directory is `.` or the empty text.
pub fn join(folder: &str, name: &str) -> String {
    if matches!(folder, "" | ".") { name.into() } else { format!("{folder}/{name}") }
}

pub fn name_of(path: &str) -> &str {
    path.rsplit_once('/').map_or(path, |(_, name)| name)
}

pub fn folder_of(path: &str) -> &str {
    path.rsplit_once('/').map_or("", |(folder, _)| folder)
}

/// Starts with the working directory, as the empty text.
pub fn folders_above(path: &str) -> impl Iterator<Item = &str> {
    [""].into_iter().chain(path.match_indices('/').map(|(slash, _)| &path[..slash]))
}
