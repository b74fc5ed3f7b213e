//! A rendered request: one step task, or a batch of them.

use smallvec::SmallVec;

use crate::model::{Amount, TaskId};
use crate::plan::{EffectStep, Plan};
use crate::step::DynRequest;

/// The tasks of one request, in order.
pub(super) type TaskIds = SmallVec<TaskId, 1>;

/// An index into the lane's queues.
pub(super) type QueueId = usize;

/// Which requests of which step.
#[derive(Debug, Clone, Copy)]
pub(super) struct RequestKind {
    pub step_index: usize,
    /// Whether they are the lookups of the step's `reconcile`.
    pub is_lookup: bool,
}

pub(super) struct Request {
    pub queue_id: QueueId,
    pub task_ids: TaskIds,
    /// One for each of `task_ids`.
    pub payloads: SmallVec<DynRequest, 1>,
    /// One for each of `task_ids`.
    pub hashes: SmallVec<u64, 1>,
    pub amount: Amount,
    pub byte_count: u32,
    /// Its queue's requests in flight when it was sent, itself included.
    pub in_flight_count: u32,
    /// The log record that holds its send intent.
    pub wal_sequence: u64,
}

impl RequestKind {
    pub fn get_effect(self, plan: &Plan) -> &EffectStep {
        let effect = plan.get_effect(self.step_index);
        effect.reconcile.as_ref().filter(|_| self.is_lookup).map_or(effect, |reconcile| &reconcile.lookup)
    }

    /// An index into a list that has two entries for each step.
    pub fn get_index(self) -> usize {
        2 * self.step_index + usize::from(self.is_lookup)
    }
}

impl Request {
    pub fn new(queue_id: QueueId) -> Self {
        Self {
            queue_id,
            task_ids: TaskIds::new(),
            payloads: SmallVec::new(),
            hashes: SmallVec::new(),
            amount: Amount::for_request(0),
            byte_count: 0,
            in_flight_count: 0,
            wal_sequence: 0,
        }
    }
}
