//! Decodes an agent's attributes.

use std::sync::Arc;

use super::wire;
use gpujob_core::model::matching::{Attribute, Attributes};

/// Also adds the attribute `hostname`, unless the agent has one of that name.
pub fn decode(all: &[wire::Attribute], hostname: &str) -> Arc<Attributes> {
    let mut attributes = Attributes::new();
    for attribute in all {
        let entry = attributes.entry(attribute.name.clone()).or_insert(Attribute::Values(Vec::new()));
        if let Some(ranges) = &attribute.ranges {
            *entry = Attribute::Ranges(ranges.ranges.iter().map(|range| (range.first, range.last)).collect());
        } else if let Attribute::Values(values) = entry {
            // Collect the values of a repeated name into one set, since an agent's flags cannot declare a set.
            append_values(values, attribute);
        }
    }
    attributes.entry("hostname".into()).or_insert(Attribute::Values(vec![hostname.into()]));
    Arc::new(attributes)
}

fn append_values(values: &mut Vec<String>, attribute: &wire::Attribute) {
    if let Some(text) = &attribute.text {
        values.push(text.value.clone());
    }
    if let Some(scalar) = attribute.scalar {
        values.push(scalar.value.to_string());
    }
    if let Some(set) = &attribute.set {
        values.extend_from_slice(&set.items);
    }
}
