//! What is being done to get a waiting step its room, for the step's message.

#[derive(Clone, Copy, PartialEq)]
pub enum Precedence {
    VictimsTooYoung,
    RoomBeingFreed,
    Urgent,
    Reservation,
}

impl Precedence {
    /// Continues a sentence about the step.
    pub fn describe(self) -> &'static str {
        match self {
            Self::VictimsTooYoung => "; preemptible tasks will make room once they have run for --min-run-seconds",
            Self::RoomBeingFreed => "; room is being freed for it",
            Self::Urgent => "; it is urgent, so all room that it could use is kept for it",
            Self::Reservation => "; agents are reserved for it, and it starts when their tasks have ended",
        }
    }
}
