//! Tables, durations and colours. Colours follow `NO_COLOR`, and are left out in a pipe.

use std::fmt::Debug;
use std::io::IsTerminal;

use console::{Alignment, Term, measure_text_width, pad_str, style, truncate_str};

use gpujob_core::inspect::text::sanitize;

const DEFAULT_WIDTH: usize = 80;
const DEFAULT_HEIGHT: usize = 24;
pub const COLUMN_GAP: &str = "  ";

/// Describes the terminal or pipe that output goes to. In a pipe, drawings are ASCII and no line is cut.
#[derive(Clone, Copy)]
pub struct Canvas {
    pub is_terminal: bool,
    pub width: usize,
    pub height: usize,
}

impl Canvas {
    pub fn of_stdout() -> Self {
        let is_terminal = std::io::stdout().is_terminal() && std::env::var_os("TERM").is_none_or(|name| name != "dumb");
        if is_terminal && let Some((rows, columns)) = Term::stdout().size_checked() {
            return Self { is_terminal, width: columns.into(), height: rows.into() };
        }
        Self { is_terminal, width: DEFAULT_WIDTH, height: DEFAULT_HEIGHT }
    }

    pub fn glyph(self, unicode: &'static str, ascii: &'static str) -> &'static str {
        if self.is_terminal { unicode } else { ascii }
    }

    /// Truncates a line that is wider than the terminal.
    pub fn fit(self, line: &str) -> String {
        let is_long = self.is_terminal && measure_text_width(line) > self.width;
        if is_long { truncate_str(line, self.width, "…").into() } else { line.into() }
    }

    /// Breaks at spaces, and starts every line with `indent`.
    pub fn wrap(self, indent: &str, text: &str) -> Vec<String> {
        let mut lines: Vec<String> = Vec::new();
        for word in text.split_whitespace() {
            if let Some(line) = lines.last_mut()
                && self.has_room_for(word, line)
            {
                *line += &format!(" {word}");
            } else {
                lines.push(format!("{indent}{word}"));
            }
        }
        lines
    }

    fn has_room_for(self, word: &str, line: &str) -> bool {
        !self.is_terminal || measure_text_width(line) + measure_text_width(word) < self.width
    }
}

/// Lays out columns as kubectl does. A table without rows has no header either.
pub fn table<const N: usize>(header: [&str; N], rows: impl IntoIterator<Item = [String; N]>) -> Vec<String> {
    let mut all_rows =
        vec![header.map(|title| if title.is_empty() { String::new() } else { style(title).bold().to_string() })];
    all_rows.extend(rows);
    if all_rows.len() > 1 { align(&all_rows) } else { Vec::new() }
}

pub fn align<const N: usize>(rows: &[[String; N]]) -> Vec<String> {
    let widths: [usize; N] =
        std::array::from_fn(|column| rows.iter().map(|row| measure_text_width(&row[column])).max().unwrap_or(0));
    let line = |row: &[String; N]| {
        let cells = row.iter().zip(widths).map(|(cell, width)| pad_str(cell, width, Alignment::Left, None));
        cells.collect::<Vec<_>>().join(COLUMN_GAP).trim_end().to_owned()
    };
    rows.iter().map(line).collect()
}

pub fn phase(phase: Option<impl Debug>) -> String {
    let name = phase.map_or("Unseen".into(), |phase| format!("{phase:?}"));
    let styled = match name.as_str() {
        "Succeeded" => style(&name).green(),
        "Failed" => style(&name).red(),
        "Running" => style(&name).cyan(),
        "Pending" | "Suspended" => style(&name).yellow(),
        _ => style(&name).dim(),
    };
    styled.to_string()
}

/// Shows the two largest units, such as `3h05m`.
pub fn duration(seconds: u64) -> String {
    match seconds {
        0..60 => format!("{seconds}s"),
        60..3600 => format!("{}m{:02}s", seconds / 60, seconds % 60),
        3600..86_400 => format!("{}h{:02}m", seconds / 3600, seconds / 60 % 60),
        _ => format!("{}d{:02}h", seconds / 86_400, seconds / 3600 % 24),
    }
}

pub fn prefixed(name: &str, lines: Vec<String>) -> Vec<String> {
    let name = sanitize(name);
    lines.iter().map(|line| format!("[{name}] {line}")).collect()
}

pub fn rows_left_out(count: usize, shown: usize) -> Option<String> {
    (count > shown).then(|| format!("and {} more, which -o json lists", count - shown))
}
