//! `gpujob queue`

use std::collections::BTreeSet;

use clap::Args;
use console::style;

use crate::shared::flags::{InstallationFlags, KubeFlags};
use crate::shared::output::{OutputFlag, note};
use crate::view::text::{Canvas, duration, rows_left_out, table};
use gpujob_client::reports::Surroundings;
use gpujob_core::inspect::queue::{Queue, QueuedStep, RunningStep};
use gpujob_core::model::forecast::NoBasis;
use gpujob_core::model::time::Moment;

#[derive(Args)]
pub struct Flags {
    /// Show the jobs of every namespace, which is the default where that is allowed and -n is not given
    #[arg(short = 'A', long)]
    all_namespaces: bool,
    #[command(flatten)]
    output: OutputFlag,
    #[command(flatten)]
    installation: InstallationFlags,
}

pub async fn run(flags: Flags, kube: &KubeFlags) -> anyhow::Result<()> {
    let installation = flags.installation.connect(kube).await?;
    let kubernetes = &installation.kubernetes;
    // All jobs are read even with -n, since one namespace's places in the queue depend on the other namespaces.
    let visible = kubernetes.all_jobs_if_allowed().await?;
    let surroundings = Surroundings::read(&installation, visible.are_all).await;
    surroundings.problems.iter().for_each(note);
    let now = gpujob_edges::clock::wall();
    let mut queue = surroundings.queue(&visible.jobs, now);
    if kube.namespace.is_some() && !flags.all_namespaces {
        queue.keep_only(&kubernetes.namespace);
    }
    flags.output.print(&queue, || draw(&queue, now, Canvas::of_stdout()))
}

const MAX_ROWS: usize = 50;

fn draw(queue: &Queue, now: Moment, canvas: Canvas) -> Vec<String> {
    let mut lines = if queue.running.is_empty() { vec!["Nothing runs.".into()] } else { running_table(queue, canvas) };
    lines.push(String::new());
    if queue.waiting.is_empty() {
        lines.push("Nothing waits.".into());
        return lines;
    }
    lines.extend(waiting_table(queue, now, canvas));
    lines.push(String::new());
    for note in notes(queue) {
        lines.extend(canvas.wrap("", note).into_iter().map(|line| style(line).dim().to_string()));
    }
    lines
}

fn running_table(queue: &Queue, canvas: Canvas) -> Vec<String> {
    let row = |step: &RunningStep| {
        let first_host = step.hosts.first().cloned().unwrap_or_default();
        let hosts = if step.hosts.len() > 1 { format!("{first_host} +{}", step.hosts.len() - 1) } else { first_host };
        let left =
            if step.stopping { "stopping".into() } else { step.seconds_left.map_or("no limit".into(), duration) };
        let mark = if step.preemptible { " *" } else { "" };
        let name = format!("{}/{}{mark}", step.namespace, step.job);
        [name, step.step.clone(), step.gpus.to_string(), hosts, duration(step.seconds), left]
    };
    let rows = queue.running.iter().take(MAX_ROWS).map(row).collect();
    let mut lines = fitted(["RUNNING", "STEP", "GPUS", "ON", "FOR", "TIME LEFT"], rows, &[0, 1, 3], canvas);
    lines.extend(rows_left_out(queue.running.len(), MAX_ROWS));
    if queue.running.iter().take(MAX_ROWS).any(|step| step.preemptible) {
        lines.push(style("* preemptible").dim().to_string());
    }
    lines
}

fn waiting_table(queue: &Queue, now: Moment, canvas: Canvas) -> Vec<String> {
    let row = |queued: &QueuedStep| {
        let step = &queued.step;
        let start = match (&queued.expected_start, queued.no_estimate) {
            (Some(start), _) if Moment::from(start) <= now => "now".into(),
            (Some(start), _) => format!("in {}", duration(Moment::from(start).since(now).as_secs())),
            (None, Some(NoBasis::CannotStart)) => "never".into(),
            (None, Some(_)) => "unknown".into(),
            (None, None) => "-".into(),
        };
        [
            queued.place.map_or("-".into(), |place| format!("{place}{}", if queued.urgent { "!" } else { "" })),
            format!("{}/{}", step.namespace, step.job),
            step.step.clone(),
            step.gpus.to_string(),
            duration(step.seconds),
            step.reason.clone(),
            start,
        ]
    };
    let rows = queue.waiting.iter().take(MAX_ROWS).map(row).collect();
    let mut lines = fitted(["#", "WAITING", "STEP", "GPUS", "FOR", "REASON", "STARTS"], rows, &[1, 2], canvas);
    lines.extend(rows_left_out(queue.waiting.len(), MAX_ROWS));
    lines
}

/// Cuts the widest cells of the `flexible` columns until the table fits the terminal, so that the times stay in view.
fn fitted<const N: usize>(
    header: [&str; N],
    mut rows: Vec<[String; N]>,
    flexible: &[usize],
    canvas: Canvas,
) -> Vec<String> {
    const NARROWEST: usize = 8;
    loop {
        let lines = table(header, rows.clone());
        let cells = rows.iter().flat_map(|row| flexible.iter().map(|column| &row[*column]));
        let widest = cells.map(|cell| console::measure_text_width(cell)).max().unwrap_or(0);
        if widest <= NARROWEST || lines.iter().all(|line| canvas.fit(line) == *line) {
            return lines;
        }
        for row in &mut rows {
            for &column in flexible
                .iter()
                .filter(|column| console::measure_text_width(&row[**column]) == widest)
                .collect::<Vec<_>>()
            {
                row[column] = console::truncate_str(&row[column], widest - 1, "…").into();
            }
        }
    }
}

fn notes(queue: &Queue) -> Vec<&'static str> {
    let shown = || queue.waiting.iter().take(MAX_ROWS);
    let mut notes = Vec::new();
    if shown().any(|queued| queued.urgent) {
        notes.push("!: an urgent job.");
    }
    if shown().any(|queued| queued.expected_start.is_some()) {
        notes.push("Starts assume that every task uses its whole time limit, and no job arrives.");
    }
    for reason in shown().filter_map(|queued| queued.no_estimate).collect::<BTreeSet<_>>() {
        notes.push(match reason {
            NoBasis::NoTimeLimit => "unknown: there is no basis, since tasks in the way have no timeoutSeconds.",
            NoBasis::CannotStart => "never: not with these agents and quotas; `gpujob status JOB` says why.",
            NoBasis::TooFarBack => "unknown: the step is too far back in the queue.",
            NoBasis::ClusterNotSeen => "unknown: an estimate needs the agents, and the jobs of all namespaces.",
        });
    }
    if shown().any(|queued| queued.place.is_none()) {
        notes.push("-: it waits for something other than room; `gpujob status JOB` says what.");
    }
    notes
}
