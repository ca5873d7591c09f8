//! The queries and answers of the API `subresources.gpujob.dev/v1`. A change may only add optional fields.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;

use bytes::{Buf, BufMut, Bytes};
use serde::{Deserialize, Serialize};
use serde_with::skip_serializing_none;

use gpujob_contract::tree::{Blob, MAX_BLOB_BYTES};
use gpujob_core::api::TaskRecord;
use gpujob_core::inspect::files::Entry;
use gpujob_core::model::digest::ContentDigest;
use gpujob_core::model::ids::JobUid;
use gpujob_core::model::results::{Record, RecordPlace};
use gpujob_core::model::task::{SandboxAddress, TaskLabel};
use gpujob_core::model::text;

pub const GROUP: &str = "subresources.gpujob.dev";
pub const API_PATH: &str = "/apis/subresources.gpujob.dev/v1";
/// Sent with a piece of a log or a file: the piece's offset, and the whole file's size.
pub const START_HEADER: &str = "gpujob-start";
pub const SIZE_HEADER: &str = "gpujob-size";
const MAX_PROBLEMS: usize = 20;
pub const MAX_LOG_READ_BYTES: u64 = 1 << 20;
/// The limits on a `Batch`: how many things it asks for, the size of its JSON, and the size of each of its small files.
pub const MAX_BATCH_ITEMS: usize = 500;
pub const MAX_BATCH_BYTES: usize = 3 << 20;
pub const MAX_SMALL_FILE_BYTES: u64 = 256 << 10;

/// With `launch`, this asks for a piece of one task's output. Without `launch`, it asks for a `TaskList`.
#[skip_serializing_none]
#[derive(Clone, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct LogQuery {
    /// Tells apart jobs of the same name. The default is the existing job, else the one archived last.
    pub uid: Option<JobUid>,
    pub step: Option<String>,
    pub index: Option<u32>,
    pub launch: Option<u64>,
    /// One of `OUTPUT_FILES`. It defaults to Mesos's `stdout`, which has only a note if the task has a log.
    pub file: Option<String>,
    pub offset: u64,
    pub length: Option<u64>,
}

#[derive(Default, Serialize, Deserialize)]
#[serde(default)]
pub struct TaskList {
    pub uid: JobUid,
    /// In the order of their launches.
    pub tasks: Vec<FoundTask>,
    /// Why the list may lack some tasks.
    pub problems: Vec<String>,
}

#[derive(Clone, Serialize, Deserialize)]
pub struct FoundTask {
    #[serde(flatten)]
    pub label: TaskLabel,
    /// Set only in a command that reads the agents itself. The address is never sent to or from the server.
    #[serde(skip)]
    pub sandbox: Option<SandboxAddress>,
}

impl From<&TaskRecord> for FoundTask {
    fn from(task: &TaskRecord) -> Self {
        Self { label: task.into(), sandbox: Some(task.into()) }
    }
}

pub struct LogPiece {
    /// The offset of `bytes`. Exceeds the requested offset if the file's beginning was not kept.
    pub start: u64,
    pub bytes: Bytes,
    pub file_size: u64,
}

#[derive(Clone, Copy, Default, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum FilesAction {
    /// Lists what is directly in a folder.
    #[default]
    List,
    /// Lists everything under a folder, and keeps the files ready for `Read` until `Close`.
    Open,
    Read,
    Close,
}

#[skip_serializing_none]
#[derive(Clone, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct FilesQuery {
    pub action: FilesAction,
    /// Relative to the workspace, or else to the step's own folder. Only a listing's `source` may have an absolute
    /// path, which leads to the workspace through a running task's sandbox.
    pub path: String,
    /// Selects this step's sandbox, even if the job has a workspace.
    pub step: Option<String>,
    pub index: Option<u32>,
    /// Selects one task of the step. The default is the latest.
    pub launch: Option<u64>,
    /// Selects an earlier run's folder of the workspace.
    pub run: Option<u32>,
    /// The id of the job that reads the workspace. A caller may choose the id, so that a retry starts no second job.
    pub reader: Option<String>,
    /// This and the fields below are for `Read`: an entry as it was listed, and the first byte wanted.
    pub entry: String,
    pub size: u64,
    pub modified: i64,
    pub offset: u64,
    /// Reads the reader's pack in place of an entry.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub pack: bool,
}

impl FilesQuery {
    pub fn is_open(&self) -> bool {
        matches!(self.action, FilesAction::Open)
    }
}

#[derive(Default, Serialize, Deserialize)]
#[serde(rename_all = "camelCase", default)]
pub struct Listing {
    /// Why there are no entries yet. The caller asks again, with the `reader` in `source`.
    pub waiting: Option<String>,
    /// The query that the entries are read with.
    pub source: FilesQuery,
    /// The first entry is the listed path itself.
    pub entries: Vec<Entry>,
    /// What could not be listed.
    pub problems: Vec<String>,
    /// Where each file that the reader has packed starts in the pack, by the file's position in `entries`.
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    pub pack_offsets: BTreeMap<usize, u64>,
}

impl Listing {
    pub fn add_problem(&mut self, problem: String) {
        if self.problems.len() < MAX_PROBLEMS {
            self.problems.push(text::line(&problem));
        }
    }
}

/// The body of a POST to `files`, which reads many things at once.
#[derive(Clone, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub enum Batch {
    /// The answer has a frame for each of the first files: `Frame::File`, or else `Frame::NotRead`.
    SmallFiles { source: FilesQuery, files: Vec<ListedFile> },
    /// The answer has a frame for each of the first trees: its listing, or else `Frame::Archive`.
    Listings(Vec<StoredTree>),
    /// The answer is the ranges' bytes, one range after another, for as long as one request may take.
    Contents(Vec<TreeRanges>),
}

#[derive(Clone, Serialize, Deserialize)]
pub struct ListedFile {
    pub entry: String,
    pub size: u64,
    pub modified: i64,
}

/// A tree or an archive in the store. The server reads one only if the job names it.
#[skip_serializing_none]
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct StoredTree {
    pub uid: JobUid,
    /// The record that names the digest. `None` for an upload that the job's spec or status names.
    pub record: Option<RecordPlace>,
    pub digest: ContentDigest,
}

#[derive(Clone, Serialize, Deserialize)]
pub struct TreeRanges {
    pub tree: StoredTree,
    /// Of a tree's contents, or of an archive.
    pub ranges: Vec<Range<u64>>,
}

/// With `step`, this asks for that step's rows. Without `step`, it asks which steps the store knows.
#[skip_serializing_none]
#[derive(Clone, Default, Serialize, Deserialize)]
#[serde(rename_all = "camelCase", default)]
pub struct ResultsQuery {
    /// Tells apart jobs of the same name. The default is the existing job, else the one that stored anything last.
    pub uid: Option<JobUid>,
    /// The default is the latest.
    pub run: Option<u32>,
    pub step: Option<String>,
    /// Only this index's row. The row of a step that is no array matches any index.
    pub index: Option<u32>,
    /// Only the row of the lowest index that has one.
    pub first_only: bool,
    /// The `next_index` of the answer before.
    pub from_index: u32,
}

#[skip_serializing_none]
#[derive(Default, Serialize, Deserialize)]
#[serde(rename_all = "camelCase", default)]
pub struct Results {
    pub uid: JobUid,
    pub run: u32,
    /// In the order in which they last ran.
    pub steps: Vec<String>,
    /// Together these have at most one row for each index: that of the latest attempt.
    pub records: Vec<StoredRecord>,
    /// Set if the rows from this index on need another request.
    pub next_index: Option<u32>,
    /// For a deleted job or an earlier run, the highest index or rank that the step is known to have launched.
    pub last_index: Option<u32>,
}

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct StoredRecord {
    pub place: RecordPlace,
    /// In Unix time.
    pub written: i64,
    pub record: Record,
    /// For a deleted job or an earlier run, an attempt that may have outdated one of these rows.
    pub later_attempt: Option<LaterAttempt>,
}

/// An attempt of the row's own step, or of a step that had run before that one.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct LaterAttempt {
    pub step: String,
    /// `None` if there is no archived output, as after a hit in the cache.
    pub attempt: Option<u32>,
}

impl LaterAttempt {
    /// A clause that follows the name of something that `step` has stored in `run`.
    pub fn doubt(&self, step: &str, run: u32) -> String {
        let attempt = self.attempt.map(|attempt| format!(" (attempt {attempt})")).unwrap_or_default();
        let consequence = if self.step == step {
            "that has stored nothing in this place".into()
        } else {
            format!("{step} has stored nothing since")
        };
        format!(
            "from run {run}, and may be out of date: {} ran again afterwards{attempt}, and {consequence}",
            self.step
        )
    }
}

/// What a live task has asked for and uses. A figure is `None` if the agent does not report it.
#[derive(Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct TaskUsage {
    pub job: String,
    #[serde(flatten)]
    pub label: TaskLabel,
    pub gpus: u32,
    pub cpu_millis: u64,
    pub used_cpu_millis: Option<u64>,
    #[serde(rename = "memoryMiB")]
    pub memory_mib: u64,
    #[serde(rename = "usedMemoryMiB")]
    pub used_memory_mib: Option<u64>,
    #[serde(rename = "peakMemoryMiB")]
    pub peak_memory_mib: Option<u64>,
    pub problem: Option<String>,
    /// `None` for a task without GPUs.
    pub gpu: Option<GpuUsage>,
}

/// What a task's GPUs are doing. A figure is `None` if it is not known.
#[derive(Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase", default)]
pub struct GpuUsage {
    /// The mean over the GPUs.
    pub utilization_percent: Option<u32>,
    /// This and `total_memory_mib` are of the GPU that has the most memory in use.
    #[serde(rename = "usedMemoryMiB")]
    pub used_memory_mib: Option<u64>,
    #[serde(rename = "totalMemoryMiB")]
    pub total_memory_mib: Option<u64>,
    /// For how long all the GPUs have been idle.
    pub idle_seconds: Option<u64>,
    /// One for each GPU, or none at all.
    pub readings: Vec<OneGpu>,
    /// Why figures are missing, as a clause.
    pub problem: Option<String>,
}

#[derive(Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase", default)]
pub struct OneGpu {
    pub utilization_percent: Option<u32>,
    #[serde(rename = "usedMemoryMiB")]
    pub used_memory_mib: Option<u64>,
    #[serde(rename = "totalMemoryMiB")]
    pub total_memory_mib: Option<u64>,
}

/// The answer about `storage`. Without `result`, the server is still at work, so the client repeats the request.
#[derive(Serialize, Deserialize)]
pub struct Progress<T> {
    #[serde(skip_serializing_if = "Option::is_none")]
    pub result: Option<T>,
}

/// What a namespace stores. A file that several jobs, the cache or uploads share counts for each, but once in `used_bytes`.
#[derive(Clone, Default, Serialize, Deserialize)]
#[serde(rename_all = "camelCase", default)]
pub struct StorageUsage {
    pub namespace: String,
    pub used_bytes: u64,
    pub quota_bytes: u64,
    /// The jobs that have stored results, the largest first.
    pub jobs: Vec<JobStorage>,
    pub cache: StoredItems,
    pub uploads: StoredItems,
    /// Those of `uploads` that no job names or is about to name.
    pub unused_uploads: StoredItems,
    /// Mostly of saves and uploads that are under way or were given up.
    pub other_bytes: u64,
}

#[derive(Clone, Serialize, Deserialize)]
pub struct JobStorage {
    pub name: String,
    pub uid: JobUid,
    pub bytes: u64,
    pub exists: bool,
}

#[derive(Clone, Copy, Default, Serialize, Deserialize)]
pub struct StoredItems {
    pub count: usize,
    pub bytes: u64,
}

/// What to delete. Even an empty request frees what has expired or was given up.
#[derive(Default, Serialize, Deserialize)]
#[serde(rename_all = "camelCase", default)]
pub struct FreeRequest {
    /// The client picks a number, and keeps it while it repeats the request.
    pub number: u64,
    /// Nothing is deleted if one of these jobs exists.
    pub jobs: BTreeSet<JobUid>,
    pub cache: bool,
    pub unused_uploads: bool,
}

#[derive(Clone, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Freed {
    pub freed_bytes: u64,
    pub used_bytes: u64,
    pub quota_bytes: u64,
}

/// A client repeats this request until the upload is stored. Without a digest, it only asks for the size limit.
#[skip_serializing_none]
#[derive(Default, Serialize, Deserialize)]
#[serde(rename_all = "camelCase", default)]
pub struct UploadRequest {
    pub digest: Option<ContentDigest>,
    /// The size of an upload that is one tar archive.
    pub size: u64,
    /// Set if the upload is a tree. The client picks a number, keeps it while the answer is `pending`, and picks another
    /// after it has sent anything.
    pub tree_check: Option<u64>,
    /// Asks only for `equal_tree`.
    pub find_equal_tree: bool,
}

#[skip_serializing_none]
#[derive(Default, Serialize, Deserialize)]
#[serde(rename_all = "camelCase", default)]
pub struct UploadState {
    pub max_bytes: u64,
    pub stored: bool,
    /// An archive's parts to send. If this is empty and `stored` is false, the parts are still being joined.
    pub missing_parts: Vec<u64>,
    /// The server is still working out its answer about a tree, so the client repeats the request.
    pub pending: bool,
    /// A tree's root is to be sent. The next answer then has the missing blobs.
    pub missing_root: bool,
    /// A tree's blobs to send, as positions in `Root::blobs`. The ranges are in order.
    pub missing_blobs: Vec<Range<usize>>,
    /// If the digest names a stored archive, the digest of the tree that has the same files. That tree need not be stored.
    pub equal_tree: Option<ContentDigest>,
}

/// Has either `part` and `size`, for an archive, or else `tree`.
#[skip_serializing_none]
#[derive(Default, Serialize, Deserialize)]
pub struct PutQuery {
    pub part: Option<u64>,
    /// The size of the whole archive.
    pub size: Option<u64>,
    pub tree: Option<TreeContent>,
}

#[derive(Clone, Copy, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum TreeContent {
    Root,
    /// A `BlobBatch`.
    Blobs,
}

/// The blobs of one request. Each is its SHA-256, its size in 32 big-endian bits, and its bytes.
#[derive(Default)]
pub struct BlobBatch {
    encoded: Vec<u8>,
    count: usize,
}

pub struct SentBlob {
    /// As the client has declared it.
    pub digest: ContentDigest,
    pub bytes: Bytes,
}

impl BlobBatch {
    /// Even a slow bucket stores this many within the API server's time limit.
    const MAX_BLOBS: usize = 128;
    const HEADER_BYTES: usize = 36;
    pub const MAX_ENCODED_BYTES: usize = MAX_BLOB_BYTES + Self::MAX_BLOBS * Self::HEADER_BYTES;

    pub fn blob_bytes(&self) -> usize {
        self.encoded.len() - self.count * Self::HEADER_BYTES
    }

    pub fn has_room_for(&self, blob: Blob) -> bool {
        self.count < Self::MAX_BLOBS && self.blob_bytes() + blob.size as usize <= MAX_BLOB_BYTES
    }

    /// Returns the place for the blob's bytes, which the caller fills.
    pub fn add(&mut self, blob: Blob) -> &mut [u8] {
        self.encoded.reserve_exact(Self::MAX_ENCODED_BYTES.saturating_sub(self.encoded.len()));
        self.encoded.put_slice(&blob.digest.0);
        self.encoded.put_u32(blob.size);
        self.count += 1;
        let start = self.encoded.len();
        self.encoded.put_bytes(0, blob.size as usize);
        &mut self.encoded[start..]
    }

    pub fn into_bytes(self) -> Bytes {
        self.encoded.into()
    }

    pub fn decode(mut rest: Bytes) -> Option<Vec<SentBlob>> {
        let mut blobs = Vec::new();
        while !rest.is_empty() {
            let mut digest = ContentDigest([0; 32]);
            rest.try_copy_to_slice(&mut digest.0).ok()?;
            let size = rest.try_get_u32().ok()? as usize;
            if size == 0 || size > rest.len().min(MAX_BLOB_BYTES) || blobs.len() == Self::MAX_BLOBS {
                return None;
            }
            blobs.push(SentBlob { digest, bytes: rest.split_to(size) });
        }
        Some(blobs)
    }
}

/// Names one running task. If several match, the one with the lowest index is taken.
#[skip_serializing_none]
#[derive(Clone, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct SessionQuery {
    pub step: Option<String>,
    pub index: Option<u32>,
    /// For `exec`: the program and its arguments, as a JSON list.
    pub command: Option<String>,
    /// With `term`, `rows` and `columns`, the command gets a terminal.
    pub term: Option<String>,
    pub rows: u16,
    pub columns: u16,
    /// For `portforward`: one of the names in the step's `ports`.
    pub port: Option<String>,
}

/// The answer to a `portforward` request that opens no WebSocket.
#[derive(Serialize, Deserialize)]
pub struct PortTarget {
    pub task: TaskLabel,
    pub host: String,
    pub port: u16,
}
