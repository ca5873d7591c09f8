//! Finds the artifacts that a ready step uses.

use std::collections::BTreeMap;

use crate::jobs::summary::step::Failure;
use gpujob_core::api::{JobStatus, Reason, StepPhase, StepStatus};
use gpujob_core::model::digest::ContentDigest;
use gpujob_core::model::ids::JobRef;
use gpujob_core::model::results::UsedArtifact;
use gpujob_core::plan::StepPlan;
use gpujob_core::plan::references::WantedArtifact;
use gpujob_core::plan::results::{ArtifactName, UsePlan};

fn source_of<'a>(status: &'a JobStatus, name: &ArtifactName) -> Option<&'a StepStatus> {
    status.steps.iter().find(|step| step.name == name.step)
}

/// The digest of an ancestor's artifact. A failure's detail follows "STEP cannot run: ".
pub fn digest_of(status: &JobStatus, name: &ArtifactName) -> Result<ContentDigest, Failure> {
    let source = source_of(status, name);
    let digest = source.and_then(|source| source.results.as_ref()?.artifacts.get(&name.artifact)?.parse().ok());
    digest.ok_or_else(|| unavailable(name, source))
}

fn unavailable(name: &ArtifactName, source: Option<&StepStatus>) -> Failure {
    let ArtifactName { step, artifact } = name;
    let why = match source.map(|source| source.phase) {
        Some(StepPhase::Failed) => {
            format!("failed; to skip this step then, give it if: steps[\"{step}\"].phase == \"Succeeded\"")
        }
        Some(StepPhase::Skipped) => {
            format!("was skipped; to skip this step too, give it if: steps[\"{step}\"].phase == \"Succeeded\"")
        }
        _ => format!("has none on record; run it again with gpujob retry --from {step}"),
    };
    Failure {
        reason: Reason::ArtifactUnavailable,
        detail: format!("it needs the artifact {artifact} of {step}, which {why}"),
    }
}

/// The digest of each artifact that all of the step's tasks get, by its path.
pub fn whole<'a>(
    status: &JobStatus,
    step: &StepStatus,
    plan: &'a StepPlan,
) -> Result<BTreeMap<&'a str, ContentDigest>, Failure> {
    let mut digests = BTreeMap::new();
    for UsePlan { job, source, path, is_per_index } in &plan.results().uses {
        if *is_per_index {
            // Only an index whose source has succeeded is launched, but a source that is skipped whole holds up none.
            let skipped = source_of(status, source).filter(|source| source.is_skipped_whole());
            if skipped.is_some() {
                return Err(unavailable(source, skipped));
            }
        } else if job.is_some() {
            let pinned = step.results.as_ref().and_then(|results| results.used_of_other_jobs.get(path)?.parse().ok());
            digests.insert(path.as_str(), pinned.ok_or_else(|| unavailable(source, None))?);
        } else {
            digests.insert(path.as_str(), digest_of(status, source)?);
        }
    }
    Ok(digests)
}

/// What has to be found in the store for the step, and with `perIndex` for each of these `indexes`.
pub fn wanted(
    job: &JobRef,
    status: &JobStatus,
    step: &StepStatus,
    plan: &StepPlan,
    indexes: &[u32],
) -> Vec<WantedArtifact> {
    let whole = whole(status, step, plan).unwrap_or_default();
    let mut wanted = Vec::new();
    for (position, used) in plan.results().uses.iter().enumerate() {
        if let Some(digest) = whole.get(used.path.as_str()) {
            wanted.push(WantedArtifact { position, index: None, artifact: UsedArtifact::Whole(*digest) });
            continue;
        }
        for &index in indexes {
            let ArtifactName { step, artifact } = used.source.clone();
            let artifact = match digest_of(status, &used.source) {
                Ok(whole) => UsedArtifact::IndexOfWhole { whole, index },
                Err(_) => UsedArtifact::IndexOnRecord { job: job.clone(), run: status.run, step, index, artifact },
            };
            wanted.push(WantedArtifact { position, index: Some(index), artifact });
        }
    }
    wanted
}
