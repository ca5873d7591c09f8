//! The clients of Kubernetes, Mesos, the store and image registries, and the clocks. They move data and decide nothing.
#![cfg_attr(not(test), deny(clippy::unwrap_used, clippy::expect_used, clippy::panic))]

pub mod clock;
pub mod fair_semaphore;
pub mod kubernetes;
pub mod mesos;
pub mod registry;
pub mod spaces;
pub mod store;
mod throttle;
