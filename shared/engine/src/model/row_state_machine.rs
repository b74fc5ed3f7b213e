//! A lane's rows, and the events that change them. Execution and recovery apply the same events.

use std::collections::{BTreeMap, HashMap};

use bytes::Bytes;
use serde::{Deserialize, Serialize};
use smallvec::SmallVec;

use super::concurrency::ConcurrencyController;
use super::ids::{RowId, TaskId};
use super::lineage::Comparison;
use super::metrics::RunMetrics;
use super::outcome::ErrorDetail;
use super::output::Output;
use super::row::{RequestRecord, RowContext, RowFailure, RowResult, RowState, RowStatus, StepTask, TaskState};
use super::time::Timestamp;

/// The events of every row have short stored names.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub(crate) enum RowEvent {
    /// With a state if the row is a hook or is reopened by a rerun.
    #[serde(rename = "o")]
    Opened(RowId, Option<Box<RowState>>),
    /// No row before this input index remains to be opened.
    CursorAdvanced(u64),
    #[serde(rename = "x")]
    ContextLoaded(RowId, Box<RowContext>),
    #[serde(rename = "r")]
    OutputRecorded {
        row_id: RowId,
        step_index: u16,
        output: Bytes,
    },
    #[serde(rename = "e")]
    StepEntered {
        row_id: RowId,
        step_index: u16,
        task_count: u32,
    },
    #[serde(rename = "t")]
    TaskUpdated(TaskId, StepTask),
    /// A send intent for the request with `request_hash`, alone or in `batch`.
    #[serde(rename = "i")]
    IntentRecorded {
        task_id: TaskId,
        created_at: Timestamp,
        request_hash: u64,
        batch: Option<(TaskId, u16)>,
    },
    #[serde(rename = "k")]
    TaskSucceeded(TaskId, Output),
    /// Every task has succeeded. With `is_for_each`, the step's output is the array of their outputs.
    #[serde(rename = "s")]
    StepCompleted {
        row_id: RowId,
        is_for_each: bool,
    },
    StepFailed {
        row_id: RowId,
        step_index: u16,
        detail: Box<ErrorDetail>,
    },
    #[serde(rename = "c")]
    Closed(RowId, RowStatus),
    /// The step's requests have been compared with those that an earlier run sent.
    RequestsCompared {
        row_id: RowId,
        step_index: u16,
        comparison: Comparison,
    },
}

#[derive(Debug, Default, Serialize, Deserialize)]
pub(crate) struct RowStateMachine {
    /// The input index of the next row to open.
    pub cursor: u64,
    /// The hasher has a fixed seed, so the order is reproducible.
    pub open_rows: HashMap<RowId, Box<RowState>, foldhash::fast::FixedState>,
    pub last_hook_result: Option<RowResult>,
    /// Results by input index that are only in the log so far. The next snapshot moves them to result pages.
    #[serde(skip)]
    pub closed_rows: Vec<(u64, RowResult)>,
    #[serde(skip)]
    pub closed_bytes: usize,
}

/// The state of a lane that a snapshot stores.
#[derive(Debug, Default, Serialize, Deserialize)]
pub(crate) struct LaneSnapshot {
    pub rows: RowStateMachine,
    pub metrics: RunMetrics,
    /// The end of the pause between chunks.
    pub paused_until: Timestamp,
    /// By step index, so that the next chunk starts at full speed.
    #[serde(default)]
    pub concurrency_controllers: BTreeMap<usize, ConcurrencyController>,
}

impl RowStateMachine {
    pub fn get_task(&self, id: TaskId) -> &StepTask {
        &self.open_rows[&id.row_id].tasks[id.element_index as usize]
    }

    /// The input indexes of the open rows, in no particular order.
    pub fn list_open_indexes(&self) -> impl Iterator<Item = u64> {
        self.open_rows.keys().filter_map(|row_id| row_id.get_input_index())
    }

    pub fn apply_event(&mut self, event: RowEvent) {
        match event {
            RowEvent::Opened(row_id, state) => {
                self.cursor = row_id.get_input_index().map_or(self.cursor, |index| index + 1);
                self.open_rows.insert(row_id, state.unwrap_or_default());
            }
            RowEvent::CursorAdvanced(cursor) => self.cursor = cursor,
            RowEvent::ContextLoaded(row_id, context) => self.get_row_mut(row_id).context = Some(context),
            RowEvent::OutputRecorded { row_id, step_index, output } => {
                record_output(self.get_row_mut(row_id), step_index, Output::Json(output));
            }
            RowEvent::StepEntered { row_id, step_index, task_count } => {
                let row = self.get_row_mut(row_id);
                row.step_index = step_index;
                if let Some(previous) = row.previous_failure.take_if(|previous| previous.step_index == step_index) {
                    row.tasks.extend(previous.tasks);
                }
                row.tasks.resize(task_count as usize, StepTask { generation: row.generation, ..StepTask::default() });
            }
            RowEvent::TaskUpdated(id, task) => *self.get_task_mut(id) = task,
            RowEvent::IntentRecorded { task_id, created_at, request_hash, batch } => {
                let task = self.get_task_mut(task_id);
                task.record_request_hash(request_hash);
                (task.state, task.sent_at, task.batch) = (TaskState::SendIntent(created_at), created_at, batch);
            }
            RowEvent::TaskSucceeded(id, output) => {
                let task = self.get_task_mut(id);
                (task.state, task.in_doubt_since) = (TaskState::Succeeded(output), None);
            }
            RowEvent::StepCompleted { row_id, is_for_each } => {
                let row = self.get_row_mut(row_id);
                row.requests.retain(|record| record.step_index != row.step_index);
                row.lineage.iter_mut().for_each(|lineage| lineage.remove_step(row.step_index));
                row.requests.push(RequestRecord::from_tasks(row.step_index, &row.tasks));
                let mut outputs = std::mem::take(&mut row.tasks).into_iter().map(|task| match task.state {
                    TaskState::Succeeded(output) => output,
                    _ => Output::NULL,
                });
                let output = if is_for_each {
                    Output::from_elements(outputs.collect())
                } else {
                    outputs.next().unwrap_or(Output::NULL)
                };
                record_output(row, row.step_index, output);
            }
            RowEvent::StepFailed { row_id, step_index, detail } => {
                let row = self.get_row_mut(row_id);
                let tasks = row.tasks.drain(..).collect();
                row.failure = Some(Box::new(RowFailure { step_index, detail: *detail, tasks }));
                row.step_index = 0;
            }
            RowEvent::RequestsCompared { row_id, step_index, comparison: Comparison::Outdated } => {
                let row = self.get_row_mut(row_id);
                row.outputs.retain(|(index, _)| *index != step_index);
                row.requests.retain(|record| record.step_index != step_index);
                row.lineage.iter_mut().for_each(|lineage| lineage.remove_step(step_index));
            }
            RowEvent::RequestsCompared { row_id, step_index, comparison } => {
                let steps = self.get_row_mut(row_id).lineage.iter_mut().flat_map(|lineage| &mut lineage.steps);
                steps.filter(|step| step.step_index == step_index).for_each(|step| step.comparison = Some(comparison));
            }
            RowEvent::Closed(row_id, status) => {
                let result = self.open_rows.remove(&row_id).expect("only an open row closes").into_result(status);
                match row_id.get_input_index() {
                    Some(index) => {
                        self.closed_bytes += result.estimate_size();
                        self.closed_rows.push((index, result));
                    }
                    None => self.last_hook_result = Some(result),
                }
            }
        }
    }

    fn get_task_mut(&mut self, id: TaskId) -> &mut StepTask {
        &mut self.get_row_mut(id.row_id).tasks[id.element_index as usize]
    }

    fn get_row_mut(&mut self, row_id: RowId) -> &mut RowState {
        self.open_rows.get_mut(&row_id).expect("a row's events follow its Opened event")
    }
}

fn record_output(row: &mut RowState, step_index: u16, output: Output) {
    // Only a rerun executes a step again.
    if row.generation > 0 || row.failure.is_some() {
        row.outputs.retain(|(index, _)| *index != step_index);
    }
    row.outputs.push((step_index, output));
    (row.step_index, row.tasks) = (step_index + 1, SmallVec::new());
}

#[cfg(test)]
mod tests {
    use super::*;

    fn create_success(row_id: RowId, element_index: u32, output: &'static str) -> RowEvent {
        let task = StepTask {
            state: TaskState::Succeeded(Output::Json(output.into())),
            request_hash: Some(7),
            ..StepTask::default()
        };
        RowEvent::TaskUpdated(TaskId { row_id, element_index }, task)
    }

    #[test]
    fn for_each_outputs_are_joined_in_element_order() {
        let (mut rows, row_id) = (RowStateMachine::default(), RowId::from_input_index(4));
        for event in [
            RowEvent::Opened(row_id, None),
            RowEvent::StepEntered { row_id, step_index: 1, task_count: 2 },
            create_success(row_id, 1, "20"),
            create_success(row_id, 0, "10"),
            RowEvent::StepCompleted { row_id, is_for_each: true },
            RowEvent::Closed(row_id, RowStatus::Ok),
        ] {
            rows.apply_event(event);
        }
        let (index, result) = &rows.closed_rows[0];
        assert_eq!((rows.cursor, *index, &result.outputs[..]), (5, 4, &[(1, Output::Json("[10,20]".into()))][..]));
        std::assert_matches!(
            result.requests[..],
            [RequestRecord { step_index: 1, request_hash: Some(_), attempt_count: 2, .. }]
        );
    }

    #[test]
    fn a_hook_moves_neither_the_cursor_nor_the_results() {
        let (mut rows, row_id) = (RowStateMachine::default(), RowId::from_hook_number(0));
        rows.apply_event(RowEvent::Opened(row_id, None));
        assert_eq!(rows.list_open_indexes().count(), 0);
        rows.apply_event(RowEvent::Closed(row_id, RowStatus::Ok));
        assert_eq!((rows.cursor, rows.closed_rows.len(), rows.last_hook_result.is_some()), (0, 0, true));
    }
}
