//! Chooses the changed files of a task whose executor was killed before it could stage them.
//!
//! An agent tells only each file's size and the second of its last change, so the choice goes by those.

use std::cmp::Ordering;
use std::collections::BTreeSet;

use super::staged::MAX_TREE_BYTES;
use crate::model::sandbox::FoundFile;
use crate::model::text;
use gpujob_contract::tree::{Entry, Kind, compare_paths};

/// Each file costs two requests to the agent.
const MAX_FILES: usize = 5000;

pub struct Choice {
    /// In the order of a listing.
    pub files: Vec<FoundFile>,
    pub left_out: Option<String>,
}

/// `started` is the second in which the program started, and `upload` is the listing of the program's upload.
pub fn choose(mut files: Vec<FoundFile>, started: i64, upload: &[Entry], max_bytes: u64) -> Choice {
    let is_as_uploaded = |file: &FoundFile| {
        let position = upload.binary_search_by(|entry| compare_paths(&entry.path, file.path.as_bytes()));
        position.is_ok_and(|position| upload[position].size() == file.size)
    };
    files.retain(|file| match file.modified.cmp(&started) {
        Ordering::Less => false,
        // The upload may have been unpacked in the second in which the program started.
        Ordering::Equal => !is_as_uploaded(file),
        Ordering::Greater => true,
    });
    files.sort_by(|one, other| one.size.cmp(&other.size).then_with(|| one.path.cmp(&other.path)));
    let max_bytes = max_bytes.min(MAX_TREE_BYTES);
    let mut bytes = 0u64;
    let fits = |file: &&FoundFile| {
        bytes = bytes.saturating_add(file.size);
        bytes <= max_bytes
    };
    let count = files.iter().take(MAX_FILES).take_while(fits).count();
    let left_out = files[count..].last().map(|largest| {
        let limit = if count == MAX_FILES {
            format!("only {MAX_FILES} are saved of a task that was killed")
        } else {
            format!("at most {} MiB are saved", max_bytes >> 20)
        };
        text::line(&format!(
            "{} of the largest files, such as {:.200}, since {limit}",
            files.len() - count,
            largest.path
        ))
    });
    files.truncate(count);
    files.sort_by(|one, other| compare_paths(one.path.as_bytes(), other.path.as_bytes()));
    Choice { files, left_out }
}

/// The listing of a tree with these files and the folders that lead to them.
pub fn entries(files: &[FoundFile]) -> Vec<Entry> {
    let mut folders = BTreeSet::new();
    let mut entries = Vec::new();
    for FoundFile { path, size, is_executable, .. } in files {
        folders.extend(path.match_indices('/').map(|(slash, _)| &path[..slash]));
        entries.push(Entry {
            path: path.as_str().into(),
            kind: Kind::File { size: *size, is_executable: *is_executable },
        });
    }
    entries.extend(folders.into_iter().map(|path| Entry { path: path.into(), kind: Kind::Folder }));
    entries.sort_by(|one, other| compare_paths(&one.path, &other.path));
    entries
}

#[cfg(test)]
mod tests {
    use super::*;
    use gpujob_contract::tree::{Shape, decode_listing, encode_listing};

    fn found(path: &str, size: u64, modified: i64) -> FoundFile {
        FoundFile { path: path.into(), size, modified, is_executable: false }
    }

    fn paths(choice: &Choice) -> Vec<&str> {
        choice.files.iter().map(|file| file.path.as_str()).collect()
    }

    #[test]
    fn a_file_of_the_first_second_counts_unless_it_is_as_uploaded() {
        let upload = entries(&[found("edited", 1, 0), found("grown", 1, 0), found("src/same", 1, 0)]);
        let files = vec![
            found("old", 1, 9),
            found("src/same", 1, 10),
            found("grown", 2, 10),
            found("new", 1, 10),
            found("edited", 1, 11),
        ];
        let choice = choose(files, 10, &upload, 100);
        assert_eq!((paths(&choice), &choice.left_out), (vec!["edited", "grown", "new"], &None));
    }

    #[test]
    fn the_largest_files_are_left_out_and_named() {
        let files =
            vec![found("huge", u64::MAX, 1), found("b", 1 << 20, 1), found("c", 2 << 20, 1), found("a", 1 << 20, 1)];
        let choice = choose(files, 0, &[], 3 << 20);
        assert_eq!(paths(&choice), ["a", "b"]);
        assert_eq!(choice.left_out.unwrap(), "2 of the largest files, such as huge, since at most 3 MiB are saved");
        let many = choose((0..=MAX_FILES).map(|number| found(&number.to_string(), 1, 1)).collect(), 0, &[], u64::MAX);
        assert!(many.files.len() == MAX_FILES && many.left_out.unwrap().contains("only 5000"));
    }

    #[test]
    fn the_entries_are_a_valid_listing_in_the_order_of_the_chosen_files() {
        let choice = choose(vec![found("a.txt", 1, 1), found("a/b/c", 3, 1), found("a/d", 2, 1)], 0, &[], 100);
        let entries = entries(&choice.files);
        assert_eq!(paths(&choice), ["a/b/c", "a/d", "a.txt"]);
        assert_eq!(Vec::from_iter(entries.iter().map(Entry::size)), [0, 0, 3, 2, 1]);
        assert_eq!(decode_listing(&encode_listing(&entries), Shape::Folder), Ok(entries));
    }
}
