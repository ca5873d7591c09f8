//! Validates the steps of a job that can run at the same time.

use std::sync::Arc;

use super::graph::Graph;
use super::step::{GangPlan, StepPlan};
use super::workspace;
use crate::api::FieldError;

/// Limits the members of all of a job's gangs together, since the gangs can run at once and members fill status.
const MAX_NODES_IN_ALL: u32 = 1024;
/// The most indexes that all `perIndex` steps together may skip, since each takes room in status.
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
    workspace::check_conflicts(&Vec::from_iter(steps.iter().map(|step| step.workspace_contribution())), graph)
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
