//! A path with `*`, `?`, `[..]` or `**` in it.

use globset::{GlobBuilder, GlobMatcher};

use super::found::Found;
use gpujob_core::inspect::files::parent;

pub struct Pattern {
    /// The parts of the path before the first with a wildcard. Matches are copied under their paths within this folder.
    pub folder: String,
    /// Whether a match can be below the folder's own entries.
    pub is_deep: bool,
    matcher: GlobMatcher,
}

impl Pattern {
    /// `None` if the path has no wildcard, or is malformed as a pattern. It can still be a file's name.
    pub fn new(path: &str) -> Option<Self> {
        let folder = parent(&path[..path.find(['*', '?', '['])?]);
        let rest = path[folder.len()..].trim_start_matches('/');
        let glob = GlobBuilder::new(rest).literal_separator(true).build().ok()?;
        let is_deep = rest.contains('/') || rest.contains("**");
        Some(Self { folder: folder.into(), is_deep, matcher: glob.compile_matcher() })
    }

    /// `found` is a listing of `self.folder`. Keeps the matches, and with `takes_contents` all that is in a folder that
    /// matches. Gives `None` if nothing matches.
    pub fn select(&self, mut found: Found, takes_contents: bool) -> Option<Found> {
        let is_selected = |path: &str| {
            let mut folders = path.match_indices('/').map(|(slash, _)| &path[..slash]);
            self.matcher.is_match(path) || takes_contents && folders.any(|folder| self.matcher.is_match(folder))
        };
        found.items.retain(|item| item.entry.path.is_empty() || is_selected(&item.entry.path));
        found.name.clear();
        if found.items.len() > 1 { Some(found) } else { None }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::files::found::Item;

    #[test]
    fn a_pattern_selects_as_a_shell_does() {
        let paths = ["", "a.pt", "b.json", "run1", "run1/c.pt", "run1/deep", "run1/deep/d.pt"];
        for (path, takes_contents, folder, selected) in [
            ("*.pt", true, "", "a.pt"),
            ("out/x/?.*", true, "out/x", "a.pt b.json"),
            ("out/[b-z].*", true, "out", "b.json"),
            ("*/*.pt", true, "", "run1/c.pt"),
            ("**/*.pt", true, "", "a.pt run1/c.pt run1/deep/d.pt"),
            ("out/run*", true, "out", "run1 run1/c.pt run1/deep run1/deep/d.pt"),
            ("out/run*", false, "out", "run1"),
            ("*.txt", true, "", ""),
        ] {
            let pattern = Pattern::new(path).unwrap();
            let listed = Found { items: paths.map(|path| Item::folder(path.into(), 0)).into(), ..Found::default() };
            let items = pattern.select(listed, takes_contents).map(|found| found.items).unwrap_or_default();
            let paths = Vec::from_iter(items.into_iter().skip(1).map(|item| item.entry.path)).join(" ");
            assert_eq!((pattern.folder.as_str(), paths.as_str()), (folder, selected), "{path}");
        }
        assert!(Pattern::new("out/model.pt").is_none() && Pattern::new("out/[a").is_none());
    }
}
