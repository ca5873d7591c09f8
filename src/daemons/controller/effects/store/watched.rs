//! Ends work whose namespace has gone, since a new namespace of that name would own all that is written from then on.

use std::time::Duration;

/// Drops `work` and gives `None` as soon as `has_gone` says so. Work that ends within `period` costs no look.
pub async fn unless_gone<T>(
    period: Duration,
    has_gone: impl AsyncFn() -> bool,
    work: impl Future<Output = T>,
) -> Option<T> {
    let watch = async {
        tokio::time::sleep(period).await;
        // The look is boxed, since thousands of saves can be waiting.
        while !Box::pin(has_gone()).await {
            tokio::time::sleep(period).await;
        }
    };
    tokio::select! {
        biased;
        result = work => Some(result),
        () = watch => None,
    }
}

#[cfg(test)]
mod tests {
    use std::cell::Cell;
    use std::future::pending;

    use tokio::sync::oneshot;

    use super::super::thread::StoreThread;
    use super::*;

    #[tokio::test]
    async fn work_on_the_other_thread_ends_once_the_namespace_has_gone() {
        let looks = Cell::new(0);
        let has_gone = async || looks.replace(looks.get() + 1) == 2;
        assert_eq!(unless_gone(Duration::ZERO, &has_gone, async { 7 }).await, Some(7));

        let store_thread = StoreThread::default();
        let (held, released) = oneshot::channel::<()>();
        let work = store_thread.run(|| async move {
            let _held = held;
            pending::<()>().await;
        });
        assert!(unless_gone(Duration::from_millis(1), &has_gone, work).await.is_none());
        assert!(released.await.is_err());
        assert_eq!(looks.get(), 3);
    }
}
