//! Reads the end of a task's output, for a task that has ended without its executor's report.

use std::time::Duration;

use futures::TryStreamExt;

use super::{CHUNK_BYTES, PlainFile, Sandbox};
use crate::mesos::http::{HttpError, in_time};
use gpujob_contract::log::{BLOCK_BYTES, Entries, Entry, Stream};
use gpujob_contract::sandbox::{LOG_FILE, OWN_FOLDER};
use gpujob_core::model::hidden::Hidden;
use gpujob_core::model::sandbox::{Log, Logs, MESOS_STDERR, MESOS_STDOUT, OWN_BOTH, OWN_STDERR};
use gpujob_core::model::upload_address;

/// Short, because a task's result is stored only after its log has been read.
const TIMEOUT: Duration = Duration::from_secs(4);

pub async fn read(sandbox: &Sandbox) -> Result<Logs, HttpError> {
    let [own_stdout, own_stderr] = in_time(TIMEOUT, read_own(sandbox)).await?;
    let [mesos_stdout, mesos_stderr] = match in_time(TIMEOUT, read_mesos(sandbox)).await {
        // The step's own output is enough, and a sandbox can have too many files to list in time.
        Err(_) if own_stderr.is_some() => [None, None],
        other => other?,
    };
    Ok(Logs { own_stderr, own_stdout, mesos_stdout, mesos_stderr })
}

/// Returns stdout and stderr.
async fn read_own(sandbox: &Sandbox) -> Result<[Option<Log>; 2], HttpError> {
    let files = sandbox.plain_files(OWN_FOLDER, &[LOG_FILE, OWN_BOTH, OWN_STDERR]).await?;
    match files.iter().find(|file| file.path() == LOG_FILE) {
        Some(log) => end_of_log(log).await,
        None => Ok(tokio::try_join!(end_of_text(&files, OWN_BOTH), end_of_text(&files, OWN_STDERR))?.into()),
    }
}

/// Returns stdout and stderr.
async fn read_mesos(sandbox: &Sandbox) -> Result<[Option<Log>; 2], HttpError> {
    let files = sandbox.plain_files("", &[MESOS_STDOUT, MESOS_STDERR]).await?;
    Ok(tokio::try_join!(end_of_text(&files, MESOS_STDOUT), end_of_text(&files, MESOS_STDERR))?.into())
}

async fn end_of_text(files: &[PlainFile], path: &str) -> Result<Option<Log>, HttpError> {
    let Some(file) = files.iter().find(|file| file.path() == path) else { return Ok(None) };
    let Some(head) = file.first_chunk().await? else { return Ok(None) };
    let offset = head.file_size.saturating_sub(CHUNK_BYTES);
    let chunk = if offset == 0 { head } else { file.read(offset).await? };
    Ok(Some(masked(chunk.bytes.into(), offset == 0)))
}

/// Reads the log's last whole block, and what follows that block.
async fn end_of_log(file: &PlainFile) -> Result<[Option<Log>; 2], HttpError> {
    let Some(head) = file.first_chunk().await? else { return Ok([None, None]) };
    let offset = (head.file_size / BLOCK_BYTES).saturating_sub(1) * BLOCK_BYTES;
    let bytes = if head.bytes.len() as u64 >= head.file_size {
        head.bytes.into()
    } else {
        file.read_range(offset..head.file_size).map_ok(Vec::from).try_concat().await?
    };
    Ok([Stream::Stdout, Stream::Stderr].map(|stream| Some(stream_in(&bytes, offset, stream))))
}

/// One stream's bytes since the last gap. `offset` is where `log` starts in its file.
fn stream_in(log: &[u8], offset: u64, stream: Stream) -> Log {
    let mut bytes = Vec::new();
    let mut from_start = offset == 0;
    for entry in Entries::new(log, offset) {
        match entry {
            Entry::Record(record) if record.stream == stream => bytes.extend_from_slice(record.bytes),
            Entry::Record(_) => {}
            // A gap can cut a secret in two, and masking would recognise neither half.
            Entry::Gap => {
                bytes.clear();
                from_start = false;
            }
        }
    }
    masked(bytes, from_start)
}

fn masked(mut bytes: Vec<u8>, from_start: bool) -> Log {
    upload_address::mask(&mut bytes);
    Log { bytes: Hidden(bytes), from_start }
}

#[cfg(test)]
mod tests {
    use gpujob_contract::log::Record;

    use super::*;

    #[test]
    fn a_stream_is_put_together_from_its_records_since_the_last_gap() {
        let mut block = Vec::new();
        for (stream, text) in [(Stream::Stderr, "hun"), (Stream::Stdout, "50%"), (Stream::Stderr, "ter2\n")] {
            Record { stream, unix_millis: 1, bytes: text.as_bytes() }.encode(block.len() as u64, &mut block);
        }
        let mut with_gap = block.clone();
        with_gap.resize(BLOCK_BYTES as usize, 0);
        with_gap.extend(&block);
        for (log, offset, from_start) in [(&block, 0, true), (&block, BLOCK_BYTES, false), (&with_gap, 0, false)] {
            let found = stream_in(log, offset, Stream::Stderr);
            assert_eq!((&found.bytes.0[..], found.from_start), (&b"hunter2\n"[..], from_start));
        }
    }
}
