//! Checks what a caller may do. The API server checks only the verb of the HTTP method, and some requests need a
//! stronger verb.

use std::time::Duration;

use k8s_openapi::api::authorization::v1::{ResourceAttributes, SubjectAccessReviewSpec};
use kube::Client;
use moka::sync::Cache;

use super::authentication::Caller;
use gpujob_client::access::protocol::GROUP;
use gpujob_client::access::{AccessError, ErrorKind};
use gpujob_edges::kubernetes::delegation;

/// A granted permission is cached for this long, as in Kubernetes' own aggregated servers.
const PERMISSION_LIFETIME: Duration = Duration::from_secs(10);
const PERMISSIONS_KEPT: u64 = 1000;

#[derive(Clone, PartialEq, Eq, Hash)]
pub struct Action {
    pub verb: &'static str,
    pub resource: &'static str,
    pub subresource: Option<&'static str>,
    pub namespace: String,
    pub name: Option<String>,
}

pub struct Authorizer {
    client: Client,
    allowed: Cache<(Caller, Action), ()>,
}

impl Authorizer {
    pub fn new(client: Client) -> Self {
        Self {
            client,
            allowed: Cache::builder().time_to_live(PERMISSION_LIFETIME).max_capacity(PERMISSIONS_KEPT).build(),
        }
    }

    pub async fn check(&self, caller: Caller, action: Action) -> Result<(), AccessError> {
        let question = (caller, action);
        if self.allowed.get(&question).is_some() {
            return Ok(());
        }
        let (caller, action) = &question;
        if !delegation::is_allowed(self.client.clone(), review(caller, action)).await? {
            let Action { verb, resource, subresource, namespace, .. } = action;
            let subresource = subresource.map(|name| format!("/{name}")).unwrap_or_default();
            let message =
                format!("{} may not {verb} {resource}{subresource} in the namespace {namespace}", caller.user);
            return Err(ErrorKind::Forbidden.error(message));
        }
        self.allowed.insert(question, ());
        Ok(())
    }
}

fn review(caller: &Caller, action: &Action) -> SubjectAccessReviewSpec {
    SubjectAccessReviewSpec {
        user: Some(caller.user.clone()),
        uid: caller.uid.clone(),
        groups: Some(caller.groups.clone()),
        extra: Some(caller.extra.clone()),
        resource_attributes: Some(ResourceAttributes {
            group: Some(GROUP.into()),
            version: Some("v1".into()),
            verb: Some(action.verb.into()),
            resource: Some(action.resource.into()),
            subresource: action.subresource.map(Into::into),
            namespace: Some(action.namespace.clone()),
            name: action.name.clone(),
            ..ResourceAttributes::default()
        }),
        non_resource_attributes: None,
    }
}
