//! `gpujob watch`, which is also the second half of `gpujob run`.

use std::cell::RefCell;
use std::io::Write;
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use clap::Args;

use crate::shared::flags::{KubeFlags, parse_job_name};
use crate::shared::output::{self, OutputFlag, Verdict, note};
use crate::view::screen::Screen;
use crate::view::status::{earlier_results, kept_files};
use crate::view::text::prefixed;
use gpujob_client::access::status_of;
use gpujob_client::connect::Kubernetes;
use gpujob_client::logs::{Follower, Output};
use gpujob_client::watch::{Awaited, News, Watch};
use gpujob_core::api::{JobPhase, JobStatus, Reason, StepStatus};
use gpujob_core::inspect::report::Report;
use gpujob_core::model::objects::JobObject;
use gpujob_core::model::task::TaskLabel;

/// Redraw this often even if nothing changes, so that elapsed times keep counting.
const REDRAW_PERIOD: Duration = Duration::from_millis(500);
/// Saving counts as trouble only after this long, since every command that writes a file saves for a moment.
const USUAL_SAVING_TIME: Duration = Duration::from_secs(3);

#[derive(Args)]
pub struct Flags {
    /// The job's name
    #[arg(value_parser = parse_job_name)]
    job: String,
    #[command(flatten)]
    output: OutputFlag,
}

pub async fn run(flags: Flags, kube: &KubeFlags) -> Result<Verdict> {
    let kubernetes = kube.connect().await?;
    let object = kubernetes.job(&flags.job).await?;
    follow(&kubernetes, &[Awaited::new(&object)], Show::Progress(&flags.output), Vec::new()).await
}

#[derive(Clone, Copy)]
pub enum Show<'a> {
    /// The jobs' progress on stdout. With an output format, only each job's last report is printed.
    Progress(&'a OutputFlag),
    /// Why the job waits or has failed, on stderr.
    Trouble,
}

/// Goes on until every job has ended under its current spec, or an edit has replaced the work of one.
///
/// `followers` is empty, or has one for each job.
pub async fn follow(
    kubernetes: &Kubernetes,
    awaited: &[Awaited],
    show: Show<'_>,
    mut followers: Vec<Follower>,
) -> Result<Verdict> {
    let screen = RefCell::new(Screen::new(awaited.len()));
    let mut told_kept_files = vec![None; awaited.len()];
    let mut watch = Watch::new(kubernetes, awaited);
    let mut trouble = Trouble::default();
    // With followers, skip to the latest status, since an array changes faster than output can be read.
    let catches_up = !followers.is_empty();
    loop {
        match watch.wait(REDRAW_PERIOD, catches_up).await? {
            Some(News::Replaced { job, why }) => {
                note(format!(
                    "another edit has replaced the work of {job} that this command was waiting for: {why}; to follow the \
                     new work: gpujob watch {job}"
                ));
                return Ok(Verdict::Failed);
            }
            Some(News::Disconnected(error)) => {
                screen.borrow_mut().erase()?;
                note(format!("{error}; the job goes on, and so does trying"));
            }
            None => {}
        }
        let Some(jobs) = watch.jobs() else { continue };
        let reports = Vec::from_iter(jobs.iter().map(|job| Report::new(job, gpujob_edges::clock::wall())));
        let all_ended = jobs.iter().all(|job| job.has_ended());
        for (follower, job) in followers.iter_mut().zip(&jobs) {
            let job_name = if jobs.len() > 1 { format!("{}/", job.job.name) } else { String::new() };
            let print = |task: &TaskLabel, piece: Output| match piece {
                Output::Bytes(bytes) => output::write(bytes),
                Output::StderrBytes(bytes) => Ok(std::io::stderr().write_all(bytes)?),
                Output::Lines(lines) => {
                    screen.borrow_mut().erase()?;
                    output::print(prefixed(&format!("{job_name}{}", task.title()), lines))
                }
                Output::Begins
                | Output::LacksTimes
                | Output::Shortened(_)
                | Output::Gap
                | Output::UnfinishedLine(_) => Ok(()),
            };
            follower.poll(status_of(job)?, job.has_ended(), &print).await?;
        }
        for (report, told) in reports.iter().zip(&mut told_kept_files) {
            if let Some(text) = kept_files(report).filter(|text| report.phase.is_some() && told.as_ref() != Some(text))
            {
                screen.borrow_mut().erase()?;
                note(format!("gpujob/{}: {text}", report.name));
                *told = Some(text);
            }
        }
        match show {
            Show::Progress(OutputFlag { format: None }) => screen.borrow_mut().show(&reports, all_ended)?,
            Show::Progress(OutputFlag { format: Some(format) }) if all_ended => {
                reports.iter().try_for_each(|report| format.print(report))?;
            }
            Show::Progress(_) => {}
            Show::Trouble => jobs.iter().for_each(|job| trouble.show(job)),
        }
        if all_ended {
            jobs.iter().for_each(|job| warn_of_unsaved_files(job));
            return conclude(&reports, &followers);
        }
    }
}

fn warn_of_unsaved_files(job: &JobObject) {
    for step in job.status.iter().flat_map(|status| &status.steps) {
        if let Some(left_out) = step.results.as_ref().and_then(|results| results.left_out.as_ref()) {
            note(format!("warning: gpujob/{}, step {}: {left_out}", job.job.name, step.name));
        }
    }
}

fn conclude(reports: &[Report], followers: &[Follower]) -> Result<Verdict> {
    reports.iter().filter_map(earlier_results).for_each(note);
    if reports.iter().any(|report| report.phase != Some(JobPhase::Succeeded)) {
        return Ok(Verdict::Failed);
    }
    for (Report { name, .. }, follower) in reports.iter().zip(followers) {
        ensure!(
            !follower.has_unreadable_output(),
            "{name} has succeeded, but some of its output could not be read; gpujob logs {name} may still have it"
        );
    }
    Ok(Verdict::Passed)
}

/// Prints each message of a job once, and none while all steps are going well.
#[derive(Default)]
struct Trouble {
    told: Option<String>,
    saving_since: Option<Instant>,
}

impl Trouble {
    fn show(&mut self, job: &JobObject) {
        let Ok(status) = &job.status else { return };
        if let Some(message) = self.news(status, Instant::now()) {
            note(format!("gpujob/{}: {message}", job.job.name));
        }
    }

    fn news<'a>(&mut self, status: &'a JobStatus, now: Instant) -> Option<&'a str> {
        let is_well = |step: &StepStatus| step.has_reason(&[Reason::Starting, Reason::Running, Reason::Completed]);
        let message = if let Some(step) = status.steps.iter().find(|step| step.has_reason(&[Reason::SavingResults])) {
            if now < *self.saving_since.get_or_insert(now) + USUAL_SAVING_TIME {
                return None;
            }
            step.message.as_ref()?
        } else {
            self.saving_since = None;
            if !status.steps.is_empty() && status.steps.iter().all(is_well) {
                return None;
            }
            status.message.as_ref()?
        };
        if self.told.as_ref() == Some(message) {
            return None;
        }
        self.told = Some(message.clone());
        Some(message)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn saving_is_mentioned_once_and_only_if_it_lasts() {
        let step = StepStatus {
            reason: Some(Reason::SavingResults),
            message: Some("the store is full".into()),
            ..StepStatus::default()
        };
        let status = JobStatus { steps: vec![step], ..JobStatus::default() };
        let (mut trouble, start) = (Trouble::default(), Instant::now());
        let news = [0, 1, 4, 5].map(|seconds| trouble.news(&status, start + Duration::from_secs(seconds)));
        assert_eq!(news, [None, None, Some("the store is full"), None]);
    }
}
