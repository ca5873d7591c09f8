//! Reads a namespace's creation time, which distinguishes it from deleted namespaces of the same name.

use k8s_openapi::api::core::v1::Namespace;
use kube::{Api, Client};

use super::request::{ClusterError, with_deadline};
use gpujob_core::model::time::Moment;

pub async fn creation_time(client: Client, name: &str) -> Result<Option<Moment>, ClusterError> {
    let namespace = with_deadline(Api::<Namespace>::all(client).get_metadata_opt(name)).await?;
    Ok(namespace.and_then(|namespace| namespace.metadata.creation_timestamp).as_ref().map(Moment::from))
}
