//! A manifest file with any number of objects.

use serde_json::Value;

use super::problem::Problem;
use super::tree::{Content, Node};
use super::{scripts, yaml};
use gpujob_core::api::FieldError;

pub const MAX_FILE_BYTES: usize = 16 << 20;
const OWN_KINDS: [&str; 4] = ["GpuJob", "GpuCronJob", "GpuService", "GpuQuota"];

#[derive(Default)]
pub struct File {
    pub documents: Vec<Document>,
    /// What kubectl accepts, but the author probably did not mean.
    pub warnings: Vec<Problem>,
}

impl File {
    /// Reads YAML or JSON. Empty documents are skipped, and each item of a `kind: List` becomes a document.
    pub fn read(bytes: &[u8]) -> Result<Self, Problem> {
        let text = text(bytes)?;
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
        let document = Document { value: root.to_value(), root };
        self.warnings.extend(scripts::warnings(&document.root));
        self.documents.push(document);
    }
}

/// The items of an object such as a `List` or a `GpuJobList`.
fn list_items(root: &Node) -> Option<&[Node]> {
    let kind = root.field("kind")?.as_text()?;
    if kind.ends_with("List") { root.field("items")?.as_list() } else { None }
}

/// One object of a file.
pub struct Document {
    pub value: Value,
    /// The same object as `value`, with the line of each field.
    root: Node,
}

impl Document {
    /// Places the error on the line of its field. A missing field gets the line of its nearest parent.
    pub(super) fn locate(&self, error: &FieldError) -> Problem {
        Problem::at(self.root.line_of(&error.path), error.to_string())
    }

    pub fn line(&self) -> usize {
        self.root.line
    }

    /// The JSON pointer to the job's spec, in a GpuJob or a GpuCronJob.
    pub fn job_spec_pointer(&self) -> Option<&'static str> {
        match self.own_kind()? {
            "GpuJob" => Some("/spec"),
            "GpuCronJob" => Some("/spec/jobTemplate/spec"),
            _ => None,
        }
    }

    /// The JSON pointer to the spec that has the field `upload`, in any kind that runs steps.
    pub fn upload_holder_pointer(&self) -> Option<&'static str> {
        if self.own_kind()? == "GpuService" { Some("/spec") } else { self.job_spec_pointer() }
    }

    /// Returns `None` unless the kind is one of gpujob's.
    pub fn own_kind(&self) -> Option<&str> {
        self.value["kind"].as_str().filter(|kind| OWN_KINDS.contains(kind))
    }
}

/// Accepts UTF-8, and also UTF-16 with a byte-order mark, which is what a redirection in Windows PowerShell writes.
pub fn text(bytes: &[u8]) -> Result<String, Problem> {
    if bytes.len() > MAX_FILE_BYTES {
        return Err(Problem::at(1, format!("the file is larger than {} MiB; split it", MAX_FILE_BYTES >> 20)));
    }
    let (text, encoding, is_damaged) = encoding_rs::UTF_8.decode(bytes);
    // NUL is refused too, since UTF-16 without a byte-order mark would otherwise pass for UTF-8.
    let is_invalid = |character| character == '\0' || is_damaged && character == char::REPLACEMENT_CHARACTER;
    if let Some((valid, _)) = text.split_once(is_invalid) {
        let message = format!("this is not {} text; save the file as UTF-8", encoding.name());
        return Err(Problem::at(valid.split('\n').count(), message));
    }
    Ok(text.into())
}
