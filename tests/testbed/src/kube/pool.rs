//! API servers that tests use one after another, since starting one costs more CPU time than most tests do.
//!
//! One test at a time has an API server, so a test may use any name and create cluster-wide objects. When the test
//! ends, the objects that it created are deleted from etcd, which no finalizer can delay. If the test has changed an
//! object that was there before, such as a CRD, the API server is stopped instead.

use std::sync::Mutex;

use super::api_server::ApiServer;
use super::etcd::Revisions;
use crate::eventually;

/// The API server renews its own Lease every few seconds, which is no change by a test.
const OWN_LEASE: &str = "/registry/leases/kube-system/apiserver-";

/// Each API server's `Workdir` ends the server when this process ends.
static IDLE: Mutex<Vec<(ApiServer, CleanState)>> = Mutex::new(Vec::new());

/// What an API server with our CRDs holds before any test has used it.
pub(super) struct CleanState {
    revisions: Revisions,
    api_groups: usize,
}

impl CleanState {
    pub fn of(server: &ApiServer) -> Self {
        Self { revisions: revisions(server), api_groups: count_api_groups(server).unwrap() }
    }
}

fn revisions(server: &ApiServer) -> Revisions {
    let mut revisions = server.etcd.revisions();
    revisions.retain(|key, _| !key.starts_with(OWN_LEASE));
    revisions
}

fn count_api_groups(server: &ApiServer) -> Result<usize, String> {
    Ok(server.read("/apis")?["groups"].as_array().map_or(0, Vec::len))
}

/// A thread with a network of its own cannot reach the pool's API servers, and other threads cannot reach its server.
pub(super) fn is_reachable() -> bool {
    let network = |owner: &str| std::fs::read_link(format!("/proc/{owner}/ns/net")).unwrap();
    network("thread-self") == network("self")
}

pub(super) fn take(version: &str) -> Option<(ApiServer, CleanState)> {
    let mut idle = IDLE.lock().unwrap();
    let position = idle.iter().position(|(server, _)| server.version == version)?;
    Some(idle.remove(position))
}

/// The test's programs must have ended, so that none writes to the API server again.
pub(super) fn give_back(server: ApiServer, clean: CleanState) {
    let used = revisions(&server);
    if let Some((key, _)) = clean.revisions.iter().find(|(key, revision)| used.get(*key) != Some(revision)) {
        println!("The API server is not used again, because {key} has changed");
        return;
    }
    // A request that was under way when its sender ended can still create an object, so this deletes until none is left.
    eventually("the API server to forget the test", || {
        let present = revisions(&server);
        let created: Vec<&String> = present.keys().filter(|key| !clean.revisions.contains_key(*key)).collect();
        if !created.is_empty() {
            server.etcd.delete(&created);
        }
        // With a resource version of 0, the list comes from the API server's cache, which lags behind etcd.
        let cached_jobs = server.read("/apis/gpujob.dev/v1/gpujobs?resourceVersion=0&limit=1")?;
        let has_cached_jobs = cached_jobs["items"].as_array().is_some_and(|jobs| !jobs.is_empty());
        let has_other_groups = count_api_groups(&server)? != clean.api_groups;
        if has_cached_jobs || has_other_groups || revisions(&server).len() != clean.revisions.len() {
            return Err(format!("cached jobs: {has_cached_jobs}, API groups: {has_other_groups}, keys: {created:?}"));
        }
        Ok(())
    });
    IDLE.lock().unwrap().push((server, clean));
}
