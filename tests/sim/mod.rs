//! The real engine in a seeded world of faults. It is compiled into the library's unit tests, so the engine stays private.
//!
//! `GPUJOB_SIM_SEEDS` sets how many seeds run, and `GPUJOB_SIM_SEED` replays one with a trace.

mod audit;
mod clocks;
mod crons;
mod kube;
mod mesos;
mod pace;
mod released;
mod script;
mod users;
mod world;

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::atomic::{AtomicU64, Ordering};

use world::World;

fn setting(name: &str) -> Option<u64> {
    std::env::var(name).ok().map(|value| value.parse().unwrap_or_else(|_| panic!("{name} must be a number")))
}

#[test]
fn invariants_hold_under_random_faults() {
    let only = setting("GPUJOB_SIM_SEED");
    let (next, end) = match only {
        Some(seed) => (AtomicU64::new(seed), seed + 1),
        None => (AtomicU64::new(0), setting("GPUJOB_SIM_SEEDS").unwrap_or(2000)),
    };
    let work = || {
        while let Some(seed) = Some(next.fetch_add(1, Ordering::Relaxed)).filter(|seed| *seed < end) {
            if catch_unwind(AssertUnwindSafe(|| World::new(seed, only.is_some()).run_with_faults())).is_err() {
                next.store(end, Ordering::Relaxed);
                panic!("seed {seed} failed; replay it with GPUJOB_SIM_SEED={seed} cargo test --lib sim::");
            }
        }
    };
    std::thread::scope(|scope| {
        (0..std::thread::available_parallelism().map_or(1, usize::from)).for_each(|_| drop(scope.spawn(work)))
    });
}

#[test]
fn invariants_hold_with_a_crash_after_each_input_in_turn() {
    for seed in 0..4 {
        for crash_after in 1..=World::new(seed, false).run_with_crash(u64::MAX) {
            let run = catch_unwind(AssertUnwindSafe(|| World::new(seed, false).run_with_crash(crash_after)));
            assert!(run.is_ok(), "seed {seed} failed with a crash after input {crash_after}");
        }
    }
}
