//! Finds and fills in Aurora's `{{mustache}}` bindings.

use std::collections::BTreeSet;

use regex_lite::Regex;

/// Every `{{name}}` in the text, with its braces.
pub fn find(text: &str) -> BTreeSet<&str> {
    let Ok(pattern) = Regex::new(r"\{\{[^{}]+\}\}") else { return BTreeSet::new() };
    pattern.find_iter(text).map(|found| found.as_str()).collect()
}

/// A binding whose value is known at import time.
pub struct Binding {
    name: &'static str,
    value: String,
}

impl Binding {
    pub fn new(name: &'static str, value: &str) -> Self {
        Self { name, value: value.into() }
    }
}

pub fn fill(text: &str, bindings: &[Binding]) -> String {
    let mut text = text.to_owned();
    for binding in bindings {
        let placeholder = ["{{", binding.name, "}}"].concat();
        text = text.replace(&placeholder, &binding.value);
    }
    text
}
