//! A copy of all objects of one kind that a watch keeps up to date, for the dashboard.

use std::collections::BTreeMap;
use std::pin::pin;
use std::time::Duration;

use futures::StreamExt;
use kube::api::ListParams;
use kube::runtime::watcher::{self, Event};
use kube::{Api, Client};
use tokio::sync::watch;
use tokio::task::AbortHandle;
use tokio::time::{sleep, timeout};

use super::stream::{self, Kind};
use crate::kubernetes::object::Raw;
use crate::kubernetes::request::{ClusterError, api_in, with_deadline};
use gpujob_core::model::ids::JobUid;

/// After this long without an event, an unfinished list fails, or a watch tests the server with a small request. kube
/// cannot tell a quiet server from a hung one.
const LONGEST_SILENCE: Duration = Duration::from_secs(20);
const PAUSE_AFTER_FAILURE: Duration = Duration::from_secs(2);

pub enum Contents<T> {
    Listing,
    Current(BTreeMap<JobUid, T>),
    Failed(ClusterError),
}

/// Dropping the mirror ends the watch.
pub struct Mirror<T> {
    contents: watch::Receiver<Contents<T>>,
    task: AbortHandle,
}

impl<T: Send + Sync + 'static> Mirror<T> {
    /// `None` means all namespaces.
    pub fn start<K: Kind + Sync>(client: Client, namespace: Option<&str>, decode: fn(Raw<K>) -> T) -> Self {
        let api = api_in(client, namespace);
        let (sender, contents) = watch::channel(Contents::Listing);
        let keep_up = async move {
            loop {
                if let Err(error) = list_and_watch(api.clone(), decode, &sender).await {
                    sender.send_replace(Contents::Failed(error));
                }
                sleep(PAUSE_AFTER_FAILURE).await;
            }
        };
        Self { contents, task: tokio::spawn(keep_up).abort_handle() }
    }

    /// Waits for the first list for up to `patience`.
    pub async fn read<R>(&self, patience: Duration, read: impl FnOnce(&Contents<T>) -> R) -> R {
        let mut contents = self.contents.clone();
        timeout(patience, contents.wait_for(|contents| !matches!(contents, Contents::Listing))).await.ok();
        read(&contents.borrow())
    }
}

impl<T> Drop for Mirror<T> {
    fn drop(&mut self) {
        self.task.abort();
    }
}

/// Ends at the first error, and the caller lists again. kube reports no recovery, so only a new list shows that the
/// copy is current.
async fn list_and_watch<K: Kind, T>(
    api: Api<Raw<K>>,
    decode: fn(Raw<K>) -> T,
    sender: &watch::Sender<Contents<T>>,
) -> Result<(), ClusterError> {
    let mut events = pin!(stream::events(api.clone(), watcher::Config::default()));
    let mut listed = BTreeMap::new();
    let mut is_listed = false;
    let change = |uid: JobUid, object: Option<T>| {
        sender.send_modify(|contents| match (contents, object) {
            (Contents::Current(objects), Some(object)) => drop(objects.insert(uid, object)),
            (Contents::Current(objects), None) => drop(objects.remove(&uid)),
            (Contents::Listing | Contents::Failed(_), _) => {}
        });
    };
    loop {
        let event = match timeout(LONGEST_SILENCE, events.next()).await {
            Ok(event) => event,
            Err(_) if is_listed => {
                with_deadline(api.list_metadata(&ListParams::default().limit(1))).await?;
                continue;
            }
            Err(_) => return Err(ClusterError::TimedOut),
        };
        match event {
            Some(Ok(Event::Init)) => listed.clear(),
            Some(Ok(Event::InitApply(object))) => drop(listed.insert(object.uid(), decode(object))),
            Some(Ok(Event::InitDone)) => {
                sender.send_replace(Contents::Current(std::mem::take(&mut listed)));
                is_listed = true;
            }
            Some(Ok(Event::Apply(object))) => change(object.uid(), Some(decode(object))),
            Some(Ok(Event::Delete(object))) => change(object.uid(), None),
            Some(Err(watcher::Error::InitialListFailed(error) | watcher::Error::WatchStartFailed(error))) => {
                return Err(error.into());
            }
            Some(Err(_)) | None => return Ok(()),
        }
    }
}
