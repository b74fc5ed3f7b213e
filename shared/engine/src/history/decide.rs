//! Decides what each row with a candidate still needs, and writes its result if that is nothing.

use std::sync::Arc;

use paceline_job::{Globals, Row, Section};

use super::matcher::{MatchStage, Matcher};
use crate::model::{Comparison, Output, RepeatPolicy, Result, RowResult, RowStatus};
use crate::plan::{Plan, RowEvaluator, StepEvaluation};
use crate::step::Computed;
use crate::storage::{PageKind, ResponseBlobs, ResultReader, ResultRow};

const MAX_BUFFERED_BYTES: usize = 4 << 20;

#[derive(Default)]
struct Decision {
    /// The row's result, if no step has anything to send.
    result: Option<RowResult>,
    has_changed_request: bool,
    repeats_effect: bool,
    /// The steps that would send exactly what the earlier row sent.
    identical_steps: Vec<u16>,
}

struct Decider<'a> {
    plan: &'a Plan,
    globals: Arc<Globals>,
    neutral_globals: Arc<Globals>,
    blobs: ResponseBlobs<'a>,
}

/// Decides the rows of one segment.
pub(super) async fn decide_rows(matcher: &mut Matcher<'_>) -> Result<()> {
    let (lease, plan, segments, cursor) = (matcher.lease, matcher.plan, matcher.segments, matcher.state.cursor);
    if cursor == segments.manifest.row_count {
        matcher.state.enter_stage(MatchStage::Finished);
        return Ok(());
    }
    let decider = Decider {
        plan,
        globals: lease.run.build_globals(&plan.secrets),
        neutral_globals: lease.run.build_neutral_globals(&plan.secrets),
        blobs: ResponseBlobs::new(lease.storage, lease.run.id),
    };
    let segment_index = segments.manifest.find_segment_index(cursor);
    let (row_ids, end_index) =
        (segments.read_row_ids(segment_index).await?, segments.manifest.get_row_range(segment_index).end);
    let (mut candidates, mut buffered_bytes) =
        (ResultReader::new(segments, cursor, 0).with_page_kind(PageKind::Candidates), 0);
    while candidates.get_cursor() < end_index {
        for ResultRow { row_index, row, result } in candidates.read_batch().await? {
            let Some(mut candidate) = result else {
                matcher.state.counts.new += 1;
                continue;
            };
            let mut inherits = matcher.inherits_by_identity() || row_ids.contains_key(&row_index);
            // Under `remember`, the worker loads `previous` and writes the keyed state, so it must see every row.
            let decision = if candidate.context.is_some() {
                let decision = decider.decide_row(row_index, &row, &candidate, false).await?;
                candidate.retain_inherited_steps(&decision.identical_steps);
                inherits = matcher.get_policy() == RepeatPolicy::Incremental && !decision.identical_steps.is_empty();
                decision
            } else if plan.job.settings.remember {
                Decision::default()
            } else {
                decider.decide_row(row_index, &row, &candidate, inherits).await?
            };
            let (counts, inherited) = (&mut matcher.state.counts, &mut matcher.state.inherited);
            counts.repeated += u64::from(decision.repeats_effect && !inherits);
            *match &decision {
                _ if candidate.previous_failure.as_ref().is_some_and(|failure| failure.is_in_doubt()) => {
                    &mut counts.in_doubt
                }
                Decision { has_changed_request: true, .. } => &mut counts.changed,
                Decision { result: Some(_), .. } => &mut counts.reused,
                _ => &mut counts.unfinished,
            } += 1;
            let result = match decision.result {
                Some(result) if inherits && !plan.job.settings.remember => result,
                _ if inherits => RowResult { status: RowStatus::Pending, context: None, ..candidate },
                // The row starts from its first step, and replaces the earlier row in the index.
                _ if candidate.status == RowStatus::Pending => {
                    candidate.retain_inherited_steps(&[]);
                    candidate
                }
                _ => continue,
            };
            *match result.status {
                RowStatus::Ok => &mut inherited.ok_count,
                RowStatus::Skipped => &mut inherited.skipped_count,
                _ => &mut inherited.pending_count,
            } += 1;
            if result.status != RowStatus::Pending && inherited.first_pending_index == row_index {
                inherited.first_pending_index += 1;
            }
            buffered_bytes += result.estimate_size();
            matcher.candidates.push((row_index, result));
        }
        if buffered_bytes >= MAX_BUFFERED_BYTES {
            buffered_bytes = 0;
            matcher.flush_buffers().await?;
        }
    }
    matcher.state.cursor = end_index;
    matcher.flush_buffers().await
}

impl Decider<'_> {
    /// Unless the row `inherits` its outputs, a changed request would be sent, and so its output is unknown.
    async fn decide_row(&self, row_index: u64, row: &Row, candidate: &RowResult, inherits: bool) -> Result<Decision> {
        let (plan, mut result, mut decision) = (self.plan, candidate.clone(), Decision::default());
        let context = candidate.context.as_deref();
        let mut actual = RowEvaluator::new(plan, &self.globals, row_index + 1, row, context);
        let mut neutral = plan.uses_run_values.then(|| RowEvaluator::new(plan, &self.neutral_globals, 0, row, context));
        let (mut unknown_steps, mut needs_worker) = (Vec::new(), row.get_parse_error().is_some());
        result.status = RowStatus::Ok;
        for step_index in plan.get_step_range(Section::Steps) {
            let (step, index) = (&plan.steps[step_index], step_index as u16);
            if step.referenced_steps.iter().any(|referenced| unknown_steps.contains(referenced)) {
                unknown_steps.push(index);
                continue;
            }
            let evaluation = actual.evaluate_step(step_index);
            let Some(effect) = step.get_effect() else {
                // A request that needs the output of a failed step cannot be rendered either.
                drop(neutral.as_mut().map(|neutral| neutral.evaluate_step(step_index)));
                match evaluation {
                    Ok(StepEvaluation::Computed(Computed::Skip)) => {
                        result.status = RowStatus::Skipped;
                        break;
                    }
                    Ok(StepEvaluation::Computed(Computed::Output(json))) => {
                        result.outputs.push((index, Output::Json(plan.secrets.seal_json(json))));
                    }
                    Ok(_) => {}
                    Err(_) => needs_worker = true,
                }
                continue;
            };
            let inherited =
                result.lineage.iter_mut().flat_map(|lineage| &mut lineage.steps).find(|step| step.step_index == index);
            let present = match (evaluation, &inherited) {
                (Ok(StepEvaluation::Computed(_)), None) => continue,
                (Ok(StepEvaluation::Computed(_)), Some(_)) => Some(Default::default()),
                (Ok(StepEvaluation::Send { .. }), Some(_)) => {
                    neutral.as_ref().unwrap_or(&actual).compute_fingerprints(step_index, false)
                }
                _ => None,
            };
            let output = candidate.outputs.iter().find(|(output_index, _)| *output_index == index);
            let comparison = inherited.and_then(|inherited| {
                decision.repeats_effect |= !effect.is_repeatable
                    && present.as_ref().is_some_and(|present| inherited.shares_request_with(present));
                inherited.comparison =
                    output.map(|_| inherited.compare_requests(present.as_ref(), effect.is_repeatable));
                inherited.comparison
            });
            let is_sending = present.is_none_or(|present| !present.is_empty());
            decision.has_changed_request |=
                is_sending && comparison.is_some_and(|comparison| comparison != Comparison::Same);
            decision.identical_steps.extend((is_sending && comparison == Some(Comparison::Same)).then_some(index));
            let is_kept =
                comparison == Some(Comparison::Same) || inherits && comparison == Some(Comparison::ChangedNotSent);
            match output.filter(|_| is_kept) {
                Some((_, output)) if plan.steps.iter().any(|later| later.referenced_steps.contains(&index)) => {
                    let json = self.blobs.load_output(output).await?;
                    neutral
                        .iter_mut()
                        .chain([&mut actual])
                        .for_each(|evaluator| evaluator.add_output(step_index, json.clone()));
                }
                Some(_) => {}
                None => unknown_steps.push(index),
            }
        }
        result.outputs.sort_by_key(|(step_index, _)| *step_index);
        decision.result = (!needs_worker && unknown_steps.is_empty()).then_some(result);
        Ok(decision)
    }
}
