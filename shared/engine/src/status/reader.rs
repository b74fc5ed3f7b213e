//! Builds a run's summary, status and report from its chains.

use bytes::Bytes;
use futures::{StreamExt, TryStreamExt, stream};
use paceline_job::{Rate, Section};

use super::open_rows::load_unpaged_results;
use crate::model::time::{MILLISECOND, Timestamp};
use crate::model::{
    AggregatorState, ChainId, Counters, DoneSteps, ErrorDetail, HaltHookTotals, LaneSnapshot, LaneStatus, OutputFile,
    Phase, Result, ResultAggregates, RowResult, RowStatus, RunMetrics, RunRecord, RunState, RunStatus, Summary,
};
use crate::output::render_report;
use crate::ports::{CommandFormatter, Environment, OperatorCommand};
use crate::storage::{ChainEntry, MAX_PARALLEL_CALLS, Storage, keys, wal};

#[derive(Clone, Copy)]
pub(crate) struct StatusReader<'a> {
    pub storage: &'a Storage,
    pub environment: &'a Environment,
    pub commands: &'a dyn CommandFormatter,
}

/// The outputs that describe the run as a whole.
pub struct SummaryFiles {
    pub summary: Summary,
    pub report: String,
}

impl SummaryFiles {
    /// Each file's name and content.
    pub fn into_files(self) -> Vec<(&'static str, Bytes)> {
        let summary = serde_json::to_string_pretty(&self.summary).expect("a summary serializes") + "\n";
        vec![(OutputFile::SUMMARY, summary.into()), (OutputFile::REPORT, self.report.into())]
    }
}

impl StatusReader<'_> {
    pub async fn get_summary(&self, run: &RunRecord) -> Result<Summary> {
        let state = self.load_aggregator_state(run).await?;
        self.build_summary(run, state.finished_at.map(|_| &state.aggregates), state.finished_at).await
    }

    /// The fields that a list of runs shows. For a finished run it reads nothing.
    pub async fn get_summary_for_run_list(&self, run: &RunRecord) -> Result<Summary> {
        let counters = match run.final_counts {
            Some(rows) => Counters { rows, ..Counters::default() },
            None => self.sum_counters_with_cancelled_rows(run).await?,
        };
        Ok(self.summarize_counters(run, &counters))
    }

    pub async fn get_status(&self, run: &RunRecord) -> Result<RunStatus> {
        let (mut summary, now) = (self.get_summary(run).await?, self.environment.get_time());
        let (mut rows_per_second, mut requests_per_second, mut waits) = (0.0, 0.0, Vec::new());
        let mut limited_by = None;
        for ChainEntry { chain, record, .. } in self.storage.get_active_chains(run).await? {
            match chain {
                _ if record.get_current_outcome(run).is_some() => continue,
                ChainId::Intake => summary.rows = record.progress.status.counters.rows.get_completed_count(),
                ChainId::Lane { .. } => {
                    let status = wal::find_latest_status(self.storage, run.id, chain, &record).await?;
                    let (rows, requests) = status.compute_throughput(now);
                    (rows_per_second, requests_per_second) = (rows_per_second + rows, requests_per_second + requests);
                    limited_by = limited_by.or(status.control.bottleneck);
                }
                _ => {}
            }
            waits.push(record.wait_reason.map(|reason| (record.wake_at, reason.to_string())));
        }
        // `None` sorts first, so the run waits only if every chain does.
        let (waiting_until, waiting_for) = waits.into_iter().min().flatten().unzip();
        let rows_to_limit = run.row_limit.map(|limit| limit.saturating_sub(summary.counts.get_completed_count()));
        let remaining_rows = summary.pending.min(rows_to_limit.unwrap_or(u64::MAX));
        Ok(RunStatus {
            seconds_left: (rows_per_second > 0.0).then(|| remaining_rows as f64 / rows_per_second),
            waiting_until: waiting_until.map(Timestamp::to_jiff),
            limited_by: limited_by.filter(|_| waiting_for.is_none()),
            waiting_for,
            summary,
            rows_per_second,
            requests_per_second,
        })
    }

    /// The rates of the run's row steps.
    pub async fn get_rates(&self, run: &RunRecord) -> Result<Vec<Rate>> {
        if matches!(run.phase, Phase::Deleting) || run.job_digest.is_empty() {
            return Ok(Vec::new());
        }
        let row_steps =
            self.storage.load_job(run).await?.steps.into_iter().filter(|step| step.section == Section::Steps);
        Ok(match run.tuning.rate.is_empty() {
            true => row_steps.flat_map(|step| step.spec.rate.0).collect(),
            false => run.tuning.rate.clone(),
        })
    }

    /// The sum over every lane of every rerun and over the hooks, except for the chain `excluded`.
    pub async fn sum_counters(&self, run: &RunRecord, excluded: Option<ChainId>) -> Result<Counters> {
        let HaltHookTotals(request_count, resent_count, hook_failure_count) = run.halt_hook_totals;
        let mut sum = Counters { request_count, resent_count, hook_failure_count, ..Counters::default() };
        (sum.rows.ok, sum.rows.skipped) = (run.history.inherited.ok_count, run.history.inherited.skipped_count);
        let mut entries = self.storage.get_chains(run.id, list_lane_and_hook_chains(run)).await?;
        entries.retain(|entry| Some(entry.chain) != excluded);
        let load_status = |entry: ChainEntry| async move {
            wal::find_latest_status(self.storage, run.id, entry.chain, &entry.record).await
        };
        let statuses: Vec<LaneStatus> =
            stream::iter(entries).map(load_status).buffered(MAX_PARALLEL_CALLS).try_collect().await?;
        statuses.iter().for_each(|status| sum.merge_from(&status.counters));
        Ok(sum)
    }

    /// Like [`Self::sum_counters`], and with the rows that a cancellation left open.
    async fn sum_counters_with_cancelled_rows(&self, run: &RunRecord) -> Result<Counters> {
        let mut counters = self.sum_counters(run, None).await?;
        for chain in run.list_lanes(run.rerun_index).filter(|_| run.get_state() == RunState::Cancelled) {
            for (_, result) in load_unpaged_results(self.storage, run, chain).await?.open {
                counters.rows.add_rows(result.status, 1);
            }
        }
        Ok(counters)
    }

    pub fn summarize_counters(&self, run: &RunRecord, counters: &Counters) -> Summary {
        let mut summary = Summary::from_counters(run, counters);
        self.fill_derived_summary_fields(&mut summary, run, run.finished_at);
        summary
    }

    pub async fn get_last_hook_result(&self, run: &RunRecord, chain: ChainId) -> Result<Option<RowResult>> {
        Ok(self.storage.load_chain_snapshot::<LaneSnapshot>(run.id, chain).await?.rows.last_hook_result)
    }

    /// Uses `aggregates` if given, and otherwise the aggregator's.
    pub async fn get_summary_files(
        &self,
        run: &RunRecord,
        aggregates: Option<ResultAggregates>,
    ) -> Result<SummaryFiles> {
        let state = self.load_aggregator_state(run).await?;
        self.build_summary_files(run, &aggregates.unwrap_or(state.aggregates), state.finished_at).await
    }

    pub async fn build_summary_files(
        &self,
        run: &RunRecord,
        aggregates: &ResultAggregates,
        finished_at: Option<Timestamp>,
    ) -> Result<SummaryFiles> {
        let (summary, mut metrics) =
            (self.build_summary(run, Some(aggregates), finished_at).await?, RunMetrics::default());
        let load_snapshot = |chain| self.storage.load_chain_snapshot::<LaneSnapshot>(run.id, chain);
        let mut snapshots =
            stream::iter(list_lane_and_hook_chains(run)).map(load_snapshot).buffered(MAX_PARALLEL_CALLS);
        while let Some(snapshot) = snapshots.try_next().await? {
            metrics.merge_from(&snapshot.metrics);
        }
        Ok(SummaryFiles { report: render_report(&summary, aggregates, &metrics, &self.get_rates(run).await?), summary })
    }

    async fn load_aggregator_state(&self, run: &RunRecord) -> Result<AggregatorState> {
        match run.phase {
            Phase::DoneHooks | Phase::Finished => {
                self.storage.load_chain_snapshot(run.id, ChainId::Aggregator { rerun_index: run.rerun_index }).await
            }
            _ => Ok(AggregatorState::default()),
        }
    }

    async fn build_summary(
        &self,
        run: &RunRecord,
        aggregates: Option<&ResultAggregates>,
        finished_at: Option<Timestamp>,
    ) -> Result<Summary> {
        let (mut summary, rerun_index) =
            (Summary::from_counters(run, &self.sum_counters_with_cancelled_rows(run).await?), run.rerun_index);
        if let Some(aggregates) = aggregates {
            (summary.counts, summary.pending) = (aggregates.counts, aggregates.pending_count);
            (summary.reused, summary.changed_not_sent) = (aggregates.reused_count, aggregates.changed_not_sent_count);
            summary.totals = aggregates.serialize_totals();
            summary.errors = aggregates.errors.iter().map(|(kind, group)| (kind.clone(), group.count)).collect();
        }
        if run.has_done_steps && matches!(run.phase, Phase::DoneHooks | Phase::Finished) {
            let result = self.get_last_hook_result(run, ChainId::DoneHooks { rerun_index }).await?;
            summary.done = result.map(|result| DoneSteps {
                status: result.status,
                error: result.failure.map(|failure| failure.detail.message),
            });
        }
        if summary.hook_failures > 0 {
            let halt_hooks = ChainId::HaltHooks { resume_count: run.resume_count };
            for chain in [ChainId::Lane { rerun_index, lane_index: 0 }, halt_hooks] {
                let failure = self.get_last_hook_result(run, chain).await?.and_then(|result| result.failure);
                summary.hook_error = failure.map(|failure| failure.detail.message).or(summary.hook_error);
            }
        }
        self.fill_derived_summary_fields(&mut summary, run, finished_at);
        Ok(summary)
    }

    /// Fills in the fields that depend on the time, the backend and the other fields.
    fn fill_derived_summary_fields(&self, summary: &mut Summary, run: &RunRecord, finished_at: Option<Timestamp>) {
        if finished_at.is_some() && summary.state == RunState::Finishing {
            summary.state = RunState::Finished;
        }
        let now = if run.is_active() { self.environment.get_time() } else { run.updated_at };
        summary.finished = finished_at.map(Timestamp::to_jiff);
        summary.seconds = ((finished_at.unwrap_or(now) - run.created_at).max(0) / MILLISECOND) as f64 / 1000.0;
        summary.results = self.storage.blobs.get_location(&keys::build_outputs_prefix(run.id)) + "/";
        summary.errors.sort_by(|_, a, _, b| b.cmp(a));
        let is_finished = summary.state == RunState::Finished;
        let has_doubts = is_finished && summary.has_doubts();
        let count_errors = |kind: &str| -> i64 {
            let has_kind = |label: &str| label.rsplit_once(": ").is_some_and(|(_, label_kind)| label_kind == kind);
            summary.errors.iter().filter(|(label, _)| has_kind(label)).map(|(_, count)| *count as i64).sum()
        };
        // A plain retry would give these rows the same error.
        let kinds = [ErrorDetail::TEMPLATE_KIND, ErrorDetail::BAD_ROW_KIND, ErrorDetail::SUPERSEDED_KIND];
        let permanent_count: i64 = kinds.map(count_errors).iter().sum();
        let is_done_failed = summary.done.as_ref().is_some_and(|done| done.status == RowStatus::Failed);
        let can_retry = is_finished && (summary.counts.failed > permanent_count || is_done_failed);
        let needs_correction = is_finished && count_errors(ErrorDetail::TEMPLATE_KIND) > 0;
        let suggestions = [
            (matches!(summary.state, RunState::Paused | RunState::Halted), OperatorCommand::Resume(run.id), "go on"),
            (can_retry, OperatorCommand::Retry(run.id), "send what failed again"),
            (
                needs_correction,
                OperatorCommand::RetryWithJob(run.id, "FIXED.toml"),
                "or correct the cells in failed.csv, and run that",
            ),
            (has_doubts, OperatorCommand::Settle(run.id), "if what is in doubt did arrive"),
            (has_doubts, OperatorCommand::RetryInDoubt(run.id), "if it did not"),
            (summary.state == RunState::Deleting, OperatorCommand::Delete(run.id), "delete the rest"),
        ];
        let applicable = suggestions.into_iter().filter(|(applies, ..)| *applies);
        summary.next =
            applicable.map(|(_, command, purpose)| (self.commands.format_command(command), purpose.into())).collect();
    }
}

/// The chains that execute steps, except those of earlier halts.
fn list_lane_and_hook_chains(run: &RunRecord) -> Vec<ChainId> {
    let rerun_indexes = (0..=run.rerun_index).filter(|_| run.row_count.is_some());
    let done =
        rerun_indexes.clone().filter(|_| run.has_done_steps).map(|rerun_index| ChainId::DoneHooks { rerun_index });
    let halted = run.has_halted_steps.then_some(ChainId::HaltHooks { resume_count: run.resume_count });
    rerun_indexes.flat_map(|rerun_index| run.list_lanes(rerun_index)).chain(done).chain(halted).collect()
}
