//! The answers that hold several things. Each frame is a letter, a length of 32 bits in big-endian order, and the bytes.

use std::time::Duration;

use bytes::{Buf, Bytes};
use futures::stream::BoxStream;
use futures::{Stream, StreamExt, TryStreamExt, stream};
use tokio::time::Instant;

use super::error::AccessResult;

/// An answer takes no more frames once it has this size, or has taken this long. The caller asks again for the rest.
pub const ANSWER_BYTES: usize = 4 << 20;
/// No frame is longer than its bytes by more than this.
pub(super) const MAX_OVERHEAD_BYTES: u64 = 13;
pub(super) const READ_TIME: Duration = Duration::from_secs(20);

#[derive(Clone, Debug, PartialEq)]
pub enum Frame {
    /// A small file's contents.
    File(Bytes),
    /// The file has grown, has gone or cannot be read. A read of that file alone tells which.
    NotRead,
    /// The listing of a tree that is one file, in the form of `gpujob_contract::tree`.
    ListingOfFile(Bytes),
    ListingOfFolder(Bytes),
    /// The upload is a tar archive, which has no listing.
    Archive {
        size: u64,
    },
}

impl Frame {
    fn encode(&self, answer: &mut Vec<u8>) {
        let (letter, bytes) = match self {
            Self::File(bytes) => (b'c', &bytes[..]),
            Self::NotRead => (b'n', &[][..]),
            Self::ListingOfFile(bytes) => (b'f', &bytes[..]),
            Self::ListingOfFolder(bytes) => (b'd', &bytes[..]),
            Self::Archive { size } => (b'a', &size.to_be_bytes()[..]),
        };
        answer.push(letter);
        answer.extend_from_slice(&(bytes.len() as u32).to_be_bytes());
        answer.extend_from_slice(bytes);
    }

    /// The start of a frame of this kind, for a caller that sends `length` bytes after it.
    pub(super) fn header(&self, length: u32) -> Bytes {
        let mut header = Vec::new();
        self.encode(&mut header);
        header.truncate(1);
        header.extend_from_slice(&length.to_be_bytes());
        header.into()
    }
}

pub(super) async fn answer(
    frames: impl Stream<Item = AccessResult<Frame>>,
) -> AccessResult<BoxStream<'static, AccessResult<Bytes>>> {
    let start = Instant::now();
    let mut frames = std::pin::pin!(frames);
    let mut answer = Vec::new();
    while answer.len() < ANSWER_BYTES
        && start.elapsed() < READ_TIME
        && let Some(frame) = frames.try_next().await?
    {
        frame.encode(&mut answer);
    }
    Ok(stream::iter([Ok(answer.into())]).boxed())
}

pub fn decode(mut answer: Bytes) -> Option<Vec<Frame>> {
    let mut frames = Vec::new();
    while let Ok(letter) = answer.try_get_u8() {
        let length = answer.try_get_u32().ok()? as usize;
        if length > answer.len() {
            return None;
        }
        let mut bytes = answer.split_to(length);
        frames.push(match letter {
            b'c' => Frame::File(bytes),
            b'n' => Frame::NotRead,
            b'f' => Frame::ListingOfFile(bytes),
            b'd' => Frame::ListingOfFolder(bytes),
            b'a' => Frame::Archive { size: bytes.try_get_u64().ok()? },
            _ => return None,
        });
    }
    Some(frames)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn frames_come_back_as_they_were_and_one_that_is_cut_short_is_refused() {
        let frames = [
            Frame::NotRead,
            Frame::Archive { size: 1 << 40 },
            Frame::ListingOfFile("a".into()),
            Frame::ListingOfFolder("".into()),
            Frame::File("abc".into()),
        ];
        let mut answer = Vec::new();
        frames.iter().for_each(|frame| frame.encode(&mut answer));
        assert_eq!(decode(answer.clone().into()).unwrap(), frames);
        for _ in 0..7 {
            answer.pop();
            assert_eq!(decode(answer.clone().into()), None);
        }
    }
}
