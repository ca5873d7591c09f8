//! Artifacts and the cache, under random edits, uploads, deletions, collections and crashes.

mod audit;
mod history;
mod late_gather;
mod situations;
mod store;
mod users;
mod work;
mod world;

use std::collections::BTreeMap;
use std::panic::catch_unwind;
use std::sync::Mutex;

use strum::IntoEnumIterator;

use self::audit::STALE_HIT;
use self::situations::Situation;
use self::store::PARTS_OF_KEY;
use self::world::World;
use super::{has_usual_seeds, run_seeds};

#[test]
fn no_hit_is_stale_no_artifact_is_lost_and_nothing_runs_twice() {
    let runs = Mutex::new(BTreeMap::<Situation, u64>::new());
    let digest = run_seeds(120, |seed, is_traced| {
        let run = World::new(seed, is_traced, None).run();
        for situation in run.reached {
            *runs.lock().unwrap().entry(situation).or_default() += 1;
        }
        run.digest
    });
    let runs = runs.into_inner().unwrap();
    println!("the effects with a store have digest {digest:016x}; runs that reached each situation: {runs:?}");
    if has_usual_seeds() {
        assert_eq!(Vec::from_iter(Situation::iter().filter(|situation| !runs.contains_key(situation))), []);
    }
}

#[test]
fn leaving_any_one_part_out_of_the_key_gives_a_stale_hit() {
    for part in PARTS_OF_KEY {
        let failure_of = |seed| Some((seed, catch_unwind(|| World::new(seed, false, Some(part)).run()).err()?));
        let Some((seed, failure)) = (0..60).find_map(failure_of) else { panic!("the key does not need {part}") };
        let message = failure.downcast_ref::<String>().unwrap();
        assert!(message.starts_with(STALE_HIT), "without {part}, seed {seed} fails otherwise: {message}");
        println!("without {part}, seed {seed} has a stale hit");
    }
}
