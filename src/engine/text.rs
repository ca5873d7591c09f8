//! Makes outside text fit for status: bounded, free of terminal controls and free of secrets.

const MESSAGE_BYTES: usize = 600;
const TAIL_BYTES: usize = 4096;
const TAIL_LINES: usize = 20;
const MASK: &str = "***";

/// The bytes that the API server's JSON spends on a character.
fn stored_size(character: char) -> usize {
    match character {
        '<' | '>' | '&' | '\u{2028}' | '\u{2029}' => 6,
        '"' | '\\' | '\n' | '\t' => 2,
        other => other.len_utf8(),
    }
}

fn take_bytes(characters: impl Iterator<Item = char>, limit: usize) -> impl Iterator<Item = char> {
    characters.scan(limit, |left, character| {
        *left = left.checked_sub(stored_size(character))?;
        Some(character)
    })
}

/// One bounded line. Applying it again changes nothing.
pub fn line(text: &str) -> String {
    let plain = || text.trim().chars().map(|character| if character.is_control() { ' ' } else { character });
    if take_bytes(plain(), MESSAGE_BYTES).count() == plain().count() {
        return plain().collect();
    }
    take_bytes(plain(), MESSAGE_BYTES - 3).chain("...".chars()).collect()
}

/// The last lines of a log. When `log` does not begin at the file's start, its first line may hold the rear half of
/// a secret, which would not be recognised, so that line is dropped.
pub fn log_tail(log: &[u8], from_start: bool, secrets: &[String]) -> String {
    let log = String::from_utf8_lossy(log);
    let whole_lines = if from_start { &log } else { log.split_once(['\n', '\r']).map_or("", |(_, rest)| rest) };
    let printable = |text: &str| text.replace(|c: char| c.is_control() && !matches!(c, '\n' | '\r' | '\t'), "");
    let masked = mask(&printable(whole_lines), secrets.iter().map(|secret| printable(secret)));
    // A progress bar redraws its line after each carriage return; a terminal would show the last drawing.
    let lines: Vec<&str> = masked.lines().filter_map(|line| line.rsplit('\r').find(|part| !part.is_empty())).collect();
    let last = lines[lines.len().saturating_sub(TAIL_LINES)..].join("\n");
    take_bytes(last.chars().rev(), TAIL_BYTES).collect::<Vec<_>>().into_iter().rev().collect()
}

/// Marks every occurrence before replacing any, so that secrets which overlap are hidden whole.
fn mask(text: &str, secrets: impl Iterator<Item = String>) -> String {
    let mut hidden = vec![false; text.len()];
    for secret in secrets {
        // Lines such as a lone brace say nothing by themselves.
        let parts = secret.split(['\n', '\r']).map(str::trim).filter(|part| part.len() >= 4);
        for part in parts.chain([secret.trim()]).filter(|part| !part.is_empty()) {
            text.match_indices(part).for_each(|(start, _)| hidden[start..start + part.len()].fill(true));
        }
    }
    let mut masked = String::new();
    for (at, character) in text.char_indices() {
        match hidden[at] {
            false => masked.push(character),
            true if at == 0 || !hidden[at - 1] => masked.push_str(MASK),
            true => {}
        }
    }
    masked
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    #[test]
    fn secrets_are_masked_whole_by_line_and_when_they_overlap() {
        let secrets = ["abcd12".into(), "12wxyz\n".into(), "{\n  \"key\": \"hunter2\"\n}".into()];
        let log = b"token=abcd12wxyz\nconfig: \"key\": \"hunter2\" {\n";
        assert_eq!(log_tail(log, true, &secrets), "token=***\nconfig: *** {");
    }

    #[test]
    fn a_line_cut_by_the_read_is_dropped() {
        assert_eq!(log_tail(b"ter2\nlast\n", false, &["hunter2".into()]), "last");
    }

    #[test]
    fn a_tail_shows_what_a_terminal_would_and_cannot_steer_one() {
        assert_eq!(log_tail(b"10%\r99%\r\n\x1b[2Jbad \xff\n", true, &[]), "99%\n[2Jbad \u{fffd}");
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
