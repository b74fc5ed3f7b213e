//! Decides when intake and the aggregator save a snapshot, which bounds the work that a crash can lose.

use bytes::Bytes;

use super::lease::Lease;
use crate::model::time::{Nanos, SECOND, Timestamp};
use crate::model::{ChainProgress, Result};

pub(crate) struct SnapshotTimer<'a> {
    lease: &'a Lease<'a>,
    due_at: Timestamp,
}

impl<'a> SnapshotTimer<'a> {
    pub fn new(lease: &'a Lease<'a>) -> Self {
        Self { lease, due_at: lease.environment.get_time() + compute_snapshot_interval(lease) }
    }

    pub fn is_due(&self) -> bool {
        self.lease.environment.get_time() > self.due_at
    }

    /// After a slow save, the next is delayed so that saves take little of the time and none overruns the deadline.
    pub async fn save_snapshot(&mut self, snapshot: Bytes, progress: ChainProgress) -> Result<()> {
        let (lease, started_at) = (self.lease, self.lease.environment.get_time());
        lease.save_snapshot(snapshot, progress).await?;
        let elapsed = lease.environment.get_time() - started_at;
        let due_at = started_at + elapsed + compute_snapshot_interval(lease).max(4 * elapsed);
        self.due_at = if due_at + 2 * elapsed < lease.get_work_deadline() { due_at } else { Timestamp::NEVER };
        Ok(())
    }
}

/// Shorter while crashes keep the chain from saving.
fn compute_snapshot_interval(lease: &Lease<'_>) -> Nanos {
    (2 * SECOND) >> (3 * lease.get_record().crash_count.min(3))
}
