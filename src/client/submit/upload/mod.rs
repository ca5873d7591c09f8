//! `--upload`: makes a tree of a folder, and sends the blobs of that tree that the store lacks.
//!
//! The files of those blobs are read a second time for sending, so that no copy of the folder need be kept anywhere.

mod batches;
mod project;
pub mod selection;

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail, ensure};
use bytes::Bytes;
use futures::StreamExt;
use futures::stream::FuturesUnordered;
use http::Method;
use indicatif::BinaryBytes;
use serde_json::Value;
use tokio::sync::mpsc;
use tokio::task::spawn_blocking;
use tokio::time::timeout;

use self::batches::{MissingBlob, missing_blobs, read_batches};
pub use self::project::Folders;
use self::project::Project;
use self::selection::IGNORE_FILE;
use crate::access::protocol::{BlobBatch, PutQuery, TreeContent, UploadRequest, UploadState};
use crate::access::{AccessResult, ErrorKind};
use crate::connect::{Kubernetes, ServerClient, TRANSFER_PATIENCE};
use crate::events::{Event, Events};
use gpujob_contract::tree::Root;
use gpujob_core::inspect::text::counted;
use gpujob_core::model::digest::ContentDigest;

/// Used only on a fast connection. On a slow one, parallel requests would all miss the API server's time limit.
const REQUESTS_AT_ONCE: usize = 3;
const FAST_REQUEST: Duration = Duration::from_secs(2);
/// One round sends the root, and one the blobs. A store that needs more than this many is losing what it is sent.
const MAX_ROUNDS: u32 = 4;
/// A job without an upload needs no server, so it waits only this long for one.
const WAIT_FOR_LIMIT: Duration = Duration::from_secs(5);
const NO_SERVER: &str = "this cluster has no gpujob server; whoever runs it has to set server.enabled and store.url";

pub struct Upload {
    pub digest: ContentDigest,
    /// The server's `--max-upload`.
    pub max_bytes: u64,
    root: Root,
    project: Arc<Project>,
    /// By the namespaces that the upload was packed for.
    servers: BTreeMap<String, ServerClient>,
    events: Events,
}

enum Sent {
    Nothing,
    /// The store had some of the blobs, and lacked this many bytes.
    Only(u64),
    Everything,
}

/// The server's `--max-upload`, or `None` if the cluster has no server or no store, or the user may not upload. The
/// error says why a server that is installed has not answered.
pub async fn store_limit(kubernetes: &Kubernetes) -> Result<Option<u64>> {
    let question = async {
        let Some(mut server) = ServerClient::find(kubernetes).await else { return Ok(None) };
        server.patience = Duration::ZERO;
        match ask(&server, &UploadRequest::default()).await {
            Ok(state) => Ok(Some(state.max_bytes)),
            Err(error) if error.is_passing() => Err(error.into()),
            Err(_) => Ok(None),
        }
    };
    timeout(WAIT_FOR_LIMIT, question).await.ok().context("the gpujob server does not answer")?
}

impl Upload {
    /// Computes the digest and sends nothing. It fails early if there is no server, or the folder is too large.
    ///
    /// `specs` are those of the jobs and services that get the upload.
    pub async fn pack(
        folders: Folders<'_>,
        specs: &[&Value],
        kubernetes: &Kubernetes,
        namespaces: BTreeSet<String>,
    ) -> Result<Self> {
        let has_entrypoint = specs.iter().any(|spec| runs_entrypoint(spec));
        Self::try_pack(folders, has_entrypoint, kubernetes, namespaces).await.context("--upload")
    }

    async fn try_pack(
        folders: Folders<'_>,
        has_entrypoint: bool,
        kubernetes: &Kubernetes,
        namespaces: BTreeSet<String>,
    ) -> Result<Self> {
        let mut servers = BTreeMap::new();
        let mut max_bytes = u64::MAX;
        for namespace in namespaces {
            let mut server = ServerClient::find(&kubernetes.in_namespace(&namespace)).await.context(NO_SERVER)?;
            max_bytes = ask(&server, &UploadRequest::default()).await?.max_bytes;
            server.patience = TRANSFER_PATIENCE;
            servers.insert(namespace, server);
        }
        let events = kubernetes.events.clone();
        let mut project = Project::scan(folders, has_entrypoint, max_bytes, &events)?;
        let root = project.pack(&events)?;
        if root.listing_bytes() + root.content_bytes() > max_bytes {
            return Err(project.too_large(max_bytes));
        }
        let encoded = root.encode();
        ensure!(
            Root::decode(&encoded).is_ok(),
            "the folder has too many files, or too long paths; name those that no step needs in {IGNORE_FILE}"
        );
        Ok(Self { digest: ContentDigest::of(&encoded), max_bytes, root, project: Arc::new(project), servers, events })
    }

    /// Whether `stored` names an archive in the namespace's store that has exactly this upload's files.
    pub async fn equals_archive(&self, namespace: &str, stored: ContentDigest) -> Result<bool> {
        let Some(server) = self.servers.get(namespace) else { return Ok(false) };
        let request = UploadRequest { digest: Some(stored), find_equal_tree: true, ..UploadRequest::default() };
        Ok(ask_until_answered(server, &request).await.context("--upload")?.equal_tree == Some(self.digest))
    }

    /// A namespace that is not in `needing` gets nothing, since all its jobs keep an equal archive.
    pub async fn send(&self, needing: &BTreeSet<String>) -> Result<()> {
        let size = self.root.content_bytes();
        let what = format!("{} ({})", counted(self.project.file_count(), "file"), BinaryBytes(size));
        for (namespace, server) in &self.servers {
            let sent = if needing.contains(namespace) {
                self.send_to(server).await.context("--upload")?
            } else {
                Sent::Nothing
            };
            self.events.note(match sent {
                Sent::Nothing => format!("the store has these {what} already"),
                Sent::Only(new) if new < size => {
                    format!("uploaded {what}, of which the store lacked {}", BinaryBytes(new))
                }
                Sent::Only(_) | Sent::Everything => format!("uploaded {what}"),
            });
        }
        Ok(())
    }

    async fn send_to(&self, server: &ServerClient) -> Result<Sent> {
        let mut sent = Sent::Nothing;
        let mut rounds = 0;
        loop {
            let tree_check = Some(fastrand::u32(..).into());
            let request = UploadRequest { digest: Some(self.digest), tree_check, ..UploadRequest::default() };
            let state = ask_until_answered(server, &request).await?;
            if state.stored {
                return Ok(sent);
            }
            rounds += 1;
            ensure!(rounds <= MAX_ROUNDS, "the store does not keep the blobs that it is sent");
            if state.missing_root {
                let root = Bytes::from(self.root.encode());
                sent =
                    if self.root.blobs().next().is_some() { Sent::Only(root.len() as u64) } else { Sent::Everything };
                self.put(server, TreeContent::Root, root).await?;
                continue;
            }
            let missing = missing_blobs(&self.root, &state.missing_blobs);
            let missing_bytes: u64 = missing.iter().map(|missing| u64::from(missing.blob.size)).sum();
            let all_bytes: u64 = BTreeSet::from_iter(self.root.blobs()).iter().map(|blob| u64::from(blob.size)).sum();
            let stored_bytes = all_bytes.saturating_sub(missing_bytes);
            // The store had the root before this command, so an earlier command has been interrupted.
            if rounds == 1 && stored_bytes > 0 {
                self.events.note(format!("going on after the {} that were sent before", BinaryBytes(stored_bytes)));
            }
            sent = match sent {
                Sent::Nothing if stored_bytes > 0 => Sent::Only(missing_bytes),
                Sent::Only(earlier) if stored_bytes > 0 => Sent::Only(earlier + missing_bytes),
                _ => Sent::Everything,
            };
            let _transfer = self.events.begin_transfer("uploading", missing_bytes);
            self.send_blobs(server, missing).await?;
        }
    }

    /// Reads on another thread, which stops when its batches are no longer taken.
    async fn send_blobs(&self, server: &ServerClient, blobs: Vec<MissingBlob>) -> Result<()> {
        let (sender, mut batches) = mpsc::channel(1);
        let project = self.project.clone();
        let reading =
            spawn_blocking(move || read_batches(&project, &blobs, |batch| sender.blocking_send(batch).is_ok()));
        let send = async |batch: BlobBatch| {
            let (start, size) = (Instant::now(), batch.blob_bytes() as u64);
            match self.put(server, TreeContent::Blobs, batch.into_bytes()).await {
                Err(error) if error.kind == ErrorKind::Refused => {
                    bail!("{error}; if a file was changed meanwhile, run the command again")
                }
                answer => answer?,
            }
            self.events.send(Event::BytesMoved(size));
            Ok(start.elapsed())
        };
        let mut in_flight = FuturesUnordered::new();
        let mut at_once = 1;
        loop {
            tokio::select! {
                Some(batch) = batches.recv(), if in_flight.len() < at_once => in_flight.push(send(batch)),
                Some(took) = in_flight.next() => at_once = if took? < FAST_REQUEST { REQUESTS_AT_ONCE } else { 1 },
                else => return reading.await?,
            }
        }
    }

    async fn put(&self, server: &ServerClient, content: TreeContent, body: Bytes) -> AccessResult<()> {
        let query = PutQuery { tree: Some(content), ..PutQuery::default() };
        server.call(Method::PUT, &server.uri(&format!("uploads/{}", self.digest), &query), body).await.map(drop)
    }
}

/// Whether a task of a GpuJob's or a GpuService's spec has neither a script nor a command.
fn runs_entrypoint(spec: &Value) -> bool {
    let lacks_program = |fields: &Value| fields["script"].is_null() && fields["command"].is_null();
    let mut steps = spec["steps"].as_array().into_iter().flatten().chain(spec.get("template"));
    steps.any(|step| {
        lacks_program(step) && step["groups"].as_array().is_none_or(|groups| groups.iter().any(lacks_program))
    })
}

async fn ask(server: &ServerClient, request: &UploadRequest) -> AccessResult<UploadState> {
    server.json(Method::POST, &server.uri("uploads", &()), serde_json::json!(request).to_string().into()).await
}

/// Needs no pause, since the server waits for its own work before it answers that the work is pending.
async fn ask_until_answered(server: &ServerClient, request: &UploadRequest) -> AccessResult<UploadState> {
    loop {
        let state = ask(server, request).await?;
        if !state.pending {
            return Ok(state);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_entrypoint_is_found_in_a_step_a_group_or_a_services_template() {
        for (spec, expected) in [
            ("steps: [{script: x}, {image: i, command: [x]}]", false),
            ("steps: [{script: x}, {image: i, args: [x]}]", true),
            ("steps: [{groups: [{script: x}, {command: [x]}]}, {script: x, groups: [{}]}]", false),
            ("steps: [{image: i, groups: [{script: x}, {args: [x]}]}]", true),
            ("template: {script: x}", false),
            ("template: {image: i}", true),
        ] {
            assert_eq!(runs_entrypoint(&serde_yaml::from_str(spec).unwrap()), expected, "{spec}");
        }
    }
}
