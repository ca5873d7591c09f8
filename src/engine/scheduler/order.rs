//! The order in which a round gives the steps their turns.

use std::cmp::Reverse;
use std::collections::BinaryHeap;
use std::ops::Range;
use std::time::Duration;

use crate::scheduler::state::cluster::Cluster;
use crate::scheduler::state::ledger::Ledger;
use crate::scheduler::state::queue::{Queue, QueuedStep};
use crate::scheduler::state::shares::{Share, Shares};
use crate::config::Scheduling;
use gpujob_core::model::time::Moment;

pub struct Turns<'a> {
    shares: &'a Shares,
    now: Moment,
    rules: Scheduling,
    /// The steps of one namespace after another.
    steps: Vec<&'a QueuedStep>,
    lines: Vec<Line>,
    /// The first step of each line but the current one.
    heads: BinaryHeap<Reverse<Turn>>,
    /// The line whose first step has its turn.
    current: Option<usize>,
    /// An even share of half the GPUs. It is worked out only while some step is promoted.
    protected_share: Option<Share>,
}

/// One namespace.
struct Line {
    /// Its steps that have not been passed over.
    left: Range<usize>,
    has_passed_one: bool,
    is_shortest_first: bool,
}

/// Lower goes first, and the fields count in this order.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
struct Turn {
    /// Without this, a backlog that is old enough would keep a newcomer waiting until all of it has run.
    has_protected_share: bool,
    /// A promoted step has none.
    share: Option<Share>,
    since: Moment,
    line: usize,
}

impl<'a> Turns<'a> {
    pub fn new(queue: &'a Queue, shares: &'a Shares, cluster: Cluster) -> Self {
        let mut turns = Self {
            shares,
            now: cluster.now.wall,
            rules: cluster.rules,
            steps: Vec::new(),
            lines: Vec::new(),
            heads: BinaryHeap::new(),
            current: None,
            protected_share: None,
        };
        let mut steps = Vec::new();
        for line in queue.lines() {
            let start = steps.len();
            steps.extend(line);
            if steps[start..].iter().any(|step| turns.is_promoted(step)) {
                steps[start..].sort_by_key(|step| turns.place_by_promotion(step));
                turns.protected_share.get_or_insert_with(|| shares.even_share(queue, cluster.fleet.usable_gpus() / 2));
            }
            turns.lines.push(Line { left: start..steps.len(), has_passed_one: false, is_shortest_first: false });
        }
        turns.steps = steps;
        for line in 0..turns.lines.len() {
            turns.add_head(line, cluster.ledger);
        }
        turns
    }

    pub fn is_promoted(&self, step: &QueuedStep) -> bool {
        step.is_promoted(self.rules, self.now)
    }

    /// Promoted steps come first, by how long they have waited. All others are equal.
    fn place_by_promotion(&self, step: &QueuedStep) -> Moment {
        if self.is_promoted(step) { step.queued } else { Moment(i64::MAX) }
    }

    /// The step whose turn it is. A step keeps its place in its line until it is passed over, but the namespaces are
    /// compared anew each time, with what the round has granted them.
    pub fn next(&mut self, ledger: &Ledger) -> Option<&'a QueuedStep> {
        if let Some(line) = self.current {
            self.add_head(line, ledger);
        }
        self.current = self.heads.pop().map(|Reverse(turn)| turn.line);
        Some(self.steps[self.lines[self.current?].left.start])
    }

    /// Ends the current step's turns in this round.
    pub fn pass_over(&mut self, is_still_waiting: bool) {
        let Some(line) = self.current else { return };
        self.lines[line].left.start += 1;
        self.lines[line].has_passed_one |= is_still_waiting;
    }

    /// Behind a step that has to wait, lets steps of equal priority go by their time limits. Short ones fit the gaps
    /// that reservations leave, and a wait matters most to them.
    ///
    /// Returns whether that may have changed whose turn it is.
    pub fn put_shortest_first(&mut self) -> bool {
        let Some(current) = self.current else { return false };
        if self.lines[current].is_shortest_first || !self.lines[current].has_passed_one {
            return false;
        }
        self.lines[current].is_shortest_first = true;
        let mut steps = std::mem::take(&mut self.steps);
        steps[self.lines[current].left.clone()].sort_by_key(|step| {
            (self.place_by_promotion(step), step.position.priority, step.time_limit().unwrap_or(Duration::MAX))
        });
        self.steps = steps;
        true
    }

    fn add_head(&mut self, line: usize, ledger: &Ledger) {
        let Some(step) = self.steps[self.lines[line].left.clone()].first() else { return };
        let claimant = ledger.claimant(step);
        let mut share = self.shares.share_of(claimant);
        let has_protected_share = self.protected_share.is_some_and(|protected| share >= protected);
        // Otherwise one GPU-hour last week would put a step behind another namespace's endless work without GPUs.
        if step.needs_gpus() {
            share = self.shares.share_with_past_use(claimant);
        }
        let turn = if self.is_promoted(step) {
            Turn { has_protected_share, share: None, since: step.queued, line }
        } else {
            Turn { has_protected_share, share: Some(share), since: step.position.created, line }
        };
        self.heads.push(Reverse(turn));
    }
}
