//! Gives a step the values of its expressions, once its ancestors have ended.
//!
//! The result is the plan that the step would have if the values were written in `env` and `array.values`, so they
//! reach a task only as variables. Status does not store the values, since their sources cannot change while the step
//! runs.

use std::sync::Arc;

use super::step::{StepKind, StepPlan};
use super::validation::check_launch_size;
use crate::api::{EnvVar, FieldError, StepStatus};

/// The most values in all of a job's arrays together, since the values of running arrays are kept in memory.
pub const MAX_VALUES_OF_JOB: usize = 120_000;

/// `lines` are those of the artifact that `array.valuesFrom` names. An error's path is relative to the step.
pub fn bind(step: &StepPlan, steps: &[StepStatus], lines: Option<Arc<[String]>>) -> Result<StepPlan, FieldError> {
    let mut bound = step.clone();
    if let (StepKind::Array(array), Some(lines)) = (&mut bound.kind, lines) {
        array.size = lines.len() as u32;
        array.values = lines;
    }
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
