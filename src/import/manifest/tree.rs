//! A parsed document that remembers its lines.
//!
//! An alias shares the content of its anchor, so it costs no memory until the tree is turned into a value.

use std::collections::BTreeMap;
use std::rc::Rc;

use serde_json::Value;

/// Roughly the memory that one value takes, without its text.
const VALUE_BYTES: usize = 64;
/// Bounds the search for a field's name in a path. No label's name is this long.
const MAX_NAME_CHARS: usize = 512;

#[derive(Clone)]
pub struct Node {
    /// The line on which the value starts, or for a field the line of its name.
    pub line: usize,
    pub content: Content,
    /// The levels of nesting below this node, with aliases expanded.
    pub depth: usize,
    /// Roughly the memory that this node takes once its aliases are expanded.
    pub expanded_bytes: usize,
    /// The node is text that was written after `>`, so YAML has turned its line breaks into spaces.
    pub is_folded: bool,
}

#[derive(Clone)]
pub enum Content {
    Scalar(Value),
    List(Rc<Vec<Node>>),
    Map(Rc<BTreeMap<String, Node>>),
}

impl Node {
    pub fn new(line: usize, content: Content) -> Self {
        let (children, text_bytes): (Vec<&Self>, usize) = match &content {
            Content::Scalar(value) => (Vec::new(), value.as_str().map_or(0, str::len)),
            Content::List(items) => (items.iter().collect(), 0),
            Content::Map(fields) => (fields.values().collect(), fields.keys().map(String::len).sum()),
        };
        let depth = children.iter().map(|child| child.depth + 1).max().unwrap_or(0);
        let expanded_bytes =
            children.iter().map(|child| child.expanded_bytes).fold(VALUE_BYTES + text_bytes, usize::saturating_add);
        Self { line, content, depth, expanded_bytes, is_folded: false }
    }

    pub fn field(&self, name: &str) -> Option<&Self> {
        match &self.content {
            Content::Map(fields) => fields.get(name),
            _ => None,
        }
    }

    pub fn as_list(&self) -> Option<&[Self]> {
        match &self.content {
            Content::List(items) => Some(items),
            _ => None,
        }
    }

    pub fn as_text(&self) -> Option<&str> {
        match &self.content {
            Content::Scalar(value) => value.as_str(),
            _ => None,
        }
    }

    pub fn to_value(&self) -> Value {
        match &self.content {
            Content::Scalar(value) => value.clone(),
            Content::List(items) => items.iter().map(Self::to_value).collect(),
            Content::Map(fields) => fields.iter().map(|(name, node)| (name.clone(), node.to_value())).collect(),
        }
    }

    /// Follows a path such as `spec.steps[0].name` as far as it leads, and returns the line of the last node found.
    pub fn line_of(&self, path: &str) -> usize {
        let path = path.strip_prefix('.').unwrap_or(path);
        let next = match &self.content {
            Content::Scalar(_) => None,
            Content::List(items) => follow_index(items, path),
            Content::Map(fields) => follow_name(fields, path),
        };
        match next {
            Some((child, rest_of_path)) => child.line_of(rest_of_path),
            None => self.line,
        }
    }
}

/// Splits a leading index off a path such as `[0].name`. Returns that item and the rest of the path.
fn follow_index<'a>(items: &'a [Node], path: &'a str) -> Option<(&'a Node, &'a str)> {
    let (index, rest) = path.strip_prefix('[')?.split_once(']')?;
    let index: usize = index.parse().ok()?;
    Some((items.get(index)?, rest))
}

/// Splits a leading field name off the path. The longest name in `fields` wins, since names may contain dots.
fn follow_name<'a>(fields: &'a BTreeMap<String, Node>, path: &'a str) -> Option<(&'a Node, &'a str)> {
    let boundaries = path.char_indices().map(|(offset, _)| offset).chain([path.len()]);
    let mut longest = None;
    for offset in boundaries.take(MAX_NAME_CHARS) {
        let (name, rest) = path.split_at(offset);
        if (rest.is_empty() || rest.starts_with(['.', '[']))
            && let Some(field) = fields.get(name)
        {
            longest = Some((field, rest));
        }
    }
    longest
}
