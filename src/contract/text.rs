//! Makes untrusted text safe for status: bounded, without terminal controls and without secrets.

const MESSAGE_BYTES: usize = 600;
const TAIL_BYTES: usize = 4096;
const TAIL_LINES: usize = 20;
const MASK: &str = "***";
/// Shorter secrets are masked only where they fill a line. Masking values such as 0 or true everywhere would garble
/// logs.
const SHORTEST_MASKED_IN_A_LINE: usize = 5;

/// The bytes that the API server's JSON spends on a character.
fn stored_size(character: char) -> usize {
    match character {
        '<' | '>' | '&' | '\u{2028}' | '\u{2029}' => 6,
        '"' | '\\' | '\n' | '\t' => 2,
        other => other.len_utf8(),
    }
}

/// As many of the characters as can be stored in `limit` bytes.
fn take_bytes(characters: impl Iterator<Item = char>, limit: usize) -> String {
    let mut taken = String::new();
    let mut size = 0;
    for character in characters {
        size += stored_size(character);
        if size > limit {
            break;
        }
        taken.push(character);
    }
    taken
}

/// The text as one line of bounded size. Applying this again changes nothing.
pub fn line(text: &str) -> String {
    let plain = text.trim().replace(char::is_control, " ");
    if plain.chars().map(stored_size).sum::<usize>() <= MESSAGE_BYTES {
        return plain;
    }
    take_bytes(plain.chars(), MESSAGE_BYTES - "...".len()) + "..."
}

/// What a terminal would show of one line, without its colours.
pub fn readable(line: &str) -> String {
    let plain = console::strip_ansi_codes(line);
    // A progress bar redraws its line after each carriage return, or after rubbing it out with backspaces.
    for drawing in plain.rsplit('\r') {
        let mut shown = String::new();
        for character in drawing.chars() {
            if character == '\u{8}' {
                shown.pop();
            } else if character == '\t' || !character.is_control() {
                shown.push(character);
            }
        }
        if !shown.is_empty() {
            return shown;
        }
    }
    String::new()
}

/// The last of a step's lines, masked and bounded.
pub fn log_tail(lines: &[String], secrets: &[String]) -> String {
    let end = lines.iter().rposition(|line| !line.trim().is_empty()).map_or(0, |last| last + 1);
    let last = mask(&lines[end.saturating_sub(TAIL_LINES)..end].join("\n"), secrets);
    take_bytes(last.chars().rev(), TAIL_BYTES).chars().rev().collect()
}

/// Hides each line of each secret. Every occurrence is marked before any is replaced, so that secrets which overlap are
/// hidden whole.
pub fn mask(text: &str, secrets: &[String]) -> String {
    let mut hidden = vec![false; text.len()];
    for part in secrets.iter().flat_map(|secret| secret.split(['\n', '\r'])).map(readable) {
        let part = part.trim();
        if part.is_empty() {
            continue;
        }
        for (start, _) in text.match_indices(part) {
            let end = start + part.len();
            if part.chars().count() >= SHORTEST_MASKED_IN_A_LINE || is_whole_line(text, start, end) {
                hidden[start..end].fill(true);
            }
        }
    }
    let mut masked = String::new();
    for (at, character) in text.char_indices() {
        if !hidden[at] {
            masked.push(character);
        } else if at == 0 || !hidden[at - 1] {
            masked.push_str(MASK);
        }
    }
    masked
}

/// Whether the text contains a line of any secret. Short lines are ignored, since an output such as 0 reveals nothing.
pub fn holds_secret(text: &str, secrets: &[String]) -> bool {
    let mut parts = secrets.iter().flat_map(|secret| secret.split(['\n', '\r'])).map(str::trim);
    parts.any(|part| part.chars().count() >= SHORTEST_MASKED_IN_A_LINE && text.contains(part))
}

fn is_whole_line(text: &str, start: usize, end: usize) -> bool {
    let before = text[..start].trim_end_matches([' ', '\t']);
    let after = text[end..].trim_start_matches([' ', '\t']);
    (before.is_empty() || before.ends_with('\n')) && (after.is_empty() || after.starts_with('\n'))
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    #[test]
    fn secrets_are_masked_whole_by_line_and_when_they_overlap() {
        let secrets = ["abcd12".into(), "12wxyz\n".into(), "{\n  \"key\": \"hunter2\"\n}".into()];
        assert_eq!(mask("token=abcd12wxyz\nconfig: \"key\": \"hunter2\" {", &secrets), "token=***\nconfig: *** {");
    }

    #[test]
    fn a_short_value_is_masked_only_where_it_is_a_whole_line() {
        let secrets = ["0".into(), "true".into(), "épée".into(), "12345".into()];
        let log = "tried 2048 MiB on GPU 0, true, épée\n0\n  true \npin 12345";
        assert_eq!(mask(log, &secrets), "tried 2048 MiB on GPU 0, true, épée\n***\n  *** \npin ***");
    }

    #[test]
    fn a_line_reads_as_a_terminal_would_show_it() {
        for (written, shown) in [
            ("10%\r99%\r", "99%"),
            ("\x1b[2J\x1b[1;31mError\x1b[0m:\tbad\x07", "Error:\tbad"),
            ("1/3\x08\x08\x082/3", "2/3"),
            ("done\r\x1b[A", "done"),
        ] {
            assert_eq!(readable(written), shown);
        }
    }

    proptest! {
        #[test]
        fn a_line_is_bounded_printable_and_stable(text in "(\\PC|[\\x00-\\x1f<]){0,900}") {
            let cut = line(&text);
            prop_assert!(cut.chars().map(stored_size).sum::<usize>() <= MESSAGE_BYTES);
            prop_assert!(!cut.contains(char::is_control));
            prop_assert_eq!(line(&cut), cut.trim());
        }
    }
}
