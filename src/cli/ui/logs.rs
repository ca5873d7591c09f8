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
use gpujob_client::access::JobName;
use gpujob_client::access::protocol::{LogQuery, TaskList};
use gpujob_client::logs::{Form, JobOutput, Outcome, Output, Selection, Streams, TaskOutput};
use gpujob_contract::log::Stream;
use gpujob_core::inspect::screen::{LogLines, Screen};
use gpujob_core::model::ids::{JobUid, TaskId};
use gpujob_core::model::task::TaskLabel;

const POLL_PERIOD: Duration = Duration::from_millis(500);
const RETRY_PAUSE: Duration = Duration::from_secs(2);

#[derive(Deserialize)]
pub struct Wanted {
    uid: JobUid,
    step: String,
    index: Option<u32>,
    /// Without a launch, the latest task of the step and the index is shown.
    launch: Option<u64>,
    #[serde(default)]
    stream: Streams,
}

#[derive(Default, Serialize)]
#[cfg_attr(test, derive(schemars::JsonSchema))]
#[serde(rename_all = "camelCase")]
pub struct LogReport {
    task: Option<ShownTask>,
    lines: Option<LogLines>,
    problem: Option<Problem>,
    /// Another report will follow.
    is_live: bool,
    /// Both streams are wanted, but the task runs its image's entrypoint, and so has no file with both.
    lacks_stderr: bool,
}

#[derive(Serialize)]
#[cfg_attr(test, derive(schemars::JsonSchema))]
struct ShownTask {
    attempt: u32,
    launch: u64,
    host: String,
}

struct LogView {
    dashboard: Arc<Dashboard>,
    job: JobName,
    wanted: Wanted,
    /// `None` until the task has been found.
    output: Option<TaskOutput>,
    screen: Screen,
}

pub async fn follow(
    State(dashboard): State<Arc<Dashboard>>,
    JobPath(job): JobPath,
    Query(wanted): Query<Wanted>,
    upgrade: WebSocketUpgrade,
) -> Response {
    let view = LogView { dashboard, job, wanted, output: None, screen: Screen::default() };
    upgrade.on_upgrade(async |socket| {
        let (sender, receiver) = socket.split();
        tokio::select! {
            () = view.run(sender) => {}
            _ = receiver.count() => {}
        }
    })
}

impl LogView {
    async fn run(mut self, mut socket: SplitSink<WebSocket, Message>) {
        loop {
            let mut report = LogReport { is_live: true, ..LogReport::default() };
            report.problem = self.read_more(&mut report).await.err();
            let Ok(json) = serde_json::to_string(&report) else { return };
            if socket.send(json.into()).await.is_err() || !report.is_live {
                socket.close().await.ok();
                return;
            }
            sleep(if report.problem.is_some() { RETRY_PAUSE } else { POLL_PERIOD }).await;
        }
    }

    async fn read_more(&mut self, report: &mut LogReport) -> Result<(), Problem> {
        let output = match &mut self.output {
            Some(output) => output,
            none => none.insert(find_task(&self.dashboard, &self.job, &self.wanted).await?),
        };
        let TaskLabel { step, attempt, launch, host, .. } = output.label().clone();
        report.task = Some(ShownTask { attempt, launch, host });
        let job = self.dashboard.job(&self.job).await?;
        let id = TaskId::new(&self.wanted.uid, &step, launch);
        let record = job.status.as_ref().ok().and_then(|status| status.live_task(&id));
        let mut has_drawn = false;
        let draw = |piece: Output| {
            match piece {
                Output::Bytes(bytes) => self.screen.push(Stream::Stdout, bytes),
                Output::StderrBytes(bytes) => self.screen.push(Stream::Stderr, bytes),
                Output::Gap => self.screen.skip(),
                _ => {}
            }
            has_drawn = true;
            Ok(())
        };
        let outcome = output.read(record, true, draw).await?;
        report.lines = has_drawn.then(|| self.screen.take_update());
        report.lacks_stderr = output.lacks_stderr();
        match outcome {
            Outcome::More => {}
            Outcome::Done | Outcome::Incomplete(_) => report.is_live = false,
            Outcome::Failed(error) => return Err(error.into()),
        }
        Ok(())
    }
}

async fn find_task(dashboard: &Dashboard, job: &JobName, wanted: &Wanted) -> Result<TaskOutput, Problem> {
    let job = JobOutput {
        gateway: dashboard.gateway(&job.namespace).await?,
        name: job.name.clone(),
        uid: wanted.uid.clone(),
    };
    let Wanted { index, launch, .. } = *wanted;
    let selection = Selection { step: Some(wanted.step.clone()), index, attempt: None, launch };
    let TaskList { mut tasks, problems, .. } = job.search(LogQuery { index, ..selection.query() }).await?;
    // Do not show the task that prepares the workspace in place of an index that has not started.
    tasks.retain(|task| launch.is_some() || task.label.index == index);
    let task = selection.pick(tasks, None).pop().ok_or_else(|| {
        let why = problems.first().map_or("it has not started, or nothing remembers it", String::as_str);
        ProblemKind::Failed.because(format!("there is no output of that task: {why}"))
    })?;
    Ok(TaskOutput::new(&job, task, Form::Latest(wanted.stream), false, None))
}
