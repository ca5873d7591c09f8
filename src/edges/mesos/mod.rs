//! The Mesos side: moves the engine's calls to a master, and its events back. Protobuf types stay in here.

pub mod activity;
mod agents;
mod attributes;
mod calls;
mod checks;
pub mod containers;
pub mod directory;
pub mod discovery;
mod events;
pub mod exec;
pub mod http;
mod listing;
pub mod master;
pub mod operator;
pub mod outputs;
mod recordio;
mod resources;
pub mod sandbox;
mod sender;
pub mod session;
mod task;
pub mod urls;
mod volumes;
mod wire;
