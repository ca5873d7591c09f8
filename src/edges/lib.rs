//! The clients of Kubernetes, Mesos and the store, and the clocks. They move data and decide nothing.
#![cfg_attr(not(test), deny(clippy::unwrap_used, clippy::expect_used, clippy::panic))]

pub mod clock;
pub mod fair_semaphore;
pub mod kubernetes;
pub mod mesos;
pub mod store;
mod throttle;
