//! Carries a session's frames over a WebSocket.

use std::time::Duration;

use axum::extract::ws::{Message, WebSocket, WebSocketUpgrade};
use axum::response::Response;
use futures::{SinkExt, StreamExt};
use tokio::sync::mpsc::{self, Receiver, Sender};
use tokio::time::{interval, timeout};

use gpujob_client::access::Session;
use gpujob_core::model::session::Frame;
use gpujob_edges::fair_semaphore::Permits;

const MAX_MESSAGE_BYTES: usize = 256 << 10;
const FRAMES_IN_TRANSIT: usize = 4;
/// Pings keep load balancers from cutting an idle connection, and reveal a user who has vanished.
const PING_PERIOD: Duration = Duration::from_secs(20);
const CLOSING_TIME: Duration = Duration::from_secs(30);

pub fn accept(upgrade: WebSocketUpgrade, session: Session, permits: Permits) -> Response {
    let (to_task, from_user) = mpsc::channel(FRAMES_IN_TRANSIT);
    let (to_user, from_task) = mpsc::channel(FRAMES_IN_TRANSIT);
    // Run the session in its own task: it has already begun, and must be ended properly even if the upgrade fails.
    tokio::spawn(async move {
        session.run(from_user, to_user).await;
        drop(permits);
    });
    upgrade
        .max_message_size(MAX_MESSAGE_BYTES)
        .max_frame_size(MAX_MESSAGE_BYTES)
        .on_upgrade(|socket| relay(socket, to_task, from_task))
}

async fn relay(socket: WebSocket, to_task: Sender<Frame>, mut from_task: Receiver<Frame>) {
    let (mut sender, mut receiver) = socket.split();
    let mut receive = std::pin::pin!(async {
        while let Some(Ok(message)) = receiver.next().await {
            if let Message::Binary(bytes) = message
                && let Some(frame) = Frame::decode(bytes)
            {
                to_task.send(frame).await.ok();
            }
        }
    });
    let send = async {
        let mut pings = interval(PING_PERIOD);
        loop {
            tokio::select! {
                frame = from_task.recv() => match frame {
                    Some(frame) => sender.send(Message::Binary(frame.encode())).await?,
                    None => return sender.close().await,
                },
                _ = pings.tick() => sender.send(Message::Ping(Default::default())).await?,
            }
        }
    };
    let has_closed = tokio::select! {
        () = &mut receive => false,
        sent = send => sent.is_ok(),
    };
    // Read until the client closes. Closing with unread input resets the socket, which can lose the last frames.
    if has_closed {
        timeout(CLOSING_TIME, receive).await.ok();
    }
}
