//! Amounts as people write them, parsed to integers without passing through a float.

use std::borrow::Cow;

use schemars::{JsonSchema, Schema, SchemaGenerator, json_schema};
use serde::{Deserialize, Serialize};
use serde_json::Value;

const MIB: u128 = 1 << 20;
const MAX_CPU_MILLIS: u128 = 9_999_999;
const MAX_MIB: u128 = 1 << 30;

#[derive(Debug, PartialEq, thiserror::Error)]
pub enum QuantityError {
    #[error("must be a number of CPUs from 0.001 to 9999, such as 2, 0.5 or 500m")]
    Cpu,
    #[error("has no unit, so Mesos would read megabytes and Kubernetes bytes; write {0}Mi or {0}Gi")]
    BareNumber(String),
    #[error("ends in m, which to Kubernetes means thousandths of a byte; write {0}Mi")]
    Milli(String),
    #[error("must be a size above zero and below 1000Ti, such as 512Mi or 4Gi")]
    Size,
    #[error("must be 0 or a number from 0.001 up")]
    Amount,
}

/// A number of CPUs. It has no type in the schema, because int-or-string would refuse a bare `0.5`.
#[derive(Clone, Debug, Deserialize, Serialize)]
pub struct Cpu(Value);

impl From<&str> for Cpu {
    fn from(text: &str) -> Self {
        Self(text.into())
    }
}

impl Cpu {
    pub fn millis(&self) -> Result<u64, QuantityError> {
        let text = text_of(&self.0).ok_or(QuantityError::Cpu)?;
        let millis = match text.strip_suffix('m') {
            Some(number) => scale(number, 1, 1),
            None => scale(&text, 1000, 1),
        };
        let millis = millis.ok_or(QuantityError::Cpu)?;
        positive_up_to(millis, MAX_CPU_MILLIS).ok_or(QuantityError::Cpu)
    }
}

/// An amount of a custom resource.
#[derive(Clone, Debug, Deserialize, Serialize, JsonSchema)]
pub struct Amount(#[schemars(with = "f64", range(min = 0, max = 1_000_000_000_000u64))] serde_json::Number);

impl Amount {
    pub fn millis(&self) -> Result<u64, QuantityError> {
        let millis = scale(&self.0.to_string(), 1000, 1).ok_or(QuantityError::Amount)?;
        millis.try_into().map_err(|_| QuantityError::Amount)
    }
}

/// An amount of memory or disk.
#[derive(Clone, Debug, Deserialize, Serialize)]
pub struct Size(Value);

impl From<&str> for Size {
    fn from(text: &str) -> Self {
        Self(text.into())
    }
}

impl Size {
    /// Rounds up, so that a task never gets less than it asked for.
    pub fn mebibytes(&self) -> Result<u64, QuantityError> {
        let text = text_of(&self.0).ok_or(QuantityError::Size)?;
        let number = text.trim_end_matches(|c: char| c.is_ascii_alphabetic());
        let unit = &text[number.len()..];
        // The number is checked before the unit, since the errors below quote the number.
        if scale(number, 1, 1).is_none() {
            return Err(QuantityError::Size);
        }
        let bytes_per_unit: u128 = match unit {
            "" => return Err(QuantityError::BareNumber(number.into())),
            "m" => return Err(QuantityError::Milli(number.into())),
            "Ki" => 1 << 10,
            "Mi" => 1 << 20,
            "Gi" => 1 << 30,
            "Ti" => 1 << 40,
            "k" => 1_000,
            "M" => 1_000_000,
            "G" => 1_000_000_000,
            "T" => 1_000_000_000_000,
            _ => return Err(QuantityError::Size),
        };
        let mib = scale(number, bytes_per_unit, MIB).ok_or(QuantityError::Size)?;
        positive_up_to(mib, MAX_MIB).ok_or(QuantityError::Size)
    }
}

fn text_of(value: &Value) -> Option<String> {
    match value {
        Value::String(text) => Some(text.clone()),
        Value::Number(number) => Some(number.to_string()),
        _ => None,
    }
}

/// Returns `decimal * multiplier / divisor`, rounded up, or `None` on overflow or if the text is not a plain decimal.
fn scale(decimal: &str, multiplier: u128, divisor: u128) -> Option<u128> {
    let (whole, fraction) = decimal.split_once('.').unwrap_or((decimal, ""));
    let digits = format!("{whole}{fraction}");
    if !digits.bytes().all(|byte| byte.is_ascii_digit()) {
        return None;
    }
    let decimal_places = fraction.len().try_into().ok()?;
    let numerator = digits.parse::<u128>().ok()?.checked_mul(multiplier)?;
    let denominator = 10u128.checked_pow(decimal_places)?.checked_mul(divisor)?;
    Some(numerator.div_ceil(denominator))
}

fn positive_up_to(amount: u128, max: u128) -> Option<u64> {
    if (1..=max).contains(&amount) { amount.try_into().ok() } else { None }
}

pub fn format_millis(millis: u64) -> String {
    let text = format!("{}.{:03}", millis / 1000, millis % 1000);
    text.trim_end_matches('0').trim_end_matches('.').to_owned()
}

pub fn format_mebibytes(mib: u64) -> String {
    if mib > 0 && mib.is_multiple_of(1024) { format!("{}Gi", mib / 1024) } else { format!("{mib}Mi") }
}

impl JsonSchema for Cpu {
    fn schema_name() -> Cow<'static, str> {
        "Cpu".into()
    }

    fn json_schema(_: &mut SchemaGenerator) -> Schema {
        json_schema!({
            "x-kubernetes-preserve-unknown-fields": true,
            "minimum": 0.001,
            "maximum": 9999,
            "maxLength": 24,
            "pattern": r"^([1-9][0-9]{0,3}(\.[0-9]+)?|0?\.[0-9]{0,2}[1-9][0-9]*|[1-9][0-9]{0,6}m)$",
        })
    }
}

impl JsonSchema for Size {
    fn schema_name() -> Cow<'static, str> {
        "Size".into()
    }

    // The type admits integers only so that the rule can refuse them with an explanation. The API server's cost
    // estimate shapes that rule:
    // - A regular expression on an int-or-string is above the budget, so the rule uses endsWith, and `pattern` does the
    //   rest.
    // - Before Kubernetes 1.34, string(self) and type(self) count as unbounded, so the rule uses neither. An integer
    //   makes it fail to evaluate, and that error quotes the message.
    fn json_schema(_: &mut SchemaGenerator) -> Schema {
        json_schema!({
            "x-kubernetes-int-or-string": true,
            "maxLength": 24,
            "pattern": r"^(([1-9][0-9]{0,11}(\.[0-9]+)?)(Ki|k)|([1-9][0-9]{0,8}(\.[0-9]+)?)Mi?|([1-9][0-9]{0,5}(\.[0-9]+)?)Gi?|([1-9][0-9]{0,2}(\.[0-9]+)?)Ti?|0?\.0*[1-9][0-9]*(Ki|k|[MGT]i?))$",
            "x-kubernetes-validations": [{
                "rule": "self.endsWith('i') || self.endsWith('k') || self.endsWith('M') || self.endsWith('G') || self.endsWith('T')",
                "message": "write a size with a unit, such as 512Mi or 4Gi: Mesos users mean megabytes by 4096 and 512m, but to Kubernetes they are bytes and thousandths of a byte",
            }],
        })
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use serde_json::json;

    use super::*;

    #[test]
    fn every_spelling_of_cpu_gives_thousandths() {
        for (written, millis) in [(json!(2), 2000), (json!("2"), 2000), (json!(0.5), 500), (json!("500m"), 500)] {
            assert_eq!(Cpu(written).millis(), Ok(millis));
        }
        for bad in [json!(true), json!(0), json!(-1), json!("1e3"), json!(""), json!("m"), json!(1e30), json!([1])] {
            assert_eq!(Cpu(bad).millis(), Err(QuantityError::Cpu));
        }
    }

    #[test]
    fn sizes_round_up_and_ambiguous_ones_get_a_hint() {
        let parse = |value| Size(value).mebibytes();
        assert_eq!(parse(json!("6Gi")), Ok(6144));
        assert_eq!(parse(json!("1G")), Ok(954));
        assert_eq!(parse(json!("1.5Gi")), Ok(1536));
        assert_eq!(parse(json!("1k")), Ok(1));
        assert_eq!(parse(json!(4096)), Err(QuantityError::BareNumber("4096".into())));
        assert_eq!(parse(json!("512m")), Err(QuantityError::Milli("512".into())));
        assert_eq!(parse(json!("99999999999999999999999999999999999999Ti")), Err(QuantityError::Size));
    }

    proptest! {
        #[test]
        fn accepted_amounts_are_in_range_whatever_the_text(text in "[0-9.]{0,50}[KMGTikm]{0,2}|\\PC*") {
            prop_assert!(Cpu(json!(text)).millis().ok().is_none_or(|millis| (1..10_000_000).contains(&millis)));
            prop_assert!(Size(json!(text)).mebibytes().ok().is_none_or(|mib| (1..=1 << 30).contains(&mib)));
        }

        #[test]
        fn what_is_printed_parses_back(millis in 1..=9_999_999u64, mib in 1..1u64 << 30) {
            prop_assert_eq!(Cpu(json!(format_millis(millis))).millis(), Ok(millis));
            prop_assert_eq!(Cpu(json!(millis as f64 / 1000.0)).millis(), Ok(millis));
            prop_assert_eq!(Size(json!(format_mebibytes(mib))).mebibytes(), Ok(mib));
        }

        #[test]
        fn decimal_sizes_get_the_smallest_mebibytes_that_hold_them(megabytes in 1..1_000_000_000u64) {
            let mib = Size(json!(format!("{megabytes}M"))).mebibytes().unwrap();
            prop_assert!(mib << 20 >= megabytes * 1_000_000 && (mib - 1) << 20 < megabytes * 1_000_000);
        }
    }
}
