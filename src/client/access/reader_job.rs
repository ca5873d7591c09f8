//! The small job that reads a workspace. `gpujob_contract::reader` says what the job leaves in its sandbox.
//!
//! A reader has a TTL, and a deadline that is extended only while somebody asks about the reader. So the controller
//! removes the reader even if the command and the server both die.

use std::sync::Arc;
use std::time::Duration;

use futures::TryStreamExt;
use kube::CustomResourceExt;
use kube::api::DynamicObject;
use serde_json::json;

use super::context::{Access, JobName, status_of};
use super::error::{AccessResult, ErrorKind, explain, too_many_entries};
use super::protocol::{FilesQuery, Listing};
use gpujob_contract::reader::{ANSWER_FILE, Answer, COMMAND, LIST_MODE, MAX_ANSWER_BYTES, OPEN_MODE};
use gpujob_contract::sandbox::EXECUTOR_COMMAND;
use gpujob_core::api::{GpuJob, GpuJobSpec};
use gpujob_core::inspect::files::{Entry, MAX_ENTRIES};
use gpujob_core::model::ids::READER_PREFIX;
use gpujob_core::model::objects::JobObject;
use gpujob_core::model::text;
use gpujob_core::model::time::Moment;
use gpujob_edges::kubernetes::{ClusterError, apply, own_jobs};
use gpujob_edges::mesos::sandbox::{PlainFile, Sandbox};

const LABEL: &str = "gpujob.dev/reader";
const STEP: &str = "read";
/// A reader ends one to two times this long after the last request about it.
const IDLE_TIME: Duration = Duration::from_secs(150);
/// Per namespace. Readers jump the queue, so without a limit one namespace could fill the cluster.
const MAX_READERS: usize = 10;

pub struct RunFolders<'a> {
    /// The workspace's path, as status has it.
    pub present: &'a str,
    /// The name of the earlier run's folder that is to be read instead.
    pub earlier: Option<String>,
}

pub fn new_id() -> String {
    format!("{:012x}", fastrand::u64(..) >> 16)
}

fn reader_name(job: &JobName, id: &str) -> AccessResult<JobName> {
    if id.len() != 12 || !id.bytes().all(|byte| matches!(byte, b'0'..=b'9' | b'a'..=b'f')) {
        return Err(ErrorKind::Invalid.error("reader must be 12 lower-case hexadecimal digits"));
    }
    Ok(JobName { namespace: job.namespace.clone(), name: format!("{READER_PREFIX}{id}") })
}

/// The reader has the user and placement rules of the job's first step, since that user owns the workspace.
fn manifest(name: &str, job_name: &str, spec: &GpuJobSpec, arguments: &[&str]) -> DynamicObject {
    let defaults = spec.defaults.clone().unwrap_or_default();
    let first = spec.steps.first().map(|step| step.settings.clone()).unwrap_or_default();
    let spec = json!({
        "workspace": {"from": job_name},
        "priority": 1_000_000_000,
        // Only a preemptible job may use a reserved agent without waiting, perhaps for days.
        "preemptible": true,
        "activeDeadlineSeconds": 2 * IDLE_TIME.as_secs(),
        "ttlSecondsAfterFinished": 10,
        "defaults": {
            "runAsUser": defaults.run_as_user,
            "agentSelector": defaults.agent_selector,
            "constraints": defaults.constraints,
        },
        "steps": [{
            "name": STEP,
            "command": [EXECUTOR_COMMAND, COMMAND],
            "args": arguments,
            "resources": {"cpu": "100m", "memory": "128Mi"},
            "terminationGracePeriodSeconds": 120,
            "runAsUser": first.run_as_user,
            "agentSelector": first.agent_selector,
            "constraints": first.constraints,
        }],
    });
    let mut object = DynamicObject::new(name, &GpuJob::api_resource()).data(json!({"spec": spec}));
    object.metadata.labels = Some([(LABEL.into(), "true".into())].into());
    object
}

fn is_reader_of(reader: &JobObject, job: &JobName) -> bool {
    reader.spec.as_ref().is_ok_and(|spec| {
        spec.workspace.as_ref().is_some_and(|workspace| workspace.from.as_ref() == Some(&job.name))
            && spec.steps.first().is_some_and(|step| step.name == STEP)
    })
}

impl Access {
    /// Also extends the reader's deadline.
    pub(super) async fn reader(
        &self,
        job: &JobName,
        id: &str,
        may_be_old: bool,
    ) -> AccessResult<Option<Arc<JobObject>>> {
        let name = reader_name(job, id)?;
        let reader = if may_be_old { self.recent_job(&name).await? } else { self.current_job(&name).await? };
        let Some(reader) = reader else { return Ok(None) };
        if !is_reader_of(&reader, job) {
            return Err(ErrorKind::Refused.error(format!("{} does not read {}", name.name, job.name)));
        }
        self.extend_deadline(&reader).await?;
        Ok(Some(reader))
    }

    /// A reader that never gets a task is left to fail at its deadline.
    async fn extend_deadline(&self, reader: &JobObject) -> AccessResult<()> {
        let status = status_of(reader)?;
        let (Ok(spec), Some(start), Some(_)) = (&reader.spec, &status.start_time, status.live_tasks().next()) else {
            return Ok(());
        };
        let needed = gpujob_edges::clock::wall().since(Moment::from(start)) + IDLE_TIME;
        if u64::from(spec.active_deadline_seconds.unwrap_or(0)) < needed.as_secs() {
            let deadline = json!({"activeDeadlineSeconds": (needed + IDLE_TIME).as_secs()});
            apply::amend_spec(self.settings.client.clone(), &reader.job, deadline).await?;
        }
        Ok(())
    }

    /// Returns false if the namespace has too many readers already.
    pub(super) async fn start_reader(
        &self,
        job: &JobName,
        spec: &GpuJobSpec,
        folders: &RunFolders<'_>,
        id: &str,
        query: &FilesQuery,
    ) -> AccessResult<bool> {
        let client = &self.settings.client;
        if own_jobs::count_with_label(client.clone(), &job.namespace, LABEL).await? >= MAX_READERS {
            return Ok(false);
        }
        let mode = if query.is_open() { OPEN_MODE } else { LIST_MODE };
        let mut arguments = vec![mode, &query.path, folders.present];
        arguments.extend(folders.earlier.as_deref());
        let manifest = manifest(&reader_name(job, id)?.name, &job.name, spec, &arguments);
        match own_jobs::create(client.clone(), &job.namespace, &manifest, false).await {
            Ok(_) | Err(ClusterError::Refused { code: 409, .. }) => Ok(true),
            Err(error) => Err(error.into()),
        }
    }

    /// A failure is ignored, since the reader ends at its deadline anyway.
    pub(super) async fn stop_reader(&self, reader: &JobObject) {
        own_jobs::delete(self.settings.client.clone(), &reader.job).await.ok();
    }

    /// Gives `None` while the reader has no task.
    pub(super) async fn sandbox_of_reader(&self, reader: &JobObject) -> AccessResult<Option<Sandbox>> {
        let status = status_of(reader)?;
        if reader.has_ended() || reader.deleted.is_some() {
            let why = status.message.as_deref().unwrap_or_default();
            return Err(ErrorKind::Failed.error(format!("the job that reads the workspace has ended: {why}")));
        }
        match status.live_tasks().next() {
            Some(task) => self.sandbox_of(reader, task).await.map(Some),
            None => Ok(None),
        }
    }
}

/// Gives `None` until the reader has answered.
pub async fn read_answer(sandbox: &Sandbox) -> AccessResult<Option<Listing>> {
    let files = sandbox.plain_files("", &[ANSWER_FILE]).await.map_err(explain(sandbox))?;
    match files.first() {
        Some(file) => parse(&read_whole(sandbox, file).await?).map(Some),
        None => Ok(None),
    }
}

async fn read_whole(sandbox: &Sandbox, file: &PlainFile) -> AccessResult<Vec<u8>> {
    let first = file.read(0).await.map_err(explain(sandbox))?;
    if first.file_size == first.bytes.len() as u64 {
        return Ok(first.bytes.into());
    }
    if first.file_size > MAX_ANSWER_BYTES as u64 {
        return Err(too_many_entries());
    }
    file.read_range(0..first.file_size).map_ok(Vec::from).try_concat().await.map_err(explain(sandbox))
}

fn parse(answer: &[u8]) -> AccessResult<Listing> {
    let answer = serde_json::from_slice(answer).map_err(|_| {
        ErrorKind::Failed.error("the reader's answer has another format; use the gpujob of the controller's version")
    })?;
    match answer {
        Answer::Listed { entries, problems } if entries.len() <= MAX_ENTRIES => {
            let mut listing = Listing::default();
            for entry in entries {
                if let Some(offset) = entry.pack_offset {
                    listing.pack_offsets.insert(listing.entries.len(), offset);
                }
                let described = Entry::new(entry.path, entry.mode, entry.size, entry.modified);
                listing.entries.push(Entry { target: entry.target, ..described });
            }
            problems.into_iter().for_each(|problem| listing.add_problem(problem));
            Ok(listing)
        }
        Answer::Listed { .. } | Answer::TooManyEntries => Err(too_many_entries()),
        Answer::Missing => Err(ErrorKind::NotFound.error("there is no such file or folder")),
        Answer::Outside => Err(ErrorKind::Refused.error("it is, or is behind, a link that leaves the workspace")),
        Answer::NoRoom => Err(ErrorKind::TooLarge.error(
            "the agent has to make a copy first, which would take over half of its free disk; copy less at once",
        )),
        Answer::Failed { why } => Err(ErrorKind::Failed.error(format!("it cannot be read: {}", text::line(&why)))),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_answer_becomes_a_listing_or_an_error_of_its_kind() {
        let link = json!({"path": "last", "mode": 0o120_777, "size": 1, "modified": 2, "target": "a"});
        let answer = json!({"Listed": {"entries": [link], "problems": ["no\nway"]}});
        let listing = parse(answer.to_string().as_bytes()).ok().unwrap();
        assert!(listing.entries[0].is_link_within());
        assert_eq!(listing.problems, ["no way"]);

        for (answer, kind) in [
            (r#""Missing""#, ErrorKind::NotFound),
            (r#""Outside""#, ErrorKind::Refused),
            (r#""NoRoom""#, ErrorKind::TooLarge),
            (r#""TooManyEntries""#, ErrorKind::TooLarge),
            ("ok\n", ErrorKind::Failed),
        ] {
            assert_eq!(parse(answer.as_bytes()).err().map(|error| error.kind), Some(kind));
        }
    }
}
