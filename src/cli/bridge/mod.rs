//! `gpujob bridge`, the hidden command through which the Python package does all its work.
//!
//! Each line of stdin is a request, and each line of stdout is an event of one request, as `protocol` defines them. Any
//! number of requests can be under way, and `session` carries them out. `progress` turns a job's status into events.
//! The package comes in one wheel with this program, so the protocol may change with any release.

mod progress;
mod protocol;
mod session;

use std::collections::HashMap;
use std::time::Duration;

use anyhow::{Context, Result};
use futures::StreamExt;
use futures::stream::FuturesUnordered;
use tokio::sync::{mpsc, oneshot};

use self::protocol::{Event, Line, Reply, Request};
use self::session::Session;
use crate::shared::flags::{GatewayFlags, KubeFlags};

/// After stdin has closed, a copy gets this long to end its reader job.
const TIME_TO_CLEAN_UP: Duration = Duration::from_secs(2);

/// Ends when stdin closes.
pub async fn run(flags: GatewayFlags, kube: &KubeFlags) -> Result<()> {
    let session = Session::new(flags.installation.connect(kube).await?, flags.direct);
    let answer = async |reply: Reply, request: Request, stop: oneshot::Receiver<()>| {
        reply.send(match session.serve(request, reply, stop).await {
            Ok(result) => Event::Done(result),
            Err(error) => Event::Error(format!("{error:#}")),
        });
        reply.id
    };
    let mut lines = lines_of_stdin();
    let mut under_way = FuturesUnordered::new();
    // Dropping a sender stops its request.
    let mut stops = HashMap::new();
    loop {
        tokio::select! {
            line = lines.recv() => {
                let Some(line) = line else { break };
                let Line { id, request } = serde_json::from_str(&line).context("a line of stdin is no request")?;
                let reply = Reply { id };
                match request.map(serde_json::from_value).transpose() {
                    Ok(Some(request)) => {
                        let (sender, stop) = oneshot::channel();
                        stops.insert(id, sender);
                        under_way.push(answer(reply, request, stop));
                    }
                    Ok(None) => drop(stops.remove(&id)),
                    Err(problem) => reply.send(Event::Error(format!("an argument is wrong: {problem}"))),
                }
            }
            Some(id) = under_way.next() => drop(stops.remove(&id)),
        }
    }
    drop(stops);
    tokio::time::timeout(TIME_TO_CLEAN_UP, under_way.count()).await.ok();
    Ok(())
}

fn lines_of_stdin() -> mpsc::UnboundedReceiver<String> {
    let (sender, lines) = mpsc::unbounded_channel();
    std::thread::spawn(move || std::io::stdin().lines().map_while(Result::ok).try_for_each(|line| sender.send(line)));
    lines
}
