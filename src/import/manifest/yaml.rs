//! Parses YAML and JSON as kubectl does, into trees that remember their lines, and writes YAML.

use std::collections::BTreeMap;
use std::rc::Rc;

use granit_parser::{Event, Parser, ScalarStyle, ScanError, Tag};
use serde_json::Value;
use serde_json::value::RawValue;

use super::problem::Problem;
use super::scalars;
use super::tree::{Content, Node};

const MAX_DEPTH: usize = 64;
/// Stops a small file from filling the memory through aliases of aliases.
const MAX_EXPANDED_BYTES: usize = 64 << 20;
const MERGE_KEY: &str = "<<";
/// The parser numbers anchors from 1.
const NO_ANCHOR: usize = 0;

/// Returns the root of each document. Like kubectl, it accepts several JSON objects in a row, as jq prints them.
pub fn parse(text: &str, warnings: &mut Vec<Problem>) -> Result<Vec<Node>, Problem> {
    let json_values = || serde_json::Deserializer::from_str(text).into_iter::<&RawValue>();
    let mut builder = TreeBuilder::default();
    if json_values().all(|value| value.is_ok_and(|json| json.get().starts_with('{'))) {
        // YAML cannot read JSON objects that follow each other, so each is read by itself.
        let mut values = json_values();
        let (mut lines_before, mut counted) = (0, 0);
        while let Some(Ok(json)) = values.next() {
            let start = values.byte_offset() - json.get().len();
            lines_before += text[counted..start].matches('\n').count();
            counted = start;
            builder.read(json.get(), lines_before, warnings)?;
        }
    } else {
        builder.read(text, 0, warnings)?;
    }
    Ok(builder.roots)
}

fn syntax_problem(error: &ScanError, lines_before: usize) -> Problem {
    let line = lines_before + error.marker().line();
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

#[derive(Default)]
struct TreeBuilder {
    roots: Vec<Node>,
    /// The lists and maps around the current position, with the innermost last.
    open: Vec<OpenCollection>,
    anchors: BTreeMap<usize, Node>,
    /// Roughly the memory that the file so far takes once its aliases are expanded.
    expanded_bytes: usize,
}

struct OpenCollection {
    line: usize,
    anchor: usize,
    /// In a map, keys and values alternate.
    children: Vec<Node>,
}

impl TreeBuilder {
    /// `lines_before` counts the file's lines before `text`.
    fn read(&mut self, text: &str, lines_before: usize, warnings: &mut Vec<Problem>) -> Result<(), Problem> {
        for event in Parser::new_from_str(text) {
            let (event, span) = event.map_err(|error| syntax_problem(&error, lines_before))?;
            let line = lines_before + span.start.line();
            match event {
                Event::Scalar(text, style, anchor, tag) => {
                    self.add_whole(scalar(&text, style, tag.as_deref(), line)?, anchor, line)?;
                }
                Event::Alias(anchor) => {
                    let Some(target) = self.anchors.get(&anchor) else {
                        return Err(Problem::at(line, "this alias is inside its own anchor"));
                    };
                    self.add_whole(Node { line, ..target.clone() }, NO_ANCHOR, line)?;
                }
                Event::SequenceStart(_, anchor, _) | Event::MappingStart(_, anchor, _) => {
                    self.open.push(OpenCollection { line, anchor, children: Vec::new() });
                    self.expanded_bytes += size_of::<Node>();
                }
                Event::SequenceEnd | Event::MappingEnd => {
                    let Some(ended) = self.open.pop() else { continue };
                    let content = match event {
                        Event::SequenceEnd => Content::List(Rc::new(ended.children)),
                        _ => Content::Map(Rc::new(map_fields(&ended.children, warnings)?)),
                    };
                    self.attach(Node::new(ended.line, content), ended.anchor, line)?;
                }
                _ => {}
            }
        }
        Ok(())
    }

    /// Adds a scalar, or the copy that an alias stands for.
    fn add_whole(&mut self, node: Node, anchor: usize, line: usize) -> Result<(), Problem> {
        self.expanded_bytes += node.expanded_bytes;
        self.attach(node, anchor, line)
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

/// As in kubectl, the later of two values wins, even if it comes from a merge.
fn map_fields(keys_and_values: &[Node], warnings: &mut Vec<Problem>) -> Result<BTreeMap<String, Node>, Problem> {
    let mut fields = BTreeMap::new();
    // The line of each key, to warn of duplicates. Keys from a `<<` merge are left out, since they may be overridden.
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
