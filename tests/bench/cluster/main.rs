//! `cargo bench-cluster`: gpujob, Kubernetes' Job controller and the limits of the machine, in one run.

mod api;
mod limits;
mod ours;
mod peer;
mod scale;
mod table;
mod usage;

use std::process::{Command, ExitCode};
use std::time::{Duration, Instant};

use clap::{Parser, ValueEnum};
use table::{Table, Target};

const AGENTS: usize = 100;
const JOBS: usize = 1000;
const INDEXES: usize = 3000;
const AT_ONCE: usize = 800;
const STEPS: usize = 50;
const SINGLE_RUNS: usize = 7;
/// An array takes only a few of the master's allocation rounds, so one run is a matter of luck.
const ARRAY_RUNS: usize = 5;

#[derive(Clone, Copy, PartialEq, ValueEnum)]
enum Part {
    Ours,
    Peer,
    Limits,
    Queue,
    Array,
    Engine,
}

/// Measures gpujob on the testbed, and fails if a target is missed
#[derive(Parser)]
struct Flags {
    /// [default: all]
    parts: Vec<Part>,
    /// Cargo passes this
    #[arg(long, hide = true)]
    bench: bool,
}

/// The same work, on either system.
struct Figures {
    jobs_per_second: f64,
    writes_per_job: f64,
    events_per_job: f64,
    peak_megabytes: f64,
    tasks_per_second: f64,
    single_job: Duration,
    step_gaps: Vec<Duration>,
}

fn gaps(launches: &[Instant]) -> Vec<Duration> {
    launches.windows(2).map(|pair| pair[1] - pair[0]).collect()
}

fn median(mut samples: Vec<Duration>) -> Duration {
    samples.sort();
    samples[samples.len() / 2]
}

fn milliseconds(duration: Duration) -> f64 {
    duration.as_secs_f64() * 1000.0
}

#[tokio::main(flavor = "current_thread")]
async fn main() -> ExitCode {
    let flags = Flags::parse();
    let wants = |part: Part| {
        let is_wanted = flags.parts.is_empty() || flags.parts.contains(&part);
        is_wanted.then(|| eprintln!("Measuring: {}", part.to_possible_value().unwrap().get_name())).is_some()
    };
    let mut table = Table::default();
    let ours = if wants(Part::Ours) { Some(ours::measure().await) } else { None };
    let peer = if wants(Part::Peer) { Some(peer::measure().await) } else { None };
    let limits = if wants(Part::Limits) { Some(limits::measure().await) } else { None };
    if let Some((ours, gap_after_long_step)) = &ours {
        let mut row = |work: &str, figure: &dyn Fn(&Figures) -> f64, target| {
            table.compare(work, figure(ours), "peer", peer.as_ref().map(figure), target);
        };
        row("1,000 one-step jobs, jobs/s", &|all| all.jobs_per_second, Target::AtLeast(2.0));
        row("  writes for each job, besides its creation", &|all| all.writes_per_job, Target::None);
        row("  Events for each job", &|all| all.events_per_job, Target::None);
        row("  peak memory, MB", &|all| all.peak_megabytes, Target::AtMost(0.2));
        row("One job on an idle cluster, ms", &|all| milliseconds(all.single_job), Target::AtMost(0.1));
        row(
            "Gap between 50 instant steps, median, ms",
            &|all| milliseconds(median(all.step_gaps.clone())),
            Target::AtMost(0.05),
        );
        row("  their mean, ms", &|all| milliseconds(all.step_gaps.iter().sum()) / STEPS as f64, Target::None);
        let peer_gap = peer.as_ref().map(|peer| milliseconds(median(peer.step_gaps.clone())));
        table.compare(
            "Gap after a step of 3 s, ms",
            milliseconds(*gap_after_long_step),
            "peer",
            peer_gap,
            Target::AtMost(0.05),
        );
        let (array, peer_array) = (ours.tasks_per_second, peer.as_ref().map(|peer| peer.tasks_per_second));
        table.compare("Array of 3,000, tasks/s", array, "peer", peer_array, Target::AtLeast(4.0));
        let bare = limits.as_ref().map(|limits| limits.bare_tasks_per_second);
        table.compare("Array of 3,000, tasks/s", array, "bare scheduler", bare, Target::AtLeast(0.8));
    }
    if let Some(limits) = limits {
        table.state("The API server alone, creates/s", limits.creates_per_second, Target::None);
        table.state("The API server alone, status writes/s", limits.status_writes_per_second, Target::None);
    }
    if wants(Part::Queue) {
        scale::deep_queue(&mut table).await;
    }
    if wants(Part::Array) {
        scale::large_array(&mut table).await;
    }
    if wants(Part::Engine) {
        engine(&mut table);
    }
    table.print()
}

/// Runs the divan benchmark, and takes the medians from its table.
fn engine(table: &mut Table) {
    let mut cargo: Command = testbed::cargo();
    let report = testbed::run(cargo.args(["bench", "--package", "gpujob", "--bench", "engine"]), "").unwrap();
    assert!(report.contains("10000"), "{report}");
    let mut name = "";
    for line in report.lines() {
        let cells: Vec<&str> = line.trim_start_matches(['│', '├', '╰', '─', ' ']).split('│').map(str::trim).collect();
        let first = cells[0].split(' ').next().unwrap();
        match (first.parse::<u32>(), cells.get(2).and_then(|median| median.split_once(' '))) {
            (Ok(agents), Some((median, unit))) => {
                let scale = [("µs", 0.001), ("ms", 1.0), ("s", 1000.0)].into_iter().find(|(known, _)| *known == unit);
                let target =
                    if agents == 10_000 && name.starts_with("place") { Target::AtMost(5.0) } else { Target::None };
                let work = format!("Engine: {}, {agents} agents, ms", name.replace('_', " "));
                table.state(&work, median.parse::<f64>().unwrap() * scale.unwrap().1, target);
            }
            _ => name = first,
        }
    }
}
