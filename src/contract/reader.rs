//! What `gpujob-executor read MODE PATH RUN_PATH [FOLDER]` leaves at the top of its sandbox, where the agent can serve it.

use serde::{Deserialize, Serialize};

pub const COMMAND: &str = "read";
/// This mode lists what is directly in a folder.
pub const LIST_MODE: &str = "list";
/// This mode lists everything under a folder, and makes the files readable at `COPY_LINK`.
pub const OPEN_MODE: &str = "open";

/// The `Answer` in JSON. The file appears whole, and only once the copy is ready.
pub const ANSWER_FILE: &str = "answer";
/// Leads to the opened path, or to a copy of it, within the sandbox.
pub const COPY_LINK: &str = "copy";
/// Has the contents of the opened folder's small files, one after another, so that none costs a request.
pub const PACK_FILE: &str = "pack";

pub const MAX_ANSWER_BYTES: usize = 16 << 20;
pub const MAX_ENTRIES: usize = 100_000;

#[derive(Debug, PartialEq, Serialize, Deserialize)]
pub enum Answer {
    /// The first entry is the listed path itself. The problems say what could not be listed.
    Listed {
        entries: Vec<Entry>,
        problems: Vec<String>,
    },
    Missing,
    /// The path is, or is behind, a link that leaves the workspace.
    Outside,
    /// A copy would take too much of the agent's disk.
    NoRoom,
    TooManyEntries,
    Failed {
        why: String,
    },
}

#[derive(Debug, PartialEq, Serialize, Deserialize)]
pub struct Entry {
    /// Relative to the listed path.
    pub path: String,
    /// As `stat` gives it, with the bits of the file's kind.
    pub mode: u32,
    pub size: u64,
    /// In Unix time.
    pub modified: i64,
    /// A link's target, if that is UTF-8.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub target: Option<String>,
    /// Where the file's contents start in `PACK_FILE`, if they are there.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub pack_offset: Option<u64>,
}
