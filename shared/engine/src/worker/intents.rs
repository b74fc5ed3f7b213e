//! Records, revokes and executes the send intent of one request.

use super::channel::Channel;
use super::completion::Completion;
use super::lane::Lane;
use super::request::{Request, RequestKind};
use super::response_spill::{may_spill_responses, spill_batch_response};
use super::responses::seal_outputs;
use crate::model::time::Timestamp;
use crate::model::{RowEvent, TaskState};
use crate::step::Attempt;

/// A lookup has no effect, so it needs no record.
pub(super) fn record_intent(lane: &mut Lane<'_>, channel: &Channel<'_>, request: &mut Request) {
    lane.queues[request.queue_id].increment_outstanding();
    if channel.kind.is_lookup {
        return;
    }
    // A batch of one is recorded too, because it would get another key if it joined other tasks when it is resent.
    let is_batch = channel.executor.effect.max_batch_rows > 1;
    let batch = is_batch.then(|| (request.task_ids[0], request.task_ids.len() as u16));
    // A resend is counted with its intent, so that none goes unreported after a crash.
    lane.wal.get_counters_mut().resent_count += count_tasks_in_doubt(lane, request);
    for (&task_id, &request_hash) in request.task_ids.iter().zip(&request.hashes) {
        lane.append_event(RowEvent::IntentRecorded { task_id, created_at: lane.now, request_hash, batch });
    }
    request.wal_sequence = lane.wal.register_intent();
}

pub(super) fn revoke_intent(lane: &mut Lane<'_>, kind: RequestKind, request: Request) {
    if !kind.is_lookup {
        request.task_ids.iter().for_each(|task_id| lane.update_task(*task_id, TaskState::Ready, |_| {}));
        lane.wal.get_counters_mut().resent_count -= count_tasks_in_doubt(lane, &request);
    }
    lane.queues[request.queue_id].decrement_outstanding();
    lane.queues[request.queue_id].requeue_unsent_request(request.task_ids);
}

/// The request is not sent after `slot_deadline`.
pub(super) fn start_attempt<'a>(
    lane: &mut Lane<'a>,
    channel: &Channel<'a>,
    request: Request,
    slot_deadline: Timestamp,
) {
    let (executor, attempt) = (channel.executor, build_attempt(lane, channel.kind, &request));
    let blobs = (request.task_ids.len() > 1 && may_spill_responses(lane)).then(|| lane.response_blobs.clone());
    lane.start_operation(async move {
        let mut result = executor.execute_attempt(&request.payloads, &attempt, slot_deadline).await;
        if let Some(response) = &mut result.response {
            seal_outputs(response, executor.secrets);
        }
        let blob_id = match blobs {
            Some(blobs) => Box::pin(spill_batch_response(&blobs, &result, request.task_ids.len())).await,
            None => None,
        };
        Completion::Attempt(request, result, blob_id)
    });
}

fn count_tasks_in_doubt(lane: &Lane<'_>, request: &Request) -> i64 {
    request.task_ids.iter().filter(|task_id| lane.get_task(**task_id).in_doubt_since.is_some()).count() as i64
}

/// The key is `RUN-ROW-STEP-GENERATION[-ELEMENT]`. For a batch it is a hash of its members' keys.
fn build_attempt(lane: &Lane<'_>, kind: RequestKind, request: &Request) -> Attempt {
    let (run_id, mut key, mut is_resend) = (lane.lease.run.id, String::with_capacity(40), false);
    if kind.is_lookup {
        // A server that honours keys must not replay the response to an earlier lookup.
        return Attempt { key: format!("{run_id}-r{:016x}", lane.lease.environment.generate_random()), is_resend };
    }
    for task_id in &request.task_ids {
        let task = lane.get_task(*task_id);
        is_resend |= task.in_doubt_since.is_some();
        let row = match task_id.row_id.get_hook_number() {
            Some(hook_number) => ("-h", hook_number),
            None => ("-", task_id.row_id.get_row_number().unwrap_or(0)),
        };
        let parts = [
            row,
            ("-", kind.step_index as u64 + 1),
            ("-", task.generation.into()),
            ("-", task_id.element_index.into()),
        ];
        key.push_str(&run_id);
        for (separator, number) in &parts[..3 + usize::from(task_id.element_index > 0)] {
            key.extend([separator, number.format_into(&mut core::fmt::NumBuffer::new())]);
        }
    }
    if request.task_ids.len() > 1 {
        key = format!("{run_id}-b{}", &blake3::hash(key.as_bytes()).to_hex()[..24]);
    }
    Attempt { key, is_resend }
}
