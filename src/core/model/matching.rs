//! Whether an agent's attributes meet a step's selector and constraints.

use std::cmp::Ordering;
use std::collections::BTreeMap;
use std::sync::Arc;

use regex_lite::Regex;

use super::gpu::GpuVendor;
use super::patterns::Patterns;
use crate::api::{Constraint, Operator};

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Attribute {
    /// A text or a scalar, or the items of a set.
    Values(Vec<String>),
    Ranges(Vec<(u64, u64)>),
}

pub type Attributes = BTreeMap<String, Attribute>;

/// A constraint that is compiled for matching. Cloning is cheap.
#[derive(Clone, Debug)]
pub struct Rule(Arc<CompiledRule>);

#[derive(Debug)]
struct CompiledRule {
    attribute: String,
    operator: Operator,
    values: Vec<String>,
    index: ValueIndex,
    patterns: Vec<Arc<Regex>>,
}

impl Ord for Rule {
    fn cmp(&self, other: &Self) -> Ordering {
        if Arc::ptr_eq(&self.0, &other.0) {
            return Ordering::Equal;
        }
        (self.attribute(), self.operator(), self.values()).cmp(&(other.attribute(), other.operator(), other.values()))
    }
}

impl PartialOrd for Rule {
    fn partial_cmp(&self, other: &Self) -> Option<Ordering> {
        Some(self.cmp(other))
    }
}

impl PartialEq for Rule {
    fn eq(&self, other: &Self) -> bool {
        self.cmp(other).is_eq()
    }
}

impl Eq for Rule {}

/// A rule's values, sorted for binary search, since each rule is tried on every agent.
#[derive(Debug)]
struct ValueIndex {
    /// The positions of the values, sorted by their text.
    by_text: Vec<usize>,
    numbers: Vec<f64>,
    integers: Vec<u64>,
}

impl ValueIndex {
    fn new(values: &[String]) -> Self {
        let mut index = Self {
            by_text: (0..values.len()).collect(),
            numbers: values.iter().filter_map(|value| number(value)).collect(),
            integers: values.iter().filter_map(|value| value.parse().ok()).collect(),
        };
        index.by_text.sort_by_key(|position| &values[*position]);
        index.numbers.sort_by(f64::total_cmp);
        index.integers.sort();
        index
    }

    /// Whether the attribute has one of `values`, which must be the list that this index was built from.
    fn overlaps(&self, values: &[String], attribute: &Attribute) -> bool {
        if let Attribute::Ranges(ranges) = attribute
            && ranges.iter().any(|(low, high)| has_one_between(&self.integers, *low, *high))
        {
            return true;
        }
        attribute.any(|text| {
            let is_listed = self.by_text.binary_search_by_key(&text, |position| values[*position].as_str()).is_ok();
            // Numbers also match by value, since Mesos reports an attribute `12.0` as 12.
            is_listed || !self.numbers.is_empty() && number(text).is_some_and(|n| has_one_between(&self.numbers, n, n))
        })
    }
}

fn has_one_between<T: PartialOrd>(sorted: &[T], low: T, high: T) -> bool {
    sorted.get(sorted.partition_point(|item| *item < low)).is_some_and(|item| *item <= high)
}

/// Compares two numbers, or else two dotted versions part by part. Gives `None` for any other text.
fn exceeds(left: &str, right: &str) -> Option<bool> {
    match (number(left), number(right)) {
        (Some(left), Some(right)) => Some(left > right),
        _ => Some(version(left)? > version(right)?),
    }
}

/// Accepts only plain decimals. Rust would also parse `inf` and `1e3`, which in an attribute are names.
fn number(text: &str) -> Option<f64> {
    if !text.bytes().all(|byte| byte.is_ascii_digit() || b".-".contains(&byte)) {
        return None;
    }
    text.parse().ok()
}

/// Zeros at the end are dropped, so that 1.2.0 equals 1.2.
fn version(text: &str) -> Option<Vec<u64>> {
    let mut parts = text.split('.').map(|part| part.parse().ok()).collect::<Option<Vec<u64>>>()?;
    while parts.last() == Some(&0) {
        parts.pop();
    }
    Some(parts)
}

impl Attribute {
    /// Whether any value passes `test`. Only the two ends of a range are tested.
    fn any(&self, test: impl Fn(&str) -> bool) -> bool {
        match self {
            Self::Values(values) => values.iter().any(|value| test(value)),
            Self::Ranges(ranges) => ranges.iter().any(|(low, high)| test(&low.to_string()) || test(&high.to_string())),
        }
    }
}

impl Rule {
    /// An error's text is worded to follow the field name `values`, as in "must be left out for Exists".
    pub fn new(constraint: &Constraint, known_patterns: &mut Patterns) -> Result<Self, String> {
        let operator = constraint.operator;
        let values = constraint.values.clone().unwrap_or_default();
        match (operator, &values[..]) {
            (Operator::Exists | Operator::DoesNotExist, []) => {}
            (Operator::Exists | Operator::DoesNotExist, _) => return Err(format!("must be left out for {operator:?}")),
            (Operator::Gt | Operator::Lt, [value]) if exceeds(value, value).is_some() => {}
            (Operator::Gt | Operator::Lt, _) => return Err("must be one number or dotted version".into()),
            (_, []) => return Err(format!("must list at least one value for {operator:?}")),
            _ => {}
        }
        let mut patterns = Vec::new();
        if operator == Operator::Matches {
            for value in &values {
                patterns.push(known_patterns.compile(value)?);
            }
        }
        let attribute = constraint.attribute.clone();
        let index = ValueIndex::new(&values);
        Ok(Self(Arc::new(CompiledRule { attribute, operator, values, index, patterns })))
    }

    /// Holds only on the agents of that host name.
    pub fn on_host(host: &str) -> Self {
        let values = vec![host.to_owned()];
        let (attribute, index) = ("hostname".into(), ValueIndex::new(&values));
        Self(Arc::new(CompiledRule { attribute, operator: Operator::In, values, index, patterns: Vec::new() }))
    }

    pub fn attribute(&self) -> &str {
        &self.0.attribute
    }

    pub fn operator(&self) -> Operator {
        self.0.operator
    }

    pub fn values(&self) -> &[String] {
        &self.0.values
    }

    /// An attribute that is a set or a range matches if any of its members does.
    pub fn holds(&self, attributes: &Attributes) -> bool {
        let CompiledRule { attribute, operator, values, index, patterns } = &*self.0;
        let Some(found) = attributes.get(attribute) else {
            return matches!(operator, Operator::NotIn | Operator::DoesNotExist);
        };
        match operator {
            Operator::In => index.overlaps(values, found),
            Operator::NotIn => !index.overlaps(values, found),
            Operator::Exists => true,
            Operator::DoesNotExist => false,
            Operator::Gt => found.any(|value| values.iter().any(|bound| exceeds(value, bound) == Some(true))),
            Operator::Lt => found.any(|value| values.iter().any(|bound| exceeds(bound, value) == Some(true))),
            Operator::Matches => found.any(|value| patterns.iter().any(|pattern| pattern.is_match(value))),
        }
    }

    pub fn describe(&self) -> String {
        format!("{} {:?} {}", self.attribute(), self.operator(), self.values().join(", ")).trim_end().into()
    }
}

/// Whether Mesos counts the agent's GPUs but lets every task open all of them.
pub fn is_unfenced(attributes: &Attributes) -> bool {
    is_set_to_none(attributes, "gpu_isolation")
}

pub fn skips_gpu_checks(attributes: &Attributes) -> bool {
    is_set_to_none(attributes, "gpu_checks")
}

fn is_set_to_none(attributes: &Attributes, name: &str) -> bool {
    matches!(attributes.get(name), Some(Attribute::Values(values)) if values == &["none"])
}

pub fn gpu_vendor(attributes: &Attributes) -> Option<GpuVendor> {
    let Some(Attribute::Values(values)) = attributes.get("gpu_vendor") else { return None };
    match &values[..] {
        [vendor] if vendor.eq_ignore_ascii_case("nvidia") => Some(GpuVendor::Nvidia),
        [vendor] if vendor.eq_ignore_ascii_case("amd") => Some(GpuVendor::Amd),
        _ => None,
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use Operator::*;

    fn rule(attribute: &str, operator: Operator, values: &[&str]) -> Result<Rule, String> {
        let values = Some(values.iter().map(|value| value.to_string()).collect());
        Rule::new(&Constraint { attribute: attribute.into(), operator, values }, &mut Patterns::default())
    }

    #[test]
    fn every_operator_works_on_every_kind_of_attribute() {
        let values = |items: &[&str]| Attribute::Values(items.iter().map(|item| item.to_string()).collect());
        let agent = [
            ("model", values(&["a100"])),
            ("cuda", values(&["12"])),
            ("driver", values(&["535.104.5"])),
            ("links", values(&["ib", "nvlink"])),
            ("racks", Attribute::Ranges(vec![(3, 7)])),
        ];
        let agent = agent.map(|(name, value)| (name.to_owned(), value)).into();
        for (attribute, operator, wanted, holds) in [
            ("model", In, &["v100", "a100"][..], true),
            ("model", NotIn, &["a100"], false),
            ("model", Matches, &["[ah]100"], true),
            ("model", Matches, &["a10"], false),
            ("model", Gt, &["1"], false),
            ("cuda", In, &["12.0"], true),
            ("cuda", Gt, &["11.8"], true),
            ("cuda", Lt, &["12"], false),
            ("driver", Gt, &["535.86"], true),
            ("links", In, &["nvlink"], true),
            ("racks", In, &["5"], true),
            ("racks", In, &["8", "2", "x"], false),
            ("racks", In, &["9", "7.0"], true),
            ("racks", Gt, &["7"], false),
            ("absent", NotIn, &["x"], true),
            ("absent", Exists, &[], false),
            ("absent", DoesNotExist, &[], true),
        ] {
            assert_eq!(
                rule(attribute, operator, wanted).unwrap().holds(&agent),
                holds,
                "{attribute} {operator:?} {wanted:?}"
            );
        }
    }

    #[test]
    fn a_rule_that_means_nothing_is_refused() {
        for (operator, values) in [
            (In, &[][..]),
            (Exists, &["x"]),
            (Gt, &["big"]),
            (Lt, &["1", "2"]),
            (Matches, &["a)|(b"]),
            (Matches, &["(a{999}){999}"]),
        ] {
            assert!(rule("a", operator, values).is_err(), "{operator:?} {values:?}");
        }
    }
}
