use std::collections::BTreeMap;
use std::sync::{Mutex, MutexGuard};

use futures::FutureExt;
use serde_json::json;

use super::file::Files;
use super::{Form, Outcome, Output, Streams, TaskOutput};
use crate::access::protocol::{LogPiece, MAX_LOG_READ_BYTES};
use crate::access::{AccessResult, ErrorKind};
use gpujob_contract::log::Stream::{self, Stderr, Stdout};
use gpujob_contract::log::{BLOCK_BYTES, Record};
use gpujob_contract::sandbox::LOG_FILE;
use gpujob_core::api::{TaskRecord, TaskState};
use gpujob_core::model::sandbox::{MESOS_STDERR, MESOS_STDOUT, OWN_BOTH, OWN_STDERR};

const NOTE: &str = "gpujob: read this task's output with `gpujob logs`, of the controller's release\n";
const BOTH: Form = Form::Text(Streams::Both);
const STDOUT: Form = Form::Bytes(Streams::Stdout);
const STDERR: Form = Form::Bytes(Streams::Stderr);

#[derive(Default)]
struct Sandbox(Mutex<State>);

#[derive(Default)]
struct State {
    files: BTreeMap<&'static str, Vec<u8>>,
    first_kept: u64,
    requests: usize,
    bytes_read: usize,
    /// The request with this number fails.
    failing_request: usize,
    /// The executor starts just before the request with this number.
    starting_request: usize,
    max_piece_bytes: Option<usize>,
}

impl Sandbox {
    fn with_log(records: &[(Stream, &str)]) -> Self {
        let sandbox = Self::with_files(&[(LOG_FILE, ""), (MESOS_STDOUT, NOTE), (MESOS_STDERR, "Mesos's note\n")]);
        records.iter().for_each(|(stream, text)| sandbox.write(*stream, 0, text));
        sandbox
    }

    fn with_files(files: &[(&'static str, &str)]) -> Self {
        let files = files.iter().map(|(name, text)| (*name, text.as_bytes().to_vec())).collect();
        Self(Mutex::new(State { files, ..State::default() }))
    }

    fn state(&self) -> MutexGuard<'_, State> {
        self.0.lock().unwrap()
    }

    fn edit_log(&self, edit: impl FnOnce(&mut Vec<u8>)) {
        edit(self.state().files.entry(LOG_FILE).or_default());
    }

    fn write(&self, stream: Stream, unix_millis: u64, text: &str) {
        self.edit_log(|log| Record { stream, unix_millis, bytes: text.as_bytes() }.encode(log.len() as u64, log));
    }

    fn open(&self, form: Form, tail: Option<usize>) -> TaskOutput<&Self> {
        TaskOutput::of_files(self, form, false, tail)
    }

    fn show(&self, form: Form, tail: Option<usize>) -> String {
        read(&mut self.open(form, tail), None, false)
    }
}

impl Files for &Sandbox {
    async fn read(&self, name: &str, offset: u64, length: u64) -> AccessResult<LogPiece> {
        let mut state = self.state();
        state.requests += 1;
        if state.requests == state.failing_request {
            return Err(ErrorKind::Unreachable.error("away"));
        }
        if state.requests == state.starting_request {
            state.files.extend([(LOG_FILE, Vec::new()), (MESOS_STDOUT, NOTE.into())]);
        }
        let file = state.files.get(name).ok_or_else(|| ErrorKind::NotFound.error(format!("no {name}")))?;
        let start = if name == LOG_FILE { offset.max(state.first_kept) } else { offset };
        let length = (length.min(MAX_LOG_READ_BYTES) as usize).min(state.max_piece_bytes.unwrap_or(usize::MAX));
        let rest = file.get(start as usize..).unwrap_or_default();
        let (bytes, file_size) = (rest[..length.min(rest.len())].to_vec(), file.len() as u64);
        state.bytes_read += bytes.len();
        Ok(LogPiece { start, bytes: bytes.into(), file_size })
    }
}

fn live(has_started: bool) -> TaskRecord {
    let start_time = serde_json::from_value(json!(has_started.then_some("2027-01-01T00:00:00Z"))).unwrap();
    TaskRecord { state: TaskState::Running, start_time, ..TaskRecord::default() }
}

/// `<>` surround stderr, `()` an unfinished line, and `[]` a bad outcome. `|` marks a gap, and `~` a shortened
/// tail.
fn read(output: &mut TaskOutput<&Sandbox>, record: Option<&TaskRecord>, follows: bool) -> String {
    let mut shown = String::new();
    let reading = output.read(record, follows, |piece| {
        shown += &match piece {
            Output::Bytes(bytes) => String::from_utf8_lossy(bytes).into(),
            Output::StderrBytes(bytes) => format!("<{}>", String::from_utf8_lossy(bytes)),
            Output::Lines(lines) => lines.join("\n") + "\n",
            Output::UnfinishedLine(line) => format!("({line})"),
            Output::Gap => "|".into(),
            Output::LacksTimes => "no times: ".into(),
            Output::Shortened(_) => "~".into(),
            Output::Begins => unreachable!(),
        };
        Ok(())
    });
    match reading.now_or_never().unwrap().unwrap() {
        Outcome::More | Outcome::Done => shown,
        Outcome::Incomplete(_) => shown + "[incomplete]",
        Outcome::Failed(error) => format!("{shown}[{error}]"),
    }
}

fn numbers(range: std::ops::Range<usize>) -> String {
    range.map(|number| format!("{number}\n")).collect()
}

#[test]
fn each_form_shows_its_streams_in_order_with_one_request() {
    let records = [(Stdout, "o"), (Stdout, "ne\nt"), (Stderr, "\x1b[31mwarning\n\r1%\r9%"), (Stdout, "wo\nend")];
    for (form, expected) in [
        (STDOUT, "one\ntwo\nend"),
        (STDERR, "\x1b[31mwarning\n\r1%\r9%"),
        (Form::Apart, "one\nt<\x1b[31mwarning\n\r1%\r9%>wo\nend"),
        (BOTH, "one\nwarning\ntwo\n9%\nend\n"),
        (Form::Text(Streams::Stderr), "warning\n9%\n"),
        (Form::Bytes(Streams::Mesos), "Mesos's note\n"),
    ] {
        let sandbox = Sandbox::with_log(&records);
        assert_eq!(sandbox.show(form, None), expected);
        assert_eq!(sandbox.state().requests, 1);
    }
}

#[test]
fn no_line_is_lost_under_a_progress_bar_that_erases_itself() {
    let sandbox = Sandbox::with_log(&[]);
    for epoch in 0..300 {
        sandbox.write(Stderr, 0, "\r 50%|##  |");
        sandbox.write(Stdout, 0, &epoch.to_string());
        sandbox.write(Stderr, 0, "\r100%|####|\r          \r");
        sandbox.write(Stdout, 0, "\n");
    }
    assert_eq!(sandbox.show(BOTH, None), numbers(0..300));
    assert_eq!(sandbox.show(BOTH, Some(2)), numbers(298..300));
}

#[test]
fn a_timestamp_is_the_time_of_its_lines_first_byte() {
    let sandbox = Sandbox::with_log(&[]);
    for (stream, millis, text) in
        [(Stdout, 1000, "a"), (Stderr, 2001, "e\n"), (Stdout, 3020, "b\nc\nd"), (Stdout, 4000, "!")]
    {
        sandbox.write(stream, millis, text);
    }
    let show = |form, tail| read(&mut TaskOutput::of_files(&sandbox, form, true, tail), None, false);
    let short = |text: String| text.replace("1970-01-01T00:00:0", "");
    assert_eq!(show(STDERR, None), "1970-01-01T00:00:02.001Z e\n");
    assert_eq!(short(show(STDOUT, None)), "1.000Z ab\n3.020Z c\n3.020Z d!");
    assert_eq!(short(show(STDOUT, Some(1))), "3.020Z d!");
    assert_eq!(short(show(BOTH, None)), "2.001Z e\n1.000Z ab\n3.020Z c\n3.020Z d!\n");

    let entrypoint = Sandbox::with_files(&[(MESOS_STDOUT, "a\n")]);
    assert_eq!(read(&mut TaskOutput::of_files(&entrypoint, STDOUT, true, None), None, false), "no times: a\n");
}

#[test]
fn a_tail_is_the_end_of_the_whole_output() {
    let mut random = fastrand::Rng::with_seed(7);
    for _ in 0..20 {
        let sandbox = Sandbox::with_log(&[]);
        for number in 0..random.usize(0..40) {
            let text = match random.u8(0..4) {
                0 => "x".repeat(random.usize(1..40_000)),
                1 => format!("{number}"),
                _ => numbers(number..number + random.usize(1..3)),
            };
            sandbox.write(if random.bool() { Stdout } else { Stderr }, 0, &text);
        }
        for form in [STDOUT, STDERR, BOTH, Form::Text(Streams::Stdout)] {
            let whole = sandbox.show(form, None);
            let lines = Vec::from_iter(whole.split_inclusive('\n'));
            for count in [0, 1, 2, 7, 1000] {
                assert!(sandbox.show(form, Some(count)) == lines[lines.len().saturating_sub(count)..].concat());
            }
        }
    }
}

#[test]
fn the_last_line_of_a_huge_progress_bar_is_cheap() {
    let sandbox = Sandbox::with_log(&[(Stdout, "begin\n")]);
    let drawings = format!("\r{:99}", "50%").repeat(1000);
    (0..1000).for_each(|_| sandbox.write(Stderr, 0, &drawings));
    for (stream, more, expected) in [(Stderr, "\r99%", "99%\n"), (Stderr, "\n", "99%\n"), (Stdout, "done\n", "~done\n")]
    {
        sandbox.write(stream, 0, more);
        sandbox.state().bytes_read = 0;
        assert_eq!(sandbox.show(BOTH, Some(1)), expected);
        assert!(sandbox.state().bytes_read < 4 << 20);
    }
}

const BAR_BYTES: usize = 16_000_000;

/// Each drawing has 100 bytes.
fn long_bar() -> String {
    format!("\r{:99}", "50%").repeat(BAR_BYTES / 100 - 1) + &format!("\r{:.<99}", "99%")
}

/// Each sandbox has two lines on stdout, and then `text` on `stream`. Only the first sandbox has a log.
fn with_and_without_log(stream: Stream, text: &str) -> [Sandbox; 2] {
    let (stdout, stderr) = if stream == Stdout { (text, "") } else { ("", text) };
    let plain = Sandbox::with_files(&[(MESOS_STDOUT, &format!("a\nb\n{stdout}")), (MESOS_STDERR, stderr)]);
    [Sandbox::with_log(&[(Stdout, "a\nb\n"), (stream, text)]), plain]
}

/// Checks that a tail of the bar alone reads a few MiB, and that any other tail reads the bar only once.
fn show_cheaply(sandbox: &Sandbox, form: Form, count: usize, passes_bar: bool) -> String {
    sandbox.state().requests = 0;
    sandbox.state().bytes_read = 0;
    let shown = sandbox.show(form, Some(count));
    let state = sandbox.state();
    let (max_requests, max_bytes) = if passes_bar { (36, BAR_BYTES + (3 << 20)) } else { (18, 4 << 20) };
    assert!(state.requests <= max_requests, "{} requests", state.requests);
    assert!(state.bytes_read <= max_bytes, "{} bytes", state.bytes_read);
    shown
}

#[test]
fn a_tail_of_bytes_has_the_last_whole_drawings_of_a_long_progress_bar_and_says_so() {
    let bar = long_bar();
    for sandbox in with_and_without_log(Stdout, &format!("{bar}\n")) {
        let shown = show_cheaply(&sandbox, STDOUT, 1, false);
        let drawings = shown.strip_prefix('~').unwrap().strip_suffix('\n').unwrap();
        assert!(drawings.starts_with('\r') && bar.ends_with(drawings) && drawings.len() > 1_000_000);

        let shown = show_cheaply(&sandbox, STDOUT, 2, true);
        assert!(shown.starts_with("~b\n\r50%") && shown.ends_with(&format!("{drawings}\n")) && shown.len() < 2 << 20);
        assert!(shown.trim_end().split('\r').all(|drawing| drawing.len() < 100));
    }
}

#[test]
fn a_tail_of_text_and_a_tail_of_the_other_stream_lose_nothing_to_a_long_progress_bar() {
    let last_drawing = format!("{:.<99}\n", "99%");
    for stream in [Stdout, Stderr] {
        for sandbox in with_and_without_log(stream, &long_bar()) {
            assert_eq!(show_cheaply(&sandbox, BOTH, 1, false), last_drawing);
            assert_eq!(show_cheaply(&sandbox, BOTH, 2, true), format!("b\n{last_drawing}"));
            if stream == Stderr {
                assert_eq!(show_cheaply(&sandbox, STDOUT, 1, true), "b\n");
            }
        }
    }
}

#[test]
fn a_tail_of_bytes_has_all_of_a_long_line_that_is_no_progress_bar() {
    let line = "x".repeat(3 << 20) + "\r\n";
    for sandbox in with_and_without_log(Stdout, &line) {
        assert!(sandbox.show(STDOUT, Some(1)) == line);
    }
}

#[test]
fn a_tail_of_text_says_so_only_if_one_of_its_own_lines_may_lack_its_beginning() {
    let lines = format!("{:99}\n", "line").repeat(20_000);
    let sandbox = Sandbox::with_log(&[(Stderr, "cut "), (Stdout, &lines), (Stderr, "off\n"), (Stdout, "end\n")]);
    assert_eq!([sandbox.show(BOTH, Some(1)), sandbox.show(BOTH, Some(2))], ["end\n", "~off\nend\n"]);
}

#[test]
fn a_tail_that_skips_reports_a_hole_and_goes_on_after_a_failed_read() {
    let sandbox = Sandbox::with_log(&[(Stdout, "a\n"), (Stderr, &"x".repeat(3 << 20)), (Stdout, "b\n")]);
    sandbox.edit_log(|log| log[24 * BLOCK_BYTES as usize] = 0);
    assert_eq!(sandbox.show(STDOUT, Some(2)), "a\n|b\n[incomplete]");
    let requests = sandbox.state().requests;
    for failing_request in requests - 2..=requests {
        sandbox.state().requests = 0;
        sandbox.state().failing_request = failing_request;
        let mut output = sandbox.open(STDOUT, Some(2));
        let shown = read(&mut output, None, false) + &read(&mut output, None, false);
        assert_eq!(shown.split_once("[away]").map(|(one, two)| [one, two].concat()).unwrap(), "a\n|b\n[incomplete]");
    }
}

#[test]
fn following_gives_each_byte_once_through_failures_short_reads_and_half_written_records() {
    let whole = Sandbox::with_log(&[]);
    let text = numbers(0..900_000);
    text.as_bytes().chunks(50_001).for_each(|chunk| whole.write(Stdout, 0, str::from_utf8(chunk).unwrap()));
    let log = whole.state().files[LOG_FILE].clone();
    for (failing_request, max_piece_bytes) in [(0, None), (6, None), (3, Some(3 * BLOCK_BYTES as usize))] {
        let sandbox = Sandbox(Mutex::new(State { failing_request, max_piece_bytes, ..State::default() }));
        let (mut output, mut shown) = (sandbox.open(STDOUT, None), String::new());
        for size in [0, 5, 70_000, log.len() - 3, log.len()] {
            sandbox.edit_log(|file| *file = log[..size].to_vec());
            shown += &read(&mut output, Some(&live(true)), true);
        }
        shown += &read(&mut output, None, true);
        assert_eq!(shown.contains("[away]"), failing_request > 0);
        assert!(shown.replace("[away]", "") == text);
    }
}

#[test]
fn following_a_tail_shows_a_progress_bar_as_it_stands() {
    let sandbox = Sandbox::with_log(&[(Stdout, "a\nb\n"), (Stderr, "\r1%")]);
    let mut output = sandbox.open(BOTH, Some(2));
    assert_eq!(read(&mut output, Some(&live(true)), true), "b\n(1%)");
    sandbox.write(Stdout, 0, "c\nd\ne\n");
    sandbox.write(Stderr, 0, "\r2%");
    assert_eq!(read(&mut output, Some(&live(true)), true), "c\nd\ne\n(2%)");
    assert_eq!(read(&mut output, None, true), "2%\n");
}

#[test]
fn a_discarded_beginning_a_hole_a_cut_record_and_an_emptied_log_are_missing_output() {
    let after_one_block = || {
        let sandbox = Sandbox::with_log(&[(Stdout, "half")]);
        sandbox.edit_log(|log| log.resize(BLOCK_BYTES as usize, 0));
        sandbox.write(Stdout, 0, "a\nb\n");
        sandbox
    };
    let sandbox = after_one_block();
    assert_eq!(sandbox.show(STDOUT, None), "half|a\nb\n[incomplete]");
    assert_eq!(sandbox.show(BOTH, None), "half\n|a\nb\n[incomplete]");
    sandbox.state().first_kept = BLOCK_BYTES;
    assert_eq!(sandbox.show(STDOUT, None), "|a\nb\n[incomplete]");
    assert_eq!(sandbox.show(STDOUT, Some(3)), "|a\nb\n[incomplete]");
    assert_eq!([sandbox.show(STDOUT, Some(1)), sandbox.show(BOTH, Some(1))], ["b\n"; 2]);

    let sandbox = Sandbox::with_log(&[(Stdout, "a\n"), (Stdout, "cut")]);
    sandbox.edit_log(|log| log.truncate(log.len() - 1));
    assert_eq!(sandbox.show(STDOUT, None), "a\n|[incomplete]");
    let mut output = sandbox.open(STDOUT, None);
    assert_eq!(read(&mut output, Some(&live(true)), false), "a\n");
    sandbox.edit_log(Vec::clear);
    assert_eq!(read(&mut output, None, true), "|[incomplete]");
}

#[test]
fn a_viewer_skips_ahead_but_not_past_a_quiet_stream() {
    let sandbox = Sandbox::with_log(&[(Stdout, "early\n"), (Stderr, &"x".repeat(3 << 20)), (Stdout, "late\n")]);
    assert_eq!(sandbox.show(Form::Latest(Streams::Stdout), None), "early\nlate\n");
    let both = sandbox.show(Form::Latest(Streams::Both), None);
    assert!(both.starts_with("|<x") && both.ends_with("x>late\n") && (1 << 20..5 << 18).contains(&both.len()));
}

#[test]
fn the_executors_note_is_never_shown_as_output() {
    for form in [STDOUT, BOTH, Form::Apart, Form::Latest(Streams::Both)] {
        for (starting_request, follows) in (1..6).flat_map(|request| [(request, false), (request, true)]) {
            let sandbox = Sandbox::with_files(&[(MESOS_STDOUT, ""), (MESOS_STDERR, "")]);
            sandbox.state().starting_request = starting_request;
            let mut output = sandbox.open(form, None);
            for _ in 0..if follows { 6 } else { 1 } {
                assert_eq!(read(&mut output, Some(&live(false)), follows), "");
            }
        }
        let removed = Sandbox::with_files(&[(MESOS_STDOUT, NOTE), (MESOS_STDERR, "")]);
        assert_eq!(removed.show(form, None), "[no .gpujob.task/log]");
    }
}

#[test]
fn a_task_without_a_log_is_read_from_its_plain_files() {
    let glog = "I1226 04:23:56.033844 12 fetcher.cpp:1] note\n";
    let stderr = format!("{glog}err\n");
    let entrypoint = Sandbox::with_files(&[(MESOS_STDOUT, "out\n"), (MESOS_STDERR, &stderr)]);
    let wrapper = Sandbox::with_files(&[(MESOS_STDOUT, "out\n"), (MESOS_STDERR, &stderr)]);
    wrapper.state().files.extend([(OWN_STDERR, "err\n".into()), (OWN_BOTH, "err\nout\n".into())]);
    for (form, of_entrypoint, of_wrapper) in [
        (STDOUT, "out\n", "out\n"),
        (STDERR, &stderr, &stderr),
        (BOTH, "out\nerr\n", "err\nout\n"),
        (Form::Text(Streams::Stderr), "err\n", "err\n"),
        (Form::Apart, "out\n", "out\n<err\n>"),
    ] {
        assert_eq!([entrypoint.show(form, None), wrapper.show(form, None)], [of_entrypoint, of_wrapper]);
    }
    assert_eq!(entrypoint.show(BOTH, Some(1)), "err\n");

    let failed_download = Sandbox::with_files(&[(MESOS_STDOUT, ""), (MESOS_STDERR, glog)]);
    let mut output = failed_download.open(STDERR, None);
    assert_eq!(read(&mut output, Some(&live(false)), true), "");
    assert_eq!(read(&mut output, None, true), glog);
}
