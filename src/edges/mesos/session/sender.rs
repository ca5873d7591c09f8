//! Sends the engine's calls, as many at once as their order allows.
//!
//! - No kill or reconciliation may overtake a launch. No answer may overtake a revive, which clears filters.
//! - Answers to offers may overtake each other, and also kills and reconciliations, so no launch waits for those.
//! - Acknowledgements are most of the calls and need no order, so they go alongside the rest.

use std::iter::from_fn;

use futures::channel::mpsc::{UnboundedReceiver, UnboundedSender, unbounded};
use futures::{StreamExt, TryStreamExt, stream};

use gpujob_core::engine_io::Call;

const CALLS_AT_ONCE: usize = 8;
/// At most this many ordered calls are taken from their queue together.
const BATCH_SIZE: usize = 256;

/// Returns at the first call that fails, or when `calls` is closed and all of them have been sent.
pub async fn send_all<E, F: Future<Output = Result<(), E>>>(
    mut calls: tokio::sync::mpsc::UnboundedReceiver<Call>,
    send: impl Fn(Call) -> F,
) -> Result<(), E> {
    let (ordered, queued_ordered) = unbounded();
    let (about_tasks, queued_about_tasks) = unbounded();
    let (acknowledgements, queued_acknowledgements) = unbounded();
    let sort = async move {
        while let Some(call) = calls.recv().await {
            let queue = if matches!(call, Call::Acknowledge { .. }) { &acknowledgements } else { &ordered };
            // The receivers live for as long as this function runs.
            let _ = queue.unbounded_send(call);
        }
        Ok(())
    };
    tokio::try_join!(
        sort,
        send_in_order(queued_ordered, about_tasks, &send),
        queued_about_tasks.map(Ok).try_for_each_concurrent(CALLS_AT_ONCE, &send),
        queued_acknowledgements.map(Ok).try_for_each_concurrent(CALLS_AT_ONCE, &send),
    )?;
    Ok(())
}

/// Sends consecutive answers to offers concurrently. Passes a kill or reconciliation on to `about_tasks` once all
/// earlier calls have been sent.
async fn send_in_order<E, F: Future<Output = Result<(), E>>>(
    calls: UnboundedReceiver<Call>,
    about_tasks: UnboundedSender<Call>,
    send: &impl Fn(Call) -> F,
) -> Result<(), E> {
    let mut batches = calls.ready_chunks(BATCH_SIZE);
    while let Some(batch) = batches.next().await {
        let mut calls = batch.into_iter().peekable();
        while calls.peek().is_some() {
            let answers = from_fn(|| calls.next_if(|call| matches!(call, Call::Answer { .. })));
            stream::iter(answers).map(Ok).try_for_each_concurrent(CALLS_AT_ONCE, send).await?;
            match calls.next() {
                // The receiver outlives this function.
                Some(call @ (Call::Kill { .. } | Call::Reconcile(_))) => drop(about_tasks.unbounded_send(call)),
                Some(call) => send(call).await?,
                None => {}
            }
        }
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use std::cell::RefCell;
    use std::future::pending;
    use std::time::Duration;

    use futures::FutureExt;

    use super::*;
    use gpujob_core::model::ids::TaskAddress;

    fn answer() -> Call {
        Call::decline(Vec::new(), Duration::ZERO)
    }

    fn kill() -> Call {
        Call::Kill { task: TaskAddress { task_id: "task".into(), agent_id: "agent".into() } }
    }

    /// Returns the calls that are started while the master never replies to calls of the same kind as `stuck`.
    fn begun(calls: Vec<Call>, stuck: Call) -> Vec<Call> {
        let (sender, queued) = tokio::sync::mpsc::unbounded_channel();
        for call in calls {
            sender.send(call).unwrap();
        }
        let begun = RefCell::new(Vec::new());
        let send = |call: Call| {
            let is_stuck = std::mem::discriminant(&call) == std::mem::discriminant(&stuck);
            begun.borrow_mut().push(call);
            async move { if is_stuck { pending().await } else { Ok::<(), ()>(()) } }
        };
        let mut sending = Box::pin(send_all(queued, send));
        for _ in 0..10_000 {
            assert!((&mut sending).now_or_never().is_none());
        }
        drop(sending);
        begun.into_inner()
    }

    #[test]
    fn an_answer_overtakes_any_number_of_kills() {
        let calls = [vec![kill(); 1000], vec![answer()]].concat();
        assert!(begun(calls, kill()).iter().any(|call| matches!(call, Call::Answer { .. })));
    }

    #[test]
    fn nothing_but_an_answer_overtakes_an_answer() {
        for later in [kill(), Call::Reconcile(Vec::new()), Call::Revive, Call::Suppress] {
            let begun = begun(vec![answer(), answer(), later], answer());
            assert!(matches!(begun[..], [Call::Answer { .. }, Call::Answer { .. }]), "{begun:?}");
        }
    }
}
