//! Decodes an agent's listing of a folder as it arrives, since a whole listing can take tens of megabytes.

use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};

use bytes::{Buf, BytesMut};
use prost::Message;

use crate::mesos::http::HttpError;
use crate::mesos::protocol::wire;

/// The protobuf keys of a reply's three fields: its type, the list, and an entry within the list.
const TYPE_KEY: u8 = 0x08;
const LIST_KEY: u8 = 0x3a;
const ENTRY_KEY: u8 = 0x0a;
/// An entry has one path, and a few numbers and names.
const MAX_ENTRY_BYTES: usize = 64 << 10;

const FILE_TYPE_BITS: u32 = 0o170_000;
const PLAIN_FILE: u32 = 0o100_000;
const FOLDER: u32 = 0o040_000;

/// What `stat` says of one entry in a folder. For a link, it describes the link's target.
#[derive(Clone, Hash)]
pub struct FileInfo {
    pub name: Box<[u8]>,
    pub mode: u32,
    pub size: u64,
    /// In Unix time.
    pub modified: i64,
    /// A hash of the owner's name.
    pub owner: u64,
}

impl FileInfo {
    pub fn is_plain(&self) -> bool {
        self.mode & FILE_TYPE_BITS == PLAIN_FILE
    }

    pub fn is_folder(&self) -> bool {
        self.mode & FILE_TYPE_BITS == FOLDER
    }

    fn decode(bytes: &[u8]) -> Result<Self, HttpError> {
        let file = wire::agent_reply::FileInfo::decode(bytes).map_err(|_| HttpError::Malformed)?;
        Ok(Self {
            name: file.path.rsplit(|byte| *byte == b'/').next().unwrap_or_default().into(),
            mode: file.mode(),
            size: file.size(),
            modified: file.modified.map_or(0, |time| time.count / 1_000_000_000),
            owner: BuildHasherDefault::<DefaultHasher>::default().hash_one(file.owner()),
        })
    }
}

#[derive(Default)]
pub struct Decoder {
    unread: BytesMut,
}

impl Decoder {
    pub fn push(&mut self, bytes: &[u8]) {
        self.unread.extend_from_slice(bytes);
    }

    /// Returns `None` until a whole entry has arrived.
    pub fn pop(&mut self) -> Result<Option<FileInfo>, HttpError> {
        loop {
            if self.unread.len() > MAX_ENTRY_BYTES && self.next_field().is_none() {
                return Err(HttpError::Malformed);
            }
            let Some((key, number, head_bytes)) = self.next_field() else { return Ok(None) };
            match key {
                TYPE_KEY | LIST_KEY => self.unread.advance(head_bytes),
                ENTRY_KEY if number <= MAX_ENTRY_BYTES => {
                    let Some(entry) = self.unread.get(head_bytes..head_bytes + number) else { return Ok(None) };
                    let file = FileInfo::decode(entry)?;
                    self.unread.advance(head_bytes + number);
                    return Ok(Some(file));
                }
                _ => return Err(HttpError::Malformed),
            }
        }
    }

    pub fn finish(self) -> Result<(), HttpError> {
        if self.unread.is_empty() { Ok(()) } else { Err(HttpError::Malformed) }
    }

    /// Returns the next field's key, the number that follows the key, and how many bytes the two take.
    fn next_field(&self) -> Option<(u8, usize, usize)> {
        let (key, mut rest) = self.unread.split_first()?;
        let number = prost::decode_length_delimiter(&mut rest).ok()?;
        Some((*key, number, self.unread.len() - rest.len()))
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    fn decode(reply: &[u8], piece_size: usize) -> Result<Vec<FileInfo>, HttpError> {
        let mut decoder = Decoder::default();
        let mut files = Vec::new();
        for piece in reply.chunks(piece_size) {
            decoder.push(piece);
            while let Some(file) = decoder.pop()? {
                files.push(file);
            }
        }
        decoder.finish().map(|()| files)
    }

    proptest! {
        #[test]
        fn it_does_not_matter_where_the_pieces_end(names in prop::collection::vec("[a-z]{1,200}", 1..9), size in 1..99usize) {
            let file = |name| wire::agent_reply::FileInfo { path: format!("/a/{name}").into(), ..Default::default() };
            let folder = Some(wire::agent_reply::Folder { files: names.iter().map(file).collect() });
            let reply = [vec![TYPE_KEY, 6], wire::AgentReply { folder, ..Default::default() }.encode_to_vec()].concat();
            let files = decode(&reply, size).unwrap();
            prop_assert!(files.iter().map(|file| &*file.name).eq(names.iter().map(String::as_bytes)));
            prop_assert!(decode(&reply[..reply.len() - 1], size).is_err());
        }

        #[test]
        fn no_bytes_cause_a_panic(reply: Vec<u8>) {
            decode(&[&[ENTRY_KEY], &reply[..]].concat(), 7).ok();
        }
    }
}
