//! Enqueues the chains whose worker crashed or whose message was lost.

use futures::{StreamExt, stream};

use super::engine::Engine;
use crate::model::time::{MINUTE, Nanos, SECOND, Timestamp};
use crate::model::{Result, RunId};
use crate::ports::Key;
use crate::storage::{MAX_PARALLEL_CALLS, keys};

/// How late a message may be before it counts as lost.
const MESSAGE_TIMEOUT: Nanos = 45 * SECOND;
const STALL_THRESHOLD: Nanos = 10 * MINUTE;

impl Engine {
    /// To be called about once a minute. It also starts scheduled jobs. An error in one run does not affect the others.
    pub async fn run_watchdog(&self) -> Result<()> {
        let active = self.storage.list_items(keys::ACTIVE_PARTITION).await?;
        let check_run =
            |(sort, _): (String, _)| self.requeue_stalled_chains(keys::build_key(keys::ACTIVE_PARTITION, &sort));
        let results: Vec<Result<bool>> =
            stream::iter(active).map(check_run).buffered(MAX_PARALLEL_CALLS).collect().await;
        let stalled_count = results.iter().filter(|result| !matches!(result, Ok(false))).count();
        tracing::info!(metric.RunsActive = results.len(), metric.RunsStalled = stalled_count, "sweep completed");
        self.start_scheduled_runs().await?;
        results.into_iter().try_for_each(|result| result.map(drop))
    }

    /// Returns whether the run has been overdue for longer than `STALL_THRESHOLD`.
    async fn requeue_stalled_chains(&self, active_key: Key) -> Result<bool> {
        let run_id: RunId = active_key.sort.split('/').next().unwrap_or_default().parse()?;
        self.apply_run_transitions(run_id).await?;
        let Some(run) = self.find_run(run_id).await? else {
            return self.storage.delete_item(&active_key).await.map(|()| false);
        };
        if active_key != keys::build_active_key(run_id, run.activation_count) {
            self.storage.mark_run_active(&run).await?;
            self.storage.delete_item(&active_key).await?;
        }
        let mut is_stalled = false;
        for entry in self.storage.get_active_chains(&run).await?.iter().filter(|entry| entry.record.outcome.is_none()) {
            let due_at =
                entry.record.lease_expires_at.unwrap_or(entry.record.wake_at.max(run.updated_at) + MESSAGE_TIMEOUT);
            let overdue = self.environment.get_time() - due_at;
            is_stalled |= overdue > STALL_THRESHOLD;
            if overdue > 0 && entry.version > 0 {
                tracing::warn!(run = &*run_id, chain = %entry.chain, "requeueing");
                self.enqueue_chain(run_id, entry, Timestamp::EPOCH).await?;
            }
        }
        Ok(is_stalled)
    }
}
