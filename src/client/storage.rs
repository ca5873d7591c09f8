//! Asks the server what a namespace stores, chooses the results to delete, and has room freed.

use std::collections::BTreeSet;

use anyhow::{Context, Result, bail};
use bytes::Bytes;
use http::Method;
use serde::de::DeserializeOwned;

use crate::access::protocol::{FreeRequest, Freed, JobStorage, Progress, StorageUsage};
use crate::connect::{Kubernetes, NO_SERVER, ServerClient};
use crate::events::Events;
use gpujob_core::model::spelling::similar_name;

pub struct Storage {
    server: ServerClient,
    events: Events,
}

impl Storage {
    pub async fn connect(kubernetes: &Kubernetes) -> Result<Self> {
        let server = ServerClient::find(kubernetes).await.context(NO_SERVER)?;
        Ok(Self { server, events: kubernetes.events.clone() })
    }

    pub async fn usage(&self) -> Result<StorageUsage> {
        self.ask(Method::GET, "storage/usage", Bytes::new(), "the server is still adding up the sizes").await
    }

    pub async fn free(&self, request: FreeRequest) -> Result<Freed> {
        let body = serde_json::to_vec(&FreeRequest { number: fastrand::u32(..).into(), ..request })?;
        let waiting = "the server is still freeing room, and goes on even if this command is stopped";
        self.ask(Method::POST, "storage", body.into(), waiting).await
    }

    /// Needs no pause, since the server waits for its own work before it answers without a result.
    async fn ask<T: DeserializeOwned>(&self, method: Method, path: &str, body: Bytes, waiting: &str) -> Result<T> {
        let uri = self.server.uri(path, &());
        let mut note = Some(waiting);
        loop {
            let progress: Progress<T> = self.server.json(method.clone(), &uri, body.clone()).await?;
            if let Some(result) = progress.result {
                return Ok(result);
            }
            if let Some(note) = note.take() {
                self.events.note(note);
            }
        }
    }
}

/// The deleted jobs that have one of `names`, or else all deleted jobs. Fails unless each name has a deleted job.
pub fn deleted_jobs<'a>(usage: &'a StorageUsage, names: &[String], takes_all: bool) -> Result<Vec<&'a JobStorage>> {
    let mut deleted = Vec::from_iter(usage.jobs.iter().filter(|job| !job.exists));
    let namespace = &usage.namespace;
    for name in names {
        if deleted.iter().any(|job| job.name == *name) {
            continue;
        }
        let known = Vec::from_iter(usage.jobs.iter().map(|job| job.name.as_str()));
        if known.contains(&name.as_str()) {
            bail!(
                "the job {name} exists, so nothing was deleted; delete the job first, with kubectl -n {namespace} delete \
                 gpujob {name}"
            );
        }
        let fix = match similar_name(name, &known) {
            Some(similar) => format!("did you mean {similar}?"),
            None => "gpujob storage lists the jobs that have some".into(),
        };
        bail!("namespace {namespace} stores no results of a job {name}, so nothing was deleted; {fix}");
    }
    let names = BTreeSet::from_iter(names);
    deleted.retain(|job| takes_all || names.contains(&job.name));
    Ok(deleted)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_name_selects_its_deleted_jobs_and_never_the_one_that_exists() {
        let jobs = [
            ("train", "1", false),
            ("train", "2", true),
            ("train", "3", false),
            ("old", "4", false),
            ("live", "5", true),
        ];
        let jobs = jobs.map(|(name, uid, exists)| JobStorage { name: name.into(), uid: uid.into(), bytes: 1, exists });
        let usage = StorageUsage { jobs: jobs.into(), ..StorageUsage::default() };
        let select = |names: &[&str], takes_all| {
            let names = Vec::from_iter(names.iter().map(ToString::to_string));
            deleted_jobs(&usage, &names, takes_all)
                .map(|jobs| String::from_iter(jobs.iter().map(|job| job.uid.as_str())))
        };
        assert_eq!(select(&["train", "train"], false).unwrap(), "13");
        assert_eq!(select(&[], true).unwrap(), "134");
        assert_eq!(select(&[], false).unwrap(), "");
        for (name, words) in
            [("live", "delete the job first"), ("trian", "did you mean train?"), ("x", "storage lists")]
        {
            let error = select(&["old", name], true).unwrap_err().to_string();
            assert!(error.contains(words), "{error}");
        }
    }
}
