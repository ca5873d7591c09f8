//! Follows one task's output, and sends it over a WebSocket as lines that are ready to draw.

use std::sync::Arc;
use std::time::Duration;

use axum::extract::ws::{Message, WebSocket, WebSocketUpgrade};
use axum::extract::{Query, State};
use axum::response::Response;
use futures::stream::SplitSink;
use futures::{SinkExt, StreamExt};
use serde::{Deserialize, Serialize};
use tokio::time::sleep;

use super::dashboard::{Dashboard, JobPath};
use super::problem::{Problem, ProblemKind};
use gpujob_client::access::protocol::{FoundTask, LogPiece, LogQuery, MAX_LOG_READ_BYTES};
use gpujob_client::access::{AccessError, ErrorKind, JobName};
use gpujob_core::inspect::screen::{Screen, Update};
use gpujob_core::model::ids::task_id;
use gpujob_core::model::sandbox::{MESOS_STDERR, MESOS_STDOUT, OWN_BOTH, OWN_STDERR};
use gpujob_core::model::task::TaskLabel;

const POLL_PERIOD: Duration = Duration::from_millis(500);
const RETRY_PAUSE: Duration = Duration::from_secs(2);

#[derive(Deserialize)]
pub struct Wanted {
    uid: String,
    step: String,
    index: Option<u32>,
    /// It defaults to the latest of the step and the index.
    launch: Option<u64>,
    #[serde(default)]
    stream: Stream,
}

#[derive(Clone, Copy, Default, Deserialize)]
#[serde(rename_all = "lowercase")]
enum Stream {
    #[default]
    Both,
    Stdout,
    Stderr,
    /// Mesos's own stderr has the step's too, and says why a task did not start.
    Mesos,
}

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
struct Report {
    task: Option<TaskLabel>,
    lines: Option<Update>,
    problem: Option<Problem>,
    /// More may follow.
    is_live: bool,
    /// Both streams are wanted, but the task has no wrapper that would put them in one file.
    lacks_stderr: bool,
}

struct Follower {
    dashboard: Arc<Dashboard>,
    job: JobName,
    wanted: Wanted,
    task: Option<FoundTask>,
    /// It is settled once there is output, since only that shows whether the task has the wrapper.
    file: Option<&'static str>,
    offset: u64,
    screen: Screen,
}

pub async fn follow(
    State(dashboard): State<Arc<Dashboard>>,
    JobPath(job): JobPath,
    Query(wanted): Query<Wanted>,
    upgrade: WebSocketUpgrade,
) -> Response {
    let follower = Follower { dashboard, job, wanted, task: None, file: None, offset: 0, screen: Screen::default() };
    upgrade.on_upgrade(async |socket| {
        let (sender, receiver) = socket.split();
        tokio::select! {
            () = follower.run(sender) => {}
            _ = receiver.count() => {}
        }
    })
}

impl Follower {
    async fn run(mut self, mut socket: SplitSink<WebSocket, Message>) {
        loop {
            let report = self.read_more().await.unwrap_or_else(|problem| Report {
                task: self.task.as_ref().map(|task| task.label.clone()),
                lines: None,
                problem: Some(problem),
                is_live: true,
                lacks_stderr: false,
            });
            let Ok(json) = serde_json::to_string(&report) else { return };
            if socket.send(json.into()).await.is_err() || !report.is_live {
                socket.close().await.ok();
                return;
            }
            sleep(if report.problem.is_some() { RETRY_PAUSE } else { POLL_PERIOD }).await;
        }
    }

    async fn read_more(&mut self) -> Result<Report, Problem> {
        let task = match self.task.clone() {
            Some(task) => task,
            None => self.find_task().await?,
        };
        self.task = Some(task.clone());
        // Status is read first, so that the last read of the output comes after the task's last write.
        let job = self.dashboard.job(&self.job).await?;
        let id = task_id(&self.wanted.uid, &task.label.step, task.label.launch);
        let live = job.status.as_ref().ok().and_then(|status| status.live_task(&id));
        let has_more = match self.draw_new_output(&task).await {
            Err(error) if error.kind == ErrorKind::NotFound && live.is_some() => false,
            other => other?,
        };
        Ok(Report {
            task: Some(task.label),
            lines: has_more.then(|| self.screen.take_update()),
            problem: None,
            // A read can end early, so only one that finds nothing shows that there is no more.
            is_live: live.is_some() || has_more,
            lacks_stderr: matches!(self.wanted.stream, Stream::Both) && self.file == Some(MESOS_STDOUT),
        })
    }

    async fn find_task(&self) -> Result<FoundTask, Problem> {
        let Wanted { uid, step, index, launch, .. } = &self.wanted;
        let query = LogQuery { uid: Some(uid.clone()), step: Some(step.clone()), index: *index, ..LogQuery::default() };
        let listed = self.dashboard.gateway(&self.job.namespace).await?.tasks(&self.job.name, &query).await?;
        // The list also has the task that prepared the workspace, which has no index.
        let is_wanted = |task: &FoundTask| match launch {
            Some(launch) => task.label.launch == *launch,
            None => task.label.index == *index,
        };
        listed.tasks.into_iter().rfind(is_wanted).ok_or_else(|| {
            let why = listed.problems.first().map_or("it has not started, or nothing remembers it", String::as_str);
            ProblemKind::Failed.because(format!("there is no output of that task: {why}"))
        })
    }

    /// Returns whether there was any. If there is more than one read gives, it skips to the end.
    async fn draw_new_output(&mut self, task: &FoundTask) -> Result<bool, AccessError> {
        if self.file.is_none() {
            self.file = self.choose_file(task).await?;
        }
        let Some(file) = self.file else { return Ok(false) };
        let size = self.read(task, file, self.offset, 0).await?.file_size;
        if size == self.offset {
            return Ok(false);
        }
        // A file that has shrunk has been rotated by the agent.
        let unread_from = if size < self.offset { 0 } else { self.offset };
        let start = unread_from.max(size.saturating_sub(MAX_LOG_READ_BYTES));
        let piece = self.read(task, file, start, size - start).await?;
        if piece.start != self.offset {
            self.screen.skip();
        }
        self.screen.push(&piece.bytes);
        self.offset = piece.start.saturating_add(piece.bytes.len() as u64);
        Ok(!piece.bytes.is_empty())
    }

    /// The wrapper creates its file before it passes on any output, so output without that file means no wrapper.
    async fn choose_file(&self, task: &FoundTask) -> Result<Option<&'static str>, AccessError> {
        let (of_wrapper, of_mesos) = match self.wanted.stream {
            Stream::Stdout => return Ok(Some(MESOS_STDOUT)),
            Stream::Mesos => return Ok(Some(MESOS_STDERR)),
            Stream::Both => (OWN_BOTH, MESOS_STDOUT),
            Stream::Stderr => (OWN_STDERR, MESOS_STDERR),
        };
        let has_output = self.read(task, MESOS_STDOUT, 0, 0).await?.file_size > 0;
        match self.read(task, of_wrapper, 0, 0).await {
            Ok(_) => Ok(Some(of_wrapper)),
            Err(error) if error.kind == ErrorKind::NotFound => Ok(has_output.then_some(of_mesos)),
            Err(error) => Err(error),
        }
    }

    async fn read(&self, task: &FoundTask, file: &str, offset: u64, length: u64) -> Result<LogPiece, AccessError> {
        let uid = Some(self.wanted.uid.clone());
        let query = LogQuery { uid, file: Some(file.into()), offset, length: Some(length), ..LogQuery::default() };
        self.dashboard.gateway(&self.job.namespace).await?.read_log(&self.job.name, task, query).await
    }
}
