//! The key under which a step's result is cached: a digest of all that the step is given.
//!
//! The names of the job and the step, the resources and the placement are left out, as they are from the digest that
//! decides whether an edit runs a step again. Keys are stored, so a change here makes every cached step run once more.

use std::collections::BTreeMap;

use serde_json::{Value, json};

use super::action::Action;
use super::references;
use super::step::StepPlan;
use crate::api::StepStatus;
use crate::model::digest::ContentDigest;
use crate::model::references::{ReferenceKind, References};
use crate::model::results::CacheKey;

const SHORT_DIGITS: usize = 12;

/// Each part's stored name, and what a message calls the part.
const PARTS: [(&str, &str); 11] = [
    ("command", "its script or command"),
    ("configMaps", "its ConfigMaps"),
    ("env", "its env or inputs"),
    ("files", "its files"),
    ("form", "its user, ports, nodes, groups, outputs or artifacts"),
    ("image", "its image"),
    ("python", "its Python environment"),
    ("secrets", "its Secrets"),
    ("upload", "the upload"),
    ("uses", "the artifacts that it uses"),
    ("values", "its array's values"),
];

/// Digests by the names of `PARTS`.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Parts(BTreeMap<&'static str, ContentDigest>);

impl Parts {
    /// The parts that only an edit can change. `step` must have its expressions' values, and `used` has the digest of
    /// each used artifact by its path.
    pub fn of_plan(step: &StepPlan, used: &BTreeMap<&str, ContentDigest>) -> Self {
        // Every field is named, so that a new field cannot be forgotten here.
        let StepPlan {
            files,
            env_from,
            outputs,
            upload,
            user,
            // These are read below, from each of the step's task plans or through a method.
            action: _,
            env: _,
            kind: _,
            serving: _,
            results: _,
            // `of_software` has the first two, and `expressions` have become variables and values.
            image: _,
            python: _,
            expressions: _,
            // A step with any of these cannot be cached.
            fetch: _,
            volumes: _,
            workspace: _,
            // These say only whether, where and for how long the step runs.
            name: _,
            when: _,
            shape: _,
            membership: _,
            shared_memory_mib: _,
            image_pull_policy: _,
            image_pull_secret: _,
            timeout: _,
            warning: _,
            idle_timeout: _,
            queue_timeout: _,
            grace: _,
            retries: _,
            max_memory_mib: _,
            work_hash: _,
            settings_hash: _,
        } = step;
        let of_tasks = |value_of: fn(&StepPlan) -> Value| Vec::from_iter(step.task_plans().map(value_of));
        let groups = step.gang().into_iter().flat_map(|gang| &gang.groups);
        let form = json!({
            "user": user,
            "ports": of_tasks(|task| json!(task.ports())),
            "groups": Vec::from_iter(groups.map(|group| json!([group.name, group.count, group.is_helper]))),
            "outputs": outputs,
            "artifacts": step.results().artifacts,
        });
        Self::of_values([
            ("command", json!(of_tasks(|task| action_of(&task.action)))),
            ("env", json!([of_tasks(|task| json!(task.env)), env_from])),
            ("files", json!(files)),
            ("form", form),
            ("upload", json!(upload)),
            ("uses", json!(used)),
            ("values", json!(step.array().map(|array| json!([array.size, &*array.values])))),
        ])
    }

    /// Secrets count by their versions, since status must not have a digest of a value that could be guessed.
    pub fn of_references(step: &StepPlan, found: &References) -> Self {
        let mut config_maps = BTreeMap::new();
        for ((kind, name), contents) in found {
            if *kind == ReferenceKind::ConfigMap {
                let digests = contents.data.0.iter().map(|(key, value)| (key, ContentDigest::of(value)));
                config_maps.insert(name, BTreeMap::from_iter(digests));
            }
        }
        Self::of_values([
            ("configMaps", json!(config_maps)),
            ("secrets", json!(references::secret_versions(step, found))),
        ])
    }

    /// The image and the Python environment, as the step's status has pinned them. Without an image proxy, planning has
    /// seen that each image's name has a digest.
    pub fn of_software(step: &StepPlan, status: &StepStatus) -> Self {
        let digest_of = |name: &str| match status.image_digests.as_ref().and_then(|pinned| pinned.get(name)) {
            Some(digest) => digest.clone(),
            None => name.rsplit('@').next().unwrap_or(name).to_owned(),
        };
        let images = step.task_plans().map(|task| task.image.as_deref().map(digest_of));
        // The platforms do not count, since the choice of agent does not.
        let python = status.python.as_ref().map(|python| ("python", json!([python.key, python.versions])));
        Self::of_values([("image", json!(Vec::from_iter(images)))].into_iter().chain(python))
    }

    fn of_values(values: impl IntoIterator<Item = (&'static str, Value)>) -> Self {
        Self(values.into_iter().map(|(name, value)| (name, digest_of(value))).collect())
    }
}

fn action_of(action: &Action) -> Value {
    match action {
        Action::Script(script) => json!({"script": script}),
        Action::Command(argv) => json!({"command": argv}),
        Action::Entrypoint(arguments) => json!({"args": arguments}),
    }
}

fn digest_of(mut value: Value) -> ContentDigest {
    value.sort_all_objects();
    ContentDigest::of(value.to_string().as_bytes())
}

pub fn key(of_plan: &Parts, of_references: &Parts, of_software: &Parts) -> CacheKey {
    let parts = BTreeMap::from_iter([of_plan, of_references, of_software].into_iter().flat_map(|parts| &parts.0));
    let short =
        |(name, digest): (&&&str, &&ContentDigest)| (name.to_string(), format!("{:.SHORT_DIGITS$}", digest.hex()));
    CacheKey { digest: digest_of(json!(parts)), parts: parts.iter().map(short).collect() }
}

/// What a message calls each part in which the two keys differ.
pub fn differences(one: &CacheKey, other: &CacheKey) -> Vec<&'static str> {
    let differing = PARTS.iter().filter(|(name, _)| one.parts.get(*name) != other.parts.get(*name));
    differing.map(|(_, words)| *words).collect()
}

#[cfg(test)]
mod tests {
    use std::sync::Arc;

    use super::*;
    use crate::api::PythonStatus;
    use crate::model::hidden::Hidden;
    use crate::model::ids::JobRef;
    use crate::model::references::Contents;
    use crate::plan::Plan;
    use crate::plan::policy::Policy;

    #[derive(Clone, Copy)]
    struct Work {
        step: &'static str,
        upload: u8,
        used: &'static str,
        config: &'static str,
        secret_version: &'static str,
        image_digest: &'static str,
        versions: Option<&'static str>,
    }

    const USUAL: Work = Work {
        step: "name: a, script: x",
        upload: 1,
        used: "u",
        config: "c",
        secret_version: "1",
        image_digest: "i",
        versions: None,
    };

    fn key_of(work: Work) -> CacheKey {
        let sources = "envFrom: [{configMapRef: {name: c}}, {secretRef: {name: s}}]";
        let yaml = format!("{{upload: 'sha256:{:064}', steps: [{{{}, image: t, {sources}}}]}}", work.upload, work.step);
        let plan = Plan::new(&serde_yaml::from_str(&yaml).unwrap(), &JobRef::default(), &Policy::unlimited()).unwrap();
        let step = &plan.steps[0];
        let config = Contents { version: "1".into(), data: Hidden([("K".into(), work.config.into())].into()) };
        let secret = Contents { version: work.secret_version.into(), ..Contents::default() };
        let found = [
            ((ReferenceKind::ConfigMap, "c".into()), Arc::new(config)),
            ((ReferenceKind::Secret, "s".into()), Arc::new(secret)),
        ];
        let python = |versions: &str| PythonStatus { versions: Some(versions.into()), ..PythonStatus::default() };
        let status = StepStatus {
            image_digests: Some(Arc::new([("t".into(), work.image_digest.into())].into())),
            python: work.versions.map(python).map(Box::new),
            ..StepStatus::default()
        };
        key(
            &Parts::of_plan(step, &[("data", ContentDigest::of(work.used.as_bytes()))].into()),
            &Parts::of_references(step, &found.into()),
            &Parts::of_software(step, &status),
        )
    }

    #[test]
    fn each_change_of_the_work_changes_the_key_and_is_named() {
        let step = |step| Work { step, ..USUAL };
        for (work, named) in [
            (step("name: a, script: y"), "script"),
            (step("name: a, command: [x]"), "script"),
            (step("name: a, script: x, env: [{name: A, value: b}]"), "env"),
            (step("name: a, script: x, files: [{name: f, content: g}]"), "files"),
            (step("name: a, script: x, outputs: [loss]"), "outputs"),
            (step("name: a, script: x, artifacts: {model: m}"), "artifacts"),
            (step("name: a, script: x, nodes: 2"), "nodes"),
            (step("name: a, script: x, ports: [web]"), "ports"),
            (step("name: a, script: x, runAsUser: ada"), "user"),
            (step("name: a, script: x, array: {count: 1}"), "values"),
            (Work { upload: 2, ..USUAL }, "upload"),
            (Work { used: "v", ..USUAL }, "uses"),
            (Work { config: "d", ..USUAL }, "ConfigMaps"),
            (Work { secret_version: "2", ..USUAL }, "Secrets"),
            (Work { image_digest: "j", ..USUAL }, "image"),
            (Work { versions: Some("v"), ..USUAL }, "Python"),
        ] {
            let (usual, changed) = (key_of(USUAL), key_of(work));
            let differences = differences(&usual, &changed);
            assert!(usual.digest != changed.digest && differences.len() == 1, "{named}: {differences:?}");
            assert!(differences[0].contains(named), "{named}: {differences:?}");
        }
    }

    #[test]
    fn the_name_and_how_the_step_is_run_do_not_count() {
        let step = "name: b, script: x, resources: {memory: 9Gi}, timeoutSeconds: 9, retries: {limit: 2}";
        assert_eq!(key_of(Work { step, ..USUAL }), key_of(USUAL));
    }
}
