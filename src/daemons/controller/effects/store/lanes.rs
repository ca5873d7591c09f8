//! Bounds the work on the store that is under way. Work waits only for other work of its own kind and size.

use tokio::sync::Semaphore;

use gpujob_edges::fair_semaphore::{FairSemaphore, Permits};

const MAX_SMALL_BYTES: u64 = 2 << 20;
const MAX_MEDIUM_BYTES: u64 = 256 << 20;

/// The lanes for large work are narrow, since each piece of such work can have a blob or a long listing in memory.
pub struct Lanes {
    /// Reads that show what a task has left. A silent agent is found out here, before it takes any other lane.
    pub inspections: AgentLane,
    small_transfers: AgentLane,
    medium_transfers: AgentLane,
    large_transfers: AgentLane,
    /// Launches wait for these.
    pub references: FairSemaphore,
    pub lookups: FairSemaphore,
    small_reads: FairSemaphore,
    large_reads: FairSemaphore,
}

impl Default for Lanes {
    fn default() -> Self {
        Self {
            inspections: AgentLane::new(128, 64, 8),
            small_transfers: AgentLane::new(16, 8, 8),
            medium_transfers: AgentLane::new(6, 4, 4),
            large_transfers: AgentLane::new(4, 2, 4),
            references: FairSemaphore::new(256, 64),
            lookups: FairSemaphore::new(32, 16),
            small_reads: FairSemaphore::new(16, 8),
            large_reads: FairSemaphore::new(2, 1),
        }
    }
}

impl Lanes {
    /// The lane for copying this many bytes from an agent to the store.
    pub fn transfers(&self, bytes: u64) -> &AgentLane {
        if bytes <= MAX_SMALL_BYTES {
            &self.small_transfers
        } else if bytes <= MAX_MEDIUM_BYTES {
            &self.medium_transfers
        } else {
            &self.large_transfers
        }
    }

    /// The lane for reading about this many bytes from the store into memory.
    pub fn reads(&self, bytes: u64) -> &FairSemaphore {
        if bytes <= MAX_SMALL_BYTES { &self.small_reads } else { &self.large_reads }
    }
}

/// Bounds work in all, for each namespace, and for each agent. One namespace gets only half of an agent's permits, so
/// that its backlog keeps no other namespace from that agent.
pub struct AgentLane {
    by_namespace_and_agent: FairSemaphore,
    by_agent: FairSemaphore,
    by_namespace: FairSemaphore,
}

impl AgentLane {
    fn new(in_all: usize, per_namespace: usize, per_agent: usize) -> Self {
        Self {
            by_namespace_and_agent: FairSemaphore::new(Semaphore::MAX_PERMITS, per_agent / 2),
            by_agent: FairSemaphore::new(Semaphore::MAX_PERMITS, per_agent),
            by_namespace: FairSemaphore::new(in_all, per_namespace),
        }
    }

    pub async fn acquire(&self, namespace: &str, agent: &str) -> Permits {
        let mut permits = self.by_namespace_and_agent.acquire(&format!("{namespace}/{agent}")).await;
        permits.extend(self.by_agent.acquire(agent).await);
        permits.extend(self.by_namespace.acquire(namespace).await);
        permits
    }
}

#[cfg(test)]
mod tests {
    use futures::FutureExt;

    use super::*;

    #[test]
    fn neither_a_silent_agent_nor_a_backlog_of_huge_artifacts_holds_up_other_work() {
        let lanes = Lanes::default();
        let mut held = Vec::new();
        let mut waiting = Vec::new();
        for number in 0..1000 {
            let namespace = ["a", "b", "c"][number % 3];
            for work in [lanes.inspections.acquire(namespace, "silent"), lanes.transfers(10 << 30).acquire("a", "busy")]
            {
                let mut work = Box::pin(work);
                match (&mut work).now_or_never() {
                    Some(permits) => held.push(permits),
                    None => waiting.push(work),
                }
            }
        }
        assert_eq!(held.len(), 10);
        assert!(lanes.inspections.acquire("a", "busy").now_or_never().is_some());
        assert!(lanes.transfers(100).acquire("a", "busy").now_or_never().is_some());
        assert!(lanes.transfers(10 << 30).acquire("b", "busy").now_or_never().is_some());
    }
}
