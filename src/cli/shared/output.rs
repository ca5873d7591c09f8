//! What a command gives back: its exit code, and text for a terminal or a pipe, either of which may close.

use std::fmt::Debug;
use std::io::{ErrorKind, Write};
use std::sync::atomic::{AtomicBool, Ordering};

use anyhow::Result;
use clap::{Args, ValueEnum};
use serde::Serialize;

use gpujob_core::inspect::text::sanitize;

#[derive(Debug, thiserror::Error)]
#[error("the reader has closed the pipe")]
pub struct PipeClosed;

#[derive(Clone, Copy, ValueEnum)]
pub enum Format {
    Json,
    Yaml,
}

#[derive(Args)]
pub struct OutputFlag {
    /// Print data in this format
    #[arg(short = 'o', long = "output", value_name = "FORMAT")]
    pub format: Option<Format>,
}

impl Format {
    pub fn print(self, data: &impl Serialize) -> Result<()> {
        let text = match self {
            Self::Json => escape_controls(&serde_json::to_string_pretty(data)?) + "\n",
            Self::Yaml => format!("---\n{}", gpujob_import::manifest::to_yaml(&serde_json::to_value(data)?)?),
        };
        write(text)
    }
}

/// Escapes DEL and the C1 controls. JSON allows them unescaped, but a terminal acts on them.
fn escape_controls(json: &str) -> String {
    let mut escaped = String::new();
    for character in json.chars() {
        match character {
            '\u{7f}'..='\u{9f}' => escaped += &format!("\\u{:04x}", u32::from(character)),
            other => escaped.push(other),
        }
    }
    escaped
}

impl OutputFlag {
    pub fn print(&self, data: &impl Serialize, lines: impl FnOnce() -> Vec<String>) -> Result<()> {
        match self.format {
            Some(format) => format.print(data),
            None => print(lines()),
        }
    }
}

pub fn write(bytes: impl AsRef<[u8]>) -> Result<()> {
    let mut stdout = std::io::stdout().lock();
    match stdout.write_all(bytes.as_ref()).and_then(|()| stdout.flush()) {
        Err(error) if error.kind() == ErrorKind::BrokenPipe => Err(PipeClosed.into()),
        other => Ok(other?),
    }
}

pub fn print(lines: impl IntoIterator<Item = String>) -> Result<()> {
    write(lines.into_iter().map(|line| line + "\n").collect::<String>())
}

static SHOWS_UNFINISHED_LINE: AtomicBool = AtomicBool::new(false);

/// Shows a line, such as a progress bar, until the next note or the next `erase_unfinished_line`.
pub fn write_unfinished_line(line: &str) -> Result<()> {
    SHOWS_UNFINISHED_LINE.store(true, Ordering::Relaxed);
    write(line)
}

pub fn erase_unfinished_line() -> Result<()> {
    if SHOWS_UNFINISHED_LINE.swap(false, Ordering::Relaxed) { write("\r\x1b[K") } else { Ok(()) }
}

/// Prints one line on stderr. A failure is ignored, since stderr may be closed too.
pub fn note(text: impl AsRef<str>) {
    erase_unfinished_line().ok();
    writeln!(std::io::stderr(), "{}", sanitize(text.as_ref())).ok();
}

/// Decides the exit code. A command that cannot be carried out returns an error instead.
#[derive(Clone, Copy, PartialEq)]
pub enum Verdict {
    Passed,
    /// A job or a check failed.
    Failed,
    /// The exit code of a command that ran in a task.
    Exited(u8),
}

impl Verdict {
    pub fn passed_if(condition: bool) -> Self {
        if condition { Self::Passed } else { Self::Failed }
    }
}
