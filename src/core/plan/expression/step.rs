//! The expressions of one step: its `if`, its `inputs` and its `array.valuesFrom`.

use std::collections::BTreeMap;
use std::sync::Arc;

use super::compiled::Expression;
use super::compiler::Compiler;
use super::functions::Type;
use crate::api::{FieldError, InField, MAX_VALUES, Step, StepStatus, When};
use crate::plan::variables;

/// Evaluation stops once a step's inputs exceed this size, which no launch could carry anyway.
const MAX_INPUT_BYTES: usize = 64 << 10;

#[derive(Debug, Default)]
pub struct StepExpressions {
    condition: Option<Arc<Expression>>,
    inputs: BTreeMap<String, Arc<Expression>>,
    values_from: Option<Arc<Expression>>,
    pub digests: ExpressionDigests,
}

#[derive(Debug, Default)]
pub struct ExpressionDigests {
    pub condition: Option<String>,
    pub inputs: BTreeMap<String, String>,
    pub values_from: Option<String>,
}

/// Each error's path is relative to the step.
impl StepExpressions {
    /// `values_from` is the step's `array.valuesFrom`, unless that names an artifact.
    pub fn new<'a>(
        step: &'a Step,
        values_from: Option<&'a str>,
        position: usize,
        compiler: &mut Compiler<'a>,
    ) -> Result<Self, FieldError> {
        let mut expressions = Self::default();
        let mut compile = |field: &str, text: &'a str, check_type: fn(&Type) -> Result<(), String>| {
            let expression = compiler.compile(text, position).in_field(field)?;
            check_type(&expression.kind).in_field(field)?;
            Ok::<_, FieldError>((compiler.digest(&expression), expression))
        };
        if let Some(text) = &step.condition {
            let (digest, expression) = compile("if", text, check_condition_type)?;
            if expression.looks_for_failure && step.when.unwrap_or_default() == When::Succeeded {
                let message = "looks for a failed step, but a failure skips this one before that; add when: Always";
                return Err(FieldError::new("if", message));
            }
            expressions.digests.condition = Some(digest);
            expressions.condition = Some(expression);
        }
        for (name, text) in step.inputs.iter().flatten() {
            variables::check_key(name)
                .and(variables::check(name))
                .map_err(|problem| FieldError::with_colon("inputs", problem))?;
            let field = format!("inputs.{name}");
            if step.settings.env.iter().flatten().any(|variable| variable.name == *name) {
                return Err(FieldError::new(field, "is also in the step's env; remove one of the two"));
            }
            let (digest, expression) = compile(&field, text, check_input_type)?;
            expressions.digests.inputs.insert(name.clone(), digest);
            expressions.inputs.insert(name.clone(), expression);
        }
        if let Some(text) = values_from {
            let (digest, expression) = compile("array.valuesFrom", text, check_values_type)?;
            expressions.digests.values_from = Some(digest);
            expressions.values_from = Some(expression);
        }
        Ok(expressions)
    }

    pub fn is_empty(&self) -> bool {
        self.condition.is_none() && !self.has_values_to_bind()
    }

    pub fn has_condition(&self) -> bool {
        self.condition.is_some()
    }

    pub fn has_values_to_bind(&self) -> bool {
        !self.inputs.is_empty() || self.has_values_from()
    }

    pub fn has_values_from(&self) -> bool {
        self.values_from.is_some()
    }

    pub fn input_names(&self) -> impl Iterator<Item = &String> {
        self.inputs.keys()
    }

    /// Evaluates the expressions that use only parameters, so that their errors show at once. If `valuesFrom` is such
    /// an expression, its values are returned and then count as if written in `array.values`.
    pub fn evaluate_constants(&mut self) -> Result<Option<Vec<String>>, FieldError> {
        let is_known_to_run = match &self.condition {
            Some(condition) if condition.is_constant() => self.unmet_condition(&[])?.is_none(),
            Some(_) => false,
            None => true,
        };
        // Inputs are evaluated only if the step is sure to run, since its `if` may guard against an unusable value.
        if is_known_to_run {
            evaluate_inputs(self.inputs.iter().filter(|(_, input)| input.is_constant()), &[])?;
        }
        if !self.values_from.as_ref().is_some_and(|expression| expression.is_constant()) {
            return Ok(None);
        }
        let values = match self.array_values(&[]) {
            Err(_) if !is_known_to_run => return Ok(None),
            other => other?,
        };
        self.values_from = None;
        self.digests.values_from = None;
        Ok(values)
    }

    /// A message that the step's `if` is false, with the values that it used. `None` if the step may run.
    pub fn unmet_condition(&self, steps: &[StepStatus]) -> Result<Option<String>, FieldError> {
        let Some(condition) = &self.condition else { return Ok(None) };
        let is_true = condition.truth(steps).in_field("if")?;
        Ok(if is_true {
            None
        } else {
            Some(format!("{} is false{}", condition.text.trim(), condition.describe_values(steps)))
        })
    }

    pub fn variables(&self, steps: &[StepStatus]) -> Result<BTreeMap<String, String>, FieldError> {
        evaluate_inputs(self.inputs.iter(), steps)
    }

    pub fn array_values(&self, steps: &[StepStatus]) -> Result<Option<Vec<String>>, FieldError> {
        let Some(expression) = &self.values_from else { return Ok(None) };
        let field = "array.valuesFrom";
        let values = expression.array_values(steps).in_field(field)?;
        if values.len() > MAX_VALUES {
            let message = format!(
                "gives {} values, of at most {MAX_VALUES}; write them to an artifact, and set steps.STEP.artifacts.NAME here",
                values.len()
            );
            return Err(FieldError::new(field, message));
        }
        Ok(Some(values))
    }
}

fn evaluate_inputs<'a>(
    inputs: impl Iterator<Item = (&'a String, &'a Arc<Expression>)>,
    steps: &[StepStatus],
) -> Result<BTreeMap<String, String>, FieldError> {
    let mut variables = BTreeMap::new();
    let mut bytes = 0;
    for (name, input) in inputs {
        let error = |problem: String| FieldError::new(format!("inputs.{name}"), problem);
        let value = input.variable_value(steps).map_err(error)?;
        bytes += value.len();
        if bytes > MAX_INPUT_BYTES {
            return Err(error(format!(
                "takes the step's inputs past {} KiB; keep large values in an artifact, and name that in uses",
                MAX_INPUT_BYTES >> 10
            )));
        }
        variables.insert(name.clone(), value);
    }
    Ok(variables)
}

fn check_condition_type(kind: &Type) -> Result<(), String> {
    match kind {
        Type::Bool => Ok(()),
        other => Err(format!("gives {other}, not true or false; compare it, as in parameters.publish == \"true\"")),
    }
}

fn check_input_type(kind: &Type) -> Result<(), String> {
    match kind {
        Type::List(_) => Err("gives a list, which no variable can hold; add .join(\",\")".into()),
        _ => Ok(()),
    }
}

fn check_values_type(kind: &Type) -> Result<(), String> {
    match kind {
        Type::List(_) | Type::Text => Ok(()),
        other => Err(format!("gives {other}; give a list, or text with one value a line")),
    }
}
