//! Notes, while a file is read backwards, which parts a tail does not need. A progress bar can be one line of
//! gigabytes, and can put that much between two lines of the other stream.

use std::ops::Range;

/// A tail keeps at least this much of a progress bar's last drawings.
const KEPT_DRAWINGS_BYTES: usize = 1 << 20;
/// A shorter part is read, since each skip costs a request.
const MIN_SKIP_BYTES: u64 = 1 << 20;

pub const DRAWINGS_LEFT_OUT: &str =
    "--tail has left out early drawings of a progress bar of over 1 MiB; without --tail, every byte is printed";

/// Follows the lines of one stream backwards. Any line with carriage returns throughout counts as a progress bar.
#[derive(Default)]
pub struct ProgressBar {
    /// The size of the current line's pieces that had a carriage return.
    drawings_bytes: usize,
    /// The distance from the start of the last piece to the next carriage return.
    bytes_to_next_drawing: usize,
}

impl ProgressBar {
    /// Takes the piece before the last one. If later drawings overwrite all of `piece`, returns how many bytes after
    /// `piece` the next drawing begins.
    pub fn overwrites(&mut self, piece: &[u8]) -> Option<usize> {
        if piece.contains(&b'\n') {
            *self = Self::default();
            return None;
        }
        let Some(first_drawing) = piece.iter().position(|byte| *byte == b'\r') else {
            self.bytes_to_next_drawing = self.bytes_to_next_drawing.saturating_add(piece.len());
            return None;
        };
        let is_overwritten = self.drawings_bytes >= KEPT_DRAWINGS_BYTES;
        self.drawings_bytes = self.drawings_bytes.saturating_add(piece.len());
        let bytes_to_next_drawing = std::mem::replace(&mut self.bytes_to_next_drawing, first_drawing);
        is_overwritten.then_some(bytes_to_next_drawing)
    }

    pub fn has_drawings(&self) -> bool {
        self.drawings_bytes > 0
    }
}

#[derive(Clone)]
pub struct Skip {
    pub range: Range<u64>,
    /// Set if `range` has drawings that would have been printed. This many bytes of the stream after `range` are
    /// dropped too, so that no half of a drawing is joined to half of another.
    pub bytes_to_next_drawing: Option<usize>,
}

/// In the reverse of the file's order.
#[derive(Default)]
pub struct Skips(Vec<Skip>);

impl Skips {
    /// `skip` must come before all that have been added.
    pub fn add(&mut self, skip: Skip) {
        match self.0.last_mut() {
            Some(later) if later.range.start == skip.range.end => {
                later.range.start = skip.range.start;
                later.bytes_to_next_drawing = later.bytes_to_next_drawing.or(skip.bytes_to_next_drawing);
            }
            _ => self.0.push(skip),
        }
    }

    pub fn without_short_ones(mut self) -> Self {
        self.0.retain(|skip| skip.range.end - skip.range.start >= MIN_SKIP_BYTES);
        self
    }

    pub fn has_drawings(&self) -> bool {
        self.0.iter().any(|skip| skip.bytes_to_next_drawing.is_some())
    }

    /// The skip that comes first in the file.
    pub fn first(&self) -> Option<Skip> {
        self.0.last().cloned()
    }

    pub fn remove_first(&mut self) {
        self.0.pop();
    }
}
