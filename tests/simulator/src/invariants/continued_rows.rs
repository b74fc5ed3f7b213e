//! Under `remember`, a key's first row continues its last row of the previous run, if that failed or is in doubt.

use serde_json::Value;

use super::{CheckResult, get_number, require};
use crate::scenario::Scenario;
use crate::world::{RunOutcome, WorldState};

/// The previous run's outcome and its unfinished last row with the key of `line`.
pub fn find_unfinished_predecessor<'s>(
    scenario: &Scenario,
    state: &'s WorldState,
    outcome: &RunOutcome,
    line: &Value,
) -> Option<(&'s RunOutcome, &'s Value)> {
    let first = state.outcomes.iter().find(|other| other.summary["job"] == outcome.summary["job"])?;
    if !scenario.remember || first.run_id == outcome.run_id {
        return None;
    }
    let last = first.results.iter().rfind(|earlier| earlier["key"] == line["key"])?;
    (last["status"] == "failed" || last["status"] == "in_doubt").then_some((first, last))
}

/// Returns whether `line` continues an earlier row or is held behind one, so that its own effects do not explain it.
pub fn check_continued_row(
    scenario: &Scenario,
    state: &WorldState,
    outcome: &RunOutcome,
    line: &Value,
) -> Result<bool, String> {
    let Some((earlier_outcome, earlier_line)) = find_unfinished_predecessor(scenario, state, outcome, line) else {
        return Ok(false);
    };
    let list_effects = |outcome: &RunOutcome, line: &Value| {
        let effects = state.api.effects.iter().filter(|effect| effect.call.step.starts_with('s'));
        effects
            .filter(|effect| effect.call.run_id == *outcome.run_id && effect.call.row_number == get_number(line, "row"))
            .collect::<Vec<_>>()
    };
    let (effects, earlier_effects) = (list_effects(outcome, line), list_effects(earlier_outcome, earlier_line));
    let is_first = outcome.results.iter().find(|other| other["key"] == line["key"]) == Some(line);
    let check = || -> CheckResult {
        require!(is_first || line["error"]["kind"] != "held" || effects.is_empty(), "a held row had an effect: {line}");
        // The simulated lookup finds only the effects of its own run.
        let has_reconcile = scenario.steps.iter().any(|step| step.has_reconcile);
        for call in effects.iter().map(|effect| &effect.call).filter(|_| is_first && !has_reconcile) {
            let is_repeat = earlier_effects
                .iter()
                .any(|earlier| (&earlier.call.step, earlier.call.element) == (&call.step, call.element));
            require!(!is_repeat, "{call:?} repeats an effect of the row that it continues");
        }
        Ok(())
    };
    let has_inherited = !earlier_effects.is_empty() || earlier_line["status"] == "in_doubt";
    check().map(|()| has_inherited && (is_first || line["error"]["kind"] == "held"))
}
