//! Converts `--array`, whose task ids may have gaps, to a step's array, whose indexes count from 0.

use std::collections::BTreeSet;

use super::directives::{Directive, Directives};
use super::values::{number, positive};
use super::variables::Variables;
use gpujob_core::api::{Array, MAX_INDEXES, MAX_PARALLELISM, MAX_VALUES, OnFailure};

/// Up to this many evenly spaced ids are listed as values, for `gpujob status`. More are computed from the index.
const MAX_EVEN_VALUES: usize = 1000;

struct Request {
    ids: Vec<u32>,
    cap: Option<u32>,
}

pub fn read(directives: &mut Directives, directive: &Directive, variables: &mut Variables) -> Result<Array, String> {
    let expected = format!("up to {MAX_INDEXES} ids, such as 0-99, 1,3,5-7, 0-30:10 or 0-99%4");
    let Request { ids, cap } = directive.parse(parse, &expected)?;
    let count = ids.len() as u32;
    let (min, max) = (ids[0], ids[ids.len() - 1]);
    let spacing = ids.get(1).map_or(1, |second| second - min);
    let is_even = ids.windows(2).all(|pair| pair[1] - pair[0] == spacing);
    variables.set("SLURM_ARRAY_TASK_COUNT", count);
    variables.set("SLURM_ARRAY_TASK_MIN", min);
    variables.set("SLURM_ARRAY_TASK_MAX", max);
    variables.set("SLURM_ARRAY_TASK_STEP", if is_even { spacing } else { 1 });

    let wanted_at_once = cap.filter(|cap| *cap > 0).unwrap_or(count).min(count);
    if wanted_at_once > MAX_PARALLELISM {
        directives.note(directive, format!("at most {MAX_PARALLELISM} tasks run at once"));
    }
    let parallelism = Some(wanted_at_once.min(MAX_PARALLELISM));
    let mut array = Array { parallelism, on_failure: Some(OnFailure::Continue), ..Array::default() };
    let ids_are_indexes = max == count - 1;
    if ids_are_indexes || is_even && ids.len() > MAX_EVEN_VALUES {
        array.count = Some(count);
    } else if ids.len() <= MAX_VALUES {
        array.values = Some(ids.iter().map(u32::to_string).collect());
    } else {
        return Err(directive.error(format!("has over {MAX_VALUES} ids that are not evenly spaced; split the array")));
    }
    if !ids_are_indexes {
        directives.note(directive, format!("gpujob's --index counts from 0, so task {min} is index 0"));
    }
    Ok(array)
}

/// The ids are sorted, and there is at least one.
fn parse(text: &str) -> Option<Request> {
    let (ranges, cap) = match text.split_once('%') {
        Some((ranges, cap)) => (ranges, Some(number(cap)?)),
        None => (text, None),
    };
    let mut ids = BTreeSet::new();
    let mut written = 0;
    for range in ranges.trim_start_matches('[').trim_end_matches(']').split(',') {
        let (bounds, spacing) = range.split_once(':').unwrap_or((range, "1"));
        let (first, last) = bounds.split_once('-').unwrap_or((bounds, bounds));
        let (first, last, spacing) = (number(first)?, number(last)?, positive(spacing)?);
        written += u64::from(last.checked_sub(first)? / spacing) + 1;
        if written > u64::from(MAX_INDEXES) {
            return None;
        }
        ids.extend((first..=last).step_by(spacing as usize));
    }
    Some(Request { ids: ids.into_iter().collect(), cap })
}
