//! Checks what a build has left, and makes the records in which the store keeps environments.
//!
//! Such a record has an artifact for each platform, and `VERSIONS`. A refusal's detail follows "STEP exited with code 0,
//! but".

use std::collections::BTreeMap;
use std::ops::Range;

use crate::api::Reason;
use crate::model::digest::ContentDigest;
use crate::model::python::Environments;
use crate::model::results::{Record, Row};
use crate::model::store_requests::SaveEnvironment;
use crate::model::text;
use crate::saving::refusal::Refusal;
use crate::saving::staged::{self, Tree};
use gpujob_contract::python::{
    DESCRIPTION_FILE, Description, ENVIRONMENT, MAX_DESCRIPTION_BYTES, MAX_PLATFORMS, Platform, VERSIONS,
};
use gpujob_contract::staging::Manifest;
use gpujob_contract::tree::{Entry, Kind, Shape};

/// What one build has made.
pub struct Built {
    pub platform: Platform,
    pub environment: ContentDigest,
    pub versions: ContentDigest,
}

fn unusable(why: &str) -> Refusal {
    let detail = format!(
        "the Python environment that it built is unusable, since {:.400}; check that no package's build changes that \
         environment",
        text::line(why)
    );
    Refusal { reason: Reason::EnvironmentFailed, detail }
}

/// The trees of `ENVIRONMENT` and of `VERSIONS`.
pub fn staged_trees(manifest: &Manifest) -> Result<[Tree; 2], Refusal> {
    if let Some(problem) = &manifest.problem {
        return Err(unusable(&problem.why));
    }
    let find = |name, shape| match staged::find_tree(manifest, Some(name)) {
        Some(tree) if tree.shape == shape => Ok(tree),
        _ => Err(unusable(&format!("the build has not left its {name}"))),
    };
    Ok([find(ENVIRONMENT, Shape::Folder)?, find(VERSIONS, Shape::File)?])
}

/// Where the `Description` is in the contents of an environment with these entries.
pub fn description_range(entries: &[Entry]) -> Result<Range<u64>, Refusal> {
    let mut start: u64 = 0;
    for entry in entries {
        let end = start.saturating_add(entry.size());
        if entry.path == DESCRIPTION_FILE.as_bytes() && matches!(entry.kind, Kind::File { .. }) {
            if entry.size() > MAX_DESCRIPTION_BYTES {
                return Err(unusable(&format!("its {DESCRIPTION_FILE} is too large")));
            }
            return Ok(start..end);
        }
        start = end;
    }
    Err(unusable(&format!("it has no {DESCRIPTION_FILE}")))
}

pub fn platform_in(description: &[u8]) -> Result<Platform, Refusal> {
    match serde_json::from_slice::<Description>(description) {
        Ok(description) => Ok(description.platform),
        Err(_) => Err(unusable(&format!("its {DESCRIPTION_FILE} cannot be read"))),
    }
}

/// Adds the new environment to the `known` ones. A later build is held to the first one's versions, so those stay.
pub fn with_known(built: Built, known: Option<&Environments>) -> Result<Environments, Refusal> {
    let mut all = known.cloned().unwrap_or(Environments { versions: built.versions, by_platform: BTreeMap::new() });
    all.by_platform.insert(built.platform, built.environment);
    if all.by_platform.len() > MAX_PLATFORMS {
        let detail = format!(
            "its Python packages are built for {MAX_PLATFORMS} other platforms already; give the step an image, so \
             that it has the same Python on every agent"
        );
        return Err(Refusal { reason: Reason::EnvironmentFailed, detail });
    }
    Ok(all)
}

/// Adds the cache's other platforms while there is room, if those have the same versions.
pub fn with_cached(mut own: Environments, cached: Option<Environments>) -> Environments {
    if let Some(cached) = cached
        && cached.versions == own.versions
    {
        for (platform, environment) in cached.by_platform {
            if own.by_platform.len() < MAX_PLATFORMS {
                own.by_platform.entry(platform).or_insert(environment);
            }
        }
    }
    own
}

pub fn record_of(environments: &Environments) -> Record {
    let by_platform = environments.by_platform.iter().map(|(platform, digest)| (platform.as_str().into(), *digest));
    Record { artifacts: by_platform.chain([(VERSIONS.into(), environments.versions)]).collect(), ..Record::default() }
}

/// The record's row names the request, since a look-up can store a record at the same place.
pub fn record_of_save(environments: &Environments, save: &SaveEnvironment) -> Record {
    Record { rows: vec![row_of(save)], ..record_of(environments) }
}

pub fn is_record_of_save(record: &Record, save: &SaveEnvironment) -> bool {
    record.rows == [row_of(save)]
}

fn row_of(save: &SaveEnvironment) -> Row {
    let outputs = [("key".into(), save.key.to_string()), ("task".into(), save.sandbox.task_id.to_string())];
    Row { launch: save.place.launch, outputs: outputs.into(), ..Row::default() }
}

/// Gives `None` for a record that has no environments.
pub fn environments_in(record: &Record) -> Option<Environments> {
    let versions = *record.artifacts.get(VERSIONS)?;
    let of_platforms =
        record.artifacts.iter().filter_map(|(name, digest)| Some((Platform::try_from(name.clone()).ok()?, *digest)));
    let by_platform = BTreeMap::from_iter(of_platforms.take(MAX_PLATFORMS));
    if by_platform.is_empty() { None } else { Some(Environments { versions, by_platform }) }
}
