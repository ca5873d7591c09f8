//! Parses why an agent could not start a task. Mesos gives one reason for all causes, so only the message tells.

use crate::jobs::summary::step::Failure;
use gpujob_core::api::Reason;
use gpujob_core::model::upload_address::TICKET_PREFIX;

const ISOLATOR_SIGNS: [&str; 4] = [
    "Unsupported container image type",
    "Volumes in ContainerInfo is not supported",
    "' isolator",
    "root filesystems not supported",
];
const IMAGE_SIGNS: [&str; 7] = ["image", "manifest", "blob", "curl", "unexpected http response", "docker", "auth"];

/// Returns `what`, followed by the first line of Mesos's message.
pub fn with_message(what: &str, message: &str) -> String {
    format!("{what}: {}", message.lines().next().unwrap_or("Mesos gave no reason"))
}

pub fn lacks_isolator(message: &str) -> bool {
    let words = without_quoted_text(message);
    ISOLATOR_SIGNS.iter().any(|sign| words.contains(sign))
}

/// Drops the paths and names that Mesos quotes, since they can contain any word: `/data/imagenet` contains "image".
fn without_quoted_text(message: &str) -> String {
    message.split('\'').step_by(2).collect::<Vec<_>>().join("''")
}

/// The volume's `hostPath`, if the message says that the agent lacks it.
pub fn missing_host_path(message: &str) -> Option<&str> {
    let (before, _) = message.split_once("' in HOST_PATH volume does not exist")?;
    Some(before.split_once("Path '")?.1)
}

pub fn is_failed_download(message: &str) -> bool {
    without_quoted_text(message).to_lowercase().contains("failed to fetch all uris")
}

/// A pull that the agent's timeout cuts short is reported as a discarded launch, sometimes with more after it.
pub fn was_cut_short(message: &str) -> bool {
    message.split(';').any(|part| part.ends_with(": discarded"))
}

/// The detail follows "STEP on HOST" in a message.
pub fn explain(message: &str) -> Failure {
    if let Some(path) = missing_host_path(message) {
        // The path is left out here, because it grants access to the upload.
        if path.rsplit('/').next().is_some_and(|name| name.starts_with(TICKET_PREFIX)) {
            let detail = "could not read the upload: the agent lacks the store's folder; mount that folder on the \
                          agents at the path that --store names";
            return Failure { reason: Reason::FetchFailed, detail: detail.into() };
        }
        let detail = format!(
            "could not be started: the agent has no {path}; mend the volume's hostPath, or keep the step to the agents \
             that have it with agentSelector"
        );
        return Failure { reason: Reason::LaunchFailed, detail };
    }
    let lower_case = message.to_lowercase();
    let own_words = without_quoted_text(&lower_case);
    // The message is left out here, because Mesos quotes the part of the Secret that it could not parse.
    if lower_case.contains("docker config") {
        let detail = "has an imagePullSecret that is not a valid Docker config".into();
        return Failure { reason: Reason::ImagePullFailed, detail };
    }
    if let Some(detail) = registry_refusal(&lower_case) {
        return Failure { reason: Reason::ImagePullFailed, detail };
    }
    let (reason, what) = if is_failed_download(message) {
        (Reason::FetchFailed, "could not download what fetch names")
    } else if IMAGE_SIGNS.iter().any(|sign| own_words.contains(sign)) {
        (Reason::ImagePullFailed, "could not pull its image")
    } else {
        (Reason::LaunchFailed, "could not be started")
    };
    Failure { reason, detail: with_message(what, message) }
}

/// Mesos asks for Docker's manifest formats only. A registry that has the image as OCI answers 404, or sends it anyway.
fn registry_refusal(lower_case_message: &str) -> Option<String> {
    let cure = "ask an administrator for gpujob's --image-proxy, copy it with `skopeo copy --format v2s2`, or build it \
                with `--provenance=false --output type=registry,oci-mediatypes=false`";
    let has = |text| lower_case_message.contains(text);
    if has("unsupported manifest mime type") {
        Some(format!("could not pull its image, which is in the OCI format that Mesos cannot read; {cure}"))
    } else if has("'404 not found' when trying to get the manifest") {
        Some(format!(
            "could not pull its image (404): the name or tag is wrong, or the image is in the OCI format, which Mesos \
             cannot read; if so, {cure}"
        ))
    } else if has("'401 unauthorized'") || has("'403 forbidden'") || has("unexpected basic authorization response") {
        Some("could not pull its image: the registry refused access; check the name, and that imagePullSecret has a login for that registry".into())
    } else {
        None
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_word_in_a_path_is_not_taken_for_the_cause() {
        for (message, reason, says) in [
            (
                "Path '/data/imagenet' in HOST_PATH volume does not exist",
                Reason::LaunchFailed,
                "has no /data/imagenet;",
            ),
            ("Absolute container path '/home/author' does not exist", Reason::LaunchFailed, "'/home/author' does not"),
            ("Failed to create the mount point at '/docker/blobs': EROFS", Reason::LaunchFailed, "mount point"),
            ("Failed to pull image 'trainer'", Reason::ImagePullFailed, "could not pull"),
            ("Failed to perform 'curl': curl: (7) Failed to connect", Reason::ImagePullFailed, "could not pull"),
        ] {
            let failure = explain(&format!("Failed to launch container: {message}"));
            assert!(failure.reason == reason && failure.detail.contains(says), "{failure:?}");
        }
    }
}
