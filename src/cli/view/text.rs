//! Tables, durations and colours. Colours follow `NO_COLOR`, and are left out in a pipe.

use std::fmt::Debug;
use std::io::IsTerminal;

use console::{Alignment, Term, measure_text_width, pad_str, style, truncate_str};

const PIPE_WIDTH: usize = 80;
const GAP: &str = "  ";

/// What is drawn on. In a pipe, drawings are ASCII and no line is cut.
#[derive(Clone, Copy)]
pub struct Canvas {
    pub is_terminal: bool,
    pub width: usize,
    pub height: usize,
}

impl Canvas {
    pub fn of_stdout() -> Self {
        let is_terminal = std::io::stdout().is_terminal() && std::env::var_os("TERM").is_none_or(|name| name != "dumb");
        let size = Term::stdout().size_checked().filter(|_| is_terminal);
        let (height, width) = size.map_or((24, PIPE_WIDTH), |(rows, columns)| (rows.into(), columns.into()));
        Self { is_terminal, width, height }
    }

    pub fn glyph(self, drawn: &'static str, plain: &'static str) -> &'static str {
        if self.is_terminal { drawn } else { plain }
    }

    pub fn fit(self, line: &str) -> String {
        let is_long = self.is_terminal && measure_text_width(line) > self.width;
        if is_long { truncate_str(line, self.width, "…").into() } else { line.into() }
    }

    /// Breaks at spaces, and starts every line with `indent`.
    pub fn wrap(self, indent: &str, text: &str) -> Vec<String> {
        let mut lines: Vec<String> = Vec::new();
        for word in text.split_whitespace() {
            let fits = |line: &&mut String| {
                !self.is_terminal || measure_text_width(line) + measure_text_width(word) < self.width
            };
            match lines.last_mut().filter(fits) {
                Some(line) => *line += &format!(" {word}"),
                None => lines.push(format!("{indent}{word}")),
            }
        }
        lines
    }
}

/// Columns as kubectl sets them. Nothing at all without rows.
pub fn table<const N: usize>(head: [&str; N], rows: impl IntoIterator<Item = [String; N]>) -> Vec<String> {
    let rows: Vec<[String; N]> = [head.map(|title| style(title).bold().to_string())].into_iter().chain(rows).collect();
    if rows.len() > 1 { align(&rows) } else { Vec::new() }
}

pub fn align<const N: usize>(rows: &[[String; N]]) -> Vec<String> {
    let widths: [usize; N] =
        std::array::from_fn(|column| rows.iter().map(|row| measure_text_width(&row[column])).max().unwrap_or(0));
    let line = |row: &[String; N]| {
        let cells = row.iter().zip(widths).map(|(cell, width)| pad_str(cell, width, Alignment::Left, None));
        cells.collect::<Vec<_>>().join(GAP).trim_end().to_owned()
    };
    rows.iter().map(line).collect()
}

/// A job's or a step's.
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

/// The two largest units.
pub fn duration(seconds: u64) -> String {
    match seconds {
        0..60 => format!("{seconds}s"),
        60..3600 => format!("{}m{:02}s", seconds / 60, seconds % 60),
        3600..86_400 => format!("{}h{:02}m", seconds / 3600, seconds / 60 % 60),
        _ => format!("{}d{:02}h", seconds / 86_400, seconds / 3600 % 24),
    }
}

pub fn counted(count: usize, noun: &str) -> String {
    format!("{count} {noun}{}", if count == 1 { "" } else { "s" })
}
