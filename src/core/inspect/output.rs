//! Tells a step's own output from what Mesos writes beside it, and makes that output plain text.
//!
//! Unlike `screen`, this keeps tabs and never overwrites part of a line, so that a secret is still recognised and
//! masked.

use std::sync::LazyLock;

use regex_lite::Regex;

use crate::model::sandbox::{Log, MESOS_STDERR};
use crate::model::text;

/// Matches the header of a glog entry. Programs such as TensorFlow use glog too, so only Mesos's source files count.
static MESOS_LOG_HEADER: LazyLock<Option<Regex>> = LazyLock::new(|| {
    let files = "executor|exec|v0_v1executor|fetcher|process|logging|openssl|openssl_socket|libevent_ssl_socket";
    Regex::new(&format!(r"[IWEF]\d{{4}} \d\d:\d\d:\d\d\.\d{{6}} +\d+ (?:{files})\.cpp:\d+\] ")).ok()
});
/// The containerizer prints lines that start like this, without a glog header.
const CONTAINERIZER_LINES: [&str; 6] = [
    "Marked '/' as rslave",
    "Preparing rootfs at '",
    "Changing root to /",
    "Executing pre-exec command '",
    "Overwriting environment variable '",
    "Failed to synchronize with agent",
];
/// glog cuts an entry off at this length, so a long process tree lacks its closing bracket.
const MAX_GLOG_ENTRY_BYTES: usize = 30_000;
/// Output without line breaks is given one after this many bytes, so that memory stays bounded.
const MAX_LINE_BYTES: usize = 1 << 20;

/// Turns a file's bytes, as they arrive, into the lines that a terminal would show.
#[derive(Default)]
pub struct Lines {
    /// The file is the sandbox's `stderr`, to which Mesos also logs.
    has_mesos_lines: bool,
    /// The bytes since the last line break.
    unfinished: Vec<u8>,
    /// The start of a line of the step's that a Mesos log entry has interrupted.
    interrupted: String,
    process_tree: Option<ProcessTree>,
}

/// The list of a task's processes that the executor logs on every stop. One command line may span many lines.
struct ProcessTree {
    bytes: usize,
    after_a_command_line: bool,
}

impl ProcessTree {
    /// Counts a line of the tree, and returns whether the tree ends there. `byte_count` includes the line break.
    fn ends_with_line(&mut self, line: &str, byte_count: usize) -> bool {
        self.bytes += byte_count;
        let is_closing_bracket = line == "]" && self.after_a_command_line;
        // A command line is followed by a space, and a zombie's name is in parentheses.
        self.after_a_command_line = line.ends_with([' ', ')']);
        is_closing_bracket || self.bytes > MAX_GLOG_ENTRY_BYTES
    }
}

impl Lines {
    pub fn of_file(name: &str) -> Self {
        Self { has_mesos_lines: name == MESOS_STDERR, ..Self::default() }
    }

    /// Returns the lines that these bytes complete.
    pub fn push(&mut self, bytes: &[u8]) -> Vec<String> {
        let mut lines = Vec::new();
        for piece in bytes.split_inclusive(|byte| *byte == b'\n') {
            self.unfinished.extend_from_slice(piece);
            if piece.ends_with(b"\n") || self.unfinished.len() >= MAX_LINE_BYTES {
                let line = std::mem::take(&mut self.unfinished);
                self.handle_line(&line, &mut lines);
            }
        }
        // Without this check, a long line that arrives in small pieces would be searched once for each piece.
        if bytes.contains(&b'\r') {
            self.discard_overwritten();
        }
        lines
    }

    /// Returns the last line if it has no line break yet. A progress bar is such a line for as long as it runs.
    pub fn unfinished(&self) -> Option<String> {
        if self.process_tree.is_some() {
            return None;
        }
        let line = text::readable(&format!("{}{}", self.interrupted, String::from_utf8_lossy(&self.unfinished)));
        if line.is_empty() { None } else { Some(line) }
    }

    /// Keeps only a progress bar's last three drawings, since a bar can redraw one line for days. Three are needed
    /// because the last may be incomplete.
    fn discard_overwritten(&mut self) {
        if self.process_tree.is_some() {
            return;
        }
        let mut carriage_returns = (0..self.unfinished.len()).filter(|position| self.unfinished[*position] == b'\r');
        if let Some(third_last) = carriage_returns.nth_back(2) {
            self.unfinished.drain(..third_last);
        }
    }

    /// Adds the line to `lines` if it is the step's own.
    fn handle_line(&mut self, bytes: &[u8], lines: &mut Vec<String>) {
        let with_line_break = String::from_utf8_lossy(bytes);
        let line = with_line_break.strip_suffix('\n').unwrap_or(&with_line_break);
        if !self.has_mesos_lines {
            lines.push(text::readable(line));
        } else if let Some(header) = MESOS_LOG_HEADER.as_ref().and_then(|pattern| pattern.find(line)) {
            // The text before the header is the step's, unless it is the end of a process tree.
            if self.process_tree.is_none() {
                self.interrupted.push_str(&line[..header.start()]);
            }
            self.process_tree = None;
            let message = &line[header.end()..];
            if message.ends_with("the following process trees:") {
                let bytes = with_line_break.len() - header.start();
                self.process_tree = Some(ProcessTree { bytes, after_a_command_line: false });
            } else if message.starts_with("Starting task ") {
                // Earlier lines are dropped, since the fetcher, the loader or the executor wrote them.
                lines.clear();
            }
        } else if let Some(tree) = &mut self.process_tree {
            if tree.ends_with_line(line, bytes.len()) {
                self.process_tree = None;
            }
        } else if !CONTAINERIZER_LINES.iter().any(|start| line.starts_with(start)) {
            let whole_line = std::mem::take(&mut self.interrupted) + line;
            lines.push(text::readable(&whole_line));
        }
    }
}

/// Returns the step's own lines in `log`, which is the end of the sandbox file `name`.
pub fn own_lines(name: &str, log: &Log) -> Vec<String> {
    let mut bytes = &log.bytes.0[..];
    if !log.from_start {
        // The first line is dropped: it may hold the second half of a secret, which masking would not recognise.
        let Some(line_break) = bytes.iter().position(|byte| matches!(byte, b'\n' | b'\r')) else { return Vec::new() };
        bytes = &bytes[line_break + 1..];
    }
    let mut splitter = Lines::of_file(name);
    let mut lines = splitter.push(bytes);
    lines.extend(splitter.unfinished());
    lines
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;
    use crate::model::hidden::Hidden;
    use crate::model::sandbox::OWN_STDERR;

    fn entry(message: &str) -> String {
        format!("I1226 04:23:56.033844 16052 executor.cpp:969] {message}\n")
    }

    fn stderr_lines(text: &str) -> Vec<String> {
        own_lines(MESOS_STDERR, &Log { bytes: Hidden(text.into()), from_start: true })
    }

    fn stopped_task() -> String {
        let tree = "[ \n-+- 7 sh -c names = [\n  'a',\n]\nprint(names) \n \\--- 9 sleep 99 \n]";
        [
            entry("Starting task uid.a.1"),
            "Changing root to /var/lib/mesos/rootfs\nfirst\nhalf a ".into(),
            entry("Received KILL event"),
            entry(&format!("Sent SIGTERM to the following process trees:\n{tree}")),
            "line\nI1226 04:23:56.033844 12 cuda_driver.cpp:1] the step's own glog\n10%\r50%\r80%\r99%".into(),
            entry("Command exited with status 143 (pid: 7)"),
        ]
        .concat()
    }

    #[test]
    fn only_the_steps_words_are_left_of_mesoss_stderr() {
        assert_eq!(
            stderr_lines(&format!("a loader's warning\n{}", stopped_task())),
            ["first", "half a line", "I1226 04:23:56.033844 12 cuda_driver.cpp:1] the step's own glog", "99%"]
        );
    }

    #[test]
    fn a_process_tree_that_glog_cut_off_ends_there() {
        let tree = entry(&format!("Killed the following process trees:\n[ \n-+- 7 sh -c {}", "word\n".repeat(9000)));
        assert_eq!(stderr_lines(&format!("{}\nsaved\n", &tree[..MAX_GLOG_ENTRY_BYTES])), ["saved"]);
    }

    #[test]
    fn a_line_cut_by_the_read_is_dropped() {
        assert_eq!(own_lines(OWN_STDERR, &Log { bytes: Hidden("ter2\nlast\n".into()), from_start: false }), ["last"]);
    }

    proptest! {
        #[test]
        fn it_does_not_matter_where_the_reads_end(size in 1..200usize) {
            let text = stopped_task();
            let mut splitter = Lines::of_file(MESOS_STDERR);
            let mut lines: Vec<String> = text.as_bytes().chunks(size).flat_map(|chunk| splitter.push(chunk)).collect();
            lines.extend(splitter.unfinished());
            prop_assert_eq!(lines, stderr_lines(&text));
        }

        #[test]
        fn no_bytes_give_a_line_that_could_control_a_terminal(bytes: Vec<u8>) {
            let lines = own_lines(MESOS_STDERR, &Log { bytes: Hidden(bytes), from_start: true });
            prop_assert!(lines.concat().chars().all(|character| character == '\t' || !character.is_control()));
        }
    }
}
