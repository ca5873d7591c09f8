//! Counts the values in JSON without keeping them, to bound memory: two bytes of JSON can decode to thirty or more.

use std::fmt;

use serde::de::{Deserialize, Deserializer, IgnoredAny, MapAccess, SeqAccess, Visitor};

/// A map counts as this many values, since it takes about as much memory as that many strings.
pub const VALUES_PER_MAP: usize = 10;

pub fn has_more_values(json: &[u8], limit: usize) -> serde_json::Result<bool> {
    // Short JSON needs no counting. `{}` has the highest count per byte, which gives an upper bound.
    let could_have_more = json.len() / "{}".len() * VALUES_PER_MAP > limit;
    if !could_have_more {
        return Ok(false);
    }
    let ValueCount(count) = serde_json::from_slice(json)?;
    Ok(count > limit)
}

struct ValueCount(usize);

impl<'de> Deserialize<'de> for ValueCount {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_any(Counter).map(Self)
    }
}

struct Counter;

impl<'de> Visitor<'de> for Counter {
    type Value = usize;

    fn expecting(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str("any JSON")
    }

    fn visit_map<A: MapAccess<'de>>(self, mut map: A) -> Result<usize, A::Error> {
        let mut total = VALUES_PER_MAP;
        while let Some((IgnoredAny, ValueCount(count))) = map.next_entry()? {
            total += count;
        }
        Ok(total)
    }

    fn visit_seq<A: SeqAccess<'de>>(self, mut items: A) -> Result<usize, A::Error> {
        let mut total = 1;
        while let Some(ValueCount(count)) = items.next_element()? {
            total += count;
        }
        Ok(total)
    }

    fn visit_str<E>(self, _: &str) -> Result<usize, E> {
        Ok(1)
    }

    fn visit_bool<E>(self, _: bool) -> Result<usize, E> {
        Ok(1)
    }

    fn visit_u64<E>(self, _: u64) -> Result<usize, E> {
        Ok(1)
    }

    fn visit_i64<E>(self, _: i64) -> Result<usize, E> {
        Ok(1)
    }

    fn visit_f64<E>(self, _: f64) -> Result<usize, E> {
        Ok(1)
    }

    fn visit_unit<E>(self) -> Result<usize, E> {
        Ok(1)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_kind_of_value_counts() {
        for (json, count) in [("{}", 10), (r#"["a,b", 1, -1, 0.5, true, null]"#, 7), (r#"{"a": [{}, {"b": 1}]}"#, 32)] {
            let exceeds = |limit| has_more_values(json.as_bytes(), limit).unwrap();
            assert_eq!((exceeds(count - 1), exceeds(count)), (true, false), "{json}");
        }
    }
}
