//! The format of a task's log, which has stdout and stderr in the order in which they were written.
//!
//! The file is a series of blocks of `BLOCK_BYTES`, and no record crosses from one block into the next. So a reader can
//! start at any block. A record is a header and then the step's bytes:
//!
//! | Bytes | Holds |
//! |---|---|
//! | 1 | The stream: 1 for stdout, 2 for stderr |
//! | 2 | The number of the step's bytes, little-endian |
//! | 6 | The Unix time in milliseconds, little-endian |
//!
//! The end of a block that is too short for a record is filled with zeros. Zeros where a header should be mean that
//! output is missing there, and the next record is in the next block. Logs are archived, so this format never changes.

pub const BLOCK_BYTES: u64 = 64 << 10;
pub const HEADER_BYTES: usize = 9;
/// A log keeps its last this many bytes, and up to `DISCARD_BYTES` more.
pub const KEPT_BYTES: u64 = 2 << 30;
const DISCARD_BYTES: u64 = 64 << 20;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Stream {
    Stdout = 1,
    Stderr = 2,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Record<'a> {
    pub stream: Stream,
    pub unix_millis: u64,
    pub bytes: &'a [u8],
}

/// The offset of the first block that a log of this size still has. The executor frees the disk space before it, and the
/// offsets of the rest stay as they were.
pub fn first_kept(file_size: u64) -> u64 {
    file_size.saturating_sub(KEPT_BYTES) / DISCARD_BYTES * DISCARD_BYTES
}

fn left_in_block(offset: u64) -> usize {
    (BLOCK_BYTES - offset % BLOCK_BYTES) as usize
}

impl Record<'_> {
    /// Adds to `encoded` what has to be written at `offset` of the file. That is several records if a block ends.
    pub fn encode(&self, mut offset: u64, encoded: &mut Vec<u8>) {
        let mut rest = self.bytes;
        while !rest.is_empty() {
            let left = left_in_block(offset);
            if left <= HEADER_BYTES {
                encoded.resize(encoded.len() + left, 0);
                offset += left as u64;
                continue;
            }
            let (now, later) = rest.split_at(rest.len().min(left - HEADER_BYTES));
            encoded.push(self.stream as u8);
            encoded.extend((now.len() as u16).to_le_bytes());
            encoded.extend(&self.unix_millis.to_le_bytes()[..6]);
            encoded.extend_from_slice(now);
            offset += (HEADER_BYTES + now.len()) as u64;
            rest = later;
        }
    }
}

#[derive(Debug, PartialEq)]
pub enum Entry<'a> {
    Record(Record<'a>),
    /// Output is missing here, since the disk was full or the file has been damaged.
    Gap,
}

/// Yields the complete entries in a piece of a log.
pub struct Entries<'a> {
    bytes: &'a [u8],
    offset: u64,
}

impl<'a> Entries<'a> {
    /// `offset` is where `bytes` are in the file. It must be a block's start, or a `next_offset`.
    pub fn new(bytes: &'a [u8], offset: u64) -> Self {
        Self { bytes, offset }
    }

    /// Where the first entry is that has not been yielded.
    pub fn next_offset(&self) -> u64 {
        self.offset
    }

    fn take(&mut self, count: usize) -> Option<&'a [u8]> {
        let (taken, rest) = self.bytes.split_at_checked(count)?;
        self.bytes = rest;
        self.offset = self.offset.saturating_add(count as u64);
        Some(taken)
    }
}

impl<'a> Iterator for Entries<'a> {
    type Item = Entry<'a>;

    fn next(&mut self) -> Option<Entry<'a>> {
        if left_in_block(self.offset) <= HEADER_BYTES {
            self.take(left_in_block(self.offset))?;
        }
        let left = left_in_block(self.offset);
        let header: &[u8; HEADER_BYTES] = self.bytes.first_chunk()?;
        let length = HEADER_BYTES + usize::from(u16::from_le_bytes([header[1], header[2]]));
        let stream = match header[0] {
            1 if length <= left => Stream::Stdout,
            2 if length <= left => Stream::Stderr,
            _ => return self.take(left).map(|_| Entry::Gap),
        };
        let mut time = [0; 8];
        time[..6].copy_from_slice(&header[3..]);
        let bytes = &self.take(length)?[HEADER_BYTES..];
        Some(Entry::Record(Record { stream, unix_millis: u64::from_le_bytes(time), bytes }))
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    #[test]
    fn the_format_never_changes() {
        let mut file = Vec::new();
        Record { stream: Stream::Stderr, unix_millis: 0x0102_0304_0506, bytes: b"ab" }.encode(0, &mut file);
        assert_eq!(file, b"\x02\x02\x00\x06\x05\x04\x03\x02\x01ab");
        assert_eq!([0, KEPT_BYTES + DISCARD_BYTES - 1, 5 << 30].map(first_kept), [0, 0, 3 << 30]);
    }

    #[test]
    fn zeros_and_damage_are_a_gap_that_ends_with_the_block() {
        for damage in [0, 0xff] {
            let record = Record { stream: Stream::Stdout, unix_millis: 1, bytes: b"a" };
            let mut file = vec![damage; BLOCK_BYTES as usize];
            record.encode(BLOCK_BYTES, &mut file);
            assert_eq!(Vec::from_iter(Entries::new(&file, 0)), [Entry::Gap, Entry::Record(record)]);
        }
    }

    proptest! {
        #![proptest_config(ProptestConfig::with_cases(48))]
        #[test]
        fn every_byte_is_read_once_however_the_file_is_written_and_read(
            sizes in prop::collection::vec(prop_oneof![1..40usize, 65_500..65_540usize], 1..6),
            growth in 1000..70_000usize,
        ) {
            let (mut file, mut written) = (Vec::new(), Vec::new());
            for (number, size) in sizes.into_iter().enumerate() {
                let bytes = vec![number as u8; size];
                Record { stream: Stream::Stdout, unix_millis: 7, bytes: &bytes }.encode(file.len() as u64, &mut file);
                written.extend(bytes);
            }
            let (mut read, mut offset) = (Vec::new(), 0);
            for end in (0..file.len()).step_by(growth).chain([file.len()]) {
                let mut entries = Entries::new(&file[offset as usize..end], offset);
                for entry in &mut entries {
                    let Entry::Record(record) = entry else { panic!("a gap") };
                    read.extend_from_slice(record.bytes);
                }
                offset = entries.next_offset();
            }
            prop_assert!(read == written);
        }
    }
}
