//! Finds what the store has to know of a namespace.

use std::sync::LazyLock;
use std::time::Duration;

use kube::Client;
use moka::sync::Cache;

use crate::kubernetes::{ClusterError, namespaces, reads};
use crate::store::{Space, Store};
use gpujob_core::model::objects::QuotaObject;
use gpujob_core::model::time::Moment;

/// Shorter than the deletion of a namespace takes, so that a new namespace is never taken for its predecessor.
const REMEMBERED_FOR: Duration = Duration::from_secs(2);

#[derive(Clone, Copy)]
struct Facts {
    created: Moment,
    quota: Option<u64>,
}

static RECENT: LazyLock<Cache<String, Facts>> = LazyLock::new(|| Cache::builder().time_to_live(REMEMBERED_FOR).build());

/// Gives `None` if the namespace does not exist. Cheap to call often.
pub async fn space_of(client: &Client, store: &Store, namespace: &str) -> Result<Option<Space>, ClusterError> {
    let facts = facts_of(client, namespace).await?;
    Ok(facts.map(|Facts { created, quota }| Space {
        store: store.clone(),
        namespace: namespace.into(),
        created,
        quota,
    }))
}

async fn facts_of(client: &Client, namespace: &str) -> Result<Option<Facts>, ClusterError> {
    if let Some(facts) = RECENT.get(namespace) {
        return Ok(Some(facts));
    }
    let Some(created) = namespaces::creation_time(client.clone(), namespace).await? else { return Ok(None) };
    let facts = Facts { created, quota: lowest_storage(&reads::quotas(client.clone(), Some(namespace)).await?) };
    RECENT.insert(namespace.into(), facts);
    Ok(Some(facts))
}

/// A value that cannot be read sets no limit, since it already keeps all steps from starting.
fn lowest_storage(quotas: &[QuotaObject]) -> Option<u64> {
    quotas.iter().filter_map(|quota| quota.spec.as_ref().ok()?.storage_bytes().ok().flatten()).min()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_lowest_storage_holds_and_a_bad_value_names_its_field() {
        let quotas = ["2Ti", "3Gi", "lots"].map(|storage| QuotaObject {
            namespace: "a".into(),
            name: storage.into(),
            spec: Ok(serde_json::from_value(serde_json::json!({"storage": storage})).unwrap()),
            status: None,
        });
        assert_eq!(lowest_storage(&quotas), Some(3 << 30));
        assert!(quotas[2].spec.as_ref().unwrap().storage_bytes().unwrap_err().to_string().starts_with("spec.storage"));
    }
}
