//! What several subcommands need.

pub mod input;
mod kubeconfig;
pub mod kubernetes;
pub mod mesos;
pub mod output;
pub mod policy;
