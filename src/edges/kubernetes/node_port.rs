//! Reads the port that Kubernetes has opened on every node for a Service.

use k8s_openapi::api::core::v1::Service;
use kube::{Api, Client};

use super::request::{ClusterError, with_deadline};

/// Returns `None` if the Service is of a type that has no node port.
pub async fn read(client: Client, namespace: &str, name: &str) -> Result<Option<i32>, ClusterError> {
    let service = with_deadline(Api::<Service>::namespaced(client, namespace).get(name)).await?;
    let ports = service.spec.and_then(|spec| spec.ports).unwrap_or_default();
    Ok(ports.iter().find_map(|port| port.node_port))
}
