//! The queue through which the watch, the CRD check and the connection to Mesos reach the engine.

use tokio::sync::mpsc::{UnboundedReceiver, UnboundedSender, unbounded_channel};

use gpujob_core::engine_io::{Call, Input};
use gpujob_edges::mesos::session::Master;

pub enum Message {
    Input(Input),
    /// Later calls go to this subscription. This message shares the inputs' queue so that it arrives before
    /// `Connected`.
    Subscribed(Box<Subscription>),
}

pub struct Subscription {
    pub master: Master,
    pub calls: UnboundedSender<Call>,
}

pub struct Inbox(UnboundedSender<Message>);

pub fn channel() -> (Inbox, UnboundedReceiver<Message>) {
    let (sender, receiver) = unbounded_channel();
    (Inbox(sender), receiver)
}

impl Inbox {
    pub fn deliver(&self, input: Input) {
        self.send(Message::Input(input));
    }

    pub fn send(&self, message: Message) {
        // The receiver is gone only when this replica stops leading.
        let _ = self.0.send(message);
    }
}
