//! Joins Kubernetes, Mesos and the engine.

mod connection;
mod context;
mod crd_check;
mod effects;
mod engine_loop;
pub mod executor;
mod inbox;
pub mod metrics;
pub mod probes;
mod term;

pub use context::{Controller, StoreClients};

use gpujob_edges::kubernetes::lease::Election;

impl Controller {
    /// Leads whenever elected, until `shutdown`. Tasks keep running after the controller has stopped.
    pub async fn run(&self, shutdown: impl Future<Output = ()>) {
        let mut election = Election::new(
            self.client.clone(),
            &self.namespace,
            &self.identity.name,
            &self.instance,
            self.lease_duration,
        );
        tokio::select! {
            biased;
            () = shutdown => {}
            () = self.lead_whenever_elected(&mut election) => {}
            () = self.executor.serve(&self.masters) => {}
        }
        election.release().await;
    }

    async fn lead_whenever_elected(&self, election: &mut Election) {
        loop {
            tracing::info!(instance = self.instance, "standing by");
            self.metrics.set_gauges(None);
            let acquired_at = election.acquire().await;
            tracing::info!("leading");
            // Dropping the `term::run` future stops all of the leader's work, and ends the store's thread. `biased`
            // checks the Lease's deadline before each poll, so that the engine never acts late, even after a pause.
            tokio::select! {
                biased;
                () = election.renew_until_lost(acquired_at) => tracing::warn!("the lease could not be renewed"),
                () = term::run(self) => {}
            }
        }
    }
}
