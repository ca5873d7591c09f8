//! `needs[].perIndex`: which indexes of an array may start, by how the same indexes of earlier arrays have ended.

use gpujob_core::api::{Indexes, JobStatus};
use gpujob_core::plan::{Plan, StepSet};

/// Which indexes of an array may start, and which never will. Any other index has to wait. The array's sources are the
/// earlier arrays that it needs with `perIndex`.
pub struct Clearance {
    pub cleared: Indexes,
    pub skipped: Indexes,
    /// The nearest source that has not ended.
    pub awaited_step: Option<String>,
}

/// Gives `None` for a step that needs no other with `perIndex`.
pub fn clearance(status: &JobStatus, plan: &Plan, position: usize) -> Option<Clearance> {
    let sources = sources(plan, position);
    if sources.is_empty() {
        return None;
    }
    let all = Indexes::below(status.steps[position].array_size?);
    let mut cleared = all.clone();
    let mut possible = all.clone();
    let mut awaited_step = None;
    // A source that its own `when` or `if` has skipped keeps no index from starting.
    for source in sources.iter().map(|source| &status.steps[source]).filter(|source| !source.is_skipped_whole()) {
        cleared = cleared.within(&source.completed_indexes);
        if source.is_finished() {
            possible = possible.within(&source.completed_indexes);
        } else {
            possible = possible.without(&source.failed_indexes);
            awaited_step = Some(source.name.clone());
        }
    }
    Some(Clearance { cleared, skipped: all.without(&possible), awaited_step })
}

/// The earlier arrays that the step needs with `perIndex`, or whose artifacts it uses with `perIndex`.
pub fn sources(plan: &Plan, position: usize) -> StepSet {
    let mut sources = plan.graph.node(position).index_sources;
    let per_index = plan.steps[position].results().uses.iter().filter(|used| used.is_per_index);
    for source in per_index.filter_map(|used| plan.position(&used.source.step)) {
        sources.insert(source);
    }
    sources
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::jobs::testing::{status_in, workflow};

    #[test]
    fn an_index_follows_the_same_index_of_every_earlier_stage() {
        let stage = |name, source| format!("{name}, array: {{count: 4}}, needs: [{{step: {source}, perIndex: true}}]");
        let plan = workflow(&["a, array: {count: 4}", &stage("b", "a"), &stage("c", "b")], "");
        for (case, phases, completed_of_b, cleared, skipped) in [
            ("both under way", "rr.", "0", "0", "1"),
            ("the first has given up", "xr.", "0", "0", "1,3"),
            ("the second has given up", "rx.", "2", "2", "0-1,3"),
            ("the second is skipped whole", "r-.", "", "0,2", "1"),
        ] {
            let mut status = status_in(&plan, phases);
            status.steps[0].completed_indexes = Indexes::from_iter([0, 2]);
            status.steps[0].failed_indexes.insert(1);
            status.steps[1].completed_indexes = completed_of_b.to_owned().try_into().unwrap();
            let found = clearance(&status, &plan, 2).unwrap();
            assert_eq!([found.cleared, found.skipped].map(String::from), [cleared, skipped], "{case}");
        }
    }
}
