//! Finds the GpuJobs among several manifests that would wait for each other.

use std::collections::BTreeMap;

use super::file::Document;
use super::metadata::text_field;
use super::problem::Problem;
use gpujob_core::api::decode_spec;
use gpujob_core::model::ids::JobRef;
use gpujob_core::plan::Plan;
use gpujob_core::plan::policy::Policy;
use gpujob_core::plan::waits::{self, Wait, WaitingJob};

pub struct WaitingJobs {
    /// The namespace of an object that names none.
    default_namespace: String,
    by_namespace: BTreeMap<String, BTreeMap<String, Entry>>,
}

struct Entry {
    file: String,
    document: Document,
    plan: Plan,
    waits: Vec<Wait>,
}

impl WaitingJobs {
    pub fn new(default_namespace: &str) -> Self {
        Self { default_namespace: default_namespace.into(), by_namespace: BTreeMap::new() }
    }

    /// Keeps the document if it is a valid GpuJob that waits for another.
    pub fn add(&mut self, file: &str, document: Document) {
        let metadata = &document.value["metadata"];
        let spec = &document.value["spec"];
        let has_uses = spec["steps"].as_array().into_iter().flatten().any(|step| step["uses"].is_array());
        if document.own_kind() != Some("GpuJob") || spec["after"].is_null() && !has_uses {
            return;
        }
        let (Some(name), Ok(spec)) = (text_field(metadata, "name"), decode_spec(&spec.to_string())) else { return };
        let Ok(plan) = Plan::new(&spec, &JobRef::default(), &Policy::unlimited()) else { return };
        let namespace = text_field(metadata, "namespace").unwrap_or(&self.default_namespace);
        let jobs = self.by_namespace.entry(namespace.into()).or_default();
        jobs.insert(name.into(), Entry { file: file.into(), waits: waits::certain(&plan), plan, document });
    }

    /// An error for each job in a cycle, with the name of the job's file.
    pub fn cycles(&self) -> Vec<(&str, Problem)> {
        let mut problems = Vec::new();
        for entries in self.by_namespace.values() {
            let jobs = entries
                .iter()
                .map(|(name, entry)| (name.as_str(), WaitingJob { plan: &entry.plan, waits: &entry.waits }));
            for deadlock in waits::find_deadlocks(&jobs.collect()) {
                let entry = &entries[deadlock.job];
                problems.push((entry.file.as_str(), entry.document.locate(&deadlock.error)));
            }
        }
        problems
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::manifest::file::File;

    #[test]
    fn a_cycle_across_files_is_reported_at_each_field_within_one_namespace() {
        let cycles_with = |namespace_of_b: &str| {
            let mut jobs = WaitingJobs::new("team");
            for (name, namespace, other) in [("a", "", "b"), ("b", namespace_of_b, "a")] {
                let text = format!(
                    "kind: GpuJob\nmetadata: {{name: {name}, {namespace}}}\nspec:\n  steps: [{{name: s, script: x}}]\n  \
                     after: [{{job: {other}}}]"
                );
                jobs.add(name, File::read(text.as_bytes()).unwrap().documents.remove(0));
            }
            let line = |(file, problem): (&str, Problem)| format!("{file}:{}: {}", problem.line, problem.message);
            Vec::from_iter(jobs.cycles().into_iter().map(line))
        };
        assert_eq!(
            cycles_with("namespace: team"),
            [
                "b:5: spec.after[0] makes jobs wait for each other (b -> a -> b); remove one of these waits",
                "a:5: spec.after[0] makes jobs wait for each other (a -> b -> a); remove one of these waits",
            ]
        );
        assert!(cycles_with("namespace: other").is_empty());
    }
}
