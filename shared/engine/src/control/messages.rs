//! One invocation: from a message to the lease, the stage's work, and the next message.

use std::pin::pin;
use std::sync::Arc;
use std::time::Duration;

use futures::FutureExt;
use futures::future::{BoxFuture, FusedFuture};
use tracing::Instrument;

use super::engine::Engine;
use crate::chain::{Lease, LeaseTerms, Message, compute_shutdown_reserve};
use crate::model::time::{DAY, Nanos, SECOND, to_nanos};
use crate::model::{ChainId, ChainOutcome, Continuation, Error, Phase, Result, RunId};
use crate::plan::Plan;
use crate::storage::ChainEntry;
use crate::{aggregator, history, intake, worker};

/// Higher than a lane's own limit, because a lane can name the row that causes the crash.
const MAX_CHAIN_CRASHES: u32 = worker::MAX_LANE_CRASHES + 2;

impl Engine {
    /// Does one bounded piece of work within `time_budget`. The message may be acknowledged if this succeeds.
    pub async fn handle_message(&self, message: &Message, time_budget: Option<Duration>) -> Result<()> {
        let span = tracing::info_span!("invocation", run = &*message.run_id, chain = %message.chain, chunk = tracing::field::Empty);
        match self.run_invocation(message, time_budget.map_or(DAY, to_nanos)).instrument(span).await {
            Err(Error::Fenced) => Ok(()),
            result => result,
        }
    }

    async fn run_invocation(&self, message: &Message, time_budget: Nanos) -> Result<()> {
        let (started_at, run_id, chain) = (self.environment.get_time(), message.run_id, message.chain);
        let (run, entry) = futures::try_join!(self.storage.find_run(run_id), self.storage.get_chain(run_id, chain))?;
        let Some(run) = run else { return Ok(()) };
        let (record, is_redelivery) = (&entry.record, entry.record.message_nonce == message.nonce);
        if message.sequence_number < record.sequence_number || record.get_current_outcome(&run).is_some() {
            // The invocation that this message started may have crashed before it enqueued the continuation.
            let may_lack_continuation = is_redelivery && record.lease_expires_at.is_none();
            return if may_lack_continuation { self.enqueue_continuation(run_id, &entry).await } else { Ok(()) };
        }
        // A planned stop leaves nothing in doubt, so the responses to a handoff are recorded even then.
        let must_record_handoff = run.phase == Phase::Processing && record.progress.status.control.has_handed_off_tasks;
        if !run.list_active_chains().contains(&chain) && !must_record_handoff {
            return Ok(());
        }
        if let Some(expires_at) = record.lease_expires_at.filter(|expires_at| *expires_at > started_at) {
            // Acknowledging a duplicate may delete the holder's message too, so one is left in case the holder crashes.
            return if is_redelivery { self.enqueue_chain(run_id, &entry, expires_at + SECOND).await } else { Ok(()) };
        }

        let plan = match chain {
            ChainId::Aggregator { .. } => None,
            _ => Some(self.load_plan(&run).await),
        };
        let lease_duration = match (chain, &plan) {
            (ChainId::Intake | ChainId::Matcher, _) | (_, None | Some(Err(_))) => time_budget,
            (_, Some(Ok(plan))) => time_budget
                .min(worker::compute_max_chunk_duration(plan, time_budget) + compute_shutdown_reserve(time_budget)),
        };
        let terms = LeaseTerms { message_nonce: message.nonce, expires_at: started_at + lease_duration, time_budget };
        let Some(lease) = Lease::acquire_lease(&self.storage, &self.environment, run, entry, terms).await? else {
            return Ok(());
        };
        let enqueue_next = async {
            self.enqueue_continuation(run_id, &ChainEntry { chain, record: lease.get_record(), version: 0 }).await
        };
        let mut enqueue_next = pin!(enqueue_next.fuse());
        match self.run_stage(&lease, plan, enqueue_next.as_mut().boxed()).await {
            Err(error) if lease.get_record().lease_expires_at.is_none() => return Err(error),
            Err(Error::Validation(problem)) if matches!(chain, ChainId::Intake | ChainId::Matcher) => {
                lease.release_without_saving(Continuation::End(ChainOutcome::Refused(problem.render()))).await?;
            }
            Err(error @ (Error::Validation(_) | Error::Corrupt(_))) => {
                lease.release_without_saving(lease.create_halt_continuation(error.to_string())).await?;
            }
            Err(error @ Error::Port(_)) => {
                // The store may be the port that failed.
                let _ = lease.record_last_error(&error).await;
                return Err(error);
            }
            result => result?,
        }
        if enqueue_next.is_terminated() { Ok(()) } else { enqueue_next.await }
    }

    /// Runs the chain's stage, which releases the lease if it succeeds. The aggregator has no `plan`.
    async fn run_stage(
        &self,
        lease: &Lease<'_>,
        plan: Option<Result<Arc<Plan>>>,
        enqueue_next: BoxFuture<'_, Result<()>>,
    ) -> Result<()> {
        let (chain, status) = (lease.token.chain, self.get_status_reader());
        if lease.get_record().crash_count >= MAX_CHAIN_CRASHES {
            let cause = lease.previous.get_last_error();
            let reason = format!("{chain} crashed {MAX_CHAIN_CRASHES} consecutive times with no progress: {cause}");
            return lease.release_without_saving(lease.create_halt_continuation(reason)).await;
        }
        let Some(plan) = plan.transpose()? else { return aggregator::run_aggregator(lease, &self.kinds, status).await };
        worker::check_timeouts(&plan, lease.time_budget - compute_shutdown_reserve(lease.time_budget))?;
        match chain {
            ChainId::Intake => {
                intake::run_intake(lease, &plan, &*self.input_reader, self.get_history_source().storage).await
            }
            ChainId::Matcher => Box::pin(history::run_matcher(lease, &plan, self.get_history_source())).await,
            _ => worker::run_chunk(lease, &plan, status, enqueue_next).await,
        }
    }

    async fn enqueue_continuation(&self, run_id: RunId, entry: &ChainEntry) -> Result<()> {
        match entry.record.outcome {
            Some(_) => self.apply_run_transitions(run_id).await,
            None => self.enqueue_chain(run_id, entry, entry.record.wake_at).await,
        }
    }
}
