//! A lane's task queues: one for each step and rate group, so that a group that waits blocks no other.

use std::collections::BTreeMap;
use std::ops::{Index, IndexMut};

use slab::Slab;

use super::request::{QueueId, RequestKind};
use super::task_queue::TaskQueue;
use crate::model::TaskId;

pub(super) struct QueueTable {
    queues: Slab<(RequestKind, TaskQueue)>,
    steps: Vec<StepQueues>,
    /// The queues that have no channel yet, each with the name of the group that its rows selected.
    created: Vec<(QueueId, Option<String>)>,
}

#[derive(Default)]
pub(super) struct StepQueues {
    /// For its own requests and for its lookups, if all rows are in one group.
    constant_ids: [Option<QueueId>; 2],
    row_group_ids: BTreeMap<(bool, String), QueueId>,
    /// Tasks in the state `RetriesExhausted`.
    pub deferred: Vec<TaskId>,
    /// Failed attempts since the last success that the circuit breaker does not count, other than rejections.
    pub failed_attempt_count: usize,
    /// If rows select groups: the tasks that wait for something other than their own group.
    pub backlog_count: usize,
}

impl QueueTable {
    pub fn new(step_count: usize) -> Self {
        Self {
            queues: Slab::new(),
            steps: (0..step_count).map(|_| StepQueues::default()).collect(),
            created: Vec::new(),
        }
    }

    pub fn get_or_create_queue(&mut self, kind: RequestKind, row_group: Option<String>) -> QueueId {
        let step = &mut self.steps[kind.step_index];
        let mut create_queue = |row_group: Option<String>| {
            let queue_id = self.queues.insert((kind, TaskQueue::default()));
            self.created.push((queue_id, row_group));
            queue_id
        };
        match row_group {
            None => *step.constant_ids[usize::from(kind.is_lookup)].get_or_insert_with(|| create_queue(None)),
            Some(name) => {
                step.backlog_count += 1;
                let entry = step.row_group_ids.entry((kind.is_lookup, name));
                *entry.or_insert_with_key(|(_, name)| create_queue(Some(name.clone())))
            }
        }
    }

    pub fn pop_created_queue(&mut self) -> Option<(QueueId, Option<String>)> {
        self.created.pop()
    }

    pub fn remove_queue(&mut self, queue_id: QueueId, row_group: &str) {
        let (kind, _) = self.queues.remove(queue_id);
        self.steps[kind.step_index].row_group_ids.remove(&(kind.is_lookup, row_group.to_owned()));
    }

    pub fn get_kind(&self, queue_id: QueueId) -> RequestKind {
        self.queues[queue_id].0
    }

    pub fn get_step_mut(&mut self, step_index: usize) -> &mut StepQueues {
        &mut self.steps[step_index]
    }

    pub fn list_steps(&self) -> &[StepQueues] {
        &self.steps
    }

    pub fn list_queues(&self) -> impl Iterator<Item = &TaskQueue> {
        self.queues.iter().map(|(_, (_, queue))| queue)
    }

    pub fn list_queues_before_step(&self, step_index: usize) -> impl Iterator<Item = &TaskQueue> {
        let steps = self.steps[..step_index].iter();
        let ids = steps.flat_map(|step| step.constant_ids.iter().flatten().chain(step.row_group_ids.values()));
        ids.map(|queue_id| &self[*queue_id])
    }

    /// The step's tasks that only the lane's capacity keeps from being sent.
    pub fn count_backlog(&self, step_index: usize) -> usize {
        let step = &self.steps[step_index];
        step.backlog_count + step.constant_ids[0].map_or(0, |queue_id| self[queue_id].get_ready_count())
    }
}

impl Index<QueueId> for QueueTable {
    type Output = TaskQueue;

    fn index(&self, queue_id: QueueId) -> &TaskQueue {
        &self.queues[queue_id].1
    }
}

impl IndexMut<QueueId> for QueueTable {
    fn index_mut(&mut self, queue_id: QueueId) -> &mut TaskQueue {
        &mut self.queues[queue_id].1
    }
}
