//! Mesos's stream framing: a decimal length, a newline, then that many bytes.

use bytes::{Buf, Bytes, BytesMut};

const MAX_DIGITS: usize = 20;

#[derive(Debug, PartialEq, thiserror::Error)]
pub enum FramingError {
    #[error("the stream is not RecordIO")]
    Malformed,
    #[error("a record of {0} bytes is above the limit")]
    TooLarge(usize),
}

pub fn encode(record: &[u8]) -> Bytes {
    [format!("{}\n", record.len()).as_bytes(), record].concat().into()
}

pub struct Decoder {
    buffer: BytesMut,
    limit: usize,
}

impl Decoder {
    pub fn new(limit: usize) -> Self {
        Self { buffer: BytesMut::new(), limit }
    }

    pub fn push(&mut self, chunk: &[u8]) {
        self.buffer.extend_from_slice(chunk);
    }

    /// Returns `None` until a whole record has been pushed. An oversized record is refused by its header, before it is
    /// buffered.
    pub fn pop(&mut self) -> Result<Option<Bytes>, FramingError> {
        let digits = self.buffer.iter().take(MAX_DIGITS).take_while(|byte| byte.is_ascii_digit()).count();
        match self.buffer.get(digits) {
            None => return Ok(None),
            Some(b'\n') => {}
            Some(_) => return Err(FramingError::Malformed),
        }
        let text = str::from_utf8(&self.buffer[..digits]).map_err(|_| FramingError::Malformed)?;
        let length: usize = text.parse().map_err(|_| FramingError::Malformed)?;
        if length > self.limit {
            return Err(FramingError::TooLarge(length));
        }
        let header_bytes = digits + 1;
        if self.buffer.len() - header_bytes < length {
            return Ok(None);
        }
        self.buffer.advance(header_bytes);
        Ok(Some(self.buffer.split_to(length).freeze()))
    }
}

#[cfg(test)]
mod tests {
    use proptest::collection::vec;
    use proptest::prelude::*;

    use super::*;

    proptest! {
        #[test]
        fn records_survive_any_chunking(records in vec(vec(any::<u8>(), 0..300), 0..8), sizes in vec(1..40usize, 1..20)) {
            let stream: Vec<u8> = records.iter().flat_map(|r| [format!("{}\n", r.len()).as_bytes(), r].concat()).collect();
            let (mut decoder, mut decoded, mut rest) = (Decoder::new(300), Vec::new(), &stream[..]);
            for size in sizes.iter().cycle().take(stream.len()) {
                let (chunk, after) = rest.split_at(rest.len().min(*size));
                rest = after;
                decoder.push(chunk);
                while let Some(record) = decoder.pop().unwrap() {
                    decoded.push(record.to_vec());
                }
            }
            prop_assert_eq!(decoded, records);
        }

        #[test]
        fn a_record_above_the_limit_is_refused_by_its_header(length in 101..usize::MAX) {
            let mut decoder = Decoder::new(100);
            decoder.push(format!("{length}\n").as_bytes());
            prop_assert_eq!(decoder.pop(), Err(FramingError::TooLarge(length)));
        }

        #[test]
        fn no_input_makes_it_buffer_without_bound(noise in "[0-9\n<]{0,400}") {
            let mut decoder = Decoder::new(50);
            for byte in noise.bytes() {
                decoder.push(&[byte]);
                if decoder.pop().is_err() {
                    break;
                }
                prop_assert!(decoder.buffer.len() <= 50 + MAX_DIGITS);
            }
        }
    }
}
