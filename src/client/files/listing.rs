//! Lists a path in a workspace or a sandbox, and ends the reader jobs that this has started.

use std::sync::{Mutex, OnceLock, PoisonError};
use std::time::{Duration, Instant};

use super::download::Patience;
use super::found::Found;
use super::view::Wanted;
use crate::access::protocol::{FilesAction, FilesQuery, Listing};
use crate::access::{AccessResult, ErrorKind, new_reader_id};
use crate::connect::{Gateway, TRANSFER_PATIENCE};
use crate::events::Outage;
use gpujob_core::inspect::files::{Kind, file_name};

/// Giving up on closing is safe, since a reader job also ends by itself.
const CLOSE_TIMEOUT: Duration = Duration::from_secs(5);

pub struct Lister<'a> {
    pub gateway: &'a Gateway,
    pub job: &'a str,
    /// Set for a caller that does its own waiting: it asks again with this id, and ends that reader itself.
    pub callers_reader: Option<&'a str>,
    readers: Mutex<Vec<String>>,
    /// All sandboxes share one wait, since an agent that is gone can have had a thousand indexes.
    first_wait_for_sandbox: OnceLock<Instant>,
}

impl<'a> Lister<'a> {
    pub fn new(gateway: &'a Gateway, job: &'a str, callers_reader: Option<&'a str>) -> Self {
        Self { gateway, job, callers_reader, readers: Mutex::default(), first_wait_for_sandbox: OnceLock::new() }
    }

    /// `place` names a step's task, or else the workspace. Tries the path as it is, and then as a pattern.
    pub async fn find(&self, place: &FilesQuery, wanted: &Wanted<'_>, waits_for_agent: bool) -> AccessResult<Found> {
        let missing = match self.list(place, wanted.path, wanted.is_recursive, waits_for_agent).await {
            Err(error) if error.kind == ErrorKind::NotFound => error,
            listed => return listed,
        };
        let Some(pattern) = wanted.pattern else { return Err(missing) };
        // A sandbox's files can be read after any listing, so its other folders are listed only if a folder matches.
        if !pattern.is_deep && (place.step.is_some() || !wanted.is_recursive) {
            let listed = self.list(place, &pattern.folder, false, waits_for_agent).await?;
            let found = pattern.select(listed, false).ok_or_else(|| missing.clone())?;
            if !wanted.is_recursive || found.items.iter().skip(1).all(|item| item.entry.kind != Kind::Folder) {
                return Ok(found);
            }
        }
        let listed = self.list(place, &pattern.folder, true, waits_for_agent).await?;
        pattern.select(listed, wanted.is_recursive).ok_or(missing)
    }

    async fn list(&self, place: &FilesQuery, path: &str, is_open: bool, waits_for_agent: bool) -> AccessResult<Found> {
        let action = if is_open { FilesAction::Open } else { FilesAction::List };
        let mut query = FilesQuery { action, path: path.into(), ..place.clone() };
        let listing = if let Some(reader) = self.callers_reader {
            query.reader = Some(reader.into());
            self.gateway.list_files(self.job, &query).await?
        } else {
            if query.step.is_none() {
                let reader = query.reader.insert(new_reader_id());
                self.readers.lock().unwrap_or_else(PoisonError::into_inner).push(reader.clone());
            }
            self.await_listing(&query, waits_for_agent).await?
        };
        // A server of an earlier release ignores the run, and lists the latest.
        if listing.source.run != query.run {
            return Err(ErrorKind::Failed.error("the gpujob server is too old for --run; add --direct, or upgrade it"));
        }
        if listing.waiting.is_none() && !listing.entries.first().is_some_and(|top| top.path.is_empty()) {
            return Err(ErrorKind::Failed.error(format!("it cannot be listed: {}", listing.problems.join("; "))));
        }
        Ok(Found::of_listing(file_name(path), listing))
    }

    /// Waits for the reader job to start, and for a server that is restarting.
    async fn await_listing(&self, query: &FilesQuery, waits_for_agent: bool) -> AccessResult<Listing> {
        let outage = Outage::default();
        let mut patience = Patience::new(self.gateway, &outage);
        let mut told = None;
        loop {
            let listing = match self.gateway.list_files(self.job, query).await {
                Ok(listing) => listing,
                Err(error) if error.kind == ErrorKind::Unreachable && !(waits_for_agent && self.may_wait(query)) => {
                    return Err(error);
                }
                Err(error) => {
                    patience.wait_out(error).await?;
                    continue;
                }
            };
            outage.end();
            patience = Patience::new(self.gateway, &outage);
            let Some(why) = listing.waiting.clone() else { return Ok(listing) };
            if told.as_ref() != Some(&why) {
                self.gateway.kubernetes.events.note(format!("waiting for a small job that reads the workspace: {why}"));
            }
            told = Some(why);
        }
    }

    fn may_wait(&self, query: &FilesQuery) -> bool {
        query.step.is_none() || self.first_wait_for_sandbox.get_or_init(Instant::now).elapsed() < TRANSFER_PATIENCE
    }

    pub async fn close(&self) {
        let readers = std::mem::take(&mut *self.readers.lock().unwrap_or_else(PoisonError::into_inner));
        for reader in readers {
            let query = FilesQuery { action: FilesAction::Close, reader: Some(reader), ..FilesQuery::default() };
            tokio::time::timeout(CLOSE_TIMEOUT, self.gateway.close_files(self.job, &query)).await.ok();
        }
    }
}
