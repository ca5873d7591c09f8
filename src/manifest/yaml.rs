//! YAML in kubectl's dialect, which is version 1.1: `yes` is a boolean and `010` is eight. JSON is read as YAML.

use std::collections::BTreeMap;
use std::rc::Rc;

use granit_parser::{Event, Parser, ScalarStyle};
use serde::de::IgnoredAny;
use serde_json::Value;

use super::Problem;
use super::tree::{Content, Node};

const MAX_DEPTH: usize = 64;
const MAX_WEIGHT: usize = 64 << 20;
const MERGE_KEY: &str = "<<";

/// A list or a map whose end has not been reached. A map's keys and values take turns in `children`.
struct Open {
    line: usize,
    anchor: usize,
    children: Vec<Node>,
}

/// The root of each document.
pub fn parse(text: &str, warnings: &mut Vec<Problem>) -> Result<Vec<Node>, Problem> {
    let too_deep = |line| Problem::at(line, format!("this is nested more than {MAX_DEPTH} levels deep; flatten it"));
    let (mut roots, mut open, mut anchors, mut weight) = (Vec::new(), Vec::<Open>::new(), BTreeMap::new(), 0);
    let text = separate_json_objects(text);
    for event in Parser::new_from_str(&text) {
        let (event, span) = event.map_err(|error| match error.info() {
            info if info.contains("recursion limit") => too_deep(error.marker().line()),
            info => Problem::at(error.marker().line(), format!("this is neither YAML nor JSON: {info}")),
        })?;
        let line = span.start.line();
        let (node, anchor) = match event {
            Event::Scalar(text, style, anchor, tag) => {
                let is_text = tag.map_or(style != ScalarStyle::Plain, |tag| !is_typed(tag.core_suffix()));
                let value = if is_text { Some(text.as_ref().into()) } else { resolve(&text) };
                let value =
                    value.ok_or(Problem::at(line, format!("{text} is not a number that JSON has; quote it")))?;
                let node = Node { is_folded: style == ScalarStyle::Folded, ..Node::new(line, Content::Scalar(value)) };
                weight += node.weight;
                (node, anchor)
            }
            Event::Alias(anchor) => {
                let node: &Node =
                    anchors.get(&anchor).ok_or(Problem::at(line, "this alias is inside its own anchor"))?;
                weight += node.weight;
                (Node { line, ..node.clone() }, 0)
            }
            Event::SequenceStart(_, anchor, _) | Event::MappingStart(_, anchor, _) => {
                open.push(Open { line, anchor, children: Vec::new() });
                weight += size_of::<Node>();
                continue;
            }
            end @ (Event::SequenceEnd | Event::MappingEnd) => {
                let Some(Open { line, anchor, children }) = open.pop() else { continue };
                let content = match end {
                    Event::SequenceEnd => Content::List(Rc::new(children)),
                    _ => Content::Map(Rc::new(fields(children, warnings)?)),
                };
                (Node::new(line, content), anchor)
            }
            _ => continue,
        };
        if open.len() + node.depth > MAX_DEPTH {
            return Err(too_deep(line));
        }
        if weight > MAX_WEIGHT {
            return Err(Problem::at(line, "with its aliases expanded, the file has over a million values; split it"));
        }
        if anchor > 0 {
            anchors.insert(anchor, node.clone());
        }
        open.last_mut().map_or(&mut roots, |parent| &mut parent.children).push(node);
    }
    Ok(roots)
}

fn is_typed(tag: Option<&str>) -> bool {
    matches!(tag, Some("int" | "float" | "bool" | "null"))
}

/// kubectl takes JSON objects one after another, as jq prints them. Each keeps its lines if it starts on a new one.
fn separate_json_objects(text: &str) -> String {
    let mut objects = serde_json::Deserializer::from_str(text).into_iter::<IgnoredAny>();
    let (mut separated, mut from) = (String::new(), 0);
    while let Some(object) = objects.next() {
        let piece = &text[from..objects.byte_offset()];
        let (space, json) = piece.split_at(piece.len() - piece.trim_start().len());
        if object.is_err() || !json.starts_with('{') {
            return text.into();
        }
        let lines = space.matches('\n').count().max(usize::from(from > 0));
        separated += &format!("{}--- {json}", "\n".repeat(lines));
        from = objects.byte_offset();
    }
    separated
}

/// As in kubectl, the later of two values wins, even if it comes from a merge.
fn fields(children: Vec<Node>, warnings: &mut Vec<Problem>) -> Result<BTreeMap<String, Node>, Problem> {
    let (mut fields, mut written) = (BTreeMap::new(), BTreeMap::new());
    for [key, value] in children.as_chunks().0 {
        let name = match &key.content {
            Content::Scalar(Value::String(name)) => name.clone(),
            Content::Scalar(other) if !other.is_null() => other.to_string(),
            _ => {
                return Err(Problem::at(
                    key.line,
                    "a field's name must be text; is this a template, not yet rendered?",
                ));
            }
        };
        let entries = match name.as_str() {
            MERGE_KEY => merged(value)?,
            _ => BTreeMap::from([(name.clone(), Node { line: key.line, ..value.clone() })]),
        };
        for (field, node) in entries {
            if let Some(earlier) = written.remove(&field) {
                warnings.push(Problem::at(key.line, format!("this replaces the {field} of line {earlier}; keep one")));
            }
            fields.insert(field, node);
        }
        written.insert(name, key.line);
    }
    Ok(fields)
}

fn merged(value: &Node) -> Result<BTreeMap<String, Node>, Problem> {
    let sources = match &value.content {
        Content::List(sources) => sources.as_slice(),
        _ => std::slice::from_ref(value),
    };
    let mut fields = BTreeMap::new();
    for source in sources.iter().rev() {
        let Content::Map(own) = &source.content else {
            return Err(Problem::at(source.line, "<< takes a map, or a list of maps"));
        };
        fields.extend(own.iter().map(|(name, node)| (name.clone(), node.clone())));
    }
    Ok(fields)
}

/// What text means without quotes. `None` for infinity and its like.
fn resolve(plain: &str) -> Option<Value> {
    let capitalised = plain.chars().skip(1).all(|c| c.is_ascii_lowercase());
    let word =
        if capitalised || plain == plain.to_ascii_uppercase() { plain.to_ascii_lowercase() } else { plain.into() };
    Some(match word.as_str() {
        "" | "~" | "null" => Value::Null,
        "y" | "yes" | "on" | "true" => true.into(),
        "n" | "no" | "off" | "false" => false.into(),
        ".inf" | "+.inf" | "-.inf" | ".nan" | ".NaN" | ".Inf" | "+.Inf" | "-.Inf" => return None,
        _ => number(plain).unwrap_or_else(|| plain.into()),
    })
}

fn number(plain: &str) -> Option<Value> {
    let text = plain.starts_with(|first: char| first.is_ascii_digit() || "+-.".contains(first)).then_some(plain)?;
    let text = text.replace('_', "").to_ascii_lowercase();
    let unsigned = text.strip_prefix(['+', '-']).unwrap_or(&text);
    let prefixes = [("0x", 16), ("0o", 8), ("0b", 2), ("0", 8), ("", 10)];
    let (digits, radix) = prefixes.iter().find_map(|(prefix, radix)| Some((unsigned.strip_prefix(prefix)?, *radix)))?;
    if let Some(whole) = i64::from_str_radix(digits, radix).ok().filter(|_| !digits.starts_with(['+', '-'])) {
        return Some(if text.starts_with('-') { -whole } else { whole }.into());
    }
    if let Some(large) = u64::from_str_radix(digits, radix)
        .ok()
        .filter(|_| text.starts_with(|c: char| c.is_ascii_digit()) && !digits.starts_with('+'))
    {
        return Some(large.into());
    }
    let real = text.parse::<f64>().ok().filter(|real| real.is_finite())?;
    // On its way through kubectl, 2.0 becomes 2.
    Some(if real.fract() == 0.0 && real.abs() < 1e15 { (real as i64).into() } else { real.into() })
}

/// serde_yaml writes version 1.2, and so leaves `yes` unquoted. A control character makes it quote, and is then removed.
pub fn to_yaml(value: &Value) -> Result<String, serde_yaml::Error> {
    fn mark(value: &Value, marker: &str) -> Value {
        let text = |text: &str| match resolve(text) {
            Some(Value::String(_)) if text != MERGE_KEY => text.to_owned(),
            _ => format!("\u{1}{marker}{text}"),
        };
        match value {
            Value::String(plain) => text(plain).into(),
            Value::Array(items) => items.iter().map(|item| mark(item, marker)).collect(),
            Value::Object(fields) => fields.iter().map(|(name, field)| (text(name), mark(field, marker))).collect(),
            other => other.clone(),
        }
    }
    let marker = format!("{:032x}", fastrand::u128(..));
    Ok(serde_yaml::to_string(&mark(value, &marker))?.replace(&format!("\\x01{marker}"), ""))
}
