//! Keeps status small when a job has many tasks: those past the first twenty of a list are stored compressed.

use base64::prelude::{BASE64_STANDARD, Engine as _};

use super::status::{JobStatus, TaskRecord};
use super::value_count::has_more_values;

/// Only this many tasks of a list stay readable, because the API server's work on a write grows with the number of
/// fields.
const PLAIN_TASKS: usize = 20;
const MAX_UNPACKED_BYTES: usize = 16 << 20;
/// Enough for over ten thousand tasks.
pub(super) const MAX_STATUS_VALUES: usize = 400_000;
const FASTEST_COMPRESSION: u8 = 1;

/// Yields the detached tasks, then each step's. The packed lists are stored by position, so this order must not change.
fn task_lists(status: &mut JobStatus) -> impl Iterator<Item = &mut Vec<TaskRecord>> {
    let of_steps = status.steps.iter_mut().map(|step| &mut step.tasks);
    std::iter::once(&mut status.detached_tasks).chain(of_steps)
}

pub fn pack(mut status: JobStatus) -> JobStatus {
    let mut overflow = Vec::new();
    for list in task_lists(&mut status) {
        overflow.push(list.split_off(list.len().min(PLAIN_TASKS)));
    }
    if overflow.iter().any(|tasks| !tasks.is_empty()) {
        let json = serde_json::to_vec(&overflow).unwrap_or_default();
        let compressed = miniz_oxide::deflate::compress_to_vec_zlib(&json, FASTEST_COMPRESSION);
        status.packed_tasks = Some(BASE64_STANDARD.encode(compressed));
    }
    status
}

/// Returns `None` if `packedTasks` cannot be read.
pub(super) fn unpack(mut status: JobStatus) -> Option<JobStatus> {
    if let Some(packed) = status.packed_tasks.take() {
        let compressed = BASE64_STANDARD.decode(packed).ok()?;
        let json = miniz_oxide::inflate::decompress_to_vec_zlib_with_limit(&compressed, MAX_UNPACKED_BYTES).ok()?;
        if has_more_values(&json, MAX_STATUS_VALUES).ok()? {
            return None;
        }
        let overflow: Vec<Vec<TaskRecord>> = serde_json::from_slice(&json).ok()?;
        for (list, tasks) in task_lists(&mut status).zip(overflow) {
            list.extend(tasks);
        }
    }
    Some(status)
}
