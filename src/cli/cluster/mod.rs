//! The commands about the whole cluster: its agents, its queue, its store and its past use.

pub mod agent_control;
pub mod capacity;
pub mod queue;
pub mod storage;
pub mod usage;
