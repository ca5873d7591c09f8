//! The connections that the rest of the client works through. Each builds on the one before it.
//!
//! - `Kubernetes` is the API server and a namespace, which is enough to submit, edit and watch jobs.
//! - `Installation` adds the controller's ConfigMaps and its Mesos master.
//! - `Gateway` reads a job's output, files and usage: through a `ServerClient` if the cluster has a gpujob server, and
//!   else straight from the agents.

mod gateway;
mod installation;
mod kubeconfig;
mod kubernetes;
mod server;

pub use gateway::Gateway;
pub use installation::{Installation, MesosSettings};
pub use kubernetes::{KubeSettings, Kubernetes};
pub use server::{NO_SERVER, RETRY_PAUSE, ServerClient, TRANSFER_PATIENCE, WebSocket};
