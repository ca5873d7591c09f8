//! Decodes a record one row at a time, since the rows of a large array take ten times the memory of their JSON.

use std::collections::BTreeMap;

use bytes::Bytes;
use serde::Deserialize;
use serde_json::value::RawValue;

use super::error::{AccessError, AccessResult, ErrorKind};
use gpujob_core::model::digest::ContentDigest;
use gpujob_core::model::results::{Record, Row};

/// A `Record` whose rows are still JSON.
#[derive(Default, Deserialize)]
#[serde(rename_all = "camelCase", default)]
pub struct RecordFile<'a> {
    #[serde(borrow)]
    rows: Vec<&'a RawValue>,
    pub artifacts: BTreeMap<String, ContentDigest>,
    paths: BTreeMap<String, String>,
    pub has_failed: bool,
}

fn damaged(error: serde_json::Error) -> AccessError {
    ErrorKind::Failed.error(format!("a record in the store is damaged: {error}"))
}

impl<'a> RecordFile<'a> {
    pub fn parse(json: &'a Bytes) -> AccessResult<Self> {
        serde_json::from_slice(json).map_err(damaged)
    }

    pub fn row_count(&self) -> usize {
        self.rows.len()
    }

    pub fn rows(&self) -> impl Iterator<Item = AccessResult<Row>> {
        self.rows.iter().map(|row| serde_json::from_str(row.get()).map_err(damaged))
    }

    pub fn with_rows(&self, rows: Vec<Row>) -> Record {
        Record { rows, artifacts: self.artifacts.clone(), paths: self.paths.clone(), has_failed: self.has_failed }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_record_comes_back_as_it_was_stored() {
        let artifacts = BTreeMap::from([("model".to_owned(), ContentDigest::of(b""))]);
        let row = |index| Row { index: Some(index), artifacts: artifacts.clone(), ..Row::default() };
        let (rows, paths) = (vec![row(0), row(1)], [("model".into(), "out".into())].into());
        let record = Record { rows, artifacts, paths, has_failed: true };
        let json = serde_json::to_vec(&record).unwrap().into();
        let file = RecordFile::parse(&json).unwrap();
        assert_eq!(file.with_rows(file.rows().map(Result::unwrap).collect()), record);
    }
}
