//! `gpujob usage`

use clap::Args;
use jiff::civil::Date;
use jiff::{Span, Timestamp};

use super::shared::kubernetes::KubeFlags;
use super::shared::mesos::Installation;
use super::shared::output::OutputFlag;
use super::view::text::Canvas;
use super::view::usage::draw;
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
    installation: Installation,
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
    let kubernetes = kube.connect().await?;
    let history = flags.installation.history(&kubernetes).await?;
    let only_namespace = if flags.all_namespaces { None } else { kube.namespace.as_deref() };
    let usage = Usage::new(&history, flags.since, only_namespace);
    flags.output.print(&usage, || draw(&usage, Canvas::of_stdout()))
}
