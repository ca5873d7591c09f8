//! The commands that need no cluster.

pub mod crd;
mod graph;
pub mod import;
pub mod validate;
