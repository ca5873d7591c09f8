//! The format of one task's archived output.
//!
//! An archive has three parts:
//!
//! 1. A line of JSON, `{"zlibChunks": FILES}`, which lists the files.
//! 2. Each file in turn, cut into chunks of `CHUNK_BYTES` that are compressed one by one. So a read at any offset
//!    unpacks only the chunks that it needs.
//! 3. The offset of every chunk and then that of the last chunk's end, in 8 bytes each, little-endian.
//!
//! Earlier releases wrote `FILES` alone as the first line, and then the files' bytes as they are. Those releases cannot
//! parse today's first line, so they refuse an archive instead of misreading it.

use std::ops::Range;

use bytes::Bytes;
use futures::{Stream, TryStreamExt};
use miniz_oxide::deflate::compress_to_vec_zlib;
use miniz_oxide::inflate::decompress_slice_iter_to_slice;
use object_store::buffered::BufWriter;
use object_store::{ObjectMeta, ObjectStore, ObjectStoreExt};
use serde::{Deserialize, Serialize};

use super::error::{StoreError, blocking};

const CHUNK_BYTES: u64 = 1 << 20;
/// Compression makes no chunk nearly this large, so a larger one is damage.
const MAX_COMPRESSED_BYTES: u64 = 2 * CHUNK_BYTES;
const FASTEST_COMPRESSION: u8 = 1;
const OFFSET_BYTES: u64 = 8;
/// The first request gets the first line, and all of a small archive.
const FIRST_READ_BYTES: u64 = 32 << 10;

#[derive(Serialize, Deserialize)]
pub struct ArchivedFile {
    pub name: String,
    /// How many bytes of the file were archived.
    pub size: u64,
    /// How many bytes at the start of the file were left out.
    pub skipped: u64,
}

#[derive(Deserialize)]
#[serde(untagged)]
enum Header {
    Uncompressed(Vec<ArchivedFile>),
    Compressed {
        #[serde(rename = "zlibChunks")]
        files: Vec<ArchivedFile>,
    },
}

/// `content` yields the bytes of all the `files`.
pub async fn write<E: From<StoreError>>(
    writer: &mut BufWriter,
    files: &[ArchivedFile],
    mut content: impl Stream<Item = Result<Bytes, E>> + Unpin,
) -> Result<(), E> {
    let header = format!("{}\n", serde_json::json!({"zlibChunks": files}));
    let mut offset = header.len() as u64;
    let mut offsets = offset.to_le_bytes().to_vec();
    writer.put(header.into()).await.map_err(StoreError::from)?;
    let mut unused = Bytes::new();
    for file in files {
        for start in (0..file.size).step_by(CHUNK_BYTES as usize) {
            let length = (file.size - start).min(CHUNK_BYTES) as usize;
            let mut chunk = Vec::with_capacity(length);
            while chunk.len() < length {
                if unused.is_empty() {
                    let too_short = || StoreError::Unusable(format!("{} is shorter than its size", file.name));
                    unused = content.try_next().await?.ok_or_else(too_short)?;
                }
                chunk.extend_from_slice(&unused.split_to(unused.len().min(length - chunk.len())));
            }
            let compress = move || {
                let mut compressed = compress_to_vec_zlib(&chunk, FASTEST_COMPRESSION);
                // The writer keeps chunks until it has a whole part, so their spare room would add up.
                compressed.shrink_to_fit();
                Ok(compressed)
            };
            let compressed = blocking(compress).await?;
            offset += compressed.len() as u64;
            offsets.extend(offset.to_le_bytes());
            writer.put(compressed.into()).await.map_err(StoreError::from)?;
        }
    }
    Ok(writer.put(offsets.into()).await.map_err(StoreError::from)?)
}

pub struct Reader<'a> {
    objects: &'a dyn ObjectStore,
    object: &'a ObjectMeta,
    beginning: Bytes,
}

impl<'a> Reader<'a> {
    pub async fn open(objects: &'a dyn ObjectStore, object: &'a ObjectMeta) -> Result<Self, StoreError> {
        let beginning = objects.get_range(&object.location, 0..FIRST_READ_BYTES.min(object.size)).await?;
        Ok(Self { objects, object, beginning })
    }

    /// Returns up to `length` bytes from `offset`, or from the first archived byte if that is later. Gives `None` if
    /// the task had no such file.
    pub async fn read(
        &self,
        name: &str,
        offset: u64,
        length: u64,
    ) -> Result<Option<(ArchivedFile, Bytes)>, StoreError> {
        let first_line = self.beginning.split(|byte| *byte == b'\n').next().unwrap_or_default();
        let header = serde_json::from_slice(first_line).map_err(|_| self.damaged())?;
        let is_compressed = matches!(header, Header::Compressed { .. });
        let (Header::Uncompressed(mut files) | Header::Compressed { mut files }) = header;
        let Some(position) = files.iter().position(|file| file.name == name) else { return Ok(None) };
        let file = &files[position];
        let start = offset.saturating_sub(file.skipped);
        let range = start..start.saturating_add(length).min(file.size);
        let bytes = if range.is_empty() {
            Bytes::new()
        } else if is_compressed {
            self.unpack(&files[position..], range).await?
        } else {
            let sizes_before = files[..position].iter().map(|file| file.size);
            let file_start = sizes_before.fold(first_line.len() as u64 + 1, u64::saturating_add);
            self.get(file_start.saturating_add(range.start)..file_start.saturating_add(range.end)).await?
        };
        Ok(Some((files.swap_remove(position), bytes)))
    }

    /// `range` is within the first of `last_files`, which are that file and all files after it.
    async fn unpack(&self, last_files: &[ArchivedFile], range: Range<u64>) -> Result<Bytes, StoreError> {
        let chunk_counts = last_files.iter().map(|file| file.size.div_ceil(CHUNK_BYTES));
        let offsets_bytes = chunk_counts.fold(1, u64::saturating_add).saturating_mul(OFFSET_BYTES);
        let offsets_start = self.object.size.checked_sub(offsets_bytes).ok_or_else(|| self.damaged())?;
        let mut bytes = Vec::new();
        for number in range.start / CHUNK_BYTES..range.end.div_ceil(CHUNK_BYTES) {
            let chunk_start = number * CHUNK_BYTES;
            let length = (last_files[0].size - chunk_start).min(CHUNK_BYTES);
            let chunk = self.unpack_chunk(offsets_start + number * OFFSET_BYTES, length as usize).await?;
            let wanted =
                range.start.saturating_sub(chunk_start) as usize..(range.end - chunk_start).min(length) as usize;
            bytes.extend_from_slice(&chunk[wanted]);
        }
        Ok(bytes.into())
    }

    /// `place` is where the archive has the chunk's offset. Returns exactly `length` bytes.
    async fn unpack_chunk(&self, place: u64, length: usize) -> Result<Vec<u8>, StoreError> {
        let offsets = self.get(place..place + 2 * OFFSET_BYTES).await?;
        let ([start, end], _) = offsets.as_chunks() else { return Err(self.damaged()) };
        let (start, end) = (u64::from_le_bytes(*start), u64::from_le_bytes(*end));
        if end <= start || end - start > MAX_COMPRESSED_BYTES {
            return Err(self.damaged());
        }
        let compressed = self.get(start..end).await?;
        let decompress = move || {
            let mut chunk = vec![0; length];
            let (is_zlib, ignores_checksum) = (true, false);
            let unpacked =
                decompress_slice_iter_to_slice(&mut chunk, std::iter::once(&compressed[..]), is_zlib, ignores_checksum);
            Ok((unpacked == Ok(length)).then_some(chunk))
        };
        blocking(decompress).await?.ok_or_else(|| self.damaged())
    }

    async fn get(&self, range: Range<u64>) -> Result<Bytes, StoreError> {
        if range.end <= self.beginning.len() as u64 {
            return Ok(self.beginning.slice(range.start as usize..range.end as usize));
        }
        if range.end > self.object.size {
            return Err(self.damaged());
        }
        Ok(self.objects.get_range(&self.object.location, range).await?)
    }

    fn damaged(&self) -> StoreError {
        StoreError::Unusable(format!("{} is damaged", self.object.location))
    }
}

#[cfg(test)]
mod tests {
    use std::sync::Arc;

    use futures::stream;
    use object_store::memory::InMemory;
    use object_store::path::Path;
    use tokio::io::AsyncWriteExt;

    use super::*;

    const CHUNK: usize = CHUNK_BYTES as usize;

    /// The file `b` lacks its first 100 bytes.
    async fn archive(contents: [&[u8]; 3]) -> Vec<u8> {
        let (objects, key) = (Arc::new(InMemory::new()), Path::from("key"));
        let file = |name: &str, content: &[u8], skipped| ArchivedFile {
            name: name.into(),
            size: content.len() as u64,
            skipped,
        };
        let files = [file("a", contents[0], 0), file("b", contents[1], 100), file("c", contents[2], 0)];
        let all = contents.concat();
        let pieces = all.chunks(70_001).map(|piece| Ok::<_, StoreError>(Bytes::copy_from_slice(piece)));
        let mut writer = BufWriter::new(objects.clone(), key.clone());
        write(&mut writer, &files, stream::iter(pieces)).await.unwrap();
        writer.shutdown().await.unwrap();
        objects.get(&key).await.unwrap().bytes().await.unwrap().into()
    }

    async fn read(archive: &[u8], name: &str, offset: usize, length: usize) -> Result<Option<Bytes>, StoreError> {
        let (objects, key) = (InMemory::new(), Path::from("key"));
        objects.put(&key, archive.to_vec().into()).await?;
        let object = objects.head(&key).await?;
        let found = Reader::open(&objects, &object).await?.read(name, offset as u64, length as u64).await?;
        Ok(found.map(|(_, bytes)| bytes))
    }

    #[tokio::test]
    async fn any_range_of_any_file_is_read_back() {
        let mut noise = vec![0; 2 * CHUNK + 5];
        fastrand::fill(&mut noise);
        let archive = archive([b"", &noise, b"last"]).await;
        for (offset, length) in [(0, 9), (CHUNK - 3, 9), (CHUNK, CHUNK), (5, 3 * CHUNK), (2 * CHUNK + 5, 9), (7, 0)] {
            let bytes = read(&archive, "b", 100 + offset, length).await.unwrap().unwrap();
            assert!(bytes == noise[offset..noise.len().min(offset + length)], "{offset} {length}");
        }
        assert_eq!(read(&archive, "b", 0, 3).await.unwrap().unwrap(), noise[..3]);
        assert_eq!(read(&archive, "a", 0, 9).await.unwrap().unwrap(), "");
        assert_eq!(read(&archive, "c", 1, 9).await.unwrap().unwrap(), "ast");
        assert_eq!(read(&archive, "d", 0, 9).await.unwrap(), None);
    }

    #[tokio::test]
    async fn text_is_compressed_and_an_earlier_release_refuses_the_first_line() {
        let text = String::from_iter((0..100_000).map(|step| format!("step {step}: the loss is finite\n")));
        let archive = archive([text.as_bytes(), b"", b""]).await;
        assert!(archive.len() < text.len() / 5, "{}", archive.len());
        let first_line = archive.split(|byte| *byte == b'\n').next().unwrap();
        assert!(serde_json::from_slice::<Vec<ArchivedFile>>(first_line).is_err());
    }

    #[tokio::test]
    async fn an_archive_of_an_earlier_release_is_read() {
        let archive = b"[{\"name\":\"a\",\"size\":2,\"skipped\":0},{\"name\":\"b\",\"size\":3,\"skipped\":7}]\naabcd";
        assert_eq!(read(archive, "a", 0, 9).await.unwrap().unwrap(), "aa");
        assert_eq!(read(archive, "b", 8, 9).await.unwrap().unwrap(), "cd");
    }

    #[tokio::test]
    async fn damage_gives_an_error_and_never_other_bytes() {
        let whole = archive([b"first", b"the second file", b"last"]).await;
        let after_header = whole.iter().position(|byte| *byte == b'\n').unwrap() + 1;
        for position in after_header..whole.len() {
            let mut changed = whole.clone();
            changed[position] ^= 0x55;
            for damaged in [&changed[..], &whole[..position]] {
                match read(damaged, "b", 0, 99).await {
                    Ok(bytes) => assert_eq!(bytes.unwrap(), "the second file"),
                    Err(error) => assert!(error.to_string().ends_with("is damaged"), "{error}"),
                }
            }
        }
        let huge = format!("{{\"zlibChunks\":[{{\"name\":\"a\",\"size\":{},\"skipped\":0}}]}}\n", u64::MAX);
        assert!(read(huge.as_bytes(), "a", 0, 99).await.is_err());
    }
}
