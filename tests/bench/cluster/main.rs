//! `cargo bench-cluster`: gpujob, Slurm, Kubernetes' Job controller and the limits of the machine, in one run.

mod api;
mod branches;
mod comparison;
mod dashboard;
mod gpus;
mod growth;
mod images;
mod limits;
mod ours;
mod peer;
mod plain_http;
mod python;
mod real;
mod results;
mod scale;
mod soak;
mod table;
mod transfer;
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
const SINGLE_RUNS: usize = 3;
/// An array takes only a few of the master's allocation rounds, so one run is a matter of luck.
const ARRAY_RUNS: usize = 3;
/// No measurement takes a tenth of this unless something is stuck.
const TIME_LIMIT: Duration = Duration::from_secs(3600);

#[derive(Clone, Copy, PartialEq, ValueEnum)]
enum Part {
    Real,
    /// A shorter form of `real`
    Quick,
    Ours,
    Peer,
    Limits,
    Queue,
    Array,
    Branches,
    Growth,
    Transfer,
    Results,
    Gpus,
    Images,
    Python,
    Engine,
    Soak,
}

/// Measures gpujob on the testbed, and fails if a target is missed
#[derive(Parser)]
struct Flags {
    /// [default: all but quick and soak]
    parts: Vec<Part>,
    /// Cargo passes this
    #[arg(long, hide = true)]
    bench: bool,
}

fn gaps(launches: &[Instant]) -> Vec<Duration> {
    launches.windows(2).map(|pair| pair[1] - pair[0]).collect()
}

fn median<T: PartialOrd + Copy>(mut samples: Vec<T>) -> T {
    samples.sort_by(|a, b| a.partial_cmp(b).unwrap());
    samples[samples.len() / 2]
}

/// Every wait is inside one of these, so none is without a limit.
async fn measuring<T>(what: &str, work: impl Future<Output = T>) -> T {
    eprintln!("Measuring: {what}");
    tokio::time::timeout(TIME_LIMIT, work).await.unwrap_or_else(|_| panic!("{what} is stuck"))
}

fn milliseconds(duration: Duration) -> f64 {
    duration.as_secs_f64() * 1000.0
}

/// A real agent needs the stand-in executor and fetcher, and `cargo bench` builds only this package's programs. In the
/// dev profile they come from `cargo build`.
fn build_stand_ins() {
    if cfg!(debug_assertions) {
        return;
    }
    let mut cargo = testbed::cargo();
    cargo.args(["build", "--release", "--package", "testbed", "--bin", "mesos-executor", "--bin", "mesos-fetcher"]);
    assert!(cargo.status().unwrap().success(), "the stand-ins do not build");
}

#[tokio::main(flavor = "current_thread")]
async fn main() -> ExitCode {
    let flags = Flags::parse();
    let wants = |part: Part| flags.parts.is_empty() || flags.parts.contains(&part);
    let mut table = Table::default();
    let is_quick = flags.parts.contains(&Part::Quick);
    if wants(Part::Real) || is_quick {
        real::measure(&mut table, is_quick);
    }
    comparison::measure(&mut table, wants).await;
    if wants(Part::Queue) {
        measuring("a deep queue", scale::deep_queue(&mut table)).await;
    }
    if wants(Part::Array) {
        measuring("a large array", scale::large_array(&mut table)).await;
    }
    if wants(Part::Branches) {
        measuring("steps side by side", branches::measure(&mut table)).await;
    }
    if wants(Part::Growth) {
        measuring("growth with size", growth::measure(&mut table)).await;
    }
    if wants(Part::Transfer) {
        eprintln!("Measuring: transfers");
        transfer::measure(&mut table);
    }
    if wants(Part::Results) {
        results::measure(&mut table);
    }
    if wants(Part::Gpus) {
        eprintln!("Measuring: the cost of measuring GPUs");
        gpus::measure(&mut table);
    }
    if wants(Part::Images) {
        eprintln!("Measuring: pulls of images");
        images::measure(&mut table);
    }
    if wants(Part::Python) {
        python::measure(&mut table);
    }
    if wants(Part::Engine) {
        engine(&mut table);
    }
    if flags.parts.contains(&Part::Soak) {
        measuring("a soak", soak::measure(&mut table)).await;
    }
    table.print()
}

/// Runs the divan benchmark, and takes the medians from its table.
fn engine(table: &mut Table) {
    eprintln!("Measuring: the engine");
    let mut cargo: Command = testbed::cargo();
    let report = testbed::run(cargo.args(["bench", "--package", "gpujob", "--bench", "engine"]), "").unwrap();
    assert!(report.contains("10000"), "{report}");
    let mut name = "";
    for line in report.lines() {
        let cells: Vec<&str> = line.trim_start_matches(['│', '├', '╰', '─', ' ']).split('│').map(str::trim).collect();
        let first = cells[0].split(' ').next().unwrap();
        match (first.parse::<u32>(), cells.get(2).and_then(|median| median.split_once(' '))) {
            (Ok(size), Some((median, unit))) => {
                let scale = [("µs", 0.001), ("ms", 1.0), ("s", 1000.0)].into_iter().find(|(known, _)| *known == unit);
                let target = match (name, size) {
                    ("place_200_tasks", 10_000) => Target::AtMost(5.0),
                    ("with_intake_and_answers", 10_000) => Target::AtMost(15.0),
                    ("plan_the_costliest_spec", _) => Target::AtMost(100.0),
                    _ => Target::None,
                };
                let unit = if name.starts_with("plan_") { "specs" } else { "agents" };
                let work = format!("Engine: {}, {size} {unit}, ms", name.replace('_', " "));
                table.state(&work, median.parse::<f64>().unwrap() * scale.unwrap().1, target);
            }
            _ => name = first,
        }
    }
}
