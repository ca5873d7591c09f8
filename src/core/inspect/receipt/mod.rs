//! The receipt for a job's GPUs: how many it held, for how long, and how well it used them.

mod tally;
#[cfg(test)]
mod tests;
mod wording;

use std::cmp::Reverse;

pub use self::tally::Tally;
pub use self::wording::receipt;

const MAX_LINES: usize = 10;

/// A step that has held GPUs.
pub struct GpuStep<'a> {
    pub name: &'a str,
    pub tally: &'a Tally,
}

/// A line for each step, in the order given. If there are too many steps, those with the most GPU time keep their
/// lines, and the last line sums up the others.
pub fn lines(steps: &[GpuStep], with_names: bool) -> Vec<String> {
    let own_lines = if steps.len() > MAX_LINES { MAX_LINES - 1 } else { steps.len() };
    let mut positions: Vec<usize> = (0..steps.len()).collect();
    positions.sort_by_key(|position| Reverse(steps[*position].tally.held_seconds));
    let (named, others) = positions.split_at_mut(own_lines);
    named.sort_unstable();

    let mut lines = Vec::new();
    for position in named {
        let GpuStep { name, tally } = steps[*position];
        lines.push(if with_names { format!("{name}: {}", receipt(tally)) } else { receipt(tally) });
    }
    if !others.is_empty() {
        let tallies: Vec<Tally> = others.iter().map(|position| steps[*position].tally.clone()).collect();
        lines.push(format!("{} other steps: {}", others.len(), receipt(&Tally::sum(&tallies))));
    }
    lines
}
