//! Compiles the expressions of one job, each text once, and all within a budget.

use std::collections::BTreeMap;
use std::sync::Arc;

use serde_json::json;

use super::compiled::Expression;
use super::reference::{Fact, Reference, selector};
use crate::api::{FieldError, GpuJobSpec, MAX_EXPRESSION_LENGTH, Step};
use crate::model::spelling;
use crate::plan::graph::Graph;
use crate::plan::json_hash::json_hash;
use crate::plan::variables;

const MAX_PARAMETER_BYTES: usize = 64 << 10;
/// Limits the total text of a job's distinct expressions, since parsing is slow and blocks every other job.
const MAX_TEXT_BYTES: usize = 16 << 10;
/// Enough for two loops over the lines of an output, and for plain uses of outputs in every step.
const MAX_COST: u64 = 250_000_000;

pub struct Compiler<'a> {
    steps: &'a [Step],
    graph: &'a Graph,
    parameters: Arc<BTreeMap<String, String>>,
    parameter_digests: BTreeMap<&'a str, String>,
    compiled: BTreeMap<&'a str, Arc<Expression>>,
    text_bytes: usize,
    cost: u64,
}

impl<'a> Compiler<'a> {
    pub fn new(spec: &'a GpuJobSpec, graph: &'a Graph) -> Result<Self, FieldError> {
        let mut parameter_digests = BTreeMap::new();
        let mut bytes = 0;
        for (name, value) in spec.parameters.iter().flatten() {
            variables::check_key(name)
                .and(variables::check_value_name(name))
                .map_err(|problem| FieldError::with_colon("spec.parameters", problem))?;
            bytes += value.len();
            parameter_digests.insert(name.as_str(), json_hash(json!(value)));
        }
        if bytes > MAX_PARAMETER_BYTES {
            let message =
                format!("hold more than {} KiB together; give large values as files", MAX_PARAMETER_BYTES >> 10);
            return Err(FieldError::new("spec.parameters", message));
        }
        Ok(Self {
            steps: &spec.steps,
            graph,
            parameters: Arc::new(spec.parameters.clone().unwrap_or_default()),
            parameter_digests,
            compiled: BTreeMap::new(),
            text_bytes: 0,
            cost: 0,
        })
    }

    pub fn compile(&mut self, text: &'a str, position: usize) -> Result<Arc<Expression>, String> {
        let expression = self.compile_once(text)?;
        for reference in &expression.references {
            if let Reference::Step { step, fact } = reference {
                self.check_use_of_step(step, fact, position)
                    .map_err(|problem| format!("uses {reference}, {problem}"))?;
            }
        }
        self.cost = self.cost.saturating_add(expression.cost);
        if self.cost > MAX_COST {
            return Err(
                "costs too much, with the job's other expressions; use fewer loops over outputs, and work such \
                        values out in a step"
                    .into(),
            );
        }
        Ok(expression)
    }

    /// A digest of the expression's text and the parameters that it uses. Its form is stored, and must never change.
    pub fn digest(&self, expression: &Expression) -> String {
        let mut parameters = BTreeMap::new();
        for reference in &expression.references {
            if let Reference::Parameter(name) = reference {
                parameters.insert(name, self.parameter_digests.get(name.as_str()));
            }
        }
        json_hash(json!({"text": expression.text.trim(), "parameters": parameters}))
    }

    fn compile_once(&mut self, text: &'a str) -> Result<Arc<Expression>, String> {
        if let Some(expression) = self.compiled.get(text) {
            return Ok(expression.clone());
        }
        if text.chars().count() > MAX_EXPRESSION_LENGTH {
            return Err(format!("has more than {MAX_EXPRESSION_LENGTH} characters; work the value out in a step"));
        }
        self.text_bytes += text.len();
        if self.text_bytes > MAX_TEXT_BYTES {
            return Err(format!(
                "takes the job's different expressions past {} KiB; use fewer, and env for plain text",
                MAX_TEXT_BYTES >> 10
            ));
        }
        let expression = Expression::new(text, &self.parameters)
            .map_err(|problem| self.advice_on_brackets(text).unwrap_or(problem))?;
        let expression = Arc::new(expression);
        self.compiled.insert(text, expression.clone());
        Ok(expression)
    }

    /// Advises brackets for a name such as `steps.pick-best`, which CEL would report as a bad subtraction.
    fn advice_on_brackets(&self, text: &str) -> Option<String> {
        let steps = self.steps.iter().map(|step| ("steps", &step.name));
        let outputs = self.steps.iter().flat_map(|step| step.outputs.iter().flatten()).map(|name| ("outputs", name));
        let artifacts =
            self.steps.iter().flat_map(|step| step.artifacts.iter().flatten()).map(|(name, _)| ("artifacts", name));
        let parameters = self.parameters.keys().map(|name| ("parameters", name));
        let (parent, name) = steps
            .chain(outputs)
            .chain(artifacts)
            .chain(parameters)
            .find(|(parent, name)| !variables::is_name(name) && text.contains(&format!("{parent}.{name}")))?;
        Some(format!("has {parent}.{name}, which CEL does not read as one name; write {parent}{}", selector(name)))
    }

    fn check_use_of_step(&self, name: &str, fact: &Fact, position: usize) -> Result<(), String> {
        let Some(used) = self.steps.iter().position(|step| step.name == name) else {
            let known: Vec<&str> = self.steps.iter().map(|step| step.name.as_str()).collect();
            return Err(format!("but there is no such step; {}", spelling::suggestion(name, &known)));
        };
        let node = self.graph.node(position);
        if used >= position {
            return Err(format!("but {name} does not come before this step; use only steps that it needs"));
        }
        if !node.ancestors.contains(used) {
            return Err(format!("but does not wait for {name}; add {name} to needs"));
        }
        if !node.awaited.contains(used) {
            return Err(format!("but with perIndex it starts before {name} has ended; use that in a later step"));
        }
        if *fact == Fact::CompletedIndexes && self.steps[used].array.is_none() {
            return Err(format!("but {name} is no array; use its phase"));
        }
        let Fact::Output(output) = fact else { return Ok(()) };
        if self.steps[used].array.is_some() {
            return Err(format!(
                "but {name} is an array, whose outputs no expression can read; compare them with gpujob status --outputs, \
                 or give {name} an artifact and name that in uses"
            ));
        }
        let known: Vec<&str> = self.steps[used].outputs.iter().flatten().map(String::as_str).collect();
        if known.is_empty() {
            return Err(format!("but {name} has no outputs; give it outputs: [{output}]"));
        }
        if !known.contains(&output.as_str()) {
            return Err(format!("but {name} has no such output; {}", spelling::suggestion(output, &known)));
        }
        Ok(())
    }
}
