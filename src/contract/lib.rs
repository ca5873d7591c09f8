//! What the controller and its executor tell each other, and what the executor leaves in a sandbox for others to read.
//!
//! This crate has no I/O and few dependencies, since the executor has to stay small.

pub mod digest;
pub mod gpu;
pub mod instructions;
pub mod log;
pub mod outputs;
pub mod python;
pub mod reader;
pub mod recordio;
pub mod report;
pub mod sandbox;
pub mod staging;
pub mod text;
pub mod tree;
