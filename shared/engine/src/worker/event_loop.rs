//! The loop that runs a chunk until nothing is in flight, and decides how the chain continues.

use std::pin::pin;
use std::time::Duration;

use futures::future::BoxFuture;
use futures::{FutureExt, StreamExt};

use super::admission::{admit_next_row, prefetch_rows};
use super::chunk::StopReason;
use super::completion::Completion;
use super::deadlines::{Blocker, Deadlines, describe_blocker};
use super::dispatcher::Dispatcher;
use super::handoff::{HandoffReceiver, forward_responses, hand_off_tasks};
use super::hooks::open_progress_hook_row_if_due;
use super::lane::Lane;
use super::response_spill::complete_spill;
use super::row_runner::advance_row;
use crate::chain::{MAX_SLEEP, RUN_POLL_INTERVAL};
use crate::model::time::{SECOND, Timestamp, to_duration, to_nanos};
use crate::model::{ChainOutcome, Continuation, Error, Result, RowEvent};
use crate::status::StatusReader;
use crate::storage::handoff;

pub(super) const CHUNK_PAUSE_REASON: &str = "the pause between chunks";

pub(super) struct EventLoop<'l, 'a> {
    lane: &'l mut Lane<'a>,
    dispatcher: Dispatcher<'a>,
    handoffs: HandoffReceiver,
    status: StatusReader<'a>,
    poll_run_at: Timestamp,
    /// Fails the invocation once the requests in flight have been recorded.
    fatal_error: Option<Error>,
}

impl<'l, 'a> EventLoop<'l, 'a> {
    pub fn new(lane: &'l mut Lane<'a>, status: StatusReader<'a>, lease_started_at: Timestamp) -> Self {
        let poll_run_at = lease_started_at + RUN_POLL_INTERVAL;
        Self {
            dispatcher: Dispatcher::new(lane),
            handoffs: HandoffReceiver::new(lane),
            lane,
            status,
            poll_run_at,
            fatal_error: None,
        }
    }

    /// Returns `None` if it has handed off its requests, and so has released the lease and awaited `enqueue_next`.
    pub async fn run_chunk(mut self, enqueue_next: BoxFuture<'_, Result<()>>) -> Result<Option<Continuation>> {
        let (next, deadlines) = self.run_until_idle().await?;
        self.dispatcher.save_controllers(self.lane);
        let lease = self.lane.lease;
        if next.is_some() {
            while self.lane.wal.has_writes_in_flight()
                && let Some(completion) = self.lane.operations.next().await
            {
                self.handle_completion(completion)?;
            }
            self.commit_and_release_permits(&deadlines).await?;
        } else {
            open_progress_hook_row_if_due(self.lane, self.status, true);
            let forwarding =
                forward_responses(lease, std::mem::take(&mut self.lane.operations), hand_off_tasks(self.lane));
            let release = async {
                self.commit_and_release_permits(&deadlines).await?;
                self.lane.wal.save_snapshot(Some(Continuation::IMMEDIATE), self.lane.now).await?;
                enqueue_next.await
            };
            let (forwarded, released) = futures::join!(forwarding, release);
            released.and(forwarded)?;
        }
        // A record that cannot be deleted only takes up space.
        let _ = handoff::delete_records(lease.storage, self.handoffs.into_obsolete_records()).await;
        Ok(next)
    }

    async fn commit_and_release_permits(&mut self, deadlines: &Deadlines) -> Result<()> {
        self.lane.wal.commit_buffer(self.lane.now).await?;
        self.fatal_error.take().map_or(Ok(()), Err)?;
        self.dispatcher.release_permits(deadlines, self.lane.chunk.is_interrupted()).await
    }

    /// The continuation is `None` if the requests in flight are to be handed off.
    async fn run_until_idle(&mut self) -> Result<(Option<Continuation>, Deadlines)> {
        let environment = self.lane.lease.environment;
        let mut stop_requested = pin!(environment.stop_token.cancelled());
        let (mut timer, mut timer_at) = (pin!(tokio::time::sleep(Duration::ZERO)), Timestamp::EPOCH);
        loop {
            self.lane.now = environment.get_time();
            if environment.stop_token.is_cancelled() {
                self.lane.chunk.mark_interrupted();
            }
            let deadlines = self.run_ready_work();
            if self.is_idle() && deadlines.sendable_at > self.lane.now + MAX_SLEEP {
                match self.end_chunk_if_no_work(&deadlines) {
                    Some(next) => return Ok((Some(next), deadlines)),
                    None => continue,
                }
            }
            if self.should_hand_off(&deadlines) {
                return Ok((None, deadlines));
            }
            let poll_at = self.poll_run_at.min(self.handoffs.poll_senders(self.lane));
            let (now, wake_at) = (self.lane.now, deadlines.wake_at.min(self.commit_if_due()).min(poll_at));
            if wake_at < timer_at || timer_at <= now || timer.is_elapsed() {
                timer.as_mut().reset(tokio::time::Instant::now() + to_duration(wake_at - now));
                timer_at = wake_at;
            }
            let mut completed = tokio::select! {
                biased;
                Some(completion) = self.lane.operations.next() => Some(completion),
                () = &mut stop_requested, if !self.lane.chunk.is_interrupted() => None,
                () = &mut timer => None,
            };
            self.lane.now = environment.get_time();
            while let Some(completion) = completed {
                self.handle_completion(completion)?;
                completed = self.lane.operations.next().now_or_never().flatten();
            }
        }
    }

    /// Does everything that needs no waiting.
    fn run_ready_work(&mut self) -> Deadlines {
        if self.lane.now >= self.poll_run_at {
            self.poll_run_record();
        }
        let lane = &mut *self.lane;
        // Completed rows go first, because a failure among them may halt the run before more requests start.
        while let Some(row_id) = lane.rows.pop_runnable() {
            advance_row(lane, row_id);
        }
        loop {
            self.dispatcher.send_due_requests(lane);
            while let Some(row_id) =
                lane.rows.pop_runnable().or_else(|| admit_next_row(lane).then(|| lane.rows.pop_runnable())?)
            {
                advance_row(lane, row_id);
            }
            // A row that waits for its key is admitted without becoming runnable, which ends the loop above.
            if !self.dispatcher.create_intents(lane) && !lane.rows.has_runnable_rows() && !admit_next_row(lane) {
                break;
            }
        }
        prefetch_rows(lane);
        self.dispatcher.update_permits(lane)
    }

    /// Returns when the next commit is due.
    fn commit_if_due(&mut self) -> Timestamp {
        let commit_at = self.lane.wal.get_commit_time(|| self.dispatcher.measure_unsent_durable_intents(self.lane));
        if commit_at > self.lane.now {
            return commit_at;
        }
        let commit = self.lane.wal.start_commit(self.lane.now);
        self.lane.start_operation(commit.map(Completion::WalCommit));
        Timestamp::NEVER
    }

    fn poll_run_record(&mut self) {
        self.lane.start_operation(
            self.lane.lease.has_run_changed().map(|has_changed| Completion::RunPolled { has_changed }),
        );
        self.poll_run_at = self.lane.now + RUN_POLL_INTERVAL;
        if self.lane.may_start_rows() {
            self.lane.wal.record_bottleneck(self.dispatcher.sample_bottleneck(self.lane), RUN_POLL_INTERVAL);
        }
        if !self.lane.chunk.is_interrupted() {
            open_progress_hook_row_if_due(self.lane, self.status, false);
        }
    }

    fn is_idle(&self) -> bool {
        let lane = &*self.lane;
        let is_waiting_for_store = lane.wal.has_backpressure() && !lane.chunk.is_interrupted();
        self.dispatcher.is_idle() && !self.is_loading_rows() && !is_waiting_for_store && !self.handoffs.is_waiting(lane)
    }

    fn is_loading_rows(&self) -> bool {
        self.lane.lookup_count > 0 || self.lane.prefetcher.is_loading()
    }

    /// Whether the chunk's time is up, and waiting for its responses would leave the rate unused.
    fn should_hand_off(&self, deadlines: &Deadlines) -> bool {
        let (lane, chunk) = (&*self.lane, &self.lane.plan.job.settings.chunk);
        lane.find_stop_reason() == Some(StopReason::Deadline)
            && deadlines.due_at <= lane.now + MAX_SLEEP
            && lane.chunk.has_progress()
            && chunk.size.is_none()
            && chunk.pause.0.is_zero()
            && lane.wal.is_idle()
            && !self.is_loading_rows()
            && self.dispatcher.can_hand_off()
    }

    fn handle_completion(&mut self, completion: Completion) -> Result<()> {
        let lane = &mut *self.lane;
        let mut result = Ok(());
        match completion {
            Completion::Attempt(request, attempt, blob_id) => {
                self.dispatcher.complete_attempt(lane, request, attempt, blob_id)
            }
            Completion::WalCommit(spilled_key) => {
                // Without the log no response can be recorded, so there is no reason to wait for any.
                if let Some(write) = lane.wal.complete_commit(spilled_key?, lane.now) {
                    lane.start_operation(write.map(Completion::Snapshot));
                }
            }
            Completion::Snapshot(saved) => {
                result = lane.wal.complete_snapshot(saved).map(|written| lane.keyed_state.evict_written_keys(written));
            }
            Completion::RowsLoaded(loaded) => {
                result = lane.prefetcher.handle_rows_loaded(loaded).map(|cursor| {
                    if let Some(cursor) = cursor {
                        lane.append_event(RowEvent::CursorAdvanced(cursor));
                        lane.record_progress();
                    }
                });
            }
            Completion::KeyedStateLoaded(row_id, context) => {
                lane.lookup_count -= 1;
                result = context.map(|context| {
                    lane.append_event(RowEvent::ContextLoaded(row_id, Box::new(context)));
                    lane.rows.mark_runnable(row_id);
                });
            }
            Completion::OutputLoaded(row_id, step_index, json) => {
                lane.lookup_count -= 1;
                result = json.map(|json| lane.rows.store_loaded_output(row_id, step_index, json));
            }
            Completion::ResponsesSpilled(spilled) => result = spilled.map(|spilled| complete_spill(lane, spilled)),
            Completion::PermitRenewal { group_id, renewal } => {
                result = self.dispatcher.complete_renewal(lane, group_id, renewal)
            }
            Completion::HandoffPolled(poll) => result = self.handoffs.complete_poll(lane, &mut self.dispatcher, poll),
            Completion::RunPolled { has_changed: true } => lane.chunk.mark_interrupted(),
            Completion::RunPolled { has_changed: false } => {}
        }
        match result {
            Err(Error::Fenced) | Ok(()) => result,
            Err(error) => {
                self.fatal_error = Some(error);
                lane.chunk.mark_interrupted();
                Ok(())
            }
        }
    }

    /// With nothing in flight and nothing to send soon, ends the chunk. Returns `None` if it created more work instead.
    fn end_chunk_if_no_work(&mut self, deadlines: &Deadlines) -> Option<Continuation> {
        let (stop_reason, lane) = (self.lane.find_stop_reason(), &mut *self.lane);
        let (now, is_interrupted) = (lane.now, lane.chunk.is_interrupted());
        let halt_reason = stop_reason.filter(|reason| reason.halts_run());
        let is_chunk_full = lane.chunk.has_progress() && lane.chunk.get_remaining_row_count() == 0;
        let has_rows_for_next_chunk = !lane.prefetcher.is_exhausted() && (is_chunk_full || stop_reason.is_some());
        let expects_requests = has_rows_for_next_chunk || deadlines.due_at < Timestamp::NEVER;
        if !is_interrupted
            && halt_reason.is_none()
            && !expects_requests
            && lane.queues.list_steps().iter().any(|step| !step.deferred.is_empty())
        {
            lane.fail_all_deferred_tasks();
            return None;
        }
        if !is_interrupted && open_progress_hook_row_if_due(lane, self.status, true) {
            return None;
        }
        if lane.wal.get_rows().open_rows.is_empty() && lane.prefetcher.is_exhausted() {
            let reached_limit = lane.lease.run.row_limit.filter(|_| lane.prefetcher.is_truncated());
            return Some(Continuation::End(reached_limit.map_or(ChainOutcome::Finished, ChainOutcome::LimitReached)));
        }
        if let Some(reason) = halt_reason {
            return Some(lane.lease.create_halt_continuation(describe_halt(lane, reason)));
        }
        // Rows that are not open yet wait for a rate group too, unless they may select another.
        let blocks_unopened_rows = |blocker| match blocker {
            Blocker::Group { step_index, .. } => !lane.plan.has_row_groups(lane.plan.get_effect(step_index)),
            Blocker::Retry | Blocker::ReconcileDelay => false,
        };
        let wait = match deadlines.blocker.filter(|blocker| !has_rows_for_next_chunk || blocks_unopened_rows(*blocker))
        {
            Some(blocker) => (deadlines.due_at, describe_blocker(lane, self.dispatcher.get_groups(), blocker)),
            None => (now, String::new()),
        };
        if lane.chunk.has_progress() {
            lane.wal.set_chunk_pause_end(now + to_nanos(lane.plan.job.settings.chunk.pause.0));
        }
        let (wake_at, reason) = wait.max((lane.wal.get_chunk_pause_end(), CHUNK_PAUSE_REASON.into()));
        Some(Continuation::ContinueAt { wake_at, waiting_for: (wake_at > now + SECOND / 2).then_some(reason) })
    }
}

fn describe_halt(lane: &Lane<'_>, reason: StopReason) -> String {
    match reason {
        StopReason::ConsecutiveFailures { step_index } => format!(
            "{} keeps failing: {} (if the rows are at fault, and not the service, set max_streak = 0)",
            lane.plan.schema.get_step_name(step_index),
            lane.chunk.get_last_failure()
        ),
        StopReason::TokenBudget => "the run has used its `max_tokens_total`; raise it to continue".into(),
        _ => lane.wal.get_control().halt_reason.clone().unwrap_or_default(),
    }
}
