//! What the step's process asks about the GPUs, and the answers.

use std::path::PathBuf;

use serde::{Deserialize, Serialize};

use gpujob_contract::gpu::{GpuFault, GpuSample, GpuTotals};
use gpujob_contract::instructions::Gpus;

#[derive(Serialize, Deserialize)]
pub enum Request {
    /// The first request, and the only one of its kind.
    Begin { gpus: Gpus, sandbox: PathBuf },
    /// Gets `Answer::Checked`. Unless `must_be_empty`, memory in use is no fault.
    Check { must_be_empty: bool },
    /// Gets `Answer::Sample`s until `Finish`.
    Measure,
    /// Gets `Answer::Finished`.
    Finish,
}

#[derive(Serialize, Deserialize)]
pub enum Answer {
    Checked(Option<GpuFault>),
    Sample(GpuSample),
    Finished(Option<GpuTotals>),
}
