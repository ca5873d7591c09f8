//! `gpujob ls` and `gpujob cp`

pub mod cp;
mod destination;
pub mod ls;
mod placement;
mod record;
mod rename;

use std::time::{Duration, Instant};

use anyhow::{Context, bail};
use clap::Args;

use super::shared::daemon::stop_signal;
use super::shared::gateway::Gateway;
use super::shared::kubernetes::{parse_dns_label, parse_job_name};
use super::shared::output::note;
use super::shared::server_client::TRANSFER_PATIENCE;
use gpujob_client::access::protocol::{FilesAction, FilesQuery, Listing};
use gpujob_client::access::{AccessError, new_reader_id};
use gpujob_core::inspect::files::normalise;

const ONLY_OUT: &str = "cp copies from JOB:PATH to a file or a folder here, and gpujob run --upload sends files";
/// The reader ends by itself soon, so nobody is kept waiting long to end it.
const CLOSE_TIMEOUT: Duration = Duration::from_secs(5);
const RETRY_PAUSE: Duration = Duration::from_millis(500);

#[derive(Args)]
pub struct SourceFlags {
    /// The job, and a path within its workspace or else its last step's sandbox
    #[arg(value_parser = parse_remote, value_name = "JOB[:PATH]")]
    remote: Remote,
    /// This step's sandbox, even if the job has a workspace
    #[arg(long, value_parser = parse_dns_label)]
    step: Option<String>,
    /// The sandbox of this index of an array, or this rank among nodes [default: 0]
    #[arg(long, value_name = "N")]
    index: Option<u32>,
}

#[derive(Clone)]
struct Remote {
    job: String,
    path: String,
}

fn parse_remote(text: &str) -> Result<Remote, String> {
    let (job, path) = text.split_once(':').unwrap_or((text, ""));
    Ok(Remote { job: parse_job_name(job).map_err(|problem| format!("{problem}; {ONLY_OUT}"))?, path: normalise(path)? })
}

impl SourceFlags {
    /// Lists the path, and calls `work` with the listing. Whatever was started for it is ended, even after Ctrl-C.
    async fn with_listing(
        &self,
        gateway: &Gateway,
        action: FilesAction,
        work: impl AsyncFnOnce(Listing) -> anyhow::Result<()>,
    ) -> anyhow::Result<()> {
        let Remote { job, path } = &self.remote;
        let query = FilesQuery {
            action,
            path: path.clone(),
            step: self.step.clone(),
            index: self.index,
            reader: Some(new_reader_id()),
            ..FilesQuery::default()
        };
        let list_and_work = async {
            work(await_listing(gateway, job, &query).await.context(if path.is_empty() {
                job.clone()
            } else {
                format!("{job}:{path}")
            })?)
            .await
        };
        let result = tokio::select! {
            result = list_and_work => result,
            () = stop_signal()? => Err(anyhow::anyhow!("interrupted")),
        };
        let close = FilesQuery { action: FilesAction::Close, ..query };
        tokio::time::timeout(CLOSE_TIMEOUT, gateway.close_files(job, &close)).await.ok();
        result
    }
}

async fn await_listing(gateway: &Gateway, job: &str, query: &FilesQuery) -> anyhow::Result<Listing> {
    let mut told = None;
    loop {
        let listing = list_through_outage(gateway, job, query).await?;
        let Some(why) = listing.waiting else {
            if listing.entries.first().is_none_or(|top| !top.path.is_empty()) {
                bail!("it cannot be listed: {}", listing.problems.join("; "));
            }
            return Ok(listing);
        };
        if told.as_ref() != Some(&why) {
            note(format!("waiting for a small job that reads the workspace: {why}"));
        }
        told = Some(why);
    }
}

/// Waits for an agent or a server that is restarting.
async fn list_through_outage(gateway: &Gateway, job: &str, query: &FilesQuery) -> Result<Listing, AccessError> {
    let start = Instant::now();
    let mut has_told = false;
    loop {
        match gateway.list_files(job, query).await {
            Err(error) if error.is_passing() && start.elapsed() < TRANSFER_PATIENCE => {
                if !has_told {
                    note(format!("{error}; still trying"));
                }
                has_told = true;
                tokio::time::sleep(RETRY_PAUSE).await;
            }
            answer => return answer,
        }
    }
}

/// What could be had has been printed or copied by now.
fn fail_on_problems(problems: &[String]) -> anyhow::Result<()> {
    problems.iter().for_each(note);
    anyhow::ensure!(problems.is_empty(), "some files could not be read");
    Ok(())
}
