//! What the scheduler knows.

pub mod by_demand;
pub mod cluster;
pub mod fleet;
pub mod hold;
pub mod ledger;
pub mod occupancy;
pub mod offer_pool;
pub mod precedence;
pub mod queue;
pub mod queue_index;
pub mod shares;
pub mod typical_run;
