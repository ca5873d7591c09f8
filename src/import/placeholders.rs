//! Finds Aurora's `{{mustache}}` placeholders in a text.

use std::collections::BTreeSet;

use regex_lite::Regex;

/// Every `{{name}}` in the text, with its braces.
pub fn find(text: &str) -> BTreeSet<&str> {
    let Ok(pattern) = Regex::new(r"\{\{[^{}]+\}\}") else { return BTreeSet::new() };
    pattern.find_iter(text).map(|found| found.as_str()).collect()
}
