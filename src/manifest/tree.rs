//! A parsed document that remembers its lines. An alias shares what it names, so it costs nothing until it is expanded.

use std::collections::BTreeMap;
use std::rc::Rc;

use serde_json::Value;

#[derive(Clone)]
pub struct Node {
    /// For a field, the line of its name.
    pub line: usize,
    pub content: Content,
    /// Levels of nesting, with aliases expanded.
    pub depth: usize,
    /// Roughly the bytes of memory that expanding it takes.
    pub weight: usize,
    /// It is text whose line breaks YAML has turned into spaces, as it does after `>`.
    pub is_folded: bool,
}

#[derive(Clone)]
pub enum Content {
    Scalar(Value),
    List(Rc<Vec<Node>>),
    Map(Rc<BTreeMap<String, Node>>),
}

const VALUE_WEIGHT: usize = 64;
/// Longer than any label's name.
const MAX_NAME: usize = 512;

impl Node {
    pub fn new(line: usize, content: Content) -> Self {
        let (text, children): (usize, Vec<&Self>) = match &content {
            Content::Scalar(value) => (value.as_str().map_or(0, str::len), Vec::new()),
            Content::List(items) => (0, items.iter().collect()),
            Content::Map(fields) => (fields.keys().map(String::len).sum(), fields.values().collect()),
        };
        let depth = children.iter().map(|child| child.depth + 1).max().unwrap_or(0);
        let weight = children.iter().fold(VALUE_WEIGHT + text, |sum, child| sum.saturating_add(child.weight));
        Self { line, content, depth, weight, is_folded: false }
    }

    pub fn field(&self, name: &str) -> Option<&Self> {
        match &self.content {
            Content::Map(fields) => fields.get(name),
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

    /// Follows a path such as `spec.steps[0].name` as far as it leads. Any text may come after it.
    pub fn line_of(&self, path: &str) -> usize {
        let path = path.strip_prefix('.').unwrap_or(path);
        let next = match &self.content {
            Content::Scalar(_) => None,
            Content::List(items) => {
                let index = path.strip_prefix('[').and_then(|path| path.split_once(']'));
                index.and_then(|(index, rest)| Some((items.get(index.parse::<usize>().ok()?)?, rest)))
            }
            Content::Map(fields) => {
                // A name may hold dots itself, so the longest that fits is taken.
                let fitting = path.char_indices().take(MAX_NAME).filter(|(_, next)| ".[ :".contains(*next));
                let ends: Vec<usize> = fitting.map(|(end, _)| end).chain([path.len()]).collect();
                ends.into_iter().rev().find_map(|end| Some((fields.get(&path[..end])?, &path[end..])))
            }
        };
        next.map_or(self.line, |(node, rest)| node.line_of(rest))
    }
}
