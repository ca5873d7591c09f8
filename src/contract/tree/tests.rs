use std::collections::BTreeSet;

use proptest::prelude::*;

use super::*;
use crate::digest::ContentDigest;

fn file(path: &str, size: u64) -> Entry {
    Entry { path: path.into(), kind: Kind::File { size, is_executable: false } }
}

fn folder(path: &str) -> Entry {
    Entry { path: path.into(), kind: Kind::Folder }
}

fn link(path: &str, target: &str) -> Entry {
    Entry { path: path.into(), kind: Kind::Link { target: target.into() } }
}

/// Each file's bytes repeat its path.
fn root_of(entries: &[Entry]) -> Root {
    let contents = entries.iter().map(|entry| {
        let mut bytes = entry.path.repeat(entry.size() as usize / entry.path.len() + 1);
        bytes.truncate(entry.size() as usize);
        bytes
    });
    Root::build(Shape::Folder, entries, &Vec::from_iter(contents).concat()[..], |_, _| Ok(())).unwrap()
}

#[test]
fn the_digest_of_a_tree_never_changes() {
    let mut entries = vec![folder("a"), link("a/b", "../c"), file("a.txt", 0), file("c", 5 << 20)];
    entries.extend((1000..9000).map(|number| file(&format!("shard-with-a-long-name-{number}"), 300)));
    let root = root_of(&entries);
    assert_eq!(Root::decode(&root.encode()).as_ref(), Ok(&root));
    assert_eq!(root.entries(&listing_pieces(&entries).concat()), Ok(entries));
    assert_eq!(
        ContentDigest::of(&root.encode()).hex(),
        "3d8e3bd71026a738634e051a62511c30cce2d8282cb76b5a275197d7fc69ef5d"
    );
}

#[test]
fn a_small_tree_is_its_root_alone() {
    assert_eq!(root_of(&[file("metrics.json", 100)]).blobs().count(), 0);
}

#[test]
fn only_a_small_sole_piece_may_be_inline() {
    for (sizes, is_valid) in [(vec![32 << 10], true), (vec![(32 << 10) + 1], false), (vec![1, 1], false)] {
        let contents = Vec::from_iter(sizes.iter().map(|size| Piece::Inline(vec![0; *size])));
        let root = Root { shape: Shape::Folder, listing: Vec::new(), contents };
        assert_eq!(Root::decode(&root.encode()).is_ok(), is_valid, "{sizes:?}");
    }
}

#[test]
fn small_files_share_blobs_and_an_edit_changes_few_of_those() {
    let entries = Vec::from_iter((10_000..20_000).map(|number| file(&format!("module-{number}.py"), 2000)));
    let before: BTreeSet<Blob> = root_of(&entries).blobs().collect();
    assert!(before.len() < 100, "{}", before.len());
    let mut grown = entries.clone();
    grown[4000] = file("module-14000.py", 2080);
    for edited in [grown, [&entries[..4000], &entries[4001..]].concat()] {
        let new: u32 = root_of(&edited).blobs().filter(|blob| !before.contains(blob)).map(|blob| blob.size).sum();
        assert!((1..700_000).contains(&new), "{new}");
    }
}

#[test]
fn a_large_file_has_the_same_blobs_whatever_its_neighbours() {
    let sizes = content_piece_sizes(&[file("a", 10), file("b", (8 << 20) + 7), file("c", 20), file("d", 30)]);
    assert_eq!(sizes, [10, 4 << 20, 4 << 20, 7, 20, 30]);
}

#[test]
fn a_listing_cannot_lead_out_of_its_tree_or_through_a_link() {
    for entries in [
        vec![file("../a", 0)],
        vec![file("/a", 0)],
        vec![folder(".."), file("../a", 0)],
        vec![file("a/b", 0)],
        vec![link("a", "/etc"), file("a/b", 0)],
        vec![folder("a"), link("a", "/etc")],
        vec![folder("a"), link("b", "/etc"), file("b/c", 0)],
        vec![folder("a"), link("a/b", "/etc"), file("a/b/c", 0)],
        vec![file("b", 0), file("a", 0)],
        vec![Entry { path: "a".into(), kind: Kind::Tree(ContentDigest::of(b"")) }],
    ] {
        assert!(decode_listing(&encode_listing(&entries), Shape::Folder).is_err(), "{entries:?}");
    }
}

#[test]
fn a_link_stays_inside_only_if_no_other_link_can_change_that() {
    for (path, target, stays) in [
        ("a", "b/c", true),
        ("a", ".", true),
        ("a/b", "../c", true),
        ("a/b", "./../c/", true),
        ("a", "..", false),
        ("a/b", "../../c", false),
        ("a", "/etc", false),
        ("a/b", "c/..", false),
    ] {
        assert_eq!(link_stays_inside(path.as_bytes(), target.as_bytes()), stays, "{path} to {target}");
    }
}

proptest! {
    #[test]
    fn no_damage_panics(position in 0..200usize, byte: u8, length in 0..200usize) {
        let entries = [folder("a"), file("a/b", 40_000), link("c", "a")];
        for mut bytes in [root_of(&entries).encode(), encode_listing(&entries)] {
            let position = position % bytes.len();
            bytes[position] = byte;
            bytes.truncate(length);
            prop_assert!(Root::decode(&bytes).is_err() || decode_listing(&bytes, Shape::Folder).is_err());
        }
    }
}
