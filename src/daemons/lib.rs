//! The two programs that run in the cluster until they are stopped: the controller and the server.
#![cfg_attr(not(test), deny(clippy::unwrap_used, clippy::expect_used, clippy::panic))]

pub mod controller;
pub mod server;
