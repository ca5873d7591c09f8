//! Decides whether a task has failed to start because its agent could not fetch or run the executor.
//!
//! Mesos reports that in the same words as a failure of the step's own downloads, so Mesos's stderr has to tell.

use super::{Outcome, executor_lost, executor_unavailable, launch_failure};
use gpujob_core::api::{Reason, TaskRecord};
use gpujob_core::engine_io::{Cause, MesosState, Update};
use gpujob_core::inspect::fetch_failure;
use gpujob_core::model::sandbox::{Log, Logs};
use gpujob_core::model::{ids, text};
use gpujob_core::plan::StepPlan;

const END_OF_EXECUTOR_URL: &str = "/gpujob-executor";
/// The executor begins its own lines with this.
const EXECUTOR_NOTE: &str = "gpujob-executor: ";
const LAUNCHER_NOTE: &str = "Failed to execute '";
/// A quotation is cut to this length, so that the message has room for the fix.
const MAX_QUOTED_CHARS: usize = 250;
const FIX_FOR_DOWNLOAD: &str =
    "agents must reach the controller's --advertise-address, or else install the executor and set --executor-path";
const FIX_FOR_RUNNING: &str = "the agent needs the executor's architecture, a work_dir without noexec, and the file at --executor-path if that is set";

#[derive(Clone, Copy, PartialEq)]
enum Symptom {
    ExecutorEnded,
    DownloadFailed,
    TimedOut,
}

/// A failure that the executor may have caused.
pub struct StartFailure<'a> {
    symptom: Symptom,
    task: &'a TaskRecord,
    plan: &'a StepPlan,
}

fn has_failed_before_start(update: &Update, task: &TaskRecord, plan: &StepPlan) -> bool {
    let has_executor = task.is_preparation() || !plan.plan_of_task(task.index).is_entrypoint();
    has_executor && update.state == MesosState::Failed && task.start_time.is_none()
}

/// Replaces the outcome if the agent lacks the installed executor, which is mounted into the step's image.
pub fn blame_missing_mount(outcome: Outcome, update: &Update, task: &TaskRecord, plan: &StepPlan) -> Outcome {
    let Some(path) = launch_failure::missing_host_path(&update.message.0) else { return outcome };
    let own = plan.plan_of_task(task.index);
    let path = path.trim_end_matches('/');
    let is_volume = own.volumes.iter().any(|volume| volume.host_path.trim_end_matches('/') == path);
    let is_workspace = path.rsplit('/').next().and_then(ids::folder_namespace).is_some();
    let is_python_cache =
        plan.python.as_ref().is_some_and(|python| python.site.cache_folder.trim_end_matches('/') == path);
    let has_mounted_executor = own.image.is_some() && has_failed_before_start(update, task, plan);
    if outcome.reason != Reason::LaunchFailed || !has_mounted_executor || is_volume || is_workspace || is_python_cache {
        return outcome;
    }
    let detail = format!(
        "could not run gpujob's executor: the agent has no {path:.MAX_QUOTED_CHARS$}, which --executor-path names; \
         install it there with `gpujob executor --write`"
    );
    executor_unavailable(&detail).unless_stopped(task)
}

pub fn is_failed_download(update: &Update) -> bool {
    update.cause == Cause::LaunchFailed && launch_failure::is_failed_download(&update.message.0)
}

impl<'a> StartFailure<'a> {
    /// `outcome` is what the update alone says.
    pub fn of(update: &Update, outcome: &Outcome, task: &'a TaskRecord, plan: &'a StepPlan) -> Option<Self> {
        let is_explained = matches!(outcome.reason, Reason::UnknownUser | Reason::MissingIsolator);
        if is_explained || !has_failed_before_start(update, task, plan) {
            return None;
        }
        let symptom = match update.cause {
            Cause::ExecutorTerminated => Symptom::ExecutorEnded,
            Cause::RegistrationTimeout => Symptom::TimedOut,
            Cause::LaunchFailed if launch_failure::was_cut_short(&update.message.0) => Symptom::TimedOut,
            Cause::LaunchFailed if is_failed_download(update) => Symptom::DownloadFailed,
            _ => return None,
        };
        Some(Self { symptom, task, plan })
    }

    /// Gives `None` if the failure is the step's own. `logs` is empty if the sandbox is unreadable.
    ///
    /// The outcome says that the task may have run, since an executor can start its step and die before anyone hears.
    pub fn blame_executor(&self, logs: &Logs) -> Option<Outcome> {
        let stderr = logs.mesos_stderr.as_ref();
        let outcome = if let Some(note) = stderr.and_then(why_it_cannot_run) {
            executor_unavailable(&format!("could not run gpujob's executor: {note}"))
        } else if self.symptom == Symptom::ExecutorEnded {
            // Only an executor that runs writes a log.
            if logs.own_stderr.is_some() { executor_lost() } else { self.unexplained() }
        } else if let Some(url) = stderr.and_then(fetch_failure::unfinished_url) {
            if !url.ends_with(END_OF_EXECUTOR_URL) || self.plan.fetch.iter().any(|fetch| fetch.uri == url) {
                return None;
            }
            let cause = stderr
                .and_then(|log| fetch_failure::explain(log, &self.plan.fetch))
                .unwrap_or_else(|| format!("did not download {} in time", fetch_failure::without_secrets(&url)));
            executor_unavailable(&format!(
                "could not get gpujob's executor: it {:.MAX_QUOTED_CHARS$}; {FIX_FOR_DOWNLOAD}",
                text::line(&cause)
            ))
        } else if self.may_be_own_download() {
            return None;
        } else {
            self.unexplained()
        };
        Some(outcome.unless_stopped(self.task))
    }

    fn may_be_own_download(&self) -> bool {
        let is_preparation = self.task.prepares_workspace();
        let own = self.plan.plan_of_task(self.task.index);
        let has_fetch =
            !self.task.builds_environment && own.fetch.iter().any(|fetch| own.fetches_once(fetch) == is_preparation);
        let has_pull = own.image.is_some() && !is_preparation;
        has_fetch || has_pull && self.symptom == Symptom::TimedOut
    }

    fn unexplained(&self) -> Outcome {
        executor_unavailable(&match self.symptom {
            Symptom::ExecutorEnded => format!(
                "was never seen to start, and gpujob's executor has ended; unless the host was rebooted, {FIX_FOR_RUNNING}"
            ),
            Symptom::DownloadFailed => format!("could not download gpujob's executor; {FIX_FOR_DOWNLOAD}"),
            Symptom::TimedOut => format!("did not download and start gpujob's executor in time; {FIX_FOR_DOWNLOAD}"),
        })
    }
}

/// The last complaint of the executor or of Mesos's launcher, with a fix. The executor's complaints name their own.
fn why_it_cannot_run(stderr: &Log) -> Option<String> {
    let log = String::from_utf8_lossy(&stderr.bytes.0);
    let line = log.lines().rfind(|line| line.starts_with(EXECUTOR_NOTE) || line.starts_with(LAUNCHER_NOTE))?;
    Some(match line.strip_prefix(EXECUTOR_NOTE) {
        Some(note) => text::line(note),
        None => format!("{:.MAX_QUOTED_CHARS$}; {FIX_FOR_RUNNING}", text::line(line)),
    })
}

#[cfg(test)]
mod tests {
    use Reason::{ExecutorUnavailable, FetchFailed, LaunchFailed, StartTimeout};

    use super::super::{Verdict, of_update};
    use super::*;
    use crate::jobs::testing::{live_task, plan, update};
    use gpujob_core::model::hidden::Hidden;

    const PLAIN: &str = "script: x";
    const FETCHING: &str = "script: x, fetch: [{uri: 'http://files/a'}]";
    const IN_IMAGE: &str = "script: x, image: i, volumes: [{hostPath: /data, mountPath: /data}]";
    const ENTRYPOINT: &str = "image: i";

    fn judged(fields: &str, cause: Cause, message: &str, stderr: Option<&str>) -> Outcome {
        let plan = plan(&format!("steps: [{{name: a, {fields}}}]"));
        let task = live_task("a");
        let update = update(&task, MesosState::Failed, cause, message);
        let outcome = blame_missing_mount(of_update(&update, &task, "").unwrap(), &update, &task, &plan.steps[0]);
        let mesos_stderr = stderr.map(|text| Log { bytes: Hidden(text.into()), from_start: true });
        let failure = StartFailure::of(&update, &outcome, &task, &plan.steps[0]);
        let outcome =
            failure.and_then(|it| it.blame_executor(&Logs { mesos_stderr, ..Logs::default() })).unwrap_or(outcome);
        assert!(outcome.may_have_run);
        assert!(outcome.reason != ExecutorUnavailable || outcome.verdict == Verdict::InfrastructureFailure);
        outcome
    }

    #[test]
    fn the_executor_is_blamed_if_stderr_names_it_or_the_step_downloads_nothing() {
        let failed = (Cause::LaunchFailed, "Failed to fetch all URIs for container 'c'");
        let slow = (Cause::RegistrationTimeout, "");
        let ended = (Cause::ExecutorTerminated, "Executor terminated");
        let refused = "Failed to fetch 'http://c/1/gpujob-executor': Couldn't connect";
        for (step, (cause, message), stderr, reason, says) in [
            (FETCHING, failed, Some(refused), ExecutorUnavailable, "Couldn't connect; agents must reach"),
            (FETCHING, failed, Some("Failed to fetch 'http://files/a': 404"), FetchFailed, ""),
            (FETCHING, failed, None, FetchFailed, ""),
            (PLAIN, failed, None, ExecutorUnavailable, "--advertise-address"),
            (IN_IMAGE, failed, None, ExecutorUnavailable, "--advertise-address"),
            (ENTRYPOINT, failed, Some(refused), FetchFailed, ""),
            (IN_IMAGE, slow, Some("Fetching URI 'http://c/1/gpujob-executor'"), ExecutorUnavailable, "in time"),
            (FETCHING, slow, Some("Fetching URI 'http://files/a'"), StartTimeout, ""),
            (IN_IMAGE, slow, Some(""), StartTimeout, ""),
            (PLAIN, slow, Some(""), ExecutorUnavailable, "--advertise-address"),
            (FETCHING, ended, None, ExecutorUnavailable, "noexec"),
            (PLAIN, ended, Some("Failed to execute '/x': Exec format error"), ExecutorUnavailable, "format error; the"),
            (PLAIN, ended, Some("gpujob-executor: TLS is refused\n"), ExecutorUnavailable, "executor: TLS is refused"),
            (ENTRYPOINT, ended, None, Reason::AgentLost, ""),
        ] {
            let outcome = judged(step, cause, message, stderr);
            assert!(outcome.reason == reason && outcome.detail.contains(says), "{step} {stderr:?}: {outcome:?}");
        }
    }

    #[test]
    fn a_missing_host_path_is_the_executor_unless_it_is_a_volume_the_workspace_or_the_upload() {
        for (step, path, reason, is_quoted) in [
            (IN_IMAGE, "/opt/executor", ExecutorUnavailable, true),
            (IN_IMAGE, "/data", LaunchFailed, true),
            (IN_IMAGE, "/nfs/gpujob_team_job_uid", LaunchFailed, true),
            (IN_IMAGE, "/store/gpujob-ticket-09af.tar", FetchFailed, false),
            (ENTRYPOINT, "/opt/executor", LaunchFailed, true),
        ] {
            let message = format!("Failed to launch container: Path '{path}' in HOST_PATH volume does not exist");
            let outcome = judged(step, Cause::LaunchFailed, &message, None);
            assert_eq!((outcome.reason, outcome.detail.contains(path)), (reason, is_quoted), "{path}");
        }
    }
}
