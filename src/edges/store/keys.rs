//! The keys that several parts of the store share. `mod.rs` has the table of all keys.

use object_store::path::Path;

use gpujob_contract::digest::ContentDigest;

pub fn object(namespace: &str, digest: ContentDigest) -> Path {
    let hex = digest.hex();
    Path::from_iter(["objects", namespace, &hex[..2], &hex])
}

pub fn earlier_upload(namespace: &str, digest: ContentDigest) -> Path {
    Path::from_iter(["uploads", &format!("{namespace}.{}.tar", digest.hex())])
}

/// Where a root or an archive can be. A blob is only at the first of these.
pub fn places_of_upload(namespace: &str, digest: ContentDigest) -> [Path; 2] {
    [object(namespace, digest), earlier_upload(namespace, digest)]
}

pub fn archive_of_tree(namespace: &str, digest: ContentDigest) -> Path {
    Path::from_iter(["archives", namespace, &format!("{}.tar", digest.hex())])
}

pub fn held(namespace: &str, digest: ContentDigest) -> Path {
    Path::from_iter(["held", namespace, &digest.hex()])
}

/// The marker that says since when nothing has named what is under `key`.
pub fn unused(key: &Path) -> Path {
    Path::from_iter(Path::from("unused").parts().chain(key.parts()))
}

/// The digest that ends a key, which can be followed by `.tar`.
pub fn digest_in(key: &Path) -> Option<ContentDigest> {
    let name = key.filename()?;
    ContentDigest::from_hex(name.strip_suffix(".tar").unwrap_or(name))
}
