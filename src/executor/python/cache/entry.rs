//! The name of an entry of the cache. The name has all that is known of the entry, so one rename changes its state.

use std::time::Duration;

use gpujob_contract::digest::ContentDigest;

/// Cleaners of `/var/tmp` delete single files that are 10 days old or more.
pub const MAX_AGE: Duration = Duration::from_secs(7 * 24 * 3600);

#[derive(Clone, Debug, PartialEq)]
pub struct Entry {
    pub digest: ContentDigest,
    /// The kernel's boot id when the entry was made. Files are not synced, so a power cut may have truncated those of an
    /// earlier boot.
    pub boot: String,
    /// Since the Unix epoch.
    pub created: Duration,
    pub bytes: u64,
    pub state: State,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum State {
    Unfinished,
    Complete,
    Discarded,
}

impl State {
    fn name(self) -> &'static str {
        match self {
            Self::Unfinished => "unfinished",
            Self::Complete => "complete",
            Self::Discarded => "discarded",
        }
    }
}

impl Entry {
    pub fn name(&self) -> String {
        let Self { digest, boot, created, bytes, state } = self;
        format!("{}.{boot}.{}.{bytes}.{}", digest.hex(), created.as_micros(), state.name())
    }

    pub fn parse(name: &str) -> Option<Self> {
        let [digest, boot, created, bytes, state] = name.split('.').collect::<Vec<_>>()[..] else { return None };
        let states = [State::Unfinished, State::Complete, State::Discarded];
        Some(Self {
            digest: ContentDigest::from_hex(digest)?,
            boot: boot.into(),
            created: Duration::from_micros(created.parse().ok()?),
            bytes: bytes.parse().ok()?,
            state: states.into_iter().find(|known| known.name() == state)?,
        })
    }

    pub fn with_state(&self, state: State) -> Self {
        Self { state, ..self.clone() }
    }

    pub fn is_fresh(&self, boot: &str, now: Duration) -> bool {
        self.boot == boot && now.abs_diff(self.created) <= MAX_AGE
    }
}
