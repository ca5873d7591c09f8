//! The step's end of the socket to the process in `gpus/`. If that process fails or is slow, nothing is known of the GPUs.

use std::future::pending;
use std::os::fd::OwnedFd;
use std::os::unix::net::UnixStream;
use std::path::Path;
use std::time::Duration;
use std::{env, io};

use nix::sys::prctl::set_child_subreaper;
use tokio::sync::Mutex;
use tokio::time::timeout;

use super::driver;
use crate::channel::{self, Event, Receiver, Sender};
use crate::gpus::{self, Answer, LONGEST_CHECK, Request};
use crate::processes::{self, DETACH};
use gpujob_contract::gpu::{GpuFault, GpuTotals};
use gpujob_contract::instructions::{Gpus, Program};
use gpujob_contract::report::Sample;
use gpujob_contract::sandbox::EXECUTOR_COMMAND;

/// The time that the other process gets beyond what its work may take.
const MARGIN: Duration = Duration::from_secs(2);

pub struct GpuWatch {
    requests: Sender,
    answers: Mutex<Receiver>,
}

impl GpuWatch {
    /// Gives `None` for a task without GPUs. Call this before the step has any process.
    pub async fn start(sandbox: &Path, program: &Program) -> Option<Self> {
        if program.gpus.count == 0 {
            return None;
        }
        let (requests, answers) = start_process(program).ok()?;
        let gpus = Gpus { vendor: driver::vendor(&program.gpus), ..program.gpus.clone() };
        requests.send(&Request::Begin { gpus, sandbox: sandbox.into() }).await;
        Some(Self { requests, answers: answers.into() })
    }

    /// Unless the GPUs `must_be_empty`, memory in use is no fault.
    pub async fn check(&self, must_be_empty: bool) -> Option<GpuFault> {
        let answer = self.ask(Request::Check { must_be_empty }, LONGEST_CHECK, |answer| match answer {
            Answer::Checked(fault) => Some(fault),
            _ => None,
        });
        answer.await?
    }

    /// Passes the samples on, and never returns.
    pub async fn measure(&self, events: &Sender) {
        self.requests.send(&Request::Measure).await;
        while let Some(answer) = self.answers.lock().await.receive().await {
            if let Answer::Sample(gpu) = answer {
                events.send(&Event::Sample(Sample { gpu: Some(gpu), ..Sample::default() })).await;
            }
        }
        pending().await
    }

    pub async fn finish(&self) -> Option<GpuTotals> {
        let answer = self.ask(Request::Finish, Duration::ZERO, |answer| match answer {
            Answer::Finished(totals) => Some(totals),
            _ => None,
        });
        answer.await?
    }

    /// `pick` tells the answer to this request from late answers to earlier ones.
    async fn ask<T>(&self, request: Request, limit: Duration, pick: impl Fn(Answer) -> Option<T>) -> Option<T> {
        self.requests.send(&request).await;
        let answer = async {
            loop {
                if let Some(picked) = pick(self.answers.lock().await.receive().await?) {
                    return Some(picked);
                }
            }
        };
        timeout(limit + MARGIN, answer).await.ok()?
    }
}

fn start_process(program: &Program) -> io::Result<(Sender, Receiver)> {
    let (own, others) = UnixStream::pair()?;
    let mut command = processes::command(&[EXECUTOR_COMMAND.into(), DETACH.into(), gpus::ROLE.into()]);
    let mut variables = env::vars_os().collect();
    driver::put_first(&mut variables, program);
    command.envs(variables).stdin(OwnedFd::from(others));
    // While this process inherits no orphans, the detached process goes to this one's parent.
    set_child_subreaper(false)?;
    let started = command.status();
    set_child_subreaper(true)?;
    started?;
    channel::open(own)
}
