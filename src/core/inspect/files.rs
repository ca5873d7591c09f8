//! The files of a workspace or a sandbox, and the rules that keep paths and links from leading outside it.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_with::skip_serializing_none;

pub use gpujob_contract::reader::MAX_ENTRIES;

const MAX_PATH_BYTES: usize = 4096;
const KIND_BITS: u32 = 0o170_000;

#[skip_serializing_none]
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[schemars(rename = "FileEntry")]
pub struct Entry {
    /// Relative to the path that was listed, and empty for that path itself.
    pub path: String,
    pub kind: Kind,
    pub size: u64,
    /// In Unix time.
    pub modified: i64,
    pub executable: bool,
    /// A link's target. Mesos does not tell the target of a link in a sandbox.
    pub target: Option<String>,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
#[schemars(rename = "FileKind")]
pub enum Kind {
    File,
    Folder,
    Link,
    #[serde(other)]
    Other,
}

impl Kind {
    pub fn of_mode(mode: u32) -> Self {
        match mode & KIND_BITS {
            0o100_000 => Self::File,
            0o040_000 => Self::Folder,
            0o120_000 => Self::Link,
            _ => Self::Other,
        }
    }
}

impl Entry {
    pub fn new(path: String, mode: u32, size: u64, modified: i64) -> Self {
        Self { path, kind: Kind::of_mode(mode), size, modified, executable: mode & 0o100 != 0, target: None }
    }

    /// Whether a link's target is within the listed folder.
    ///
    /// `..` is allowed only at the target's start, since `name/..` could lead anywhere if `name` is a link too.
    pub fn is_link_within(&self) -> bool {
        let Some(target) = &self.target else { return false };
        let parts: Vec<&str> = target.split('/').filter(|part| !matches!(*part, "" | ".")).collect();
        let ups = parts.iter().take_while(|part| **part == "..").count();
        !target.starts_with('/') && ups <= self.path.matches('/').count() && !parts[ups..].contains(&"..")
    }
}

/// Normalises a relative path, and refuses one with `..`. The top folder itself becomes the empty string.
pub fn normalise(path: &str) -> Result<String, String> {
    if path.len() > MAX_PATH_BYTES || path.contains('\0') {
        return Err(format!("a path has at most {MAX_PATH_BYTES} bytes, and no NUL"));
    }
    let parts: Vec<&str> = path.split('/').filter(|part| !matches!(*part, "" | ".")).collect();
    if path.starts_with('/') || parts.contains(&"..") {
        return Err(format!("{path} leaves the working directory; give a relative path without .."));
    }
    Ok(parts.join("/"))
}

/// Either path may be empty.
pub fn join(folder: &str, path: &str) -> String {
    if folder.is_empty() || path.is_empty() { format!("{folder}{path}") } else { format!("{folder}/{path}") }
}

/// Is empty for a path with one component.
pub fn parent(path: &str) -> &str {
    path.rsplit_once('/').map_or("", |(parent, _)| parent)
}

pub fn file_name(path: &str) -> &str {
    path.rsplit_once('/').map_or(path, |(_, name)| name)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_path_is_normalised_or_refused() {
        for (path, expected) in [
            ("", Some("")),
            ("./", Some("")),
            ("a//b/./c/", Some("a/b/c")),
            ("..a/b..", Some("..a/b..")),
            ("..", None),
            ("a/../b", None),
            ("/etc/passwd", None),
            ("a\0b", None),
        ] {
            assert_eq!(normalise(path).ok().as_deref(), expected, "{path:?}");
        }
    }

    #[test]
    fn a_link_is_within_only_if_no_other_link_can_lead_it_out() {
        for (path, target, is_within) in [
            ("latest", "runs/7", true),
            ("a/b/link", "../../c", true),
            ("a/link", ".", true),
            ("a/link", "../..", false),
            ("link", "../x", false),
            ("link", "/etc", false),
            ("a/link", "self/../x", false),
        ] {
            let link = Entry { target: Some(target.into()), ..Entry::new(path.into(), 0o120_777, 0, 0) };
            assert_eq!(link.is_link_within(), is_within, "{path} -> {target}");
        }
    }
}
