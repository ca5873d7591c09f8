//! Objects that are JSON.

use bytes::Bytes;
use object_store::path::Path;
use serde::Serialize;
use serde::de::DeserializeOwned;

use super::handle::Space;
use crate::store::error::StoreError;
use crate::store::folder::Durability;

impl Space {
    pub(super) async fn put_json(&self, key: &Path, value: &impl Serialize) -> Result<(), StoreError> {
        let json = serde_json::to_vec(value).map_err(std::io::Error::from)?;
        self.store.put(key, json.into(), Durability::Synced).await
    }

    pub(super) async fn get_undecoded(&self, key: &Path) -> Result<Option<Bytes>, StoreError> {
        Ok(self.store.get(key).await?.filter(|got| self.owns(&got.head)).map(|got| got.bytes))
    }

    pub(super) async fn get_json<T: DeserializeOwned>(&self, key: &Path) -> Result<Option<T>, StoreError> {
        let Some(json) = self.get_undecoded(key).await? else { return Ok(None) };
        serde_json::from_slice(&json).map(Some).map_err(|_| StoreError::damaged(key))
    }
}
