//! Gives a step the values of its expressions, once its ancestors have ended.
//!
//! The result is a plan as if the values had been written in `env` and `array.values`. So they reach a task only as
//! variables. They are not stored, since the parameters and outputs that they come from cannot change under a step.

use std::sync::Arc;

use super::step::{StepKind, StepPlan};
use super::validation::check_launch_size;
use crate::api::{EnvVar, FieldError, StepStatus};

/// Over all of a job's arrays, since the values of those under way are kept in memory.
pub const MAX_VALUES_OF_JOB: usize = 120_000;

/// The path of an error is the field's within the step.
pub fn bind(step: &StepPlan, steps: &[StepStatus]) -> Result<StepPlan, FieldError> {
    let mut bound = step.clone();
    let Some(expressions) = bound.expressions.take() else { return Ok(bound) };
    let values = expressions.variables(steps)?;
    let inputs: Vec<_> = values.into_iter().map(|(name, value)| Arc::new(EnvVar::literal(name, value))).collect();
    set_variables(&mut bound.env, &inputs);
    if let StepKind::Gang(gang) = &mut bound.kind {
        for group in &mut gang.groups {
            set_variables(&mut group.member.env, &inputs);
        }
    }
    if let (StepKind::Array(array), Some(values)) = (&mut bound.kind, expressions.array_values(steps)?) {
        array.size = values.len() as u32;
        array.values = values.into();
    }
    check_launch_size(&bound)
        .map_err(|problem| FieldError::without_path(format!("with its inputs and values, it {problem}")))?;
    Ok(bound)
}

fn set_variables(env: &mut Vec<Arc<EnvVar>>, inputs: &[Arc<EnvVar>]) {
    env.retain(|variable| inputs.iter().all(|input| input.name != variable.name));
    env.extend_from_slice(inputs);
    env.sort_by(|one, other| one.name.cmp(&other.name));
}
