//! `gpujob watch`, which is also the second half of `gpujob run`.

use std::cell::RefCell;
use std::time::Duration;

use anyhow::{bail, ensure};
use clap::Args;
use futures::stream::SelectAll;
use futures::{FutureExt, StreamExt};
use kube::Client;

use super::awaited::Awaited;
use super::logs::Follower;
use super::shared::kubernetes::{KubeFlags, parse_job_name, status_of};
use super::shared::output::{self, OutputFlag, note};
use super::verdict::Verdict;
use super::view::screen::Screen;
use super::view::summary::{earlier_results, kept_files};
use gpujob_core::api::{JobPhase, Reason, StepStatus};
use gpujob_core::inspect::report::Report;
use gpujob_core::model::ids::JobRef;
use gpujob_core::model::objects::JobObject;
use gpujob_edges::kubernetes::watch::{self, JobEvent};

const REDRAW_PERIOD: Duration = Duration::from_millis(500);

#[derive(Args)]
pub struct Flags {
    /// The job's name
    #[arg(value_parser = parse_job_name)]
    job: String,
    #[command(flatten)]
    output: OutputFlag,
}

pub async fn run(flags: Flags, kube: &KubeFlags) -> anyhow::Result<Verdict> {
    let kubernetes = kube.connect().await?;
    let object = kubernetes.job(&flags.job).await?;
    follow(&kubernetes.client, vec![Awaited::new(&object)], Show::Progress(&flags.output), Vec::new()).await
}

#[derive(Clone, Copy)]
pub enum Show<'a> {
    /// With an output format, only how each job ended is printed.
    Progress(&'a OutputFlag),
    /// Why the job waits or has failed, on stderr.
    Trouble,
}

/// Goes on until every job has ended under its current spec, or an edit has replaced the work of one.
///
/// If there are `followers`, there is one for each job.
pub async fn follow(
    client: &Client,
    awaited: Vec<Awaited>,
    show: Show<'_>,
    mut followers: Vec<Follower<'_>>,
) -> anyhow::Result<Verdict> {
    let jobs: Vec<JobRef> = awaited.iter().map(|awaited| awaited.job.clone()).collect();
    let mut watches = SelectAll::new();
    for (index, job) in jobs.iter().enumerate() {
        watches.push(Box::pin(watch::watch_job(client.clone(), job).map(move |news| (index, news))));
    }
    let mut watched = WatchedJobs { awaited, latest: vec![None; jobs.len()], is_disconnected: false };
    let screen = RefCell::new(Screen::new(jobs.len()));
    let print_above_progress = |lines: Vec<String>| {
        screen.borrow_mut().erase()?;
        output::print(lines)
    };
    let mut trouble = Trouble::default();
    let mut told_kept_files = vec![None; jobs.len()];
    loop {
        // The timeout keeps the times on the screen running while nothing changes.
        let mut next = tokio::time::timeout(REDRAW_PERIOD, watches.next()).await.ok().flatten();
        while let Some((index, news)) = next {
            if let Some(why) = watched.update(index, news, &mut screen.borrow_mut())? {
                let name = &jobs[index].name;
                note(format!(
                    "another edit has replaced the work of {name} that this command was waiting for: {why}; to follow the \
                     new work: gpujob watch {name}"
                ));
                return Ok(Verdict::Failed);
            }
            // Reading output takes longer than an array takes to change, so it would fall ever further behind.
            next = if followers.is_empty() { None } else { watches.next().now_or_never().flatten() };
        }
        let Some(reports) = watched.reports() else { continue };
        let all_ended = watched.all_ended();
        for (follower, job) in followers.iter_mut().zip(watched.latest.iter().flatten()) {
            follower.poll(status_of(job)?, job.has_ended(), &print_above_progress).await?;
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
            Show::Trouble => watched.latest.iter().flatten().for_each(|job| trouble.show(job)),
        }
        if all_ended {
            return conclude(&reports, &followers);
        }
    }
}

fn conclude(reports: &[Report], followers: &[Follower]) -> anyhow::Result<Verdict> {
    reports.iter().filter_map(earlier_results).for_each(note);
    if reports.iter().any(|report| report.phase != Some(JobPhase::Succeeded)) {
        return Ok(Verdict::Failed);
    }
    for (Report { name, .. }, follower) in reports.iter().zip(followers) {
        ensure!(
            !follower.has_unreadable_output,
            "{name} has succeeded, but some of its output could not be read; gpujob logs {name} may still have it"
        );
    }
    Ok(Verdict::Passed)
}

/// Tells each message once, unless all is going well.
#[derive(Default)]
struct Trouble {
    told: Option<String>,
}

impl Trouble {
    fn show(&mut self, job: &JobObject) {
        let Ok(status) = &job.status else { return };
        let is_well = |step: &StepStatus| step.has_reason(&[Reason::Starting, Reason::Running, Reason::Completed]);
        if let Some(message) = &status.message
            && (status.steps.is_empty() || !status.steps.iter().all(is_well))
            && self.told.as_ref() != Some(message)
        {
            note(format!("gpujob/{}: {message}", job.job.name));
            self.told = Some(message.clone());
        }
    }
}

struct WatchedJobs {
    awaited: Vec<Awaited>,
    /// The latest version of each job, once its watch has delivered one.
    latest: Vec<Option<Box<JobObject>>>,
    /// This is set so that an outage of the API server is reported only once.
    is_disconnected: bool,
}

impl WatchedJobs {
    /// Returns what has replaced the job's awaited work, if anything has.
    fn update(&mut self, index: usize, news: JobEvent, screen: &mut Screen) -> anyhow::Result<Option<String>> {
        // A job's result stands, even if the job is edited or deleted while others still run.
        if self.has_ended(index) {
            return Ok(None);
        }
        match news {
            JobEvent::Changed(job) => {
                // A job whose status cannot be decoded would never be seen to end.
                status_of(&job)?;
                if let Some(why) = self.awaited[index].why_replaced(&job) {
                    return Ok(Some(why));
                }
                self.latest[index] = Some(job);
                self.is_disconnected = false;
            }
            JobEvent::Gone => bail!("{} was deleted before it ended", self.awaited[index].job.name),
            JobEvent::Denied(error) => return Err(error.into()),
            JobEvent::Interrupted(error) => {
                if !self.is_disconnected {
                    screen.erase()?;
                    note(format!("{error}; the job goes on, and so does trying"));
                }
                self.is_disconnected = true;
            }
        }
        Ok(None)
    }

    fn has_ended(&self, index: usize) -> bool {
        self.latest[index].as_deref().is_some_and(JobObject::has_ended)
    }

    fn all_ended(&self) -> bool {
        (0..self.latest.len()).all(|index| self.has_ended(index))
    }

    /// Returns `None` until every job has been seen.
    fn reports(&self) -> Option<Vec<Report>> {
        let mut reports = Vec::new();
        for job in &self.latest {
            reports.push(Report::new(job.as_deref()?, gpujob_edges::clock::wall()));
        }
        Some(reports)
    }
}
