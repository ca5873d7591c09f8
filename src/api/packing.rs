//! Keeps status small when a job has many tasks: those past the first twenty of a list are stored compressed.

use base64::prelude::{BASE64_STANDARD, Engine as _};

use super::{JobStatus, TaskRecord};

/// The API server's work on a write grows with the number of fields.
const PLAIN_TASKS: usize = 20;
const MAX_UNPACKED_BYTES: usize = 16 << 20;

/// The detached tasks, then each step's.
fn lists(status: &mut JobStatus) -> impl Iterator<Item = &mut Vec<TaskRecord>> {
    [&mut status.detached_tasks].into_iter().chain(status.steps.iter_mut().map(|step| &mut step.tasks))
}

pub fn pack(mut status: JobStatus) -> JobStatus {
    let overflow: Vec<_> = lists(&mut status).map(|list| list.split_off(list.len().min(PLAIN_TASKS))).collect();
    if overflow.iter().any(|tasks| !tasks.is_empty()) {
        let json = serde_json::to_vec(&overflow).unwrap_or_default();
        status.packed_tasks = Some(BASE64_STANDARD.encode(miniz_oxide::deflate::compress_to_vec_zlib(&json, 1)));
    }
    status
}

pub(super) fn unpack(mut status: JobStatus) -> Option<JobStatus> {
    if let Some(packed) = status.packed_tasks.take() {
        let compressed = BASE64_STANDARD.decode(packed).ok()?;
        let json = miniz_oxide::inflate::decompress_to_vec_zlib_with_limit(&compressed, MAX_UNPACKED_BYTES).ok()?;
        let overflow: Vec<Vec<TaskRecord>> = serde_json::from_slice(&json).ok()?;
        lists(&mut status).zip(overflow).for_each(|(list, tasks)| list.extend(tasks));
    }
    Some(status)
}
