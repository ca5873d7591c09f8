//! Turns a spec into a plan: defaults are merged, amounts are parsed, and whatever the schema cannot check is checked.
//!
//! This happens once for each version of a spec. Start reading at [`Plan::new`].
#![deny(clippy::disallowed_methods, clippy::disallowed_types)]

pub mod binding;
mod branches;
mod digest;
pub mod downloads;
mod expression;
mod graph;
mod host_path;
mod job;
mod json_hash;
mod nul;
pub mod paths;
pub mod policy;
pub mod program;
pub mod quota;
pub mod references;
mod resources;
pub mod service;
mod serving;
mod settings;
mod step;
mod step_expressions;
mod step_planner;
mod step_set;
#[cfg(test)]
mod tests;
mod validation;
pub mod variables;
mod workspace;

pub use branches::size_mismatch;
pub use job::Plan;
pub use step::{ArrayPlan, GangPlan, StepKind, StepPlan};
pub use step_set::StepSet;
pub use workspace::WorkspacePlan;
