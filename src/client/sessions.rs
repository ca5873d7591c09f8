//! Reaches into a running task through the gpujob server: to run a command there, or to connect to one of its ports.

use std::time::Duration;

use anyhow::{Context, bail};
use futures::stream::{SplitSink, SplitStream};
use futures::{SinkExt, StreamExt};
use tokio_tungstenite::tungstenite::Message;

use super::access::protocol::{PortTarget, SessionQuery};
use super::access::{AccessResult, ErrorKind};
use super::connect::{Kubernetes, NO_SERVER, ServerClient, WebSocket};
use super::events::Events;
use gpujob_core::model::session::Frame;

const START_POLL_PERIOD: Duration = Duration::from_millis(250);
/// The user is told of the wait only after this many polls, since status is often a moment behind the task.
const POLLS_BEFORE_NOTE: u32 = 4;

pub struct Sessions {
    server: ServerClient,
    job: String,
    events: Events,
}

pub struct ToTask(SplitSink<WebSocket, Message>);
pub struct FromTask(SplitStream<WebSocket>);

impl Sessions {
    pub async fn of_job(kubernetes: &Kubernetes, job: &str) -> anyhow::Result<Self> {
        kubernetes.refuse_service(job).await?;
        let server = ServerClient::find(kubernetes).await.context(NO_SERVER)?;
        Ok(Self { server, job: job.into(), events: kubernetes.events.clone() })
    }

    pub async fn exec(&self, query: &SessionQuery) -> AccessResult<(ToTask, FromTask)> {
        self.open(&self.server.job_uri(&self.job, "exec", query)).await
    }

    pub async fn connect(&self, query: &SessionQuery) -> AccessResult<(ToTask, FromTask)> {
        self.open(&self.server.job_uri(&self.job, "portforward", query)).await
    }

    pub async fn port_target(&self, query: &SessionQuery) -> AccessResult<PortTarget> {
        let uri = self.server.job_uri(&self.job, "portforward", query);
        self.when_started(async || self.server.get_json(&uri).await).await
    }

    async fn open(&self, uri: &str) -> AccessResult<(ToTask, FromTask)> {
        let (sender, receiver) = self.when_started(async || self.server.open_websocket(uri).await).await?.split();
        Ok((ToTask(sender), FromTask(receiver)))
    }

    /// Retries while the task is starting. That is safe, since the server answers `Starting` before it acts.
    async fn when_started<T>(&self, request: impl AsyncFn() -> AccessResult<T>) -> AccessResult<T> {
        let mut polls = 0;
        loop {
            match request().await {
                Err(error) if error.kind == ErrorKind::Starting => {
                    polls += 1;
                    if polls == POLLS_BEFORE_NOTE {
                        self.events.note(format!("{error}; waiting for it"));
                    }
                    tokio::time::sleep(START_POLL_PERIOD).await;
                }
                answer => return answer,
            }
        }
    }
}

impl ToTask {
    /// Returns false once the connection has ended. `FromTask` then says why.
    pub async fn send(&mut self, frame: Frame) -> bool {
        self.0.send(Message::Binary(frame.encode())).await.is_ok()
    }
}

impl FromTask {
    pub async fn receive(&mut self) -> anyhow::Result<Frame> {
        while let Some(Ok(message)) = self.0.next().await {
            let Message::Binary(bytes) = message else { continue };
            match Frame::decode(bytes) {
                Some(Frame::Failed(why)) => bail!(why),
                Some(frame) => return Ok(frame),
                None => {}
            }
        }
        bail!("the connection to the gpujob server was lost")
    }
}
