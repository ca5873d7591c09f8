//! Adapts a step's image to Mesos, which treats names and credentials differently from Docker and Kubernetes.

use serde_json::Value;

use super::attempt::Attempt;
use crate::api::PullPolicy;
use crate::model::image::{DOCKER_HUB_REGISTRY, login_of};
use crate::model::program::Image;
use crate::plan::references::Inputs;
use crate::plan::step::StepPlan;

/// These names are replaced by Docker Hub's real address, since Mesos would take them for the registry's host.
const DOCKER_HUB_NAMES: [&str; 2] = ["docker.io", "index.docker.io"];

pub fn of_step(step: &StepPlan, inputs: &Inputs, attempt: &Attempt) -> Option<Image> {
    let name = step.image.as_deref()?;
    let must_pull = attempt.must_pull;
    if let Some(pinned) = &attempt.pinned_image {
        // The pull policy does not matter, since the name has the digest.
        let docker_config = inputs.docker_config.as_deref().and_then(|config| pinned.config_for_agents(config));
        return Some(Image { name: pinned.name_for_agents(), always_pull: must_pull, docker_config });
    }
    Some(Image {
        name: registry_name(name),
        always_pull: must_pull || step.image_pull_policy.unwrap_or(default_policy(name)) == PullPolicy::Always,
        docker_config: inputs.docker_config.as_deref().map(with_auth),
    })
}

/// The name under which an agent keeps the image, without its tag or digest.
pub fn repository(name: &str) -> String {
    let without_digest = name.split('@').next().unwrap_or_default();
    let tag_length = tag(name).map_or(0, |tag| tag.len() + 1);
    registry_name(&without_digest[..without_digest.len() - tag_length])
}

fn registry_name(name: &str) -> String {
    match name.split_once('/') {
        Some((host, repository)) if DOCKER_HUB_NAMES.contains(&host) => format!("{DOCKER_HUB_REGISTRY}/{repository}"),
        _ => name.into(),
    }
}

/// The pull policy that Kubernetes would default to.
fn default_policy(name: &str) -> PullPolicy {
    let has_digest = name.contains('@');
    match tag(name) {
        Some("latest") => PullPolicy::Always,
        None if !has_digest => PullPolicy::Always,
        _ => PullPolicy::IfNotPresent,
    }
}

fn tag(name: &str) -> Option<&str> {
    let without_digest = name.split('@').next()?;
    // A colon before the last slash belongs to a registry's port.
    let last_component = without_digest.rsplit('/').next()?;
    let (_, tag) = last_component.split_once(':')?;
    Some(tag)
}

/// Fills in the `auth` of each entry of a Docker config. Mesos reads only that field, whereas Kubernetes also accepts
/// `username` and `password`. A config that is not JSON is left for Mesos to refuse.
fn with_auth(config: &[u8]) -> Vec<u8> {
    let Ok(mut parsed) = serde_json::from_slice::<Value>(config) else { return config.into() };
    if let Some(Value::Object(entries)) = parsed.get_mut("auths") {
        for entry in entries.values_mut() {
            if let Some(login) = login_of(entry) {
                entry["auth"] = login.into();
            }
        }
    }
    parsed.to_string().into_bytes()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_latest_and_no_tag_are_pulled_each_time() {
        for (name, policy) in [
            ("trainer", PullPolicy::Always),
            ("trainer:latest", PullPolicy::Always),
            ("registry.example:5000/lab/trainer", PullPolicy::Always),
            ("registry.example:5000/lab/trainer:1.0", PullPolicy::IfNotPresent),
            ("trainer@sha256:0123", PullPolicy::IfNotPresent),
        ] {
            assert_eq!(default_policy(name), policy, "{name}");
        }
    }

    #[test]
    fn a_config_of_any_shape_keeps_what_it_has() {
        for config in
            [r#"{"auths":{"a":{"auth":"eDp5","password":"b","username":"c"}}}"#, r#"{"auths":{"a":1}}"#, "[]", "{"]
        {
            assert_eq!(with_auth(config.as_bytes()), config.as_bytes());
        }
    }
}
