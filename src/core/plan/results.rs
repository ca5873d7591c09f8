//! What a step keeps in the store, and what it takes from there.

use std::collections::BTreeMap;

use super::{expression, paths, settings, variables};
use crate::api::{FieldError, InField, Step, Use};

/// The most artifacts, and the most uses, of one step.
const MAX_ENTRIES: usize = 32;
/// What an entry in `StepResults` takes besides its key.
const DIGEST_ENTRY_BYTES: usize = 80;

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
        let mut uses = uses_as_written(step)?;
        uses.sort_by(|one, other| one.path.cmp(&other.path));
        let max_size = step.save_changes.as_ref().map(|changes| changes.max_size.clone());
        let max_mebibytes = settings::mebibytes("saveChanges.maxSize", &max_size)?;
        Ok(Self {
            artifacts: plan_artifacts(step)?,
            uses,
            values_from: step.array.as_ref().and_then(|array| artifact_named_by(array.values_from.as_ref()?)),
            is_cached: step.cache == Some(true),
            max_changed_bytes: max_mebibytes.map(|mebibytes| mebibytes.saturating_mul(1 << 20)),
        })
    }

    /// The room that the step's digests take in status. A cached step has a digest for each use, as part of its key.
    pub(super) fn status_bytes(&self) -> usize {
        let of_other_jobs = self.uses.iter().filter(|used| used.job.is_some());
        let in_key = if self.is_cached { self.uses.as_slice() } else { &[] };
        let keys = self.artifacts.keys().chain(of_other_jobs.chain(in_key).map(|used| &used.path));
        // The API server's JSON spends up to six bytes on a character that it escapes.
        let escaped = |key: &str| key.matches(['<', '>', '&', '"', '\\', '\u{2028}', '\u{2029}']).count();
        keys.map(|key| key.len() + 5 * escaped(key) + DIGEST_ENTRY_BYTES).sum()
    }
}

fn plan_artifacts(step: &Step) -> Result<BTreeMap<String, String>, FieldError> {
    let mut artifacts = BTreeMap::new();
    for (name, path) in step.artifacts.iter().flatten() {
        if artifacts.len() == MAX_ENTRIES {
            return Err(FieldError::new("artifacts", format!("has over {MAX_ENTRIES} entries; name whole folders")));
        }
        variables::check_key(name)
            .and(variables::check_value_name(name))
            .map_err(|problem| FieldError::with_colon("artifacts", problem))?;
        artifacts.insert(name.clone(), paths::in_working_directory(path).in_field(&format!("artifacts.{name}"))?);
    }
    Ok(artifacts)
}

/// The step's uses in the order of the spec, which is the order that an error has to name them in.
pub(super) fn uses_as_written(step: &Step) -> Result<Vec<UsePlan>, FieldError> {
    let written = step.uses.as_deref().unwrap_or_default();
    if written.len() > MAX_ENTRIES {
        return Err(FieldError::new("uses", format!("has over {MAX_ENTRIES} entries; use whole folders")));
    }
    let plan = |(index, used)| plan_use(used).map_err(|error| error.within(&format!("uses[{index}]")));
    written.iter().enumerate().map(plan).collect()
}

fn plan_use(used: &Use) -> Result<UsePlan, FieldError> {
    variables::check_value_name(&used.artifact).map_err(|problem| FieldError::with_colon("artifact", problem))?;
    let path = paths::in_working_directory(used.path.as_ref().unwrap_or(&used.artifact)).in_field("path")?;
    if path == "." {
        return Err(FieldError::new("path", "is the working directory itself; name a file or a folder in it"));
    }
    let source = ArtifactName { step: used.step.clone(), artifact: used.artifact.clone() };
    Ok(UsePlan { job: used.job.clone(), source, path, is_per_index: used.per_index == Some(true) })
}

/// Gives `None` unless the whole expression is `steps.STEP.artifacts.NAME`.
fn artifact_named_by(text: &str) -> Option<ArtifactName> {
    // Parsing is slow, and any other expression is parsed again when it is compiled.
    if !text.contains("artifacts") {
        return None;
    }
    match &expression::as_path(text)?[..] {
        [root, step, kind, artifact] if root == "steps" && kind == "artifacts" => {
            Some(ArtifactName { step: step.clone(), artifact: artifact.clone() })
        }
        _ => None,
    }
}
