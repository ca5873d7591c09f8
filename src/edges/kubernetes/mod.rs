//! The Kubernetes client: brings objects to the engine, and carries out the engine's writes.

pub mod apply;
pub mod client;
pub mod delegation;
pub mod endpoints;
pub mod events;
pub mod history;
pub mod identity;
pub mod lease;
pub mod namespaces;
pub mod node_port;
pub mod object;
pub mod own_jobs;
pub mod reads;
mod request;
pub mod urgent_jobs;
pub mod watch;
pub mod writer;

pub use request::ClusterError;
