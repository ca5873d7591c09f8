//! `gpujob exec`

use std::io::{Read, Write, stderr, stdin};

use anyhow::Result;
use bytes::Bytes;
use clap::Args;
use futures::future;
use rustix::termios::{OptionalActions, Termios, tcgetattr, tcgetwinsize, tcsetattr};
use tokio::signal::unix::{Signal, SignalKind, signal};
use tokio::sync::mpsc::{self, Receiver, Sender};
use tokio::sync::oneshot;

use super::{READ_BYTES, TaskFlags};
use crate::shared::flags::KubeFlags;
use crate::shared::output::{self, Verdict, note};
use crate::shared::signals::stop_signal;
use gpujob_client::access::protocol::SessionQuery;
use gpujob_client::sessions::{FromTask, Sessions, ToTask};
use gpujob_core::model::session::{Frame, WindowSize};

/// The exit code that a shell reports for a program that SIGINT ended.
const EXIT_INTERRUPTED: u8 = 130;

#[derive(Args)]
pub struct Flags {
    #[command(flatten)]
    task: TaskFlags,
    /// Pass standard input on to the command
    #[arg(short = 'i', long)]
    stdin: bool,
    /// Give the command a terminal, if standard input is one
    #[arg(short, long, requires = "stdin")]
    tty: bool,
    /// The program and its arguments
    #[arg(last = true, required = true)]
    command: Vec<String>,
}

pub async fn run(flags: Flags, kube: &KubeFlags) -> Result<Verdict> {
    let sessions = Sessions::of_job(&kube.connect().await?, &flags.task.job).await?;
    let resized = signal(SignalKind::window_change())?;
    let size = if flags.tty { terminal_size() } else { None };
    let mut query = SessionQuery { command: Some(serde_json::to_string(&flags.command)?), ..flags.task.query() };
    if let Some(size) = size {
        query.term = Some(std::env::var("TERM").unwrap_or("xterm".into()));
        query.rows = size.rows;
        query.columns = size.columns;
    } else if flags.tty {
        note("warning: the command gets no terminal, since standard input is none");
    }
    let (to_task, from_task) = sessions.exec(&query).await?;
    // Catch signals before raw mode begins, so that the terminal is restored after a signal too.
    let stopped = stop_signal()?;
    let _raw_mode = size.map(|_| RawMode::enter()).transpose()?;
    let code = tokio::select! {
        code = print_output(from_task) => code?,
        never = send_input(to_task, flags.stdin, size.map(|_| resized)) => never,
        () = stopped => EXIT_INTERRUPTED,
    };
    Ok(Verdict::Exited(code))
}

/// Returns the command's exit code. A thread does the writing, so that a full pipe holds up neither input nor a signal.
async fn print_output(mut from_task: FromTask) -> Result<u8> {
    let (sender, frames) = mpsc::channel(1);
    let (code_sender, code) = oneshot::channel();
    std::thread::spawn(move || code_sender.send(write_frames(frames)));
    let pass_on = async {
        while sender.send(from_task.receive().await).await.is_ok() {}
        future::pending().await
    };
    tokio::select! {
        code = code => code?,
        never = pass_on => never,
    }
}

fn write_frames(mut frames: Receiver<Result<Frame>>) -> Result<u8> {
    while let Some(frame) = frames.blocking_recv() {
        match frame? {
            Frame::Output(bytes) => output::write(bytes)?,
            Frame::ErrorOutput(bytes) => drop(stderr().write_all(&bytes)),
            Frame::Exit(code) => return Ok(code),
            Frame::Input(_) | Frame::Resize(_) | Frame::Failed(_) => {}
        }
    }
    Ok(EXIT_INTERRUPTED)
}

/// Never returns, since the command goes on when its input has ended.
async fn send_input(mut to_task: ToTask, has_input: bool, mut resized: Option<Signal>) -> u8 {
    let (sender, mut input) = mpsc::channel(1);
    if has_input {
        std::thread::spawn(move || read_stdin(&sender));
    } else {
        sender.try_send(Bytes::new()).ok();
    }
    loop {
        let frame = tokio::select! {
            Some(bytes) = input.recv() => Some(Frame::Input(bytes)),
            Some(()) = async { resized.as_mut()?.recv().await } => terminal_size().map(Frame::Resize),
            else => None,
        };
        let Some(frame) = frame else { break };
        if !to_task.send(frame).await {
            break;
        }
    }
    future::pending().await
}

/// Sends standard input piece by piece. An empty piece marks the end.
fn read_stdin(sender: &Sender<Bytes>) {
    let mut buffer = vec![0; READ_BYTES];
    loop {
        let count = stdin().read(&mut buffer).unwrap_or(0);
        if sender.blocking_send(Bytes::copy_from_slice(&buffer[..count])).is_err() || count == 0 {
            return;
        }
    }
}

/// Until this is dropped, every key goes to the command, Ctrl-C included.
struct RawMode {
    before: Termios,
}

impl RawMode {
    fn enter() -> std::io::Result<Self> {
        let before = tcgetattr(stdin())?;
        let mut raw = before.clone();
        raw.make_raw();
        tcsetattr(stdin(), OptionalActions::Now, &raw)?;
        Ok(Self { before })
    }
}

impl Drop for RawMode {
    fn drop(&mut self) {
        tcsetattr(stdin(), OptionalActions::Now, &self.before).ok();
    }
}

/// Gives `None` if standard input is no terminal.
fn terminal_size() -> Option<WindowSize> {
    let size = tcgetwinsize(stdin()).ok()?;
    Some(WindowSize { rows: size.ws_row, columns: size.ws_col })
}
