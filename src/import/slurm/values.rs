//! Parses sbatch's numbers, times, sizes and lists of hosts. Each function gives `None` for malformed text.

/// A constraint has at most this many values.
const MAX_HOSTS: usize = 256;

pub fn number(text: &str) -> Option<u32> {
    if text.bytes().all(|byte| byte.is_ascii_digit()) { text.parse().ok() } else { None }
}

pub fn positive(text: &str) -> Option<u32> {
    number(text).filter(|number| *number > 0)
}

/// Rounds up to whole minutes, as Slurm does. 0 means no limit.
pub fn limit_in_seconds(text: &str) -> Option<u32> {
    if ["-1", "infinite", "unlimited"].contains(&text.to_ascii_lowercase().as_str()) {
        return Some(0);
    }
    let (days, clock) = match text.split_once('-') {
        Some((days, clock)) => (Some(number(days)?), clock),
        None => (None, text),
    };
    let parts: Vec<u32> = clock.split(':').map(number).collect::<Option<_>>()?;
    let [hours, minutes, seconds] = match (days, &parts[..]) {
        (None, &[minutes]) => [0, minutes, 0],
        (None, &[minutes, seconds]) => [0, minutes, seconds],
        (Some(_), &[hours]) => [hours, 0, 0],
        (Some(_), &[hours, minutes]) => [hours, minutes, 0],
        (_, &[hours, minutes, seconds]) => [hours, minutes, seconds],
        _ => return None,
    }
    .map(u64::from);
    let all_minutes = (u64::from(days.unwrap_or(0)) * 24 + hours) * 60 + minutes + seconds.div_ceil(60);
    (all_minutes * 60).try_into().ok()
}

/// All of Slurm's units are powers of 1,024, and a bare number is in MiB.
pub fn mebibytes(text: &str) -> Option<u64> {
    let digits = text.trim_end_matches(|character: char| character.is_ascii_alphabetic());
    let amount = u64::from(number(digits)?);
    match text[digits.len()..].to_ascii_lowercase().as_str() {
        "k" | "kb" | "kib" => Some(amount.div_ceil(1024)),
        "" | "m" | "mb" | "mib" => Some(amount),
        "g" | "gb" | "gib" => Some(amount << 10),
        "t" | "tb" | "tib" => Some(amount << 20),
        _ => None,
    }
}

/// Expands a list such as `gpu[01-03,07],login`.
pub fn hosts(text: &str) -> Option<Vec<String>> {
    let mut all = Vec::new();
    let mut is_in_brackets = false;
    let is_separator = |character| {
        is_in_brackets = character == '[' || is_in_brackets && character != ']';
        matches!(character, ',' | ' ') && !is_in_brackets
    };
    for pattern in text.split(is_separator).filter(|pattern| !pattern.is_empty()) {
        all.extend(expand(pattern)?);
        if all.len() > MAX_HOSTS {
            return None;
        }
    }
    Some(all)
}

fn expand(pattern: &str) -> Option<Vec<String>> {
    // A name with a slash is refused, since Slurm takes it for a file of host names.
    if pattern.len() > 4096 || pattern.contains('/') {
        return None;
    }
    let mut pieces = pattern.split('[');
    let mut names = vec![pieces.next()?.to_owned()];
    for piece in pieces {
        let (ranges, ending) = piece.split_once(']')?;
        let mut longer = Vec::new();
        for range in ranges.split(',') {
            let (first, last) = range.split_once('-').unwrap_or((range, range));
            for value in number(first)?..=number(last).filter(|last| Some(*last) >= number(first))? {
                longer.extend(names.iter().map(|name| format!("{name}{value:0width$}{ending}", width = first.len())));
                if longer.len() > MAX_HOSTS {
                    return None;
                }
            }
        }
        names = longer;
    }
    Some(names)
}
