//! Copies a layer while checking it, since Mesos checks nothing and shares layers among all tenants by digest.

use std::io::{self, Read};

use bytes::Bytes;
use openssl::sha::Sha256;

use super::failure::Failure;
use super::failure::FailureKind::{Unavailable, Unusable};

const PIECE_BYTES: usize = 128 << 10;
/// A zstd decoder takes as much memory as the layer's window, which may be 32 MiB. Image builders use 8 MiB.
const MAX_WINDOW_LOG: u32 = 25;

#[derive(Clone)]
pub struct Layer {
    /// The digest and the size in the layer's own registry.
    pub digest: String,
    pub size: u64,
    /// Set for a zstd layer. Such a layer is served decompressed, since an agent's `tar` may lack zstd.
    pub decompressed_digest: Option<String>,
}

impl Layer {
    pub fn served_digest(&self) -> &str {
        self.decompressed_digest.as_deref().unwrap_or(&self.digest)
    }

    /// Gives `send` the layer in pieces, and the last piece only once every digest has matched.
    pub fn copy(&self, source: impl Read, mut send: impl FnMut(Bytes) -> io::Result<()>) -> Result<(), Failure> {
        // One byte more than the stated size is enough to spoil the digest of a layer that is too long.
        let mut source = Hashing::new(source.take(self.size.saturating_add(1)));
        let mut has_send_failed = false;
        let mut send = |piece| send(piece).inspect_err(|_| has_send_failed = true);
        let mut is_content_right = true;
        let copied = match &self.decompressed_digest {
            None => send_all_but_last(&mut source, &mut send),
            Some(expected) => zstd::Decoder::new(&mut source).and_then(|mut decoder| {
                decoder.window_log_max(MAX_WINDOW_LOG)?;
                let mut decompressed = Hashing::new(decoder);
                let last = send_all_but_last(&mut decompressed, &mut send)?;
                is_content_right = decompressed.digest() == *expected;
                Ok(last)
            }),
        };
        let is_right = is_content_right && source.digest() == self.digest;
        let ended = match copied {
            Ok(last) if is_right => send(last),
            Ok(_) => return Err(self.unusable("does not match its digest")),
            Err(error) => Err(error),
        };
        ended.map_err(|error| {
            if source.has_failed || has_send_failed {
                Unavailable.because(format!("the transfer of the layer {} broke off: {error}", self.digest))
            } else {
                self.unusable(&format!("cannot be decompressed ({error})"))
            }
        })
    }

    fn unusable(&self, problem: &str) -> Failure {
        Unusable.because(format!("its layer {} {problem}; build and push the image again", self.digest))
    }
}

/// Returns the last piece, which is empty only if `reader` is.
fn send_all_but_last(reader: &mut impl Read, send: &mut impl FnMut(Bytes) -> io::Result<()>) -> io::Result<Bytes> {
    let mut held = Bytes::new();
    loop {
        let mut piece = Vec::with_capacity(PIECE_BYTES);
        if reader.by_ref().take(PIECE_BYTES as u64).read_to_end(&mut piece)? == 0 {
            return Ok(held);
        }
        let earlier = std::mem::replace(&mut held, piece.into());
        if !earlier.is_empty() {
            send(earlier)?;
        }
    }
}

struct Hashing<R> {
    reader: R,
    hash: Sha256,
    has_failed: bool,
}

impl<R> Hashing<R> {
    fn new(reader: R) -> Self {
        Self { reader, hash: Sha256::new(), has_failed: false }
    }

    fn digest(&self) -> String {
        format_digest(self.hash.clone().finish())
    }
}

impl<R: Read> Read for Hashing<R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let count = self.reader.read(buffer).inspect_err(|_| self.has_failed = true)?;
        self.hash.update(&buffer[..count]);
        Ok(count)
    }
}

pub fn digest_of(content: &[u8]) -> String {
    format_digest(openssl::sha::sha256(content))
}

fn format_digest(hash: [u8; 32]) -> String {
    format!("sha256:{}", hash.map(|byte| format!("{byte:02x}")).concat())
}

#[cfg(test)]
mod tests {
    use super::super::failure::FailureKind;
    use super::*;

    struct Broken;

    impl Read for Broken {
        fn read(&mut self, _: &mut [u8]) -> io::Result<usize> {
            Err(io::ErrorKind::ConnectionReset.into())
        }
    }

    fn copy(layer: &Layer, source: impl Read) -> (Vec<u8>, Option<FailureKind>) {
        let mut sent = Vec::new();
        let result = layer.copy(source, |piece| io::Write::write_all(&mut sent, &piece));
        (sent, result.err().map(|failure| failure.kind))
    }

    #[test]
    fn only_a_layer_that_matches_every_digest_is_sent_to_its_end() {
        let content: Vec<u8> = std::iter::repeat_with(|| fastrand::u8(..)).take(3 * PIECE_BYTES).collect();
        // Builders that write zstd:chunked put each file in a frame of its own, and add frames to be skipped.
        let mut frames: Vec<u8> = content.chunks(100_000).flat_map(|it| zstd::encode_all(it, 1).unwrap()).collect();
        frames.extend([0x50, 0x2a, 0x4d, 0x18, 1, 0, 0, 0, 7]);
        let of = |bytes: &[u8]| Layer { digest: digest_of(bytes), size: bytes.len() as u64, decompressed_digest: None };
        let plain = of(&content);
        let compressed = Layer { decompressed_digest: Some(plain.digest.clone()), ..of(&frames) };
        assert_eq!(copy(&plain, &content[..]), (content.clone(), None));
        assert_eq!(copy(&compressed, &frames[..]), (content.clone(), None));

        let other = digest_of(b"another tenant's layer");
        for (case, layer, source) in [
            ("other content", Layer { digest: other.clone(), ..plain.clone() }, &content[..]),
            ("a size that is too small", Layer { size: 9, ..plain.clone() }, &content),
            ("nothing", plain.clone(), &[]),
            ("a lying diff_id", Layer { decompressed_digest: Some(other.clone()), ..compressed.clone() }, &frames),
            ("other compressed content", Layer { digest: other.clone(), ..compressed.clone() }, &frames),
            ("no zstd", compressed.clone(), &content),
        ] {
            let (sent, failure) = copy(&layer, source);
            assert!(sent.len() < content.len() && failure == Some(Unusable), "{case}: {failure:?}");
        }
        assert_eq!(copy(&compressed, frames[..999].chain(Broken)).1, Some(Unavailable));
    }
}
