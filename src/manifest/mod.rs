//! Manifests as people save them: read as kubectl reads them, and judged as the API server and the controller would.

mod metadata;
mod schema;
mod scripts;
mod tree;
mod verdict;
mod yaml;

pub use metadata::{is_label_key, is_label_value, is_subdomain};
use serde::Serialize;
use serde_json::Value;
use tree::{Content, Node};
pub use verdict::Judge;
pub use yaml::to_yaml;

pub const MAX_FILE_BYTES: usize = 16 << 20;

#[derive(Debug, PartialEq, Serialize)]
pub struct Problem {
    pub line: usize,
    pub message: String,
}

impl Problem {
    fn at(line: usize, message: impl Into<String>) -> Self {
        Self { line, message: message.into() }
    }
}

/// One object, which knows the line of each of its fields.
pub struct Document {
    pub value: Value,
    root: Node,
}

impl Document {
    fn new(root: Node) -> Self {
        Self { value: root.to_value(), root }
    }

    /// `message` starts with the path of its field.
    fn problem(&self, message: String) -> Problem {
        Problem { line: self.root.line_of(&message), message }
    }

    pub fn line(&self) -> usize {
        self.root.line
    }

    /// Its kind, if it is one of this project's.
    pub fn own_kind(&self) -> Option<&str> {
        self.value["kind"].as_str().filter(|kind| ["GpuJob", "GpuCronJob", "GpuQuota"].contains(kind))
    }
}

#[derive(Default)]
pub struct File {
    pub documents: Vec<Document>,
    /// What kubectl accepts, but is unlikely to be meant.
    pub warnings: Vec<Problem>,
}

impl File {
    /// Takes YAML or JSON, with any number of documents, and unpacks `kind: List`.
    pub fn read(bytes: &[u8]) -> Result<Self, Problem> {
        let (mut file, text) = (Self::default(), text(bytes)?);
        for root in yaml::parse(&text, &mut file.warnings)? {
            file.add(root);
        }
        Ok(file)
    }

    fn add(&mut self, root: Node) {
        let kind = root.field("kind").map(Node::to_value).unwrap_or_default();
        match (&root.content, root.field("items").map(|items| &items.content)) {
            (Content::Scalar(Value::Null), _) => {}
            (_, Some(Content::List(items))) if kind.as_str().is_some_and(|kind| kind.ends_with("List")) => {
                items.iter().for_each(|item| self.add(item.clone()));
            }
            _ => {
                let document = Document::new(root);
                self.warnings.extend(scripts::warnings(&document));
                self.documents.push(document);
            }
        }
    }
}

/// UTF-8, or UTF-16 with a byte-order mark, which is what a redirection in Windows PowerShell writes.
pub fn text(bytes: &[u8]) -> Result<String, Problem> {
    if bytes.len() > MAX_FILE_BYTES {
        return Err(Problem::at(1, format!("the file is larger than {} MiB; split it", MAX_FILE_BYTES >> 20)));
    }
    let utf16 = |rest: &[u8], unit: fn([u8; 2]) -> u16| {
        let (pairs, odd) = rest.as_chunks();
        let text = String::from_utf16(&pairs.iter().copied().map(unit).collect::<Vec<_>>());
        text.ok().filter(|_| odd.is_empty()).ok_or(Problem::at(1, "the file is not valid UTF-16; save it as UTF-8"))
    };
    match bytes {
        [0xff, 0xfe, rest @ ..] => utf16(rest, u16::from_le_bytes),
        [0xfe, 0xff, rest @ ..] => utf16(rest, u16::from_be_bytes),
        [0xef, 0xbb, 0xbf, rest @ ..] | rest => {
            let valid = rest.utf8_chunks().next().map_or("", |chunk| chunk.valid());
            let valid = valid.split('\0').next().unwrap_or_default();
            match valid.len() == rest.len() {
                true => Ok(valid.into()),
                false => Err(Problem::at(valid.split('\n').count(), "this is not UTF-8 text; save the file as UTF-8")),
            }
        }
    }
}

#[cfg(test)]
mod tests;
