//! One invocation of a lane, or of the done or halted steps: recovery, the event loop, and the last snapshot.

use futures::future::BoxFuture;
use paceline_job::{Problem, Section, format_duration, spec};

use super::admission::restore_open_rows;
use super::event_loop::{CHUNK_PAUSE_REASON, EventLoop};
use super::hooks::open_done_or_halt_hook_row;
use super::lane::Lane;
use crate::chain::{Lease, MAX_SLEEP, publish_outputs};
use crate::model::time::{MILLISECOND, Nanos, SECOND, Timestamp, to_duration, to_nanos};
use crate::model::{
    ChainId, ChainOutcome, Continuation, Counters, Result, RowEvent, RunState, StepTask, TaskId, TaskState,
};
use crate::plan::{CompiledStep, Plan};
use crate::status::StatusReader;
use crate::storage::wal::RecoveredLane;
use crate::storage::{RunIndexEntry, SegmentReader};

/// Consecutive crashes with no progress after which a lane halts the run.
pub(crate) const MAX_LANE_CRASHES: u32 = 5;

/// The job's `chunk.time`, followed by the slowest request.
pub(crate) fn compute_max_chunk_duration(plan: &Plan, time_budget: Nanos) -> Nanos {
    let effects = plan.steps.iter().filter_map(CompiledStep::get_effect);
    let effects = effects.flat_map(|effect| effect.reconcile.iter().map(|reconcile| &reconcile.lookup).chain([effect]));
    let max_timeout = effects.map(|effect| effect.get_timeout(time_budget)).max();
    to_nanos(plan.job.settings.chunk.time.0).max(2 * MAX_SLEEP) + max_timeout.unwrap_or(0) + 2 * SECOND
}

/// Refuses a step whose timeout cannot fit in an invocation's `usable_time`.
pub(crate) fn check_timeouts(plan: &Plan, usable_time: Nanos) -> Result<(), Problem> {
    let max_timeout = usable_time - (usable_time / 10).clamp(200 * MILLISECOND, 2 * MAX_SLEEP);
    let is_too_long = |spec: &spec::Step| {
        let lookup_timeout = spec.reconcile.as_ref().and_then(|reconcile| reconcile.timeout);
        spec.timeout.into_iter().chain(lookup_timeout).any(|timeout| to_nanos(timeout.0) > max_timeout)
    };
    let Some(entry) = plan.job.steps.iter().find(|entry| is_too_long(&entry.spec)) else { return Ok(()) };
    let max_timeout = format_duration(to_duration(max_timeout));
    let problem = plan.job.create_problem(entry.span.clone(), "this step's timeout can never fit in an invocation");
    Err(problem.help(format!("lower `timeout` to under {max_timeout}, or raise the stack's FunctionTimeout")))
}

/// `enqueue_next` is awaited only if the lease is released while requests are still in flight.
pub(crate) async fn run_chunk(
    lease: &Lease<'_>,
    plan: &Plan,
    status: StatusReader<'_>,
    enqueue_next: BoxFuture<'_, Result<()>>,
) -> Result<()> {
    let (storage, run) = (lease.storage, &lease.run);
    let open_segments = async {
        match lease.token.chain {
            ChainId::Lane { .. } => SegmentReader::open(storage, run).await.map(Some),
            _ => Ok(None),
        }
    };
    let recovery = RecoveredLane::recover_and_fence(storage, lease.environment, run, lease.token, &lease.previous);
    let (recovered, segments) = futures::try_join!(recovery, open_segments)?;
    let mut lane = Lane::new(lease, plan, segments.as_ref(), recovered);
    let (started_at, initial_counters) = (lane.now, lane.wal.get_counters().clone());
    tracing::Span::current().record("chunk", initial_counters.chunk_count + 1);
    let next = match recover_and_prepare_lane(&mut lane, status).await? {
        Some(next) => Some(next),
        None => EventLoop::new(&mut lane, status, started_at).run_chunk(enqueue_next).await?,
    };
    if let (ChainId::DoneHooks { .. }, Some(Continuation::End(ChainOutcome::Finished))) = (lease.token.chain, &next) {
        // The summary and the report are written again, now with the outcome of the done steps.
        lane.wal.save_snapshot(None, lane.now).await?;
        publish_outputs(lease, status.get_summary_files(run, None).await?.into_files()).await?;
    }
    if next.is_some() {
        lane.wal.save_snapshot(next, lane.now).await?;
    }
    log_chunk_metrics(&initial_counters, lane.wal.get_counters());
    Ok(())
}

fn log_chunk_metrics(before: &Counters, after: &Counters) {
    tracing::info!(
        metric.RowsOk = after.rows.ok - before.rows.ok,
        metric.RowsFailed = after.failure_count - before.failure_count,
        metric.Requests = after.request_count - before.request_count,
        metric.Throttled = after.throttled_count - before.throttled_count,
        "chunk recorded"
    );
}

/// Returns a continuation if the invocation must end without running a chunk.
async fn recover_and_prepare_lane(lane: &mut Lane<'_>, status: StatusReader<'_>) -> Result<Option<Continuation>> {
    let (lease, plan) = (lane.lease, lane.plan);
    let settings = &plan.job.settings;
    if lease.previous.is_dirty {
        lane.wal.save_snapshot(None, lane.now).await?;
    }
    let (crash_count, crash_location) = (lease.get_record().crash_count, describe_crash_location(lane));
    recover_tasks(lane);
    if crash_count >= MAX_LANE_CRASHES {
        let cause = lease.previous.get_last_error();
        let reason = format!("the worker crashed {crash_count} consecutive times on {crash_location}: {cause}");
        return Ok(Some(lease.create_halt_continuation(reason)));
    }
    if !lease.run.list_active_chains().contains(&lease.token.chain) {
        // The run has stopped, and this invocation only records the responses that were handed off.
        lane.chunk.mark_interrupted();
    } else if settings.remember
        && lane.has_input_rows()
        && let Some(wait) = lock_keyed_state_or_wait(lease).await?
    {
        return Ok(Some(wait));
    }
    let remaining_pause = lane.wal.get_chunk_pause_end() - lane.now;
    if remaining_pause > MAX_SLEEP
        && !lane.chunk.is_interrupted()
        && lease.run.tuning.chunk_pause.is_none_or(|pause| remaining_pause <= to_nanos(pause))
    {
        let waiting_for = Some(CHUNK_PAUSE_REASON.into());
        return Ok(Some(Continuation::ContinueAt { wake_at: lane.wal.get_chunk_pause_end(), waiting_for }));
    }
    if (1..=MAX_SLEEP).contains(&remaining_pause) {
        tokio::time::sleep(to_duration(remaining_pause)).await;
    }
    let needs_run_totals = settings.max_failures.is_some()
        || settings.max_tokens_total.is_some()
        || !plan.get_step_range(Section::Progress).is_empty();
    if !lane.has_input_rows() {
        open_done_or_halt_hook_row(lane, status).await?;
    } else if needs_run_totals {
        lane.chunk.set_other_lanes_counters(status.sum_counters(&lease.run, Some(lease.token.chain)).await?);
    }
    restore_open_rows(lane).await?;
    lane.now = lease.environment.get_time();
    lane.chunk.start_timer(lane.now, find_last_paced_start(lease, plan));
    Ok(None)
}

/// When the timeout of a row step with a rate stops fitting in the lease. Going on would leave that rate unused.
fn find_last_paced_start(lease: &Lease<'_>, plan: &Plan) -> Timestamp {
    let effects = plan.steps[plan.get_step_range(Section::Steps)].iter().filter_map(CompiledStep::get_effect);
    let paced = effects.filter(|effect| !plan.rate_groups[effect.group.index].rules.is_empty());
    let max_timeout = paced.map(|effect| effect.get_timeout(lease.time_budget)).max();
    max_timeout.map_or(Timestamp::NEVER, |timeout| lease.get_work_deadline() - timeout)
}

/// Puts the previous holder's unanswered send intents in doubt, and clears a halt that has been resumed.
fn recover_tasks(lane: &mut Lane<'_>) {
    let (control, resume_count) = (lane.wal.get_control_mut(), lane.lease.run.resume_count);
    let is_resumed = control.resume_count < resume_count;
    if is_resumed {
        (control.resume_count, control.halt_reason, control.consecutive_failures) = (resume_count, None, Vec::new());
    }
    control.consecutive_failures.resize(lane.plan.steps.len(), 0);
    let mut events = Vec::new();
    for (&row_id, row) in &lane.wal.get_rows().open_rows {
        for (task, element_index) in row.tasks.iter().zip(0..) {
            let effect = lane.plan.get_effect(row.step_index.into());
            let recovered = match &task.state {
                // The job has been replaced by one without `reconcile`.
                TaskState::Reconciling(lookup) if effect.reconcile.is_none() => {
                    Some(StepTask { state: TaskState::Failed(Box::new(lookup.detail.clone())), ..*task })
                }
                _ => task.build_recovered_task(effect.retry_policy.is_idempotent(), is_resumed),
            };
            let recovered = recovered.map(|task| lane.reconcile_if_in_doubt(row.step_index.into(), task));
            events.extend(recovered.map(|task| RowEvent::TaskUpdated(TaskId { row_id, element_index }, task)));
        }
    }
    events.into_iter().for_each(|event| lane.append_event(event));
}

/// The row that was in flight when the previous holder crashed, or else the chunk.
fn describe_crash_location(lane: &Lane<'_>) -> String {
    let rows = lane.wal.get_rows();
    let in_flight = rows.open_rows.iter().filter(|(_, row)| row.tasks.iter().any(StepTask::has_send_intent));
    if let Some((row_id, row)) = in_flight.min_by_key(|(row_id, _)| **row_id) {
        let step_name = lane.plan.schema.get_step_name(row.step_index);
        return row_id.get_row_number().map_or(step_name.to_string(), |number| format!("row {number}, at {step_name}"));
    }
    let first_index =
        rows.list_open_indexes().min().unwrap_or(rows.cursor.max(lane.prefetcher.get_next_unread_index()));
    format!("chunk {}, which starts at row {}", lane.wal.get_counters().chunk_count + 1, first_index + 1)
}

/// Runs of a job execute one at a time, or two could both treat a key as new. Returns the wait if another is running.
async fn lock_keyed_state_or_wait(lease: &Lease<'_>) -> Result<Option<Continuation>> {
    let (run, identity) = (&lease.run, ["memory", &lease.run.job_name]);
    let owner = RunIndexEntry::claim_identity_or_get_owner(lease.storage, &identity, run.id, |owner| {
        owner.get_state() == RunState::Running
    });
    let describe_wait = |owner_id| format!("run {owner_id}, which shares its memory, to end or be paused");
    Ok(owner.await?.map(|owner_id| lease.wait_for_run(describe_wait(owner_id))))
}
