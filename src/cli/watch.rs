//! `gpujob watch`, which is also the second half of `gpujob run`.

use std::cell::RefCell;
use std::time::Duration;

use anyhow::bail;
use clap::Args;
use futures::stream::SelectAll;
use futures::{FutureExt, StreamExt};
use kube::Client;

use super::logs::Follower;
use super::shared::kubernetes::{KubeFlags, parse_job_name, status_of};
use super::shared::output::{self, OutputFlag, note};
use super::verdict::Verdict;
use super::view::screen::Screen;
use crate::api::{JobPhase, Reason, StepStatus};
use crate::cluster::watch::{self, JobEvent};
use crate::inspect::report::Report;
use crate::model::ids::JobRef;
use crate::model::objects::JobObject;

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
    follow(&kubernetes.client, &[object.job], Show::Progress(&flags.output), Vec::new()).await
}

#[derive(Clone, Copy)]
pub enum Show<'a> {
    /// With an output format, only how each job ended is printed.
    Progress(&'a OutputFlag),
    /// Why the job waits or has failed, on stderr.
    Trouble,
}

/// Goes on until every job has ended under its current spec. If there are `followers`, there is one for each job.
pub async fn follow(
    client: &Client,
    jobs: &[JobRef],
    show: Show<'_>,
    mut followers: Vec<Follower<'_>>,
) -> anyhow::Result<Verdict> {
    let mut watches = SelectAll::new();
    for (index, job) in jobs.iter().enumerate() {
        watches.push(Box::pin(watch::watch_job(client.clone(), job).map(move |news| (index, news))));
    }
    let mut watched = WatchedJobs { jobs, latest: vec![None; jobs.len()], is_disconnected: false };
    let screen = RefCell::new(Screen::new(jobs.len()));
    let print_above_progress = |lines: Vec<String>| {
        screen.borrow_mut().erase()?;
        output::print(lines)
    };
    let mut trouble = Trouble::default();
    loop {
        // The timeout keeps the times on the screen running while nothing changes.
        let mut next = tokio::time::timeout(REDRAW_PERIOD, watches.next()).await.ok().flatten();
        while let Some((index, news)) = next {
            watched.update(index, news, &mut screen.borrow_mut())?;
            // Reading output takes longer than an array takes to change, so it would fall ever further behind.
            next = if followers.is_empty() { None } else { watches.next().now_or_never().flatten() };
        }
        let Some(reports) = watched.reports() else { continue };
        let all_ended = watched.all_ended();
        for (follower, job) in followers.iter_mut().zip(watched.latest.iter().flatten()) {
            follower.poll(status_of(job)?, job.has_ended(), &print_above_progress).await?;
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
            return Ok(Verdict::passed_if(reports.iter().all(|report| report.phase == Some(JobPhase::Succeeded))));
        }
    }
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

struct WatchedJobs<'a> {
    jobs: &'a [JobRef],
    /// The latest version of each of `jobs`, once its watch has delivered one.
    latest: Vec<Option<Box<JobObject>>>,
    /// This is set so that an outage of the API server is reported only once.
    is_disconnected: bool,
}

impl WatchedJobs<'_> {
    fn update(&mut self, index: usize, news: JobEvent, screen: &mut Screen) -> anyhow::Result<()> {
        // A job's result stands, even if the job is edited or deleted while others still run.
        if self.has_ended(index) {
            return Ok(());
        }
        match news {
            JobEvent::Changed(job) => {
                // A job whose status cannot be decoded would never be seen to end.
                status_of(&job)?;
                self.latest[index] = Some(job);
                self.is_disconnected = false;
            }
            JobEvent::Gone => bail!("{} was deleted before it ended", self.jobs[index].name),
            JobEvent::Denied(error) => return Err(error.into()),
            JobEvent::Interrupted(error) => {
                if !self.is_disconnected {
                    screen.erase()?;
                    note(format!("{error}; the job goes on, and so does trying"));
                }
                self.is_disconnected = true;
            }
        }
        Ok(())
    }

    fn has_ended(&self, index: usize) -> bool {
        self.latest[index].as_deref().is_some_and(JobObject::has_ended)
    }

    fn all_ended(&self) -> bool {
        (0..self.jobs.len()).all(|index| self.has_ended(index))
    }

    /// Returns `None` until every job has been seen.
    fn reports(&self) -> Option<Vec<Report>> {
        let mut reports = Vec::new();
        for job in &self.latest {
            reports.push(Report::new(job.as_deref()?, crate::clock::wall()));
        }
        Some(reports)
    }
}
