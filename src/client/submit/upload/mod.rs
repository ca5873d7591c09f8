//! `--upload`: packs a folder, and sends the parts of it that the store lacks.
//!
//! The folder is packed twice, for its digest and for sending, so that the archive need not be kept anywhere.

mod project;
mod selection;

use std::collections::BTreeSet;
use std::io::{self, Write};
use std::path::Path;
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail};
use bytes::Bytes;
use futures::StreamExt;
use futures::stream::FuturesUnordered;
use http::Method;
use indicatif::BinaryBytes;
use serde_json::Value;
use sha2::{Digest, Sha256};
use tokio::sync::mpsc;
use tokio::task::{JoinHandle, spawn_blocking};

use self::project::Project;
use crate::access::protocol::{PartQuery, UploadRequest, UploadState};
use crate::access::{AccessError, AccessResult, ErrorKind};
use crate::connect::{Kubernetes, ServerClient, TRANSFER_PATIENCE};
use crate::events::{Event, Events};
use gpujob_core::inspect::text::counted;
use gpujob_core::model::digest::ContentDigest;
use gpujob_core::model::upload::PART_BYTES;

/// Used only on a fast connection. On a slow one, parallel parts would all miss the API server's time limit.
const PARTS_AT_ONCE: usize = 3;
const FAST_PART: Duration = Duration::from_secs(2);
/// The missing parts are sent at most this many times. A store that needs more rounds is losing parts.
const MAX_ROUNDS: u32 = 3;
const NO_SERVER: &str = "this cluster has no gpujob server; whoever runs it has to set server.enabled and store.url";

pub struct Upload {
    pub digest: ContentDigest,
    size: u64,
    project: Arc<Project>,
    /// One for each namespace that gets the upload.
    servers: Vec<ServerClient>,
    events: Events,
}

struct Part {
    number: u64,
    bytes: Bytes,
}

impl Upload {
    /// Computes the digest and sends nothing. It fails early if there is no server, or the folder is too large.
    ///
    /// `specs` are those of the jobs and services that get the upload.
    pub async fn pack(
        folder: &Path,
        specs: &[&Value],
        kubernetes: &Kubernetes,
        namespaces: BTreeSet<String>,
    ) -> Result<Self> {
        let has_entrypoint = specs.iter().any(|spec| runs_entrypoint(spec));
        Self::try_pack(folder, has_entrypoint, kubernetes, namespaces).await.context("--upload")
    }

    async fn try_pack(
        folder: &Path,
        has_entrypoint: bool,
        kubernetes: &Kubernetes,
        namespaces: BTreeSet<String>,
    ) -> Result<Self> {
        let mut servers = Vec::new();
        let mut max_bytes = u64::MAX;
        for namespace in namespaces {
            let mut server = ServerClient::find(&kubernetes.in_namespace(&namespace)).await.context(NO_SERVER)?;
            max_bytes = ask(&server, &UploadRequest::default()).await?.max_bytes;
            server.patience = TRANSFER_PATIENCE;
            servers.push(server);
        }
        let events = &kubernetes.events;
        let mut project = Project::scan(folder, has_entrypoint, max_bytes, events)?;
        let _transfer = events.begin_transfer("packing", project.content_size());
        let mut measure = Measure { hasher: Sha256::new(), size: 0, events };
        project.write_first_archive(&mut measure)?;
        let Measure { hasher, size, .. } = measure;
        if size > max_bytes {
            return Err(project.too_large(max_bytes));
        }
        Ok(Self {
            digest: ContentDigest::from(hasher),
            size,
            project: Arc::new(project),
            servers,
            events: events.clone(),
        })
    }

    pub async fn send(&self) -> Result<()> {
        let what = format!("{} ({})", counted(self.project.file_count(), "file"), BinaryBytes(self.size));
        for server in &self.servers {
            let was_sent = self.send_to(server).await.context("--upload")?;
            let note =
                if was_sent { format!("uploaded {what}") } else { format!("the store has these {what} already") };
            self.events.note(note);
        }
        Ok(())
    }

    /// Returns whether any part had to be sent.
    async fn send_to(&self, server: &ServerClient) -> Result<bool> {
        let request = UploadRequest { digest: Some(self.digest), size: self.size };
        let mut rounds = 0;
        loop {
            let state = match ask(server, &request).await {
                Err(error) if error.kind == ErrorKind::Refused => {
                    bail!("{error}; if a file was changed meanwhile, run the command again")
                }
                state => state?,
            };
            if state.stored {
                return Ok(rounds > 0);
            }
            if state.missing_parts.is_empty() {
                continue;
            }
            rounds += 1;
            anyhow::ensure!(rounds <= MAX_ROUNDS, "the store does not keep the parts that it is sent");
            self.send_parts(server, state.missing_parts.into_iter().collect()).await?;
        }
    }

    async fn send_parts(&self, server: &ServerClient, wanted: BTreeSet<u64>) -> Result<()> {
        let _transfer = self.events.begin_transfer("uploading", self.size);
        let sent_before = self.size.div_ceil(PART_BYTES).saturating_sub(wanted.len() as u64) * PART_BYTES;
        if sent_before > 0 {
            self.events
                .note(format!("going on after the {} that were sent before", BinaryBytes(sent_before.min(self.size))));
            self.events.send(Event::BytesSkipped(sent_before));
        }
        let (mut parts, packing) = pack_in_parts(&self.project);
        let send = async |part: Part| {
            let (start, size) = (Instant::now(), part.bytes.len() as u64);
            let uri =
                server.uri(&format!("uploads/{}", self.digest), &PartQuery { part: part.number, size: self.size });
            server.call(Method::PUT, &uri, part.bytes).await?;
            self.events.send(Event::BytesMoved(size));
            Ok::<_, AccessError>(start.elapsed())
        };
        let mut in_flight = FuturesUnordered::new();
        let mut at_once = 1;
        loop {
            tokio::select! {
                Some(part) = parts.recv(), if in_flight.len() < at_once => {
                    if wanted.contains(&part.number) {
                        in_flight.push(send(part));
                    }
                }
                Some(took) = in_flight.next() => at_once = if took? < FAST_PART { PARTS_AT_ONCE } else { 1 },
                else => return packing.await?,
            }
        }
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

/// Packs on another thread, which stops when the parts are no longer taken.
fn pack_in_parts(project: &Arc<Project>) -> (mpsc::Receiver<Part>, JoinHandle<Result<()>>) {
    let (sender, parts) = mpsc::channel(1);
    let project = project.clone();
    (parts, spawn_blocking(move || project.write_archive_again(Splitter { sender, number: 0, part: Vec::new() })))
}

/// Hashes and counts an archive's bytes, and discards them.
struct Measure<'a> {
    hasher: Sha256,
    size: u64,
    events: &'a Events,
}

impl Write for Measure<'_> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.hasher.update(bytes);
        self.size += bytes.len() as u64;
        self.events.send(Event::BytesMoved(bytes.len() as u64));
        Ok(bytes.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

/// Cuts the archive into parts. A flush ends a part, so the writer may flush only at the archive's end.
struct Splitter {
    sender: mpsc::Sender<Part>,
    number: u64,
    part: Vec<u8>,
}

impl Write for Splitter {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        let room = PART_BYTES as usize - self.part.len();
        let taken = bytes.len().min(room);
        self.part.reserve_exact(room);
        self.part.extend_from_slice(&bytes[..taken]);
        if taken == room {
            self.flush()?;
        }
        Ok(taken)
    }

    fn flush(&mut self) -> io::Result<()> {
        let part = Part { number: self.number, bytes: std::mem::take(&mut self.part).into() };
        self.number += 1;
        if !part.bytes.is_empty() && self.sender.blocking_send(part).is_err() {
            return Err(io::ErrorKind::BrokenPipe.into());
        }
        Ok(())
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
