//! What an aggregated server asks the API server: how to authenticate requests, and who may do what.

use std::collections::BTreeMap;

use k8s_openapi::api::authorization::v1::{SubjectAccessReview, SubjectAccessReviewSpec};
use k8s_openapi::api::core::v1::ConfigMap;
use kube::api::PostParams;
use kube::{Api, Client};

use super::request::{ClusterError, with_deadline};

/// The API server publishes here how to recognise the requests that it passes on.
pub async fn authentication_settings(client: Client) -> Result<BTreeMap<String, String>, ClusterError> {
    let api = Api::<ConfigMap>::namespaced(client, "kube-system");
    Ok(with_deadline(api.get("extension-apiserver-authentication")).await?.data.unwrap_or_default())
}

pub async fn is_allowed(client: Client, spec: SubjectAccessReviewSpec) -> Result<bool, ClusterError> {
    let review = SubjectAccessReview { spec, ..SubjectAccessReview::default() };
    let answer = with_deadline(Api::<SubjectAccessReview>::all(client).create(&PostParams::default(), &review)).await?;
    Ok(answer.status.is_some_and(|status| status.allowed))
}
