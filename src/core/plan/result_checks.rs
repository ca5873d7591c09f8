//! Checks that `artifacts`, `uses`, `cache` and `saveChanges` go with the rest of their step, and with the other steps.

use std::sync::Arc;

use super::branches::size_mismatch;
use super::graph::{Graph, Node};
use super::paths::is_within;
use super::policy::Policy;
use super::results::{ArtifactName, UsePlan, uses_as_written};
use super::step::StepPlan;
use crate::api::{FieldError, InField, Step};
use crate::model::image::WrittenName;
use crate::model::spelling;

pub fn check(
    written: &[Step],
    steps: &[Arc<StepPlan>],
    graph: &Graph,
    job_name: &str,
    policy: &Policy,
) -> Result<(), FieldError> {
    for (position, step) in steps.iter().enumerate().filter(|(_, step)| step.results.is_some()) {
        let checker = StepChecker { steps, step, position, node: graph.node(position), job_name, policy };
        checker.check(&written[position]).map_err(|error| error.within(&format!("spec.steps[{position}]")))?;
    }
    check_uses_in_workspace(steps, graph)
}

/// Each error's path is relative to the step.
struct StepChecker<'a> {
    steps: &'a [Arc<StepPlan>],
    step: &'a StepPlan,
    position: usize,
    node: Node,
    job_name: &'a str,
    policy: &'a Policy,
}

impl StepChecker<'_> {
    fn check(&self, written: &Step) -> Result<(), FieldError> {
        let results = self.step.results();
        self.check_executor()?;
        let uses = uses_as_written(written)?;
        for (index, used) in uses.iter().enumerate() {
            self.check_use(used)
                .and_then(|()| self.check_path_is_free(&used.path, &uses[..index]).in_field("path"))
                .map_err(|error| error.within(&format!("uses[{index}]")))?;
        }
        if let Some(source) = &results.values_from {
            self.check_values_from(source).in_field("array.valuesFrom")?;
        }
        if results.max_changed_bytes.is_some() && self.step.workspace.is_some() {
            let message = "does not go with a workspace, which other steps change too; remove it, and name the files to \
                           keep in artifacts";
            return Err(FieldError::new("saveChanges", message));
        }
        if !results.artifacts.is_empty() && self.step.array().is_some() && self.step.workspace.is_some() {
            let message = "do not go with an array in a workspace, where all indexes would write to one path; remove the \
                           workspace, or let each index write a file of its own and name their folder in a later step";
            return Err(FieldError::new("artifacts", message));
        }
        if results.is_cached {
            self.check_cache().map_err(|problem| FieldError::new("cache", format!("does not go with {problem}")))?;
        }
        Ok(())
    }

    /// Only our executor moves files to and from the store, and an entrypoint runs without it.
    fn check_executor(&self) -> Result<(), FieldError> {
        let results = self.step.results();
        let saver = self.step.first_worker();
        let field = if !results.artifacts.is_empty() && saver.is_entrypoint() {
            "artifacts"
        } else if results.max_changed_bytes.is_some() && saver.is_entrypoint() {
            "saveChanges"
        } else if !results.uses.is_empty() && self.step.task_plans().any(StepPlan::is_entrypoint) {
            "uses"
        } else {
            return Ok(());
        };
        Err(FieldError::new(field, "cannot be set for a step that runs its image's entrypoint; set command"))
    }

    /// An error's path is relative to the use.
    fn check_use(&self, used: &UsePlan) -> Result<(), FieldError> {
        if let Some(job) = &used.job {
            if job == self.job_name {
                return Err(FieldError::new("job", format!("is {job}, this job itself; remove job")));
            }
            if used.is_per_index {
                let message =
                    "does not go with job; remove perIndex, and read the folder $GPUJOB_INDEX of the artifact";
                return Err(FieldError::new("perIndex", message));
            }
            return Ok(());
        }
        let name = &used.source.step;
        let position = self.find_ancestor(name).in_field("step")?;
        let source = &self.steps[position];
        check_artifact(source, &used.source.artifact).in_field("artifact")?;
        if used.is_per_index {
            return self.check_per_index(source);
        }
        if !self.node.awaited.contains(position) {
            let message = format!(
                "names {name}, which may still be running, since it is needed with perIndex; add perIndex: true here, or \
                 use the whole artifact in a later step"
            );
            return Err(FieldError::new("step", message));
        }
        Ok(())
    }

    fn check_per_index(&self, source: &StepPlan) -> Result<(), FieldError> {
        if let Some(plain) = [self.step, source].iter().find(|step| step.array().is_none()) {
            let message = format!("is set, but {} is no array; give it one, or remove perIndex", plain.name);
            return Err(FieldError::new("perIndex", message));
        }
        if let (Some(own), Some(other)) = (self.step.known_size(), source.known_size())
            && own != other
        {
            return Err(FieldError::with_colon("perIndex", size_mismatch(&self.step.name, own, &source.name, other)));
        }
        Ok(())
    }

    fn check_path_is_free(&self, path: &str, earlier: &[UsePlan]) -> Result<(), String> {
        let overlaps = |other: &&String| is_within(path, other) || is_within(other, path);
        let (other, owner) = if let Some(other) = earlier.iter().map(|used| &used.path).find(overlaps) {
            (other, "an earlier use")
        } else if let Some(other) = self.step.files.iter().filter_map(|file| file.name.as_ref()).find(overlaps) {
            (other, "files")
        } else if let Some(other) = self.step.volumes.iter().map(|volume| &volume.mount_path).find(overlaps) {
            (other, "volumes")
        } else {
            return Ok(());
        };
        Err(format!("is {path}, which overlaps {other} of {owner}; set another path"))
    }

    fn check_values_from(&self, source: &ArtifactName) -> Result<(), String> {
        let name = &source.step;
        let position = self.find_ancestor(name)?;
        check_artifact(&self.steps[position], &source.artifact)?;
        if self.steps[position].array().is_some() {
            return Err(format!(
                "names {name}, an array, whose artifact is a folder; join its files in a step between the two"
            ));
        }
        // An ancestor that is no array cannot be needed with perIndex, so that ancestor has ended.
        Ok(())
    }

    fn find_ancestor(&self, name: &str) -> Result<usize, String> {
        let Some(position) = self.steps.iter().position(|step| step.name == name) else {
            let earlier: Vec<&str> = self.steps[..self.position].iter().map(|step| step.name.as_str()).collect();
            let fix = if earlier.is_empty() {
                "add that step before this one".into()
            } else {
                spelling::suggestion(name, &earlier)
            };
            return Err(format!("names {name:?}, which is no step of this job; {fix}"));
        };
        if position == self.position {
            return Err(format!("names {name}, the step itself; name an earlier step"));
        }
        if position > self.position {
            return Err(format!("names {name}, which comes later; move {name} before {}", self.step.name));
        }
        if !self.node.ancestors.contains(position) {
            return Err(format!("names {name}, which {} does not wait for; add {name} to needs", self.step.name));
        }
        Ok(position)
    }

    /// Refuses what a cache key cannot cover. The error follows "does not go with".
    fn check_cache(&self) -> Result<(), String> {
        let step = self.step;
        let results = step.results();
        let problem = if step.workspace.is_some() {
            "a workspace, whose files can change unseen; remove cache, or pass files with artifacts and uses in a job \
             without a workspace"
        } else if !step.volumes.is_empty() {
            "volumes, whose files can change unseen; copy them to an artifact in a step without cache, and name that in uses"
        } else if !step.fetch.is_empty() {
            "fetch, since a download can change unseen; fetch it into an artifact in a step without cache, and name that \
             in uses"
        } else if results.max_changed_bytes.is_some() {
            "saveChanges, since the cache keeps only artifacts and outputs; name the files in artifacts instead"
        } else if !self.node.per_index.is_empty() || results.uses.iter().any(|used| used.is_per_index) {
            "perIndex in needs or uses, since an array is cached as a whole; remove cache, or perIndex"
        } else {
            return self.check_images_are_known();
        };
        Err(problem.into())
    }

    fn check_images_are_known(&self) -> Result<(), String> {
        let mut images = self.step.task_plans().filter_map(|task| task.image.as_deref());
        match images.find(|image| WrittenName::split(image).digest.is_none()) {
            Some(image) if self.policy.lacks_image_proxy => Err(format!(
                "the image {image}, whose tag can move unseen; write {image}@sha256:DIGEST, or have the controller given \
                 --image-proxy and then the job a new spec.retryId"
            )),
            _ => Ok(()),
        }
    }
}

fn check_artifact(source: &StepPlan, artifact: &str) -> Result<(), String> {
    let name = &source.name;
    let known: Vec<&str> = source.results().artifacts.keys().map(String::as_str).collect();
    if known.is_empty() {
        return Err(format!(
            "names {artifact:?}, but {name} has no artifacts; give it artifacts: {{{artifact}: PATH}}"
        ));
    }
    if !known.contains(&artifact) {
        return Err(format!(
            "names {artifact:?}, which is no artifact of {name}; {}",
            spelling::suggestion(artifact, &known)
        ));
    }
    Ok(())
}

/// Steps that can run at once in a workspace may share a path only for the same artifact, or one step would replace the
/// files that the other is reading.
fn check_uses_in_workspace(steps: &[Arc<StepPlan>], graph: &Graph) -> Result<(), FieldError> {
    let mut uses: Vec<(usize, &UsePlan)> = Vec::new();
    for (position, step) in steps.iter().enumerate().filter(|(_, step)| step.workspace.is_some()) {
        uses.extend(step.results().uses.iter().map(|used| (position, used)));
    }
    // In this order, the paths within a folder directly follow that folder.
    uses.sort_by_cached_key(|(_, used)| used.path.replace('/', "\0"));
    for (index, &(one, outer)) in uses.iter().enumerate() {
        let within = uses[index + 1..].iter().take_while(|(_, inner)| is_within(&inner.path, &outer.path));
        for &(other, inner) in within {
            let (earlier, later) = (one.min(other), one.max(other));
            if inner != outer && graph.can_overlap(earlier, later) {
                let message = format!(
                    "{} and {} can run at once, and both put an artifact at {} in the workspace; set another path, or \
                     let one need the other",
                    steps[earlier].name, steps[later].name, outer.path
                );
                return Err(FieldError::with_colon(format!("spec.steps[{later}].uses"), message));
            }
        }
    }
    Ok(())
}
