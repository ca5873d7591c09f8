//! What passes between a user and a running task during `exec` or `port-forward`.

use bytes::Bytes;
use serde::{Deserialize, Serialize};

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct WindowSize {
    pub rows: u16,
    pub columns: u16,
}

#[derive(Debug, PartialEq)]
pub enum Frame {
    /// For the command's standard input, or for the port. An empty frame ends the input.
    Input(Bytes),
    /// From the command's standard output, or from the port. An empty frame ends a port's output.
    Output(Bytes),
    ErrorOutput(Bytes),
    Resize(WindowSize),
    /// The command has ended. Death by signal N is 128+N.
    Exit(u8),
    /// The session has ended early, for this reason.
    Failed(String),
}

impl Frame {
    /// Each frame is one binary WebSocket message, whose first byte says what the rest is.
    pub fn encode(&self) -> Bytes {
        let with_kind = |kind: u8, rest: &[u8]| [&[kind], rest].concat().into();
        match self {
            Self::Input(bytes) => with_kind(0, bytes),
            Self::Output(bytes) => with_kind(1, bytes),
            Self::ErrorOutput(bytes) => with_kind(2, bytes),
            Self::Resize(size) => with_kind(3, &serde_json::to_vec(size).unwrap_or_default()),
            Self::Exit(code) => with_kind(4, &[*code]),
            Self::Failed(why) => with_kind(5, why.as_bytes()),
        }
    }

    /// Gives `None` for a malformed message, or a kind of frame that a later release added.
    pub fn decode(message: Bytes) -> Option<Self> {
        let kind = *message.first()?;
        let rest = message.slice(1..);
        Some(match kind {
            0 => Self::Input(rest),
            1 => Self::Output(rest),
            2 => Self::ErrorOutput(rest),
            3 => Self::Resize(serde_json::from_slice(&rest).ok()?),
            4 => Self::Exit(*rest.first()?),
            5 => Self::Failed(String::from_utf8_lossy(&rest).into()),
            _ => return None,
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// A command of one release has to work with a server of another.
    #[test]
    fn frames_are_the_same_in_every_release() {
        for (frame, message) in [
            (Frame::Input(Bytes::new()), "\x00"),
            (Frame::Output("a".into()), "\x01a"),
            (Frame::ErrorOutput("b".into()), "\x02b"),
            (Frame::Resize(WindowSize { rows: 1, columns: 2 }), "\x03{\"rows\":1,\"columns\":2}"),
            (Frame::Exit(7), "\x04\x07"),
            (Frame::Failed("why".into()), "\x05why"),
        ] {
            assert_eq!((frame.encode(), Frame::decode(message.into())), (message.into(), Some(frame)));
        }
        for malformed in ["", "\x03{", "\x04", "\x09a"] {
            assert_eq!(Frame::decode(malformed.into()), None);
        }
    }
}
