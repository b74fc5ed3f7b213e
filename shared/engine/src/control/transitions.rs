//! Moves a run to its next phase when its chains have ended. Every operation here is idempotent.

use super::engine::Engine;
use crate::chain::enqueue_message;
use crate::history::MatcherState;
use crate::model::time::Timestamp;
use crate::model::{
    ChainOutcome, InputRef, Manifest, Phase, RepeatPolicy, Result, RunId, RunRecord, RunState, RunStop,
};
use crate::storage::{ChainEntry, RunIndexEntry, keys};

impl Engine {
    /// Enqueues each of the run's chains for now, whatever it was waiting for.
    pub async fn enqueue_chains(&self, run: &RunRecord) -> Result<()> {
        self.storage.mark_run_active(run).await?;
        let entries = self.storage.get_active_chains(run).await?;
        for entry in entries.iter().filter(|entry| entry.record.get_current_outcome(run).is_none()) {
            self.enqueue_chain(run.id, entry, Timestamp::EPOCH).await?;
        }
        // A chain may have ended just before the run was stopped or its process was killed.
        if entries.iter().any(|entry| entry.record.get_current_outcome(run).is_some()) {
            self.apply_run_transitions(run.id).await?;
        }
        Ok(())
    }

    pub(super) async fn enqueue_chain(&self, run_id: RunId, entry: &ChainEntry, deliver_at: Timestamp) -> Result<()> {
        enqueue_message(
            &*self.queue,
            &self.environment,
            (run_id, entry.chain),
            entry.record.sequence_number,
            deliver_at,
        )
        .await
    }

    /// Applies every transition that is due, and then starts the chains of the run's new phase.
    pub(super) async fn apply_run_transitions(&self, run_id: RunId) -> Result<()> {
        while let Some(run) = self.storage.find_run(run_id).await? {
            let entries = self.storage.get_active_chains(&run).await?;
            let Some(next) = self.get_next_run_state(&run, &entries).await? else {
                for entry @ ChainEntry { record, version, .. } in &entries {
                    if (*version == 0 || record.outcome.is_some()) && record.get_current_outcome(&run).is_none() {
                        self.enqueue_chain(run_id, entry, Timestamp::EPOCH).await?;
                    }
                }
                if entries.is_empty() {
                    self.storage.delete_item(&keys::build_active_key(run_id, run.activation_count)).await?;
                }
                break;
            };
            if self.storage.replace_run(&next, &self.environment).await? {
                log_transition(&run, &next);
            }
        }
        Ok(())
    }

    /// `None` while the run has to wait for its chains.
    async fn get_next_run_state(&self, run: &RunRecord, entries: &[ChainEntry]) -> Result<Option<RunRecord>> {
        let outcomes: Vec<&ChainOutcome> =
            entries.iter().filter_map(|entry| entry.record.get_current_outcome(run)).collect();
        let failure =
            outcomes.iter().find(|outcome| matches!(outcome, ChainOutcome::Halted { .. } | ChainOutcome::Refused(_)));
        let has_reached_limit = outcomes.iter().any(|outcome| matches!(outcome, ChainOutcome::LimitReached(_)));
        let mut next = run.clone();
        match (failure, &run.phase) {
            (None, _) if outcomes.is_empty() || outcomes.len() < entries.len() => return Ok(None),
            _ if run.stop.is_some() => next.halt_hooks_pending = false,
            (Some(ChainOutcome::Refused(reason)), _) => {
                (next.phase, next.row_count) = (Phase::Refused { reason: reason.clone() }, None)
            }
            (Some(ChainOutcome::Halted { reason, .. }), _) => {
                (next.stop, next.halt_hooks_pending) =
                    (Some(RunStop::Halted { reason: reason.clone() }), run.has_halted_steps);
            }
            _ if has_reached_limit => next.stop = Some(RunStop::LimitReached),
            (_, Phase::Intake) => {
                let manifest: Manifest = self.storage.load_snapshot(&entries[0].record).await?;
                next.row_count = Some(manifest.row_count);
                next.ambiguous_decimal_separator = manifest.ambiguous_decimal_separator;
                next.omissions.clone_from(&manifest.omissions);
                let original_id = self.find_run_with_same_rows(run, &manifest).await?;
                let has_row_ids = !manifest.row_id_segments.is_empty() && run.history.policy != RepeatPolicy::Again;
                if has_row_ids && run.input != InputRef::Source {
                    next.history.policy = RepeatPolicy::Incremental;
                }
                let is_compared = matches!(run.history.policy, RepeatPolicy::Refuse | RepeatPolicy::Incremental);
                next.phase = match original_id {
                    Some(original_id) => Phase::Duplicate { original_id },
                    None if is_compared || has_row_ids || run.history.has_memory => Phase::Matching,
                    None => Phase::Processing,
                };
            }
            (_, Phase::Matching) => {
                let MatcherState { matched_at, inherited, .. } = self.storage.load_snapshot(&entries[0].record).await?;
                (next.phase, next.history.matched_at, next.history.inherited) =
                    (Phase::Processing, matched_at, inherited);
            }
            (_, Phase::Processing) => next.phase = Phase::Aggregating,
            (_, Phase::Aggregating) if run.has_done_steps => next.phase = Phase::DoneHooks,
            (_, _) => {
                next.final_counts = Some(self.get_summary(run).await?.counts);
                (next.phase, next.finished_at) = (Phase::Finished, Some(self.environment.get_time()));
            }
        }
        Ok(Some(next))
    }

    /// For uploads. An ETag cannot identify the rows, because it depends on how the file was uploaded.
    async fn find_run_with_same_rows(&self, run: &RunRecord, manifest: &Manifest) -> Result<Option<RunId>> {
        if run.content_hash.is_some() || run.input == InputRef::Source {
            return Ok(None);
        }
        let rows_digest =
            keys::compute_digest(&[&blake3::Hash::from(manifest.content_hash).to_hex(), &manifest.columns.join("\n")]);
        let vars = serde_json::to_string(&run.vars).expect("JSON values serialize");
        let keeps_rows =
            |owner: &RunRecord| !owner.is_terminal() || owner.get_state() == RunState::Finished && !run.allows_repeat;
        RunIndexEntry::claim_identity_or_get_owner(
            &self.storage,
            &["rows", &run.job_name, &rows_digest, &vars],
            run.id,
            keeps_rows,
        )
        .await
    }
}

fn log_transition(before: &RunRecord, after: &RunRecord) {
    match (&after.phase, &after.stop) {
        (_, Some(RunStop::Halted { reason })) if before.stop.is_none() => {
            tracing::error!(metric.RunsHalted = 1, reason, "halted")
        }
        (Phase::Refused { reason }, _) => tracing::error!(metric.RunsRefused = 1, reason, "refused"),
        (Phase::Finished, _) => tracing::info!(metric.RunsFinished = 1, "finished"),
        _ => {}
    }
}
