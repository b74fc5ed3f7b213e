//! The components that hold one lane's state, and the operations that update several of them together.

use futures::FutureExt;
use futures::future::BoxFuture;
use futures::stream::FuturesUnordered;
use paceline_job::spec::DEFAULT_CONCURRENCY;
use paceline_job::{Row, Section};

use super::chunk::{Chunk, StopReason};
use super::completion::Completion;
use super::keyed_state_cache::KeyedStateCache;
use super::prefetcher::{LanePartition, RowPrefetcher};
use super::queue_table::QueueTable;
use super::request::{QueueId, RequestKind};
use super::row_table::RowTable;
use super::wal_writer::WalWriter;
use crate::chain::Lease;
use crate::executor::StepExecutor;
use crate::model::time::Timestamp;
use crate::model::{
    ChainId, Reconciliation, RerunKind, RowEvent, RowId, RowResult, RowState, StepTask, TaskId, TaskState, reopen_row,
};
use crate::plan::Plan;
use crate::storage::wal::RecoveredLane;
use crate::storage::{ResponseBlobs, SegmentReader};

pub(super) struct Lane<'a> {
    pub lease: &'a Lease<'a>,
    pub plan: &'a Plan,
    /// Read once for each iteration of the event loop.
    pub now: Timestamp,
    pub wal: WalWriter<'a>,
    pub rows: RowTable<'a>,
    pub prefetcher: RowPrefetcher<'a>,
    pub queues: QueueTable,
    pub keyed_state: KeyedStateCache,
    pub response_blobs: ResponseBlobs<'a>,
    /// Rows that wait for their keyed state or for a spilled output.
    pub lookup_count: usize,
    pub chunk: Chunk<'a>,
    /// Only the event loop polls these, so none outlives the invocation.
    pub operations: FuturesUnordered<BoxFuture<'a, Completion>>,
}

impl<'a> Lane<'a> {
    /// `segments` is `None` for the done and halted chains.
    pub fn new(
        lease: &'a Lease<'a>,
        plan: &'a Plan,
        segments: Option<&'a SegmentReader<'a>>,
        recovered: RecoveredLane,
    ) -> Self {
        let prefetcher = match (lease.token.chain, segments) {
            (ChainId::Lane { lane_index, .. }, Some(segments)) => {
                let partition = LanePartition { run: &lease.run, plan, segments, lane_index };
                RowPrefetcher::new(partition, recovered.snapshot.rows.cursor)
            }
            _ => RowPrefetcher::default(),
        };
        Self {
            lease,
            plan,
            now: lease.environment.get_time(),
            wal: WalWriter::new(lease, plan, segments, recovered),
            rows: RowTable::new(plan, lease.run.build_globals(&plan.secrets)),
            prefetcher,
            queues: QueueTable::new(plan.steps.len()),
            keyed_state: KeyedStateCache::default(),
            response_blobs: ResponseBlobs::new(lease.storage, lease.run.id),
            lookup_count: 0,
            chunk: Chunk::new(&plan.job.settings, lease.get_work_deadline(), lease.get_record().crash_count >= 2),
            operations: FuturesUnordered::new(),
        }
    }

    /// The job's `concurrency`, or its default for steps with no rate.
    pub fn get_base_concurrency(&self) -> usize {
        self.plan.job.settings.concurrency.map_or(DEFAULT_CONCURRENCY, |stated| stated.get().into())
    }

    pub fn get_executor(&self, kind: RequestKind) -> StepExecutor<'a> {
        StepExecutor { lease: self.lease, effect: kind.get_effect(self.plan), secrets: &self.plan.secrets }
    }

    pub fn get_row_state(&self, row_id: RowId) -> &RowState {
        &self.wal.get_rows().open_rows[&row_id]
    }

    pub fn get_task(&self, task_id: TaskId) -> &StepTask {
        self.wal.get_rows().get_task(task_id)
    }

    pub fn has_input_rows(&self) -> bool {
        matches!(self.lease.token.chain, ChainId::Lane { .. })
    }

    pub fn find_stop_reason(&self) -> Option<StopReason> {
        self.chunk.find_stop_reason(self.wal.get_counters(), self.wal.get_control(), self.now)
    }

    /// Whether the row steps may start anything.
    pub fn may_start_rows(&self) -> bool {
        self.find_stop_reason().is_none()
    }

    pub fn start_operation(&self, operation: impl Future<Output = Completion> + Send + 'a) {
        self.operations.push(operation.boxed());
    }

    pub fn append_event(&mut self, event: RowEvent) {
        self.wal.append_event(event, self.now);
    }

    /// Opens a row with `state`, or as a new row, and starts tracking it.
    pub fn open_row(&mut self, row_id: RowId, row: &Row, state: Option<RowState>) {
        self.append_event(RowEvent::Opened(row_id, state.map(Box::new)));
        self.activate_row(row_id, row);
    }

    pub fn activate_row(&mut self, row_id: RowId, row: &Row) {
        self.rows.activate_row(row_id, row, &self.wal.get_rows().open_rows[&row_id]);
    }

    /// The state in which this rerun reopens a closed row. Its failed steps run again, as do done steps with `rerun`.
    pub fn build_rerun_state(&self, result: RowResult, kind: Option<&RerunKind>) -> RowState {
        let steps = &self.plan.job.steps;
        reopen_row(&self.lease.run, kind, result, |index| {
            steps[index].section == Section::Failed || steps[index].spec.rerun
        })
    }

    /// Records the task with `state`, after `update` has changed its other fields.
    pub fn update_task(&mut self, task_id: TaskId, state: TaskState, update: impl FnOnce(&mut StepTask)) {
        let mut task = StepTask { state, ..*self.get_task(task_id) };
        update(&mut task);
        self.append_event(RowEvent::TaskUpdated(task_id, task));
    }

    /// Like [`Self::update_task`], and files the task according to `state`. A failure in doubt is reconciled instead, if the step can do that.
    pub fn complete_task(&mut self, task_id: TaskId, state: TaskState, update: impl FnOnce(&mut StepTask)) {
        let mut task = StepTask { state, ..*self.get_task(task_id) };
        update(&mut task);
        let task = self.reconcile_if_in_doubt(self.get_row_state(task_id.row_id).step_index.into(), task);
        self.append_event(RowEvent::TaskUpdated(task_id, task));
        self.enqueue_task(task_id);
    }

    pub fn reconcile_if_in_doubt(&self, step_index: usize, task: StepTask) -> StepTask {
        match (&self.plan.get_effect(step_index).reconcile, task.state) {
            (Some(reconcile), TaskState::Failed(detail)) if task.in_doubt_since.is_some() => {
                let lookup =
                    Reconciliation { due_at: self.now + reconcile.delay, failed_attempt_count: 0, detail: *detail };
                StepTask { state: TaskState::Reconciling(Box::new(lookup)), ..task }
            }
            (_, state) => StepTask { state, ..task },
        }
    }

    /// Files a task according to its recorded state.
    pub fn enqueue_task(&mut self, task_id: TaskId) {
        let row = &self.wal.get_rows().open_rows[&task_id.row_id];
        let (step_index, task) = (usize::from(row.step_index), &row.tasks[task_id.element_index as usize]);
        let kind = match task.state {
            TaskState::Succeeded(_) | TaskState::Failed(_) => return self.rows.count_completed_task(task_id.row_id),
            TaskState::RetriesExhausted(_) => return self.queues.get_step_mut(step_index).deferred.push(task_id),
            TaskState::HandedOff { .. } => return,
            TaskState::Reconciling(_) => RequestKind { step_index, is_lookup: true },
            TaskState::Ready | TaskState::RetryAt(_) | TaskState::SendIntent(_) => {
                RequestKind { step_index, is_lookup: false }
            }
        };
        let row_group = render_row_group(self.plan, &mut self.rows, kind, task_id, row);
        let queue_id = self.queues.get_or_create_queue(kind, row_group);
        self.queues[queue_id].enqueue_task(task_id, task, kind.get_effect(self.plan).max_batch_rows, self.now);
    }

    /// The queue for the requests of a task's current step.
    pub fn get_or_create_task_queue(&mut self, task_id: TaskId) -> QueueId {
        let row = &self.wal.get_rows().open_rows[&task_id.row_id];
        let kind = RequestKind { step_index: row.step_index.into(), is_lookup: false };
        self.queues.get_or_create_queue(kind, render_row_group(self.plan, &mut self.rows, kind, task_id, row))
    }

    /// Fails the step's tasks in `RetriesExhausted`, once an outage is ruled out or cannot be shown any more.
    ///
    /// With `has_recovered`, those whose attempts a short outage may have used up are sent once more instead.
    pub fn resolve_deferred_tasks(&mut self, step_index: usize, has_recovered: bool) {
        for task_id in std::mem::take(&mut self.queues.get_step_mut(step_index).deferred) {
            let (task, policy) = (self.get_task(task_id), &self.plan.get_effect(step_index).retry_policy);
            let TaskState::RetriesExhausted(detail) = task.state.clone() else { continue };
            let has_attempt_left = task.has_service_error && task.failed_attempt_count + 1 == policy.max_attempts;
            let state = if has_recovered && has_attempt_left {
                TaskState::RetryAt(self.now)
            } else {
                TaskState::Failed(detail)
            };
            self.complete_task(task_id, state, |_| {});
        }
    }

    pub fn fail_all_deferred_tasks(&mut self) {
        (0..self.plan.steps.len()).for_each(|step_index| self.resolve_deferred_tasks(step_index, false));
    }

    pub fn record_progress(&mut self) {
        let starts_chunk = self.chunk.mark_progress() && self.has_input_rows();
        let counters = self.wal.get_counters_mut();
        counters.progress_count += 1;
        counters.chunk_count += u64::from(starts_chunk);
    }

    /// The first reason is kept.
    pub fn halt_run(&mut self, reason: String) {
        self.wal.get_control_mut().halt_reason.get_or_insert(reason);
    }
}

/// `None` if all rows are in one group. A task whose group cannot be rendered fails when its request is.
fn render_row_group(
    plan: &Plan,
    rows: &mut RowTable<'_>,
    kind: RequestKind,
    task_id: TaskId,
    row: &RowState,
) -> Option<String> {
    let effect = Some(kind.get_effect(plan)).filter(|effect| plan.has_row_groups(effect))?;
    Some(effect.render_group_name(&rows.get_task_scope(task_id, row)).unwrap_or_default())
}
