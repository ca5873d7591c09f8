//! Reads a file of a stored tree into memory.

use std::ops::Range;

use futures::TryStreamExt;

use super::failure::{Failure, SHORT_CALL, in_time};
use gpujob_contract::tree::Root;
use gpujob_edges::store::Space;

/// The caller must have bounded the range.
pub async fn read_range(space: &Space, root: &Root, range: Range<u64>) -> Result<Vec<u8>, Failure> {
    let read = async {
        let mut file = Vec::with_capacity((range.end - range.start) as usize);
        let mut contents = space.read_contents(root, range);
        while let Some(bytes) = contents.try_next().await? {
            file.extend_from_slice(&bytes);
        }
        Ok(file)
    };
    in_time(SHORT_CALL, read).await
}
