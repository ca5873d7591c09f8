//! Copies one file of many indexes into a folder, where each copy is named by its index.

use std::collections::BTreeSet;
use std::fs::File;
use std::io::Write;
use std::path::Path;
use std::time::Instant;

use bytes::Bytes;
use serde::Serialize;
use tokio::time::sleep;

use super::found::Origin;
use super::ranges::RangeDownload;
use super::search::browse;
use super::single_file::SingleFile;
use super::source::{Pick, Source};
use super::stored;
use super::view::Wanted;
use crate::access::protocol::ResultsQuery;
use crate::access::{AccessError, AccessResult, ErrorKind, new_reader_id};
use crate::connect::{Gateway, RETRY_PAUSE, TRANSFER_PATIENCE};
use crate::events::{Event, Outage};
use gpujob_core::inspect::files::Kind;
use gpujob_core::model::ids::JobRef;

/// One call copies no further file once it has this much, so that a caller need not hold all files at once.
const ENOUGH_BYTES: u64 = 64 << 20;

/// The job has no workspace. A step that is no array has index 0.
pub struct FileOfIndexes<'a> {
    pub job: &'a JobRef,
    pub step: &'a str,
    pub path: &'a str,
    pub folder: &'a Path,
}

/// An index that is neither copied nor absent is left for another call. The lowest index never is.
#[derive(Default, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Gathered {
    pub copied: Vec<u32>,
    /// Those of `copied` whose attempt has failed.
    pub failed: Vec<u32>,
    pub absent: Vec<u32>,
    /// As in `Results`.
    pub last_index: Option<u32>,
}

impl FileOfIndexes<'_> {
    /// Takes a few requests, however many the indexes are. An outage of any length is waited out.
    pub async fn gather_from_store(&self, gateway: &Gateway, indexes: &BTreeSet<u32>) -> AccessResult<Gathered> {
        let outage = Outage::default();
        loop {
            match self.try_store(gateway, indexes, &outage).await {
                Err(error) if error.is_passing() => outage.report(&gateway.kubernetes.events, error),
                gathered => return gathered,
            }
            sleep(RETRY_PAUSE).await;
        }
    }

    /// A failed attempt's files reach the store only later. Until then the agent keeps the sandbox, so the file is always
    /// in one of the two places. Only the wait for an agent is bounded, since the agent may never return.
    pub async fn gather_after_failure(&self, gateway: &Gateway, indexes: &BTreeSet<u32>) -> AccessResult<Gathered> {
        let (outage, start) = (Outage::default(), Instant::now());
        let mut gathered = Gathered::default();
        for &index in indexes {
            loop {
                match self.try_store_and_sandbox(gateway, index).await {
                    Ok(()) => {
                        gathered.copied.push(index);
                        gathered.failed.push(index);
                        break;
                    }
                    Err(error) if error.kind == ErrorKind::NotFound => {
                        gathered.absent.push(index);
                        break;
                    }
                    Err(error) if error.kind == ErrorKind::Unreachable && start.elapsed() > TRANSFER_PATIENCE => {
                        return Err(error);
                    }
                    Err(error) if error.is_passing() => outage.report(&gateway.kubernetes.events, error),
                    Err(error) => return Err(error),
                }
                sleep(RETRY_PAUSE).await;
            }
        }
        Ok(gathered)
    }

    async fn try_store(&self, gateway: &Gateway, indexes: &BTreeSet<u32>, outage: &Outage) -> AccessResult<Gathered> {
        let (Some(&first), Some(&last)) = (indexes.first(), indexes.last()) else { return Ok(Gathered::default()) };
        let query = ResultsQuery {
            uid: Some(self.job.uid.clone()),
            step: Some(self.step.into()),
            index: (first == last).then_some(first),
            from_index: first,
            ..ResultsQuery::default()
        };
        let mut results = gateway.results_up_to(&self.job.name, query, last).await?;
        for stored in &mut results.records {
            stored.record.rows.retain(|row| indexes.contains(&row.index.unwrap_or(0)));
            // An artifact replaces the changes at its path, so the changes of such a row need not be listed.
            let paths = &stored.record.paths;
            for row in &mut stored.record.rows {
                if row.artifacts.keys().any(|name| paths.get(name).unwrap_or(name) == self.path) {
                    row.changes = None;
                }
            }
        }
        let wanted = Wanted { path: self.path, pattern: None, is_recursive: false };
        let step = stored::search(gateway, &self.job.name, &results, &wanted).await?;

        let mut gathered = Gathered { last_index: step.last_index, ..Gathered::default() };
        let mut download = RangeDownload::new(&self.job.name);
        let (mut sizes, mut total_bytes) = (Vec::new(), 0_u64);
        for &index in indexes {
            if total_bytes >= ENOUGH_BYTES {
                break;
            }
            if let Some(files) = step.files.get(&index)
                && let Some(item) = files.selected.found.items.first()
                && let (Kind::File, Origin::Stored { tree, offset }) = (item.entry.kind, &item.origin)
            {
                // Each index has a tree of its own, so the stream has no gaps.
                download.add(tree, *offset..offset.saturating_add(item.entry.size));
                total_bytes = total_bytes.saturating_add(item.entry.size);
                sizes.push(item.entry.size);
                gathered.copied.push(index);
                if files.has_failed {
                    gathered.failed.push(index);
                }
            } else {
                gathered.absent.push(index);
            }
        }

        let events = &gateway.kubernetes.events;
        let _transfer = events.begin_transfer("fetching results", total_bytes);
        let mut unused = Bytes::new();
        for (&index, mut left) in gathered.copied.iter().zip(sizes) {
            let mut file = self.create(index)?;
            while left > 0 {
                if unused.is_empty() {
                    let too_short = || ErrorKind::Failed.error("the answer is shorter than the files");
                    unused = download.next_bytes(gateway, outage).await?.ok_or_else(too_short)?;
                    events.send(Event::BytesMoved(unused.len() as u64));
                }
                let bytes = unused.split_to(left.min(unused.len() as u64) as usize);
                left -= bytes.len() as u64;
                file.write_all(&bytes).map_err(|error| self.cannot_write(error))?;
            }
        }
        Ok(gathered)
    }

    async fn try_store_and_sandbox(&self, gateway: &Gateway, index: u32) -> AccessResult<()> {
        let source = Source {
            job: self.job.name.clone(),
            path: self.path.into(),
            step: Some(self.step.into()),
            pick: Pick::Index(index),
            ..Source::default()
        };
        let found = browse(gateway, &source, &new_reader_id(), true).await?;
        let item = found.items.first().filter(|item| item.entry.kind == Kind::File);
        let mut reading = SingleFile::new(&self.job.name, item.ok_or(ErrorKind::NotFound.error("it is no file"))?)?;
        let mut file = self.create(index)?;
        while let Some(bytes) = reading.next_bytes(gateway).await? {
            file.write_all(&bytes).map_err(|error| self.cannot_write(error))?;
        }
        Ok(())
    }

    fn create(&self, index: u32) -> AccessResult<File> {
        File::create(self.folder.join(index.to_string())).map_err(|error| self.cannot_write(error))
    }

    fn cannot_write(&self, error: std::io::Error) -> AccessError {
        ErrorKind::Failed.error(format!("cannot write in {}: {error}", self.folder.display()))
    }
}
