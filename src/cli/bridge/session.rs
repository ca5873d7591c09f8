//! Carries out the bridge's requests, with one connection for all of them.

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::path::Path;
use std::time::Duration;

use anyhow::{Context, Result, anyhow, bail, ensure};
use base64::prelude::{BASE64_STANDARD, Engine as _};
use futures::FutureExt;
use jiff::{Span, SpanRelativeTo};
use serde_json::{Value, json};
use tokio::sync::{Mutex, Semaphore, oneshot};
use tokio::time::sleep;

use super::progress::{Progress, Told};
use super::protocol::{Apply, CopyFiles, Create, Event, Gather, Logs, Reply, Request};
use crate::shared::flags::parse_job_name;
use crate::view::text::prefixed;
use gpujob_client::access::protocol::ResultsQuery;
use gpujob_client::access::{ErrorKind, status_of};
use gpujob_client::connect::{Gateway, Installation, Kubernetes};
use gpujob_client::edit::{self, Action, patch_for};
use gpujob_client::files::{self, FileOfIndexes, Pick, Source};
use gpujob_client::logs::{self, Form, Output, Selection, Streams};
use gpujob_client::reports::report_with_values;
use gpujob_client::submit::{self, Options, Parameter, Started};
use gpujob_client::watch::{Awaited, News, Watch};
use gpujob_core::api::{GpuJobSpec, decode_spec};
use gpujob_core::inspect::files::normalise;
use gpujob_core::model::ids::JobRef;
use gpujob_core::model::objects::JobObject;
use gpujob_core::model::task::TaskLabel;
use gpujob_edges::kubernetes::apply::amend_spec;

/// Each watch has a connection, and macOS allows a process 256 open files. Further jobs are polled, one at a time.
const MAX_WATCHES: usize = 100;
const PAUSE_BETWEEN_POLLS: Duration = Duration::from_millis(50);
const POLL_PERIOD: Duration = Duration::from_secs(2);
/// The server lists this many jobs' results at once for a namespace.
const GATHERS_AT_ONCE: usize = 2;
const WATCH_PATIENCE: Duration = Duration::from_secs(3600);

pub struct Session {
    installation: Installation,
    is_direct: bool,
    /// The work that was submitted, until a watch takes it.
    submitted: RefCell<BTreeMap<JobRef, Awaited>>,
    watches: Semaphore,
    turn_to_poll: Mutex<()>,
    gathers: Semaphore,
}

impl Session {
    pub fn new(installation: Installation, is_direct: bool) -> Self {
        Self {
            installation,
            is_direct,
            submitted: RefCell::default(),
            watches: Semaphore::new(MAX_WATCHES),
            turn_to_poll: Mutex::new(()),
            gathers: Semaphore::new(GATHERS_AT_ONCE),
        }
    }

    /// Fails as soon as `stop` is ready.
    pub async fn serve(&self, request: Request, reply: Reply, stop: oneshot::Receiver<()>) -> Result<Value> {
        let own_namespace = &self.installation.kubernetes.namespace;
        let kubernetes = |namespace: &str| self.installation_for(namespace, reply).kubernetes;
        match request {
            Request::Create(request) => self.submit(kubernetes(own_namespace), Work::Create(request), stop).await,
            Request::Apply(request) => self.submit(kubernetes(own_namespace), Work::Apply(request), stop).await,
            Request::Find { name } => until(stop, self.find(&name, reply)).await,
            Request::Status { job } => until(stop, status(&kubernetes(&job.namespace), &job)).await,
            Request::Watch { job } => until(stop, self.watch(&kubernetes(&job.namespace), &job, reply)).await,
            Request::Cancel { job, unless_started } => {
                until(stop, cancel(&kubernetes(&job.namespace), &job, unless_started)).await
            }
            Request::SetAfter { job, after } => {
                amend_spec(kubernetes(&job.namespace).client, &job, json!({"after": after})).await?;
                Ok(Value::Null)
            }
            Request::Logs(request) => until(stop, self.logs(request, reply)).await,
            Request::Copy(request) => self.copy(request, reply, stop).await,
            Request::Gather(request) => until(stop, self.gather(request, reply)).await,
        }
    }

    fn installation_for(&self, namespace: &str, reply: Reply) -> Installation {
        let mut installation = self.installation.in_namespace(namespace);
        installation.kubernetes.events = reply.events();
        installation
    }

    async fn gateway(&self, namespace: &str, reply: Reply) -> Result<Gateway> {
        Gateway::connect(&self.installation_for(namespace, reply), self.is_direct).await
    }

    /// Submits on a thread of its own, since packing a large folder would hold up all other requests.
    async fn submit(&self, kubernetes: Kubernetes, work: Work, stop: oneshot::Receiver<()>) -> Result<Value> {
        let runtime = tokio::runtime::Handle::current();
        let submitting = tokio::task::spawn_blocking(move || runtime.block_on(until(stop, work.submit(&kubernetes))));
        let mut jobs = Vec::new();
        for Started { awaited, .. } in submitting.await?? {
            jobs.push(awaited.job.clone());
            self.submitted.borrow_mut().insert(awaited.job.clone(), awaited);
        }
        Ok(json!(jobs))
    }

    async fn find(&self, name: &str, reply: Reply) -> Result<Value> {
        let name = parse_job_name(name).map_err(|problem| anyhow!("{name:?}: {problem}"))?;
        let namespace = self.installation.kubernetes.namespace.clone();
        let kubernetes = self.installation_for(&namespace, reply).kubernetes;
        if let Some(object) = kubernetes.job_if_any(&name).await? {
            return Ok(json!(object.job));
        }
        kubernetes.refuse_service(&name).await?;
        let gateway = Gateway::of_server(&kubernetes).await.ok_or_else(|| kubernetes.no_such_job(&name))?;
        match gateway.results(&name, ResultsQuery::default()).await {
            Err(error) if error.kind == ErrorKind::NotFound => Err(kubernetes.no_such_job(&name)),
            results => Ok(json!(JobRef { uid: results?.uid, namespace, name })),
        }
    }

    async fn watch(&self, kubernetes: &Kubernetes, job: &JobRef, reply: Reply) -> Result<Value> {
        let submitted = self.submitted.borrow_mut().remove(job);
        let mut watcher = Watcher { reply, told: Told::default(), version: None };
        let mut awaited = match submitted {
            Some(awaited) => awaited,
            None => match read(kubernetes, job).await? {
                Some(object) => Awaited::new(&object),
                None => return watcher.tell_of_deletion(),
            },
        };
        let mut turn_to_watch = std::pin::pin!(self.watches.acquire());
        let _permit = loop {
            let polled = tokio::select! {
                biased;
                permit = &mut turn_to_watch => break permit?,
                polled = self.poll(kubernetes, job) => polled,
            };
            match polled {
                Ok(Some(object)) => {
                    if let Some(why) = awaited.why_replaced(&object) {
                        return Err(replaced(job, &why));
                    }
                    if watcher.tell(&object)? {
                        return Ok(Value::Null);
                    }
                }
                Ok(None) => return watcher.tell_of_deletion(),
                // The jobs that are watched report an outage.
                Err(_) => {}
            }
        };
        let awaited = [awaited];
        let mut watch = Watch::new(kubernetes, &awaited);
        loop {
            match watch.wait(WATCH_PATIENCE, false).await {
                Ok(Some(News::Replaced { why, .. })) => return Err(replaced(job, &why)),
                Ok(Some(News::Disconnected(error))) => kubernetes.events.note(format!("{error}; still trying")),
                Ok(None) => {}
                Err(_) if matches!(read(kubernetes, job).await, Ok(None)) => return watcher.tell_of_deletion(),
                Err(error) => return Err(error),
            }
            if let Some(&[object]) = watch.jobs().as_deref()
                && watcher.tell(object)?
            {
                return Ok(Value::Null);
            }
        }
    }

    async fn poll(&self, kubernetes: &Kubernetes, job: &JobRef) -> Result<Option<Box<JobObject>>> {
        sleep(POLL_PERIOD).await;
        let _turn = self.turn_to_poll.lock().await;
        sleep(PAUSE_BETWEEN_POLLS).await;
        read(kubernetes, job).await
    }

    async fn logs(&self, request: Logs, reply: Reply) -> Result<Value> {
        let Logs { job, step, index, tail, follow, as_text } = request;
        let gateway = self.gateway(&job.namespace, reply).await?;
        let object = gateway.kubernetes.job_if_any(&job.name).await?;
        ensure_name_is_not_reused(&job, object.as_deref())?;
        let spec = object.as_ref().and_then(|object| object.spec.as_ref().ok());
        let has_branches = spec.is_some_and(|spec| spec.steps.iter().any(|step| step.needs.is_some()));
        let is_all = index.is_none() && spec.is_none_or(|spec| has_branches || has_several_indexes(spec));
        let form = if is_all || as_text { Form::Text(Streams::Both) } else { Form::Apart };
        let send = |task: &TaskLabel, piece: Output| {
            match piece {
                Output::Bytes(bytes) => reply.send(Event::Stdout(BASE64_STANDARD.encode(bytes))),
                Output::StderrBytes(bytes) => reply.send(Event::Stderr(BASE64_STANDARD.encode(bytes))),
                Output::Lines(mut lines) => {
                    if is_all && (has_branches || task.index.is_some()) {
                        lines = prefixed(&task.title(), lines);
                    }
                    let text = String::from_iter(lines.into_iter().map(|line| line + "\n"));
                    reply.send(Event::Stdout(BASE64_STANDARD.encode(text)));
                }
                Output::Begins
                | Output::LacksTimes
                | Output::Shortened(_)
                | Output::Gap
                | Output::UnfinishedLine(_) => {}
            }
            Ok(())
        };
        let index = if is_all { None } else { Some(index.unwrap_or(0)) };
        let selection = Selection { step, index, ..Selection::default() };
        let request = logs::Request { job: job.name, selection, form, has_timestamps: false, tail, follows: follow };
        logs::read(gateway, object, &request, &send).await?;
        Ok(Value::Null)
    }

    async fn copy(&self, request: CopyFiles, reply: Reply, stop: oneshot::Receiver<()>) -> Result<Value> {
        let CopyFiles { job, path, destination, step, index, all, force } = request;
        ensure!(!all || index.is_none(), "set either index or all, not both");
        let gateway = self.gateway(&job.namespace, reply).await?;
        ensure_name_is_not_reused(&job, gateway.job_if_any(&job.name).await?.as_deref())?;
        let pick = if all { Pick::All } else { index.map_or(Pick::Unnamed, Pick::Index) };
        let path = normalise(&path).map_err(|problem| anyhow!(problem))?;
        let source = Source { job: job.name, path, step, pick, ..Source::default() };
        let copied = files::copy(&gateway, &source, &destination, force, stop.map(drop)).await?;
        if let Some(first) = copied.refused.first() {
            bail!(
                "{} differs here, and was kept; copy to another folder, or pass force=True to replace all that differs",
                first.display()
            );
        }
        ensure!(copied.problems.is_empty(), "some files could not be read: {}", copied.problems.join("; "));
        Ok(Value::Null)
    }

    async fn gather(&self, request: Gather, reply: Reply) -> Result<Value> {
        let Gather { job, step, path, indexes, folder, have_failed } = request;
        let file = FileOfIndexes { job: &job, step: &step, path: &path, folder: &folder };
        let _permit = self.gathers.acquire().await?;
        // Only the server reads the store, even for a user who reaches the agents directly.
        let gateway = Gateway::connect(&self.installation_for(&job.namespace, reply), false).await?;
        let gathered = if have_failed {
            file.gather_after_failure(&gateway, &indexes).await?
        } else {
            file.gather_from_store(&gateway, &indexes).await?
        };
        Ok(json!(gathered))
    }
}

async fn until<T>(stop: oneshot::Receiver<()>, work: impl Future<Output = Result<T>>) -> Result<T> {
    tokio::select! {
        biased;
        _ = stop => bail!("interrupted"),
        result = work => result,
    }
}

/// `None` if the job is deleted, even if another job has taken its name.
async fn read(kubernetes: &Kubernetes, job: &JobRef) -> Result<Option<Box<JobObject>>> {
    Ok(kubernetes.job_if_any(&job.name).await?.filter(|object| object.job.uid == job.uid))
}

fn ensure_name_is_not_reused(job: &JobRef, present: Option<&JobObject>) -> Result<()> {
    let is_reused = present.is_some_and(|present| present.job.uid != job.uid);
    ensure!(!is_reused, "{0} was deleted, and another job has its name; gpujob.get({0:?}) gives that one", job.name);
    Ok(())
}

fn replaced(job: &JobRef, why: &str) -> anyhow::Error {
    anyhow!("another edit has replaced the work of {0}: {why}; gpujob.get({0:?}) follows the new work", job.name)
}

fn has_several_indexes(spec: &GpuJobSpec) -> bool {
    spec.steps.iter().any(|step| step.array.is_some() || step.gang_size().is_some())
}

async fn status(kubernetes: &Kubernetes, job: &JobRef) -> Result<Value> {
    let object = read(kubernetes, job).await?.with_context(|| format!("{} was deleted", job.name))?;
    status_of(&object)?;
    Ok(json!(report_with_values(&object)))
}

async fn cancel(kubernetes: &Kubernetes, job: &JobRef, unless_started: bool) -> Result<Value> {
    if unless_started {
        return Ok(edit::cancel_unless_started(kubernetes, job).await?.into());
    }
    match read(kubernetes, job).await? {
        Some(object) if !object.has_ended() => patch_for(&Action::Cancel, &object)?.send(kubernetes).await?,
        _ => return Ok(false.into()),
    }
    Ok(true.into())
}

/// Sends one job's `Progress`.
struct Watcher {
    reply: Reply,
    told: Told,
    version: Option<u64>,
}

impl Watcher {
    /// Returns whether the job has ended.
    fn tell(&mut self, job: &JobObject) -> Result<bool> {
        if self.version.replace(job.version) != Some(job.version) {
            let progress = Progress::new(job, status_of(job)?, &mut self.told, gpujob_edges::clock::wall());
            self.reply.send(Event::Progress(Box::new(progress)));
        }
        Ok(job.has_ended())
    }

    fn tell_of_deletion(&self) -> Result<Value> {
        self.reply.send(Event::Progress(Box::new(Progress::of_deleted_job())));
        Ok(Value::Null)
    }
}

enum Work {
    Create(Create),
    Apply(Apply),
}

impl Work {
    async fn submit(self, kubernetes: &Kubernetes) -> Result<Vec<Started>> {
        match self {
            Self::Create(request) => Ok(vec![create(kubernetes, request).await?]),
            Self::Apply(request) => apply(kubernetes, request).await,
        }
    }
}

async fn create(kubernetes: &Kubernetes, request: Create) -> Result<Started> {
    let Create { name, spec, timeout, folder, python_for, calls } = request;
    let mut spec = decode_spec(&spec.to_string()).map_err(|problem| anyhow!(problem))?;
    for step in &mut spec.steps {
        if let Some(timeout) = &timeout {
            step.settings.timeout_seconds = Some(parse_seconds(timeout)?);
        }
    }
    let python = match (&folder, &python_for) {
        (Some(folder), Some(command)) => submit::find_python_if_any(folder, command, &kubernetes.events)?,
        _ => None,
    };
    let options = Options {
        python,
        name: checked_name(name)?,
        commit: folder.as_deref().and_then(submit::commit),
        upload: folder,
        calls,
        is_automatic: true,
        ..Options::default()
    };
    submit::create(kubernetes, spec, &options).await
}

async fn apply(kubernetes: &Kubernetes, request: Apply) -> Result<Vec<Started>> {
    let Apply { file, name, required_namespace, parameters, folder, replace, from } = request;
    let folder_of_code = folder.as_deref().or(file.ancestors().find(|folder| Path::is_dir(folder)));
    let options = Options {
        commit: folder_of_code.and_then(submit::commit),
        name: checked_name(name)?,
        required_namespace,
        parameters: parameters.into_iter().map(|(name, value)| Parameter { name, value }).collect(),
        replace,
        from,
        upload: folder,
        ..Options::default()
    };
    let started = submit::apply(kubernetes, &[file], &options).await?;
    for why in started.iter().filter_map(|started| started.why_nothing_runs.as_ref()) {
        kubernetes.events.note(why);
    }
    Ok(started)
}

fn checked_name(name: Option<String>) -> Result<Option<String>> {
    name.map(|name| parse_job_name(&name).map_err(|problem| anyhow!("{name:?}: {problem}"))).transpose()
}

/// Rounds up to whole seconds.
fn parse_seconds(text: &str) -> Result<u32> {
    let duration = text.parse::<Span>().and_then(|span| span.to_duration(SpanRelativeTo::days_are_24_hours()));
    match duration.map(|duration| duration.as_secs_f64().ceil()) {
        Ok(seconds) if (1.0..=f64::from(u32::MAX)).contains(&seconds) => Ok(seconds as u32),
        _ => bail!("timeout: {text:?} is no length of time; write one such as 90s, 1h30m or 2d"),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_timeout_has_units_and_is_positive() {
        let seconds = ["4h", "1h30m", "2d", "0.2s", "1.5h", "4", "0s", "-1h", "1mo", "9999999d"].map(parse_seconds);
        let expected = [Some(14_400), Some(5400), Some(172_800), Some(1), Some(5400), None, None, None, None, None];
        assert_eq!(seconds.map(Result::ok), expected);
    }
}
