//! Lists and watches one kind of object, in some namespaces or in all.
//!
//! Each scope has a watch of its own. A scope is one namespace, or the whole cluster.

use std::cell::RefCell;
use std::collections::{BTreeMap, BTreeSet};
use std::pin::pin;
use std::time::Duration;

use futures::StreamExt;
use futures::future::join_all;
use k8s_openapi::api::core::v1::Namespace;
use kube::runtime::watcher::{self, Event};
use kube::{Api, Client};
use tokio::time::timeout;

use super::stream::{self, Kind};
use crate::kubernetes::object::Raw;
use crate::kubernetes::request::{api_in, with_deadline};
use gpujob_core::model::ids::JobUid;

/// kube puts no time limit on a list, so the watch starts again if a page takes this long.
const PAGE_DEADLINE: Duration = Duration::from_secs(60);

pub enum KindEvent<K> {
    Applied(Box<Raw<K>>),
    Deleted {
        uid: JobUid,
    },
    /// Every scope has been listed. `uids` has every object that exists.
    Listed {
        uids: BTreeSet<JobUid>,
    },
    /// The API server refused to list a scope that has not been listed yet.
    FirstListRefused {
        reason: String,
    },
}

/// Watches `namespaces`, or the whole cluster if that is empty. Never returns.
pub async fn watch_kind<K: Kind>(client: &Client, namespaces: &[String], on_event: impl Fn(KindEvent<K>)) {
    let scopes: Vec<Option<&str>> =
        if namespaces.is_empty() { vec![None] } else { namespaces.iter().map(|name| Some(name.as_str())).collect() };
    let kind = KindWatch { client, on_event: &on_event, scope_count: scopes.len(), uids_by_scope: RefCell::default() };
    let mut watches = Vec::new();
    for (index, namespace) in scopes.into_iter().enumerate() {
        let watch = ScopeWatch { kind: &kind, index, namespace, listing: None, last_error: String::new() };
        watches.push(watch.run());
    }
    join_all(watches).await;
}

struct KindWatch<'a, K> {
    client: &'a Client,
    on_event: &'a dyn Fn(KindEvent<K>),
    scope_count: usize,
    /// A scope has an entry, under its index, once it has been listed.
    uids_by_scope: RefCell<BTreeMap<usize, BTreeSet<JobUid>>>,
}

struct ScopeWatch<'a, K> {
    kind: &'a KindWatch<'a, K>,
    index: usize,
    /// `None` for the whole cluster.
    namespace: Option<&'a str>,
    /// The UIDs that the list in progress has given so far, or `None` between lists.
    listing: Option<BTreeSet<JobUid>>,
    /// An error that repeats is logged only once.
    last_error: String,
}

impl<K: Kind> ScopeWatch<'_, K> {
    async fn run(mut self) {
        loop {
            self.watch_until_a_list_stalls().await;
        }
    }

    async fn watch_until_a_list_stalls(&mut self) {
        let api = api_in(self.kind.client.clone(), self.namespace);
        let mut events = pin!(stream::events::<K>(api, watcher::Config::default()));
        self.listing = Some(BTreeSet::new());
        loop {
            let deadline = if self.listing.is_some() { PAGE_DEADLINE } else { Duration::MAX };
            match timeout(deadline, events.next()).await {
                Ok(Some(Ok(event))) => self.handle_event(event),
                Ok(Some(Err(error))) => self.handle_error(error).await,
                Ok(None) | Err(_) => return,
            }
        }
    }

    fn handle_event(&mut self, event: Event<Raw<K>>) {
        match event {
            Event::Init => self.listing = Some(BTreeSet::new()),
            Event::InitApply(object) | Event::Apply(object) => {
                if let Some(uids) = &mut self.listing {
                    uids.insert(object.uid());
                }
                if let Some(uids) = self.kind.uids_by_scope.borrow_mut().get_mut(&self.index) {
                    uids.insert(object.uid());
                }
                self.emit(KindEvent::Applied(Box::new(object)));
                self.last_error.clear();
            }
            Event::Delete(object) => {
                let uid = object.uid();
                if let Some(uids) = self.kind.uids_by_scope.borrow_mut().get_mut(&self.index) {
                    uids.remove(&uid);
                }
                self.emit(KindEvent::Deleted { uid });
            }
            Event::InitDone => {
                if let Some(uids) = self.listing.take() {
                    self.finish_list(uids);
                }
            }
        }
    }

    async fn handle_error(&mut self, error: watcher::Error) {
        let message = error.to_string();
        if message != self.last_error {
            tracing::warn!(%error, "cannot watch {}s; check the CRDs (`gpujob crd`) and the permissions", K::kind(&()));
            self.last_error = message;
        }
        let was_listed = self.kind.uids_by_scope.borrow().contains_key(&self.index);
        if was_listed {
            return;
        }
        if self.is_namespace_deleted().await {
            // Count a deleted namespace as empty. Its Role is gone, so listing it would never succeed and `Listed`
            // would never be sent.
            self.finish_list(BTreeSet::new());
        } else if let watcher::Error::InitialListFailed(kube::Error::Api(status)) = error {
            self.emit(KindEvent::FirstListRefused { reason: status.reason });
        }
    }

    async fn is_namespace_deleted(&self) -> bool {
        let Some(name) = self.namespace else { return false };
        let api = Api::<Namespace>::all(self.kind.client.clone());
        matches!(with_deadline(api.get_opt(name)).await, Ok(None))
    }

    /// Records this scope's UIDs. Once every scope has been listed, reports the UIDs of all scopes.
    fn finish_list(&self, uids: BTreeSet<JobUid>) {
        self.kind.uids_by_scope.borrow_mut().insert(self.index, uids);
        let uids_by_scope = self.kind.uids_by_scope.borrow();
        if uids_by_scope.len() == self.kind.scope_count {
            self.emit(KindEvent::Listed { uids: uids_by_scope.values().flatten().cloned().collect() });
        }
    }

    fn emit(&self, event: KindEvent<K>) {
        (self.kind.on_event)(event);
    }
}
