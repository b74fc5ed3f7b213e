//! The tasks that wait at one step, in one rate group.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BinaryHeap, VecDeque};

use super::request::{Request, TaskIds};
use crate::model::time::{Nanos, SECOND, Timestamp};
use crate::model::{StepTask, TaskId, TaskState};

/// How long a partial batch, or a suspect request, waits for more tasks.
const BATCH_LINGER: Nanos = 2 * SECOND;

#[derive(Default)]
pub(super) struct TaskQueue {
    /// Tasks that may join any batch.
    ready: VecDeque<TaskId>,
    ready_since: Timestamp,
    /// Requests that must be sent again with the same tasks.
    resends: VecDeque<TaskIds>,
    retries: BinaryHeap<Reverse<(Timestamp, TaskIds)>>,
    /// Batches whose members are being collected again after a restart, by first member.
    regrouping: BTreeMap<TaskId, TaskIds>,
    /// A rendered request that waits for the rate limiter.
    blocked_request: Option<Request>,
    /// Requests that may be the cause of their own errors, each with the time of its last attempt. While the service
    /// fails, other requests go first, so that these cannot be mistaken for an outage.
    suspects: BinaryHeap<Reverse<(Timestamp, TaskIds)>>,
    suspects_since: Timestamp,
    /// Whether the last request succeeded, with no outage.
    is_healthy: bool,
    /// Requests that have a send intent or are in flight.
    outstanding_count: usize,
}

impl TaskQueue {
    /// Files a task that is to be sent or looked up, according to its recorded state.
    pub fn enqueue_task(&mut self, task_id: TaskId, task: &StepTask, max_batch_rows: usize, now: Timestamp) {
        // A batch in doubt must be resent unchanged, and half of a bisected batch must not rejoin the other half.
        let is_fixed = |(_, size): &(TaskId, u16)| {
            task.in_doubt_since.is_some() || task.is_suspect() || usize::from(*size) < max_batch_rows
        };
        let retry_at = if let TaskState::RetryAt(retry_at) = task.state { retry_at } else { Timestamp::EPOCH };
        let task_ids = match (&task.state, task.batch.filter(is_fixed)) {
            (TaskState::Reconciling(lookup), _) => return self.schedule_resend([task_id].into(), Some(lookup.due_at)),
            (_, Some((first_id, size))) => {
                let members = self.regrouping.entry(first_id).or_default();
                members.push(task_id);
                if members.len() < usize::from(size) {
                    return;
                }
                self.regrouping.remove(&first_id).expect("it was just inserted")
            }
            (_, None) if retry_at > now || task.is_suspect() => [task_id].into(),
            (_, None) => {
                self.ready_since = if self.ready.is_empty() { now } else { self.ready_since };
                return self.ready.push_back(task_id);
            }
        };
        match task.is_suspect() && retry_at <= now {
            true => self.add_suspect(task_ids, task.sent_at, now),
            false => self.schedule_resend(task_ids, Some(retry_at)),
        }
    }

    pub fn add_suspect(&mut self, task_ids: TaskIds, sent_at: Timestamp, now: Timestamp) {
        self.suspects_since = if self.suspects.is_empty() { now } else { self.suspects_since };
        self.suspects.push(Reverse((sent_at, task_ids)));
    }

    pub fn set_healthy(&mut self, is_healthy: bool) {
        self.is_healthy = is_healthy;
    }

    /// Whether the next request is a suspect one. `expects_more_tasks` is called only if that decides it.
    pub fn is_suspect_due(&self, now: Timestamp, expects_more_tasks: impl FnOnce() -> bool) -> bool {
        !self.suspects.is_empty()
            && (self.is_healthy
                || self.ready.is_empty() && (now >= self.suspects_since + BATCH_LINGER || !expects_more_tasks()))
    }

    /// The suspect request that has waited longest.
    pub fn pop_suspect(&mut self) -> Option<TaskIds> {
        self.suspects.pop().map(|Reverse((_, task_ids))| task_ids)
    }

    /// Without `retry_at`, the request is due immediately.
    pub fn schedule_resend(&mut self, task_ids: TaskIds, retry_at: Option<Timestamp>) {
        match retry_at {
            Some(retry_at) => self.retries.push(Reverse((retry_at, task_ids))),
            None => self.resends.push_back(task_ids),
        }
    }

    /// Puts a request whose send intent was revoked first in line.
    pub fn requeue_unsent_request(&mut self, task_ids: TaskIds) {
        self.resends.push_front(task_ids);
    }

    pub fn pop_due_resend(&mut self, now: Timestamp) -> Option<TaskIds> {
        while self.get_next_retry_time() <= now {
            self.resends.extend(self.retries.pop().map(|Reverse((_, task_ids))| task_ids));
        }
        self.resends.pop_front()
    }

    pub fn pop_partial_batch(&mut self) -> Option<TaskIds> {
        self.regrouping.pop_first().map(|(_, members)| members)
    }

    /// Sorts the first ready tasks, so that a batch has the same order when it is rebuilt. Returns their count.
    pub fn sort_next_batch_tasks(&mut self, max_count: usize, now: Timestamp) -> usize {
        let count = max_count.min(self.ready.len());
        if count > 1 {
            self.ready.make_contiguous()[..count].sort();
        }
        self.ready_since = now;
        count
    }

    pub fn pop_ready_task(&mut self) -> Option<TaskId> {
        self.ready.pop_front()
    }

    pub fn requeue_ready_task(&mut self, task_id: TaskId) {
        self.ready.push_front(task_id);
    }

    pub fn get_ready_count(&self) -> usize {
        self.ready.len()
    }

    /// When the ready tasks are sent even as a partial batch or, if there are none, when a suspect request is.
    pub fn get_linger_deadline(&self) -> Timestamp {
        match (self.ready.is_empty(), self.suspects.is_empty()) {
            (false, _) => self.ready_since + BATCH_LINGER,
            (true, false) => self.suspects_since + BATCH_LINGER,
            (true, true) => Timestamp::NEVER,
        }
    }

    pub fn get_next_retry_time(&self) -> Timestamp {
        self.retries.peek().map_or(Timestamp::NEVER, |Reverse((retry_at, _))| *retry_at)
    }

    pub fn get_blocked_request(&self) -> Option<&Request> {
        self.blocked_request.as_ref()
    }

    pub fn set_blocked_request(&mut self, request: Request) {
        self.blocked_request = Some(request);
    }

    pub fn take_blocked_request(&mut self) -> Option<Request> {
        self.blocked_request.take()
    }

    pub fn increment_outstanding(&mut self) {
        self.outstanding_count += 1;
    }

    pub fn decrement_outstanding(&mut self) {
        self.outstanding_count -= 1;
    }

    pub fn is_collecting_batch_members(&self) -> bool {
        !self.regrouping.is_empty()
    }

    /// Whether a task needs nothing but a send intent.
    pub fn has_sendable_tasks(&self) -> bool {
        self.blocked_request.is_some()
            || !self.ready.is_empty()
            || !self.resends.is_empty()
            || !self.suspects.is_empty()
    }

    /// Whether a task is sendable or outstanding.
    pub fn is_sending(&self) -> bool {
        self.outstanding_count > 0 || self.has_sendable_tasks()
    }

    pub fn is_empty(&self) -> bool {
        !self.is_sending() && self.retries.is_empty() && self.regrouping.is_empty()
    }
}
