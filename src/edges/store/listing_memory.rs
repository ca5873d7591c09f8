//! Bounds the memory that the listings of trees take in this process. Entries take up to ten times their listing's size.

use tokio::sync::{Semaphore, SemaphorePermit};

/// A listing of up to this size takes no permits, since it would queue behind the large ones. Its caller's own bound holds.
const MAX_SMALL_BYTES: u64 = 1 << 20;
/// A larger listing takes all the permits.
const BYTES_AT_ONCE: u64 = 16 << 20;

static LISTING_BYTES: Semaphore = Semaphore::const_new(BYTES_AT_ONCE as usize);

/// The listing and its entries may be in memory until the permit is dropped.
pub async fn memory_for_listing(bytes: u64) -> Option<SemaphorePermit<'static>> {
    if bytes <= MAX_SMALL_BYTES {
        return None;
    }
    LISTING_BYTES.acquire_many(bytes.min(BYTES_AT_ONCE) as u32).await.ok()
}

#[cfg(test)]
mod tests {
    use std::pin::pin;

    use futures::FutureExt;

    use super::*;

    #[tokio::test]
    async fn large_listings_go_one_at_a_time_and_hold_up_no_small_one() {
        let first = memory_for_listing(128 << 20).await;
        let mut second = pin!(memory_for_listing(u64::MAX));
        assert!((&mut second).now_or_never().is_none());
        assert!(memory_for_listing(MAX_SMALL_BYTES).now_or_never().is_some());
        drop(first);
        assert!(second.await.is_some());
    }
}
