//! Turns the names of other systems into distinct DNS labels.

use std::collections::{BTreeMap, BTreeSet};

use super::fields::Fields;
use gpujob_core::api::MAX_SERVICE_NAME;

/// Validation needs a namespace, but the real one is chosen only when the manifest is applied.
pub const PLACEHOLDER_NAMESPACE: &str = "default";
const MAX_LABEL: usize = 63;

/// The names given so far. They must be distinct, since all the objects of one input go to one namespace.
#[derive(Default)]
pub struct ObjectNames {
    pub jobs: Names,
    pub secrets: Names,
}

#[derive(Default)]
pub struct Names {
    taken: BTreeSet<String>,
    /// The label that [`Self::share`] has given for each wanted name.
    shared: BTreeMap<String, String>,
}

impl Names {
    /// Returns an unused DNS label. If the label differs from `wanted`, the field `key` of `source` gets a note.
    pub fn assign(&mut self, wanted: &str, source: &Fields, key: &str) -> String {
        self.assign_as(wanted, &label(wanted, MAX_LABEL), MAX_LABEL, source, key)
    }

    /// Like `assign`, for a GpuService, whose name is shorter and must start with a letter.
    pub fn assign_for_service(&mut self, wanted: &str, source: &Fields, key: &str) -> String {
        let mut first_choice = label(wanted, MAX_SERVICE_NAME);
        if first_choice.starts_with(|first: char| first.is_ascii_digit()) {
            first_choice = label(&format!("app-{first_choice}"), MAX_SERVICE_NAME);
        }
        self.assign_as(wanted, &first_choice, MAX_SERVICE_NAME, source, key)
    }

    fn assign_as(&mut self, wanted: &str, first_choice: &str, limit: usize, source: &Fields, key: &str) -> String {
        let name = self.take_unused(first_choice, limit);
        if name != first_choice {
            source.note(key, format!("{wanted:?} becomes {name}, since {first_choice} is taken"));
        } else if name != wanted {
            source.note(key, format!("{wanted:?} becomes the DNS label {name}"));
        }
        name
    }

    /// Returns the same label whenever `wanted` is the same.
    pub fn share(&mut self, wanted: &str) -> String {
        if let Some(name) = self.shared.get(wanted) {
            return name.clone();
        }
        let name = self.take_unused(wanted, MAX_LABEL);
        self.shared.insert(wanted.into(), name.clone());
        name
    }

    fn take_unused(&mut self, wanted: &str, limit: usize) -> String {
        let mut name = label(wanted, limit);
        let mut number = 1;
        while !self.taken.insert(name.clone()) {
            number += 1;
            let suffix = format!("-{number}");
            name = label(wanted, limit - suffix.len()) + &suffix;
        }
        name
    }
}

/// The DNS label for the only job of an input, whose name cannot clash.
pub fn job_name(wanted: &str) -> String {
    label(wanted, MAX_LABEL)
}

fn label(text: &str, limit: usize) -> String {
    let lower = text.to_ascii_lowercase();
    let words: Vec<_> = lower.split(|c: char| !c.is_ascii_alphanumeric()).filter(|word| !word.is_empty()).collect();
    let cut: String = words.join("-").chars().take(limit).collect();
    if cut.is_empty() { "unnamed".into() } else { cut.trim_end_matches('-').into() }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;
    use gpujob_core::model::ids::is_dns_label;

    proptest! {
        #[test]
        fn any_name_gives_distinct_labels(wanted in "\\PC{0,20}|[a-zA-Z_/.-]{55,80}") {
            let mut names = Names::default();
            let given: BTreeSet<_> = (0..12).map(|_| names.take_unused(&wanted, MAX_LABEL)).collect();
            prop_assert_eq!(given.len(), 12);
            prop_assert!(given.iter().all(|name| is_dns_label(name)));
        }
    }
}
