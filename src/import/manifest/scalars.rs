//! What an unquoted scalar means in kubectl's dialect of YAML, version 1.1: `yes` is a boolean and `010` is eight.

use serde_json::Value;

/// The first prefix that matches gives a whole number's radix.
const RADIX_PREFIXES: [(&str, u32); 4] = [("0x", 16), ("0o", 8), ("0b", 2), ("0", 8)];

/// Returns `None` for infinity and NaN, which JSON lacks.
pub fn resolve(plain: &str) -> Option<Value> {
    match keyword_form(plain).as_str() {
        "" | "~" | "null" => Some(Value::Null),
        "y" | "yes" | "on" | "true" => Some(true.into()),
        "n" | "no" | "off" | "false" => Some(false.into()),
        ".inf" | "+.inf" | "-.inf" | ".nan" | ".NaN" | ".Inf" | "+.Inf" | "-.Inf" => None,
        _ => Some(number(plain).unwrap_or_else(|| plain.into())),
    }
}

/// A keyword may be written as `yes`, `Yes` or `YES`, but `yEs` is text.
fn keyword_form(plain: &str) -> String {
    let is_lower_case_after_first = plain.chars().skip(1).all(|c| c.is_ascii_lowercase());
    let is_upper_case = plain == plain.to_ascii_uppercase();
    if is_lower_case_after_first || is_upper_case { plain.to_ascii_lowercase() } else { plain.into() }
}

fn number(plain: &str) -> Option<Value> {
    if !plain.starts_with(|first: char| first.is_ascii_digit() || "+-.".contains(first)) {
        return None;
    }
    let text = plain.replace('_', "").to_ascii_lowercase();
    whole_number(&text).or_else(|| real_number(&text))
}

fn whole_number(text: &str) -> Option<Value> {
    let unsigned = text.strip_prefix(['+', '-']).unwrap_or(text);
    let with_prefix = RADIX_PREFIXES.iter().find_map(|&(prefix, radix)| Some((unsigned.strip_prefix(prefix)?, radix)));
    let (digits, radix) = with_prefix.unwrap_or((unsigned, 10));
    // Rust's parser would accept a second sign here.
    if digits.starts_with(['+', '-']) {
        return None;
    }
    if let Ok(magnitude) = i64::from_str_radix(digits, radix) {
        let number = if text.starts_with('-') { -magnitude } else { magnitude };
        return Some(number.into());
    }
    // A number that is too large for an i64 is an integer only if it has no sign.
    if text.starts_with(['+', '-']) {
        return None;
    }
    u64::from_str_radix(digits, radix).ok().map(Value::from)
}

fn real_number(text: &str) -> Option<Value> {
    let real: f64 = text.parse().ok()?;
    if !real.is_finite() {
        return None;
    }
    // kubectl turns 2.0 into 2.
    if real.fract() == 0.0 && real.abs() < 1e15 { Some((real as i64).into()) } else { Some(real.into()) }
}
