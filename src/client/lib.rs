//! What a user does with a job, written once for the commands, the dashboard and the server.
#![cfg_attr(not(test), deny(clippy::unwrap_used, clippy::expect_used, clippy::panic))]

pub mod access;
