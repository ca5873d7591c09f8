//! The deadline, error type and helpers that requests to the API server share.

use std::fmt::Debug;
use std::time::Duration;

use k8s_openapi::NamespaceResourceScope;
use kube::api::PostParams;
use kube::{Api, Client, Resource, ResourceExt};
use serde::Serialize;
use serde::de::DeserializeOwned;

/// kube sets no deadline of its own.
const DEADLINE: Duration = Duration::from_secs(10);

#[derive(Debug, thiserror::Error)]
pub enum ClusterError {
    #[error("{message}")]
    Refused { code: u16, message: String },
    #[error("the API server cannot be reached")]
    Transport(#[source] Box<kube::Error>),
    #[error("the API server did not answer in time")]
    TimedOut,
}

impl From<kube::Error> for ClusterError {
    fn from(error: kube::Error) -> Self {
        match error {
            kube::Error::Api(status) => Self::Refused { code: status.code, message: status.message },
            other => Self::Transport(Box::new(other)),
        }
    }
}

impl ClusterError {
    pub(super) fn code(&self) -> Option<u16> {
        match self {
            Self::Refused { code, .. } => Some(*code),
            Self::Transport(_) | Self::TimedOut => None,
        }
    }
}

pub async fn with_deadline<T>(request: impl Future<Output = kube::Result<T>>) -> Result<T, ClusterError> {
    match tokio::time::timeout(DEADLINE, request).await {
        Ok(answer) => Ok(answer?),
        Err(_) => Err(ClusterError::TimedOut),
    }
}

/// `None` means all namespaces.
pub fn api_in<K: Resource<DynamicType = (), Scope = NamespaceResourceScope>>(
    client: Client,
    namespace: Option<&str>,
) -> Api<K> {
    match namespace {
        Some(namespace) => Api::namespaced(client, namespace),
        None => Api::all(client),
    }
}

/// Replaces the stored object if `object` has a resource version, and otherwise creates it. Either write is refused if
/// another writer came first.
pub async fn replace_or_create<K>(api: &Api<K>, object: &K) -> Result<K, ClusterError>
where
    K: Resource + Clone + Debug + Serialize + DeserializeOwned,
{
    if object.resource_version().is_some() {
        with_deadline(api.replace(&object.name_any(), &PostParams::default(), object)).await
    } else {
        with_deadline(api.create(&PostParams::default(), object)).await
    }
}
