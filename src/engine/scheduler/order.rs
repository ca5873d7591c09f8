//! The order in which steps are served: first those of `ahead_of_shares`, and then all by `ShareOrder`.

use std::cmp::Reverse;
use std::collections::{BTreeSet, BinaryHeap};
use std::ops::Range;
use std::sync::Arc;
use std::time::Duration;

use super::kept_room::KeptRoom;
use super::state::{QueuedStep, Share, Snapshot};
use crate::interface::QueuePosition;
use gpujob_core::model::amounts::Amounts;
use gpujob_core::model::forecast::{Expectation, NoBasis};
use gpujob_core::model::ids::StepKey;
use gpujob_core::model::time::Moment;

/// A step that is served before `ShareOrder`. Claims and reservations can outlast their step, so they hold no
/// `QueuedStep`.
pub enum Ahead<'a> {
    Claims(StepKey),
    Urgent(&'a QueuedStep),
    Reservation(Arc<QueuePosition>),
}

/// Steps with claims go first, then urgent steps, then reserved steps.
///
/// Reserved steps go by most GPUs and then by longest wait. A smaller step would break up an agent that has just
/// fallen free, and is sure to get its own reserved agents anyway.
pub fn ahead_of_shares<'a>(snapshot: &Snapshot<'a>, kept_room: &KeptRoom) -> Vec<Ahead<'a>> {
    let mut reserved = kept_room.reservations.positions();
    let rank = |step: &QueuedStep| (Reverse(step.demand.total_need().gpus()), step.queued);
    reserved.sort_by_cached_key(|position| kept_room.reservations.step_at(position, snapshot.queue).map(rank));
    let claims = kept_room.claims.steps().into_iter().map(Ahead::Claims);
    let urgent = urgent_steps(snapshot).into_iter().map(Ahead::Urgent);
    claims.chain(urgent).chain(reserved.into_iter().map(Ahead::Reservation)).collect()
}

/// The steps of urgent jobs, those of the oldest job first.
pub fn urgent_steps<'a>(snapshot: &Snapshot<'a>) -> Vec<&'a QueuedStep> {
    let Snapshot { queue, shares, .. } = *snapshot;
    let candidates = shares.namespaces_with_urgent_jobs().flat_map(|namespace| queue.line_of(namespace));
    let mut steps: Vec<_> = candidates.filter(|step| shares.is_urgent(&step.position)).collect();
    steps.sort_by_key(|step| step.position.created);
    steps
}

/// All steps in the order of the shares as they stand.
pub fn by_shares<'a>(snapshot: &Snapshot<'a>) -> Vec<&'a QueuedStep> {
    let mut steps = Vec::new();
    let mut order = ShareOrder::new(snapshot);
    while let Some(step) = order.next(snapshot) {
        steps.push(step);
        order.finish_step();
    }
    steps
}

/// Lists the steps in the order in which a round would serve them if there were room for all.
pub fn whole_queue(mut snapshot: Snapshot, kept_room: &KeptRoom) -> Vec<Expectation> {
    let mut listed = BTreeSet::new();
    let mut expectations = Vec::new();
    let mut list = |step: &QueuedStep, snapshot: &mut Snapshot| {
        if !listed.insert(step.key.clone()) {
            return;
        }
        snapshot.ledger.charge(step, step.need_of_all());
        let refusal = snapshot.shares.refusal(step.namespace(), Amounts::default(), step.demand.total_need());
        let could_start = refusal.is_none() && snapshot.has_enough_hosts(&step.demand);
        expectations.push(Expectation {
            key: step.key.clone(),
            gpus: step.need_of_all().gpus().whole(),
            is_urgent: snapshot.shares.is_urgent(&step.position),
            start: if could_start { Ok(snapshot.now.wall) } else { Err(NoBasis::CannotStart) },
        });
    };
    for ahead in ahead_of_shares(&snapshot, kept_room) {
        let step = match ahead {
            Ahead::Claims(key) => snapshot.queue.get(&key),
            Ahead::Urgent(step) => Some(step),
            Ahead::Reservation(position) => kept_room.reservations.step_at(&position, snapshot.queue),
        };
        if let Some(step) = step {
            list(step, &mut snapshot);
        }
    }
    let mut order = ShareOrder::new(&snapshot);
    while let Some(step) = order.next(&snapshot) {
        list(step, &mut snapshot);
        order.finish_step();
    }
    expectations
}

/// Serves the namespace with the smallest share first, and each namespace's steps in the order of its line.
pub struct ShareOrder<'a> {
    /// The steps of all `lines`, one line after another.
    steps: Vec<&'a QueuedStep>,
    lines: Vec<Line>,
    /// The first step of each line except `current`.
    heads: BinaryHeap<Reverse<Head>>,
    /// The line of the step that `next` last returned.
    current: Option<usize>,
    /// Each namespace's share if half the GPUs were divided by weight. `None` unless some step is promoted.
    protected_share: Option<Share>,
}

/// The waiting steps of one namespace.
struct Line {
    /// The range of `ShareOrder::steps` that is still to be served.
    left: Range<usize>,
    has_left_one_waiting: bool,
    is_shortest_first: bool,
}

/// Ranks a line by its first step. Lower goes first, and the fields count in this order.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
struct Head {
    /// Namespaces below `protected_share` go first, or a backlog of promoted steps would shut out a new namespace.
    has_protected_share: bool,
    /// `None` for a promoted step, so that the step goes before any share.
    share: Option<Share>,
    since: Moment,
    line: usize,
}

impl<'a> ShareOrder<'a> {
    pub fn new(snapshot: &Snapshot<'a>) -> Self {
        let Snapshot { queue, shares, fleet, .. } = *snapshot;
        let (mut steps, mut lines, mut protected_share) = (Vec::new(), Vec::new(), None);
        for line in queue.lines() {
            let start = steps.len();
            steps.extend(line);
            if steps[start..].iter().any(|step| snapshot.is_promoted(step)) {
                steps[start..].sort_by_key(|step| place_by_promotion(step, snapshot));
                protected_share.get_or_insert_with(|| shares.even_share(queue, fleet.usable_gpus().half()));
            }
            lines.push(Line { left: start..steps.len(), has_left_one_waiting: false, is_shortest_first: false });
        }
        let mut order = Self { steps, lines, heads: BinaryHeap::new(), current: None, protected_share };
        for line in 0..order.lines.len() {
            order.add_head(line, snapshot);
        }
        order
    }

    /// The step to serve next. A step stays first in its line until it is finished or left waiting, but each call
    /// compares the namespaces again, with what the round has granted them.
    pub fn next(&mut self, snapshot: &Snapshot) -> Option<&'a QueuedStep> {
        if let Some(line) = self.current {
            self.add_head(line, snapshot);
        }
        self.current = self.heads.pop().map(|Reverse(head)| head.line);
        Some(self.steps[self.lines[self.current?].left.start])
    }

    /// Moves past the current step, which can take no more.
    pub fn finish_step(&mut self) {
        if let Some(line) = self.current {
            self.lines[line].left.start += 1;
        }
    }

    /// Moves past the current step, which has found no offer.
    pub fn leave_step_waiting(&mut self) {
        if let Some(line) = self.current {
            self.lines[line].has_left_one_waiting = true;
        }
        self.finish_step();
    }

    /// Once a step in the current line is left waiting, sorts the later steps of equal priority by time limit. Short
    /// steps fit the gaps that reservations leave, and suffer most from a wait. Returns whether it sorted.
    pub fn put_shortest_first(&mut self, snapshot: &Snapshot) -> bool {
        let Some(line) = self.current.map(|line| &mut self.lines[line]) else { return false };
        if line.is_shortest_first || !line.has_left_one_waiting {
            return false;
        }
        line.is_shortest_first = true;
        self.steps[line.left.clone()].sort_by_key(|step| {
            (place_by_promotion(step, snapshot), step.position.priority, step.time_limit().unwrap_or(Duration::MAX))
        });
        true
    }

    fn add_head(&mut self, line: usize, snapshot: &Snapshot) {
        let Some(step) = self.steps[self.lines[line].left.clone()].first() else { return };
        let held = snapshot.held_by(step.namespace());
        let share = |counts_past_use| snapshot.shares.share_of(step.namespace(), held, counts_past_use);
        let has_protected_share = self.protected_share.is_some_and(|protected| share(false) >= protected);
        let head = if snapshot.is_promoted(step) {
            Head { has_protected_share, share: None, since: step.queued, line }
        } else {
            // Past use counts only for a step with GPUs. Otherwise one GPU-hour last week would put a step without
            // GPUs behind another namespace's endless work.
            Head { has_protected_share, share: Some(share(step.needs_gpus())), since: step.position.created, line }
        };
        self.heads.push(Reverse(head));
    }
}

/// Promoted steps come first, by how long they have waited. All other steps tie.
fn place_by_promotion(step: &QueuedStep, snapshot: &Snapshot) -> Moment {
    if snapshot.is_promoted(step) { step.queued } else { Moment(i64::MAX) }
}

#[cfg(test)]
mod tests {
    use crate::interface::LiveTask;
    use crate::scheduler::testing::*;

    #[test]
    fn a_namespace_is_served_by_urgency_promotion_priority_age_and_name() {
        let (a, b) = (|| job("a", 1, 1), || job("b", 1, 1));
        for (case, jobs, served) in [
            ("name", [b(), a()], "a on x"),
            ("age", [a(), b().waited(1)], "b on x"),
            ("priority", [a().waited(1), b().priority(1)], "b on x"),
            ("promotion", [a().priority(1), b().waited(40 * 3600)], "b on x"),
            ("urgency", [a().waited(40 * 3600), job("urgent", 1, 1)], "urgent on x"),
            ("one that does not fit is passed", [job("a", 2, 1), b()], "b on x"),
        ] {
            let mut scheduler = scheduler("x", &jobs);
            set_quota(&mut scheduler, "", "urgentJobs: [urgent]");
            assert_eq!(round(&mut scheduler, &[offer("x", 1, 8)]), served, "{case}");
        }
    }

    #[test]
    fn the_queue_is_listed_in_the_order_of_a_round() {
        for (case, is_preemptible, expected) in [
            ("a claim goes before an urgent job", true, "team/a urgent b"),
            ("a guarantee without a claim does not go ahead", false, "urgent b team/a"),
        ] {
            let jobs = [job("team/a", 2, 1).waited(5), job("b", 1, 1).waited(6), job("urgent", 9, 0)];
            let mut scheduler = scheduler("x", &jobs);
            set_quota(&mut scheduler, "", "urgentJobs: [urgent]");
            set_quota(&mut scheduler, "team", "guaranteed: {gpu: 2}");
            start(&mut scheduler, "other/c", LiveTask { is_preemptible, ..task("x", 8, 0) });
            scheduler.set_past_use(&[("team".into(), 10.0)].into());
            preempt(&mut scheduler, offer("x", 0, 7));
            let listed: Vec<_> = scheduler.steps_in_order(NOW).into_iter().map(|step| step.key.job).collect();
            assert_eq!(listed.join(" "), expected, "{case}");
        }
    }
}
