//! What a row leaves for its key under `remember`.

use std::borrow::Cow;

use indexmap::IndexMap;
use paceline_job::json;

use super::output_schema::OutputSchema;
use crate::model::{RowContext, RowResult, RowStatus};
use crate::storage::keyed_state::KeyedStateUpdate;

/// The state that a successful row leaves for its key: its outputs, and the older outputs of the steps that it skipped.
pub(crate) fn compute_keyed_state_update(schema: &OutputSchema, result: &RowResult) -> Option<KeyedStateUpdate> {
    let (RowStatus::Ok, Some(RowContext::KeyedState { key, version, outputs })) =
        (result.status, result.context.as_deref())
    else {
        return None;
    };
    let mut by_step: IndexMap<Cow<'_, str>, &[u8]> = IndexMap::new();
    // This fails only for null, which has no fields.
    let _ = json::for_each_field(outputs, |step_name, output| {
        by_step.insert(step_name, output.as_bytes());
    });
    for (step_index, output) in &result.outputs {
        let step_name = Cow::from(&**schema.get_step_name(*step_index));
        // Only a row from before the job had `remember` has a spilled output.
        match output.get_inline_json() {
            Some(json) => by_step.insert(step_name, json),
            None => by_step.shift_remove(&step_name),
        };
    }
    let mut merged = vec![b'{'];
    for (step_name, output) in by_step {
        json::write_key(&mut merged, &step_name);
        merged.extend_from_slice(output);
    }
    merged.push(b'}');
    Some(KeyedStateUpdate { key: key.clone(), version: version + 1, outputs: merged.into() })
}
