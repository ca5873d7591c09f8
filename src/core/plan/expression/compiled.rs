//! One expression, parsed and checked, and its evaluation.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use cel::common::ast::Expr;
use cel::parser::PrattParser;
use cel::{ExecutionError, IdedExpr, Value};

use super::checker::{Checker, path_of};
use super::functions::{self, Type};
use super::reference::Reference;
use crate::api::{MAX_EXPRESSION_LENGTH, StepStatus};

const MAX_NESTING: u16 = 32;
const MAX_RESULT_BYTES: usize = 64 << 10;

#[derive(Debug)]
pub struct Expression {
    pub text: String,
    pub kind: Type,
    pub references: BTreeSet<Reference>,
    pub cost: u64,
    /// The expression tests whether a step's phase is `Failed`.
    pub looks_for_failure: bool,
    tree: IdedExpr,
    parameters: Arc<BTreeMap<String, String>>,
}

impl Expression {
    pub fn new(text: &str, parameters: &Arc<BTreeMap<String, String>>) -> Result<Self, String> {
        let mut tree = parse(text)?;
        let mut checker = Checker::new(parameters);
        let kind = checker.check(&mut tree)?.kind;
        let Checker { references, cost, looks_for_failure, .. } = checker;
        Ok(Self { text: text.into(), kind, references, cost, looks_for_failure, tree, parameters: parameters.clone() })
    }

    /// Whether the value is known before any step has run.
    pub fn is_constant(&self) -> bool {
        self.references.iter().all(|reference| matches!(reference, Reference::Parameter(_)))
    }

    pub fn truth(&self, steps: &[StepStatus]) -> Result<bool, String> {
        Ok(self.evaluate(steps)? == Value::Bool(true))
    }

    pub fn variable_value(&self, steps: &[StepStatus]) -> Result<String, String> {
        let text = functions::text_of(&self.evaluate(steps)?);
        check_result(std::slice::from_ref(&text))?;
        Ok(text)
    }

    /// The items of a list, or the lines of a text that are not blank.
    pub fn array_values(&self, steps: &[StepStatus]) -> Result<Vec<String>, String> {
        let values: Vec<String> = match self.evaluate(steps)? {
            Value::List(items) => items.iter().map(functions::text_of).collect(),
            other => {
                functions::text_of(&other).lines().filter(|line| !line.trim().is_empty()).map(Into::into).collect()
            }
        };
        check_result(&values)?;
        Ok(values)
    }

    fn value_of(&self, reference: &Reference, steps: &[StepStatus]) -> Option<Value> {
        match reference {
            Reference::Parameter(name) => self.parameters.get(name).map(|value| value.as_str().into()),
            Reference::Step { step, fact } => fact.value_in(steps.iter().find(|own| own.name == *step)?),
        }
    }

    fn evaluate(&self, steps: &[StepStatus]) -> Result<Value, String> {
        let mut context = functions::context();
        for reference in &self.references {
            let value = self.value_of(reference, steps);
            context.add_variable_from_value(reference.presence_variable(), value.is_some());
            if let Some(value) = value {
                context.add_variable_from_value(reference.variable(), value);
            }
        }
        context.resolve(&self.tree).map_err(|error| self.explain(error, steps))
    }

    fn explain(&self, error: ExecutionError, steps: &[StepStatus]) -> String {
        let problem = match error {
            ExecutionError::UndeclaredReference(name) => {
                // The advice writes the last name in backquotes, since `has` does not accept a final `["name"]`.
                let tested = match name.strip_suffix("\"]").and_then(|rest| rest.rsplit_once("[\"")) {
                    Some((outputs, output)) => format!("{outputs}.`{output}`"),
                    None => name.to_string(),
                };
                return format!("uses {name}, which that step did not give; write has({tested}) ? {name} : A_DEFAULT");
            }
            ExecutionError::FunctionError { function, .. } if function == "int" || function == "double" => {
                format!("{function}(...) was given what is no such number")
            }
            ExecutionError::FunctionError { function, message } => format!("{function}(...) failed: {message}"),
            ExecutionError::IndexOutOfBounds(_) => "a list has no item at that index".into(),
            ExecutionError::DivisionByZero(_) | ExecutionError::RemainderByZero(_) => "it divides by zero".into(),
            ExecutionError::Overflow(..) => "a number is too large".into(),
            other => other.to_string(),
        };
        format!("cannot be worked out: {problem}{}", self.describe_values(steps))
    }

    /// Text to append to a message, with the start of each value that the expression names.
    pub fn describe_values(&self, steps: &[StepStatus]) -> String {
        let mut description = String::new();
        for reference in &self.references {
            if let Some(value) = self.value_of(reference, steps) {
                description += &format!("; {reference} is {:?}", format!("{:.40}", functions::text_of(&value)));
            }
        }
        description
    }
}

/// The names in `steps["a"].artifacts.b`, if the text is nothing but such a path.
pub fn as_path(text: &str) -> Option<Vec<String>> {
    if text.chars().count() > MAX_EXPRESSION_LENGTH {
        return None;
    }
    let tree = parse(text).ok()?;
    if matches!(&tree.expr, Expr::Select(select) if select.test) {
        return None;
    }
    Some(path_of(&tree.expr)?.into_iter().map(String::from).collect())
}

fn parse(text: &str) -> Result<IdedExpr, String> {
    if text.contains("{{") || text.trim_start().starts_with('$') {
        return Err("does not parse; write the expression by itself, as in parameters.lr, without {{ }} or $".into());
    }
    PrattParser::new().enable_ident_escape_syntax(true).max_recursion_depth(MAX_NESTING).parse(text).map_err(|errors| {
        let (column, what) = errors.errors.first().map_or((1, ""), |error| (error.pos.1.max(1), &error.msg));
        if what.contains("has() macro") {
            return "calls has with something other than a name that ends in .NAME; write a last name that has a dash or a dot in backquotes, as in has(steps.a.outputs.`best-loss`)".into();
        }
        let what = what.trim_start_matches("Syntax error: ");
        format!("does not parse as CEL at column {column} ({what:.80}); mend it, and put plain text in quotes within the expression")
    })
}

fn check_result(texts: &[String]) -> Result<(), String> {
    if texts.iter().map(String::len).sum::<usize>() > MAX_RESULT_BYTES {
        return Err(format!(
            "gives more than {} KiB of text; keep it in an artifact, and name that in uses or array.valuesFrom",
            MAX_RESULT_BYTES >> 10
        ));
    }
    if texts.iter().any(|text| text.contains('\0')) {
        return Err("gives a NUL character, which no program can be given; remove it".into());
    }
    Ok(())
}
