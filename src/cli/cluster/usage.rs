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

fn draw(usage: &Usage, canvas: Canvas) -> Vec<String> {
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
