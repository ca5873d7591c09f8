//! Lists a path of a job, or copies it to this machine.

use std::path::Path;

use anyhow::{Context, Result, anyhow, ensure};

use super::destination::{Copied, Destination};
use super::fetch::Fetcher;
use super::found::Found;
use super::listing::Lister;
use super::pattern::Pattern;
use super::placement::Placer;
use super::record::Record;
use super::search::{Purpose, Search};
use super::source::Source;
use crate::connect::Gateway;
use gpujob_core::inspect::files::Kind;
use gpujob_core::model::objects::JobObject;

/// Lists the path itself, and then what is directly in it. Fails as soon as `interrupt` is ready.
pub async fn list(gateway: &Gateway, source: &Source, interrupt: impl Future<Output = ()>) -> Result<Found> {
    with_found(gateway, source, Purpose::List, interrupt, async |_, found| Ok(found)).await
}

/// `force` also replaces the user's own files at `target`. Fails as soon as `interrupt` is ready.
pub async fn copy(
    gateway: &Gateway,
    source: &Source,
    target: &Path,
    force: bool,
    interrupt: impl Future<Output = ()>,
) -> Result<Copied> {
    let copy_all = async |job: Option<&JobObject>, Found { name, items, problems, .. }: Found| {
        let is_copyable = items.first().is_some_and(|top| matches!(top.entry.kind, Kind::File | Kind::Folder));
        ensure!(is_copyable, "{} is no file or folder", source.path);
        let folder = job.and_then(|job| Some(&job.status.as_ref().ok()?.workspace.as_ref()?.path));
        let Source { step, pick, run, is_code, .. } = source;
        let uid = job.map(|job| &job.job.uid);
        let origin = format!("{uid:?} {folder:?} {step:?} {pick:?} {run:?} {is_code} {}", source.title());
        let destination = Destination::prepare(target, &name, &origin, &items)?;
        let fetched = Fetcher::new(gateway, source, &destination).fetch_all(&items).await?;
        let mut placer = Placer { record: Record::of_user(), force };
        let copied = destination.finish(&fetched, &mut placer);
        if let Err(error) = placer.record.save() {
            gateway.kubernetes.events.note(format!(
                "warning: {error:#}, so the next cp needs --force to replace these files; set XDG_STATE_HOME"
            ));
        }
        Ok(Copied { problems, ..copied? })
    };
    with_found(gateway, source, Purpose::Copy, interrupt, copy_all).await
}

/// Calls `work` with what was found. A reader job that was started for that is ended, even after an interrupt.
async fn with_found<T>(
    gateway: &Gateway,
    source: &Source,
    purpose: Purpose,
    interrupt: impl Future<Output = ()>,
    work: impl AsyncFnOnce(Option<&JobObject>, Found) -> Result<T>,
) -> Result<T> {
    let lister = Lister::new(gateway, &source.job, None);
    let find_and_work = async {
        let job = gateway.kubernetes.job_if_any(&source.job).await?;
        if job.is_none() {
            gateway.kubernetes.refuse_service(&source.job).await?;
        }
        let pattern = Pattern::new(&source.path);
        let search = Search::new(&lister, source, job.as_deref(), pattern.as_ref(), purpose);
        let found = search.context(source.title())?.find().await.context(source.title())?;
        found.notes.iter().for_each(|note| gateway.kubernetes.events.note(note));
        work(job.as_deref(), found).await
    };
    let result = tokio::select! {
        result = find_and_work => result,
        () = interrupt => Err(anyhow!("interrupted")),
    };
    lister.close().await;
    result
}
