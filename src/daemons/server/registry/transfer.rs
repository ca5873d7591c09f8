//! Turns a layer into a response's body that ends properly only if the layer was right.

use std::io;
use std::time::Duration;

use axum::body::Body;
use bytes::Bytes;
use tokio::runtime::Handle;
use tokio::sync::mpsc;

use gpujob_edges::fair_semaphore::Permits;
use gpujob_edges::registry::{Failure, FailureKind, OpenLayer};

/// An agent that takes nothing for this long loses its transfer.
const STALL_TIMEOUT: Duration = Duration::from_secs(60);

enum Message {
    Piece(Bytes),
    Verified,
}

/// The body is chunked, and has no `Content-Length`: a manifest could state a length that ends the body before the
/// check. Any end but `Verified` breaks the connection, which makes Mesos drop the whole pull.
///
/// Hashing and decompressing get a thread of their own, since the server's one thread also serves the API.
pub fn start(layer: OpenLayer, image: String, permits: Permits) -> Result<Body, Failure> {
    let (sender, receiver) = mpsc::channel(2);
    let runtime = Handle::current();
    let copy = move || {
        let send = |message| {
            let sent = runtime.block_on(sender.send_timeout(message, STALL_TIMEOUT));
            sent.map_err(|_| io::Error::other("the agent has stopped reading"))
        };
        match layer.copy(sender.closed(), |piece| send(Message::Piece(piece))) {
            Ok(()) => drop(send(Message::Verified)),
            Err(failure) => tracing::warn!(image, "a pull has failed: {failure}"),
        }
        drop(permits);
    };
    std::thread::Builder::new()
        .spawn(copy)
        .map_err(|error| FailureKind::Unavailable.because(format!("the image proxy cannot start a thread: {error}")))?;
    Ok(Body::from_stream(futures::stream::try_unfold(receiver, |mut receiver| async {
        match receiver.recv().await {
            Some(Message::Piece(piece)) => Ok(Some((piece, receiver))),
            Some(Message::Verified) => Ok(None),
            None => Err(io::Error::other("the layer was not verified")),
        }
    })))
}
