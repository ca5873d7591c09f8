//! Carries out the effects that need the store.
//!
//! This file runs on the engine's thread, and makes every request to Kubernetes or a master. The other files here run on
//! the store's thread.

mod arrays;
mod environments;
mod failure;
mod lanes;
mod logs;
mod reading;
mod references;
mod requests;
mod save;
#[cfg(test)]
mod tests;
mod thread;
mod transfer;
mod watched;
mod worker;

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;

use kube::Resource;
use tokio::sync::OnceCell;
use tokio::sync::mpsc::Sender;
use tokio::time::{Instant, timeout};

use self::failure::Failure;
use self::thread::StoreThread;
use self::watched::unless_gone;
use self::worker::Worker;
use super::kubernetes::queue_event;
use super::limiter::{Lane, RequestLimiter};
use crate::controller::context::Controller;
use gpujob_core::api::GpuJob;
use gpujob_core::engine_io::{Input, Notice, ReferenceRead};
use gpujob_core::model::ids::{JobRef, JobUid, TaskId};
use gpujob_core::model::references::Contents;
use gpujob_core::model::store_requests::{StoreAction, StoreAnswer, StoreFailure, StoreRequest};
use gpujob_core::model::task::LaunchedTask;
use gpujob_core::model::text;
use gpujob_core::model::time::Moment;
use gpujob_edges::clock;
use gpujob_edges::kubernetes::events::QueuedEvent;
use gpujob_edges::kubernetes::{ClusterError, namespaces, reads};
use gpujob_edges::spaces;
use gpujob_edges::store::{Space, Store};

/// Short, because a Mesos offer may be held until the answer comes.
const REFERENCE_TIMEOUT: Duration = Duration::from_secs(8);
const NO_TICKET_YET: &str =
    "the store is still making the ticket with which tasks read it, which can take minutes, or does not answer";
/// Only for the copy of a task's output. Changed files can be of any size, so their copy ends only if it stalls.
const LOG_TIMEOUT: Duration = Duration::from_secs(15 * 60);
/// For output newer than this, skip the check for a reused namespace name: no namespace is recreated so fast.
const LATE_AFTER: Duration = Duration::from_secs(4);
/// A job's requests within this time share one read of the namespace and its quota, since an array makes thousands.
const SPACE_LIFETIME: Duration = Duration::from_secs(2);
const NO_STORE: &str = "the controller has no --store; ask the cluster's operator to set one";

pub struct StoreEffects<'a> {
    controller: &'a Controller,
    limiter: &'a RequestLimiter,
    events: Sender<QueuedEvent>,
    thread: StoreThread,
    /// `None` without a store.
    worker: Option<Arc<Worker>>,
    /// By job, since a namespace's name can be reused and a job's UID cannot.
    spaces: RefCell<BTreeMap<JobUid, Rc<SpaceRead>>>,
    /// The job of the last Event about an index's changed files. An array would otherwise send thousands.
    warned_array: RefCell<Option<JobUid>>,
}

struct SpaceRead {
    started: Instant,
    result: OnceCell<Result<Option<Space>, String>>,
}

impl<'a> StoreEffects<'a> {
    pub fn new(controller: &'a Controller, limiter: &'a RequestLimiter, events: Sender<QueuedEvent>) -> Self {
        let worker = controller.store.as_ref().map(|clients| {
            Arc::new(Worker::new(clients.agent_http.clone(), controller.masters.scheme(), controller.metrics.clone()))
        });
        let thread = StoreThread::default();
        Self {
            controller,
            limiter,
            events,
            thread,
            worker,
            spaces: RefCell::default(),
            warned_array: RefCell::default(),
        }
    }

    pub async fn read_reference(self: Rc<Self>, read: ReferenceRead) -> Option<Input> {
        let found = timeout(REFERENCE_TIMEOUT, self.find_reference(&read)).await;
        Some(Input::ReferenceRead { read, result: found.unwrap_or_else(|_| Err(NO_TICKET_YET.into())) })
    }

    async fn find_reference(&self, read: &ReferenceRead) -> Result<Option<Contents>, String> {
        let worker = self.worker()?;
        let Some(space) = self.read_space(&read.namespace).await? else { return Ok(None) };
        let name = read.name.clone();
        let given = self.thread.run(|| async move { references::give(&worker, &space, &name).await }).await??;
        Ok(given.as_ref().map(Contents::of_given))
    }

    pub async fn ask(self: Rc<Self>, request: Box<StoreRequest>) -> Option<Input> {
        let StoreRequest { job, number, action } = *request;
        let uid = job.uid.clone();
        let result = self.answer(job, action).await.unwrap_or_else(|why| Err(StoreFailure::Store(why)));
        Some(Input::StoreAnswered { uid, number, result })
    }

    /// The outer error says why the store could not be asked.
    async fn answer(&self, job: JobRef, action: StoreAction) -> Result<Result<StoreAnswer, StoreFailure>, String> {
        let worker = self.worker()?;
        let no_namespace = || format!("there is no namespace {}", job.namespace);
        let space = self.space_of(&job).await?.ok_or_else(no_namespace)?;
        let (created, asking) = (space.created, job.clone());
        let work = self.thread.run(|| async move { requests::answer(&worker, &space, &asking, &action).await });
        let answer = self.while_namespace_lasts(&job, created, work).await.ok_or_else(no_namespace)??;
        Ok(answer.map_err(|Failure(failure)| failure))
    }

    pub async fn archive(
        self: Rc<Self>,
        task_id: TaskId,
        known: Option<Box<LaunchedTask>>,
        has_failed: bool,
    ) -> Option<Input> {
        let result = Box::pin(self.find_and_archive(&task_id, known, has_failed)).await;
        Some(Input::Archived { task_id, result })
    }

    async fn find_and_archive(
        &self,
        task_id: &TaskId,
        known: Option<Box<LaunchedTask>>,
        has_failed: bool,
    ) -> Result<(), String> {
        let worker = self.worker()?;
        let task = match known {
            Some(task) => *task,
            // If the master has forgotten the task, its output is archived already: the master keeps a task until its
            // end is acknowledged.
            None => match self.controller.directory.task(task_id).await? {
                Some(known) if known.has_agent => known.task,
                Some(_) | None => return Ok(()),
            },
        };
        let address = task.sandbox.clone();
        let found = self.thread.run(|| async move { logs::find(&worker.sandbox(&address)?).await }).await?;
        let output = found.map_err(|error| Failure::of_agent(error).into_text())?;
        let Some(last_written) = output.last_written else { return Ok(()) };
        if self.is_of_earlier_namespace(&task.job, last_written).await.map_err(unreadable_namespace)? {
            return Ok(());
        }
        let saves_changes = has_failed && output.saves_changes;
        let is_replaced = async || self.is_of_earlier_namespace(&task.job, last_written).await.unwrap_or(false);
        let copy = self.copy_log(task.clone(), output);
        let Some(log) = unless_gone(SPACE_LIFETIME, is_replaced, copy).await else { return Ok(()) };
        if !saves_changes {
            return log;
        }
        match (log, self.save_changes(task).await) {
            (log, Ok(())) => log,
            (Ok(()), Err(why)) => Err(format!("its log is kept, but not the files that it has changed: {why}")),
            (Err(_), Err(why)) => Err(format!("neither its log nor the files that it has changed are kept: {why}")),
        }
    }

    async fn copy_log(&self, task: LaunchedTask, output: logs::Output) -> Result<(), String> {
        let store = self.store()?.clone();
        let copy = self.thread.run(|| async move { logs::copy(&store, &task, output).await });
        timeout(LOG_TIMEOUT, copy).await.map_err(|_| "the copy did not end in time")??.map_err(Failure::into_text)
    }

    /// Fails only if a later try may work. What no try can save is told in an Event.
    async fn save_changes(&self, task: LaunchedTask) -> Result<(), String> {
        let worker = self.worker()?;
        let Some(space) = self.space_of(&task.job).await? else { return Ok(()) };
        let LaunchedTask { job, label, .. } = task.clone();
        let created = space.created;
        let work = self.thread.run(|| async move { save::save_failed_task(&worker, &space, &task).await });
        let Some(saved) = self.while_namespace_lasts(&job, created, work).await else { return Ok(()) };
        let message = match saved? {
            Ok(None) => return Ok(()),
            Ok(Some(left_out)) => format!("some changed files of {} are not saved: {left_out}", label.title()),
            Err(Failure(StoreFailure::Store(why) | StoreFailure::Agent(why))) => return Err(why),
            Err(failure) => format!("the changed files of {} are not saved: {}", label.title(), failure.into_text()),
        };
        if label.index.is_none() || self.warned_array.replace(Some(job.uid.clone())).as_ref() != Some(&job.uid) {
            let notice = Notice { warning: true, reason: "ChangesNotSaved".into(), message: text::line(&message) };
            queue_event(&self.events, &GpuJob::kind(&()), job, notice);
        }
        Ok(())
    }

    /// Drops `work` once the namespace is gone or has another creation time. A failed read drops nothing.
    async fn while_namespace_lasts<T>(
        &self,
        job: &JobRef,
        created: Moment,
        work: impl Future<Output = T>,
    ) -> Option<T> {
        let has_gone =
            async || self.space_of(job).await.is_ok_and(|space| space.is_none_or(|space| space.created != created));
        unless_gone(SPACE_LIFETIME, has_gone, work).await
    }

    /// Whether the job's namespace has been deleted and its name reused. Such a task's files must not be stored, because
    /// the new namespace may read all that is written after its creation.
    async fn is_of_earlier_namespace(&self, job: &JobRef, last_written: Moment) -> Result<bool, ClusterError> {
        if clock::wall().since(last_written) < LATE_AFTER {
            return Ok(false);
        }
        let client = &self.controller.client;
        let created = namespaces::creation_time(client.clone(), &job.namespace).await?;
        if created.is_none_or(|created| created <= last_written) {
            return Ok(false);
        }
        // A job that still exists is in the current namespace. Times alone can mislead if the agent's clock is behind.
        let present = reads::job_if_any(client.clone(), &job.namespace, &job.name).await?;
        Ok(present.is_none_or(|present| present.job.uid != job.uid))
    }

    /// Gives `None` if the namespace does not exist.
    async fn space_of(&self, job: &JobRef) -> Result<Option<Space>, String> {
        let read = {
            let mut spaces = self.spaces.borrow_mut();
            spaces.retain(|_, read| read.started.elapsed() < SPACE_LIFETIME);
            let new_read = || Rc::new(SpaceRead { started: Instant::now(), result: OnceCell::new() });
            spaces.entry(job.uid.clone()).or_insert_with(new_read).clone()
        };
        let request = || self.limiter.run(Lane::Check, job.namespace.clone(), self.read_space(&job.namespace));
        read.result.get_or_init(request).await.clone()
    }

    async fn read_space(&self, namespace: &str) -> Result<Option<Space>, String> {
        let read = Box::pin(spaces::space_of(&self.controller.client, self.store()?, namespace));
        read.await.map_err(unreadable_namespace)
    }

    fn store(&self) -> Result<&'a Store, &'static str> {
        self.controller.store.as_ref().map(|clients| &clients.store).ok_or(NO_STORE)
    }

    fn worker(&self) -> Result<Arc<Worker>, &'static str> {
        self.worker.clone().ok_or(NO_STORE)
    }
}

fn unreadable_namespace(error: ClusterError) -> String {
    format!("its namespace cannot be read: {error}")
}
