//! The store, as `StoreRequest` and the references describe it.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use super::work::{Made, digest_of_indexes, lines_of};
use gpujob_core::model::digest::ContentDigest;
use gpujob_core::model::ids::{JobRef, JobUid};
use gpujob_core::model::results::{CacheEntry, CacheKey, LastRun, Record, RecordPlace, Row, UsedArtifact};
use gpujob_core::model::store_requests::{Gather, Save, SavedOutputs, StoreAnswer, StoreFailure};
use gpujob_core::model::time::{Moment, seconds};

/// How long a cache entry lasts after its last use, and a job's records after its deletion.
pub const RETENTION: Duration = seconds(90);

pub const PARTS_OF_KEY: [&str; 10] =
    ["command", "configMaps", "env", "files", "form", "image", "secrets", "upload", "uses", "values"];

/// One namespace's part of the store.
#[derive(Default)]
pub struct Space {
    /// The cache takes no notice of this part of a key, as if the engine had left it out.
    ignored_part: Option<&'static str>,
    /// Each tree, with the trees that it lists by index.
    trees: BTreeMap<ContentDigest, BTreeMap<u32, ContentDigest>>,
    records: BTreeMap<JobUid, BTreeMap<RecordPlace, Record>>,
    cache: BTreeMap<String, Cached>,
    /// By the step's name.
    last_runs: BTreeMap<String, LastRun>,
    /// The trees that have ever been lost by accident.
    lost: BTreeSet<ContentDigest>,
}

struct Cached {
    entry: CacheEntry,
    last_used: Moment,
}

/// What a collection has removed.
pub struct Collected {
    pub entries: usize,
    pub trees: usize,
}

impl Space {
    pub fn ignoring(ignored_part: Option<&'static str>) -> Self {
        Self { ignored_part, ..Self::default() }
    }

    pub fn add_tree(&mut self, digest: ContentDigest) {
        self.trees.entry(digest).or_default();
    }

    pub fn is_whole(&self, digest: &ContentDigest) -> bool {
        self.trees.get(digest).is_some_and(|listed| listed.values().all(|tree| self.is_whole(tree)))
    }

    pub fn is_whole_but_for_accidents(&self, digest: &ContentDigest) -> bool {
        let has_listed = |listed: &BTreeMap<_, _>| listed.values().all(|tree| self.is_whole_but_for_accidents(tree));
        self.lost.contains(digest) || self.trees.get(digest).is_some_and(has_listed)
    }

    pub fn has_lost_any(&self) -> bool {
        !self.lost.is_empty()
    }

    fn results_of(&self, job: &JobUid, run: u32, step: &str) -> impl Iterator<Item = &Record> {
        let records = self.records.get(job).into_iter().flatten();
        let own = records.filter(move |(place, record)| place.run == run && place.step == step && !record.has_failed);
        own.map(|(_, record)| record)
    }

    pub fn rows(&self, job: &JobUid, run: u32, step: &str) -> Vec<Row> {
        latest_rows(self.results_of(job, run, step).flat_map(|record| record.rows.clone()))
    }

    pub fn has_result_of_launch(&self, job: &JobUid, launch: u64) -> bool {
        self.records.get(job).into_iter().flatten().any(|(place, record)| place.launch == launch && !record.has_failed)
    }

    fn cache_name(&self, key: &CacheKey) -> String {
        let Some(ignored) = self.ignored_part else { return key.digest.to_string() };
        let mut parts = key.parts.clone();
        assert!(parts.keys().eq(PARTS_OF_KEY), "the key has other parts: {parts:?}");
        parts.remove(ignored);
        format!("{parts:?}")
    }

    fn keep(&mut self, job: &JobRef, place: &RecordPlace, record: Record, key: Option<&CacheKey>, now: Moment) {
        if let Some(key) = key {
            let entry = CacheEntry { job: job.name.clone(), step: place.step.clone(), record: record.clone() };
            self.cache.insert(self.cache_name(key), Cached { entry, last_used: now });
            self.last_runs.insert(place.step.clone(), LastRun { job: job.name.clone(), key: key.clone() });
        }
        self.records.entry(job.uid.clone()).or_default().insert(place.clone(), record);
    }

    /// `staged` is what the task's sandbox has, and is empty if the request names no sandbox.
    pub fn save(&mut self, job: &JobRef, save: &Save, staged: Made, now: Moment) -> StoreAnswer {
        assert!(save.paths.keys().eq(staged.artifacts.keys()), "{save:?} does not fit {staged:?}");
        staged.artifacts.values().for_each(|digest| self.add_tree(*digest));
        let outputs = match &save.outputs {
            SavedOutputs::InStatus(outputs) => outputs.clone(),
            SavedOutputs::Staged { .. } => staged.outputs,
        };
        let RecordPlace { index, launch, .. } = save.place;
        let artifacts = if index.is_none() { staged.artifacts.clone() } else { BTreeMap::new() };
        let row = Row { index, launch, outputs, artifacts: staged.artifacts, upload: save.upload, ..Row::default() };
        let record =
            Record { rows: vec![row], artifacts: artifacts.clone(), paths: save.paths.clone(), has_failed: false };
        self.keep(job, &save.place, record, save.cache_key.as_ref(), now);
        StoreAnswer::Saved { artifacts, left_out: None }
    }

    pub fn save_changes_of_failure(&mut self, job: &JobUid, place: RecordPlace) {
        self.records.entry(job.clone()).or_default().insert(place, Record { has_failed: true, ..Record::default() });
    }

    pub fn gather(&mut self, job: &JobRef, gather: &Gather, now: Moment) -> Result<StoreAnswer, StoreFailure> {
        let all = self.results_of(&job.uid, gather.run, &gather.step).flat_map(|record| record.rows.clone());
        let is_wanted = |row: &Row| row.index.is_some_and(|index| gather.indexes.contains(index));
        let rows = latest_rows(all.filter(|row| is_wanted(row) && row.launch <= gather.last_launch));
        let is_complete =
            |row: &Row| gather.paths.keys().all(|name| row.artifacts.get(name).is_some_and(|tree| self.is_whole(tree)));
        if rows.len() != gather.indexes.count() as usize || !rows.iter().all(is_complete) {
            return Err(StoreFailure::Gone("the store lacks the results of an index".into()));
        }
        let mut artifacts = BTreeMap::new();
        for name in gather.paths.keys() {
            let listed = BTreeMap::from_iter(rows.iter().map(|row| (row.index.unwrap(), row.artifacts[name])));
            artifacts.insert(name.clone(), digest_of_indexes(&listed));
            self.trees.insert(artifacts[name], listed);
        }
        let launch = rows.iter().map(|row| row.launch).max().unwrap_or(0);
        let place = RecordPlace { run: gather.run, step: gather.step.clone(), index: None, launch };
        let record = Record { rows, artifacts: artifacts.clone(), paths: gather.paths.clone(), has_failed: false };
        self.keep(job, &place, record, gather.cache_key.as_ref(), now);
        Ok(StoreAnswer::Saved { artifacts, left_out: None })
    }

    pub fn look_up(&mut self, job: &JobRef, place: &RecordPlace, key: &CacheKey, now: Moment) -> StoreAnswer {
        let name = self.cache_name(key);
        let entry = self.cache.get(&name).map(|cached| cached.entry.clone());
        let Some(mut entry) = entry.filter(|entry| entry.record.digests().all(|digest| self.is_whole(&digest))) else {
            return StoreAnswer::Miss { last_run: self.last_runs.get(&place.step).cloned() };
        };
        self.cache.get_mut(&name).unwrap().last_used = now;
        entry.record.rows.iter_mut().for_each(|row| row.launch = place.launch);
        let single = entry.record.rows.iter().find(|row| row.index.is_none());
        let outputs = single.map(|row| row.outputs.clone()).unwrap_or_default();
        let artifacts = entry.record.artifacts.clone();
        self.keep(job, place, entry.record, None, now);
        StoreAnswer::Hit { job: entry.job, step: entry.step, artifacts, outputs }
    }

    pub fn read_lines(&self, artifact: ContentDigest) -> Result<StoreAnswer, StoreFailure> {
        if !self.is_whole(&artifact) {
            return Err(StoreFailure::Gone("the store lacks the artifact".into()));
        }
        Ok(StoreAnswer::Lines(lines_of(artifact).into()))
    }

    pub fn find(&self, used: &UsedArtifact) -> Option<ContentDigest> {
        let digest = match used {
            UsedArtifact::Whole(digest) => *digest,
            UsedArtifact::IndexOfWhole { whole, index } => *self.trees.get(whole)?.get(index)?,
            UsedArtifact::IndexOnRecord { job, run, step, index, artifact } => *self
                .rows(&job.uid, *run, step)
                .iter()
                .find(|row| row.index == Some(*index))?
                .artifacts
                .get(artifact)?,
        };
        self.is_whole(&digest).then_some(digest)
    }

    /// Keeps the records of the jobs that are kept and the recent cache entries, and the trees that those or jobs name.
    pub fn collect(
        &mut self,
        is_kept: impl Fn(&JobUid) -> bool,
        of_jobs: Vec<ContentDigest>,
        now: Moment,
    ) -> Collected {
        let (entries, trees) = (self.cache.len(), self.trees.len());
        self.records.retain(|job, _| is_kept(job));
        self.cache.retain(|_, cached| now.since(cached.last_used) < RETENTION);
        let of_cache = self.cache.values().map(|cached| &cached.entry.record);
        let records = self.records.values().flat_map(BTreeMap::values).chain(of_cache);
        let mut named = BTreeSet::from_iter(records.flat_map(Record::digests).chain(of_jobs));
        let listed = named.iter().filter_map(|digest| self.trees.get(digest)).flat_map(BTreeMap::values);
        named.extend(Vec::from_iter(listed.copied()));
        self.trees.retain(|digest, _| named.contains(digest));
        Collected { entries: entries - self.cache.len(), trees: trees - self.trees.len() }
    }

    pub fn clear_cache(&mut self) {
        self.cache.clear();
    }

    pub fn lose_an_artifact(&mut self, random: &mut fastrand::Rng) {
        let rows = self.records.values().flat_map(BTreeMap::values).flat_map(|record| &record.rows);
        if let Some(digest) = random.choice(Vec::from_iter(rows.flat_map(|row| row.artifacts.values()))) {
            self.trees.remove(digest);
            self.lost.insert(*digest);
        }
    }
}

/// Keeps the row of the highest launch for each index, in the order of the indexes.
fn latest_rows(rows: impl IntoIterator<Item = Row>) -> Vec<Row> {
    let mut latest: BTreeMap<Option<u32>, Row> = BTreeMap::new();
    for row in rows {
        if latest.get(&row.index).is_none_or(|known| known.launch < row.launch) {
            latest.insert(row.index, row);
        }
    }
    latest.into_values().collect()
}
