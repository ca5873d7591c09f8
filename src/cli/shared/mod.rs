//! What several subcommands need.

pub mod daemon;
pub mod gateway;
pub mod input;
mod kubeconfig;
pub mod kubernetes;
pub mod mesos;
pub mod output;
pub mod policy;
pub mod server_client;
pub mod store;
