//! gpujob's Mesos executor: one static program, which needs nothing of the agent or the image but `/proc`.
//!
//! A task has two processes of this program, and each ends all of the step's processes if the other is killed.
//!
//! | Arguments | Module | Role |
//! |---|---|---|
//! | None | `task` | Mesos starts this process. It talks to the agent, and alone has the agent's token |
//! | `step` | `step` | Its child. It sets the step up, and is the parent of the step's processes |
//! | `gpus` | `gpus` | A third process for a task with GPUs, which checks and measures them |
//! | `enter` | `enter` | Becomes the command of a `gpujob exec` |
//! | `read` | `reader` | The program of the job that reads a workspace for `gpujob ls` and `cp` |

mod channel;
mod enter;
mod folder;
mod gpus;
mod http;
mod processes;
mod python;
mod reader;
mod results;
mod step;
mod task;

use std::process::ExitCode;

use anyhow::{Result, anyhow};

fn main() -> ExitCode {
    let arguments: Vec<String> = std::env::args_os().skip(1).map(|word| word.to_string_lossy().into()).collect();
    let result = match arguments.split_first() {
        None => run_async(task::run()),
        Some((role, [])) if role == "step" => run_async(step::run()),
        Some((role, [])) if role == gpus::ROLE => run_async(gpus::run()),
        Some((role, [other_role])) if role == processes::DETACH => processes::detach(other_role),
        Some((role, [])) if role == processes::FOUND_GROUP => Ok(()),
        Some((role, [mark, command @ ..])) if role == "enter" => return enter::run(mark, command),
        Some((role, rest)) if role == gpujob_contract::reader::COMMAND => return reader::run(rest),
        Some(_) => Err(anyhow!("this program is for Mesos to start, and takes no arguments")),
    };
    match result {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            eprintln!("gpujob-executor: {error:#}");
            ExitCode::FAILURE
        }
    }
}

fn run_async(work: impl Future<Output = Result<()>>) -> Result<()> {
    // Without this, `ps` would show the name of the file or the link that the program was started by.
    nix::sys::prctl::set_name(c"gpujob-executor")?;
    // Processes whose parent has ended become children of this one, so none of the step's can get out of reach.
    nix::sys::prctl::set_child_subreaper(true)?;
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
    let result = runtime.block_on(work);
    // A thread may still be unpacking an upload for a task that has been stopped.
    runtime.shutdown_background();
    result
}
