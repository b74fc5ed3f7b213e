//! Reads the pages of a job's `[source]`, under the rate limits and retry policy of any step.

use std::borrow::Cow;
use std::ops::ControlFlow;

use bytes::Bytes;
use indexmap::IndexSet;
use paceline_job::{Problem, Scope, Section, Value, json};
use serde::Deserialize;
use serde_json::value::RawValue;

use super::segment_writer::SegmentWriter;
use crate::chain::{Lease, MAX_SLEEP, RUN_POLL_INTERVAL};
use crate::executor::{AttemptResult, PermitNeed, StepExecutor};
use crate::model::time::{Nanos, Timestamp, to_duration, to_nanos};
use crate::model::{
    Amount, Cause, ChainOutcome, Continuation, FailedAttempt, FailureAction, PaginationState, Result, ServiceState,
    StepRole, compute_probe_interval,
};
use crate::plan::Plan;
use crate::ports::{RowBatch, SEGMENT_BYTES, SEGMENT_ROWS};
use crate::rate_limit::RateLimiter;
use crate::step::{Attempt, Failure, Outcome};
use crate::storage::keys::compute_short_hash;

#[derive(Deserialize)]
struct SourcePage<'a> {
    #[serde(borrow)]
    rows: Vec<&'a RawValue>,
    next: Option<&'a RawValue>,
}

struct Paginator<'w, 'a> {
    writer: &'w mut SegmentWriter<'a>,
    executor: StepExecutor<'w>,
    limiter: RateLimiter<'w>,
    job_text: &'w str,
    outage_timeout: Nanos,
    /// The rows that do not fill a segment yet.
    batch: RowBatch,
    columns: IndexSet<String>,
}

pub(super) async fn read_source(
    lease: &Lease<'_>,
    plan: &Plan,
    writer: &mut SegmentWriter<'_>,
) -> Result<Continuation> {
    let effect = plan.get_effect(plan.get_step_range(Section::Source).start);
    let group = &plan.rate_groups[effect.group.index];
    let mut paginator = Paginator {
        executor: StepExecutor { lease, effect, secrets: &plan.secrets },
        limiter: RateLimiter::new(lease.storage, lease.environment, lease.token, &group.name, &group.rules),
        batch: RowBatch { position: writer.manifest.position.clone(), ..RowBatch::default() },
        columns: IndexSet::new(),
        job_text: &plan.job.text,
        outage_timeout: to_nanos(plan.job.settings.outage_timeout.0),
        writer,
    };
    let started =
        lease.run.history.last_run.map_or(Value::from(()), |(_, started_at)| started_at.to_jiff().to_string().into());
    let scope = Scope::from_globals(lease.run.build_globals(&plan.secrets));
    let next = paginator.read_pages(scope.with_variable("last_run", Value::from_pairs([("started", started)]))).await;
    let returns_at = if let Ok(Continuation::ContinueAt { wake_at, .. }) = next { Some(wake_at) } else { None };
    paginator.limiter.release_permit(returns_at).await?;
    let next = next?;
    paginator.flush_row_batch().await?;
    Ok(next)
}

impl Paginator<'_, '_> {
    async fn read_pages(&mut self, run_scope: Scope) -> Result<Continuation> {
        let StepExecutor { lease, effect, secrets } = self.executor;
        let mut poll_run_at = lease.environment.get_time() + RUN_POLL_INTERVAL;
        loop {
            if lease.environment.get_time() >= poll_run_at {
                if lease.has_run_changed().await {
                    return Ok(Continuation::IMMEDIATE);
                }
                poll_run_at = lease.environment.get_time() + RUN_POLL_INTERVAL;
            }
            let page_count = self.get_pagination_state_mut().page_count;
            let position =
                json::read_value(&secrets.restore_json(self.batch.position.clone().unwrap_or_default().into()));
            let scope = run_scope.with_variable("pages", page_count.into()).with_variable("position", position);
            let prepared = effect.prepare_request(&scope);
            let (request, weight) = prepared.map_err(|detail| self.create_problem(&secrets.mask(&detail.message)))?;
            let amount = Amount::for_request(weight.cost);
            let slot_deadline = match self.wait_for_slot(amount).await? {
                ControlFlow::Continue(slot_deadline) => slot_deadline,
                ControlFlow::Break(next) => return Ok(next),
            };
            let attempt = Attempt { key: format!("{}-page-{page_count}", lease.run.id), is_resend: false };
            let AttemptResult { response, sent_at } =
                self.executor.execute_attempt(&[request], &attempt, slot_deadline).await;
            self.limiter.record_response(response.as_ref(), amount, sent_at, lease.environment.get_time());
            match response.map(|response| response.outcome) {
                Some(Outcome::Landed(page)) => {
                    self.append_page(&page).await?;
                    if self.batch.position.is_none() {
                        return Ok(Continuation::End(ChainOutcome::Finished));
                    }
                }
                Some(Outcome::Failed(failure)) => {
                    if let Some(next) = self.handle_failure(&failure)? {
                        return Ok(next);
                    }
                }
                Some(Outcome::Throttled(_) | Outcome::Each(_)) | None => {}
            }
        }
    }

    /// `None` if the request is to be retried.
    fn handle_failure(&mut self, failure: &Failure) -> Result<Option<Continuation>> {
        let (lease, attempt_count) =
            (self.executor.lease, std::mem::take(&mut self.get_pagination_state_mut().failed_attempt_count) + 1);
        let attempt = FailedAttempt {
            cause: failure.cause,
            is_retryable: failure.retry,
            attempt_count,
            task_count: 1,
            has_doubt: false,
            service: ServiceState::Unmonitored,
        };
        let decision =
            self.executor.apply_retry_policy(attempt, failure.wait, StepRole::Source, lease.environment.get_time());
        if let Some(retry_at) = decision.retry_at.or_else(|| self.schedule_probe(failure)) {
            let state = self.get_pagination_state_mut();
            (state.failed_attempt_count, state.retry_at) = (attempt_count, retry_at);
            return Ok(None);
        }
        let problem = self.create_problem(&failure.detail.message);
        match decision.action {
            FailureAction::Halt => Ok(Some(lease.create_halt_continuation(problem.message))),
            _ => Err(problem.into()),
        }
    }

    /// When to request a page again whose attempts are exhausted, if an outage may be the cause and has not timed out.
    fn schedule_probe(&mut self, failure: &Failure) -> Option<Timestamp> {
        let (now, timeout) = (self.executor.lease.environment.get_time(), self.outage_timeout);
        let state = self.get_pagination_state_mut();
        let has_answered =
            state.page_count > 0 || state.outage_started_at.is_some() || failure.cause != Cause::Unreachable;
        let started_at = state.outage_started_at.take().unwrap_or(now);
        if !failure.may_indicate_outage() || !has_answered || now >= started_at + timeout {
            return None;
        }
        state.outage_started_at = Some(started_at);
        Some((now + compute_probe_interval(now - started_at, false)).min(started_at + timeout))
    }

    /// Continues with the slot's deadline, or breaks if the request cannot be sent in this invocation.
    async fn wait_for_slot(&mut self, amount: Amount) -> Result<ControlFlow<Continuation, Timestamp>> {
        let lease = self.executor.lease;
        loop {
            let (now, retry_at) = (lease.environment.get_time(), self.get_pagination_state_mut().retry_at);
            let wait =
                PermitNeed { ahead: Amount::ZERO, amount, obeys_breaker: false }.compute_wait(&self.limiter, now);
            let (slot_time, ready_at) = (wait.slot.get_time(), wait.get_ready_time(0).max(retry_at));
            if self.limiter.is_persistently_throttled() {
                return Ok(ControlFlow::Break(lease.create_halt_continuation("the source throttles every request")));
            } else if lease.should_stop() || !self.executor.does_timeout_fit_in_lease(now) {
                return Ok(ControlFlow::Break(Continuation::IMMEDIATE));
            } else if wait.renew_at <= now && retry_at <= now + MAX_SLEEP {
                let renewal = self.limiter.start_renewal(Amount::ZERO, amount, false).await;
                self.limiter.complete_renewal(renewal, lease.environment.get_time())?;
            } else if slot_time.max(retry_at) > now + MAX_SLEEP {
                let reason = match self.get_pagination_state_mut().outage_started_at {
                    _ if slot_time >= retry_at => self.limiter.describe_wait_reason(now),
                    Some(_) => "the next probe of an outage at the source".into(),
                    None => "a retry".into(),
                };
                let next = Continuation::ContinueAt { wake_at: slot_time.max(retry_at), waiting_for: Some(reason) };
                return Ok(ControlFlow::Break(next));
            } else if ready_at <= now {
                return Ok(ControlFlow::Continue(self.limiter.consume_slot(slot_time, amount, now)));
            } else {
                tokio::time::sleep(to_duration(ready_at.min(wait.renew_at) - now)).await;
            }
        }
    }

    async fn append_page(&mut self, json: &Bytes) -> Result<()> {
        let page: SourcePage<'_> =
            serde_json::from_slice(json).map_err(|error| self.create_problem(&error.to_string()))?;
        let (page_hash, next_position) =
            (compute_short_hash(page.rows.iter().map(|row| row.get())), page.next.map(RawValue::get));
        if !page.rows.is_empty() && page_hash == self.get_pagination_state_mut().last_page_hash {
            let problem = self.create_problem("repeated page: it has the same rows as the one before");
            return Err(problem.help("check that the API reads the paging parameter").into());
        }
        if next_position.is_some_and(|position| {
            !self.get_pagination_state_mut().visited_position_hashes.insert(compute_short_hash([position]))
        }) {
            let problem = self.create_problem("repeated cursor: it leads back to an earlier page");
            return Err(problem.help("check the expression for the next page").into());
        }
        page.rows.iter().for_each(|row| self.append_row(json.slice_ref(row.get().as_bytes())));
        let state = self.get_pagination_state_mut();
        (state.page_count, state.last_page_hash, state.failed_attempt_count) = (state.page_count + 1, page_hash, 0);
        state.outage_started_at = None;
        let sealed_position =
            next_position.map(|position| self.executor.secrets.seal_json(json.slice_ref(position.as_bytes())));
        self.batch.position = sealed_position.map(|position| String::from_utf8_lossy(&position).into_owned());
        if self.batch.rows.row_count >= SEGMENT_ROWS || self.batch.rows.bytes.len() >= SEGMENT_BYTES {
            self.flush_row_batch().await?;
        }
        Ok(())
    }

    /// A value that is not an object becomes the column `value`.
    fn append_row(&mut self, row: Bytes) {
        let row = if row.starts_with(b"{") { row } else { [b"{\"value\":", &row[..], b"}"].concat().into() };
        // The page was parsed as JSON, so this cannot fail.
        let _ = json::for_each_field(&row, |name: Cow<'_, str>, _| {
            if !self.columns.contains(name.as_ref()) {
                self.columns.insert(name.into_owned());
            }
        });
        self.batch.rows.push_object(&self.executor.secrets.seal_json(row));
    }

    async fn flush_row_batch(&mut self) -> Result<()> {
        let (rows, position) = (std::mem::take(&mut self.batch.rows), self.batch.position.clone());
        // The job file is stored anyway, and its columns must be found under their names.
        let (secrets, job_text) = (self.executor.secrets, self.job_text);
        let mask_name = |name: String| if job_text.contains(&name) { name } else { secrets.mask(&name).into_owned() };
        let columns = self.columns.drain(..).map(mask_name).collect();
        self.writer.append_batch(RowBatch { rows, columns, position, ..RowBatch::default() }).await
    }

    fn get_pagination_state_mut(&mut self) -> &mut PaginationState {
        &mut self.writer.manifest.pagination
    }

    fn create_problem(&self, message: &str) -> Problem {
        Problem::new(format!("page {} of the source: {message}", self.writer.manifest.pagination.page_count + 1))
    }
}
