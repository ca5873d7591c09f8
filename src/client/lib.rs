//! What a user does with a job, written once for the commands, the dashboard and any other front end.
//!
//! The crate parses no flags and prints nothing. Results are returned, and news on the way goes to `events`. A caller
//! starts at `connect`. `access` is the layer below, which the gpujob server runs too.
#![cfg_attr(not(test), deny(clippy::unwrap_used, clippy::expect_used, clippy::panic))]

pub mod access;
pub mod connect;
pub mod edit;
pub mod events;
pub mod files;
pub mod logs;
pub mod outputs;
pub mod reports;
pub mod sessions;
pub mod storage;
pub mod submit;
#[cfg(test)]
mod testing;
pub mod watch;
