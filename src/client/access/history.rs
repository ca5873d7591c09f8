//! Tells from launch numbers which stored rows of a deleted job, or of an earlier run, may be out of date.
//!
//! Only the records and the labels of the archived output are left of such a run. A label has no run and no outcome, and
//! nothing says which step needs which. So a step is known to have begun again only if a task repeats a stored success, or
//! if its attempts are counted from 1 again. Ordinary retries do neither.

use std::collections::{BTreeMap, BTreeSet};

use super::protocol::LaterAttempt;
use gpujob_core::api::Indexes;
use gpujob_core::model::results::RecordPlace;
use gpujob_core::model::task::TaskLabel;

const QUESTIONS_AT_ONCE: usize = 32;

/// The indexes that have succeeded, in each record that was read. A step that is no array has index 0.
pub type Successes = BTreeMap<RecordPlace, Indexes>;

/// A task, or a hit in the cache.
#[derive(Default)]
struct Launch<'a> {
    number: u64,
    step: &'a str,
    /// An index or a rank, and otherwise 0.
    index: u32,
    /// `None` if there is no archived output.
    attempt: Option<u32>,
    own_record: Option<&'a RecordPlace>,
    /// The record of a step that is no array, or of a whole array.
    whole_record: Option<&'a RecordPlace>,
}

impl Launch<'_> {
    fn run(&self) -> Option<u32> {
        self.own_record.or(self.whole_record).map(|place| place.run)
    }

    fn is_retry(&self) -> bool {
        self.attempt.is_some_and(|attempt| attempt > 1)
    }

    fn as_later_attempt(&self) -> LaterAttempt {
        LaterAttempt { step: self.step.into(), attempt: self.attempt }
    }
}

/// A step has begun again, which outdates what it and its descendants made from launch `since` until launch `at`.
struct Restart {
    since: u64,
    at: u64,
    later: LaterAttempt,
}

pub struct History<'a> {
    run: u32,
    /// In order, and without those that belong to later runs.
    launches: Vec<Launch<'a>>,
}

/// What the history says of one step's rows.
#[derive(Default)]
pub struct StepHistory {
    /// The step has begun again at this launch, and has stored something since. Earlier records are no results.
    pub first_launch_that_counts: u64,
    /// The highest index that was launched since.
    pub last_index: Option<u32>,
    last_launches: BTreeMap<u32, LastLaunch>,
    restarts: Vec<Restart>,
}

struct LastLaunch {
    number: u64,
    attempt: Option<u32>,
}

impl StepHistory {
    /// An attempt after the row's that may have outdated the row.
    pub fn later_attempt(&self, step: &str, index: Option<u32>, launch: u64) -> Option<LaterAttempt> {
        if let Some(last) = self.last_launches.get(&index.unwrap_or(0)).filter(|last| last.number > launch) {
            return Some(LaterAttempt { step: step.into(), attempt: last.attempt });
        }
        let follows =
            |restart: &&Restart| launch < restart.at && (restart.since < launch || restart.later.step == step);
        self.restarts.iter().find(follows).map(|restart| restart.later.clone())
    }
}

impl<'a> History<'a> {
    /// `records` and `tasks` are all of the job's. `latest_run` is from status, if the job exists.
    pub fn new(
        records: impl Iterator<Item = &'a RecordPlace>,
        tasks: &'a [TaskLabel],
        run: u32,
        latest_run: Option<u32>,
    ) -> Self {
        let mut by_number: BTreeMap<u64, Launch> = BTreeMap::new();
        for task in tasks.iter().filter(|task| task.is_work()) {
            let (number, index, attempt) = (task.launch, task.index.unwrap_or(0), Some(task.attempt));
            by_number.insert(number, Launch { number, step: &task.step, index, attempt, ..Launch::default() });
        }
        // An array of which no index has succeeded has a record with launch 0.
        for place in records.filter(|place| place.launch > 0) {
            let blank = Launch { number: place.launch, step: &place.step, ..Launch::default() };
            let launch = by_number.entry(place.launch).or_insert(blank);
            match place.index {
                Some(index) => (launch.index, launch.own_record) = (index, Some(place)),
                None => launch.whole_record = Some(place),
            }
        }
        let mut history = Self { run, launches: by_number.into_values().collect() };
        history.drop_later_runs(latest_run);
        history
    }

    /// A task between this run's last record and the next run's first can belong to either run. Each later run begins
    /// each index once, so an index's last beginnings there are taken for those of the later runs.
    fn drop_later_runs(&mut self, latest_run: Option<u32>) {
        let is_later = |launch: &&Launch| launch.run().is_some_and(|run| run > self.run);
        let next_record = self.launches.iter().find(is_later);
        let Some(next_run) = next_record.and_then(Launch::run).or(latest_run) else { return };
        let gap_end = next_record.map_or(u64::MAX, |launch| launch.number);
        let gap_start =
            self.launches.iter().rfind(|launch| launch.run() == Some(self.run)).map_or(0, |last| last.number);
        let mut ends = BTreeMap::new();
        for launch in self.launches.iter().filter(|launch| launch.run() == Some(next_run)) {
            ends.entry((launch.step, launch.index)).or_insert(launch.number);
        }
        let mut beginnings: BTreeMap<(&str, u32), Vec<u64>> = BTreeMap::new();
        for launch in self.launches.iter().filter(|launch| launch.number > gap_start && !launch.is_retry()) {
            if launch.number <= ends.get(&(launch.step, launch.index)).copied().unwrap_or(gap_end) {
                beginnings.entry((launch.step, launch.index)).or_default().push(launch.number);
            }
        }
        let run_count = next_run.saturating_sub(self.run) as usize;
        self.launches.retain(|launch| {
            let own = beginnings.get(&(launch.step, launch.index));
            let first_of_later_runs = own.and_then(|own| own.get(own.len().saturating_sub(run_count)));
            launch.number < gap_end && first_of_later_runs.is_none_or(|first| launch.number < *first)
        });
    }

    /// The launches from the run's first record on.
    fn of_run(&self) -> impl Iterator<Item = &Launch<'a>> {
        self.launches.iter().skip_while(|launch| launch.run() != Some(self.run))
    }

    /// The error names records that have to be added to `successes` first.
    pub fn of_step(&self, step: &str, successes: &Successes) -> Result<StepHistory, BTreeSet<&'a RecordPlace>> {
        let mut restarts = self.repeated_successes(successes)?;
        restarts.extend(self.new_counts_before(step));
        let own = || self.of_run().filter(|launch| launch.step == step);
        let last_record = own().filter(|launch| launch.run().is_some()).map(|launch| launch.number).max().unwrap_or(0);
        let own_restarts = restarts.iter().filter(|restart| restart.later.step == step).map(|restart| restart.at);
        let first_launch_that_counts = own_restarts.filter(|at| *at <= last_record).max().unwrap_or(0);
        let last_launch =
            |launch: &Launch| (launch.index, LastLaunch { number: launch.number, attempt: launch.attempt });
        let last_launches: BTreeMap<u32, LastLaunch> =
            own().filter(|launch| launch.number >= first_launch_that_counts).map(last_launch).collect();
        let last_index = last_launches.keys().next_back().copied();
        Ok(StepHistory { first_launch_that_counts, last_index, last_launches, restarts })
    }

    fn repeated_successes(&self, successes: &Successes) -> Result<Vec<Restart>, BTreeSet<&'a RecordPlace>> {
        let mut steps: BTreeMap<&str, Round> = BTreeMap::new();
        let mut restarts = Vec::new();
        let mut unread = BTreeSet::new();
        for launch in self.of_run() {
            let round = steps.entry(launch.step).or_default();
            // Only a first attempt shows that an array has begun again, since a retry follows what counted as a failure.
            let own_record =
                if launch.attempt == Some(1) { round.own_records.get(&launch.index).copied() } else { None };
            let mut repeated = None;
            for place in round.whole_record.into_iter().chain(own_record) {
                match successes.get(place) {
                    Some(indexes) if indexes.contains(launch.index) => repeated = Some(place.launch),
                    Some(_) => {}
                    None => drop(unread.insert(place)),
                }
            }
            if unread.len() >= QUESTIONS_AT_ONCE {
                break;
            }
            if let Some(launch_of_success) = repeated {
                let since = round.first_record.unwrap_or(launch_of_success);
                restarts.push(Restart { since, at: round.begin_again(launch), later: launch.as_later_attempt() });
            }
            round.add(launch);
        }
        if unread.is_empty() { Ok(restarts) } else { Err(unread) }
    }

    /// Finds the restarts of steps that may be ancestors of `step`, even if those store nothing. Each run counts a step's
    /// attempts from 1, so any further first attempt shows an edit or another run.
    fn new_counts_before(&self, step: &str) -> Vec<Restart> {
        let earlier_launches = self.launches.iter().take_while(|launch| launch.step != step);
        let mut counts: BTreeMap<&str, u32> = earlier_launches.map(|launch| (launch.step, 0)).collect();
        let mut restarts = Vec::new();
        for launch in self.launches.iter().filter(|launch| launch.index == 0 && !launch.is_retry()) {
            let Some(count) = counts.get_mut(launch.step) else { continue };
            *count += 1;
            if *count > self.run {
                restarts.push(Restart { since: 0, at: launch.number, later: launch.as_later_attempt() });
            }
        }
        restarts
    }
}

/// What a step has launched and stored since it last began.
#[derive(Default)]
struct Round<'a> {
    first_record: Option<u64>,
    whole_record: Option<&'a RecordPlace>,
    own_records: BTreeMap<u32, &'a RecordPlace>,
    /// The latest launches, as far back as their indexes rise.
    ascent: Option<Ascent>,
}

#[derive(Clone, Copy)]
struct Ascent {
    first_launch: u64,
    last_index: u32,
}

impl<'a> Round<'a> {
    /// Returns the first launch of the new round. An array begins at its lowest indexes, and if those had failed before,
    /// then only a higher index shows that the array has begun again.
    fn begin_again(&mut self, launch: &Launch) -> u64 {
        let ascent = self.ascent.filter(|ascent| ascent.last_index < launch.index);
        let first_launch = ascent.map_or(launch.number, |ascent| ascent.first_launch);
        let mut own_records = std::mem::take(&mut self.own_records);
        own_records.retain(|_, place| place.launch >= first_launch);
        *self = Self { own_records, ..Self::default() };
        first_launch
    }

    fn add(&mut self, launch: &Launch<'a>) {
        self.ascent = match self.ascent {
            _ if launch.whole_record.is_some() => None,
            Some(ascent) if ascent.last_index <= launch.index => Some(Ascent { last_index: launch.index, ..ascent }),
            _ if launch.is_retry() => self.ascent,
            _ => Some(Ascent { first_launch: launch.number, last_index: launch.index }),
        };
        self.own_records.extend(launch.own_record.map(|place| (launch.index, place)));
        self.whole_record = launch.whole_record.or(self.whole_record);
        if launch.run().is_some() {
            self.first_record.get_or_insert(launch.number);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Each word is a launch: `STEP[/INDEX][#ATTEMPT]`, and then `+` for a stored success or `-` for stored changes of a
    /// failure. `|` begins a run. Returns the verdict on each of the step's records in that run.
    fn verdicts(launches: &str, step: &str, run: u32, latest_run: Option<u32>) -> String {
        let (mut tasks, mut outcomes) = (Vec::new(), Successes::new());
        for (of_run, words) in (1..).zip(launches.split('|')) {
            for word in words.split_whitespace() {
                let title = word.trim_end_matches(['+', '-']);
                let (title, attempt) = title.split_once('#').unwrap_or((title, "1"));
                let (step, index) = title.split_once('/').map_or((title, None), |(step, n)| (step, n.parse().ok()));
                let (launch, attempt) = (tasks.len() as u64 + 1, attempt.parse().unwrap());
                tasks.push(TaskLabel { step: step.into(), index, attempt, launch, host: String::new() });
                let place = RecordPlace { run: of_run, step: step.into(), index, launch };
                if word.ends_with('+') {
                    outcomes.insert(place, Indexes::from_iter([index.unwrap_or(0)]));
                } else if word.ends_with('-') {
                    outcomes.insert(place, Indexes::default());
                }
            }
        }
        let history = History::new(outcomes.keys(), &tasks, run, latest_run);
        let mut read = Successes::new();
        let of_step = loop {
            match history.of_step(step, &read) {
                Ok(of_step) => break of_step,
                Err(unread) => read.extend(unread.into_iter().map(|place| (place.clone(), outcomes[place].clone()))),
            }
        };
        let mut places = Vec::from_iter(outcomes.keys().filter(|place| place.step == step && place.run == run));
        places.sort_by_key(|place| place.launch);
        let verdict = |place: &&RecordPlace| match of_step.later_attempt(step, place.index, place.launch) {
            _ if place.launch < of_step.first_launch_that_counts => "out".into(),
            Some(later) => format!("{}#{}", later.step, later.attempt.unwrap()),
            None => "ok".into(),
        };
        Vec::from_iter(places.iter().map(verdict)).join(" ")
    }

    #[test]
    fn a_job_that_has_simply_succeeded_raises_no_doubt() {
        for (launches, run, expected) in [
            ("a a#2+ b b#2+ c c#2", 1, "ok"),
            ("a b+ a#2+", 1, "ok"),
            ("a- b+ a#2- a#3+", 1, "ok"),
            ("a/0+ a/1- b/0+ a/1#2+ b/1 b/1#2+", 1, "ok ok"),
            ("b/0+ b/1 b/2+ b/1+", 1, "ok ok ok"),
            ("a+ b+ a#2+ b#2+", 1, "out ok"),
            ("a b+ c | a a#2 b b#2+ c", 1, "ok"),
            ("a b+ c | a a#2 b b#2+ c", 2, "ok"),
            ("a b+ | b+ a", 2, "ok"),
        ] {
            assert_eq!(verdicts(launches, "b", run, None), expected, "{launches}, run {run}");
        }
        assert_eq!(verdicts("a b+ | a b", "b", 1, Some(2)), "ok");
    }

    #[test]
    fn an_array_that_has_begun_again_loses_its_earlier_rows() {
        for (launches, expected) in [
            ("b/0+ b/1+ b/2+ b/0+ b/1", "out out out ok"),
            ("b/0 b/1+ b/2+ b/0+ b/1+", "out out ok ok"),
            ("b/0+ b/1 b/1+ b/0+", "out out ok"),
            ("b/0+ b/1+ b/0", "b#1 b#1"),
        ] {
            assert_eq!(verdicts(launches, "b", 1, None), expected, "{launches}");
        }
    }

    #[test]
    fn a_later_attempt_of_the_step_or_of_one_before_it_is_named() {
        for (launches, run, latest_run, expected) in [
            ("b- b#2", 1, None, "b#2"),
            ("a+ b+ a#2", 1, None, "a#2"),
            ("a/0+ a/1+ b+ a/0", 1, None, "a#1"),
            ("b+ | b", 1, None, "b#1"),
            ("a b+ | a", 1, None, "a#1"),
            ("a b+ | a b+ | a", 2, None, "a#1"),
            ("a+ b+ a#2 | a+ b+", 1, None, "a#2"),
            ("a+ b+ b | a+ b+", 1, None, "b#1"),
            ("b+ b#2 | b", 1, Some(2), "b#2"),
        ] {
            assert_eq!(verdicts(launches, "b", run, latest_run), expected, "{launches}");
        }
    }
}
