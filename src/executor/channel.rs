//! A socket between two of the executor's processes, with lines of JSON, and what `task` and `step` say on theirs.

use std::io;
use std::time::Duration;

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use tokio::io::{AsyncBufReadExt, AsyncWriteExt, BufReader, Lines};
use tokio::net::UnixStream;
use tokio::net::unix::{OwnedReadHalf, OwnedWriteHalf};

use gpujob_contract::instructions::Instructions;
use gpujob_contract::report::{CheckResult, Report, Sample};

#[derive(Serialize, Deserialize)]
pub enum Order {
    /// The first order, and the only one of its kind.
    Run(Box<Instructions>),
    /// `grace` can only shorten the step's own.
    Stop { grace: Option<Duration> },
}

#[derive(Debug, PartialEq, Serialize, Deserialize)]
pub enum Event {
    Started,
    /// The readiness check has a new result.
    Readiness(CheckResult),
    Sample(Sample),
    Stopping,
    /// The last event. All of the step's processes have ended, and its log is complete.
    Ended {
        report: Report,
        stop: Option<StopCause>,
    },
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub enum StopCause {
    Ordered,
    Unhealthy,
}

pub struct Receiver(Lines<BufReader<OwnedReadHalf>>);

pub struct Sender(tokio::sync::Mutex<OwnedWriteHalf>);

pub fn open(socket: std::os::unix::net::UnixStream) -> io::Result<(Sender, Receiver)> {
    socket.set_nonblocking(true)?;
    let (reading, writing) = UnixStream::from_std(socket)?.into_split();
    Ok((Sender(writing.into()), Receiver(BufReader::new(reading).lines())))
}

impl Sender {
    /// A failure is ignored. It means that the other process has gone, which the receiver finds out too.
    pub async fn send(&self, message: &impl Serialize) {
        let mut line = serde_json::to_vec(message).unwrap_or_default();
        line.push(b'\n');
        self.0.lock().await.write_all(&line).await.ok();
    }
}

impl Receiver {
    /// Gives `None` when the other process has gone. No message is lost if the future is dropped.
    pub async fn receive<T: DeserializeOwned>(&mut self) -> Option<T> {
        serde_json::from_str(&self.0.next_line().await.ok()??).ok()
    }
}
