//! Keeps two runs of a job from sending the same row: one is matched at a time, and only against runs that have stopped.

use super::matcher::{AbandonmentProbe, HistorySource};
use crate::chain::Lease;
use crate::model::time::{MINUTE, Nanos};
use crate::model::{FencingToken, Phase, Result, RunId, RunRecord, RunState, RunStop};
use crate::ports::Environment;
use crate::storage::wal::RecoveredLane;
use crate::storage::{ChainEntry, RunIndexEntry, Storage};

pub(super) const REPEAT_HELP: &str = "add --incremental (or incremental = true in the job) to send only what is new, failed or changed, or --again (repeat = true) to send every row anew";

/// After this long, the responses to a stopped run's handed-off requests count as lost.
const HANDOFF_TIMEOUT: Nanos = 5 * MINUTE;

fn is_matching(run: &RunRecord) -> bool {
    run.phase == Phase::Matching && !run.is_terminal()
}

/// Cancels the run if it has stopped while being matched, and so has sent nothing. Returns whether it is still matching.
pub(crate) async fn cancel_if_matching_is_stalled(
    storage: &Storage,
    environment: &Environment,
    is_abandoned: &AbandonmentProbe,
    run_id: RunId,
) -> Result<bool> {
    while let Some(run) = storage.find_run(run_id).await?.filter(is_matching) {
        if run.stop.is_none() && !is_abandoned(run_id) {
            return Ok(true);
        }
        let cancelled = RunRecord { stop: Some(RunStop::Cancelled), halt_hooks_pending: false, ..run };
        storage.replace_run(&cancelled, environment).await?;
    }
    Ok(false)
}

/// A run has its job's lock until its workers may start, from when the next run sees its rows.
pub(super) async fn lock_job_or_get_owner(lease: &Lease<'_>, source: HistorySource<'_>) -> Result<Option<RunId>> {
    let identity = ["matching", &lease.run.job_name];
    while let Some(owner_id) =
        RunIndexEntry::claim_identity_or_get_owner(lease.storage, &identity, lease.run.id, is_matching).await?
    {
        if cancel_if_matching_is_stalled(lease.storage, lease.environment, source.is_abandoned, owner_id).await? {
            return Ok(Some(owner_id));
        }
    }
    Ok(None)
}

pub(super) async fn cancel_replaced_run(lease: &Lease<'_>, source: HistorySource<'_>) -> Result<()> {
    let Some(run_id) = lease.run.history.replaced_run_id else { return Ok(()) };
    while let Some(run) = lease
        .storage
        .find_run(run_id)
        .await?
        .filter(|run| !run.is_terminal() && (run.stop.is_some() || (source.is_abandoned)(run.id)))
    {
        let cancelled = RunRecord { stop: Some(RunStop::Cancelled), halt_hooks_pending: false, ..run };
        lease.storage.replace_run(&cancelled, lease.environment).await?;
    }
    Ok(())
}

impl HistorySource<'_> {
    async fn get_lanes(&self, run: &RunRecord) -> Result<Vec<ChainEntry>> {
        let lanes = run.list_lanes(run.rerun_index).filter(|_| run.phase == Phase::Processing);
        self.storage.get_chains(run.id, lanes.collect()).await
    }

    fn has_active_lane(&self, lease: &Lease<'_>, run: &RunRecord, lanes: &[ChainEntry]) -> bool {
        let now = lease.environment.get_time();
        let is_active = |ChainEntry { record, .. }: &ChainEntry| {
            record.lease_expires_at.is_some_and(|expires_at| expires_at > now)
                || record.progress.status.control.has_handed_off_tasks && now < record.wake_at + HANDOFF_TIMEOUT
        };
        (run.get_state() == RunState::Running || lanes.iter().any(is_active)) && !(self.is_abandoned)(run.id)
    }

    pub(super) async fn is_sending(&self, lease: &Lease<'_>, run: &RunRecord) -> Result<bool> {
        Ok(self.has_active_lane(lease, run, &self.get_lanes(run).await?))
    }

    /// Keeps `run` from sending until the lease's run has been matched. Returns false if it is sending at present.
    pub(super) async fn fence_run(&self, lease: &Lease<'_>, run: &mut RunRecord) -> Result<bool> {
        loop {
            if self.is_read_only || run.final_counts.is_some_and(|counts| counts.failed + counts.in_doubt == 0) {
                return Ok(true);
            }
            let lanes = self.get_lanes(run).await?;
            if self.has_active_lane(lease, run, &lanes) {
                return Ok(false);
            }
            if run.history.successor_ids.contains(&lease.run.id) {
                if self.fence_lanes(lease, run, lanes).await? {
                    return Ok(true);
                }
                continue;
            }
            run.history.successor_ids.push(lease.run.id);
            if run.get_state() == RunState::Running {
                run.stop = Some(RunStop::Paused);
            }
            self.storage.replace_run(run, lease.environment).await?;
            *run = self.storage.get_run(run.id).await?;
        }
    }

    /// Stops a worker whose lease has expired, and invalidates the lanes' messages. Returns false on a conflict.
    async fn fence_lanes(&self, lease: &Lease<'_>, run: &RunRecord, lanes: Vec<ChainEntry>) -> Result<bool> {
        for mut entry in lanes {
            if entry.record.lease_expires_at.is_some() {
                let token = FencingToken { run_id: run.id, chain: entry.chain, epoch: entry.version + 1 };
                RecoveredLane::recover_and_fence(self.storage, lease.environment, run, token, &entry.record).await?;
            }
            (entry.record.lease_expires_at, entry.record.sequence_number) = (None, entry.record.sequence_number + 1);
            if !self.storage.replace_chain(run.id, &entry).await? {
                return Ok(false);
            }
        }
        Ok(true)
    }
}
