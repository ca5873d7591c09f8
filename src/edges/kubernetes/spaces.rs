//! Finds what the store has to know of a namespace.

use kube::Client;

use super::namespaces;
use super::request::ClusterError;
use crate::store::{Space, Store};

/// Gives `None` if the namespace does not exist.
pub async fn space_of(client: &Client, store: &Store, namespace: &str) -> Result<Option<Space>, ClusterError> {
    let Some(created) = namespaces::creation_time(client.clone(), namespace).await? else { return Ok(None) };
    Ok(Some(Space { store: store.clone(), namespace: namespace.into(), created, quota: None }))
}
