//! The checks of steps that can run at the same time.

use std::collections::BTreeMap;
use std::sync::Arc;

use super::graph::Graph;
use super::program::linked_mounts;
use super::step::{GangPlan, StepPlan};
use crate::api::FieldError;

/// Every rank that runs takes room in status.
const MAX_NODES_IN_ALL: u32 = 1024;
/// So does every index that is skipped, in each stage that skips it.
const MAX_SKIPPED_IN_ALL: u32 = 10_000;

pub fn check(steps: &[Arc<StepPlan>], graph: &Graph) -> Result<(), FieldError> {
    if graph.is_line() {
        return Ok(());
    }
    if steps.iter().filter_map(|step| step.gang()).map(GangPlan::size).sum::<u32>() > MAX_NODES_IN_ALL {
        let message = format!(
            "with needs, nodes and the members of groups may add up to {MAX_NODES_IN_ALL} at most; split the job"
        );
        return Err(FieldError::with_colon("spec.steps", message));
    }
    check_skipped_indexes(steps, graph)?;
    check_array_sizes(steps, graph)?;
    check_workspace_paths(steps, graph)
}

fn check_skipped_indexes(steps: &[Arc<StepPlan>], graph: &Graph) -> Result<(), FieldError> {
    let sources = (0..steps.len()).flat_map(|position| graph.node(position).index_sources.iter());
    let skipped: u32 = sources.filter_map(|source| steps[source].array()).map(|array| array.max_failed).sum();
    if skipped > MAX_SKIPPED_IN_ALL {
        let message = format!(
            "array.maxFailed, counted once for each later perIndex stage, may add up to {MAX_SKIPPED_IN_ALL} at most; lower it"
        );
        return Err(FieldError::with_colon("spec.steps", message));
    }
    Ok(())
}

fn check_array_sizes(steps: &[Arc<StepPlan>], graph: &Graph) -> Result<(), FieldError> {
    for (position, step) in steps.iter().enumerate() {
        for source in graph.node(position).index_sources.iter().map(|source| &steps[source]) {
            if let (Some(own), Some(other)) = (step.known_size(), source.known_size())
                && own != other
            {
                let message = size_mismatch(&step.name, own, &source.name, other);
                return Err(FieldError::with_colon(format!("spec.steps[{position}].needs"), message));
            }
        }
    }
    Ok(())
}

pub fn size_mismatch(step: &str, size: u32, source: &str, source_size: u32) -> String {
    format!(
        "perIndex needs arrays of one size, but {step} has {size} indexes and {source} has {source_size}; give both the \
         same count or values"
    )
}

/// What the wrapper puts at a path of the workspace before a step's program starts.
enum Placed<'a> {
    File(&'a Option<String>),
    /// Without an image, it leads into the sandbox of one task. With one, every sandbox has the same path.
    Link {
        target: String,
        has_image: bool,
    },
}

impl Placed<'_> {
    fn is_same_as(&self, other: &Self) -> bool {
        match (self, other) {
            // Steps share the files of their defaults, which then need no comparing.
            (Self::File(one), Self::File(other)) => std::ptr::eq(*one, *other) || one == other,
            (Self::Link { target: one, has_image: true }, Self::Link { target: other, has_image: true }) => {
                one == other
            }
            _ => false,
        }
    }
}

fn placed_by(step: &StepPlan) -> BTreeMap<&str, Placed<'_>> {
    let mut placed = BTreeMap::new();
    let has_image = step.task_plans().all(|task| task.image.is_some());
    for mount in linked_mounts(step) {
        placed.insert(mount.link, Placed::Link { target: mount.target(), has_image });
    }
    for file in step.files.iter().filter(|_| step.workspace.is_some()) {
        if let Some(name) = &file.name {
            placed.insert(name, Placed::File(&file.content));
        }
    }
    placed
}

/// One step would otherwise read what was meant for the other.
fn check_workspace_paths(steps: &[Arc<StepPlan>], graph: &Graph) -> Result<(), FieldError> {
    let mut by_path = BTreeMap::<&str, Vec<(usize, Placed)>>::new();
    for (position, step) in steps.iter().enumerate() {
        for (path, placed) in placed_by(step) {
            let others = by_path.entry(path).or_default();
            let rival =
                others.iter().find(|(other, its)| graph.can_overlap(*other, position) && !its.is_same_as(&placed));
            if let Some((other, _)) = rival {
                let (field, fix) = match placed {
                    Placed::File(_) => ("files", "give the files different names"),
                    Placed::Link { .. } => ("volumes", "use an absolute mountPath, or a different one in each"),
                };
                let message = format!(
                    "{} and {} can run at the same time, and each needs its own {path} in the workspace; {fix}",
                    steps[*other].name, step.name
                );
                return Err(FieldError::with_colon(format!("spec.steps[{position}].{field}"), message));
            }
            others.push((position, placed));
        }
    }
    Ok(())
}
