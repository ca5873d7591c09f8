//! `gpujob cp`

use std::cell::Cell;
use std::fs::File;
use std::io::Write;
use std::path::PathBuf;
use std::time::{Duration, Instant};

use anyhow::{Context, ensure};
use clap::Args;
use clap::builder::{PathBufValueParser, TypedValueParser};
use futures::{StreamExt, TryStreamExt, stream};
use indicatif::BinaryBytes;
use tokio::time::{sleep, timeout};

use super::destination::Destination;
use super::placement::Placer;
use super::record::Record;
use super::{ONLY_OUT, RETRY_PAUSE, SourceFlags, fail_on_problems};
use crate::shared::gateway::{Gateway, GatewayFlags};
use crate::shared::kubernetes::KubeFlags;
use crate::shared::output::note;
use crate::shared::server_client::TRANSFER_PATIENCE;
use crate::view::text::counted;
use crate::view::transfer::Transfer;
use gpujob_client::access::protocol::{FilesAction, FilesQuery, Listing};
use gpujob_client::access::{AccessError, ErrorKind, FilePart};
use gpujob_core::inspect::files::{Entry, Kind, join, split};

const FILES_AT_ONCE: usize = 8;
const STALL_TIMEOUT: Duration = Duration::from_secs(30);

#[derive(Args)]
pub struct Flags {
    #[command(flatten)]
    source: SourceFlags,
    /// A folder to copy it into, or the name to give it
    #[arg(value_parser = PathBufValueParser::new().try_map(check_destination), value_name = "DEST")]
    destination: PathBuf,
    /// Also replace what differs here and is no unchanged copy that cp has made, even a whole folder
    #[arg(long)]
    force: bool,
    #[command(flatten)]
    gateway: GatewayFlags,
}

fn check_destination(path: PathBuf) -> Result<PathBuf, String> {
    let text = path.to_string_lossy();
    if text == "-" || text.split('/').next().is_some_and(|first| first.contains(':')) {
        return Err(format!("{ONLY_OUT}; for a file of this name, write ./{text}"));
    }
    Ok(path)
}

pub async fn run(flags: Flags, kube: &KubeFlags) -> anyhow::Result<()> {
    let kubernetes = kube.connect().await?;
    let remote = &flags.source.remote;
    let job = kubernetes.job(&remote.job).await?;
    let gateway = flags.gateway.connect(&kubernetes).await?;
    let copy = async |listing: Listing| {
        ensure!(matches!(listing.entries[0].kind, Kind::File | Kind::Folder), "{} is no file or folder", remote.path);
        let folder =
            job.status.as_ref().ok().and_then(|status| status.workspace.as_ref()).map(|workspace| &workspace.path);
        let origin = format!("{} {folder:?} {:?} {}", job.job.uid, listing.source.launch, remote.path);
        let destination = Destination::prepare(&flags.destination, split(&remote.path).1, &origin, &listing.entries)?;
        let total = listing
            .entries
            .iter()
            .filter(|entry| entry.kind == Kind::File)
            .fold(0, |sum, file| file.size.saturating_add(sum));
        let copy = Copy {
            gateway: &gateway,
            job: &remote.job,
            path: &remote.path,
            source: &listing.source,
            progress: Transfer::new("copying", total),
            is_cut_off: Cell::new(false),
            has_resumed: Cell::new(false),
        };
        copy.run(&listing.entries, destination, flags.force).await?;
        fail_on_problems(&listing.problems)
    };
    flags.source.with_listing(&gateway, FilesAction::Open, copy).await
}

struct Copy<'a> {
    gateway: &'a Gateway,
    job: &'a str,
    path: &'a str,
    source: &'a FilesQuery,
    progress: Transfer,
    /// These are set so that each is told only once.
    is_cut_off: Cell<bool>,
    has_resumed: Cell<bool>,
}

impl Copy<'_> {
    async fn run(self, entries: &[Entry], destination: Destination, force: bool) -> anyhow::Result<()> {
        let fetch = async |entry| {
            let is_wanted = self.fetch(entry, &destination).await.with_context(|| self.name_of(entry))?;
            anyhow::Ok(is_wanted.then_some(entry))
        };
        let fetched: Vec<Option<&Entry>> =
            stream::iter(entries).map(fetch).buffer_unordered(FILES_AT_ONCE).try_collect().await?;
        let fetched: Vec<&Entry> = fetched.into_iter().flatten().collect();
        drop(self.progress);
        let mut placer = Placer { record: Record::of_user(), force };
        let outcome = destination.finish(&fetched, &mut placer);
        if let Err(error) = placer.record.save() {
            note(format!(
                "warning: {error:#}, so the next cp needs --force to replace these files; set XDG_STATE_HOME"
            ));
        }
        let outcome = outcome?;
        note(format!("copied {} ({})", counted(outcome.files, "file"), BinaryBytes(outcome.bytes)));
        for path in &outcome.refused {
            let what = if path.is_dir() && !path.is_symlink() { "is a folder here" } else { "differs here" };
            note(format!("{} {what}, and was kept", path.display()));
        }
        ensure!(
            outcome.refused.is_empty(),
            "cp replaces only its own unchanged copies; copy to another folder, or add --force to lose what was kept"
        );
        Ok(())
    }

    fn name_of(&self, entry: &Entry) -> String {
        format!("{}:{}", self.job, join(self.path, &entry.path))
    }

    /// Returns whether the entry belongs in the destination.
    async fn fetch(&self, entry: &Entry, destination: &Destination) -> anyhow::Result<bool> {
        let outside = "a link that leaves what is copied";
        let why_not = match entry.kind {
            Kind::Folder => return Ok(true),
            Kind::Link if entry.is_link_within() => return Ok(true),
            Kind::Link => outside,
            Kind::Other => "neither a file nor a folder",
            Kind::File => match self.download(entry, destination).await {
                Err(error)
                    if error.downcast_ref().is_some_and(|error: &AccessError| error.kind == ErrorKind::Refused) =>
                {
                    outside
                }
                downloaded => return downloaded.map(|()| true),
            },
        };
        self.progress.note(format!("warning: left out {}, which is {why_not}", self.name_of(entry)));
        Ok(false)
    }

    /// The server ends each answer after a while, so a long file takes several requests even if nothing goes wrong.
    async fn download(&self, entry: &Entry, destination: &Destination) -> anyhow::Result<()> {
        let (mut file, offset) = destination.open(entry)?;
        let mut query = FilesQuery {
            action: FilesAction::Read,
            entry: entry.path.clone(),
            size: entry.size,
            modified: entry.modified,
            offset,
            ..self.source.clone()
        };
        if offset > 0 {
            self.progress.skip(offset);
            if !self.has_resumed.replace(true) {
                self.progress.note("going on from what was copied before");
            }
        }
        let mut last_progress = Instant::now();
        while query.offset < query.size {
            let before = query.offset;
            let result = self.append_part(&mut query, &mut file).await?;
            if query.offset > before {
                last_progress = Instant::now();
                self.is_cut_off.set(false);
            }
            match result {
                Ok(()) => ensure!(query.offset > before || query.size == 0, "the answer has no bytes"),
                Err(error) if error.is_passing() && last_progress.elapsed() < TRANSFER_PATIENCE => {
                    if !self.is_cut_off.replace(true) {
                        self.progress.note(format!("{error}; still trying"));
                    }
                    sleep(RETRY_PAUSE).await;
                }
                Err(error) => return Err(error.into()),
            }
        }
        Ok(())
    }

    /// The outer error is from writing, and the inner one from reading.
    async fn append_part(&self, query: &mut FilesQuery, file: &mut File) -> anyhow::Result<Result<(), AccessError>> {
        let FilePart { file_size, mut content } = match self.gateway.read_file(self.job, query).await {
            Ok(part) => part,
            Err(error) => return Ok(Err(error)),
        };
        // A running step may have replaced the file since it was listed, and the copy is then of the new one.
        query.size = file_size;
        loop {
            let bytes = match timeout(STALL_TIMEOUT, content.try_next()).await {
                Ok(Ok(Some(bytes))) => bytes,
                Ok(Ok(None)) => return Ok(Ok(())),
                Ok(Err(error)) => return Ok(Err(error)),
                Err(_) => return Ok(Err(ErrorKind::Outage.error("nothing arrives any more"))),
            };
            ensure!(
                bytes.len() as u64 <= query.size.saturating_sub(query.offset),
                "the answer is longer than the file"
            );
            file.write_all(&bytes).context("cannot write the copy")?;
            query.offset += bytes.len() as u64;
            self.progress.advance(bytes.len() as u64);
        }
    }
}
