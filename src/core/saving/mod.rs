//! The rules for results on their way into the store and out again. The controller moves the bytes.
//!
//! A step can forge all that it leaves in its sandbox, so each rule here also bounds what it accepts.
#![deny(clippy::disallowed_methods, clippy::disallowed_types)]

pub mod lines;
pub mod outputs;
pub mod python;
pub mod records;
mod refusal;
pub mod staged;
pub mod unstaged;

pub use refusal::Refusal;
