//! Draws a task's output as a terminal would, with its colours and its progress bars.
//!
//! Unlike a terminal, it never erases lines above the cursor, since they may be what someone is looking for. Each
//! stream also has its own cursor and lines, so that a progress bar on one stream overwrites nothing of the other. Lines
//! are in the order in which they ended, and a line that is still being written comes last.

use std::collections::VecDeque;

use schemars::JsonSchema;
use serde::Serialize;
use serde_with::skip_serializing_none;

use gpujob_contract::log::Stream;

/// The cursor can move only within this many last lines of its stream.
const ROWS: usize = 50;
const MAX_COLUMNS: usize = 4000;
/// The cursor cannot jump past this column, since a few bytes could otherwise ask for thousands of spaces.
const MAX_JUMP_COLUMN: usize = 300;
const TAB_COLUMNS: usize = 8;
/// Of the lines that are finished between two updates, only the last ones are kept.
const MAX_FINISHED_LINES: usize = 5000;

#[derive(Clone, Copy, Debug, PartialEq, Serialize, JsonSchema)]
#[serde(untagged)]
pub enum Colour {
    /// One of the sixteen colours that the page's theme defines.
    Named(u8),
    Rgb([u8; 3]),
}

#[skip_serializing_none]
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, JsonSchema)]
pub struct Style {
    pub colour: Option<Colour>,
    pub background: Option<Colour>,
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub bold: bool,
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub dim: bool,
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub italic: bool,
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub underline: bool,
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub inverse: bool,
}

#[derive(Debug, Serialize, JsonSchema)]
pub struct TextSpan {
    pub text: String,
    #[serde(flatten)]
    pub style: Style,
}

pub type Line = Vec<TextSpan>;

#[derive(Serialize, JsonSchema)]
pub struct LogLines {
    /// Lines to append to the finished lines so far. They will not change.
    pub finished: VecDeque<Line>,
    /// Some lines before these were dropped.
    pub skipped: bool,
    /// The lines that the cursor can still reach. They replace the open lines that were sent before.
    pub open: Vec<Line>,
}

#[derive(Default)]
pub struct Screen {
    stdout: Terminal,
    stderr: Terminal,
    /// Counts the calls of `push`, and so orders the rows of the two streams.
    clock: u64,
    finished: VecDeque<Line>,
    skipped: bool,
}

#[derive(Default)]
struct Terminal {
    parser: vte::Parser,
    grid: Grid,
}

#[derive(Clone, Copy)]
struct Cell {
    character: char,
    style: Style,
}

#[derive(Clone, Default)]
struct Row {
    cells: Vec<Cell>,
    /// The screen's clock when a line break last left this row.
    ended: u64,
}

#[derive(Default)]
struct Grid {
    rows: VecDeque<Row>,
    row: usize,
    column: usize,
    style: Style,
    /// The screen's clock when this stream was last written.
    written: u64,
}

impl Screen {
    /// The bytes may end anywhere, even within a character.
    pub fn push(&mut self, stream: Stream, bytes: &[u8]) {
        let (own, other) = match stream {
            Stream::Stdout => (&mut self.stdout, &mut self.stderr.grid),
            Stream::Stderr => (&mut self.stderr, &mut self.stdout.grid),
        };
        self.clock += 1;
        own.grid.written = self.clock;
        // Bytes are fed one by one, or vte 0.15 can drop the text after a character that is split across two calls.
        for byte in bytes.chunks(1) {
            own.parser.advance(&mut own.grid, byte);
            while own.grid.row >= ROWS {
                let is_other_first = other.row > 0 && other.place_of(0) < own.grid.place_of(0);
                self.finished.push_back(if is_other_first { other.take_top_row() } else { own.grid.take_top_row() });
                if self.finished.len() > MAX_FINISHED_LINES {
                    self.finished.pop_front();
                    self.skipped = true;
                }
            }
        }
    }

    /// Resets the screen after a gap in the output.
    pub fn skip(&mut self) {
        *self = Self { skipped: true, ..Self::default() };
    }

    pub fn take_update(&mut self) -> LogLines {
        LogLines {
            finished: std::mem::take(&mut self.finished),
            skipped: std::mem::take(&mut self.skipped),
            open: self.open_lines(),
        }
    }

    fn open_lines(&self) -> Vec<Line> {
        let (mut stdout, mut stderr) = (self.stdout.grid.used_rows(), self.stderr.grid.used_rows());
        let mut lines = Vec::new();
        while let Some((place, row)) = stdout.pop_front() {
            while let Some((_, earlier)) = stderr.pop_front_if(|(other_place, _)| *other_place < place) {
                lines.push(spans(&earlier.cells));
            }
            lines.push(spans(&row.cells));
        }
        lines.extend(stderr.into_iter().map(|(_, row)| spans(&row.cells)));
        lines.truncate(lines.iter().rposition(|line| !line.is_empty()).map_or(0, |last| last + 1));
        lines
    }
}

/// Where a row goes among the other stream's rows.
#[derive(PartialEq, PartialOrd)]
enum Place {
    /// The row is above its cursor, and ended at this time.
    Ended(u64),
    /// The row is still being drawn, and its stream was last written at this time.
    Open(u64),
}

fn spans(cells: &[Cell]) -> Line {
    let span = |run: &[Cell]| TextSpan { text: run.iter().map(|cell| cell.character).collect(), style: run[0].style };
    cells.chunk_by(|one, next| one.style == next.style).map(span).collect()
}

impl Cell {
    fn blank() -> Self {
        Self { character: ' ', style: Style::default() }
    }
}

impl Grid {
    fn place_of(&self, position: usize) -> Place {
        if position < self.row {
            Place::Ended(self.rows.get(position).map_or(0, |row| row.ended))
        } else {
            Place::Open(self.written)
        }
    }

    /// Leaves out the empty rows at the end that the cursor has not passed.
    fn used_rows(&self) -> VecDeque<(Place, &Row)> {
        let count = self.rows.iter().rposition(|row| !row.cells.is_empty()).map_or(0, |last| last + 1).max(self.row);
        self.rows.iter().take(count).enumerate().map(|(position, row)| (self.place_of(position), row)).collect()
    }

    fn take_top_row(&mut self) -> Line {
        self.row = self.row.saturating_sub(1);
        spans(&self.rows.pop_front().unwrap_or_default().cells)
    }

    fn current_row(&mut self) -> &mut Row {
        if self.rows.len() <= self.row {
            self.rows.resize(self.row + 1, Row::default());
        }
        &mut self.rows[self.row]
    }

    fn new_line(&mut self) {
        self.current_row().ended = self.written;
        self.column = 0;
        self.row += 1;
    }

    fn erase_in_line(&mut self, part: u16) {
        let column = self.column;
        let row = &mut self.current_row().cells;
        match part {
            0 => row.truncate(column),
            1 => row.iter_mut().take(column + 1).for_each(|cell| *cell = Cell::blank()),
            _ => row.clear(),
        }
    }

    fn set_style(&mut self, parameters: &vte::Params) {
        let mut codes = parameters.iter();
        while let Some([code, details @ ..]) = codes.next() {
            let style = &mut self.style;
            match code {
                0 => *style = Style::default(),
                1 => style.bold = true,
                2 => style.dim = true,
                3 | 23 => style.italic = *code == 3,
                4 | 24 => style.underline = *code == 4,
                7 | 27 => style.inverse = *code == 7,
                22 => *style = Style { bold: false, dim: false, ..*style },
                30..=37 => style.colour = indexed_colour(code - 30),
                40..=47 => style.background = indexed_colour(code - 40),
                90..=97 => style.colour = indexed_colour(code - 90 + 8),
                100..=107 => style.background = indexed_colour(code - 100 + 8),
                38 => style.colour = extended_colour(details, &mut codes),
                48 => style.background = extended_colour(details, &mut codes),
                39 => style.colour = None,
                49 => style.background = None,
                _ => {}
            }
        }
    }
}

/// Parses a colour whose numbers are joined to the code by colons (`38:5:1`), or follow it (`38;5;1`).
fn extended_colour(joined: &[u16], following: &mut vte::ParamsIter) -> Option<Colour> {
    let mut numbers = joined.to_vec();
    if numbers.is_empty() {
        let kind = *following.next()?.first()?;
        numbers.push(kind);
        numbers.extend(following.take(if kind == 2 { 3 } else { 1 }).flatten());
    }
    match numbers[..] {
        [5, index] => indexed_colour(index),
        [2, .., red, green, blue] => Some(Colour::Rgb([red, green, blue].map(|part| part.min(255) as u8))),
        _ => None,
    }
}

/// Indexes 0-15 are the named colours, 16-231 a 6x6x6 colour cube, and the last 24 are greys.
fn indexed_colour(index: u16) -> Option<Colour> {
    let index = u8::try_from(index).ok()?;
    let level = |step: u8| if step == 0 { 0 } else { 55 + 40 * step };
    Some(match index {
        0..16 => Colour::Named(index),
        16..232 => Colour::Rgb([36, 6, 1].map(|place| level((index - 16) / place % 6))),
        232.. => Colour::Rgb([8 + 10 * (index - 232); 3]),
    })
}

impl vte::Perform for Grid {
    fn print(&mut self, character: char) {
        if character.is_control() {
            return;
        }
        if self.column >= MAX_COLUMNS {
            self.new_line();
        }
        let (column, style) = (self.column, self.style);
        let row = &mut self.current_row().cells;
        if row.len() <= column {
            row.resize(column + 1, Cell::blank());
        }
        row[column] = Cell { character, style };
        self.column += 1;
    }

    fn execute(&mut self, control: u8) {
        match control {
            b'\n' => self.new_line(),
            b'\r' => self.column = 0,
            b'\t' => self.column = (self.column / TAB_COLUMNS + 1) * TAB_COLUMNS,
            b'\x08' => self.column = self.column.saturating_sub(1),
            _ => {}
        }
    }

    fn csi_dispatch(&mut self, parameters: &vte::Params, private_marks: &[u8], _: bool, action: char) {
        if !private_marks.is_empty() {
            return;
        }
        let first = parameters.iter().flatten().next().copied().unwrap_or(0);
        let count = usize::from(first.max(1));
        match action {
            'A' | 'F' => self.row = self.row.saturating_sub(count),
            'B' | 'E' => self.row = (self.row + count).min(ROWS - 1),
            'C' => self.column = (self.column + count).min(MAX_JUMP_COLUMN.max(self.column)),
            'D' => self.column = self.column.saturating_sub(count),
            'G' => self.column = (count - 1).min(MAX_JUMP_COLUMN),
            'J' if first == 0 => {
                self.erase_in_line(0);
                self.rows.truncate(self.row + 1);
            }
            'K' => self.erase_in_line(first),
            'm' => self.set_style(parameters),
            _ => {}
        }
        if matches!(action, 'E' | 'F') {
            self.column = 0;
        }
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use serde_json::json;

    use super::*;

    fn text_of(lines: impl IntoIterator<Item = Line>) -> Vec<String> {
        lines.into_iter().map(|line| line.into_iter().map(|span| span.text).collect()).collect()
    }

    fn drawn(output: &str) -> LogLines {
        let mut screen = Screen::default();
        screen.push(Stream::Stdout, output.as_bytes());
        screen.take_update()
    }

    #[test]
    fn progress_bars_show_as_they_stand() {
        for (output, expected) in [
            ("a\r\n\nb\n", &["a", "", "b"][..]),
            ("\r 10% █\r 20% ██", &[" 20% ██"]),
            ("loading...\rok\x1b[K", &["ok"]),
            ("\router 1\n\rinner 1\x1b[A\n\rinner 2\x1b[A\router 2", &["outer 2", "inner 2"]),
            ("one\ntwo\r\x1b[2K\x1b[1A\x1b[2Knew", &["new"]),
            ("1/3\x08\x08\x082/3\tx", &["2/3     x"]),
            ("kept\n\x1b[2J\x1b[H\x1b[?25lnext", &["kept", "next"]),
            ("\x1b]8;;javascript:x\x07<b>link</b>\x1b]8;;\x07", &["<b>link</b>"]),
        ] {
            assert_eq!(text_of(drawn(output).open), expected, "{output:?}");
        }
    }

    #[test]
    fn a_progress_bar_overwrites_no_line_of_the_other_stream() {
        let bars = [("\r 50%|##  |", &["50%|##  |"][..]), ("\router\n\rinner\x1b[A", &["outer", "inner"])];
        for (drawing, last_lines) in bars {
            let (mut screen, mut lines) = (Screen::default(), Vec::new());
            screen.push(Stream::Stderr, b"warning\n");
            for epoch in 0..300 {
                screen.push(Stream::Stdout, format!("{epoch}").as_bytes());
                screen.push(Stream::Stderr, drawing.as_bytes());
                screen.push(Stream::Stdout, b"\n");
                lines.extend(text_of(screen.take_update().finished));
            }
            lines.extend(text_of(screen.take_update().open));
            let lines = Vec::from_iter(lines.iter().map(|line| line.trim()));
            assert_eq!(lines[1..=300], Vec::from_iter((0..300).map(|epoch| epoch.to_string())));
            assert_eq!((lines[0], &lines[301..]), ("warning", last_lines));
        }
    }

    #[test]
    fn the_lines_of_two_streams_keep_their_order() {
        let mut screen = Screen::default();
        for number in 0..500 {
            let stream = if number % 7 == 0 || number > 420 { Stream::Stderr } else { Stream::Stdout };
            screen.push(stream, format!("{number}\n").as_bytes());
        }
        let LogLines { finished, open, .. } = screen.take_update();
        let expected = Vec::from_iter((0..500).map(|number| number.to_string()));
        assert_eq!(text_of(finished.into_iter().chain(open)), expected);
    }

    #[test]
    fn a_character_may_be_split_between_two_reads() {
        let (before, after) = "éaé".as_bytes().split_at(1);
        let mut screen = Screen::default();
        screen.push(Stream::Stdout, before);
        screen.push(Stream::Stdout, after);
        assert_eq!(text_of(screen.take_update().open), ["éaé"]);
    }

    #[test]
    fn colours_are_read_in_each_of_their_forms() {
        let line = &drawn("\x1b[1;31ma\x1b[22;38;5;196;104mb\x1b[0;38:2::1:2:3mc\x1b[48;2;4;5;6;39;4md\x1b[me").open[0];
        let expected = json!([
            {"text": "a", "colour": 1, "bold": true},
            {"text": "b", "colour": [255, 0, 0], "background": 12},
            {"text": "c", "colour": [1, 2, 3]},
            {"text": "d", "background": [4, 5, 6], "underline": true},
            {"text": "e"},
        ]);
        assert_eq!(json!(line), expected);
    }

    #[test]
    fn each_line_is_finished_once_and_a_flood_keeps_its_end() {
        let mut screen = Screen::default();
        let mut lines = Vec::new();
        for number in 0..200 {
            screen.push(Stream::Stdout, format!("{number}\n").as_bytes());
            lines.extend(text_of(screen.take_update().finished));
        }
        lines.extend(text_of(screen.take_update().open));
        assert_eq!(lines, Vec::from_iter((0..200).map(|number| number.to_string())));

        let flood = drawn(&"x\n".repeat(2 * MAX_FINISHED_LINES));
        assert!(flood.skipped && flood.finished.len() == MAX_FINISHED_LINES);
    }

    proptest! {
        #[test]
        fn any_output_gives_the_same_printable_lines_wherever_it_is_cut(
            output in "(\x1b\\[(0|1|2|5|38|65535|[;:]){0,6}[A-Km]|[\r\n\t\x08\x1b\x7f]|é|█|a){0,60}",
            cut: prop::sample::Index,
        ) {
            let (before, after) = output.as_bytes().split_at(cut.index(output.len() + 1));
            let mut screen = Screen::default();
            screen.push(Stream::Stdout, before);
            screen.push(Stream::Stdout, after);
            let lines = text_of(screen.take_update().open);
            prop_assert!(lines.iter().all(|line| !line.contains(char::is_control)));
            prop_assert_eq!(lines, text_of(drawn(&output).open));
        }
    }
}
