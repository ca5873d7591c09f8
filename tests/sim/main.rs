//! The real engine in a seeded world of faults.
//!
//! `GPUJOB_SIM_SEEDS` sets how many seeds run, and `GPUJOB_SIM_SEED` replays one with a trace.

mod archive;
mod audit;
mod borrowing;
mod busy;
mod clocks;
mod cost;
mod crons;
mod devices;
mod environments;
mod erratic;
mod expected;
mod gpu_use;
mod images;
mod invalid_edits;
mod kube;
mod launches;
mod log_tails;
mod machine;
mod mesos;
mod order;
mod other_jobs;
mod outputs;
mod pace;
mod paths;
mod references;
mod released;
mod reports;
mod results;
mod rollouts;
mod scope;
mod script;
mod steps_apart;
mod stopped_arrays;
mod transcript;
mod uploads;
mod users;
mod volumes;
mod workflows;
mod world;

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Mutex;
use std::sync::atomic::{AtomicU64, Ordering};

use erratic::Erratic;
use paths::Paths;
use world::World;

fn setting(name: &str) -> Option<u64> {
    std::env::var(name).ok().map(|value| value.parse().unwrap_or_else(|_| panic!("{name} must be a number")))
}

/// Runs the seeds on all cores, and returns one digest of their effects. `run` is also told whether to trace.
fn run_seeds(usual: u64, run: impl Fn(u64, bool) -> u64 + Sync) -> u64 {
    if let Some(seed) = setting("GPUJOB_SIM_SEED") {
        return run(seed, true);
    }
    let count = setting("GPUJOB_SIM_SEEDS").unwrap_or(usual);
    let next = AtomicU64::new(0);
    let sum = AtomicU64::new(0);
    let work = || {
        loop {
            let seed = next.fetch_add(1, Ordering::Relaxed);
            if seed >= count {
                return;
            }
            let Ok(digest) = catch_unwind(AssertUnwindSafe(|| run(seed, false))) else {
                next.store(count, Ordering::Relaxed);
                panic!("seed {seed} failed; replay it with GPUJOB_SIM_SEED={seed} cargo test --test sim");
            };
            // A sum does not depend on the order in which the threads finish.
            sum.fetch_add(digest, Ordering::Relaxed);
            if std::env::var_os("GPUJOB_SIM_DIGESTS").is_some() {
                println!("seed {seed} has digest {digest:016x}");
            }
        }
    };
    std::thread::scope(|scope| {
        for _ in 0..std::thread::available_parallelism().map_or(1, usize::from) {
            scope.spawn(work);
        }
    });
    sum.into_inner()
}

fn has_usual_seeds() -> bool {
    setting("GPUJOB_SIM_SEED").is_none() && setting("GPUJOB_SIM_SEEDS").is_none()
}

#[test]
fn invariants_hold_under_random_faults() {
    let paths = Mutex::new(Paths::default());
    let digest = run_seeds(1000, |seed, is_traced| {
        let run = World::new(seed, is_traced).run_with_faults();
        paths.lock().unwrap().add(run.paths);
        run.digest
    });
    let paths = paths.into_inner().unwrap();
    println!("the effects have digest {digest:016x}; runs that reached each path: {paths:?}");
    if has_usual_seeds() {
        assert_eq!(paths.never_reached(), []);
    }
}

#[test]
fn ranks_and_retries_run_one_digest_while_the_tag_moves() {
    run_seeds(60, |seed, is_traced| World::with_image_proxy(seed, is_traced).run_with_faults().digest);
}

#[test]
fn no_order_of_inputs_makes_the_engine_panic_or_launch_what_is_not_stored() {
    let digest = run_seeds(300, Erratic::run);
    println!("the effects of erratic inputs have digest {digest:016x}");
}

#[test]
fn a_seed_gives_the_same_effects_every_time() {
    let digest = |seed| (World::new(seed, false).run_with_faults().digest, Erratic::run(seed, false));
    for seed in 0..5 {
        assert_eq!(digest(seed), digest(seed), "seed {seed}");
    }
    assert_ne!(digest(0), digest(1));
}

#[test]
fn invariants_hold_with_a_crash_after_each_input_in_turn() {
    for seed in 0..5 {
        for crash_after in 1..=World::new(seed, false).run_with_crash(u64::MAX) {
            let run = catch_unwind(AssertUnwindSafe(|| World::new(seed, false).run_with_crash(crash_after)));
            assert!(run.is_ok(), "seed {seed} failed with a crash after input {crash_after}");
        }
    }
}
