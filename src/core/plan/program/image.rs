//! Adapts a step's image to Mesos, which treats names and credentials differently from Docker and Kubernetes.

use serde_json::Value;

use super::attempt::Attempt;
use crate::api::PullPolicy;
use crate::model::image::{WrittenName, login_of, name_for_mesos};
use crate::model::program::Image;
use crate::plan::references::Inputs;
use crate::plan::step::StepPlan;

pub fn of_step(step: &StepPlan, inputs: &Inputs, attempt: &Attempt) -> Option<Image> {
    let name = step.image.as_deref()?;
    let must_pull = attempt.must_pull;
    if let Some(pinned) = &attempt.pinned_image {
        // The pull policy does not matter, since the name has the digest.
        let docker_config = inputs.docker_config.as_deref().and_then(|config| pinned.config_for_agents(config));
        return Some(Image { name: pinned.name_for_agents(), always_pull: must_pull, docker_config });
    }
    Some(Image {
        name: name_for_mesos(name),
        always_pull: must_pull || step.image_pull_policy.unwrap_or(default_policy(name)) == PullPolicy::Always,
        docker_config: inputs.docker_config.as_deref().map(with_auth),
    })
}

/// The name under which an agent keeps the image, without its tag or digest.
pub fn repository(name: &str) -> String {
    name_for_mesos(WrittenName::split(name).path)
}

/// The pull policy that Kubernetes would default to.
fn default_policy(name: &str) -> PullPolicy {
    let written = WrittenName::split(name);
    match written.tag {
        Some("latest") => PullPolicy::Always,
        None if written.digest.is_none() => PullPolicy::Always,
        _ => PullPolicy::IfNotPresent,
    }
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
