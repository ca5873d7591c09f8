//! Compiles the regular expressions of one job, each once, and all within a budget of memory.
//!
//! The budget counts compiled sizes, since a short pattern such as `a{1000}` can compile to a thousand states.

use std::collections::BTreeMap;
use std::sync::Arc;

use regex_lite::{Regex, RegexBuilder};

const SMALLEST_BYTES: usize = 512;
const LARGEST_BYTES: usize = 64 * 1024;
const BUDGET_BYTES: usize = 1024 * 1024;

#[derive(Default)]
pub struct Patterns {
    compiled: BTreeMap<String, Arc<Regex>>,
    spent_bytes: usize,
}

impl Patterns {
    /// The regex matches only a whole text. An error's text is worded to follow the field name `values`.
    pub fn compile(&mut self, pattern: &str) -> Result<Arc<Regex>, String> {
        if let Some(regex) = self.compiled.get(pattern) {
            return Ok(regex.clone());
        }
        let (regex, bytes) =
            compile_anchored(pattern).map_err(|error| format!("has a bad regular expression: {error}"))?;
        // The size counts once for each capture group, since matching takes that much memory.
        self.spent_bytes += bytes * regex.captures_len();
        if self.spent_bytes > BUDGET_BYTES {
            return Err(format!(
                "takes the job's regular expressions past {} KiB when compiled; use fewer, with smaller repeat counts \
                 and (?:...) for groups, or list the values with In",
                BUDGET_BYTES / 1024
            ));
        }
        let regex = Arc::new(regex);
        self.compiled.insert(pattern.into(), regex.clone());
        Ok(regex)
    }
}

/// Also returns the compiled size, rounded up. regex-lite hides that size, so the limit is doubled until it fits.
fn compile_anchored(pattern: &str) -> Result<(Regex, usize), regex_lite::Error> {
    // The pattern is first compiled by itself, or one such as `a)|(b` could escape the anchors.
    RegexBuilder::new(pattern).size_limit(LARGEST_BYTES).build()?;
    let mut anchored = RegexBuilder::new(&format!("^(?:{pattern})$"));
    let mut bytes = SMALLEST_BYTES;
    loop {
        match anchored.size_limit(bytes).build() {
            Ok(regex) => return Ok((regex, bytes)),
            Err(error) if bytes >= LARGEST_BYTES => return Err(error),
            Err(_) => bytes *= 2,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_budget_holds_many_usual_patterns_and_few_large_ones() {
        type Nth = fn(usize) -> String;
        let cases: [(Nth, usize, bool); 4] = [
            (|n| format!(r"gpu-(a100|h100)-rack{n}-\d+"), 200, true),
            (|_| "a{1000}".into(), 10_000, true),
            (|n| format!("a{{1000}}{n}"), 40, false),
            (|_| format!("{}a{{1000}}", "(b)".repeat(100)), 1, false),
        ];
        for (pattern, count, fits) in cases {
            let mut patterns = Patterns::default();
            assert_eq!((0..count).all(|n| patterns.compile(&pattern(n)).is_ok()), fits, "{}", pattern(0));
        }
    }
}
