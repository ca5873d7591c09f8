//! `gpujob port-forward`

use std::net::Ipv4Addr;

use anyhow::Context;
use bytes::BytesMut;
use clap::Args;
use futures::StreamExt;
use futures::stream::FuturesUnordered;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::{TcpListener, TcpStream};

use super::{READ_BYTES, TaskFlags};
use crate::shared::flags::KubeFlags;
use crate::shared::output::{self, note};
use gpujob_client::access::protocol::SessionQuery;
use gpujob_client::sessions::Sessions;
use gpujob_core::inspect::text::sanitize;
use gpujob_core::model::ids::is_dns_label;
use gpujob_core::model::session::Frame;

#[derive(Args)]
pub struct Flags {
    #[command(flatten)]
    task: TaskFlags,
    /// One of the names in the step's ports. Without LOCAL, a free port of 127.0.0.1 is chosen
    #[arg(value_name = "[LOCAL:]PORT_NAME", value_parser = parse_mapping)]
    port: Mapping,
}

#[derive(Clone)]
struct Mapping {
    local: u16,
    name: String,
}

fn parse_mapping(text: &str) -> Result<Mapping, &'static str> {
    let (local, name) = text.split_once(':').unwrap_or(("", text));
    if !is_dns_label(name) {
        return Err("PORT_NAME is one of the names in the step's ports, as in 8888:notebook");
    }
    let local = if local.is_empty() { 0 } else { local.parse().map_err(|_| "LOCAL is a number up to 65535")? };
    Ok(Mapping { local, name: name.into() })
}

/// Runs until interrupted. Each new connection goes to the task that is running at that moment.
pub async fn run(Flags { task, port }: Flags, kube: &KubeFlags) -> anyhow::Result<()> {
    let sessions = Sessions::of_job(&kube.connect().await?, &task.job).await?;
    let query = SessionQuery { port: Some(port.name.clone()), ..task.query() };
    let target = sessions.port_target(&query).await?;
    let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, port.local)).await;
    let listener =
        listener.with_context(|| format!("cannot listen on 127.0.0.1:{}; choose another LOCAL", port.local))?;
    let title = sanitize(&target.task.title());
    output::print([format!("Forwarding from {} to the port {} of {title}", listener.local_addr()?, port.name)])?;
    let mut connections = FuturesUnordered::new();
    loop {
        tokio::select! {
            accepted = listener.accept() => connections.push(forward(accepted?.0, &sessions, &query)),
            Some(ended) = connections.next() => {
                if let Err(error) = ended {
                    note(format!("a connection has failed: {error:#}"));
                }
            }
        }
    }
}

async fn forward(mut connection: TcpStream, sessions: &Sessions, query: &SessionQuery) -> anyhow::Result<()> {
    connection.set_nodelay(true)?;
    let (mut to_task, mut from_task) = sessions.connect(query).await?;
    let (mut reader, mut writer) = connection.split();
    let send = async {
        loop {
            let mut buffer = BytesMut::with_capacity(READ_BYTES);
            let count = reader.read_buf(&mut buffer).await.unwrap_or(0);
            if !to_task.send(Frame::Input(buffer.freeze())).await || count == 0 {
                return anyhow::Ok(());
            }
        }
    };
    let receive = async {
        loop {
            match from_task.receive().await? {
                Frame::Output(bytes) if bytes.is_empty() => {
                    writer.shutdown().await.ok();
                    return Ok(());
                }
                // A failed write to the local side is no error, since browsers drop connections all the time.
                Frame::Output(bytes) if writer.write_all(&bytes).await.is_err() => return Ok(()),
                _ => {}
            }
        }
    };
    tokio::try_join!(send, receive).map(drop)
}
