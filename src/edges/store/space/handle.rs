//! What identifies a namespace's part of the store.

use crate::store::backend::Store;
use crate::store::requests::Head;
use gpujob_core::model::time::Moment;

/// Cheap to clone. Nothing that was stored before `created` counts, since that is an earlier namespace's.
#[derive(Clone)]
pub struct Space {
    pub store: Store,
    pub namespace: String,
    pub created: Moment,
    /// The lowest `GpuQuota.spec.storage` of the namespace, in bytes. Without one, the store's default holds.
    pub quota: Option<u64>,
}

impl Space {
    pub(super) fn owns(&self, object: &Head) -> bool {
        object.written >= self.created
    }
}
