//! Checks a parsed expression before it is ever evaluated: its names, its types, and the most that it can cost.
//!
//! It also replaces each path such as `steps.a.phase` with one variable, so that only named values are ever looked up.

use std::collections::{BTreeMap, BTreeSet};

use cel::IdedExpr;
use cel::common::ast::{CallExpr, ComprehensionExpr, Expr, LiteralValue, operators};

use super::functions::{self, Type};
use super::reference::{Fact, Reference};
use crate::api::MAX_INDEXES;
use crate::model::outputs::MAX_OUTPUT_BYTES;
use crate::model::spelling;

/// The memory that a value takes besides its text.
const VALUE_BYTES: u64 = 32;
/// The longest that a phase or a reason can be.
const REASON_BYTES: usize = 32;
/// Room for every index of the largest array, one on each line.
const INDEXES_BYTES: usize = MAX_INDEXES as usize * 6;
/// The longest decimal number, written out.
const NUMBER_TEXT_BYTES: u64 = 330;
/// Any operation takes about as long as copying this many bytes.
const OPERATION_COST: u64 = 100;
const FINAL_PHASES: [&str; 3] = ["Succeeded", "Failed", "Skipped"];
/// Bounds the stack, since checking and evaluating both recurse.
const MAX_DEPTH: usize = 40;

/// Upper bounds on a value.
#[derive(Clone)]
pub struct Estimate {
    pub kind: Type,
    bytes: u64,
    /// The length of a list.
    items: u64,
}

impl Estimate {
    fn of(kind: Type, text_bytes: usize) -> Self {
        Self { kind, bytes: VALUE_BYTES + text_bytes as u64, items: 0 }
    }
}

pub struct Checker<'a> {
    parameters: &'a BTreeMap<String, String>,
    pub references: BTreeSet<Reference>,
    /// The bytes that an evaluation may copy or compare.
    pub cost: u64,
    /// The expression tests whether a step's phase is `Failed`.
    pub looks_for_failure: bool,
    /// The variables of the loop that is being checked.
    loop_variables: BTreeMap<String, Estimate>,
    depth: usize,
}

impl<'a> Checker<'a> {
    pub fn new(parameters: &'a BTreeMap<String, String>) -> Self {
        Self {
            parameters,
            references: BTreeSet::new(),
            cost: 0,
            looks_for_failure: false,
            loop_variables: BTreeMap::new(),
            depth: 0,
        }
    }

    pub fn check(&mut self, node: &mut IdedExpr) -> Result<Estimate, String> {
        self.depth += 1;
        if self.depth > MAX_DEPTH {
            return Err(format!(
                "has more than {MAX_DEPTH} operations within each other; work the value out in a step"
            ));
        }
        let estimate = self.check_node(node)?;
        self.cost = self.cost.saturating_add(OPERATION_COST).saturating_add(estimate.bytes);
        self.depth -= 1;
        Ok(estimate)
    }

    fn check_node(&mut self, node: &mut IdedExpr) -> Result<Estimate, String> {
        if let Expr::Ident(name) = &node.expr
            && let Some(estimate) = self.loop_variables.get(name)
        {
            return Ok(estimate.clone());
        }
        if let Some(path) = path_of(&node.expr) {
            let reference = Reference::parse(&path)?;
            let mut estimate = self.estimate_reference(&reference)?;
            if matches!(&node.expr, Expr::Select(select) if select.test) {
                estimate = Estimate::of(Type::Bool, 0);
                node.expr = Expr::Ident(reference.presence_variable());
            } else {
                node.expr = Expr::Ident(reference.variable());
            }
            // `completedIndexes` costs extra, since each evaluation expands its ranges.
            if matches!(reference, Reference::Step { fact: Fact::CompletedIndexes, .. }) {
                self.cost = self.cost.saturating_add(u64::from(MAX_INDEXES) * OPERATION_COST);
            }
            self.references.insert(reference);
            return Ok(estimate);
        }
        match &mut node.expr {
            Expr::Literal(LiteralValue::Boolean(_)) => Ok(Estimate::of(Type::Bool, 0)),
            Expr::Literal(LiteralValue::Int(_)) => Ok(Estimate::of(Type::Int, 0)),
            Expr::Literal(LiteralValue::Double(_)) => Ok(Estimate::of(Type::Double, 0)),
            Expr::Literal(LiteralValue::String(text)) => Ok(Estimate::of(Type::Text, text.inner().len())),
            Expr::List(list) => self.check_list(&mut list.elements),
            Expr::Call(call) => self.check_call(call),
            Expr::Comprehension(comprehension) => self.check_loop(comprehension),
            Expr::Literal(LiteralValue::Null) => Err("uses null, which no value ever is; test with has(...)".into()),
            _ => Err("uses a map, bytes or an unsigned number; use only text, numbers, true, false and lists".into()),
        }
    }

    fn estimate_reference(&self, reference: &Reference) -> Result<Estimate, String> {
        match reference {
            Reference::Parameter(name) => match self.parameters.get(name) {
                Some(value) => Ok(Estimate::of(Type::Text, value.len())),
                None if self.parameters.is_empty() => Err(format!("uses {reference}; add it to spec.parameters")),
                None => {
                    let known: Vec<&str> = self.parameters.keys().map(String::as_str).collect();
                    Err(format!(
                        "uses {reference}, which spec.parameters lacks; {}",
                        spelling::suggestion(name, &known)
                    ))
                }
            },
            Reference::Step { fact: Fact::Output(_), .. } => Ok(Estimate::of(Type::Text, MAX_OUTPUT_BYTES)),
            Reference::Step { fact: Fact::Phase | Fact::Reason, .. } => Ok(Estimate::of(Type::Text, REASON_BYTES)),
            Reference::Step { fact: Fact::CompletedIndexes, .. } => Ok(Estimate::of(Type::Text, INDEXES_BYTES)),
            Reference::Step { fact: Fact::ExitCode, .. } => Ok(Estimate::of(Type::Int, 0)),
        }
    }

    fn check_list(&mut self, elements: &mut [IdedExpr]) -> Result<Estimate, String> {
        let mut item = Type::Nothing;
        let mut bytes = 0u64;
        for element in elements.iter_mut() {
            let estimate = self.check(element)?;
            if matches!(estimate.kind, Type::List(_)) {
                return Err("has a list within a list; join the inner one into text".into());
            }
            let mixture = format!("has a list with both {item} and {}; give its items one type", estimate.kind);
            item = item.common(&estimate.kind).ok_or(mixture)?;
            bytes = bytes.saturating_add(estimate.bytes);
        }
        Ok(Estimate { kind: Type::list_of(item), bytes, items: elements.len() as u64 })
    }

    fn check_call(&mut self, call: &mut CallExpr) -> Result<Estimate, String> {
        functions::check_name(&call.func_name, call.target.is_some())?;
        self.check_comparison_of_phase(call)?;
        let mut operands = Vec::new();
        for operand in call.target.as_deref_mut().into_iter().chain(&mut call.args) {
            operands.push(self.check(operand)?);
        }
        let kinds: Vec<&Type> = operands.iter().map(|operand| &operand.kind).collect();
        let kind = functions::result_type(&call.func_name, &kinds)?;
        if !matches!(kind, Type::Text | Type::List(_)) {
            return Ok(Estimate::of(kind, 0));
        }
        let mut bytes = operands.iter().fold(0u64, |sum, operand| sum.saturating_add(operand.bytes));
        let mut items = operands.iter().fold(0u64, |sum, operand| sum.saturating_add(operand.items));
        match (call.func_name.as_str(), &operands[..]) {
            ("string", _) => bytes = bytes.saturating_add(NUMBER_TEXT_BYTES),
            ("split", [text, _]) => {
                items = text.bytes.saturating_sub(VALUE_BYTES) + 1;
                bytes = bytes.saturating_add(items.saturating_mul(VALUE_BYTES));
            }
            ("join", [list, separator]) => {
                if !call.args.last().is_some_and(|last| matches!(last.expr, Expr::Literal(_))) {
                    return Err("calls join with a separator that is worked out; write it as text in quotes".into());
                }
                bytes = bytes.saturating_add(list.items.saturating_mul(separator.bytes));
            }
            _ => {}
        }
        Ok(Estimate { items: if kind == Type::Text { 0 } else { items }, kind, bytes })
    }

    /// Refuses a comparison with a misspelt phase, which would silently skip the step.
    fn check_comparison_of_phase(&mut self, call: &CallExpr) -> Result<(), String> {
        let is_phase = |operand: &IdedExpr| matches!(path_of(&operand.expr).as_deref(), Some(["steps", _, "phase"]));
        if ![operators::EQUALS, operators::NOT_EQUALS].contains(&call.func_name.as_str())
            || !call.args.iter().any(is_phase)
        {
            return Ok(());
        }
        for operand in &call.args {
            let Expr::Literal(LiteralValue::String(text)) = &operand.expr else { continue };
            let text = text.inner();
            if !FINAL_PHASES.contains(&text) {
                return Err(format!(
                    "compares a phase with {text:?}, which no step ends in; {}",
                    spelling::suggestion(text, &FINAL_PHASES)
                ));
            }
            self.looks_for_failure |= text == "Failed" && call.func_name == operators::EQUALS;
        }
        Ok(())
    }

    /// The parser turns `all`, `exists`, `exists_one`, `map` and `filter` into a comprehension.
    fn check_loop(&mut self, comprehension: &mut ComprehensionExpr) -> Result<Estimate, String> {
        if !self.loop_variables.is_empty() {
            return Err("costs too much: it has a loop within a loop; work the value out in a step".into());
        }
        let list = self.check(&mut comprehension.iter_range)?;
        let Type::List(item) = list.kind else {
            return Err(format!("loops over {}, which is no list; make one with split(...)", list.kind));
        };
        let start = self.check(&mut comprehension.accu_init)?;
        // The loop is costed with an item of average size. That gives an upper bound, since costs are at most linear.
        let item = Estimate { kind: *item, bytes: list.bytes.div_ceil(list.items.max(1)), items: 0 };
        self.loop_variables.insert(comprehension.iter_var.clone(), item);
        self.loop_variables.insert(comprehension.accu_var.clone(), start);

        let cost_before = std::mem::take(&mut self.cost);
        self.check(&mut comprehension.loop_cond)?;
        let mut total = self.check(&mut comprehension.loop_step)?;
        if matches!(total.kind, Type::List(_)) {
            total.bytes = total.bytes.saturating_mul(list.items);
            total.items = total.items.saturating_mul(list.items);
        }
        self.cost = cost_before.saturating_add(self.cost.saturating_mul(list.items));

        self.loop_variables = [(comprehension.accu_var.clone(), total)].into();
        let result = self.check(&mut comprehension.result)?;
        self.loop_variables.clear();
        Ok(result)
    }
}

/// The names in `steps["a"].phase`, if the node is nothing but such a path.
pub fn path_of(mut node: &Expr) -> Option<Vec<&str>> {
    let mut path = Vec::new();
    loop {
        match node {
            Expr::Ident(root) => {
                path.push(root.as_str());
                path.reverse();
                return Some(path);
            }
            Expr::Select(select) if path.is_empty() || !select.test => {
                path.push(&select.field);
                node = &select.operand.expr;
            }
            Expr::Call(CallExpr { func_name, args, .. }) if func_name == operators::INDEX => {
                let [operand, IdedExpr { expr: Expr::Literal(LiteralValue::String(name)), .. }] = &args[..] else {
                    return None;
                };
                path.push(name.inner());
                node = &operand.expr;
            }
            _ => return None,
        }
    }
}
