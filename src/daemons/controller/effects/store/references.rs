//! Finds the uploads and artifacts that a task is to be given, and makes the tickets for reading them.

use std::sync::Arc;

use super::arrays;
use super::failure::Failure;
use super::worker::{Parts, Worker};
use gpujob_contract::digest::ContentDigest;
use gpujob_contract::instructions::Given;
use gpujob_contract::tree::Kind;
use gpujob_core::model::references::{ReferenceKind, ReferenceName};
use gpujob_core::model::results::UsedArtifact;
use gpujob_core::model::store_requests::StoreFailure;
use gpujob_edges::clock;
use gpujob_edges::store::{Object, Space};

/// Gives `None` if the store lacks any part of the upload or the artifact.
pub async fn give(worker: &Worker, space: &Space, (kind, name): &ReferenceName) -> Result<Option<Given>, String> {
    let _permits = worker.lanes.references.acquire(&space.namespace).await;
    let given = match kind {
        ReferenceKind::Artifact => {
            let used = UsedArtifact::from_reference_name(name).ok_or("it is not the name of an artifact")?;
            let Some(digest) = find(worker, space, used).await.map_err(Failure::into_text)? else { return Ok(None) };
            space.give(digest, clock::wall()).await
        }
        ReferenceKind::UploadArchive => space.give_as_archive(name.parse()?, clock::wall()).await,
        _ => space.give(name.parse()?, clock::wall()).await,
    };
    given.map_err(|error| error.to_string())
}

async fn find(worker: &Worker, space: &Space, used: UsedArtifact) -> Result<Option<ContentDigest>, Failure> {
    let found = match used {
        UsedArtifact::Whole(digest) => Ok(Some(digest)),
        UsedArtifact::IndexOfWhole { whole, index } => {
            // Namespaces can share what is remembered, since a ticket is made only for a tree in the namespace itself.
            let cell = worker.parts_of_arrays.get_with(whole, Arc::default);
            cell.get_or_try_init(|| read_parts(space, whole)).await.map(|parts| parts.get(&index).copied())
        }
        UsedArtifact::IndexOnRecord { job, run, step, index, artifact } => {
            let row = arrays::latest_row(space, &job, run, &step, index).await;
            row.map(|row| row?.artifacts.get(&artifact).copied())
        }
    };
    match found {
        Err(Failure(StoreFailure::Gone(_))) => Ok(None),
        other => other,
    }
}

async fn read_parts(space: &Space, whole: ContentDigest) -> Result<Parts, Failure> {
    let Some(Object::Tree(root)) = space.object(whole).await? else {
        return Err(StoreFailure::Gone("the store no longer has the artifact".into()).into());
    };
    let mut parts = Parts::new();
    for entry in space.entries(&root).await? {
        if let (Kind::Tree(digest), Ok(index)) = (entry.kind, String::from_utf8_lossy(&entry.path).parse()) {
            parts.insert(index, digest);
        }
    }
    Ok(parts)
}
