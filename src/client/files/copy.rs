//! Copies a file or a folder from a job to this machine.

use std::cell::Cell;
use std::io::Write;
use std::path::Path;

use anyhow::{Context, Result, ensure};
use futures::{StreamExt, TryStreamExt, stream};

use super::destination::{Copied, Destination};
use super::download::Download;
use super::placement::Placer;
use super::record::Record;
use super::source::Source;
use crate::access::protocol::{FilesAction, FilesQuery, Listing};
use crate::access::{AccessError, ErrorKind};
use crate::connect::Gateway;
use crate::events::{Event, Outage};
use gpujob_core::inspect::files::{Entry, Kind, join, split};

const FILES_AT_ONCE: usize = 8;

/// `force` also replaces the user's own files at `target`. Fails as soon as `interrupt` is ready.
pub async fn copy(
    gateway: &Gateway,
    source: &Source,
    target: &Path,
    force: bool,
    interrupt: impl Future<Output = ()>,
) -> Result<Copied> {
    let events = &gateway.kubernetes.events;
    let job = gateway.kubernetes.job(&source.job).await?;
    let copy_all = async |Listing { entries, source: query, problems, .. }: Listing| {
        ensure!(matches!(entries[0].kind, Kind::File | Kind::Folder), "{} is no file or folder", source.path);
        let folder = job.status.as_ref().ok().and_then(|status| Some(&status.workspace.as_ref()?.path));
        let origin = format!("{} {folder:?} {:?} {}", job.job.uid, query.launch, source.path);
        let destination = Destination::prepare(target, split(&source.path).1, &origin, &entries)?;
        let fetcher =
            Fetcher { gateway, source, query, destination, outage: Outage::default(), has_resumed: Cell::new(false) };
        let fetched = fetcher.fetch_all(&entries).await?;
        let mut placer = Placer { record: Record::of_user(), force };
        let copied = fetcher.destination.finish(&fetched, &mut placer);
        if let Err(error) = placer.record.save() {
            events.note(format!(
                "warning: {error:#}, so the next cp needs --force to replace these files; set XDG_STATE_HOME"
            ));
        }
        Ok(Copied { problems, ..copied? })
    };
    source.with_listing(gateway, FilesAction::Open, interrupt, copy_all).await
}

/// Downloads files into the destination's hidden folder.
struct Fetcher<'a> {
    gateway: &'a Gateway,
    source: &'a Source,
    query: FilesQuery,
    destination: Destination,
    outage: Outage,
    has_resumed: Cell<bool>,
}

impl Fetcher<'_> {
    /// Returns the entries that belong in the destination.
    async fn fetch_all<'e>(&self, entries: &'e [Entry]) -> Result<Vec<&'e Entry>> {
        let events = &self.gateway.kubernetes.events;
        let sizes = entries.iter().filter(|entry| entry.kind == Kind::File).map(|file| file.size);
        let _transfer = events.begin_transfer("copying", sizes.fold(0, u64::saturating_add));
        let fetch = async |entry: &'e Entry| {
            let name = || format!("{}:{}", self.source.job, join(&self.source.path, &entry.path));
            let Some(what) = self.fetch(entry).await.with_context(name)? else { return anyhow::Ok(Some(entry)) };
            events.note(format!("warning: left out {}, which is {what}", name()));
            Ok(None)
        };
        let fetched: Vec<_> = stream::iter(entries).map(fetch).buffer_unordered(FILES_AT_ONCE).try_collect().await?;
        Ok(fetched.into_iter().flatten().collect())
    }

    /// Returns why the entry is left out, or `None` if it is kept.
    async fn fetch(&self, entry: &Entry) -> Result<Option<&'static str>> {
        let outside = Some("a link that leaves what is copied");
        let is_refused = |error: &AccessError| error.kind == ErrorKind::Refused;
        match entry.kind {
            Kind::Folder => Ok(None),
            Kind::Link if entry.is_link_within() => Ok(None),
            Kind::Link => Ok(outside),
            Kind::Other => Ok(Some("neither a file nor a folder")),
            Kind::File => match self.download(entry).await {
                Err(error) if error.downcast_ref().is_some_and(is_refused) => Ok(outside),
                downloaded => downloaded.map(|()| None),
            },
        }
    }

    async fn download(&self, entry: &Entry) -> Result<()> {
        let events = &self.gateway.kubernetes.events;
        let (mut file, offset) = self.destination.open(entry)?;
        if offset > 0 {
            events.send(Event::BytesSkipped(offset));
            if !self.has_resumed.replace(true) {
                events.note("going on from what was copied before");
            }
        }
        let mut download = Download::new(&self.source.job, &self.query, entry, offset);
        while let Some(bytes) = download.next_bytes(self.gateway, &self.outage).await? {
            file.write_all(&bytes).context("cannot write the copy")?;
            events.send(Event::BytesMoved(bytes.len() as u64));
        }
        Ok(())
    }
}
