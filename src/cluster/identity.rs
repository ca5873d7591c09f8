//! The ConfigMap that says who this installation is to Mesos.

use k8s_openapi::api::core::v1::ConfigMap;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::ObjectMeta;
use kube::api::PostParams;
use kube::{Api, Client};

use super::{ClusterError, bounded};

const FRAMEWORK_ID: &str = "frameworkId";
const INSTALLATION: &str = "installation";
/// Only for the command line, so that its users need not know the address.
const MASTER: &str = "master";

pub struct StoredIdentity {
    api: Api<ConfigMap>,
    map: ConfigMap,
}

impl StoredIdentity {
    pub async fn load(client: Client, namespace: &str, name: &str) -> Result<Self, ClusterError> {
        let (api, name) = (Api::namespaced(client, namespace), format!("{name}-framework"));
        let map = bounded(api.get_opt(&name)).await?;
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

    pub fn master(&self) -> Option<String> {
        self.get(MASTER)
    }

    /// Returns the installation's id, which labels its volumes and outlives any one framework. It is `known` or random
    /// the first time, since names repeat across Kubernetes clusters that share one Mesos.
    pub async fn store(
        mut self,
        framework_id: &str,
        master: &str,
        known: Option<String>,
    ) -> Result<String, ClusterError> {
        let installation = self.get(INSTALLATION).or(known).unwrap_or_else(|| format!("{:016x}", fastrand::u64(..)));
        let before = self.map.data.clone();
        let entries = [(FRAMEWORK_ID, framework_id), (INSTALLATION, &installation), (MASTER, master)];
        self.map.data.get_or_insert_default().extend(entries.map(|(key, value)| (key.into(), value.into())));
        match (&self.map.metadata.name, &self.map.metadata.resource_version) {
            _ if self.map.data == before => {}
            (Some(name), Some(_)) => drop(bounded(self.api.replace(name, &PostParams::default(), &self.map)).await?),
            _ => drop(bounded(self.api.create(&PostParams::default(), &self.map)).await?),
        }
        Ok(installation)
    }
}
