//! Opens a command in a running task, or a connection to one of its ports.
//!
//! Status only names the task. The agent has the last word on the task's container, user and ports.

use std::collections::BTreeSet;
use std::time::Duration;

use bytes::BytesMut;
use futures::{FutureExt, future, stream};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpStream;
use tokio::sync::mpsc::{Receiver, Sender};
use tokio::time::timeout;

use super::context::{Access, JobName, agent_has_left, master_problem, status_of};
use super::error::{AccessError, AccessResult, ErrorKind};
use super::protocol::{PortTarget, SessionQuery};
use gpujob_core::api::{JobStatus, Reason, StepStatus, TaskRecord, TaskState};
use gpujob_core::model::ids::host_and_port;
use gpujob_core::model::objects::JobObject;
use gpujob_core::model::session::{Frame, WindowSize};
use gpujob_edges::mesos::exec::{Nested, Output, RunningTask, Terminal};
use gpujob_edges::mesos::http::HttpError;
use gpujob_edges::mesos::sandbox::agent_api;

const CONNECT_TIMEOUT: Duration = Duration::from_secs(10);
const END_AFTER_INPUT: Duration = Duration::from_secs(5);
const READ_BYTES: usize = 32 << 10;

pub enum Session {
    Command(Box<(Nested, Output)>),
    Connection(TcpStream),
}

impl Access {
    pub async fn exec(&self, job: &JobName, query: &SessionQuery) -> AccessResult<Session> {
        let command: Vec<String> =
            query.command.as_deref().and_then(|json| serde_json::from_str(json).ok()).unwrap_or_default();
        if command.is_empty() || command.iter().chain(&query.term).any(|word| word.contains('\0')) {
            return Err(ErrorKind::Invalid.error("command must be a JSON list of a program and its arguments"));
        }
        let job = self.existing_job(job).await?;
        let (record, task) = self.running_task(&job, query).await?;
        let size = WindowSize { rows: query.rows, columns: query.columns };
        let terminal = query.term.clone().map(|kind| Terminal { size, kind });
        let started = task.start(command, terminal).await.map_err(|error| match error {
            _ if error.is_forbidden() => ErrorKind::Failed.error(format!(
                "the agent on {} does not let the server start commands; see its ACLs for nested container sessions",
                record.host
            )),
            other => ErrorKind::Failed.error(format!("the agent on {} cannot start the command: {other}", record.host)),
        });
        Ok(Session::Command(Box::new(started?)))
    }

    pub async fn port_target(&self, job: &JobName, query: &SessionQuery) -> AccessResult<PortTarget> {
        let name =
            query.port.as_deref().ok_or_else(|| ErrorKind::Invalid.error("port must name one of the step's ports"))?;
        let job = self.existing_job(job).await?;
        let (record, task) = self.running_task(&job, query).await?;
        let port = record.ports().find(|(own, port)| *own == name && task.has_port(*port)).map(|(_, port)| port);
        let port =
            port.ok_or_else(|| ErrorKind::Refused.error("the job's status names a port that its task does not hold"))?;
        let agent = self.directory()?.agent(&record.agent_id).await.map_err(master_problem)?;
        Ok(PortTarget { task: (&record).into(), host: agent.ok_or_else(agent_has_left)?.host, port })
    }

    pub async fn connect(&self, job: &JobName, query: &SessionQuery) -> AccessResult<Session> {
        let PortTarget { task, host, port } = self.port_target(job, query).await?;
        let connected = timeout(CONNECT_TIMEOUT, TcpStream::connect((host.as_str(), port))).await;
        let connection = connected.map_err(std::io::Error::from).flatten().map_err(|error| {
            ErrorKind::Unreachable.error(format!(
                "{} takes no connection at {}: {error}; it has to listen there, and not only on 127.0.0.1",
                task.title(),
                host_and_port(&host, port)
            ))
        })?;
        connection.set_nodelay(true).ok();
        Ok(Session::Connection(connection))
    }

    async fn running_task(&self, job: &JobObject, query: &SessionQuery) -> AccessResult<(TaskRecord, RunningTask)> {
        let (name, status) = (&job.job.name, status_of(job)?);
        let record = choose_task(status, query).map_err(|problem| {
            if is_starting(status, query) {
                ErrorKind::Starting.error(format!("the task of {name} is starting"))
            } else {
                ErrorKind::NotFound.error(format!("{name} {problem}"))
            }
        })?;
        let address = self.sandbox_of(job, record).await?.agent_address;
        let find = async {
            RunningTask::find(
                &self.settings.agent_http,
                agent_api(self.settings.agent_scheme, &address)?,
                &record.into(),
            )
            .await
        };
        let task = find.await.map_err(|error| AccessError::of_agent(&address, &error))?.ok_or_else(|| {
            ErrorKind::NotFound
                .error(format!("the agent at {address} does not run that task any more, or its ACLs hide it"))
        })?;
        Ok((record.clone(), task))
    }
}

/// Whether a task that matches the query is about to run, and no such task runs yet.
fn is_starting(status: &JobStatus, query: &SessionQuery) -> bool {
    let is_wanted_step = |step: &&StepStatus| query.step.as_ref().is_none_or(|name| *name == step.name);
    let mut is_starting = false;
    for step in status.steps.iter().filter(is_wanted_step) {
        // Queued counts, since a step is briefly queued after its workspace has been prepared.
        is_starting |= step.has_reason(&[Reason::Queued]);
        for task in &step.tasks {
            let is_wanted = query.index.is_none() || task.index == query.index;
            match task.state {
                TaskState::Launching | TaskState::Running if task.is_preparation() => is_starting = true,
                TaskState::Launching if is_wanted => is_starting = true,
                TaskState::Running if is_wanted => return false,
                _ => {}
            }
        }
    }
    is_starting
}

/// The error is worded to follow the job's name.
fn choose_task<'a>(status: &'a JobStatus, query: &SessionQuery) -> Result<&'a TaskRecord, String> {
    let attached = status.steps.iter().flat_map(|step| &step.tasks);
    let mut tasks: Vec<&TaskRecord> =
        attached.filter(|task| task.state == TaskState::Running && !task.is_preparation()).collect();
    if tasks.is_empty() {
        return Err(format!("has no running task: {}", status.message.as_deref().unwrap_or("it has not started")));
    }
    let listed = |names: BTreeSet<&str>| Vec::from_iter(names).join(", ");
    let steps_of = |tasks: &[&'a TaskRecord]| tasks.iter().map(|task| task.step.as_str()).collect::<BTreeSet<_>>();
    if let Some(step) = &query.step {
        let running = steps_of(&tasks);
        tasks.retain(|task| task.step == *step);
        if tasks.is_empty() {
            return Err(format!("has no running step {step}; it runs {}", listed(running)));
        }
    }
    if let Some(index) = query.index {
        tasks.retain(|task| task.index == Some(index));
        if tasks.is_empty() {
            return Err(format!("has no running task with the index {index}"));
        }
    }
    if let Some(port) = &query.port {
        let declared: BTreeSet<&str> = tasks.iter().flat_map(|task| task.ports()).map(|(name, _)| name).collect();
        tasks.retain(|task| task.ports().any(|(name, _)| name == port));
        if tasks.is_empty() {
            let fix = if declared.is_empty() {
                "add that name to the step's ports".into()
            } else {
                format!("it has {}", listed(declared))
            };
            return Err(format!("has no running task with a port named {port}; {fix}"));
        }
    }
    if steps_of(&tasks).len() > 1 {
        return Err(format!("runs several steps; choose one of {} with --step", listed(steps_of(&tasks))));
    }
    tasks.into_iter().min_by_key(|task| task.index).ok_or_else(String::new)
}

impl Session {
    /// Relays frames until the task's side has ended, or `to_user` is closed.
    pub async fn run(self, from_user: Receiver<Frame>, to_user: Sender<Frame>) {
        match self {
            Self::Command(command) => {
                let (nested, output) = *command;
                let last = relay_command(&nested, output, from_user, &to_user).await;
                to_user
                    .send(last.unwrap_or_else(|error| Frame::Failed(format!("the agent has failed: {error}"))))
                    .await
                    .ok();
                drop(to_user);
                // Only an ended command's container can be removed. Leftovers go with the task's sandbox.
                nested.exit_code().await.ok();
                nested.remove().await.ok();
            }
            Self::Connection(connection) => {
                if let Err(error) = relay_connection(connection, from_user, &to_user).await {
                    to_user.send(Frame::Failed(error.to_string())).await.ok();
                }
            }
        }
    }
}

/// Returns the last frame for the user.
async fn relay_command(
    nested: &Nested,
    mut output: Output,
    mut from_user: Receiver<Frame>,
    to_user: &Sender<Frame>,
) -> Result<Frame, HttpError> {
    let feed = async {
        let sent = nested.send_input(stream::poll_fn(move |context| from_user.poll_recv(context))).await;
        // Failed input is an error only if the command keeps running, since it would wait for more in vain.
        if let Err(error) = sent
            && timeout(END_AFTER_INPUT, nested.exit_code()).await.is_err()
        {
            return Ok(Frame::Failed(input_failure(&error)));
        }
        future::pending().await
    };
    let pass_output = async {
        while let Some(frame) = output.next().await? {
            to_user.send(frame).await.ok();
        }
        Ok(nested.exit_code().await?.map_or(Frame::Failed("the command was ended with its task".into()), Frame::Exit))
    };
    tokio::select! {
        last = pass_output => last,
        last = feed => last,
        () = to_user.closed() => Ok(Frame::Failed("the user has left".into())),
    }
}

fn input_failure(error: &HttpError) -> String {
    if error.is_forbidden() {
        "the agent does not let the server pass input on; see its ACLs for attaching container input".into()
    } else {
        format!("the agent takes no more input for the command: {error}")
    }
}

async fn relay_connection(
    mut connection: TcpStream,
    mut from_user: Receiver<Frame>,
    to_user: &Sender<Frame>,
) -> std::io::Result<()> {
    let (mut reader, mut writer) = connection.split();
    let feed = async {
        while let Some(frame) = from_user.recv().await {
            match frame {
                Frame::Input(bytes) if bytes.is_empty() => break,
                Frame::Input(bytes) => writer.write_all(&bytes).await?,
                _ => {}
            }
        }
        writer.shutdown().await
    };
    let pass_output = async {
        loop {
            let mut buffer = BytesMut::with_capacity(READ_BYTES);
            let count = reader.read_buf(&mut buffer).await?;
            if to_user.send(Frame::Output(buffer.freeze())).await.is_err() || count == 0 {
                return std::io::Result::Ok(());
            }
        }
    };
    // A failure to send is ignored, so that what the task has answered still arrives.
    let feed = feed.map(|_: std::io::Result<()>| Ok(()));
    tokio::select! {
        ended = async { tokio::try_join!(feed, pass_output) } => ended.map(drop),
        () = to_user.closed() => Ok(()),
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn only_a_task_that_is_about_to_run_is_waited_for() {
        let task = |index: u32, state: &str| json!({"attempt": 1, "index": index, "state": state});
        for (reason, tasks, index, expected) in [
            ("Starting", json!([task(0, "Launching")]), None, true),
            ("Starting", json!([{"attempt": 0, "state": "Running"}]), Some(3), true),
            ("Queued", json!([]), None, true),
            ("Running", json!([task(0, "Running"), task(1, "Launching")]), Some(1), true),
            ("Running", json!([task(0, "Running"), task(1, "Launching")]), Some(2), false),
            ("Running", json!([task(0, "Running"), task(1, "Launching")]), None, false),
            ("ClusterBusy", json!([]), None, false),
            ("Completed", json!([task(0, "Ended")]), None, false),
        ] {
            let status = json!({"steps": [{"name": "a", "reason": reason, "tasks": tasks}]});
            let query = SessionQuery { index, ..SessionQuery::default() };
            assert_eq!(is_starting(&serde_json::from_value(status.clone()).unwrap(), &query), expected, "{status}");
        }
    }
}
