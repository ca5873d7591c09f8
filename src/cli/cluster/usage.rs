//! `gpujob usage`

use std::collections::BTreeMap;

use clap::Args;
use jiff::civil::Date;
use jiff::{Span, Timestamp};

use crate::shared::flags::{InstallationFlags, KubeFlags};
use crate::shared::output::OutputFlag;
use crate::view::text::{Canvas, table};
use gpujob_core::inspect::usage::Usage;
use gpujob_core::model::history::day_of;
use gpujob_core::model::time::Moment;

#[derive(Args)]
pub struct Flags {
    /// A date such as 2026-11-01, or a time ago such as 7d. Whole days are counted, in UTC
    #[arg(long, default_value = "30d", value_parser = parse_since, value_name = "WHEN")]
    since: Date,
    /// Count every namespace, which is the default unless -n is given
    #[arg(short = 'A', long)]
    all_namespaces: bool,
    #[command(flatten)]
    output: OutputFlag,
    #[command(flatten)]
    installation: InstallationFlags,
}

fn parse_since(text: &str) -> Result<Date, &'static str> {
    const PROBLEM: &str = "use a date such as 2026-11-01, or a time ago such as 7d";
    if let Ok(time) = text.parse::<Timestamp>() {
        return Ok(day_of(Moment(time.as_millisecond())));
    }
    if let Ok(date) = text.parse() {
        return Ok(date);
    }
    let span: Span = text.parse().map_err(|_| PROBLEM)?;
    let now = gpujob_edges::clock::wall().stamp().0.to_zoned(jiff::tz::TimeZone::UTC);
    Ok(now.checked_sub(span.abs()).map_err(|_| PROBLEM)?.date())
}

pub async fn run(flags: Flags, kube: &KubeFlags) -> anyhow::Result<()> {
    let installation = flags.installation.connect(kube).await?;
    let history = installation.history().await?;
    let only_namespace = if flags.all_namespaces { None } else { kube.namespace.as_deref() };
    let usage = Usage::new(&history, flags.since, only_namespace);
    flags.output.print(&usage, || draw(&usage, Canvas::of_stdout()))
}

const BAR_WIDTH: f64 = 24.0;
const HOURS_TITLE: &str = "GPU-HOURS";
const IDLE_TITLE: &str = "IDLE-HOURS";

struct Section<'a> {
    title: &'a str,
    held: Vec<(&'a String, &'a f64)>,
    idle: &'a BTreeMap<String, f64>,
}

fn draw(usage: &Usage, canvas: Canvas) -> Vec<String> {
    let Some(until) = usage.counted_until.as_ref().filter(|_| !usage.rows.is_empty()) else {
        return vec![format!("No GPU use has been counted since {}.", usage.since)];
    };
    let until = until.0.strftime("%Y-%m-%d %H:%M");
    let mut lines = vec![format!("{} GPU-hours from {} until {until} UTC", hours(usage.gpu_hours), usage.since)];
    let sections = [
        Section { title: "NAMESPACE", held: largest_first(&usage.namespaces), idle: &usage.idle.namespaces },
        Section { title: "MODEL", held: largest_first(&usage.models), idle: &usage.idle.models },
        Section { title: "DAY", held: usage.days.iter().collect(), idle: &usage.idle.days },
    ];
    for Section { title, held, idle } in sections {
        let largest = held.iter().map(|(_, sum)| **sum).fold(0.0, f64::max);
        let row = |(name, sum): (&String, &f64)| {
            // Rounds up, so that even a little use shows.
            let bar = canvas.glyph("█", "#").repeat((sum / largest * BAR_WIDTH).ceil() as usize);
            let share = format!("{:>4.0}%", sum / usage.gpu_hours * 100.0);
            let idle_hours = idle.get(name).copied().map_or("-".into(), hours);
            [name.clone(), right_aligned(&hours(*sum), HOURS_TITLE), share, right_aligned(&idle_hours, IDLE_TITLE), bar]
        };
        let rows = table([title, HOURS_TITLE, "SHARE", IDLE_TITLE, ""], held.into_iter().map(row));
        lines.push(String::new());
        lines.extend(rows.iter().map(|line| canvas.fit(line)));
    }
    let idle_total = match usage.idle.gpu_hours {
        Some(idle) => format!("At least {} GPU-hours were idle.", hours(idle)),
        None => "No idle time was measured.".into(),
    };
    lines.push(String::new());
    lines.extend(canvas.wrap("", &format!("{idle_total} Time that was not measured never counts as idle.")));
    lines
}

fn right_aligned(cell: &str, title: &str) -> String {
    format!("{cell:>0$}", title.len())
}

fn largest_first(sums: &BTreeMap<String, f64>) -> Vec<(&String, &f64)> {
    let mut sums: Vec<_> = sums.iter().collect();
    sums.sort_by(|(_, one), (_, other)| other.total_cmp(one));
    sums
}

fn hours(hours: f64) -> String {
    if hours < 1.0 { format!("{hours:.3}") } else { format!("{hours:.1}") }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn idle_hours_stand_beside_the_held_ones_and_are_never_zero_for_lack_of_a_measurement() {
        console::set_colors_enabled(false);
        let history = serde_json::from_value(json!({"countedUntil": 86_400,
            "gpuSeconds": {"1970-01-01": {"speech": {"t4": 7200}, "vision": {"a100": 14_400, "t4": 7200}}},
            "idleGpuSeconds": {"1970-01-01": {"vision": {"a100": 3600, "t4": 9000}}},
        }))
        .unwrap();
        let usage_of = |namespace| Usage::new(&history, Date::ZERO, namespace);
        let canvas = Canvas { is_terminal: false, width: 80, height: 24 };
        assert_eq!(
            draw(&usage_of(None), canvas)[2..],
            [
                "NAMESPACE  GPU-HOURS  SHARE  IDLE-HOURS",
                "vision           6.0    75%         3.0  ########################",
                "speech           2.0    25%           -  ########",
                "",
                "MODEL  GPU-HOURS  SHARE  IDLE-HOURS",
                "a100         4.0    50%         1.0  ########################",
                "t4           4.0    50%         2.0  ########################",
                "",
                "DAY         GPU-HOURS  SHARE  IDLE-HOURS",
                "1970-01-01        8.0   100%         3.0  ########################",
                "",
                "At least 3.0 GPU-hours were idle. Time that was not measured never counts as idle.",
            ]
        );
        let unmeasured = usage_of(Some("speech"));
        assert!(draw(&unmeasured, canvas).last().unwrap().starts_with("No idle time was measured."));
        assert_eq!(json!(unmeasured)["rows"][0]["idleGpuSeconds"], json!(null));
    }
}
