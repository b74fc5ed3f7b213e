//! The transient data of the open rows, and the order in which they may run. Rows that share a key run one at a time.

use std::collections::hash_map::Entry;
use std::collections::{HashMap, VecDeque};
use std::sync::Arc;

use bytes::Bytes;
use paceline_job::{Globals, Row, Scope, Value, json, strip_seals};

use crate::model::{Output, RowContext, RowId, RowState, TaskId};
use crate::plan::Plan;

struct ActiveRow {
    row: Row,
    key: Result<Option<String>, String>,
    size: usize,
    /// Cached, with the index of the step that it was built for.
    scope: Option<(usize, Scope)>,
    /// The spilled outputs that the current step reads.
    loaded_outputs: Vec<(u16, Bytes)>,
    for_each_items: Option<Vec<Value>>,
    /// The current step's tasks that have neither succeeded nor failed.
    incomplete_task_count: usize,
    /// The size of the current step's `for_each` outputs that are inline and not being spilled.
    unspilled_bytes: usize,
    is_spilling: bool,
}

pub(super) struct RowTable<'a> {
    plan: &'a Plan,
    globals: Arc<Globals>,
    active_rows: HashMap<RowId, ActiveRow, foldhash::fast::FixedState>,
    active_bytes: usize,
    runnable: VecDeque<RowId>,
    /// The keys in use, each with the rows that wait for it.
    key_waiters: HashMap<String, VecDeque<RowId>>,
}

impl<'a> RowTable<'a> {
    pub fn new(plan: &'a Plan, globals: Arc<Globals>) -> Self {
        let (active_rows, key_waiters) = (HashMap::default(), HashMap::new());
        Self { plan, globals, active_rows, active_bytes: 0, runnable: VecDeque::new(), key_waiters }
    }

    pub fn get_globals(&self) -> &Arc<Globals> {
        &self.globals
    }

    pub fn get_active_count(&self) -> usize {
        self.active_rows.len()
    }

    pub fn get_active_bytes(&self) -> usize {
        self.active_bytes
    }

    /// Starts tracking an open row, and makes it runnable unless an earlier row has its key.
    pub fn activate_row(&mut self, row_id: RowId, row: &Row, state: &RowState) {
        let key =
            row_id.get_row_number().map_or(Ok(None), |number| self.plan.schema.render_key(&self.globals, number, row));
        match key.clone().unwrap_or_default().map(|key| self.key_waiters.entry(key)) {
            Some(Entry::Occupied(mut waiters)) => waiters.get_mut().push_back(row_id),
            Some(Entry::Vacant(entry)) => {
                entry.insert(VecDeque::new());
                self.runnable.push_back(row_id);
            }
            None => self.runnable.push_back(row_id),
        }
        let size = row.get_size() + state.outputs.iter().map(|(_, output)| output.estimate_size()).sum::<usize>();
        self.active_bytes += size;
        let row = row.to_owned_copy().transform_json(|json| self.plan.secrets.restore_json(json));
        let row = ActiveRow {
            row,
            key,
            size,
            scope: None,
            loaded_outputs: Vec::new(),
            for_each_items: None,
            incomplete_task_count: 0,
            unspilled_bytes: 0,
            is_spilling: false,
        };
        self.active_rows.insert(row_id, row);
    }

    /// Stops tracking a closed row, and makes the next row with its key runnable.
    pub fn release_row(&mut self, row_id: RowId) {
        let row = self.active_rows.remove(&row_id).expect("an open row is active");
        self.active_bytes -= row.size;
        if let Some(Entry::Occupied(mut waiters)) = row.key.unwrap_or_default().map(|key| self.key_waiters.entry(key)) {
            match waiters.get_mut().pop_front() {
                Some(next_id) => self.runnable.push_back(next_id),
                None => drop(waiters.remove()),
            }
        }
    }

    pub fn mark_runnable(&mut self, row_id: RowId) {
        self.runnable.push_back(row_id);
    }

    pub fn pop_runnable(&mut self) -> Option<RowId> {
        self.runnable.pop_front()
    }

    pub fn has_runnable_rows(&self) -> bool {
        !self.runnable.is_empty()
    }

    pub fn get_key(&self, row_id: RowId) -> Option<&str> {
        self.active_rows[&row_id].key.as_ref().ok()?.as_deref()
    }

    pub fn find_key_error(&self, row_id: RowId) -> Option<String> {
        self.plan.schema.find_key_error(&self.active_rows[&row_id].key)
    }

    pub fn get_parse_error(&self, row_id: RowId) -> Option<&str> {
        self.active_rows[&row_id].row.get_parse_error()
    }

    pub fn set_step_tasks(&mut self, row_id: RowId, task_count: usize, for_each_items: Option<Vec<Value>>) {
        let row = self.get_row_mut(row_id);
        (row.incomplete_task_count, row.for_each_items) = (task_count, for_each_items);
    }

    pub fn has_incomplete_tasks(&self, row_id: RowId) -> bool {
        self.active_rows[&row_id].incomplete_task_count > 0
    }

    /// The row becomes runnable when its last task completes.
    pub fn count_completed_task(&mut self, row_id: RowId) {
        let row = self.get_row_mut(row_id);
        row.incomplete_task_count -= 1;
        if row.incomplete_task_count == 0 {
            self.runnable.push_back(row_id);
        }
    }

    /// Drops what was cached for the current step, whose output added `output_size` bytes to the row.
    pub fn clear_step_cache(&mut self, row_id: RowId, output_size: usize) {
        self.active_bytes += output_size;
        let row = self.get_row_mut(row_id);
        (row.size, row.scope, row.for_each_items) = (row.size + output_size, None, None);
        (row.loaded_outputs, row.unspilled_bytes) = (Vec::new(), 0);
    }

    /// A spilled output that the step at `step_index` may read, with its own step's index.
    pub fn find_unloaded_output<'s>(
        &self,
        row_id: RowId,
        state: &'s RowState,
        step_index: usize,
    ) -> Option<(u16, &'s Output)> {
        let is_loaded =
            |index: u16| self.active_rows[&row_id].loaded_outputs.iter().any(|(loaded, _)| *loaded == index);
        list_referenced_outputs(self.plan, state, step_index)
            .find(|(index, output)| output.get_inline_json().is_none() && !is_loaded(*index))
    }

    pub fn store_loaded_output(&mut self, row_id: RowId, step_index: u16, json: Bytes) {
        self.get_row_mut(row_id).loaded_outputs.push((step_index, json));
        self.runnable.push_back(row_id);
    }

    /// Counts an inline `for_each` output. Returns true if they exceed `max_bytes` and no spill is in progress.
    pub fn add_output_size_and_begin_spill(&mut self, row_id: RowId, output_size: usize, max_bytes: usize) -> bool {
        let row = self.get_row_mut(row_id);
        row.unspilled_bytes += output_size;
        let must_spill = row.unspilled_bytes > max_bytes && !row.is_spilling;
        if must_spill {
            (row.unspilled_bytes, row.is_spilling) = (0, true);
        }
        must_spill
    }

    pub fn end_spill(&mut self, row_id: RowId) {
        self.get_row_mut(row_id).is_spilling = false;
    }

    /// The scope of the step at `step_index`. It has only the outputs that the step may read.
    pub fn get_scope(&mut self, row_id: RowId, state: &RowState, step_index: usize) -> Scope {
        let (plan, row) = (self.plan, self.active_rows.get_mut(&row_id).expect("an open row is active"));
        match &row.scope {
            Some((cached_index, scope))
                if plan.steps[*cached_index].referenced_steps == plan.steps[step_index].referenced_steps =>
            {
                scope.clone()
            }
            _ => {
                let scope = build_scope(plan, &self.globals, row_id, row, state, step_index);
                row.scope.insert((step_index, scope)).1.clone()
            }
        }
    }

    /// The row's scope, with the task's `item` if the step has a `for_each`.
    pub fn get_task_scope(&mut self, task_id: TaskId, state: &RowState) -> Scope {
        let scope = self.get_scope(task_id.row_id, state, state.step_index.into());
        match &self.active_rows[&task_id.row_id].for_each_items {
            Some(items) => {
                scope.with_variable("item", items.get(task_id.element_index as usize).cloned().unwrap_or_default())
            }
            None => scope,
        }
    }

    fn get_row_mut(&mut self, row_id: RowId) -> &mut ActiveRow {
        self.active_rows.get_mut(&row_id).expect("an open row is active")
    }
}

fn list_referenced_outputs<'s>(
    plan: &Plan,
    state: &'s RowState,
    step_index: usize,
) -> impl Iterator<Item = (u16, &'s Output)> {
    // Templates most often read a recent step.
    let find_output = |index: &u16| state.outputs.iter().rfind(|(output_index, _)| output_index == index);
    plan.steps[step_index].referenced_steps.iter().filter_map(find_output).map(|(index, output)| (*index, output))
}

fn build_scope(
    plan: &Plan,
    globals: &Arc<Globals>,
    row_id: RowId,
    row: &ActiveRow,
    state: &RowState,
    step_index: usize,
) -> Scope {
    let outputs = list_referenced_outputs(plan, state, step_index).filter_map(|(index, output)| {
        let find_loaded = || row.loaded_outputs.iter().find(|(loaded, _)| *loaded == index).map(|(_, json)| json);
        Some((index, plan.secrets.restore_json(output.get_inline_json().or_else(find_loaded)?.clone())))
    });
    let mut data = plan.schema.build_scope(globals, row_id.get_row_number().unwrap_or(0), &row.row, outputs);
    data.extras.extend(match state.context.as_deref() {
        Some(RowContext::Summary { summary, .. }) => Some(("summary", json::read_value(summary))),
        Some(RowContext::KeyedState { outputs, .. }) => {
            Some(("previous", json::read_value(&plan.secrets.restore_json(outputs.clone()))))
        }
        None => plan.job.settings.remember.then(|| ("previous", Value::from(()))),
    });
    if let Some(failure) = &state.failure {
        // Hooks show `error` to people, so it stays masked.
        let error = Value::from_pairs([
            ("step", plan.schema.get_step_name(failure.step_index).clone().into()),
            ("kind", failure.detail.kind.as_str().into()),
            ("message", failure.detail.message.as_str().into()),
            ("in_doubt", state.is_in_doubt().into()),
            (
                "reply",
                failure.detail.output.clone().map_or(Value::from(()), |output| json::read_value(&strip_seals(output))),
            ),
        ]);
        data.extras.push(("error", error));
    }
    data.into()
}
