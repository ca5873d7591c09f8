//! Makes text from a manifest, a status or a server safe to print.

/// Replaces control characters with spaces, so that the text cannot send escape sequences to a terminal.
pub fn sanitize(text: &str) -> String {
    text.replace(char::is_control, " ")
}
