//! Loads and stores the history for the engine.

use super::context::Controller;
use gpujob_core::engine_io::{Input, StoredHistory};
use gpujob_edges::kubernetes::history::HistoryMap;

pub async fn load(controller: &Controller) -> Option<Input> {
    let map = map_of(controller);
    let result = map.load().await.map_err(|error| format!("ConfigMap {} cannot be read: {error}", map.name));
    Some(Input::HistoryLoaded(result))
}

pub async fn store(controller: &Controller, stored: StoredHistory) -> Option<Input> {
    let map = map_of(controller);
    let result = map.store(stored).await.map_err(|error| format!("ConfigMap {} cannot be written: {error}", map.name));
    Some(Input::HistoryStored(result))
}

fn map_of(controller: &Controller) -> HistoryMap {
    HistoryMap::new(controller.client.clone(), &controller.namespace, &controller.identity.name)
}
