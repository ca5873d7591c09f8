//! Leader election on a Lease. Only local monotonic time is trusted, so replicas' clocks need not agree.

use std::time::Duration;

use k8s_openapi::api::coordination::v1::{Lease, LeaseSpec};
use k8s_openapi::apimachinery::pkg::apis::meta::v1::{MicroTime, ObjectMeta};
use kube::api::PostParams;
use kube::{Api, Client};
use tokio::time::{Instant, sleep, sleep_until, timeout};

use super::request::{ClusterError, replace_or_create, with_deadline};

const STANDBY_POLL: Duration = Duration::from_secs(1);
const RELEASE_DEADLINE: Duration = Duration::from_secs(3);

pub struct Election {
    api: Api<Lease>,
    name: String,
    holder: String,
    duration: Duration,
    last_observed: Option<Observed>,
}

/// A version of the Lease that was read while another replica held it.
struct Observed {
    version: Option<String>,
    first_read: Instant,
}

impl Election {
    pub fn new(client: Client, namespace: &str, name: &str, holder: &str, duration: Duration) -> Self {
        Self {
            api: Api::namespaced(client, namespace),
            name: name.into(),
            holder: holder.into(),
            duration,
            last_observed: None,
        }
    }

    /// Waits until this replica leads.
    ///
    /// Returns the time at which the winning request was sent. No other replica can have started counting towards the
    /// Lease's expiry before then.
    pub async fn acquire(&mut self) -> Instant {
        let mut last_error = String::new();
        loop {
            let sent = Instant::now();
            match self.try_acquire_or_renew().await {
                // After a slow answer too little of the Lease is left, so renew the Lease before leading.
                Ok(true) if sent.elapsed() < self.duration / 2 => return sent,
                Ok(_) => {}
                Err(error) => {
                    let lost_the_race = error.code() == Some(409);
                    if !lost_the_race && error.to_string() != last_error {
                        tracing::warn!(%error, lease = self.name, "cannot stand for election");
                        last_error = error.to_string();
                    }
                }
            }
            sleep(STANDBY_POLL).await;
        }
    }

    /// Renews the Lease until another replica holds it, or no renewal has succeeded within the renew deadline.
    pub async fn renew_until_lost(&mut self, mut renewed_at: Instant) {
        loop {
            let deadline = renewed_at + self.renew_deadline();
            tokio::select! {
                biased;
                () = sleep_until(deadline) => return,
                renewal = self.renew(renewed_at) => match renewal {
                    Some(sent) => renewed_at = sent,
                    None => return,
                },
            }
        }
    }

    /// A leader that cannot renew stops after two thirds of the Lease's duration, well before another may lead.
    fn renew_deadline(&self) -> Duration {
        self.duration * 2 / 3
    }

    /// Waits until a renewal is due, and tries until it gets an answer. Returns the time at which the successful
    /// request was sent, or `None` if another replica holds the Lease.
    async fn renew(&mut self, renewed_at: Instant) -> Option<Instant> {
        let period = self.duration / 8;
        let request_timeout = self.renew_deadline() / 2;
        sleep_until(renewed_at + period).await;
        loop {
            let sent = Instant::now();
            match timeout(request_timeout, self.try_acquire_or_renew()).await {
                Ok(Ok(true)) => return Some(sent),
                Ok(Ok(false)) => return None,
                Ok(Err(_)) | Err(_) => sleep(period / 4).await,
            }
        }
    }

    /// Lets a standby take over at once. Call it only when this replica has stopped acting.
    pub async fn release(&self) {
        // Try twice, since a renewal that is still in flight can make the first try conflict.
        let try_twice = async { self.try_release().await.is_ok() || self.try_release().await.is_ok() };
        let is_released = timeout(RELEASE_DEADLINE, try_twice).await.unwrap_or(false);
        if !is_released {
            tracing::warn!("the lease was not released and will run out instead");
        }
    }

    async fn try_release(&self) -> kube::Result<()> {
        let mut lease = self.api.get(&self.name).await?;
        let spec = lease.spec.get_or_insert_default();
        if self.is_holder(spec) {
            spec.holder_identity = None;
            self.api.replace(&self.name, &PostParams::default(), &lease).await?;
        }
        Ok(())
    }

    /// Returns whether this replica now holds the Lease. The resource version fences the write, so two replicas cannot
    /// both succeed.
    async fn try_acquire_or_renew(&mut self) -> Result<bool, ClusterError> {
        let mut lease = with_deadline(self.api.get_opt(&self.name)).await?.unwrap_or_else(|| self.new_lease());
        let version = lease.metadata.resource_version.clone();
        let spec = lease.spec.get_or_insert_default();
        let now = Some(MicroTime(jiff::Timestamp::now()));
        if !self.is_holder(spec) {
            let has_holder = spec.holder_identity.as_ref().is_some_and(|holder| !holder.is_empty());
            if has_holder && self.unchanged_for(&version) < self.duration_of(spec) {
                return Ok(false);
            }
            spec.holder_identity = Some(self.holder.clone());
            spec.acquire_time = now.clone();
            spec.lease_transitions = Some(spec.lease_transitions.map_or(0, |count| count.saturating_add(1)));
        }
        spec.renew_time = now;
        spec.lease_duration_seconds = self.duration.as_secs().try_into().ok();
        replace_or_create(&self.api, &lease).await?;
        Ok(true)
    }

    fn new_lease(&self) -> Lease {
        Lease { metadata: ObjectMeta { name: Some(self.name.clone()), ..ObjectMeta::default() }, spec: None }
    }

    fn is_holder(&self, spec: &LeaseSpec) -> bool {
        spec.holder_identity.as_ref() == Some(&self.holder)
    }

    /// Notes that the Lease is at `version`, and returns how long ago this replica first read that version.
    fn unchanged_for(&mut self, version: &Option<String>) -> Duration {
        let first_read = match &self.last_observed {
            Some(observed) if observed.version == *version => observed.first_read,
            _ => Instant::now(),
        };
        self.last_observed = Some(Observed { version: version.clone(), first_read });
        first_read.elapsed()
    }

    /// Returns the duration in the Lease, since the leader may be configured differently from this replica.
    fn duration_of(&self, spec: &LeaseSpec) -> Duration {
        match spec.lease_duration_seconds.map(u64::try_from) {
            Some(Ok(seconds)) => Duration::from_secs(seconds),
            _ => self.duration,
        }
    }
}

pub enum Leader {
    Alive(String),
    Absent,
}

/// Finds out whether a replica leads. Returns `None` if there is no Lease.
///
/// Waits to see a renewal and does not compare times, since this machine's clock may disagree with the leader's.
pub async fn observe(client: Client, namespace: &str, name: &str) -> Result<Option<Leader>, ClusterError> {
    let api = Api::<Lease>::namespaced(client, namespace);
    let Some(first) = read_spec(&api, name).await? else { return Ok(None) };
    let duration = Duration::from_secs(first.lease_duration_seconds.unwrap_or(0).unsigned_abs().into());
    let deadline = Instant::now() + duration / 2 + STANDBY_POLL * 2;
    while Instant::now() < deadline {
        sleep(STANDBY_POLL / 4).await;
        if let Some(current) = read_spec(&api, name).await?
            && current.renew_time != first.renew_time
            && let Some(holder) = current.holder_identity
        {
            return Ok(Some(Leader::Alive(holder)));
        }
    }
    Ok(Some(Leader::Absent))
}

async fn read_spec(api: &Api<Lease>, name: &str) -> Result<Option<LeaseSpec>, ClusterError> {
    let lease = with_deadline(api.get_opt(name)).await?;
    Ok(lease.and_then(|lease| lease.spec))
}
