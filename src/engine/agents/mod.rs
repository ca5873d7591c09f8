//! Learns what offers do not show about the agents.

pub mod health;
pub mod polls;
