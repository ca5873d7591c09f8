//! Lists and watches GpuJobs in every namespace.

use std::collections::BTreeSet;
use std::pin::pin;
use std::time::Duration;

use futures::StreamExt;
use kube::runtime::watcher::{self, Event};
use kube::{Api, Client};

use super::object::RawJob;
use crate::engine::io::Input;

/// The server ends each watch after this long, and kube reopens one that stays silent 5 seconds longer.
pub(super) const WATCH_SECONDS: u32 = 15;
/// kube puts no limit on a list.
pub(super) const PAGE_DEADLINE: Duration = Duration::from_secs(60);
/// A later pause would delay every job after an outage, and one watch is no load.
pub(super) const PAUSE: Duration = Duration::from_secs(1);

pub async fn run(client: Client, deliver: impl Fn(Input)) -> ! {
    let mut last_error = String::new();
    loop {
        let config = watcher::Config::default().timeout(WATCH_SECONDS);
        let mut events = pin!(watcher::watcher(Api::<RawJob>::all(client.clone()), config));
        let mut listing = Some(BTreeSet::new());
        loop {
            let patience = if listing.is_some() { PAGE_DEADLINE } else { Duration::MAX };
            let Ok(Some(event)) = tokio::time::timeout(patience, events.next()).await else { break };
            match event {
                Ok(Event::Init) => listing = Some(BTreeSet::new()),
                Ok(Event::InitApply(job) | Event::Apply(job)) => {
                    listing.as_mut().map(|uids| uids.insert(job.uid()));
                    deliver(Input::JobSeen(job.decode()));
                    last_error.clear();
                }
                Ok(Event::InitDone) => drop(listing.take().map(|uids| deliver(Input::JobsListed { uids }))),
                Ok(Event::Delete(job)) => deliver(Input::JobRemoved { uid: job.uid() }),
                Err(error) => {
                    if std::mem::replace(&mut last_error, error.to_string()) != last_error {
                        tracing::warn!(%error, "cannot watch GpuJobs; is the CRD installed (`gpujob crd`)?");
                    }
                    tokio::time::sleep(PAUSE).await;
                }
            }
        }
    }
}
