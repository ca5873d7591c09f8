//! The thread on which all work with the store runs, so that no transfer delays the engine or the Lease.

use std::cell::RefCell;
use std::io;

use futures::future::LocalBoxFuture;
use tokio::sync::mpsc::{UnboundedSender, unbounded_channel};
use tokio::sync::oneshot;
use tokio::task::{LocalSet, spawn_local};

type Work = Box<dyn FnOnce() -> LocalBoxFuture<'static, ()> + Send>;

/// The thread starts at its first use. Dropping this value ends the thread and all its work.
#[derive(Default)]
pub struct StoreThread(RefCell<Option<UnboundedSender<Work>>>);

impl StoreThread {
    /// Dropping the returned future cancels the work.
    ///
    /// `work` must use no HTTP client of the engine's thread, such as that of Kubernetes. A connection is driven by the
    /// thread that has opened it, and any later request can get that connection.
    pub async fn run<T, F>(&self, work: impl FnOnce() -> F + Send + 'static) -> Result<T, String>
    where
        T: Send + 'static,
        F: Future<Output = T> + 'static,
    {
        let (mut sender, answer) = oneshot::channel();
        let work: Work = Box::new(move || {
            Box::pin(async move {
                tokio::select! {
                    biased;
                    () = sender.closed() => {}
                    result = work() => drop(sender.send(result)),
                }
            })
        });
        self.send(work).map_err(|error| format!("the controller cannot start a thread for the store: {error}"))?;
        answer.await.map_err(|_| "the controller's work on the store has crashed; its log has the cause".into())
    }

    fn send(&self, work: Work) -> io::Result<()> {
        let mut slot = self.0.borrow_mut();
        let queue = match slot.take() {
            Some(queue) if !queue.is_closed() => queue,
            _ => start()?,
        };
        // Work that cannot be sent is dropped, which the caller sees as a missing answer.
        let _ = slot.insert(queue).send(work);
        Ok(())
    }
}

fn start() -> io::Result<UnboundedSender<Work>> {
    let (sender, mut queue) = unbounded_channel::<Work>();
    std::thread::Builder::new().name("store".into()).spawn(move || {
        let runtime = match tokio::runtime::Builder::new_current_thread().enable_all().build() {
            Ok(runtime) => runtime,
            Err(error) => return tracing::error!(%error, "the store's thread cannot start"),
        };
        runtime.block_on(LocalSet::new().run_until(async {
            while let Some(work) = queue.recv().await {
                spawn_local(work());
            }
        }));
        // Do not wait for blocking calls, since a call to a hung file server never returns.
        runtime.shutdown_background();
    })?;
    Ok(sender)
}

#[cfg(test)]
mod tests {
    use std::future::pending;
    use std::thread;

    use super::*;

    #[tokio::test]
    async fn work_runs_elsewhere_and_a_crash_is_answered() {
        let store_thread = StoreThread::default();
        let crashed: Result<(), String> = store_thread.run(|| async { panic!("on purpose") }).await;
        assert!(crashed.unwrap_err().contains("has crashed"));
        assert_ne!(store_thread.run(|| async { thread::current().id() }).await.unwrap(), thread::current().id());
    }

    #[tokio::test]
    async fn what_the_work_has_spawned_ends_with_the_thread() {
        let store_thread = StoreThread::default();
        let (held, released) = oneshot::channel::<()>();
        let hold = async move {
            let _held = held;
            pending::<()>().await;
        };
        store_thread.run(|| async { drop(tokio::spawn(hold)) }).await.unwrap();
        drop(store_thread);
        assert!(released.await.is_err());
    }
}
