//! Draws a Gantt chart of a job: one row for each step, all on the same time scale.

use console::{measure_text_width, style};

use super::text::{Canvas, duration, phase, table};
use gpujob_core::api::Reason;
use gpujob_core::inspect::report::{Report, Step};
use gpujob_core::inspect::timing::Span;

const MIN_BAR_WIDTH: usize = 10;
const BAR_HEADER: &str = "TIMELINE";

#[derive(Clone, Copy, PartialEq)]
enum Cell {
    Idle,
    Waiting,
    Running,
    Wasted,
}

impl Cell {
    fn draw(self, count: usize, canvas: Canvas) -> String {
        let repeated = |unicode, ascii| style(canvas.glyph(unicode, ascii).repeat(count));
        let styled = match self {
            Self::Idle => repeated(" ", " "),
            Self::Waiting => repeated("·", ".").yellow(),
            Self::Running => repeated("█", "#").green(),
            Self::Wasted => repeated("▒", "x").red(),
        };
        styled.to_string()
    }
}

pub fn draw(job: &Report, canvas: Canvas) -> Vec<String> {
    // The bars get the width that the other columns leave, so the table is first laid out without them.
    let without_bars = step_table(job, 0, canvas);
    let bar_column = without_bars.first().map_or(0, |header| measure_text_width(header) - BAR_HEADER.len());
    let bar_width = canvas.width.saturating_sub(bar_column + 1).max(MIN_BAR_WIDTH);
    let mut lines = step_table(job, bar_width, canvas);
    lines.push(legend(bar_column, canvas));
    lines
}

fn step_table(job: &Report, bar_width: usize, canvas: Canvas) -> Vec<String> {
    let rows = job.steps.iter().map(|step| {
        let is_cached = step.reason == Some(Reason::Cached.to_string());
        [
            step.name.clone(),
            if is_cached { format!("{} (cached)", phase(Some(step.phase))) } else { phase(Some(step.phase)) },
            duration(step.waiting_seconds),
            duration(step.running_seconds),
            bar(&cells(step, job.span, bar_width), canvas),
        ]
    });
    table(["STEP", "PHASE", "WAITED", "RAN", BAR_HEADER], rows)
}

/// The legend starts under the bars, or further left if it would not fit there.
fn legend(bar_column: usize, canvas: Canvas) -> String {
    let legend = format!(
        "{} waiting  {} running  {} failed or stopped",
        Cell::Waiting.draw(1, canvas),
        Cell::Running.draw(1, canvas),
        Cell::Wasted.draw(1, canvas)
    );
    let indent = bar_column.min(canvas.width.saturating_sub(measure_text_width(&legend)));
    " ".repeat(indent) + &legend
}

/// Draws each run of equal cells with one colour code.
fn bar(cells: &[Cell], canvas: Canvas) -> String {
    cells.chunk_by(PartialEq::eq).map(|equal| equal[0].draw(equal.len(), canvas)).collect()
}

fn cells(step: &Step, job_span: Span, width: usize) -> Vec<Cell> {
    let mut cells = vec![Cell::Idle; width];
    if step.waiting_seconds > 0 {
        paint(&mut cells, job_span, step.span, Cell::Waiting);
    }
    for period in &step.running_periods {
        let cell = if period.is_wasted { Cell::Wasted } else { Cell::Running };
        paint(&mut cells, job_span, period.span, cell);
    }
    cells
}

/// `cells` covers `job_span`. Fills the part that `span` covers, and at least one cell.
fn paint(cells: &mut [Cell], job_span: Span, span: Span, cell: Cell) {
    let width = cells.len();
    let column_of = |second: i64| {
        let elapsed = second.abs_diff(job_span.from) as usize;
        elapsed.saturating_mul(width) / job_span.seconds().max(1) as usize
    };
    let start = column_of(span.from).min(width.saturating_sub(1));
    let end = column_of(span.to).max(start + 1).min(width);
    cells[start..end].fill(cell);
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;
    use gpujob_core::model::objects::JobObject;
    use gpujob_core::model::time::Moment;

    fn at(minute: i64) -> Value {
        json!(Moment(minute * 60_000).stamp())
    }

    fn task(step: &str, launch: u32, from: i64, to: Option<i64>, reason: Option<&str>) -> Value {
        json!({"id": format!("uid.{step}.{launch}"), "step": step, "attempt": 1, "gpus": 2, "launchTime": at(from),
            "startTime": at(from), "endTime": to.map(at), "reason": reason,
            "state": if to.is_some() { "Ended" } else { "Running" }})
    }

    /// The job was created at minute 0, and it is now minute 40.
    fn report(status: Value) -> Report {
        let job = JobObject {
            job: Default::default(),
            version: 1,
            generation: 0,
            created: Moment(0),
            deleted: None,
            finalizers: Vec::new(),
            owner: None,
            healthy_when_running: false,
            spec: Ok(Default::default()),
            status: Ok(serde_json::from_value(status).unwrap()),
        };
        Report::new(&job, Moment(40 * 60_000))
    }

    fn drawn(report: &Report) -> Vec<String> {
        console::set_colors_enabled(false);
        draw(report, Canvas { is_terminal: false, width: 74, height: 24 })
    }

    #[test]
    fn waiting_running_and_failed_attempts_are_drawn_to_scale() {
        let report = report(
            json!({"run": 1, "gpuSeconds": 1800, "pastAttempts": [task("b", 2, 20, Some(25), Some("ExitCode"))], "steps": [
                {"name": "a", "phase": "Succeeded", "completionTime": at(15), "tasks": [task("a", 1, 5, Some(15), Some("Completed"))]},
                {"name": "b", "phase": "Running", "tasks": [task("b", 3, 30, None, None)]},
                {"name": "c", "phase": "Waiting"},
            ]}),
        );
        assert_eq!(
            drawn(&report)[..4],
            [
                "STEP  PHASE      WAITED  RAN     TIMELINE",
                "a     Succeeded  5m00s   10m00s  .....##########",
                "b     Running    10m00s  15m00s                 .....xxxxx.....##########",
                "c     Waiting    0s      0s",
            ]
        );
        assert_eq!(report.gpu_hours, 0.833);
    }

    #[test]
    fn the_time_from_a_jobs_end_to_an_edit_is_not_waiting() {
        let report = report(json!({"run": 1, "pastAttempts": [task("a", 1, 0, Some(5), Some("ExitCode"))], "steps": [
            {"name": "a", "phase": "Succeeded", "restartTime": at(25), "completionTime": at(40),
                "tasks": [task("a", 2, 30, Some(40), Some("Completed"))]},
        ]}));
        assert_eq!(drawn(&report)[1], "a     Succeeded  5m00s   15m00s  xxxxx                    .....##########");
    }

    #[test]
    fn an_attempt_on_several_nodes_runs_once_whichever_ranks_are_on_record() {
        let rank = |index: u32, attempt: u32, mut task: Value| {
            task["index"] = json!(index);
            task["attempt"] = json!(attempt);
            task
        };
        let failed = [rank(1, 1, task("a", 2, 0, Some(10), Some("ExitCode")))];
        let running = [rank(1, 2, task("a", 4, 15, None, None)), rank(2, 2, task("a", 5, 15, None, None))];
        let report = report(
            json!({"run": 1, "pastAttempts": failed, "steps": [{"name": "a", "phase": "Running", "tasks": running}]}),
        );
        assert_eq!((report.steps[0].waiting_seconds, report.steps[0].running_seconds), (5 * 60, 35 * 60));
    }
}
