//! The tables of `gpujob usage`.

use std::collections::BTreeMap;

use super::text::{Canvas, table};
use gpujob_core::inspect::usage::Usage;

const BAR_WIDTH: f64 = 24.0;
const HOURS_TITLE: &str = "GPU-HOURS";

pub fn draw(usage: &Usage, canvas: Canvas) -> Vec<String> {
    let Some(until) = usage.counted_until.as_ref().filter(|_| !usage.rows.is_empty()) else {
        return vec![format!("No GPU use has been counted since {}.", usage.since)];
    };
    let until = until.0.strftime("%Y-%m-%d %H:%M");
    let mut lines = vec![format!("{} GPU-hours from {} until {until} UTC", hours(usage.gpu_hours), usage.since)];
    let sections = [
        ("NAMESPACE", largest_first(&usage.namespaces)),
        ("MODEL", largest_first(&usage.models)),
        ("DAY", usage.days.iter().collect()),
    ];
    for (title, sums) in sections {
        let largest = sums.iter().map(|(_, sum)| **sum).fold(0.0, f64::max);
        let row = |(name, sum): (&String, &f64)| {
            // Rounds up, so that even a little use shows.
            let bar = canvas.glyph("█", "#").repeat((sum / largest * BAR_WIDTH).ceil() as usize);
            let share = format!("{:>4.0}%", sum / usage.gpu_hours * 100.0);
            [name.clone(), format!("{:>1$}", hours(*sum), HOURS_TITLE.len()), share, bar]
        };
        lines.push(String::new());
        lines.extend(
            table([title, HOURS_TITLE, "SHARE", ""], sums.into_iter().map(row)).iter().map(|line| canvas.fit(line)),
        );
    }
    lines
}

fn largest_first(sums: &BTreeMap<String, f64>) -> Vec<(&String, &f64)> {
    let mut sums: Vec<_> = sums.iter().collect();
    sums.sort_by(|(_, one), (_, other)| other.total_cmp(one));
    sums
}

fn hours(hours: f64) -> String {
    if hours < 1.0 { format!("{hours:.3}") } else { format!("{hours:.1}") }
}
