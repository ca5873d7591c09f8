//! Parses YAML and JSON as kubectl does, into trees that remember their lines, and writes YAML.

use std::collections::BTreeMap;
use std::rc::Rc;

use granit_parser::{Event, Parser, ScalarStyle, ScanError, Tag};
use serde::de::IgnoredAny;
use serde_json::Value;

use super::problem::Problem;
use super::scalars;
use super::tree::{Content, Node};

const MAX_DEPTH: usize = 64;
/// This limit stops a small file from filling the memory through aliases of aliases.
const MAX_EXPANDED_BYTES: usize = 64 << 20;
const MERGE_KEY: &str = "<<";
/// The parser numbers anchors from 1.
const NO_ANCHOR: usize = 0;

/// Returns the root of each document.
pub fn parse(text: &str, warnings: &mut Vec<Problem>) -> Result<Vec<Node>, Problem> {
    let text = separate_json_objects(text);
    let mut builder = TreeBuilder::default();
    for event in Parser::new_from_str(&text) {
        let (event, span) = event.map_err(syntax_problem)?;
        let line = span.start.line();
        match event {
            Event::Scalar(text, style, anchor, tag) => {
                builder.add_scalar(scalar(&text, style, tag.as_deref(), line)?, anchor)?;
            }
            Event::Alias(anchor) => builder.add_alias(anchor, line)?,
            Event::SequenceStart(_, anchor, _) | Event::MappingStart(_, anchor, _) => {
                builder.start_collection(anchor, line);
            }
            Event::SequenceEnd => builder.end_list(line)?,
            Event::MappingEnd => builder.end_map(line, warnings)?,
            _ => {}
        }
    }
    Ok(builder.roots)
}

fn syntax_problem(error: ScanError) -> Problem {
    let line = error.marker().line();
    if error.info().contains("recursion limit") {
        return too_deep(line);
    }
    Problem::at(line, format!("this is neither YAML nor JSON: {}", error.info()))
}

fn too_deep(line: usize) -> Problem {
    Problem::at(line, format!("this is nested more than {MAX_DEPTH} levels deep; flatten it"))
}

fn scalar(text: &str, style: ScalarStyle, tag: Option<&Tag>, line: usize) -> Result<Node, Problem> {
    let is_text = match tag {
        Some(tag) => !matches!(tag.core_suffix(), Some("int" | "float" | "bool" | "null")),
        None => style != ScalarStyle::Plain,
    };
    let value = if is_text {
        text.into()
    } else {
        scalars::resolve(text)
            .ok_or_else(|| Problem::at(line, format!("{text} is not a number that JSON has; quote it")))?
    };
    Ok(Node { is_folded: style == ScalarStyle::Folded, ..Node::new(line, Content::Scalar(value)) })
}

/// Assembles the parser's events into trees, within the limits on depth and size.
#[derive(Default)]
struct TreeBuilder {
    roots: Vec<Node>,
    /// The lists and maps around the current position, with the innermost last.
    open: Vec<OpenCollection>,
    anchors: BTreeMap<usize, Node>,
    /// Roughly the memory that the file so far takes once its aliases are expanded.
    expanded_bytes: usize,
}

/// A list or a map whose end has not been reached.
struct OpenCollection {
    line: usize,
    anchor: usize,
    /// In a map, keys and values alternate.
    children: Vec<Node>,
}

impl TreeBuilder {
    fn add_scalar(&mut self, node: Node, anchor: usize) -> Result<(), Problem> {
        let line = node.line;
        self.expanded_bytes += node.expanded_bytes;
        self.attach(node, anchor, line)
    }

    fn add_alias(&mut self, anchor: usize, line: usize) -> Result<(), Problem> {
        let Some(target) = self.anchors.get(&anchor) else {
            return Err(Problem::at(line, "this alias is inside its own anchor"));
        };
        let node = Node { line, ..target.clone() };
        self.expanded_bytes += node.expanded_bytes;
        self.attach(node, NO_ANCHOR, line)
    }

    fn start_collection(&mut self, anchor: usize, line: usize) {
        self.open.push(OpenCollection { line, anchor, children: Vec::new() });
        self.expanded_bytes += size_of::<Node>();
    }

    fn end_list(&mut self, end_line: usize) -> Result<(), Problem> {
        let Some(list) = self.open.pop() else { return Ok(()) };
        let node = Node::new(list.line, Content::List(Rc::new(list.children)));
        self.attach(node, list.anchor, end_line)
    }

    fn end_map(&mut self, end_line: usize, warnings: &mut Vec<Problem>) -> Result<(), Problem> {
        let Some(map) = self.open.pop() else { return Ok(()) };
        let node = Node::new(map.line, Content::Map(Rc::new(map_fields(&map.children, warnings)?)));
        self.attach(node, map.anchor, end_line)
    }

    /// Adds a finished node to the innermost open collection, or else as the root of a document.
    fn attach(&mut self, node: Node, anchor: usize, current_line: usize) -> Result<(), Problem> {
        if self.open.len() + node.depth > MAX_DEPTH {
            return Err(too_deep(current_line));
        }
        if self.expanded_bytes > MAX_EXPANDED_BYTES {
            let message = "with its aliases expanded, the file has over a million values; split it";
            return Err(Problem::at(current_line, message));
        }
        if anchor != NO_ANCHOR {
            self.anchors.insert(anchor, node.clone());
        }
        match self.open.last_mut() {
            Some(parent) => parent.children.push(node),
            None => self.roots.push(node),
        }
        Ok(())
    }
}

/// Puts `---` before each of several JSON objects in a row, as jq prints them and kubectl accepts them. An object keeps
/// its line numbers if it starts on a new line. Any other text is returned as it is.
fn separate_json_objects(text: &str) -> String {
    let mut values = serde_json::Deserializer::from_str(text).into_iter::<IgnoredAny>();
    let mut separated = String::new();
    let mut start = 0;
    while let Some(value) = values.next() {
        let end = values.byte_offset();
        let piece = &text[start..end];
        let json = piece.trim_start();
        if value.is_err() || !json.starts_with('{') {
            return text.into();
        }
        let leading_space = &piece[..piece.len() - json.len()];
        let mut line_breaks = leading_space.matches('\n').count();
        if start > 0 {
            // The separator counts only at the start of a line.
            line_breaks = line_breaks.max(1);
        }
        separated += &format!("{}--- {json}", "\n".repeat(line_breaks));
        start = end;
    }
    separated
}

/// As in kubectl, the later of two values wins, even if it comes from a merge.
fn map_fields(keys_and_values: &[Node], warnings: &mut Vec<Problem>) -> Result<BTreeMap<String, Node>, Problem> {
    let mut fields = BTreeMap::new();
    // Only keys that are written in this map are listed, since replacing a merged value is what merges are for.
    let mut key_lines = BTreeMap::new();
    let (pairs, _) = keys_and_values.as_chunks();
    for [key, value] in pairs {
        let name = key_name(key)?;
        let entries = if name == MERGE_KEY {
            merged_fields(value)?
        } else {
            BTreeMap::from([(name.clone(), Node { line: key.line, ..value.clone() })])
        };
        for (field, node) in entries {
            if let Some(earlier) = key_lines.remove(&field) {
                warnings.push(Problem::at(key.line, format!("this replaces the {field} of line {earlier}; keep one")));
            }
            fields.insert(field, node);
        }
        key_lines.insert(name, key.line);
    }
    Ok(fields)
}

fn key_name(key: &Node) -> Result<String, Problem> {
    match &key.content {
        Content::Scalar(Value::String(name)) => Ok(name.clone()),
        Content::Scalar(other) if !other.is_null() => Ok(other.to_string()),
        _ => Err(Problem::at(key.line, "a field's name must be text; is this a template, not yet rendered?")),
    }
}

/// The fields that a `<<` brings in. In a list of maps, the first map that has a field wins.
fn merged_fields(value: &Node) -> Result<BTreeMap<String, Node>, Problem> {
    let sources = value.as_list().unwrap_or(std::slice::from_ref(value));
    let mut fields = BTreeMap::new();
    for source in sources.iter().rev() {
        let Content::Map(source_fields) = &source.content else {
            return Err(Problem::at(source.line, "<< takes a map, or a list of maps"));
        };
        fields.extend(source_fields.iter().map(|(name, node)| (name.clone(), node.clone())));
    }
    Ok(fields)
}

/// Quotes any text that YAML 1.1 (kubectl) or YAML 1.2 would read as something else, such as `on`, `010` or `12:30`.
pub fn to_yaml(value: &Value) -> Result<String, serde_saphyr::SerializeError> {
    // Long lines are not folded, so that a command can be searched for and copied whole.
    let options = serde_saphyr::ser_options! { folded_wrap_chars: usize::MAX };
    serde_saphyr::to_string_with_options(value, options)
}
