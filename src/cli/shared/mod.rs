//! What several subcommands need.

pub mod daemon;
pub mod gateway;
pub mod git;
pub mod input;
mod kubeconfig;
pub mod kubernetes;
pub mod mesos;
pub mod output;
pub mod policy;
pub mod server_client;
pub mod store;

/// `cp` writes into a folder whose name starts like this, and `--upload` leaves such a folder out.
pub const UNFINISHED_COPY_PREFIX: &str = ".gpujob-cp-";
