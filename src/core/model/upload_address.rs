//! Masks the address at which an agent fetches an upload. Whoever knows that address can read the upload, and Mesos's
//! fetcher writes it to the task's stderr.

/// With a folder as the store, the address is a link that is named with this prefix and a secret.
pub const TICKET_PREFIX: &str = "gpujob-ticket-";
/// With a bucket as the store, this text follows the upload's hexadecimal digest in the address.
const SIGNED_QUERY_START: &[u8] = b".tar?X-Amz-";
const DIGEST_DIGITS: usize = 64;
/// A query with a cloud's session token takes a few kilobytes.
const MAX_SECRET_BYTES: usize = 8000;
/// Whether a byte is masked depends on at most this many bytes before it, and on none after it.
pub const CONTEXT_BYTES: u64 = (DIGEST_DIGITS + SIGNED_QUERY_START.len() + MAX_SECRET_BYTES) as u64;
const MASK: u8 = b'*';

/// Masks upload addresses in place, so that a log's offsets stay valid. Other signed URLs may be a step's result, so
/// they are kept.
pub fn mask(bytes: &mut [u8]) {
    let mut position = 0;
    // Only dashes need a closer look, since `TICKET_PREFIX` and `SIGNED_QUERY_START` both end with one.
    while let Some(distance) = bytes[position..].iter().position(|byte| *byte == b'-') {
        position += distance + 1;
        let (before, after) = bytes.split_at_mut(position);
        if before.ends_with(TICKET_PREFIX.as_bytes()) {
            after
                .iter_mut()
                .take(DIGEST_DIGITS)
                .take_while(|byte| byte.is_ascii_hexdigit())
                .for_each(|byte| *byte = MASK);
        } else if before.strip_suffix(SIGNED_QUERY_START).is_some_and(ends_with_digest) {
            mask_values_of_query(after);
        }
    }
}

/// The bytes as text, with upload addresses masked.
pub fn masked_text(bytes: &[u8]) -> String {
    let mut bytes = bytes.to_vec();
    mask(&mut bytes);
    String::from_utf8_lossy(&bytes).into_owned()
}

fn ends_with_digest(bytes: &[u8]) -> bool {
    bytes.last_chunk::<DIGEST_DIGITS>().is_some_and(|digits| digits.iter().all(u8::is_ascii_hexdigit))
}

fn mask_values_of_query(query: &mut [u8]) {
    let mut is_value = false;
    for byte in query.iter_mut().take(MAX_SECRET_BYTES) {
        match *byte {
            ..=b' ' | b'\'' | b'"' => return,
            b'&' => is_value = false,
            _ if is_value => *byte = MASK,
            b'=' => is_value = true,
            _ => {}
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_the_secret_of_an_uploads_address_is_masked_and_as_soon_as_it_begins() {
        let upload = format!("https://s3/uploads/a.{}.tar", "0".repeat(64));
        let other = "https://s3/model.tar?X-Amz-Signature=abc";
        for (text, expected) in [
            (
                format!("'{upload}?X-Amz-Credential=k%2F&X-Amz-Signature=abc' x=y"),
                format!("'{upload}?X-Amz-Credential=****&X-Amz-Signature=***' x=y"),
            ),
            ("/s/tickets/7/gpujob-ticket-09af.tar".into(), "/s/tickets/7/gpujob-ticket-****.tar".into()),
            (other.into(), other.into()),
        ] {
            for length in 0..=text.len() {
                let mut bytes = text.as_bytes()[..length].to_vec();
                mask(&mut bytes);
                assert_eq!(str::from_utf8(&bytes).unwrap(), &expected[..length]);
            }
        }
    }
}
