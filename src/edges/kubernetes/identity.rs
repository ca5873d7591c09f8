//! The ConfigMap that stores the framework's id, the installation's id, the master's address and where agents get the
//! executor.

use k8s_openapi::api::core::v1::ConfigMap;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::ObjectMeta;
use kube::{Api, Client};

use super::request::{ClusterError, replace_or_create, with_deadline};

const FRAMEWORK_ID: &str = "frameworkId";
const INSTALLATION: &str = "installation";
/// Only the command line reads this key, so that users need not know the master's address.
const MASTER: &str = "master";
/// The executor's URL or path. Only `gpujob doctor` reads this key.
const EXECUTOR: &str = "executor";

pub struct StoredIdentity {
    api: Api<ConfigMap>,
    map: ConfigMap,
}

impl StoredIdentity {
    pub async fn load(client: Client, namespace: &str, name: &str) -> Result<Self, ClusterError> {
        let api = Api::namespaced(client, namespace);
        let name = format!("{name}-framework");
        let map = with_deadline(api.get_opt(&name)).await?;
        let map = map.unwrap_or(ConfigMap {
            metadata: ObjectMeta { name: Some(name), ..ObjectMeta::default() },
            ..ConfigMap::default()
        });
        Ok(Self { api, map })
    }

    fn get(&self, key: &str) -> Option<String> {
        self.map.data.as_ref()?.get(key).filter(|value| !value.is_empty()).cloned()
    }

    pub fn framework_id(&self) -> Option<String> {
        self.get(FRAMEWORK_ID)
    }

    pub fn installation(&self) -> Option<String> {
        self.get(INSTALLATION)
    }

    pub fn master(&self) -> Option<String> {
        self.get(MASTER)
    }

    pub fn executor(&self) -> Option<String> {
        self.get(EXECUTOR)
    }

    /// Returns the installation's id, which labels its volumes and outlives any one framework.
    ///
    /// If no id is stored yet, `known_installation` is used, or else a random id. The id is not made from the
    /// framework's name, since names repeat across Kubernetes clusters that share one Mesos.
    pub async fn store(
        mut self,
        framework_id: &str,
        master: &str,
        executor: &str,
        known_installation: Option<String>,
    ) -> Result<String, ClusterError> {
        let installation = self.get(INSTALLATION).or(known_installation).unwrap_or_else(random_installation);
        let before = self.map.data.clone();
        let data = self.map.data.get_or_insert_default();
        data.insert(FRAMEWORK_ID.into(), framework_id.into());
        data.insert(INSTALLATION.into(), installation.clone());
        data.insert(MASTER.into(), master.into());
        data.insert(EXECUTOR.into(), executor.into());
        if self.map.data != before {
            replace_or_create(&self.api, &self.map).await?;
        }
        Ok(installation)
    }
}

fn random_installation() -> String {
    format!("{:016x}", fastrand::u64(..))
}
