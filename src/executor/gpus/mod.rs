//! The process that asks the vendor's tool about a task's GPUs. Its stdin is a socket to the step's process.
//!
//! On a broken GPU the tool can hang so that no signal ends it. So this process is no descendant of the step's, which
//! waits for all of its descendants, and the step's process never waits for an answer without a limit.

mod health;
mod messages;
mod meter;
mod sampler;
mod table;
mod tool;

use std::io;
use std::os::fd::AsFd;
use std::time::Duration;

use anyhow::{Result, bail};
use tokio::time::{Instant, sleep};

use self::health::Finding;
pub use self::messages::{Answer, Request};
use self::sampler::Sampler;
use self::tool::Tool;
pub use self::tool::{AMD_DEVICE, NVIDIA_PROGRAMS};
use crate::channel;
use gpujob_contract::gpu::GpuFault;

pub const ROLE: &str = "gpus";
const ANSWER_TIMEOUT: Duration = Duration::from_secs(10);
/// The driver takes a few seconds to free the memory of a process that has just been killed.
const TIME_TO_FREE_MEMORY: Duration = Duration::from_secs(10);
const PAUSE_BETWEEN_CHECKS: Duration = Duration::from_millis(500);
/// No check takes longer.
pub const LONGEST_CHECK: Duration =
    TIME_TO_FREE_MEMORY.saturating_add(PAUSE_BETWEEN_CHECKS).saturating_add(ANSWER_TIMEOUT);

pub async fn run() -> Result<()> {
    let (answers, mut requests) = channel::open(io::stdin().as_fd().try_clone_to_owned()?.into())?;
    let Some(Request::Begin { gpus, sandbox }) = requests.receive().await else { bail!("no request has come") };
    let tool = Tool::for_gpus(&gpus);
    let mut sampler = Sampler::new(&sandbox, &answers);
    let mut finding = None;
    let mut request = requests.receive().await;
    // Each request ends the work on the one before it. So does the end of the step's process, which ends the tool too.
    while let Some(current) = request {
        let work = async {
            match current {
                Request::Check { must_be_empty } => {
                    let found = finding.insert(check(&tool, must_be_empty).await);
                    answers.send(&Answer::Checked(found.fault.clone())).await;
                }
                Request::Measure => sampler.run(&tool, finding.take()).await,
                Request::Finish => answers.send(&Answer::Finished(sampler.totals())).await,
                Request::Begin { .. } => {}
            }
            std::future::pending().await
        };
        request = tokio::select! {
            next = requests.receive() => next,
            never = work => never,
        };
    }
    Ok(())
}

async fn check(tool: &Result<Tool, String>, must_be_empty: bool) -> Finding {
    let tool = match tool {
        Ok(tool) => tool,
        Err(problem) => return Finding::unknown(problem.clone()),
    };
    let start = Instant::now();
    loop {
        let finding = health::judge(tool.ask_once(ANSWER_TIMEOUT).await, tool.count, must_be_empty);
        let may_pass = matches!(finding.fault, Some(GpuFault::ForeignMemory { .. }));
        if !may_pass || start.elapsed() >= TIME_TO_FREE_MEMORY {
            return finding;
        }
        sleep(PAUSE_BETWEEN_CHECKS).await;
    }
}
