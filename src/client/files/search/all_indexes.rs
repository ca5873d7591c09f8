//! Finds a path in every index or rank of a step, and names the indexes that are left out.

use std::collections::{BTreeMap, BTreeSet};

use futures::{StreamExt, stream};

use super::caveats::Caveat;
use super::scope::{Search, not_found};
use crate::access::protocol::{FilesQuery, LogQuery};
use crate::access::{AccessResult, ErrorKind};
use crate::files::found::{Found, Item};
use crate::files::stored::StoredStep;
use crate::files::view::Extent;
use crate::logs::Selection;
use gpujob_core::api::{Indexes, StepStatus};

const SANDBOXES_AT_ONCE: usize = 4;

fn describe(indexes: &Indexes) -> String {
    format!("{} {}", if indexes.count() == 1 { "index" } else { "indexes" }, String::from(indexes.clone()))
}

/// A warning for the indexes that are not among those `searched`. Without status, the array's size is not known.
fn note_on_unsearched(
    step: &str,
    status: Option<&StepStatus>,
    last_index: Option<u32>,
    searched: &BTreeSet<u32>,
) -> Option<String> {
    let (size, why) = match status {
        Some(status) => (status.array_size?, "not started, or skipped"),
        None => (last_index.max(searched.last().copied())?.saturating_add(1), "nothing stored"),
    };
    let unsearched = Indexes::below(size).without(&searched.iter().copied().collect());
    if unsearched.is_empty() {
        return None;
    }
    Some(format!("warning: left out {} of {step}: {why}", describe(&unsearched)))
}

impl Search<'_> {
    pub(super) async fn find_in_all_indexes(&self, step: &str, mut stored: StoredStep) -> AccessResult<Found> {
        let mut indexes = std::mem::take(&mut stored.indexes);
        match (self.step_status(step), self.gang_size(step)) {
            (_, Some(size)) => indexes.extend(0..size),
            _ if !stored.is_array => return Err(not_found(format!("{step} is no array, so --all does not apply"))),
            (Some(status), None) => {
                indexes.extend(status.completed_indexes.iter().chain(status.failed_indexes.iter()));
                indexes.extend(status.tasks.iter().filter(|task| task.attempt > 0).filter_map(|task| task.index));
            }
            (None, None) => {}
        }
        let is_all_stored = indexes
            .iter()
            .all(|index| stored.files.get(index).is_some_and(|files| files.selected.extent == Extent::Whole));
        let launches = if is_all_stored { BTreeMap::new() } else { self.known_launches(step).await };
        let mut searches = Vec::new();
        for &index in &indexes {
            let launch = launches.get(&index).copied();
            let task = FilesQuery { step: Some(step.into()), index: Some(index), launch, ..FilesQuery::default() };
            searches.push((task, stored.files.remove(&index)));
        }
        let mut outcomes = stream::iter(searches)
            .map(|(task, stored)| self.find_in_task(task, stored, true))
            .buffered(SANDBOXES_AT_ONCE);

        let mut all = Found { items: vec![Item::folder(String::new(), 0)], ..Found::default() };
        let mut caveats: BTreeMap<Caveat, Indexes> = BTreeMap::new();
        let mut lacking = Indexes::default();
        let mut unreadable: BTreeMap<String, Indexes> = BTreeMap::new();
        let mut last_error = not_found(format!("no index of {step} has run"));
        for &index in &indexes {
            match outcomes.next().await {
                Some(Ok(of_task)) => {
                    all.add_index(index, of_task.found);
                    of_task.caveats.into_iter().for_each(|caveat| caveats.entry(caveat).or_default().insert(index));
                }
                Some(Err(error)) => {
                    let has_failed = self.step_status(step).is_some_and(|step| step.failed_indexes.contains(index));
                    let is_absent = error.kind == ErrorKind::NotFound && (has_failed || !self.has_sandboxes(step));
                    if is_absent || error.is_missing_file() {
                        lacking.insert(index);
                    } else {
                        unreadable.entry(error.message.clone()).or_default().insert(index);
                    }
                    last_error = error;
                }
                None => {}
            }
        }
        if all.items.len() == 1 {
            return Err(last_error);
        }
        all.notes.extend(note_on_unsearched(step, self.step_status(step), stored.last_index, &indexes));
        if !lacking.is_empty() {
            all.notes.push(format!(
                "warning: left out {} of {step}, where there is no such file or folder",
                describe(&lacking)
            ));
        }
        for (caveat, indexes) in caveats {
            all.notes.push(caveat.explain(self.step_status(step), &format!("{} of {step}", describe(&indexes))));
        }
        all.problems.extend(unreadable.iter().map(|(why, indexes)| format!("{} of {step}: {why}", describe(indexes))));
        Ok(all)
    }

    /// The latest launch of each index, as far as one search finds it. The server looks for the others one by one.
    async fn known_launches(&self, step: &str) -> BTreeMap<u32, u64> {
        let query = LogQuery { step: Some(step.into()), ..LogQuery::default() };
        if self.has_sandboxes(step)
            && let Ok(list) = self.lister.gateway.tasks(&self.source.job, &query).await
        {
            let latest = Selection { step: Some(step.into()), ..Selection::default() }.pick(list.tasks, self.status);
            return latest.iter().filter_map(|task| Some((task.label.index?, task.label.launch))).collect();
        }
        BTreeMap::new()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_indexes_that_have_not_run_or_stored_nothing_are_named() {
        let array = StepStatus { array_size: Some(6), ..StepStatus::default() };
        let note = |status, last_index, searched: &[u32]| {
            note_on_unsearched("a", status, last_index, &searched.iter().copied().collect()).unwrap_or_default()
        };
        assert_eq!(note(Some(&array), None, &[0, 1, 2]), "warning: left out indexes 3-5 of a: not started, or skipped");
        assert_eq!(note(None, None, &[0, 2]), "warning: left out index 1 of a: nothing stored");
        assert_eq!(note(None, Some(4), &[0, 2, 3]), "warning: left out indexes 1,4 of a: nothing stored");
        assert_eq!(note(None, Some(1), &[0, 1]), "");
    }
}
