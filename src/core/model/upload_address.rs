//! Masks the addresses at which an agent reads the store. Whoever knows such an address can read there too, and Mesos's
//! fetcher writes an upload's address to the task's stderr.

/// With a folder as the store, the address is a link that is named with this prefix and a secret.
pub const TICKET_PREFIX: &str = "gpujob-ticket-";
/// With a bucket as the store, this text follows the object's key in the address.
const SIGNED_QUERY_START: &[u8] = b"?X-Amz-";
/// The longest end of a key that `ends_with_key` looks at.
const KEY_END_BYTES: usize = DIGEST_DIGITS + ".ticket".len();
const DIGEST_DIGITS: usize = 64;
/// A query with a cloud's session token takes a few kilobytes.
const MAX_SECRET_BYTES: usize = 8000;
/// Whether a byte is masked depends on at most this many bytes before it, and on none after it.
pub const CONTEXT_BYTES: u64 = (KEY_END_BYTES + SIGNED_QUERY_START.len() + MAX_SECRET_BYTES) as u64;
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
        } else if before.strip_suffix(SIGNED_QUERY_START).is_some_and(ends_with_key) {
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

/// The store's signed keys end with `HEX.tar`, `HEX.ticket` or `/XX/HEX`, where `XX` are the first two digits of `HEX`.
fn ends_with_key(bytes: &[u8]) -> bool {
    let without_extension = bytes.strip_suffix(b".tar").or_else(|| bytes.strip_suffix(b".ticket"));
    let Some((before, digits)) = without_extension.unwrap_or(bytes).split_last_chunk::<DIGEST_DIGITS>() else {
        return false;
    };
    let is_in_own_folder = before.ends_with(&[b'/', digits[0], digits[1], b'/']);
    digits.iter().all(u8::is_ascii_hexdigit) && (without_extension.is_some() || is_in_own_folder)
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
        let signed = |key: &str, secret: &str| format!("https://s3/{key}?X-Amz-Signature={secret}");
        let hex = "ab".repeat(32);
        let [object, ticket, foreign] =
            [format!("objects/a/ab/{hex}"), format!("tickets/7/{hex}.ticket"), format!("lfs/{hex}")];
        for (text, expected) in [
            (signed(&object, "abc"), signed(&object, "***")),
            (signed(&ticket, "abc"), signed(&ticket, "***")),
            (signed(&foreign, "abc"), signed(&foreign, "abc")),
            (format!("/s/tickets/7/gpujob-ticket-09af/{hex}"), format!("/s/tickets/7/gpujob-ticket-****/{hex}")),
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
