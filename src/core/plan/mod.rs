//! Turns a spec into a plan: defaults are merged, amounts are parsed, and whatever the schema cannot check is checked.
//!
//! This happens once for each version of a spec. Start reading at [`Plan::new`]. A `String` error here is usually
//! worded to follow a field's path, which the caller adds: `must be an absolute path`.
#![deny(clippy::disallowed_methods, clippy::disallowed_types)]

mod action;
pub mod binding;
mod branches;
pub mod cache_key;
mod digest;
pub mod downloads;
mod expression;
mod graph;
mod job;
mod json_hash;
pub mod paths;
pub mod policy;
pub mod program;
pub mod python;
pub mod python_sources;
pub mod quota;
pub mod references;
mod result_checks;
pub mod results;
pub mod service;
mod serving;
mod settings;
mod step;
mod step_planner;
#[cfg(test)]
mod tests;
mod validation;
pub mod variables;
pub mod waits;
mod workspace;

pub use branches::size_mismatch;
pub use graph::StepSet;
pub use job::Plan;
pub use step::{ArrayPlan, GangPlan, StepKind, StepPlan};
pub use workspace::WorkspacePlan;
