//! The ConfigMap for what outlives jobs: past use, quarantines, leaked volumes and first uses.

use k8s_openapi::api::core::v1::ConfigMap;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::ObjectMeta;
use kube::{Api, Client};

use super::request::{ClusterError, replace_or_create, with_deadline};
use gpujob_core::engine_io::StoredHistory;

const KEY: &str = "history.json";

pub struct HistoryMap {
    api: Api<ConfigMap>,
    pub name: String,
}

impl HistoryMap {
    pub fn new(client: Client, namespace: &str, framework_name: &str) -> Self {
        Self { api: Api::namespaced(client, namespace), name: format!("{framework_name}-history") }
    }

    /// A history that cannot be decoded counts as empty, so that the next write replaces it.
    pub async fn load(&self) -> Result<StoredHistory, ClusterError> {
        let Some(map) = with_deadline(self.api.get_opt(&self.name)).await? else { return Ok(StoredHistory::default()) };
        let json = map.data.as_ref().and_then(|data| data.get(KEY)).map_or("{}", String::as_str);
        let history = serde_json::from_str(json).unwrap_or_else(|error| {
            tracing::warn!(%error, "ConfigMap {} is damaged, so past use is counted afresh", self.name);
            Box::default()
        });
        Ok(StoredHistory { version: map.metadata.resource_version, history })
    }

    /// The write is refused unless the ConfigMap is still at `stored.version`. Returns the new version.
    pub async fn store(&self, stored: StoredHistory) -> Result<String, ClusterError> {
        let map = ConfigMap {
            metadata: ObjectMeta {
                name: Some(self.name.clone()),
                resource_version: stored.version,
                ..ObjectMeta::default()
            },
            data: Some([(KEY.into(), serde_json::to_string(&stored.history).unwrap_or_default())].into()),
            ..ConfigMap::default()
        };
        Ok(replace_or_create(&self.api, &map).await?.metadata.resource_version.unwrap_or_default())
    }
}
