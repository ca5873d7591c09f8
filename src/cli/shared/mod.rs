//! What several subcommands need.

pub mod input;
pub mod kubernetes;
pub mod mesos;
pub mod output;
pub mod policy;
