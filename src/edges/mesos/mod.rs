//! The clients of Mesos's masters and agents. No protobuf type leaves this module.

pub mod containers;
pub mod directory;
pub mod discovery;
pub mod exec;
pub mod executor_url;
pub mod http;
pub mod operator;
mod protocol;
pub mod sandbox;
pub mod session;
pub mod urls;
