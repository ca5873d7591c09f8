//! A Kubernetes controller that runs the ordered steps of a `GpuJob` as Apache Mesos tasks.
//!
//! The interface is the resource and the command line. This library exists to be the `gpujob` program.
#![cfg_attr(not(test), deny(clippy::unwrap_used, clippy::expect_used, clippy::panic))]

mod access;
mod api;
mod cli;
mod clock;
mod cluster;
mod controller;
mod engine;
mod import;
mod inspect;
mod manifest;
mod mesos;
mod model;
mod plan;
mod server;
mod store;
mod throttle;

pub use cli::run;

#[cfg(test)]
#[path = "../tests/sim/mod.rs"]
mod sim;
