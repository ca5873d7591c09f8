//! The commands that reach into a running task: `exec` and `port-forward`.

pub mod exec;
pub mod port_forward;
mod terminal;

use std::time::Duration;

use anyhow::{Context, bail};
use clap::Args;
use futures::stream::{SplitSink, SplitStream};
use futures::{SinkExt, StreamExt};
use tokio_tungstenite::tungstenite::Message;

use super::shared::kubernetes::{KubeFlags, parse_dns_label, parse_job_name};
use super::shared::output::note;
use super::shared::server_client::{ServerClient, WebSocket};
use gpujob_client::access::protocol::SessionQuery;
use gpujob_client::access::{AccessError, ErrorKind};
use gpujob_core::model::session::Frame;

const READ_BYTES: usize = 32 << 10;
const START_POLL_PERIOD: Duration = Duration::from_millis(250);
/// Status is a moment behind a task's first output, and so short a wait is not worth a note.
const POLLS_BEFORE_NOTE: u32 = 4;

#[derive(Args)]
struct TaskFlags {
    /// The job's name
    #[arg(value_parser = parse_job_name)]
    job: String,
    /// The step, if several are running
    #[arg(long, value_parser = parse_dns_label)]
    step: Option<String>,
    /// The index of an array, or the rank among nodes or groups [default: the lowest that is running]
    #[arg(long, value_name = "N")]
    index: Option<u32>,
}

impl TaskFlags {
    fn uri(&self, server: &ServerClient, subresource: &str, query: SessionQuery) -> String {
        let query = SessionQuery { step: self.step.clone(), index: self.index, ..query };
        server.uri(&format!("gpujobs/{}/{subresource}", self.job), &query)
    }
}

async fn find_server(kube: &KubeFlags, task: &TaskFlags) -> anyhow::Result<ServerClient> {
    let kubernetes = kube.connect().await?;
    kubernetes.refuse_service(&task.job).await?;
    let server = ServerClient::find(&kubernetes).await;
    server.context("this needs the gpujob server; whoever runs the cluster has to install it (in Helm, server.enabled)")
}

/// Repeats the request while its task is starting. The server has begun nothing for a request that it answers so.
async fn when_started<T>(request: impl AsyncFn() -> Result<T, AccessError>) -> Result<T, AccessError> {
    let mut polls = 0;
    loop {
        match request().await {
            Err(error) if error.kind == ErrorKind::Starting => {
                polls += 1;
                if polls == POLLS_BEFORE_NOTE {
                    note(format!("{error}; waiting for it"));
                }
                tokio::time::sleep(START_POLL_PERIOD).await;
            }
            answer => return answer,
        }
    }
}

struct ToTask(SplitSink<WebSocket, Message>);
struct FromTask(SplitStream<WebSocket>);

async fn open(server: &ServerClient, uri: &str) -> anyhow::Result<(ToTask, FromTask)> {
    let (sender, receiver) = when_started(async || server.open_websocket(uri).await).await?.split();
    Ok((ToTask(sender), FromTask(receiver)))
}

impl ToTask {
    /// Returns false once the connection has ended. `FromTask` then says why.
    async fn send(&mut self, frame: Frame) -> bool {
        self.0.send(Message::Binary(frame.encode())).await.is_ok()
    }
}

impl FromTask {
    async fn receive(&mut self) -> anyhow::Result<Frame> {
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
