//! Invariants of one run's rows and hooks.

use std::collections::{BTreeMap, BTreeSet};

use serde_json::Value;

use super::continued_rows::check_continued_row;
use super::{CheckResult, get_number, require};
use crate::api::Effect;
use crate::scenario::Scenario;
use crate::world::{RunOutcome, WorldState};

/// By row number, step and element.
type EffectIndex<'a> = BTreeMap<(u64, &'a str, u64), &'a Effect>;

fn is_row_effect(effect: &&&Effect) -> bool {
    effect.call.step.starts_with('s')
}

pub fn check_row_accounting(scenario: &Scenario, RunOutcome { summary, results, .. }: &RunOutcome) -> CheckResult {
    let row_count = get_number(summary, "rows");
    // A run that was cancelled during intake has no rows.
    let is_complete = match summary["state"] == "cancelled" {
        true => [0, scenario.row_count].contains(&row_count),
        false => summary["state"] == "finished" && row_count == scenario.row_count && summary["pending"] == 0,
    };
    require!(is_complete, "the summary is {summary}");
    require!(
        results.iter().map(|line| get_number(line, "row")).eq(1..=row_count),
        "the results are not every row in order"
    );
    for line in results {
        require!(
            line["input"]["id"].as_str() == Some(&line["row"].to_string()),
            "row {} has the input {}",
            line["row"],
            line["input"]
        );
    }
    for status in ["ok", "skipped", "failed", "in_doubt", "pending"] {
        let count = results.iter().filter(|line| line["status"] == status).count() as u64;
        require!(count == get_number(summary, status), "the summary miscounts {status}");
    }
    Ok(())
}

/// `remembered_keys` holds the job and key of each row that has succeeded under `remember`.
pub fn check_results_match_effects(
    scenario: &Scenario,
    state: &WorldState,
    outcome: &RunOutcome,
    effects: &[&Effect],
    remembered_keys: &mut BTreeSet<(String, u64)>,
) -> CheckResult {
    let mut index = EffectIndex::new();
    for effect @ Effect { call, .. } in effects.iter().filter(is_row_effect) {
        require!(
            index.insert((call.row_number, &call.step, call.element), effect).is_none(),
            "{call:?} had its effect twice"
        );
    }
    for line in &outcome.results {
        let row_number = get_number(line, "row");
        let key = (outcome.summary["job"].to_string(), scenario.get_row_key(row_number));
        let is_continued = check_continued_row(scenario, state, outcome, line)?;
        if !is_continued {
            check_row_steps(scenario, line, &index, remembered_keys.contains(&key))?;
        }
        // With no output, `previous` is an empty table, which the job's filter takes for a new key.
        let has_output = line["steps"].as_object().is_some_and(|outputs| !outputs.is_empty());
        remembered_keys.extend((scenario.remember && line["status"] == "ok" && has_output).then_some(key));
        if is_continued {
            continue;
        }
        let api = &scenario.api;
        let is_bad =
            !outcome.accepted_bad_rows && api.bad_row_modulus.is_some_and(|modulus| row_number.is_multiple_of(modulus));
        let is_superseded =
            line["error"]["kind"] == "superseded" && has_later_success(scenario, &outcome.results, row_number);
        let step = scenario.steps.iter().zip(0..).find(|(_, index)| line["error"]["step"] == format!("s{index}"));
        let (is_reconciled, message) =
            (step.is_some_and(|(step, _)| step.has_reconcile), line["error"]["message"].to_string());
        require!(
            line["status"] != "in_doubt"
                || !is_reconciled
                || message.contains("lookup failed")
                || outcome.summary["state"] == "cancelled",
            "row {row_number} is in doubt, and its lookup did not fail: {message}"
        );
        let has_cause =
            is_bad || is_superseded || is_reconciled && line["error"]["kind"] != "Rejected" || api.has_refusals();
        require!(line["status"] != "failed" || has_cause, "row {row_number} failed for no reason: {}", line["error"]);
    }
    Ok(())
}

fn check_row_steps(scenario: &Scenario, line: &Value, index: &EffectIndex<'_>, is_remembered: bool) -> CheckResult {
    let (row_number, status) = (get_number(line, "row"), line["status"].as_str().unwrap_or_default());
    // The status that the row must have, once a step has ended it.
    let (mut expected_status, mut expected_body) = (is_remembered.then_some("skipped"), String::new());
    for (step_index, step) in scenario.steps.iter().enumerate() {
        let (name, element_count) = (format!("s{step_index}"), if step.has_for_each { row_number % 4 } else { 1 });
        let effects: Vec<&Effect> = (0..element_count)
            .filter_map(|element| index.get(&(row_number, name.as_str(), element)).copied())
            .collect();
        let outputs = line["steps"][&name].as_array().cloned().unwrap_or_else(|| vec![line["steps"][&name].clone()]);
        let shown_receipts: Vec<u64> = outputs.iter().filter_map(|output| output["receipt"].as_u64()).collect();
        let receipts: Vec<u64> = effects.iter().map(|effect| effect.receipt as u64).collect();
        require!(
            effects.iter().all(|effect| effect.call.body == expected_body),
            "row {row_number} sent {name} something other than the previous step's output"
        );
        expected_body = receipts.iter().map(u64::to_string).collect::<Vec<_>>().join(",");
        expected_status = expected_status.or(step.is_filtered_out(row_number).then_some("skipped"));
        let continues = step.on_error == Some("continue");
        if expected_status.is_some() || step.is_bypassed(row_number) {
            require!(
                effects.is_empty() && line["steps"][&name].is_null(),
                "row {row_number} is {status}, and must not have run {name}"
            );
        } else if line["error"]["step"] == name.as_str() {
            require!(
                status == "in_doubt" || receipts == shown_receipts,
                "row {row_number} is {status} at {name}, and yet had its effect"
            );
            require!(
                status == "in_doubt" || !continues,
                "row {row_number} is {status} at {name}, whose errors are to be ignored"
            );
            expected_status = Some(if status == "in_doubt" { status } else { "failed" });
        } else if status == "pending" && line["steps"][&name].is_null() {
            require!(
                effects.is_empty() || step.has_for_each,
                "row {row_number} is pending, and yet had its effect at {name}"
            );
            expected_status = Some(status);
        } else {
            let error_count = outputs.iter().filter(|output| continues && output["error"].is_string()).count();
            require!(
                receipts == shown_receipts && (receipts.len() + error_count) as u64 == element_count,
                "row {row_number} passed {name} without its effect"
            );
        }
    }
    require!(
        status == expected_status.unwrap_or("ok") || status == "pending",
        "row {row_number} should be {expected_status:?}: {line}"
    );
    Ok(())
}

pub fn check_key_order(scenario: &Scenario, outcome: &RunOutcome, effects: &[&Effect]) -> CheckResult {
    let mut last_rows = BTreeMap::new();
    for row_number in
        effects.iter().filter(is_row_effect).filter(|_| !outcome.is_rerun).map(|effect| effect.call.row_number)
    {
        let previous = last_rows.insert(scenario.get_row_key(row_number), row_number);
        require!(previous <= Some(row_number), "row {row_number} ran after row {previous:?}, which has its key");
    }
    Ok(())
}

fn has_later_success(scenario: &Scenario, results: &[Value], row_number: u64) -> bool {
    let has_same_key = |line: &Value| scenario.get_row_key(get_number(line, "row")) == scenario.get_row_key(row_number);
    let has_sent_request = |line: &Value| {
        (0..scenario.steps.len())
            .any(|index| ![Value::Null, Value::Array(Vec::new())].contains(&line["steps"][format!("s{index}")]))
    };
    results[row_number as usize..]
        .iter()
        .any(|line| line["status"] == "ok" && has_same_key(line) && has_sent_request(line))
}

/// `retry` does not send a failed row once a later row with its key has succeeded.
pub fn check_superseded_rows(scenario: &Scenario, before: &RunOutcome, after: &RunOutcome) -> CheckResult {
    for (line, row_number) in before.results.iter().zip(1..).filter(|_| after.accepted_bad_rows) {
        let is_superseded = line["status"] == "failed" && has_later_success(scenario, &before.results, row_number);
        let result = &after.results[row_number as usize - 1];
        require!(!is_superseded || result["error"]["kind"] == "superseded", "a superseded row became {result}");
    }
    Ok(())
}

pub fn check_hooks_fire_once(scenario: &Scenario, outcome: &RunOutcome, effects: &[&Effect]) -> CheckResult {
    let (summary, list_effects) =
        (&outcome.summary, |step: &'static str| effects.iter().filter(move |effect| effect.call.step == step));
    let (done_count, status) = (list_effects("done").count(), &summary["done"]["status"]);
    if summary["state"] == "cancelled" {
        require!(
            done_count <= usize::from(summary["pending"] == 0),
            "done had {done_count} effects in a cancelled run"
        );
        return Ok(());
    }
    require!(
        done_count <= 1 && (status == "in_doubt" || (done_count == 1) == (status == "ok")),
        "done had {done_count} effects and is {status}"
    );
    require!(status.is_null() != scenario.has_hooks, "done is {status}");
    if outcome.is_rerun || !scenario.has_hooks {
        return Ok(());
    }
    if let Some(done) = list_effects("done").next() {
        let is_last = effects.iter().all(|effect| effect.applied_at <= done.applied_at || effect.call.step == "halted");
        require!(is_last, "done fired before the last row");
        require!(done.call.body == format!("{} 0", summary["ok"]), "done received the summary {}", done.call.body);
    }
    for step in ["failed", "progress"] {
        let distinct_calls: BTreeSet<_> = list_effects(step).map(|effect| &effect.call).collect();
        require!(distinct_calls.len() == list_effects(step).count(), "a {step} step fired twice");
    }
    let failure_count = get_number(summary, "failed") + get_number(summary, "in_doubt");
    let reported_count = list_effects("failed").count() as u64;
    require!(
        reported_count <= failure_count && reported_count + get_number(summary, "hook_failures") >= failure_count,
        "{reported_count} of {failure_count} failures were reported"
    );
    Ok(())
}
