//! Renders a step's queued tasks as requests. A task that cannot be rendered fails here.

use super::admission::can_admit_more_rows;
use super::lane::Lane;
use super::reconcile::abandon_lookup;
use super::request::{QueueId, Request, RequestKind, TaskIds};
use super::task_queue::TaskQueue;
use crate::model::time::Timestamp;
use crate::model::{ErrorDetail, Idempotency, StepTask, TaskId, TaskState};
use crate::plan::sanitize_error;
use crate::step::{DynRequest, Weight};

struct PreparedTask {
    payload: DynRequest,
    weight: Weight,
    hash: u64,
}

/// The queue's next request, if one is due.
pub(super) fn build_next_request(lane: &mut Lane<'_>, queue_id: QueueId) -> Option<Request> {
    let kind = lane.queues.get_kind(queue_id);
    loop {
        if let Some(request) = lane.queues[queue_id].take_blocked_request() {
            return Some(request);
        }
        let mut request = Request::new(queue_id);
        match take_fixed_tasks(lane, queue_id, kind.step_index) {
            Some(task_ids) if kind.is_lookup => prepare_lookup(lane, kind, task_ids[0], &mut request),
            Some(mut task_ids) => {
                task_ids.sort();
                for task_id in task_ids {
                    if let Some(prepared) = prepare_task(lane, kind.step_index, task_id) {
                        add_task(&mut request, task_id, prepared);
                    }
                }
                if is_incomplete_batch_in_doubt(lane, kind.step_index, &request) {
                    let message =
                        "it is in doubt, and its batch cannot be sent whole, so it would get another idempotency key";
                    request.task_ids.drain(..).for_each(|task_id| {
                        fail_task(lane, task_id, ErrorDetail::new(ErrorDetail::HELD_KIND, message))
                    });
                }
            }
            None if is_batch_due(lane, queue_id, kind.step_index) => fill_batch(lane, kind.step_index, &mut request),
            None => return None,
        }
        if !request.task_ids.is_empty() {
            return Some(request);
        }
    }
}

/// The tasks of a request that is due and takes no other tasks.
fn take_fixed_tasks(lane: &mut Lane<'_>, queue_id: QueueId, step_index: usize) -> Option<TaskIds> {
    if let Some(task_ids) = lane.queues[queue_id].pop_due_resend(lane.now) {
        Some(task_ids)
    } else if lane.queues[queue_id].is_suspect_due(lane.now, || expects_more_tasks(lane, step_index)) {
        lane.queues[queue_id].pop_suspect()
    } else {
        take_in_doubt_batch_remainder(lane, queue_id, step_index)
    }
}

fn prepare_lookup(lane: &mut Lane<'_>, kind: RequestKind, task_id: TaskId, request: &mut Request) {
    let scope = lane.rows.get_task_scope(task_id, &lane.wal.get_rows().open_rows[&task_id.row_id]);
    match kind.get_effect(lane.plan).prepare_request(&scope) {
        Ok((payload, weight)) => {
            // A limit that has only a `cost` must count lookups too.
            let weight = Weight { cost: weight.cost.max(1), ..weight };
            add_task(request, task_id, PreparedTask { payload, weight, hash: 0 });
        }
        Err(mut detail) => {
            sanitize_error(&mut detail, &lane.plan.secrets);
            abandon_lookup(lane, task_id, &detail.message);
        }
    }
}

fn is_incomplete_batch_in_doubt(lane: &Lane<'_>, step_index: usize, request: &Request) -> bool {
    let needs_original_batch = |task: &StepTask| {
        let is_complete = task.batch.is_none_or(|(_, size)| usize::from(size) == request.task_ids.len());
        task.in_doubt_since.is_some() && !task.is_resend_forced && !is_complete
    };
    lane.plan.get_effect(step_index).retry_policy.idempotency == Idempotency::ByKey
        && request.task_ids.iter().any(|task_id| needs_original_batch(lane.get_task(*task_id)))
}

/// The remainder of a batch in doubt whose other members are complete, once no more members can arrive.
fn take_in_doubt_batch_remainder(lane: &mut Lane<'_>, queue_id: QueueId, step_index: usize) -> Option<TaskIds> {
    // A member may be waiting for its key, behind a row at any step.
    let is_working = |queue: &TaskQueue| queue.is_sending() || queue.get_next_retry_time() < Timestamp::NEVER;
    if !lane.queues[queue_id].is_collecting_batch_members()
        || expects_more_tasks(lane, step_index)
        || lane.queues.list_queues().any(is_working)
    {
        return None;
    }
    lane.fail_all_deferred_tasks();
    if lane.rows.has_runnable_rows() { None } else { lane.queues[queue_id].pop_partial_batch() }
}

fn is_batch_due(lane: &Lane<'_>, queue_id: QueueId, step_index: usize) -> bool {
    let queue = &lane.queues[queue_id];
    queue.get_ready_count() >= lane.plan.get_effect(step_index).max_batch_rows
        || queue.get_ready_count() > 0
            && (lane.now >= queue.get_linger_deadline() || !expects_more_tasks(lane, step_index))
}

fn expects_more_tasks(lane: &Lane<'_>, step_index: usize) -> bool {
    lane.rows.has_runnable_rows()
        || lane.lookup_count > 0
        || can_admit_more_rows(lane)
        || lane
            .queues
            .list_queues_before_step(step_index)
            .any(|queue| queue.is_sending() || queue.is_collecting_batch_members())
}

fn fill_batch(lane: &mut Lane<'_>, step_index: usize, request: &mut Request) {
    let (queue_id, effect) = (request.queue_id, lane.plan.get_effect(step_index));
    let max_count = if lane.chunk.is_serial_mode() { 1 } else { effect.max_batch_rows };
    let mut free_bytes = effect.max_batch_bytes;
    for _ in 0..lane.queues[queue_id].sort_next_batch_tasks(max_count, lane.now) {
        let task_id = lane.queues[queue_id].pop_ready_task().expect("`sort_next_batch_tasks` counted it");
        let Some(prepared @ PreparedTask { weight, .. }) = prepare_task(lane, step_index, task_id) else { continue };
        if weight.bytes > free_bytes || request.amount.cost as u64 + weight.cost > effect.get_max_cost() {
            return lane.queues[queue_id].requeue_ready_task(task_id);
        }
        free_bytes -= weight.bytes;
        add_task(request, task_id, prepared);
    }
}

/// `None` if the task has failed instead.
fn prepare_task(lane: &mut Lane<'_>, step_index: usize, task_id: TaskId) -> Option<PreparedTask> {
    let (effect, state) = (lane.plan.get_effect(step_index), &lane.wal.get_rows().open_rows[&task_id.row_id]);
    let (task, policy) = (&state.tasks[task_id.element_index as usize], &effect.retry_policy);
    let prepared = if task.in_doubt_since.is_some_and(|since| policy.is_key_expired(since, lane.now)) {
        let message = "it has been in doubt for longer than `key_lifetime`, so sending it again could repeat it";
        Err(ErrorDetail::new(ErrorDetail::HELD_KIND, message))
    } else {
        effect.prepare_request(&lane.rows.get_task_scope(task_id, state)).and_then(|(payload, weight)| {
            let hash = effect.step.compute_request_hash(&payload);
            let is_changed = task.in_doubt_since.is_some() && task.request_hash.is_some_and(|earlier| earlier != hash);
            if is_changed && !task.is_resend_forced && policy.idempotency == Idempotency::ByKey {
                let message =
                    "it is in doubt, and its request has changed, so its idempotency key no longer protects it";
                return Err(ErrorDetail::new(ErrorDetail::HELD_KIND, message));
            }
            Ok(PreparedTask { payload, weight, hash })
        })
    };
    prepared.map_err(|detail| fail_task(lane, task_id, detail)).ok()
}

fn fail_task(lane: &mut Lane<'_>, task_id: TaskId, mut detail: ErrorDetail) {
    sanitize_error(&mut detail, &lane.plan.secrets);
    lane.complete_task(task_id, TaskState::Failed(Box::new(detail)), |_| {});
}

fn add_task(request: &mut Request, task_id: TaskId, PreparedTask { payload, weight, hash }: PreparedTask) {
    request.task_ids.push(task_id);
    request.payloads.push(payload);
    request.hashes.push(hash);
    request.amount.cost += weight.cost as i64;
    request.byte_count = request.byte_count.saturating_add(weight.bytes as u32);
}
