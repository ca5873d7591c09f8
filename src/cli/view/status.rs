//! The output of `gpujob status`: a list of jobs, or one job in detail. `watch` shares the lines that sum up a job.

use console::{style, truncate_str};

use super::text::{Canvas, duration, phase, table};
use super::timeline;
use gpujob_core::api::{Reason, StepPhase};
use gpujob_core::inspect::report::{Array, ArrayValue, Attempt, Report};
use gpujob_core::inspect::text::{counted, sanitize};

const MAX_VALUE_ROWS: usize = 20;
const MAX_EXCERPT_WIDTH: usize = 100;
const DIGEST_DIGITS: usize = 8;

pub fn job_table(reports: &[Report], with_namespace: bool, canvas: Canvas) -> Vec<String> {
    let rows = reports.iter().map(|job| {
        let name = if with_namespace { format!("{}/{}", job.namespace, job.name) } else { job.name.clone() };
        [sanitize(&name), phase(job.phase), job.progress(), format!("{:.2}", job.gpu_hours), job.message.clone()]
    });
    let lines = table(["NAME", "PHASE", "STEPS", "GPU-HOURS", "MESSAGE"], rows);
    lines.iter().map(|line| canvas.fit(line)).collect()
}

pub fn job_details(job: &Report, canvas: Canvas) -> Vec<String> {
    let mut lines = vec![format!("{}/{}", job.namespace, headline(job))];
    lines.extend(canvas.wrap("", &job.message));
    if job.steps.is_empty() {
        return lines;
    }
    lines.push(String::new());
    lines.extend(timeline::draw(job, canvas));
    lines.extend(attempt_table(job, canvas));
    lines.extend(address_table(job, canvas));
    for step in &job.steps {
        if let Some(array) = &step.array {
            lines.push(String::new());
            lines.extend(canvas.wrap("", &array_summary(&step.name, array)));
            lines.extend(value_table(job, array, canvas));
            if array.has_outputs && array.succeeded > 0 {
                lines.extend(
                    canvas.wrap("  ", &format!("For each index's outputs: gpujob status {} --outputs", job.name)),
                );
            }
        }
    }
    let parameters = job.parameters.iter().map(|(name, value)| [sanitize(name), excerpt(value)]);
    lines.extend(section(table(["PARAMETER", "VALUE"], parameters), canvas));
    lines.extend(output_table(job, canvas));
    lines.extend(artifact_table(job, canvas));
    lines.extend(result_notes(job, canvas));
    for text in [earlier_results(job), kept_files(job)].into_iter().flatten() {
        lines.extend(section(canvas.wrap("", &text), canvas));
    }
    lines.extend(other_messages(job, canvas));
    lines.extend(failures(job, canvas));
    lines.extend(section(gpu_receipt(job, "", canvas), canvas));
    lines
}

/// `prefix` goes before each line of the receipt.
pub fn gpu_receipt(job: &Report, prefix: &str, canvas: Canvas) -> Vec<String> {
    let mut lines = Vec::new();
    for line in &job.gpu_receipt {
        lines.extend(canvas.wrap("", &format!("{prefix}{line}")));
    }
    if job.steps.iter().filter_map(|step| step.gpu.as_ref()).any(|gpu| gpu.running_tasks > 0) {
        lines.extend(canvas.wrap("", &format!("For what the GPUs are doing now: gpujob top {}", job.name)));
    }
    lines
}

fn array_summary(step: &str, array: &Array) -> String {
    let mut text = format!("{step}: {} of {} indexes succeeded", array.succeeded, array.size);
    if array.failed > 0 {
        text += &format!("; failed: {}", array.failed_indexes);
    }
    if array.skipped > 0 {
        text += &format!("; skipped: {}", array.skipped_indexes);
    }
    text
}

/// If not all values fit, prefers those that have failed or are running.
fn value_table(job: &Report, array: &Array, canvas: Canvas) -> Vec<String> {
    let mut shown: Vec<&ArrayValue> = array.values.iter().collect();
    shown.sort_by_key(|value| (value.phase != StepPhase::Failed, value.phase != StepPhase::Running));
    shown.truncate(MAX_VALUE_ROWS);
    shown.sort_by_key(|value| value.index);
    let rows =
        shown.iter().map(|value| [format!("  {}", value.index), phase(Some(value.phase)), excerpt(&value.value)]);
    let mut lines = table(["  INDEX", "PHASE", "VALUE"], rows);
    if array.values.len() > shown.len() {
        lines.push(format!("  and {} more: gpujob status {} -o yaml", array.values.len() - shown.len(), job.name));
    }
    lines.iter().map(|line| canvas.fit(line)).collect()
}

fn output_table(job: &Report, canvas: Canvas) -> Vec<String> {
    let mut rows = Vec::new();
    for step in &job.steps {
        rows.extend(step.outputs.iter().map(|(name, text)| [step.name.clone(), sanitize(name), excerpt(text)]));
    }
    section(table(["STEP", "OUTPUT", "VALUE"], rows), canvas)
}

fn artifact_table(job: &Report, canvas: Canvas) -> Vec<String> {
    let mut rows = Vec::new();
    for step in &job.steps {
        rows.extend(
            step.artifacts.iter().map(|(name, digest)| [step.name.clone(), name.clone(), first_digits(digest)]),
        );
    }
    section(table(["STEP", "ARTIFACT", "DIGEST"], rows), canvas)
}

/// Says where each Python environment has come from, whose result each cached step has taken or why it ran, and which changed files were not saved.
fn result_notes(job: &Report, canvas: Canvas) -> Vec<String> {
    let mut lines = Vec::new();
    for step in &job.steps {
        for note in [&step.python_note, &step.cache_note, &step.left_out].into_iter().flatten() {
            lines.extend(canvas.wrap("", &format!("{}: {note}", step.name)));
        }
    }
    section(lines, canvas)
}

/// Puts a blank line before the lines, if there are any.
fn section(lines: Vec<String>, canvas: Canvas) -> Vec<String> {
    let blank = if lines.is_empty() { None } else { Some(String::new()) };
    blank.into_iter().chain(lines.iter().map(|line| canvas.fit(line))).collect()
}

pub fn excerpt(text: &str) -> String {
    let first_line = sanitize(text.lines().next().unwrap_or_default());
    let mut excerpt = truncate_str(&first_line, MAX_EXCERPT_WIDTH, "...").into_owned();
    let more_lines = text.lines().skip(1).count();
    if more_lines > 0 {
        excerpt += &format!(" (and {})", counted(more_lines, "more line"));
    }
    excerpt
}

/// Says why each waiting step waits, and which conditions were false. The job's own message has room for only one step.
fn other_messages(job: &Report, canvas: Canvas) -> Vec<String> {
    let has_branches = job.steps.iter().any(|step| step.needs.is_some());
    let mut lines = Vec::new();
    for step in &job.steps {
        let has_reason = |reason: Reason| step.reason == Some(reason.to_string());
        let waits =
            step.phase == StepPhase::Pending || has_reason(Reason::Unreachable) || has_reason(Reason::ReadingOutputs);
        if let Some(message) = &step.message
            && (has_branches && waits || has_reason(Reason::ConditionFalse))
            && !job.message.contains(message)
        {
            lines.extend(canvas.wrap("", message));
        }
    }
    section(lines, canvas)
}

fn attempt_table(job: &Report, canvas: Canvas) -> Vec<String> {
    let removed_steps = job.removed_steps.iter().map(|step| (&step.name, &step.attempts));
    let current_steps = job.steps.iter().map(|step| (&step.name, &step.attempts));
    let mut rows = Vec::new();
    let mut shows_launch_numbers = false;
    let mut shows_uploads = false;
    for (step, attempts) in removed_steps.chain(current_steps) {
        for attempt in attempts {
            rows.push(attempt_row(job, step, attempt));
            shows_uploads |= attempt.upload.is_some();
            shows_launch_numbers |= attempt.needs_launch_number;
        }
    }
    if rows.is_empty() {
        return Vec::new();
    }
    let mut lines = vec![String::new()];
    let upload_title = if shows_uploads { "UPLOAD" } else { "" };
    lines.extend(table(["STEP", "ATTEMPT", "HOST", "GPUS", "HELD", "GPU-HOURS", "REASON", upload_title], rows));
    if shows_launch_numbers {
        let hint = format!(
            "Attempts count from 1 again after an edit. Read any of them with: gpujob logs {} --launch N",
            job.name
        );
        lines.push(String::new());
        lines.extend(canvas.wrap("", &hint));
    }
    lines
}

fn address_table(job: &Report, canvas: Canvas) -> Vec<String> {
    let mut rows = Vec::new();
    for step in &job.steps {
        for attempt in &step.attempts {
            let ready = if attempt.ready == Some(true) { "yes" } else { "no" };
            for (name, address) in &attempt.addresses {
                rows.push([task_title(&step.name, attempt), name.clone(), address.clone(), ready.into()]);
            }
        }
    }
    section(table(["STEP", "PORT", "ADDRESS", "READY"], rows), canvas)
}

fn task_title(step: &str, attempt: &Attempt) -> String {
    match (attempt.index, &attempt.group) {
        (Some(index), Some(group)) => format!("{step}/{index} ({group})"),
        (Some(index), None) => format!("{step}/{index}"),
        (None, _) if attempt.builds_environment => format!("{step} (environment)"),
        (None, _) => step.into(),
    }
}

fn first_digits(digest: &str) -> String {
    digest.trim_start_matches("sha256:").chars().take(DIGEST_DIGITS).collect()
}

/// The first digits of the attempt's upload digest, marked if the job now has another upload.
fn upload_cell(job: &Report, attempt: &Attempt) -> String {
    let Some(upload) = &attempt.upload else { return String::new() };
    let digits = first_digits(upload);
    if attempt.upload == job.upload { digits } else { format!("{digits} (earlier)") }
}

fn attempt_row(job: &Report, step: &str, attempt: &Attempt) -> [String; 8] {
    let launch = if attempt.needs_launch_number { format!(" (launch {})", attempt.launch) } else { String::new() };
    let exit = match attempt.exit_code {
        None | Some(0) => String::new(),
        Some(code) => format!(" ({code})"),
    };
    [
        task_title(step, attempt),
        format!("{}{launch}", attempt.attempt),
        attempt.host.clone(),
        attempt.gpus.to_string(),
        duration(attempt.seconds),
        format!("{:.2}", attempt.gpu_hours),
        format!("{}{exit}", attempt.reason),
        upload_cell(job, attempt),
    ]
}

pub fn headline(job: &Report) -> String {
    let name = style(&job.name).bold();
    let time = duration(job.seconds);
    format!("{name}  {}  {} steps  {time}  {:.2} GPU-hours", phase(job.phase), job.progress(), job.gpu_hours)
}

pub fn earlier_results(job: &Report) -> Option<String> {
    let (name, results) = (&job.name, job.results_of_earlier_uploads.as_ref()?);
    Some(format!("the results of {results} are from earlier code; to run some again: gpujob retry {name} --from STEP"))
}

pub fn kept_files(job: &Report) -> Option<String> {
    if job.kept_files.is_empty() {
        return None;
    }
    let unnamed = (job.kept_file_count.unwrap_or(0) as usize).saturating_sub(job.kept_files.len());
    let more = if unnamed > 0 { format!(" and {unnamed} more") } else { String::new() };
    Some(format!("not replaced in the workspace, which has what a step wrote: {}{more}", job.kept_files.join(", ")))
}

/// For each failed step: the reason, unless the job's message has it, and the end of the step's output.
pub fn failures(job: &Report, canvas: Canvas) -> Vec<String> {
    let mut lines = Vec::new();
    for step in job.steps.iter().filter(|step| step.phase == StepPhase::Failed) {
        if let Some(message) = &step.message
            && !job.message.contains(message)
        {
            lines.push(String::new());
            lines.extend(canvas.wrap("", message));
        }
        if let Some(tail) = &step.log_tail {
            lines.push(String::new());
            lines.push(style(format!("The end of the output of {}:", step.name)).bold().to_string());
            lines.extend(tail.lines().map(|line| format!("  {line}")));
        }
    }
    lines
}
