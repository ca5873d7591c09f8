//! Keeps a job's status fresh while its output is followed.

use std::time::Duration;

use anyhow::bail;

use crate::shared::output::note;
use gpujob_client::access::status_of;
use gpujob_client::connect::Kubernetes;
use gpujob_core::api::JobStatus;
use gpujob_core::model::objects::JobObject;
use gpujob_edges::kubernetes::{ClusterError, reads};

pub const POLL_PERIOD: Duration = Duration::from_millis(500);

pub struct PolledJob {
    pub object: Box<JobObject>,
    kubernetes: Kubernetes,
    /// This is set so that an outage of the API server is reported only once.
    is_disconnected: bool,
}

impl PolledJob {
    pub fn new(kubernetes: Kubernetes, object: Box<JobObject>) -> Self {
        Self { object, kubernetes, is_disconnected: false }
    }

    pub fn status(&self) -> anyhow::Result<&JobStatus> {
        Ok(status_of(&self.object)?)
    }

    /// Whether status describes the present spec.
    pub fn is_current(&self) -> anyhow::Result<bool> {
        Ok(self.status()?.observed_generation == self.object.generation)
    }

    /// Waits, and reads the job again. An outage of the API server is not an error, so that `--follow` outlasts it.
    pub async fn poll(&mut self, pause: Duration) -> anyhow::Result<()> {
        tokio::time::sleep(pause).await;
        let job = &self.object.job;
        match reads::job_if_any(self.kubernetes.client.clone(), &job.namespace, &job.name).await {
            Ok(Some(object)) if object.job.uid == job.uid => {
                self.object = object;
                self.is_disconnected = false;
            }
            Ok(_) => bail!("{} was deleted", job.name),
            Err(error @ ClusterError::Refused { code: 401, .. }) => return Err(error.into()),
            Err(error) => {
                if !self.is_disconnected {
                    note(format!("{error}; still trying"));
                }
                self.is_disconnected = true;
            }
        }
        Ok(())
    }
}
