//! Learns what offers do not show about the agents.

pub mod gpu_health;
pub mod health;
pub mod polls;
