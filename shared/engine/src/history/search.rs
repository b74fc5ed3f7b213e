//! Finds a run's rows by their key or cells.

use std::collections::BTreeMap;
use std::sync::Arc;

use paceline_job::strip_seals;
use serde::Serialize;
use serde_json::value::RawValue;

use super::prior_run::load_unpaged_results;
use crate::model::{Comparison, RequestRecord, Result, RowResult, RowStatus, RunId, RunRecord};
use crate::plan::{Kinds, OutputSchema};
use crate::storage::{ResultReader, ResultRow, SegmentReader, Storage};

/// The field names are those of `search --json`.
#[derive(Debug, Serialize)]
pub struct SearchHit {
    pub run: RunId,
    pub job: String,
    pub row: u64,
    pub key: Option<String>,
    pub status: RowStatus,
    pub input: Box<RawValue>,
    pub steps: Vec<StepOutcome>,
}

#[derive(Debug, Serialize)]
pub struct StepOutcome {
    pub step: String,
    /// `ok`, `reused`, `changed_not_sent`, `failed` or `in_doubt`.
    pub outcome: &'static str,
    /// These two are unknown for a request that was not sent, or that format 1 recorded.
    pub attempts: Option<u32>,
    pub sent: Option<jiff::Timestamp>,
    pub error: Option<String>,
}

/// Calls `show_hit` for each row whose key or one of whose cells contains `text`, in any letter case.
pub(crate) async fn search_run(
    storage: &Storage,
    kinds: &Kinds,
    run: &RunRecord,
    text: &str,
    mut show_hit: impl FnMut(SearchHit),
) -> Result<()> {
    let schema = OutputSchema::compile_from_job(&storage.load_job(run).await?, &run.vars, kinds)?;
    let (segments, globals) = (SegmentReader::open(storage, run).await?, run.build_globals(&Arc::default()));
    let mut unpaged: BTreeMap<u64, RowResult> = load_unpaged_results(storage, run).await?.into_iter().collect();
    let (mut results, text) = (ResultReader::new(&segments, 0, run.rerun_index), text.to_lowercase());
    while !results.is_exhausted() {
        for ResultRow { row_index, row, result } in results.read_batch().await? {
            let (row, mut cells) = (row.transform_json(strip_seals), Vec::new());
            let key = schema.render_key(&globals, row_index + 1, &row).unwrap_or_default();
            row.collect_table_cells(&segments.columns, &mut cells);
            let mut texts = cells.into_iter().map(|cell| cell.as_text()).chain(key.as_deref().map(Into::into));
            if !texts.any(|cell| cell.to_lowercase().contains(&text)) {
                continue;
            }
            let (result, mut json) = (unpaged.remove(&row_index).or(result), Vec::new());
            row.write_json(&mut json);
            show_hit(SearchHit {
                run: run.id,
                job: run.job_name.clone(),
                row: row_index + 1,
                key,
                status: result.as_ref().map_or(RowStatus::Pending, |result| result.status),
                input: serde_json::from_slice(&json).unwrap_or_default(),
                steps: result.map_or_default(|result| list_step_outcomes(&schema, &result)),
            });
        }
    }
    Ok(())
}

fn list_step_outcomes(schema: &OutputSchema, result: &RowResult) -> Vec<StepOutcome> {
    let build_outcome = |step_index: u16, outcome, record: Option<RequestRecord>, error| {
        let record = record.filter(|record| record.sent_at != Default::default());
        let (attempts, sent) = record.map(|record| (record.attempt_count, record.sent_at.to_jiff())).unzip();
        StepOutcome { step: schema.get_step_name(step_index).to_string(), outcome, attempts, sent, error }
    };
    let sent_indexes = result.outputs.iter().map(|(index, _)| *index).filter(|index| schema.may_have_effect(*index));
    let completed = sent_indexes.map(|step_index| {
        let inherited = result.lineage.as_ref().and_then(|lineage| lineage.find_step(step_index.into()));
        let outcome = match inherited.map(|step| step.comparison) {
            None => "ok",
            Some(Some(Comparison::ChangedNotSent)) => "changed_not_sent",
            Some(_) => "reused",
        };
        let record = result.requests.iter().find(|record| record.step_index == step_index).copied();
        build_outcome(step_index, outcome, record, None)
    });
    let failed = result.failure.iter().map(|failure| {
        let attempt_count = failure.tasks.iter().map(|task| task.failed_attempt_count.max(1)).sum();
        let record = RequestRecord { attempt_count, ..RequestRecord::from_tasks(failure.step_index, &failure.tasks) };
        let outcome = if failure.is_in_doubt() { "in_doubt" } else { "failed" };
        build_outcome(failure.step_index, outcome, Some(record), Some(failure.detail.message.clone()))
    });
    completed.chain(failed).collect()
}
