//! The steps' own record of their starts and ends.

use std::fs;
use std::path::PathBuf;

use crate::Workdir;

pub struct Ledger {
    starts: String,
    ends: String,
}

pub struct Run {
    pub job: String,
    pub step: String,
    pub attempt: u64,
    /// Within the folder of the agent that ran the step.
    pub sandbox: PathBuf,
}

impl Ledger {
    pub fn new(dir: &Workdir) -> Self {
        Self { starts: dir.write("starts", ""), ends: dir.write("ends", "") }
    }

    /// A script that notes its start, runs `work`, and notes its end.
    pub fn script(&self, work: &str) -> String {
        let note = "echo $GPUJOB_NAME $GPUJOB_STEP $GPUJOB_ATTEMPT $MESOS_SANDBOX";
        format!("{note} >>{}; {work}; {note} >>{}", self.starts, self.ends)
    }

    pub fn starts(&self) -> Vec<Run> {
        read(&self.starts)
    }

    pub fn ends(&self) -> Vec<Run> {
        read(&self.ends)
    }
}

/// Leaves out a last line that a step is still writing.
fn read(path: &str) -> Vec<Run> {
    let text = fs::read_to_string(path).unwrap();
    text.split_inclusive('\n').filter_map(|line| line.strip_suffix('\n')).map(parse).collect()
}

fn parse(line: &str) -> Run {
    let [job, step, attempt, sandbox] = line.splitn(4, ' ').collect::<Vec<_>>()[..] else {
        panic!("a garbled line: {line}")
    };
    Run { job: job.into(), step: step.into(), attempt: attempt.parse().unwrap(), sandbox: sandbox.into() }
}
