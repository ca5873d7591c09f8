//! Prepares text for a user to read.

/// Replaces control characters with spaces, so that a manifest or a server cannot send escape sequences to a terminal.
pub fn sanitize(text: &str) -> String {
    text.replace(char::is_control, " ")
}

/// Puts the noun in the plural where needed: `1 error`, `2 errors`.
pub fn counted(count: usize, noun: &str) -> String {
    format!("{count} {noun}{}", if count == 1 { "" } else { "s" })
}
