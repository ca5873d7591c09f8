//! Marathon's placement constraints. Metronome has some of the same operators.

use crate::shared::fields::Fields;
use crate::shared::settings::{NO_SPREADING, constraint};
use gpujob_core::api::{Constraint, Operator};
use gpujob_core::model::patterns::Patterns;

pub struct Converted {
    constraint: Option<Constraint>,
    /// Why there is no constraint, or how its meaning differs.
    note: Option<String>,
}

impl Converted {
    /// Writes any note at `path` of the input, and returns the constraint.
    pub fn with_note_on(self, source: &Fields, path: &str) -> Option<Constraint> {
        if let Some(note) = self.note {
            source.note_at(path, note);
        }
        self.constraint
    }

    fn exact(attribute: &str, operator: Operator, values: Vec<String>) -> Self {
        Self { constraint: Some(constraint(attribute, operator, values)), note: None }
    }

    fn lost(why: &str) -> Self {
        Self { constraint: None, note: Some(format!("not carried over: {why}")) }
    }
}

pub fn convert(field: &str, operator: &str, value: &str) -> Converted {
    if field == "@region" || field == "@zone" {
        return Converted::lost("fault domains cannot be matched; use an agent attribute");
    }
    let attribute = if field == "@hostname" { "hostname" } else { field };
    match operator {
        "UNIQUE" | "GROUP_BY" | "MAX_PER" => Converted::lost(NO_SPREADING),
        "CLUSTER" if value.is_empty() => Converted::lost(NO_SPREADING),
        _ if value.is_empty() => Converted::lost("it has no value"),
        "IS" | "EQ" | "CLUSTER" => Converted::exact(attribute, Operator::In, vec![value.into()]),
        "LIKE" if is_supported_pattern(value) => Converted::exact(attribute, Operator::Matches, vec![value.into()]),
        "LIKE" => Converted::lost("Matches cannot read this Java regular expression"),
        "UNLIKE" => convert_unlike(attribute, value),
        _ => Converted::lost(&format!("the operator {operator:?} is unknown")),
    }
}

fn convert_unlike(attribute: &str, pattern: &str) -> Converted {
    if pattern == ".*" {
        return Converted::exact(attribute, Operator::DoesNotExist, Vec::new());
    }
    let Some(values) = alternatives(pattern) else {
        return Converted::lost("no operator negates a regular expression; list the values under NotIn");
    };
    let mut converted = Converted::exact(attribute, Operator::NotIn, values);
    let has_unescaped_dot = pattern.replace(r"\.", "").contains('.');
    if has_unescaped_dot {
        converted.note = Some("becomes NotIn, in which a dot stands only for a dot".into());
    }
    converted
}

fn is_supported_pattern(pattern: &str) -> bool {
    Patterns::default().compile(pattern).is_ok()
}

/// The words of a pattern such as `a|b` or `(a|b)`. A pattern that uses any other syntax gives `None`.
fn alternatives(pattern: &str) -> Option<Vec<String>> {
    let without_brackets = pattern.strip_prefix('(').and_then(|rest| rest.strip_suffix(')')).unwrap_or(pattern);
    let words = without_brackets.replace(r"\.", ".");
    if !words.chars().all(|c| c.is_alphanumeric() || "|._-/:".contains(c)) {
        return None;
    }
    Some(words.split('|').map(Into::into).collect())
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn a_constraint_keeps_its_meaning_or_gets_a_note() {
        for (operator, value, becomes, noted) in [
            ("CLUSTER", "r1", json!(["In", ["r1"]]), false),
            ("LIKE", "r[1-3]", json!(["Matches", ["r[1-3]"]]), false),
            ("UNLIKE", r"(a\.b|c)", json!(["NotIn", ["a.b", "c"]]), false),
            ("UNLIKE", ".*", json!(["DoesNotExist", null]), false),
            ("UNLIKE", "10.0.0.5", json!(["NotIn", ["10.0.0.5"]]), true),
            ("UNLIKE", "r[1-3]", json!(null), true),
            ("LIKE", "(?!r1).*", json!(null), true),
            ("CLUSTER", "", json!(null), true),
            ("MAX_PER", "2", json!(null), true),
            ("NEAR", "r1", json!(null), true),
        ] {
            let Converted { constraint, note } = convert("rack", operator, value);
            let found = json!(constraint.map(|constraint| (constraint.operator, constraint.values)));
            assert_eq!((found, note.is_some()), (becomes, noted), "{operator} {value}");
        }
    }
}
