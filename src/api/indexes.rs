//! Sets of array indexes, stored as ranges such as `0-41,43`.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

/// Disjoint ranges that do not touch, each from its first index to its last.
#[derive(Clone, Debug, Default, PartialEq, Deserialize, Serialize)]
#[serde(try_from = "String", into = "String")]
pub struct Indexes(BTreeMap<u32, u32>);

impl Indexes {
    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub fn count(&self) -> u32 {
        self.0.iter().fold(0, |count, (first, last)| count.saturating_add(last - first).saturating_add(1))
    }

    /// The last index of the range that holds `index`.
    pub fn end_of(&self, index: u32) -> Option<u32> {
        self.0.range(..=index).next_back().map(|(_, last)| *last).filter(|last| *last >= index)
    }

    pub fn insert(&mut self, index: u32) {
        if self.end_of(index).is_none() {
            let last = index.checked_add(1).and_then(|next| self.0.remove(&next)).unwrap_or(index);
            let before = self.0.range(..index).next_back().filter(|(_, last)| **last + 1 == index);
            self.0.insert(before.map_or(index, |(first, _)| *first), last);
        }
    }
}

impl From<Indexes> for String {
    fn from(indexes: Indexes) -> Self {
        let range =
            |(first, last): (u32, u32)| if first == last { first.to_string() } else { format!("{first}-{last}") };
        indexes.0.into_iter().map(range).collect::<Vec<_>>().join(",")
    }
}

impl TryFrom<String> for Indexes {
    type Error = &'static str;

    fn try_from(text: String) -> Result<Self, Self::Error> {
        let mut ranges = BTreeMap::<u32, u32>::new();
        for range in text.split_terminator(',') {
            let (first, last) = range.split_once('-').unwrap_or((range, range));
            let follows = |first: u32| ranges.last_key_value().is_none_or(|(_, last)| first > last.saturating_add(1));
            match (first.parse(), last.parse()) {
                (Ok(first), Ok(last)) if first <= last && follows(first) => ranges.insert(first, last),
                _ => return Err("expected rising ranges such as 0-41,43"),
            };
        }
        Ok(Self(ranges))
    }
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeSet;

    use proptest::prelude::*;

    use super::*;

    proptest! {
        #[test]
        fn it_behaves_as_a_set_and_parses_back(inserted in proptest::collection::vec(0..60u32, 0..80)) {
            let mut indexes = Indexes::default();
            inserted.iter().for_each(|index| indexes.insert(*index));
            let expected: BTreeSet<u32> = inserted.into_iter().collect();
            prop_assert_eq!(indexes.count() as usize, expected.len());
            prop_assert_eq!((0..70).filter(|index| indexes.end_of(*index).is_some()).collect::<BTreeSet<_>>(), expected);
            prop_assert_eq!(Indexes::try_from(String::from(indexes.clone())), Ok(indexes));
        }

        #[test]
        fn whatever_parses_can_be_counted(text in "([0-9]{0,10}[-,]?){0,6}") {
            prop_assert!(Indexes::try_from(text).ok().is_none_or(|indexes| indexes.is_empty() == (indexes.count() == 0)));
        }
    }
}
