//! gpujob beside the peer and the bare scheduler. The machine's speed drifts, so they take turns.
//!
//! The targets guard against regression. The API server and the master bound these rows, and the ratios swing with the
//! machine, so each target leaves room for a slow one.

use std::time::Duration;

use crate::table::{Table, Target};
use crate::{Part, limits, measuring, median, milliseconds, ours, peer};

pub const ROUNDS: usize = 5;

/// The same work, on either system.
pub struct Figures {
    pub jobs_per_second: f64,
    pub writes_per_job: f64,
    pub events_per_job: f64,
    pub peak_megabytes: f64,
    pub tasks_per_second: f64,
    pub single_job: Duration,
    pub step_gaps: Vec<Duration>,
    pub gap_after_long_step: Duration,
}

impl Figures {
    fn median_gap(&self) -> f64 {
        milliseconds(median(self.step_gaps.clone()))
    }

    fn mean_gap(&self) -> f64 {
        milliseconds(self.step_gaps.iter().sum()) / self.step_gaps.len() as f64
    }
}

pub async fn measure(table: &mut Table, wants: impl Fn(Part) -> bool) {
    let mut ours = Vec::new();
    let mut peer = Vec::new();
    let mut limits = Vec::new();
    for round in 1..=ROUNDS {
        if wants(Part::Peer) {
            peer.push(measuring(&format!("the peer, round {round}"), peer::measure()).await);
        }
        if wants(Part::Ours) {
            ours.push(measuring(&format!("gpujob, round {round}"), ours::measure()).await);
        }
        if wants(Part::Limits) {
            limits.push(measuring(&format!("the machine's limits, round {round}"), limits::measure()).await);
        }
    }
    if !ours.is_empty() {
        let mut row = |work: &str, figure: fn(&Figures) -> f64, target| {
            let pairs = |all: &[Figures]| Vec::from_iter(all.iter().map(figure));
            table.compare_rounds(work, pairs(&ours), "peer", pairs(&peer), target);
        };
        row("1,000 one-step jobs, jobs/s", |all| all.jobs_per_second, Target::AtLeast(1.4));
        row("  writes for each job, besides its creation", |all| all.writes_per_job, Target::None);
        row("  Events for each job", |all| all.events_per_job, Target::None);
        row("  peak memory, MB", |all| all.peak_megabytes, Target::AtMost(0.25));
        row("One job on an idle cluster, ms", |all| milliseconds(all.single_job), Target::AtMost(0.1));
        row("Gap between 50 instant steps, median, ms", Figures::median_gap, Target::AtMost(0.05));
        row("  their mean, ms", Figures::mean_gap, Target::None);
        row("Gap after a step of 3 s, ms", |all| milliseconds(all.gap_after_long_step), Target::AtMost(0.05));
        row("Array of 3,000, tasks/s", |all| all.tasks_per_second, Target::AtLeast(6.0));
        let array = ours.iter().map(|all| all.tasks_per_second).collect();
        let bare = limits.iter().map(|limits| limits.bare_tasks_per_second).collect();
        table.compare_rounds("Array of 3,000, tasks/s", array, "bare scheduler", bare, Target::AtLeast(0.8));
    }
    if !limits.is_empty() {
        let creates = median(limits.iter().map(|limits| limits.creates_per_second).collect());
        let writes = median(limits.iter().map(|limits| limits.status_writes_per_second).collect());
        table.state("The API server alone, creates/s", creates, Target::None);
        table.state("The API server alone, status writes/s", writes, Target::None);
    }
}
