//! Names some of a job's files, and waits for their listing.

use std::time::{Duration, Instant};

use anyhow::{Context, Result, anyhow, ensure};

use crate::access::protocol::{FilesAction, FilesQuery, Listing};
use crate::connect::{Gateway, RETRY_PAUSE, TRANSFER_PATIENCE};
use crate::events::Outage;

/// Giving up on closing is safe, since a reader job also ends by itself.
const CLOSE_TIMEOUT: Duration = Duration::from_secs(5);

/// A path in a job's workspace, or in the sandbox of one of its tasks.
pub struct Source {
    pub job: String,
    pub path: String,
    /// With a step, the path is in that step's sandbox even if the job has a workspace.
    pub step: Option<String>,
    pub index: Option<u32>,
}

impl Source {
    /// Lists the path itself, and then what is directly in it. Fails as soon as `interrupt` is ready.
    pub async fn list(&self, gateway: &Gateway, interrupt: impl Future<Output = ()>) -> Result<Listing> {
        self.with_listing(gateway, FilesAction::List, interrupt, async |listing| Ok(listing)).await
    }

    /// Calls `work` with the listing. A reader job that was started for the listing is ended, even after an interrupt.
    pub(super) async fn with_listing<T>(
        &self,
        gateway: &Gateway,
        action: FilesAction,
        interrupt: impl Future<Output = ()>,
        work: impl AsyncFnOnce(Listing) -> Result<T>,
    ) -> Result<T> {
        let Self { job, path, step, index } = self;
        let reader = Some(crate::access::new_reader_id());
        let query = FilesQuery {
            action,
            path: path.clone(),
            step: step.clone(),
            index: *index,
            reader,
            ..FilesQuery::default()
        };
        let name = if path.is_empty() { job.clone() } else { format!("{job}:{path}") };
        let list_and_work = async { work(await_listing(gateway, job, &query).await.context(name)?).await };
        let result = tokio::select! {
            result = list_and_work => result,
            () = interrupt => Err(anyhow!("interrupted")),
        };
        let close = FilesQuery { action: FilesAction::Close, ..query };
        tokio::time::timeout(CLOSE_TIMEOUT, gateway.close_files(job, &close)).await.ok();
        result
    }
}

/// Waits for the reader job to start, and for an agent or a server that is restarting.
async fn await_listing(gateway: &Gateway, job: &str, query: &FilesQuery) -> Result<Listing> {
    let events = &gateway.kubernetes.events;
    let (outage, mut last_answer) = (Outage::default(), Instant::now());
    let mut told = None;
    loop {
        let listing = match gateway.list_files(job, query).await {
            Err(error) if error.is_passing() && last_answer.elapsed() < TRANSFER_PATIENCE => {
                outage.report(events, error);
                tokio::time::sleep(RETRY_PAUSE).await;
                continue;
            }
            answer => answer?,
        };
        outage.end();
        last_answer = Instant::now();
        let Some(why) = listing.waiting else {
            let has_top = listing.entries.first().is_some_and(|top| top.path.is_empty());
            ensure!(has_top, "it cannot be listed: {}", listing.problems.join("; "));
            return Ok(listing);
        };
        if told.as_ref() != Some(&why) {
            events.note(format!("waiting for a small job that reads the workspace: {why}"));
        }
        told = Some(why);
    }
}
