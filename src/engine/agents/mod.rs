//! Learns about the agents what offers do not show.

pub mod health;
pub mod polls;
