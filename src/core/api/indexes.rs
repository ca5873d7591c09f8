//! Sets of array indexes, stored as ranges such as `0-41,43`.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

/// Maps the first index of each range to the last. Ranges neither overlap nor touch.
#[derive(Clone, Debug, Default, PartialEq, Deserialize, Serialize)]
#[serde(try_from = "String", into = "String")]
pub struct Indexes(BTreeMap<u32, u32>);

impl Indexes {
    /// All indexes of an array of this size.
    pub fn below(size: u32) -> Self {
        Self(size.checked_sub(1).map(|last| (0, last)).into_iter().collect())
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub fn count(&self) -> u32 {
        self.0.iter().fold(0, |count, (first, last)| count.saturating_add(last - first).saturating_add(1))
    }

    /// The number of ranges, which decides how much room the set takes in status.
    pub fn range_count(&self) -> usize {
        self.0.len()
    }

    pub fn contains(&self, index: u32) -> bool {
        self.end_of(index).is_some()
    }

    pub fn iter(&self) -> impl Iterator<Item = u32> {
        self.0.iter().flat_map(|(&first, &last)| first..=last)
    }

    /// The indexes of this set that are not in `other`. The work depends on the number of ranges, not of indexes.
    pub fn without(&self, other: &Self) -> Self {
        let mut left = BTreeMap::new();
        for (&first, &last) in &self.0 {
            // The first index that `other` has not removed so far. `None` if that would be past `u32::MAX`.
            let mut next = other.end_of(first).map_or(Some(first), |end| end.checked_add(1));
            for (&start, &end) in other.0.range(first..=last) {
                if let Some(from) = next
                    && from < start
                {
                    left.insert(from, start - 1);
                }
                next = end.checked_add(1);
            }
            if let Some(from) = next
                && from <= last
            {
                left.insert(from, last);
            }
        }
        Self(left)
    }

    /// The indexes that are in both sets.
    pub fn within(&self, other: &Self) -> Self {
        self.without(&self.without(other))
    }

    /// The last index of the range that contains `index`.
    pub fn end_of(&self, index: u32) -> Option<u32> {
        let (_, &last) = self.0.range(..=index).next_back()?;
        (last >= index).then_some(last)
    }

    pub fn insert(&mut self, index: u32) {
        if self.contains(index) {
            return;
        }
        // Ranges must not touch, so the index joins the range that starts after it and the one that ends before it.
        let end_of_following = index.checked_add(1).and_then(|next| self.0.remove(&next));
        let last = end_of_following.unwrap_or(index);
        let first = match self.0.range(..index).next_back() {
            Some((&start, &end)) if end + 1 == index => start,
            _ => index,
        };
        self.0.insert(first, last);
    }
}

impl FromIterator<u32> for Indexes {
    fn from_iter<I: IntoIterator<Item = u32>>(all: I) -> Self {
        let mut indexes = Self::default();
        for index in all {
            indexes.insert(index);
        }
        indexes
    }
}

impl From<Indexes> for String {
    fn from(indexes: Indexes) -> Self {
        let mut ranges = Vec::with_capacity(indexes.0.len());
        for (first, last) in indexes.0 {
            ranges.push(if first == last { first.to_string() } else { format!("{first}-{last}") });
        }
        ranges.join(",")
    }
}

impl TryFrom<String> for Indexes {
    type Error = &'static str;

    fn try_from(text: String) -> Result<Self, Self::Error> {
        const MALFORMED: &str = "expected rising ranges such as 0-41,43";
        let mut ranges = BTreeMap::<u32, u32>::new();
        for range in text.split_terminator(',') {
            let (first, last) = range.split_once('-').unwrap_or((range, range));
            let first: u32 = first.parse().map_err(|_| MALFORMED)?;
            let last: u32 = last.parse().map_err(|_| MALFORMED)?;
            let leaves_a_gap = ranges.last_key_value().is_none_or(|(_, end)| first > end.saturating_add(1));
            if first > last || !leaves_a_gap {
                return Err(MALFORMED);
            }
            ranges.insert(first, last);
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
            for index in &inserted {
                indexes.insert(*index);
            }
            let expected: BTreeSet<u32> = inserted.into_iter().collect();
            prop_assert_eq!(indexes.count() as usize, expected.len());
            prop_assert_eq!((0..70).filter(|index| indexes.end_of(*index).is_some()).collect::<BTreeSet<_>>(), expected);
            prop_assert_eq!(Indexes::try_from(String::from(indexes.clone())), Ok(indexes));
        }

        #[test]
        fn difference_and_intersection_are_those_of_sets(
            one in proptest::collection::btree_set(u32::MAX - 40..=u32::MAX, 0..40),
            other in proptest::collection::btree_set(u32::MAX - 40..=u32::MAX, 0..40),
        ) {
            let ranges = |set: &BTreeSet<u32>| Indexes::from_iter(set.iter().copied());
            prop_assert_eq!(ranges(&one).without(&ranges(&other)), ranges(&(&one - &other)));
            prop_assert_eq!(ranges(&one).within(&ranges(&other)), ranges(&(&one & &other)));
        }

        #[test]
        fn whatever_parses_can_be_counted(text in "([0-9]{0,10}[-,]?){0,6}") {
            prop_assert!(Indexes::try_from(text).ok().is_none_or(|indexes| indexes.is_empty() == (indexes.count() == 0)));
        }
    }
}
