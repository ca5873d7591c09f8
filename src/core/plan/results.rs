//! What a step keeps in the store, and what it takes from there.

use std::collections::BTreeMap;

use super::paths;
use crate::api::{FieldError, Step};

#[derive(Clone, Debug, Default, PartialEq)]
pub struct ResultsPlan {
    /// Each artifact's path, by its name. A path is normalised, and is `.` for the whole working directory.
    pub artifacts: BTreeMap<String, String>,
    /// Sorted by path.
    pub uses: Vec<UsePlan>,
    /// The artifact whose lines are the array's values.
    pub values_from: Option<ArtifactName>,
    pub is_cached: bool,
    /// Set if the step saves its changes.
    pub max_changed_bytes: Option<u64>,
}

/// The plan of a step that has none of these fields.
pub static NO_RESULTS: ResultsPlan = ResultsPlan {
    artifacts: BTreeMap::new(),
    uses: Vec::new(),
    values_from: None,
    is_cached: false,
    max_changed_bytes: None,
};

#[derive(Clone, Debug, PartialEq, serde::Serialize)]
pub struct ArtifactName {
    pub step: String,
    pub artifact: String,
}

#[derive(Clone, Debug, PartialEq, serde::Serialize)]
pub struct UsePlan {
    /// `None` for the step's own job.
    pub job: Option<String>,
    pub source: ArtifactName,
    /// Normalised, and relative to the working directory.
    pub path: String,
    pub is_per_index: bool,
}

impl ResultsPlan {
    /// Checks what needs no other step. An error's path is relative to the step.
    pub fn new(step: &Step) -> Result<Self, FieldError> {
        let mut plan = Self { is_cached: step.cache == Some(true), ..Self::default() };
        for (name, path) in step.artifacts.iter().flatten() {
            let path =
                paths::relative(path).map_err(|problem| FieldError::new(format!("artifacts.{name}"), problem))?;
            plan.artifacts.insert(name.clone(), path);
        }
        for (position, used) in step.uses.iter().flatten().enumerate() {
            let path = paths::relative(used.path.as_ref().unwrap_or(&used.artifact))
                .map_err(|problem| FieldError::new(format!("uses[{position}].path"), problem))?;
            let source = ArtifactName { step: used.step.clone(), artifact: used.artifact.clone() };
            plan.uses.push(UsePlan { job: used.job.clone(), source, path, is_per_index: used.per_index == Some(true) });
        }
        plan.uses.sort_by(|one, other| one.path.cmp(&other.path));
        if let Some(changes) = &step.save_changes {
            let mebibytes = super::settings::mebibytes("saveChanges.maxSize", &Some(changes.max_size.clone()))?;
            plan.max_changed_bytes = mebibytes.map(|mebibytes| mebibytes.saturating_mul(1 << 20));
        }
        Ok(plan)
    }
}
