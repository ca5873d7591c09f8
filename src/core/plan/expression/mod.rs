//! Expressions in CEL, over a job's parameters and what its steps have left in status.
//!
//! The `cel` crate parses and evaluates them, but checks no types and bounds no cost, so `checker.rs` does both. Each
//! `String` error here is worded to follow the path of the expression's field.

mod checker;
mod compiled;
mod compiler;
mod functions;
mod reference;
mod step;
#[cfg(test)]
mod tests;

pub use compiled::as_path;
pub use compiler::Compiler;
pub use step::StepExpressions;
