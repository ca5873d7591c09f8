//! Reads what a launch tells the executor.

use gpujob_contract::instructions::{Action, Instructions, Program};
use gpujob_core::engine_io::TaskLaunch;
use gpujob_core::model::program::Work;

pub fn instructions(launch: &TaskLaunch) -> Option<&Instructions> {
    match &launch.program.0.work {
        Work::Step(instructions) => Some(instructions),
        Work::Entrypoint(_) => None,
    }
}

fn program(launch: &TaskLaunch) -> Option<&Program> {
    instructions(launch)?.program.as_ref()
}

pub fn variable<'a>(launch: &'a TaskLaunch, name: &str) -> Option<&'a str> {
    program(launch)?.variables.get(name).map(String::as_str)
}

/// Empty unless the step has a command.
pub fn arguments(launch: &TaskLaunch) -> &[String] {
    match program(launch).map(|program| &program.action) {
        Some(Action::Command(argv)) => argv,
        Some(Action::Script(_)) | None => &[],
    }
}
