//! Tells the engine whether the installed CRD has every field that this controller writes.

use std::time::Duration;

use kube::{Client, CustomResourceExt};
use tokio::time::sleep;

use super::inbox::Inbox;
use gpujob_core::api::GpuJob;
use gpujob_core::engine_io::Input;
use gpujob_edges::kubernetes::{ClusterError, reads};

const PERIOD: Duration = Duration::from_secs(10);

pub struct CrdCheck<'a> {
    client: &'a Client,
    inbox: &'a Inbox,
    checked_version: Option<String>,
}

impl<'a> CrdCheck<'a> {
    pub fn new(client: &'a Client, inbox: &'a Inbox) -> Self {
        Self { client, inbox, checked_version: None }
    }

    pub async fn check_periodically(&mut self) {
        loop {
            sleep(PERIOD).await;
            self.check().await;
        }
    }

    pub async fn check(&mut self) {
        // A failed check is harmless, because strict validation makes an outdated CRD refuse a write with unknown
        // fields.
        if let Err(error) = self.check_if_changed().await {
            tracing::debug!(%error, "cannot read the CRD");
        }
    }

    async fn check_if_changed(&mut self) -> Result<(), ClusterError> {
        let version = reads::crd_version(self.client, GpuJob::crd_name()).await?;
        if version == self.checked_version {
            return Ok(());
        }
        let missing_fields = reads::missing_crd_fields(self.client, GpuJob::crd_name()).await?;
        if !missing_fields.is_empty() {
            tracing::error!(?missing_fields, "the installed CRD is outdated; apply the output of `gpujob crd`");
        }
        self.checked_version = version;
        self.inbox.deliver(Input::CrdChecked { missing_fields });
        Ok(())
    }
}
