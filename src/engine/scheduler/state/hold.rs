//! The rules that can keep a step from an offer that it fits.

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Hold {
    Reservation,
    TimedReservation,
    UrgentJob,
    Claim,
    Quarantine,
    SuspectAgent,
    Maintenance,
    GpuWorkFirst,
    BetterAgent,
    UnknownDevices,
}

impl Hold {
    /// Continues the step's name to a sentence.
    pub fn describe(self) -> &'static str {
        match self {
            Self::Reservation => {
                "waits: the agents with room are being drained for a larger step that has waited longer"
            }
            Self::TimedReservation => {
                "waits: the agents with room are being drained for a larger step that has waited longer; it could go \
                 first if its timeoutSeconds and grace period ended before that step is due"
            }
            Self::UrgentJob => "waits: the agents with room are being kept for an urgent job",
            Self::Claim => {
                "waits: the room that is free is being kept for a step with a guarantee or a higher priority"
            }
            Self::Quarantine => {
                "waits: the agents with room are quarantined, since they fail work that succeeds elsewhere"
            }
            Self::SuspectAgent => {
                "waits for another agent: the one on which it failed has lately failed all that it ran"
            }
            Self::Maintenance => {
                "waits: the agents with room have maintenance ahead; a timeoutSeconds that ends before it would fit"
            }
            Self::GpuWorkFirst => {
                "waits: the CPUs and memory that are free are kept for idle GPUs, for which work is waiting"
            }
            Self::BetterAgent => "waits for the offer of an agent that suits it better",
            Self::UnknownDevices => {
                "waits: on the agents with room, a task with unknown device indexes still holds GPUs"
            }
        }
    }
}
