//! Lets the next chunk start while this one's requests are still in flight, so that slow responses leave no rate unused.
//!
//! The sender marks those tasks `HandedOff`, releases its lease, and forwards each response through the store. The
//! receiver applies them like its own. A task whose response has not come when the sender's lease would have expired
//! is in doubt, as after a crash.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use futures::future::BoxFuture;
use futures::stream::FuturesUnordered;
use futures::{FutureExt, StreamExt};

use super::completion::{Completion, HandoffPoll};
use super::dispatcher::Dispatcher;
use super::lane::Lane;
use crate::chain::Lease;
use crate::executor::AttemptResult;
use crate::model::time::{MILLISECOND, Nanos, Timestamp, to_duration};
use crate::model::{FencingToken, Result, RowEvent, StepTask, TaskId, TaskState};
use crate::storage::handoff::{self, ForwardedResponse, RecordLocation};

/// How long a response waits for others to be forwarded with, and how often the receiver looks for them.
const FORWARD_INTERVAL: Nanos = 250 * MILLISECOND;

/// Marks every task that has a send intent, all of which must be in flight. Returns them.
pub(super) fn hand_off_tasks(lane: &mut Lane<'_>) -> BTreeSet<TaskId> {
    let task_ids: BTreeSet<TaskId> =
        list_tasks(lane).filter(|(_, task)| task.has_send_intent()).map(|(id, _)| id).collect();
    let (epoch, expires_at) = (lane.lease.token.epoch, lane.lease.get_expiry_time());
    for &task_id in &task_ids {
        let was_in_doubt = lane.get_task(task_id).in_doubt_since.is_some();
        lane.update_task(task_id, TaskState::HandedOff { epoch, expires_at, was_in_doubt }, |task| {
            task.in_doubt_since.get_or_insert(task.sent_at);
        });
    }
    tracing::info!(tasks = task_ids.len(), "handing off");
    lane.wal.get_control_mut().has_handed_off_tasks |= !task_ids.is_empty();
    task_ids
}

/// Forwards the responses for `task_ids` as `operations` complete. Lookups are dropped, and are sent again.
pub(super) async fn forward_responses(
    lease: &Lease<'_>,
    mut operations: FuturesUnordered<BoxFuture<'_, Completion>>,
    mut task_ids: BTreeSet<TaskId>,
) -> Result<()> {
    let (sender, mut receiver) = tokio::sync::mpsc::unbounded_channel();
    let collect_responses = async move {
        while !task_ids.is_empty()
            && let Some(completion) = operations.next().await
        {
            if let Completion::Attempt(request, AttemptResult { response, sent_at }, blob_id) = completion
                && request.task_ids.iter().all(|task_id| task_ids.remove(task_id))
            {
                let (task_ids, received_at) = (request.task_ids.into_vec(), lease.environment.get_time());
                // The receiver is dropped only if forwarding has failed.
                let _ = sender.send(ForwardedResponse { task_ids, response, sent_at, received_at, blob_id });
            }
        }
        Ok(())
    };
    let write_records = async {
        for index in 0.. {
            tokio::time::sleep(to_duration(FORWARD_INTERVAL)).await;
            let mut responses = Vec::new();
            if receiver.recv_many(&mut responses, usize::MAX).await == 0 {
                break;
            }
            while let Err(error) = handoff::write_record(lease.storage, lease.token, index, &responses).await {
                (lease.environment.get_time() < lease.get_work_deadline()).ok_or(error)?;
                tokio::time::sleep(Duration::from_secs(1)).await;
            }
        }
        Ok(())
    };
    futures::try_join!(collect_responses, write_records).map(drop)
}

/// The earlier holders whose responses the lane expects.
pub(super) struct HandoffReceiver {
    /// By epoch.
    senders: BTreeMap<u64, Sender>,
    /// The records of the senders that have no tasks left.
    obsolete_records: Vec<RecordLocation>,
}

struct Sender {
    task_ids: Vec<TaskId>,
    expires_at: Timestamp,
    applied_records: Vec<RecordLocation>,
    /// `NEVER` during a poll.
    poll_at: Timestamp,
}

impl HandoffReceiver {
    pub fn new(lane: &mut Lane<'_>) -> Self {
        let mut senders = BTreeMap::new();
        for (task_id, task) in list_tasks(lane) {
            let TaskState::HandedOff { epoch, expires_at, .. } = task.state else { continue };
            // A holder that crashed has outlasted every sender before it.
            let expires_at = if lane.lease.previous.is_dirty { Timestamp::EPOCH } else { expires_at };
            let sender = Sender { task_ids: Vec::new(), expires_at, applied_records: Vec::new(), poll_at: lane.now };
            senders.entry(epoch).or_insert(sender).task_ids.push(task_id);
        }
        lane.wal.get_control_mut().has_handed_off_tasks = !senders.is_empty();
        Self { senders, obsolete_records: Vec::new() }
    }

    pub fn is_waiting(&self, lane: &Lane<'_>) -> bool {
        !self.senders.is_empty() && lane.now < lane.lease.get_work_deadline()
    }

    /// Starts the polls that are due, and returns when the next one is.
    pub fn poll_senders(&mut self, lane: &Lane<'_>) -> Timestamp {
        for (&epoch, sender) in self.senders.iter_mut().filter(|(_, sender)| sender.poll_at <= lane.now) {
            let (token, started_at) = (FencingToken { epoch, ..lane.lease.token }, lane.now);
            let read = handoff::read_records(lane.lease.storage, token, sender.applied_records.len() as u64);
            lane.start_operation(read.map(move |records| {
                Completion::HandoffPolled(records.map(|records| HandoffPoll { epoch, started_at, records }))
            }));
            sender.poll_at = Timestamp::NEVER;
        }
        self.senders.values().map(|sender| sender.poll_at).min().unwrap_or(Timestamp::NEVER)
    }

    pub fn complete_poll<'a>(
        &mut self,
        lane: &mut Lane<'a>,
        dispatcher: &mut Dispatcher<'a>,
        poll: Result<HandoffPoll>,
    ) -> Result<()> {
        // The next holder reads the records again.
        let HandoffPoll { epoch, started_at, records } = poll.inspect_err(|_| self.senders.clear())?;
        let Some(sender) = self.senders.get_mut(&epoch) else { return Ok(()) };
        sender.poll_at = lane.now + FORWARD_INTERVAL;
        sender.task_ids.retain(|task_id| is_handed_off(lane, *task_id, epoch));
        // A restored row may still be loading an output that its step reads.
        if !sender.task_ids.iter().all(|task_id| lane.rows.has_incomplete_tasks(task_id.row_id)) {
            return Ok(());
        }
        for record in records {
            for forwarded in record.responses {
                if forwarded.task_ids.iter().all(|task_id| is_handed_off(lane, *task_id, epoch)) {
                    forwarded.task_ids.iter().for_each(|task_id| restore_send_intent(lane, *task_id));
                    dispatcher.complete_forwarded_attempt(lane, forwarded);
                }
            }
            sender.applied_records.push(record.location);
        }
        sender.task_ids.retain(|task_id| is_handed_off(lane, *task_id, epoch));
        if started_at > sender.expires_at {
            sender.task_ids.drain(..).for_each(|task_id| put_task_in_doubt(lane, task_id));
        }
        if sender.task_ids.is_empty() {
            self.obsolete_records.append(&mut sender.applied_records);
            self.senders.remove(&epoch);
            lane.wal.get_control_mut().has_handed_off_tasks = !self.senders.is_empty();
        }
        Ok(())
    }

    /// They may be deleted once the lane's state is durable.
    pub fn into_obsolete_records(self) -> Vec<RecordLocation> {
        self.obsolete_records
    }
}

fn list_tasks<'l>(lane: &'l Lane<'_>) -> impl Iterator<Item = (TaskId, &'l StepTask)> {
    let rows = lane.wal.get_rows().open_rows.iter();
    rows.flat_map(|(&row_id, row)| {
        row.tasks.iter().zip(0..).map(move |(task, element_index)| (TaskId { row_id, element_index }, task))
    })
}

fn is_handed_off(lane: &Lane<'_>, task_id: TaskId, sender_epoch: u64) -> bool {
    let row = lane.wal.get_rows().open_rows.get(&task_id.row_id);
    let task = row.and_then(|row| row.tasks.get(task_id.element_index as usize));
    task.is_some_and(|task| matches!(task.state, TaskState::HandedOff { epoch, .. } if epoch == sender_epoch))
}

fn restore_send_intent(lane: &mut Lane<'_>, task_id: TaskId) {
    if let StepTask { state: TaskState::HandedOff { was_in_doubt, .. }, sent_at, .. } = *lane.get_task(task_id) {
        lane.update_task(task_id, TaskState::SendIntent(sent_at), |task| {
            task.in_doubt_since = task.in_doubt_since.filter(|_| was_in_doubt)
        });
    }
}

fn put_task_in_doubt(lane: &mut Lane<'_>, task_id: TaskId) {
    let step_index = lane.get_row_state(task_id.row_id).step_index.into();
    let task = lane.get_task(task_id).build_crashed_task(lane.plan.get_effect(step_index).retry_policy.is_idempotent());
    lane.append_event(RowEvent::TaskUpdated(task_id, lane.reconcile_if_in_doubt(step_index, task)));
    lane.enqueue_task(task_id);
}
