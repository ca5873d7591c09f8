//! A manifest file, which holds any number of objects.

use serde_json::Value;

use super::document::Document;
use super::problem::Problem;
use super::tree::{Content, Node};
use super::{encoding, scripts, yaml};

#[derive(Default)]
pub struct File {
    pub documents: Vec<Document>,
    /// Things that kubectl accepts, but that the author is unlikely to have meant.
    pub warnings: Vec<Problem>,
}

impl File {
    /// Reads YAML or JSON. Empty documents are skipped, and each item of a `kind: List` becomes a document.
    pub fn read(bytes: &[u8]) -> Result<Self, Problem> {
        let text = encoding::text(bytes)?;
        let mut file = Self::default();
        for root in yaml::parse(&text, &mut file.warnings)? {
            file.add(root);
        }
        Ok(file)
    }

    fn add(&mut self, root: Node) {
        if matches!(root.content, Content::Scalar(Value::Null)) {
            return;
        }
        if let Some(items) = list_items(&root) {
            for item in items {
                self.add(item.clone());
            }
            return;
        }
        let document = Document::new(root);
        self.warnings.extend(scripts::warnings(&document));
        self.documents.push(document);
    }
}

/// The items of an object such as a `List` or a `GpuJobList`.
fn list_items(root: &Node) -> Option<&[Node]> {
    let kind = root.field("kind")?.as_text()?;
    if kind.ends_with("List") { root.field("items")?.as_list() } else { None }
}
