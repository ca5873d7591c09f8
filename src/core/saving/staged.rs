//! Checks the manifest and the listings that an executor has staged.
//!
//! A refusal's detail follows "STEP exited with code 0, but".

use std::collections::BTreeMap;

use super::outputs::{self, Room};
use super::refusal::Refusal;
use crate::api::Reason;
use crate::model::store_requests::{Save, SavedOutputs};
use crate::model::text;
use gpujob_contract::sandbox::OWN_FOLDER;
use gpujob_contract::staging::Manifest;
use gpujob_contract::tree::{
    Entry, Kind, MAX_LISTING_BYTES, Shape, content_piece_sizes, decode_listing, link_stays_inside, total_size,
};

/// A tree's root has no room for more than these two limits allow.
pub(super) const MAX_TREE_BYTES: u64 = 1 << 40;
const MAX_PIECES: usize = 400_000;
/// No launch can carry a longer `$GPUJOB_VALUE`.
const MAX_VALUE_BYTES: usize = 128 << 10;

/// A staged tree that is to be stored.
#[derive(Clone, Debug, PartialEq)]
pub struct Tree {
    /// The tree's position in the manifest, which names its staged files.
    pub position: usize,
    /// `None` for the changed files.
    pub artifact: Option<String>,
    pub shape: Shape,
    pub listing_bytes: u64,
}

/// What a manifest says of the files that the program has made or changed.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Changes {
    pub tree: Option<Tree>,
    pub left_out: Option<String>,
}

/// What a manifest says of a step's declared results.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Declared {
    pub artifacts: Vec<Tree>,
    pub outputs: BTreeMap<String, String>,
    pub value: Option<String>,
}

pub struct Listing {
    pub entries: Vec<Entry>,
    pub left_out: Option<String>,
}

/// For staged files that no executor would leave. `how` is a clause.
pub fn damaged(how: &str) -> Refusal {
    let how = text::line(how);
    let detail = format!(
        "the files that it left to be saved are damaged: {how:.300}; let the step change nothing in {OWN_FOLDER}, and \
         leave no process that still writes"
    );
    Refusal { reason: Reason::ArtifactInvalid, detail }
}

/// The error never quotes the manifest, which can have outputs.
pub fn parse_manifest(bytes: &[u8]) -> Result<Manifest, Refusal> {
    serde_json::from_slice(bytes).map_err(|_| damaged("their manifest cannot be read"))
}

/// Takes the first tree of that name, so a tree that is repeated or not asked for is ignored.
pub(super) fn find_tree(manifest: &Manifest, artifact: Option<&str>) -> Option<Tree> {
    let (position, tree) = manifest.trees.iter().enumerate().find(|(_, tree)| tree.artifact.as_deref() == artifact)?;
    Some(Tree { position, artifact: tree.artifact.clone(), shape: tree.shape, listing_bytes: tree.listing_bytes })
}

impl Changes {
    pub fn of(manifest: &Manifest) -> Self {
        Self { tree: find_tree(manifest, None), left_out: manifest.left_out.as_deref().map(text::line) }
    }
}

impl Declared {
    pub fn of(manifest: &Manifest, save: &Save) -> Result<Self, Refusal> {
        if let Some(problem) = &manifest.problem {
            let reason = if problem.is_missing { Reason::ArtifactMissing } else { Reason::ArtifactInvalid };
            return Err(Refusal { reason, detail: text::line(&problem.why) });
        }
        let mut artifacts = Vec::new();
        for (name, path) in &save.paths {
            artifacts.push(find_tree(manifest, Some(name)).ok_or_else(|| Refusal {
                reason: Reason::ArtifactMissing,
                detail: format!("it left nothing at {path}; write that, or remove {name} from artifacts"),
            })?);
        }
        let outputs = match &save.outputs {
            SavedOutputs::InStatus(outputs) => outputs.clone(),
            // The executor has searched the outputs for the Secrets that the task was given.
            SavedOutputs::Staged { names, max_bytes } => {
                outputs::check(names, &manifest.outputs, Room::OfIndex { max_bytes: *max_bytes }, &[])?
            }
        };
        if manifest.value.as_ref().is_some_and(|value| value.len() > MAX_VALUE_BYTES) {
            return Err(damaged("their manifest has a value that is too long"));
        }
        Ok(Self { artifacts, outputs, value: manifest.value.clone() })
    }
}

/// Whether the task was to stage nothing but its changed files.
pub fn wants_only_changes(save: &Save) -> bool {
    let has_outputs = matches!(&save.outputs, SavedOutputs::Staged { names, .. } if !names.is_empty());
    save.paths.is_empty() && !has_outputs
}

impl Tree {
    fn title(&self) -> String {
        self.artifact.as_ref().map_or("the tree of its changed files".into(), |name| format!("its artifact {name}"))
    }

    /// Checks what is known before the listing is read.
    pub fn check(&self) -> Result<(), Refusal> {
        if self.shape == Shape::Indexes || (self.artifact.is_none() && self.shape != Shape::Folder) {
            return Err(damaged(&format!("{} has the wrong shape", self.title())));
        }
        if self.listing_bytes > MAX_LISTING_BYTES {
            return Err(self.too_large());
        }
        Ok(())
    }

    /// A link that leads outside fails an artifact. Among changed files such a link is only left out, since the user
    /// has not asked for the link, and every virtual environment has one.
    pub fn listing(&self, bytes: &[u8]) -> Result<Listing, Refusal> {
        let decoded = decode_listing(bytes, self.shape);
        let mut entries = decoded.map_err(|damage| damaged(&format!("in {}, {damage}", self.title())))?;
        let total = total_size(&entries);
        // A piece has at least one file or else is full, so most trees need no count of their pieces.
        let could_have_too_many_pieces = entries.len() as u64 + (total >> 20) > MAX_PIECES as u64;
        if total > MAX_TREE_BYTES || (could_have_too_many_pieces && content_piece_sizes(&entries).len() > MAX_PIECES) {
            return Err(self.too_large());
        }
        let leads_outside =
            |entry: &Entry| matches!(&entry.kind, Kind::Link { target } if !link_stays_inside(&entry.path, target));
        let Some(link) = entries.iter().find(|entry| leads_outside(entry)) else {
            return Ok(Listing { entries, left_out: None });
        };
        let path = text::line(&format!("{:.200}", String::from_utf8_lossy(&link.path)));
        if self.artifact.is_some() {
            let detail = format!(
                "{} has the link {path}, which leads outside; copy the link's target there instead",
                self.title()
            );
            return Err(Refusal { reason: Reason::ArtifactInvalid, detail });
        }
        entries.retain(|entry| !leads_outside(entry));
        Ok(Listing {
            entries,
            left_out: Some(format!("links that lead outside the working directory, such as {path}")),
        })
    }

    fn too_large(&self) -> Refusal {
        let detail = format!(
            "{} is too large: the store takes 1 TiB in large files, or 100 GiB in small ones; split it into several \
             artifacts",
            self.title()
        );
        Refusal { reason: Reason::ArtifactInvalid, detail }
    }
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;
    use crate::model::results::RecordPlace;
    use gpujob_contract::tree::encode_listing;

    fn staged(artifact: Option<&str>) -> Value {
        json!({"artifact": artifact, "shape": "Folder", "listing_bytes": 0})
    }

    fn declared(manifest: &Value) -> Result<Declared, Refusal> {
        let save = Save {
            place: RecordPlace { run: 1, step: "train".into(), index: Some(0), launch: 1 },
            sandbox: None,
            paths: [("model".into(), "out/model.pt".into())].into(),
            outputs: SavedOutputs::Staged { names: vec!["loss".into()], max_bytes: 4 },
            upload: None,
            cache_key: None,
        };
        Declared::of(&parse_manifest(manifest.to_string().as_bytes())?, &save)
    }

    #[test]
    fn what_is_undeclared_or_repeated_is_ignored() {
        let trees = [Some("other"), None, Some("model"), Some("model"), None].map(staged);
        let outputs = json!({"loss": {"Text": "0.25"}, "other": "NotText"});
        let manifest = json!({"trees": trees, "outputs": outputs, "left_out": "\u{1b}x".repeat(9000)});
        let declared = declared(&manifest).unwrap();
        assert_eq!(Vec::from_iter(declared.artifacts.iter().map(|tree| tree.position)), [2]);
        assert_eq!(declared.outputs, [("loss".into(), "0.25".into())].into());
        let changes = Changes::of(&serde_json::from_value(manifest).unwrap());
        assert_eq!(changes.tree.unwrap().position, 1);
        assert!(changes.left_out.is_some_and(|text| text.len() <= 600 && !text.contains('\u{1b}')));
    }

    #[test]
    fn a_manifest_is_refused_with_the_cause() {
        let trees = [staged(Some("model"))];
        let loss = |text: &str| json!({"loss": {"Text": text}});
        for (manifest, reason, cause) in [
            (json!({"trees": 7}), Reason::ArtifactInvalid, "manifest cannot be read"),
            (json!({"problem": {"is_missing": true, "why": "no\nmodel"}}), Reason::ArtifactMissing, "no model"),
            (json!({"problem": {"is_missing": false, "why": "x".repeat(9000)}}), Reason::ArtifactInvalid, "xxx..."),
            (json!({"trees": [staged(None)]}), Reason::ArtifactMissing, "nothing at out/model.pt"),
            (json!({"trees": trees}), Reason::OutputMissing, "$GPUJOB_OUTPUTS/loss"),
            (json!({"trees": trees, "outputs": loss("0.125")}), Reason::OutputInvalid, "more than 4 bytes"),
            (
                json!({"trees": trees, "outputs": loss(""), "value": "x".repeat(1 << 18)}),
                Reason::ArtifactInvalid,
                "long",
            ),
        ] {
            let refusal = declared(&manifest).unwrap_err();
            assert!(refusal.reason == reason && refusal.detail.contains(cause), "{refusal:?}");
            assert!(refusal.detail.len() <= 600);
        }
    }

    fn listing(artifact: Option<&str>, shape: Shape, entries: &[Entry]) -> Result<Listing, Refusal> {
        let bytes = encode_listing(entries);
        let tree = Tree { position: 0, artifact: artifact.map(Into::into), shape, listing_bytes: bytes.len() as u64 };
        tree.check()?;
        tree.listing(&bytes)
    }

    fn file(path: &str, size: u64) -> Entry {
        Entry { path: path.into(), kind: Kind::File { size, is_executable: false } }
    }

    fn link(path: &str, target: &str) -> Entry {
        Entry { path: path.into(), kind: Kind::Link { target: target.into() } }
    }

    #[test]
    fn a_listing_is_refused_with_the_cause() {
        for (shape, entries, cause) in [
            (Shape::Indexes, vec![], "wrong shape"),
            (Shape::Folder, vec![file("../a", 1)], "../a out of place"),
            (Shape::File, vec![], "has no file"),
            (Shape::Folder, vec![file("a", u64::MAX), file("b", u64::MAX)], "too large"),
            (Shape::Folder, vec![link("a", "b"), link("b", "/etc")], "the link b, which leads outside"),
        ] {
            let refusal = listing(Some("model"), shape, &entries).err().unwrap();
            assert!(refusal.reason == Reason::ArtifactInvalid && refusal.detail.contains(cause), "{refusal:?}");
        }
    }

    #[test]
    fn a_changed_link_that_leads_outside_is_left_out() {
        let entries = [file("a", 1), link("b", "a"), link("python", "/usr/bin/python3")];
        let listing = listing(None, Shape::Folder, &entries).unwrap();
        assert_eq!(listing.entries, entries[..2]);
        assert!(listing.left_out.unwrap().ends_with("such as python"));
    }
}
