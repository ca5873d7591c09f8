//! Watches jobs, quotas, cron jobs and services, and turns their changes into the engine's inputs.

use std::cell::{Cell, RefCell};
use std::collections::BTreeMap;

use kube::Client;

use super::kind::{KindEvent, watch_kind};
use super::stream::Kind;
use crate::kubernetes::object::Raw;
use gpujob_core::api::{GpuCronJob, GpuJob, GpuQuota, GpuService};
use gpujob_core::engine_io::Input;

/// Watches `namespaces`, or every namespace if that is empty. Never returns.
pub async fn run(client: &Client, namespaces: &[String], deliver: impl Fn(Input)) {
    let jobs = watch_kind::<GpuJob>(client, namespaces, |event| match event {
        KindEvent::Applied(job) => deliver(Input::JobSeen(job.decode())),
        KindEvent::Deleted { uid } => deliver(Input::JobRemoved { uid }),
        KindEvent::Listed { uids } => deliver(Input::JobsListed { uids }),
        KindEvent::FirstListRefused { .. } => {}
    });
    let quotas = watch_decoded(client, namespaces, Raw::<GpuQuota>::decode, |news| match news {
        News::Listed(all) => deliver(Input::Quotas(Ok(all))),
        News::Refused(why) => deliver(Input::Quotas(Err(why))),
        News::Seen(quota) => deliver(Input::QuotaSeen(Box::new(quota))),
        News::Removed(quota) => deliver(Input::QuotaRemoved { namespace: quota.namespace, name: quota.name }),
    });
    let crons = watch_decoded(client, namespaces, Raw::<GpuCronJob>::decode, |news| match news {
        News::Listed(all) => deliver(Input::CronJobs(all)),
        News::Refused(_) => {}
        News::Seen(cron) => deliver(Input::CronJobSeen(Box::new(cron))),
        News::Removed(cron) => deliver(Input::CronJobRemoved { uid: cron.id.uid }),
    });
    let services = watch_decoded(client, namespaces, Raw::<GpuService>::decode, |news| match news {
        News::Listed(all) => deliver(Input::Services(all)),
        News::Refused(_) => {}
        News::Seen(service) => deliver(Input::ServiceSeen(Box::new(service))),
        News::Removed(service) => deliver(Input::ServiceRemoved { uid: service.id.uid }),
    });
    tokio::join!(jobs, quotas, crons, services);
}

enum News<T> {
    Listed(Vec<T>),
    /// The first list has failed.
    Refused(String),
    Seen(T),
    Removed(T),
}

/// Delivers all objects together when a list ends. After the first list, also delivers each change.
async fn watch_decoded<K: Kind, T: Clone>(
    client: &Client,
    namespaces: &[String],
    decode: fn(Raw<K>) -> T,
    deliver: impl Fn(News<T>),
) {
    let by_uid = RefCell::new(BTreeMap::new());
    let is_listed = Cell::new(false);
    let on_event = |event| {
        let mut by_uid = by_uid.borrow_mut();
        match event {
            KindEvent::Applied(raw) => {
                let uid = raw.uid();
                let object = decode(*raw);
                if is_listed.get() {
                    deliver(News::Seen(object.clone()));
                }
                by_uid.insert(uid, object);
            }
            KindEvent::Deleted { uid } => {
                if let Some(object) = by_uid.remove(&uid) {
                    deliver(News::Removed(object));
                }
            }
            KindEvent::Listed { uids } => {
                by_uid.retain(|uid, _| uids.contains(uid));
                is_listed.set(true);
                deliver(News::Listed(by_uid.values().cloned().collect()));
            }
            KindEvent::FirstListRefused { reason } => {
                deliver(News::Refused(format!("{reason}; apply the output of `gpujob crd`, and allow listing them")));
            }
        }
    };
    watch_kind(client, namespaces, on_event).await;
}
