//! Decodes the bytes of a file into text.

use super::problem::Problem;

pub const MAX_FILE_BYTES: usize = 16 << 20;

/// Accepts UTF-8, and also UTF-16 with a byte-order mark, which is what a redirection in Windows PowerShell writes.
pub fn text(bytes: &[u8]) -> Result<String, Problem> {
    if bytes.len() > MAX_FILE_BYTES {
        return Err(Problem::at(1, format!("the file is larger than {} MiB; split it", MAX_FILE_BYTES >> 20)));
    }
    match bytes {
        [0xff, 0xfe, rest @ ..] => utf16(rest, u16::from_le_bytes),
        [0xfe, 0xff, rest @ ..] => utf16(rest, u16::from_be_bytes),
        [0xef, 0xbb, 0xbf, rest @ ..] => utf8(rest),
        _ => utf8(bytes),
    }
}

fn utf16(bytes: &[u8], code_unit: fn([u8; 2]) -> u16) -> Result<String, Problem> {
    let (pairs, odd_byte) = bytes.as_chunks();
    let code_units: Vec<u16> = pairs.iter().copied().map(code_unit).collect();
    match String::from_utf16(&code_units) {
        Ok(text) if odd_byte.is_empty() => Ok(text),
        _ => Err(Problem::at(1, "the file is not valid UTF-16; save it as UTF-8")),
    }
}

/// The error has the line of the first byte that is invalid or NUL.
fn utf8(bytes: &[u8]) -> Result<String, Problem> {
    let valid_prefix = bytes.utf8_chunks().next().map_or("", |chunk| chunk.valid());
    let text = valid_prefix.split('\0').next().unwrap_or_default();
    if text.len() < bytes.len() {
        let line = text.split('\n').count();
        return Err(Problem::at(line, "this is not UTF-8 text; save the file as UTF-8"));
    }
    Ok(text.into())
}
