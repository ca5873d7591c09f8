//! Runs real programs under `gpujob-executor step`, with this test in the place of the process that talks to Mesos.

mod gpus;
mod python;
mod staging;

use std::fs;
use std::io::{BufRead, BufReader, Write};
use std::os::fd::OwnedFd;
use std::os::unix::net::UnixStream;
use std::process::{Child, Command, Stdio};
use std::time::Duration;

use gpujob_contract::instructions::{
    Action, Check, Checks, Contents, Instructions, Probe, Program, Script, ScriptPlace, Timing, Warning, WarningSignal,
};
use gpujob_contract::log::{Entries, Entry, Stream};
use gpujob_contract::outputs::Output;
use gpujob_contract::report::{Ending, Report};
use gpujob_contract::sandbox::{LOG_FILE, WORK_FOLDER};
use serde_json::{Value, json};
use testbed::{Workdir, until};

const SUCCESS: Ending = Ending::Exited { code: 0 };
const SECOND: Duration = Duration::from_secs(1);

struct Step {
    process: Child,
    socket: BufReader<UnixStream>,
    dir: Workdir,
}

fn script(text: &str) -> Program {
    let script =
        Script { text: text.into(), interpreter: Vec::new(), file_name: "a".into(), place: ScriptPlace::Aside };
    Program { action: Action::Script(script), ..Program::default() }
}

fn command(argv: &[&str]) -> Program {
    Program { action: Action::Command(argv.iter().map(|word| word.to_string()).collect()), ..Program::default() }
}

impl Step {
    fn start(program: Program) -> Self {
        Self::start_with(program, 600 * SECOND)
    }

    fn start_with(program: Program, grace: Duration) -> Self {
        Self::start_on_path(program, grace, "/usr/bin:/bin")
    }

    fn start_on_path(program: Program, grace: Duration, path: &str) -> Self {
        Self::launch(Instructions { program: Some(program), grace, ..Instructions::default() }, path)
    }

    fn start_with_contents(program: Program, contents: Contents) -> Self {
        Self::launch(Instructions { program: Some(program), contents, ..Instructions::default() }, "/usr/bin:/bin")
    }

    fn launch(instructions: Instructions, path: &str) -> Self {
        let dir = Workdir::default();
        let (socket, steps) = UnixStream::pair().unwrap();
        socket.set_read_timeout(Some(120 * SECOND)).unwrap();
        let mut executor = Command::new(env!("CARGO_BIN_EXE_gpujob-executor"));
        executor.arg("step").env_clear().env("PATH", path).env("MESOS_EXECUTOR_ID", "uid.a.1");
        executor.env("MESOS_SANDBOX", &dir.path).stdin(OwnedFd::from(steps)).stdout(Stdio::null());
        let mut step = Self { process: executor.spawn().unwrap(), socket: BufReader::new(socket), dir };
        let secrets = vec!["hunter2".into()];
        step.order(json!({"Run": Instructions { secrets, ..instructions }}));
        step
    }

    fn order(&mut self, order: Value) {
        // The step may have ended already.
        writeln!(self.socket.get_ref(), "{order}").ok();
    }

    /// The content of the next event of this kind.
    fn next(&mut self, kind: &str) -> Value {
        let mut events = (&mut self.socket).lines().map(|line| serde_json::from_str::<Value>(&line.unwrap()).unwrap());
        events.find_map(|event| event.get(kind).cloned()).unwrap()
    }

    /// The report, and the cause of the stop if there was one.
    fn end(&mut self) -> (Report, Value) {
        let end = self.next("Ended");
        (serde_json::from_value(end["report"].clone()).unwrap(), end["stop"].clone())
    }

    fn file(&self, name: &str) -> String {
        fs::read_to_string(self.dir.path.join(WORK_FOLDER).join(name)).unwrap_or_default()
    }

    fn await_file(&self, name: &str) {
        until(name, || !self.file(name).is_empty());
    }

    fn printed(&self, streams: &[Stream]) -> String {
        let log = fs::read(self.dir.path.join(LOG_FILE)).unwrap();
        let mut bytes = Vec::new();
        for entry in Entries::new(&log, 0) {
            let Entry::Record(record) = entry else { panic!("the log has a gap") };
            if streams.contains(&record.stream) {
                bytes.extend(record.bytes);
            }
        }
        String::from_utf8(bytes).unwrap()
    }

    /// Whether any process is left of those whose ids the step has written to the file `pids`.
    fn has_left_a_process(&self) -> bool {
        assert_ne!(self.file("pids"), "");
        self.file("pids").lines().any(|pid| fs::exists(format!("/proc/{pid}")).unwrap())
    }
}

impl Drop for Step {
    fn drop(&mut self) {
        self.socket.get_ref().shutdown(std::net::Shutdown::Both).ok();
        self.process.wait().unwrap();
    }
}

#[test]
fn the_ending_is_typed_and_a_failure_has_its_last_words_without_secrets() {
    for (program, ending, log_tail) in [
        (script("echo out; echo err >&2"), SUCCESS, ""),
        (script("echo out; echo token=hunter2 >&2; exit 3"), Ending::Exited { code: 3 }, "token=***"),
        (script("printf '1%%\\r9%%\\nlast'; kill -SEGV $$"), Ending::Signalled { signal: 11 }, "9%\nlast"),
        (script("kill -40 $$"), Ending::Signalled { signal: 40 }, ""),
        (script("trap '' TERM; kill 0; exit 4"), Ending::Exited { code: 4 }, ""),
        (command(&["setsid", "sh", "-c", "sleep 0.2; exit 5"]), Ending::Exited { code: 5 }, ""),
        (command(&["pythn"]), Ending::Exited { code: 127 }, "gpujob: pythn: not found"),
    ] {
        let (report, stop) = Step::start(program).end();
        assert_eq!((&report.ending, stop), (&ending, Value::Null));
        assert!(
            report.log_tail.starts_with(log_tail) && (ending != SUCCESS || report.log_tail.is_empty()),
            "{report:?}"
        );
    }
}

#[test]
fn both_streams_are_whole_and_in_order() {
    // Each write waits until the one before it is in the log, since nothing orders writes that wait in two pipes.
    let text = r#"say() { echo "$2" >"$1"; until grep -qa "$2" "$GPUJOB_SCRATCH/../log"; do sleep 0.01; done; }
        say /dev/stdout first; say /dev/stderr second; say /dev/stdout third; seq 500000 >&2"#;
    let mut step = Step::start(script(text));
    assert_eq!(step.end().0.ending, SUCCESS);
    let numbers: String = (1..=500_000).map(|number| format!("{number}\n")).collect();
    assert!(step.printed(&[Stream::Stdout, Stream::Stderr]) == format!("first\nsecond\nthird\n{numbers}"));
    assert_eq!(step.printed(&[Stream::Stdout]), "first\nthird\n");
}

#[test]
fn variables_arrive_byte_for_byte_even_if_a_shell_would_take_them() {
    let given = [("UID", "7"), ("SECONDS", "x"), ("RANDOM", "4"), ("IFS", "1"), ("PS1", "a\n'b' $c"), ("PWD", "here")];
    let variables = given.iter().map(|(name, value)| (name.to_string(), value.to_string())).collect();
    let mut step = Step::start(Program { variables, ..command(&["env", "-0"]) });
    assert_eq!(step.end().0.ending, SUCCESS);
    let printed = step.printed(&[Stream::Stdout]);
    for (name, value) in given {
        assert!(printed.split('\0').any(|pair| pair == format!("{name}={value}")), "{name} in {printed:?}");
    }
}

#[test]
fn a_step_that_leaves_nothing_behind_reads_nothing_of_other_processes() {
    let mut others = Step::start(script("for _ in $(seq 300); do sleep 999 & done; echo >ready; wait"));
    others.await_file("ready");
    let mut step = Step::start(command(&["true"]));
    assert_eq!(step.end().0.ending, SUCCESS);
    // The process has not been reaped, so its counters are still there.
    let counters = fs::read_to_string(format!("/proc/{}/io", step.process.id())).unwrap();
    let reads: u32 = counters.lines().find_map(|line| line.strip_prefix("syscr: ")).unwrap().parse().unwrap();
    assert!(reads < 100, "{counters}");
    others.order(json!({"Stop": {"grace": null}}));
    others.end();
}

#[test]
fn a_reader_of_a_pipe_is_waited_for_and_other_leftovers_are_killed() {
    let mut step = Step::start(script(
        "sleep 999 & echo $! >>pids
         setsid env -i sleep 999 & echo $! >>pids
         (while :; do :; done) & echo $! >>pids
         tail -f /dev/null | cat & echo $! >>pids
         setsid sleep 999 <&- & echo $! >>pids
         echo data > >(cat >part; sleep 2 </dev/null; mv part uploaded)
         echo data > >(cat >read; exec <&-; sleep 2; mv read closed)",
    ));
    assert_eq!(step.end().0.ending, SUCCESS);
    assert_eq!([step.file("uploaded"), step.file("closed")], ["data\n"; 2]);
    assert!(!step.has_left_a_process());
}

#[test]
fn a_reader_that_does_nothing_for_the_grace_period_fails_the_step() {
    let mut step = Step::start_with(script("echo data > >(exec sleep 999); echo $! >pids"), SECOND);
    assert_eq!(step.end().0.ending, Ending::LeftUnfinished { process: "sleep".into() });
    assert!(!step.has_left_a_process());
}

#[test]
fn a_stop_reaches_every_process_and_waits_for_a_checkpoint() {
    let mut step = Step::start(script(
        r#"saver='trap "sleep 1; echo saved >$0; exit" TERM; echo $$ >>pids; echo >$0.ready; sleep 999 & wait'
           setsid bash -c "$saver" daemon &
           bash -c "$saver" child
           echo >next"#,
    ));
    step.await_file("daemon.ready");
    step.await_file("child.ready");
    step.order(json!({"Stop": {"grace": null}}));
    let (report, stop) = step.end();
    assert_eq!((report.ending, stop), (Ending::Signalled { signal: 15 }, json!("Ordered")));
    assert_eq!(["daemon", "child", "next"].map(|name| step.file(name)), ["saved\n", "saved\n", ""]);
    assert!(!step.has_left_a_process());
}

#[test]
fn a_step_that_has_finished_keeps_its_result_if_a_stop_comes_while_its_leftovers_are_killed() {
    let mut step = Step::start(script("(while :; do :; done) & echo $$ >pids"));
    step.await_file("pids");
    until("the program to exit", || !step.has_left_a_process());
    step.order(json!({"Stop": {"grace": null}}));
    let (report, stop) = step.end();
    assert_eq!((report.ending, stop), (SUCCESS, Value::Null));
}

#[test]
fn a_later_order_shortens_the_grace_and_so_does_the_death_of_the_other_process() {
    for hangs_up in [false, true] {
        let mut step = Step::start(script("trap '' TERM; setsid sleep 999 & echo $! >pids; wait"));
        step.await_file("pids");
        step.order(json!({"Stop": {"grace": null}}));
        if hangs_up {
            step.socket.get_ref().shutdown(std::net::Shutdown::Write).unwrap();
        } else {
            step.order(json!({"Stop": {"grace": SECOND}}));
        }
        assert_eq!(step.end().0.ending, Ending::Signalled { signal: 9 });
        assert!(!step.has_left_a_process());
    }
}

#[test]
fn a_warning_does_not_end_bash_with_an_exit_trap_and_still_reaches_one_that_traps_it() {
    let warning = Some(Warning { signal: WarningSignal::Usr1, after: 3 * SECOND });
    let wait = "until test -e warned || grep -qa 'no process' $GPUJOB_SCRATCH/../log; do sleep 0.1; done";
    let steps = ["", "trap 'echo yes >warned' USR1"]
        .map(|trap| Step::start(Program { warning, ..script(&format!("trap : EXIT\n{trap}\n{wait}")) }));
    for (mut step, warned) in steps.into_iter().zip(["", "yes\n"]) {
        assert_eq!((step.end().0.ending, step.file("warned")), (SUCCESS, warned.into()));
    }
}

#[test]
fn outputs_are_bounded_and_one_with_a_secret_stays_on_the_agent() {
    let text =
        "cd $GPUJOB_OUTPUTS; echo 0.5 >a; echo hunter2 >b; mkfifo c; ln -s /etc/passwd d; head -c 40000 /dev/zero >e
        for name in f g h; do head -c 30000 /dev/zero | tr '\\0' x >$name; done";
    let outputs = "abcdefghi".chars().map(String::from).collect();
    let (report, _) = Step::start(Program { outputs, ..script(text) }).end();
    let long = Output::Text("x".repeat(30_000));
    let expected = [
        Output::Text("0.5".into()),
        Output::HoldsSecret,
        Output::NotAFile,
        Output::NotAFile,
        Output::TooLarge,
        long.clone(),
        long,
        Output::TooLargeTogether,
    ];
    assert!(report.outputs.into_values().eq(expected));
}

#[test]
fn a_command_check_has_the_steps_folder_and_variables_and_liveness_stops_the_step() {
    let timing = Timing {
        initial_delay: Duration::ZERO,
        period: SECOND / 20,
        timeout: 60 * SECOND,
        failure_threshold: 2,
        success_threshold: 1,
        startup: Duration::ZERO,
    };
    let check = |test: &str| Some(Check { probe: Probe::Command(["sh", "-c", test].map(String::from).into()), timing });
    let checks = Checks { readiness: check("test -e $NAME"), liveness: check("test ! -e dead") };
    let variables = [("NAME".into(), "ready".into())].into();
    let mut step = Step::start(Program { checks, variables, ..command(&["sleep", "999"]) });
    assert_eq!(step.next("Readiness"), json!({"ExitCode": 1}));
    step.dir.write(&format!("{WORK_FOLDER}/ready"), "");
    assert_eq!(step.next("Readiness"), json!({"ExitCode": 0}));
    step.dir.write(&format!("{WORK_FOLDER}/dead"), "");
    let (report, stop) = step.end();
    assert_eq!(stop, "Unhealthy");
    assert!(report.log_tail.contains("liveness check gets exit code 1"), "{report:?}");
}

#[test]
fn silence_is_reported_and_a_peak_between_two_measurements_is_found() {
    let mut quiet = Step::start(Program { idle_timeout: Some(SECOND), ..command(&["sleep", "999"]) });
    assert!(quiet.next("Sample")["silent_millis"].as_u64().unwrap() >= 1000);
    let spike = command(&["dd", "if=/dev/zero", "of=/dev/null", "bs=200M", "count=1"]);
    let (report, _) = Step::start(Program { memory_sample_period: Some(600 * SECOND), ..spike }).end();
    assert!((200..260).contains(&report.peak_memory_mib.unwrap()), "{report:?}");
}
