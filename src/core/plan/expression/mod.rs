//! Expressions in CEL, over a job's parameters and what its steps have left in status.
//!
//! The `cel` crate parses and evaluates them. It checks no types and bounds no cost, so that is done here.

mod checker;
mod compiled;
mod compiler;
mod functions;
mod reference;
mod step;
#[cfg(test)]
mod tests;

pub use compiler::Compiler;
pub use step::StepExpressions;
