//! The process that sets a step up and is the parent of its processes. It knows nothing of Mesos's protocol: its stdin
//! is a socket on which it gets `Order`s and sends `Event`s.

mod checks;
mod driver;
mod gpu_watch;
mod leftovers;
mod output;
mod outputs;
mod setup;
mod vitals;
mod warning;

use std::collections::BTreeMap;
use std::future::pending;
use std::io::Write;
use std::os::fd::AsFd;
use std::os::unix::process::ExitStatusExt;
use std::path::PathBuf;
use std::process::{ExitStatus, Stdio};
use std::time::Duration;
use std::{env, fs, io};

use anyhow::{Context, Result, bail};
use nix::sys::signal::{Signal, killpg};
use nix::unistd::Pid;
use tokio::task::spawn_blocking;
use tokio::time::{Instant, sleep, sleep_until, timeout};

use self::checks::Checker;
use self::gpu_watch::GpuWatch;
use self::output::Output;
use self::setup::{HEARTBEAT_FILE, Launch};
use self::vitals::PeakMemory;
use crate::channel::{self, Event, Order, Receiver, Sender, StopCause};
use crate::folder::store::Store;
use crate::processes::{Child, Children, failure_to_start};
use crate::results::Stager;
use crate::{enter, folder};
use gpujob_contract::gpu::{GpuFault, LONGEST_CHECK_AFTER_STOP};
use gpujob_contract::instructions::{Instructions, Program, Warning, WarningSignal};
use gpujob_contract::outputs::Output as OutputValue;
use gpujob_contract::report::{Ending, KEPT_COUNT_PREFIX, KEPT_NAME_PREFIX, KeptFiles, REFUSAL_PREFIX, Report};
use gpujob_contract::sandbox::{LOG_FILE, NOTE_IN_MESOS_STDOUT, OWN_FOLDER};
use gpujob_contract::staging::Manifest;
use gpujob_contract::text;

const VALUE_VARIABLE: &str = "GPUJOB_VALUE";

struct Step {
    sandbox: PathBuf,
    task_id: String,
    instructions: Instructions,
    events: Sender,
    output: Output,
    children: Children,
    memory: PeakMemory,
    gpus: Option<GpuWatch>,
}

struct End {
    ending: Ending,
    stop: Option<StopCause>,
    /// What has kept the program from starting.
    bad_gpu: Option<GpuFault>,
}

/// What there is to report and to save.
struct Outcome {
    end: End,
    kept_files: KeptFiles,
    /// Set if the program was started, and something of the task is saved.
    stager: Option<Stager>,
}

impl Outcome {
    fn without_program(end: End, kept_files: KeptFiles) -> Self {
        Self { end, kept_files, stager: None }
    }
}

impl End {
    const STOPPED_EARLY: Self = Self { ending: Ending::StoppedEarly, stop: Some(StopCause::Ordered), bad_gpu: None };

    fn is_success(&self) -> bool {
        self.ending == (Ending::Exited { code: 0 }) && self.stop.is_none()
    }
}

impl From<Ending> for End {
    fn from(ending: Ending) -> Self {
        Self { ending, stop: None, bad_gpu: None }
    }
}

pub async fn run() -> Result<()> {
    let (events, mut orders) = channel::open(io::stdin().as_fd().try_clone_to_owned()?.into())?;
    let Some(Order::Run(instructions)) = orders.receive().await else { bail!("no instructions have come") };
    let sandbox = PathBuf::from(env::var_os("MESOS_SANDBOX").context("MESOS_SANDBOX is not set")?);
    let task_id = env::var("MESOS_EXECUTOR_ID").context("MESOS_EXECUTOR_ID")?;
    let output =
        match fs::create_dir_all(sandbox.join(OWN_FOLDER)).and_then(|()| Output::start(&sandbox.join(LOG_FILE))) {
            Ok(output) => output,
            Err(error) => {
                let why = format!("it cannot write to the sandbox: {error}; check the agent's disk");
                events.send(&Event::Ended { report: Ending::Unusable { why }.into(), stop: None }).await;
                return Ok(());
            }
        };
    writeln!(io::stdout(), "{NOTE_IN_MESOS_STDOUT}").ok();
    let (children, memory) = Default::default();
    let gpus = match &instructions.program {
        Some(program) => GpuWatch::start(&sandbox, program).await,
        None => None,
    };
    let step = Step { sandbox, task_id, instructions: *instructions, events, output, children, memory, gpus };
    let outcome = step.prepare_and_run(&mut orders).await;
    step.report(outcome, &mut orders).await;
    Ok(())
}

/// Waits for an order to stop, and returns the longest grace that it allows. There is none if the executor's other
/// process has been killed, since Mesos then gives the task's GPUs away.
async fn next_stop(orders: &mut Receiver) -> Duration {
    match orders.receive().await {
        Some(Order::Stop { grace }) => grace.unwrap_or(Duration::MAX),
        Some(Order::Run(_)) | None => Duration::ZERO,
    }
}

impl Step {
    async fn prepare_and_run(&self, orders: &mut Receiver) -> Outcome {
        let (sandbox, task_id) = (self.sandbox.clone(), self.task_id.clone());
        let Instructions { contents, program, .. } = self.instructions.clone();
        let note = self.output.note_from_thread();
        let preparation = spawn_blocking(move || {
            let index = program.as_ref().and_then(|program| program.variables.get("GPUJOB_INDEX")?.parse().ok());
            let prepared = folder::prepare(&sandbox, &task_id, index, &contents)?;
            let Some(program) = program else { return Ok((None, None, prepared.kept)) };
            let store = Store::new(&sandbox, contents.store_authorities.as_deref());
            let launch = setup::set_up(&sandbox, &task_id, prepared.directory, &program, store, &note)?;
            let directory = &launch.surroundings.directory;
            let stager = program.staging.map(|staging| Stager::new(&sandbox, directory, &contents, staging));
            Ok((Some(launch), stager, prepared.kept))
        });
        let (prepared, bad_gpu) = tokio::select! {
            biased;
            _ = next_stop(orders) => {
                folder::abandon(&self.sandbox, &self.task_id, &self.instructions.contents);
                return Outcome::without_program(End::STOPPED_EARLY, KeptFiles::default());
            }
            both = async { tokio::join!(preparation, self.check_gpus(true)) } => both,
        };
        let (launch, stager, kept) = match prepared.unwrap_or(Err(Ending::ExecutorKilled)) {
            Ok(prepared) => prepared,
            Err(ending) => {
                if let Ending::NotStarted { why } | Ending::NoUpload { why, .. } | Ending::StoreAway { why } = &ending {
                    self.output.note(&format!("{REFUSAL_PREFIX}{why}"));
                }
                return Outcome::without_program(ending.into(), KeptFiles::default());
            }
        };
        self.name_kept_files(&kept);
        let (Some(launch), Some(program)) = (launch, &self.instructions.program) else {
            return Outcome::without_program(Ending::Exited { code: 0 }.into(), kept);
        };
        let outcome = match self.refusal(&launch, bad_gpu) {
            Some(end) => Outcome::without_program(end, kept),
            None => {
                if let Some(Err(error)) = stager.as_ref().map(Stager::mark_start) {
                    self.output.note(&format!("gpujob: {error}"));
                }
                Outcome { end: self.run_program(program, &launch, orders).await, kept_files: kept, stager }
            }
        };
        if let Some(file) = launch.temporary_file {
            fs::remove_file(file).ok();
        }
        outcome
    }

    async fn check_gpus(&self, must_be_empty: bool) -> Option<GpuFault> {
        if self.instructions.program.as_ref()?.gpus.skips_checks {
            return None;
        }
        self.gpus.as_ref()?.check(must_be_empty).await
    }

    /// The end of a step whose program could not use its GPUs.
    fn refusal(&self, launch: &Launch, bad_gpu: Option<GpuFault>) -> Option<End> {
        let why = launch.driver_problem.clone().or(bad_gpu.as_ref().map(GpuFault::describe))?;
        self.output.note(&format!("{REFUSAL_PREFIX}{why}"));
        if launch.driver_problem.is_some() {
            return Some(Ending::NoDriver { why }.into());
        }
        Some(End { ending: Ending::NotStarted { why }, stop: None, bad_gpu })
    }

    /// Looks for a bad GPU unless the program has succeeded. A stopped program may have hung on one.
    async fn check_gpus_after(&self, end: &End, orders: &mut Receiver) -> Option<GpuFault> {
        let code = end.ending.exit_code()?;
        if code == 0 && end.stop.is_none() {
            return None;
        }
        // Memory in use may be the user's own: that of a `gpujob exec`, or of a process that has become another user's.
        let must_be_empty = end.stop.is_none() && !enter::was_used(&self.sandbox) && !self.children.reap();
        let limit = if end.stop.is_some() { LONGEST_CHECK_AFTER_STOP } else { Duration::MAX };
        let grace_is_over = async { sleep(next_stop(orders).await.min(self.instructions.grace)).await };
        let fault = tokio::select! {
            fault = timeout(limit, self.check_gpus(must_be_empty)) => fault.ok()??,
            () = grace_is_over => return None,
        };
        self.output.note(&format!("gpujob: {}", fault.describe()));
        Some(fault)
    }

    async fn measure_gpus(&self) {
        match &self.gpus {
            Some(gpus) => gpus.measure(&self.events).await,
            None => pending().await,
        }
    }

    fn name_kept_files(&self, kept: &KeptFiles) {
        for name in &kept.first_names {
            self.output.note(&format!("{KEPT_NAME_PREFIX}{}", text::line(name)));
        }
        if kept.count as usize > kept.first_names.len() {
            self.output.note(&format!("{KEPT_COUNT_PREFIX}{}", kept.count));
        }
    }

    async fn run_program(&self, program: &Program, launch: &Launch, orders: &mut Receiver) -> End {
        // A step can run without an entrance, and `gpujob exec` then says what is missing.
        let _entrance = launch.surroundings.open_entrance(&self.sandbox);
        let spawned = self.spawn(launch);
        self.events.send(&Event::Started).await;
        let child = match spawned {
            Ok(child) => child,
            Err(error) => {
                let (code, words) = failure_to_start(launch.argv.first().map_or("", String::as_str), &error);
                self.output.note(&words);
                return Ending::Exited { code }.into();
            }
        };
        let end = tokio::select! {
            end = self.supervise(program, launch, child, orders) => end,
            _ = self.children.keep_reaping() => Ending::ExecutorKilled.into(),
            () = self.measure_gpus() => Ending::ExecutorKilled.into(),
        };
        self.children.kill_all().await;
        end
    }

    fn spawn(&self, launch: &Launch) -> io::Result<Child> {
        let mut command = launch.surroundings.command(&launch.argv);
        command.stdin(Stdio::null()).stdout(self.output.stdout.try_clone()?).stderr(self.output.stderr.try_clone()?);
        self.children.spawn(&mut command)
    }

    /// Follows the program until the step has ended by itself, or has been stopped.
    async fn supervise(&self, program: &Program, launch: &Launch, mut child: Child, orders: &mut Receiver) -> End {
        let checker = Checker { children: &self.children, surroundings: &launch.surroundings };
        let heartbeat = self.sandbox.join(HEARTBEAT_FILE);
        let mut exit = None;
        let natural_end = async {
            let status = tokio::select! {
                biased;
                status = &mut child.end => status.ok(),
                result = checker.until_unhealthy(program.checks.liveness.as_ref()) => return Err(result),
                () = checker.report_readiness(program.checks.readiness.as_ref(), &self.events) => None,
            };
            exit = status;
            let settled = leftovers::settle(&self.children, self.instructions.grace, &self.output).await;
            match (ending_of(status), settled) {
                (Ending::Exited { code: 0 }, Err(process)) => Ok(Ending::LeftUnfinished { process }),
                (ending, _) => Ok(ending),
            }
        };
        let observation = async {
            tokio::join!(
                self.memory.follow(program.memory_sample_period, &self.events),
                vitals::follow_silence(program.idle_timeout, &heartbeat, &self.output, &self.events),
                self.warn(program.warning, child.group),
            )
        };
        let (cause, grace) = tokio::select! {
            biased;
            end = natural_end => match end {
                Ok(ending) => return ending.into(),
                Err(result) => {
                    self.output.note(&format!("gpujob: stopping, since the liveness check gets {}", result.describe()));
                    (StopCause::Unhealthy, Duration::MAX)
                }
            },
            grace = next_stop(orders) => (StopCause::Ordered, grace),
            _ = observation => return Ending::ExecutorKilled.into(),
        };
        // A step that has ended by itself just before the stop keeps its result.
        self.children.reap();
        let exit = exit.or(child.end.try_recv().ok());
        if exit.is_some() && !leftovers::is_any_awaited(&self.children) {
            return ending_of(exit).into();
        }
        self.stop(child.group, grace, orders).await;
        End { ending: ending_of(exit.or(child.end.try_recv().ok())), stop: Some(cause), bad_gpu: None }
    }

    async fn warn(&self, warning: Option<Warning>, group: Pid) {
        let Some(Warning { signal, after }) = warning else { return pending().await };
        let signal = match signal {
            WarningSignal::Usr1 => Signal::SIGUSR1,
            WarningSignal::Usr2 => Signal::SIGUSR2,
        };
        sleep(after).await;
        let mut checks = self.children.groups();
        checks.remove(&group);
        if !warning::send(signal, &checks) {
            self.output.note(&format!("gpujob: no process has a handler for {signal}, so the warning was not sent"));
        }
    }

    /// Sends SIGTERM to every process once, and kills those that outlast the grace. A later order can shorten the grace.
    async fn stop(&self, group: Pid, longest_grace: Duration, orders: &mut Receiver) {
        let deadline_after = |longest: Duration| Instant::now() + self.instructions.grace.min(longest);
        let mut deadline = deadline_after(longest_grace);
        self.events.send(&Event::Stopping).await;
        // The program's group gets the signal at one stroke, so that no child that is being forked misses it. A paused
        // process has to go on before it can act on the signal.
        let others = Vec::from_iter(self.children.live().into_iter().filter(|process| process.group != group));
        for signal in [Signal::SIGTERM, Signal::SIGCONT] {
            killpg(group, signal).ok();
            others.iter().for_each(|process| process.signal(signal));
        }
        loop {
            tokio::select! {
                biased;
                () = sleep_until(deadline) => break,
                () = self.children.until_all_have_ended() => break,
                longest = next_stop(orders) => deadline = deadline.min(deadline_after(longest)),
            }
            if deadline <= Instant::now() {
                break;
            }
        }
        self.children.kill_all().await;
    }

    /// Leaves the task's results in the sandbox, and takes an index's `outputs` there too. An order to stop does not
    /// interrupt this, since the work is done and would be lost.
    async fn stage(&self, stager: Option<Stager>, end: &End, outputs: &mut BTreeMap<String, OutputValue>) {
        let (Some(stager), Some(program)) = (stager, &self.instructions.program) else { return };
        let mut manifest = Manifest::default();
        if stager.is_index() {
            manifest.outputs = std::mem::take(outputs);
            manifest.value = program.variables.get(VALUE_VARIABLE).cloned();
        }
        let (has_succeeded, secrets) = (end.is_success(), self.instructions.secrets.clone());
        for note in spawn_blocking(move || stager.stage(manifest, has_succeeded, &secrets)).await.unwrap_or_default() {
            self.output.note(&format!("gpujob: {note}"));
        }
    }

    async fn report(self, Outcome { end, kept_files, stager }: Outcome, orders: &mut Receiver) {
        let gpu = match &self.gpus {
            Some(gpus) => gpus.finish().await,
            None => None,
        };
        let Instructions { program, secrets, .. } = &self.instructions;
        let has_succeeded = end.is_success();
        let mut outputs = match program {
            Some(program) if has_succeeded => outputs::read(&self.sandbox, &program.outputs, secrets),
            _ => BTreeMap::new(),
        };
        let (later_fault, ()) =
            tokio::join!(self.check_gpus_after(&end, orders), self.stage(stager, &end, &mut outputs));
        let End { ending, stop, bad_gpu } = end;
        let last_lines = self.output.finish();
        let mut report = Report { outputs, kept_files, gpu, bad_gpu: bad_gpu.or(later_fault), ..ending.into() };
        if !has_succeeded {
            report.log_tail = text::log_tail(&last_lines, secrets);
        }
        if program.as_ref().is_some_and(|program| program.memory_sample_period.is_some()) {
            report.peak_memory_mib = Some(self.memory.at_end_mib()).filter(|peak| *peak > 0);
        }
        self.events.send(&Event::Ended { report, stop }).await;
    }
}

/// The status is unknown only for a program that has made itself another user's, and so has outlived its stop.
fn ending_of(status: Option<ExitStatus>) -> Ending {
    match status.map(|status| (status.code(), status.signal())) {
        Some((Some(code), _)) => Ending::Exited { code: code as u8 },
        Some((_, Some(signal))) => Ending::Signalled { signal: signal as u8 },
        _ => Ending::Signalled { signal: Signal::SIGKILL as u8 },
    }
}
