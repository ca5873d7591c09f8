//! Runs a command inside a task's container, in what Mesos calls a nested container session.

use std::collections::VecDeque;
use std::convert::Infallible;
use std::ops::RangeInclusive;
use std::os::unix::process::ExitStatusExt;
use std::process::ExitStatus;
use std::time::Duration;

use bytes::Bytes;
use futures::{Stream, StreamExt, future, stream};
use prost::Message;
use reqwest::{Body, Response, Url};

use super::containers::MAX_REPLY_BYTES;
use super::http::{Http, HttpError, in_time};
use super::protocol::resources::decode_custom_piece;
use super::protocol::task::ENTRANCE_LABEL;
use super::protocol::wire::{self, agent_call, process_io};
use gpujob_contract::recordio::{self, Decoder};
use gpujob_core::model::program::DEFAULT_USER;
use gpujob_core::model::session::{Frame, WindowSize};
use gpujob_core::model::task::SandboxAddress;

const TIMEOUT: Duration = Duration::from_secs(30);
/// An agent sends a heartbeat every 30 seconds.
const LONGEST_SILENCE: Duration = Duration::from_secs(100);
const MAX_RECORD_BYTES: usize = 16 << 20;
/// Limits the stderr that precedes the start mark. Mesos's launcher writes only a few lines.
const MAX_EARLY_BYTES: usize = 64 << 10;
/// Limits the stdout that precedes the start mark. Stdout has its own pipe, so it can overtake the mark on stderr.
const MAX_EARLY_FRAMES: usize = 256;
/// Blanked in a session, which inherits the executor's variables. The token would let a step start a container as root.
const EXECUTOR_TOKEN: &str = "MESOS_EXECUTOR_AUTHENTICATION_TOKEN";
const SIGNAL_BASE: i32 = 128;
/// Ctrl-D. A terminal does not echo it.
const END_OF_FILE: Bytes = Bytes::from_static(b"\x04");

pub struct RunningTask {
    http: Http,
    api: Url,
    container: wire::ContainerId,
    user: String,
    /// The path of the executor in the container. A task under Mesos's command executor has none.
    entrance: Option<String>,
    ports: Vec<RangeInclusive<u16>>,
}

pub struct Terminal {
    pub size: WindowSize,
    /// The value of `TERM`.
    pub kind: String,
}

/// The container of one command.
pub struct Nested {
    http: Http,
    api: Url,
    id: wire::ContainerId,
    terminal_size: Option<WindowSize>,
}

/// The command's output. Dropping this makes the agent end the command.
pub struct Output {
    response: Response,
    decoder: Decoder,
    /// Output that was read while waiting for the start mark, and has not been passed on yet.
    early: VecDeque<Frame>,
}

fn encode_size(size: WindowSize) -> wire::Terminal {
    wire::Terminal { size: wire::terminal::Size { rows: size.rows.into(), columns: size.columns.into() } }
}

impl RunningTask {
    /// Returns `None` if the agent does not run the task, or hides it from this caller.
    pub async fn find(http: &Http, api: Url, task: &SandboxAddress) -> Result<Option<Self>, HttpError> {
        let ask = async |kind: agent_call::Kind| {
            http.call_operator::<wire::AgentReply>(api.clone(), &kind.call(), TIMEOUT, MAX_REPLY_BYTES).await
        };
        let (tasks, containers) =
            tokio::try_join!(ask(agent_call::Kind::GetTasks), ask(agent_call::Kind::GetContainers))?;
        let is_it =
            |framework: &wire::Id, id: &wire::Id| framework.value == task.framework_id && task.task_id == *id.value;
        let launched =
            tasks.tasks.unwrap_or_default().launched.into_iter().find(|own| is_it(&own.framework_id, &own.id));
        let container =
            containers.containers.unwrap_or_default().containers.into_iter().find_map(|own| {
                if is_it(own.framework_id.as_ref()?, own.executor_id.as_ref()?) { own.id } else { None }
            });
        let (Some(launched), Some(container)) = (launched, container) else { return Ok(None) };
        let mut labels = launched.labels.unwrap_or_default().labels.into_iter();
        Ok(Some(Self {
            entrance: labels.find(|label| label.key == ENTRANCE_LABEL).and_then(|label| label.value),
            http: http.clone(),
            api,
            container,
            user: launched.user.unwrap_or(DEFAULT_USER.into()),
            ports: launched
                .resources
                .iter()
                .filter_map(decode_custom_piece)
                .flat_map(|piece| piece.port_ranges)
                .collect(),
        }))
    }

    pub fn has_port(&self, port: u16) -> bool {
        self.ports.iter().any(|range| range.contains(&port))
    }

    pub async fn start(self, argv: Vec<String>, terminal: Option<Terminal>) -> Result<(Nested, Output), HttpError> {
        let Self { http, api, container, user, entrance, .. } = self;
        let id =
            wire::ContainerId { value: format!("exec-{:032x}", fastrand::u128(..)), parent: Some(Box::new(container)) };
        let mut variables = vec![wire::Variable { name: EXECUTOR_TOKEN.into(), value: String::new() }];
        variables.extend(terminal.iter().map(|own| wire::Variable { name: "TERM".into(), value: own.kind.clone() }));
        let terminal_size = terminal.as_ref().map(|terminal| terminal.size);
        let mark = id.value.clone();
        let opener = match entrance {
            Some(executor) => vec![executor, "enter".into()],
            None => ["/bin/sh", "-c", include_str!("open_session.sh"), "gpujob"].map(String::from).into(),
        };
        let argv = [opener, vec![mark.clone()], argv].concat();
        let launch = agent_call::Launch {
            id: id.clone(),
            command: wire::Command {
                environment: wire::Environment { variables },
                program: argv.first().cloned(),
                // Name the user. Otherwise the command runs as the executor's user, which is root if the task runs an
                // entrypoint.
                user: Some(user),
                argv,
                ..Default::default()
            },
            container: wire::Container {
                kind: wire::container::Kind::Mesos.into(),
                terminal: terminal_size.map(encode_size),
                ..Default::default()
            },
        };
        let call = wire::AgentCall { launch: Some(launch), ..agent_call::Kind::LaunchNestedContainerSession.call() };
        let response = in_time(TIMEOUT, http.post(api.clone(), &call)?.send()).await?;
        let response = http.check_status(response).await?;
        let mut output = Output { response, decoder: Decoder::new(MAX_RECORD_BYTES), early: VecDeque::new() };
        // Send no terminal size before the start mark. A new size raises SIGWINCH, and Mesos's launcher exits on any
        // signal that comes before it has started its child.
        output.await_mark(mark.as_bytes(), terminal.is_some()).await?;
        Ok((Nested { http, api, id, terminal_size }, output))
    }
}

impl Output {
    /// Waits for the mark that the session's first program prints. Also returns if the command ends first; its output then says
    /// why.
    async fn await_mark(&mut self, mark: &[u8], has_terminal: bool) -> Result<(), HttpError> {
        let mut stderr = Vec::new();
        let mut mark_position = None;
        while mark_position.is_none()
            && let Some(frame) = self.receive().await?
        {
            match frame {
                Frame::ErrorOutput(bytes) => stderr.extend_from_slice(&bytes),
                Frame::Output(bytes) if has_terminal => stderr.extend_from_slice(&bytes),
                other => self.early.push_back(other),
            }
            mark_position = stderr.windows(mark.len()).position(|window| window == mark);
            if mark_position.is_none() && (stderr.len() > MAX_EARLY_BYTES || self.early.len() > MAX_EARLY_FRAMES) {
                return Err(HttpError::Malformed);
            }
        }
        if let Some(position) = mark_position {
            // Drop the stderr before the mark, which only lists the variables that Mesos's launcher overwrote.
            stderr.drain(..position + mark.len());
        }
        if !stderr.is_empty() {
            let frame = if has_terminal { Frame::Output } else { Frame::ErrorOutput };
            self.early.push_back(frame(stderr.into()));
        }
        Ok(())
    }

    pub async fn next(&mut self) -> Result<Option<Frame>, HttpError> {
        match self.early.pop_front() {
            Some(frame) => Ok(Some(frame)),
            None => self.receive().await,
        }
    }

    async fn receive(&mut self) -> Result<Option<Frame>, HttpError> {
        loop {
            while let Some(record) = self.decoder.pop().map_err(|_| HttpError::Malformed)? {
                let message = wire::ProcessIo::decode(record).map_err(|_| HttpError::Malformed)?;
                match message.data {
                    Some(data) if data.kind() == process_io::data::Kind::Stderr => {
                        return Ok(Some(Frame::ErrorOutput(data.data.into())));
                    }
                    Some(data) => return Ok(Some(Frame::Output(data.data.into()))),
                    None => {}
                }
            }
            match in_time(LONGEST_SILENCE, self.response.chunk()).await? {
                Some(chunk) => self.decoder.push(&chunk),
                None => return Ok(None),
            }
        }
    }
}

impl Nested {
    /// Sends input and terminal sizes to the command, until `frames` or the command ends.
    pub async fn send_input(&self, frames: impl Stream<Item = Frame> + Send + 'static) -> Result<(), HttpError> {
        use agent_call::input::Kind;
        let first = agent_call::Input { kind: Kind::ContainerId.into(), id: Some(self.id.clone()), io: None };
        // Send the size first, because the agent ignores the size in a launch. The end of file then lets
        // the session's first program go on.
        let opening = self.terminal_size.into_iter().flat_map(|size| [Frame::Resize(size), Frame::Input(END_OF_FILE)]);
        let rest = stream::iter(opening).chain(frames).filter_map(|frame| {
            future::ready(encode_input(frame).map(|io| agent_call::Input {
                kind: Kind::ProcessIo.into(),
                id: None,
                io: Some(io),
            }))
        });
        let records = stream::iter([first]).chain(rest).map(|input| {
            let call = wire::AgentCall { input: Some(input), ..agent_call::Kind::AttachContainerInput.call() };
            Ok::<_, Infallible>(recordio::encode(&call.encode_to_vec()))
        });
        let response = self.http.post_records(self.api.clone(), Body::wrap_stream(records))?.send().await?;
        self.http.check_status(response).await.map(drop)
    }

    /// Waits for the command to end. Gives `None` if the agent does not know its exit status.
    pub async fn exit_code(&self) -> Result<Option<u8>, HttpError> {
        let call = wire::AgentCall { wait: Some(self.as_argument()), ..agent_call::Kind::WaitContainer.call() };
        let reply: wire::AgentReply =
            self.http.call_operator(self.api.clone(), &call, TIMEOUT, MAX_REPLY_BYTES).await?;
        let status = reply.ending.and_then(|ending| ending.wait_status).map(ExitStatus::from_raw);
        Ok(status
            .and_then(|status| status.code().or(status.signal().map(|signal| SIGNAL_BASE + signal))?.try_into().ok()))
    }

    /// Removes what the agent keeps of an ended command, which includes a folder in the task's sandbox.
    pub async fn remove(&self) -> Result<(), HttpError> {
        let call = wire::AgentCall { remove: Some(self.as_argument()), ..agent_call::Kind::RemoveContainer.call() };
        self.http.call_operator(self.api.clone(), &call, TIMEOUT, MAX_REPLY_BYTES).await
    }

    fn as_argument(&self) -> agent_call::OneContainer {
        agent_call::OneContainer { id: self.id.clone() }
    }
}

fn encode_input(frame: Frame) -> Option<wire::ProcessIo> {
    use process_io::{Control, Data, Kind, control, data};
    match frame {
        Frame::Input(bytes) => {
            let data = Some(Data { kind: data::Kind::Stdin.into(), data: bytes.into() });
            Some(wire::ProcessIo { kind: Kind::Data.into(), data, control: None })
        }
        Frame::Resize(size) => {
            let control = Some(Control { kind: control::Kind::Terminal.into(), terminal: Some(encode_size(size)) });
            Some(wire::ProcessIo { kind: Kind::Control.into(), data: None, control })
        }
        Frame::Output(_) | Frame::ErrorOutput(_) | Frame::Exit(_) | Frame::Failed(_) => None,
    }
}
