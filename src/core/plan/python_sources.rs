//! What the key of a step's Python environment is worked out from. The store does that, since the key has files of the
//! upload.

use std::collections::BTreeMap;

use serde_json::json;

use super::json_hash::json_hash;
use super::references::Inputs;
use super::step::{GangPlan, StepPlan};
use crate::api::StepStatus;
use crate::model::digest::ContentDigest;

/// The part that is not in the plan, since ConfigMaps can supply it.
pub struct Sources {
    pub files: BTreeMap<String, Vec<u8>>,
    /// The name of a Secret and its key stand for its value. Status must not have a digest of a value that could be
    /// guessed, and a new password must not change the versions.
    pub variables: BTreeMap<String, String>,
    own_digest: String,
}

impl Sources {
    pub fn new(plan: &StepPlan, inputs: &Inputs) -> Self {
        let Inputs { files, environment: mut variables, secret_origins, .. } =
            inputs.of_task(plan, plan.gang().map(GangPlan::first_worker));
        variables.extend(secret_origins.into_iter().map(|(name, origin)| (name, format!("secret:{origin}"))));
        let of_files = BTreeMap::from_iter(files.iter().map(|(path, content)| (path, ContentDigest::of(content))));
        let own_digest = json_hash(json!({"files": of_files, "variables": variables}));
        Self { files, variables, own_digest }
    }

    /// What `PythonStatus::source` should be.
    pub fn digest(&self, step: &StepStatus, plan: &StepPlan) -> String {
        let declaration = plan.python.as_ref().map(|python| &python.declaration);
        json_hash(json!([basis(step, plan), declaration, plan.upload, self.own_digest]))
    }

    /// Whether the key in the step's status was worked out from these sources.
    pub fn are_those_of(&self, step: &StepStatus, plan: &StepPlan) -> bool {
        step.python.as_ref().is_some_and(|python| python.source == self.digest(step, plan))
    }
}

/// What the key has besides the declaration, the files and the variables.
pub fn basis(step: &StepStatus, plan: &StepPlan) -> ContentDigest {
    let index = plan.python.as_ref().and_then(|python| python.site.index.as_ref());
    let image = plan.first_worker().image.as_ref();
    let pinned = image.and_then(|name| step.image_digests.as_ref()?.get(name));
    let parts = json!({"image": pinned.or(image), "index": index, "user": plan.user, "volumes": plan.volumes});
    ContentDigest::of(json_hash(parts).as_bytes())
}
