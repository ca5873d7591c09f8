//! The size of a text in the JSON that Mesos writes.

/// The number of bytes after escaping, without the quotes around the text.
pub fn json_size(text: &str) -> usize {
    let escaped_size = |byte| match byte {
        b'"' | b'\\' | b'/' | b'\n' | b'\r' | b'\t' => 2,
        // Other control characters are written as \u00XX.
        ..b' ' | 0x7f => 6,
        _ => 1,
    };
    text.bytes().map(escaped_size).sum()
}
