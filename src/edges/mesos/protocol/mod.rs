//! Translates between the engine's values and Mesos's protobuf messages. Nothing here makes a request.

pub mod agents;
pub mod attributes;
pub mod calls;
mod checks;
pub mod delivery;
pub mod events;
pub mod resources;
pub mod task;
pub mod volumes;
pub mod wire;
