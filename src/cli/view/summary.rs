//! The lines that sum up a job, which `status` and `watch` both show.

use console::style;

use super::text::{Canvas, duration, phase};
use gpujob_core::api::StepPhase;
use gpujob_core::inspect::report::Report;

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

/// Shows why each failed step failed, unless the job's own message says so, and the end of its output.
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
