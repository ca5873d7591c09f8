//! kube's watcher, with the timeout and the backoff that every watch uses.

use std::fmt::Debug;
use std::time::Duration;

use backon::ExponentialBuilder;
use futures::Stream;
use kube::runtime::WatchStreamExt;
use kube::runtime::watcher::{self, Event, ExponentialBackoff};
use kube::{Api, Resource};

use crate::kubernetes::object::Raw;

/// The server ends each watch after this long. kube reopens a watch that stays silent 5 seconds longer.
const WATCH_SECONDS: u32 = 15;
const FIRST_PAUSE: Duration = Duration::from_millis(500);
/// The longest pause between tries, before jitter, which can double it. kube's default of 30 seconds would delay every
/// job after an outage.
const LONGEST_PAUSE: Duration = Duration::from_secs(1);

pub trait Kind: Resource<DynamicType = ()> + Clone + Debug + Send + 'static {}
impl<K: Resource<DynamicType = ()> + Clone + Debug + Send + 'static> Kind for K {}

/// The stream never ends. After it has yielded an error, it pauses and tries again.
pub fn events<K: Kind>(
    api: Api<Raw<K>>,
    config: watcher::Config,
) -> impl Stream<Item = watcher::Result<Event<Raw<K>>>> {
    watcher::watcher(api, config.timeout(WATCH_SECONDS)).backoff(backoff())
}

fn backoff() -> ExponentialBackoff {
    ExponentialBuilder::new()
        .with_min_delay(FIRST_PAUSE)
        .with_max_delay(LONGEST_PAUSE)
        .with_jitter()
        .without_max_times()
        .into()
}
