//! Applies every invariant to a finished simulation.

use std::collections::{BTreeMap, BTreeSet};

use super::{CheckResult, operations, require, rows, system};
use crate::api::Effect;
use crate::scenario::Scenario;
use crate::world::{OperatorEvent, RunOutcome, WorldState};

pub fn check_invariants(scenario: &Scenario, state: &WorldState) -> CheckResult {
    state.violations.iter().chain(&state.api.key_conflicts).next().cloned().map_or(Ok(()), Err)?;
    let latest: BTreeMap<_, &RunOutcome> = state.outcomes.iter().map(|outcome| (outcome.run_id, outcome)).collect();
    let has_given_up = state.events.iter().any(|(.., event)| *event == OperatorEvent::GaveUp);
    let expected_count = scenario.run_count * if scenario.remember { 2 } else { 1 };
    require!(latest.len() == expected_count && !has_given_up, "a run did not finish: {:?}", state.halt_reasons.last());
    let (mut remembered_keys, mut previous_outcomes) = (BTreeSet::new(), BTreeMap::new());
    for outcome in &state.outcomes {
        // The effects of a later rerun are no part of this outcome.
        let is_latest = std::ptr::eq(latest[&outcome.run_id], outcome);
        let is_included = |effect: &&Effect| {
            effect.call.run_id == *outcome.run_id && (is_latest || effect.applied_at <= outcome.ended_at)
        };
        let effects: Vec<&Effect> = state.api.effects.iter().filter(is_included).collect();
        rows::check_row_accounting(scenario, outcome)?;
        rows::check_results_match_effects(scenario, state, outcome, &effects, &mut remembered_keys)?;
        rows::check_key_order(scenario, outcome, &effects)?;
        if let Some(previous) = previous_outcomes.insert(outcome.run_id, outcome) {
            rows::check_superseded_rows(scenario, previous, outcome)?;
        }
        rows::check_hooks_fire_once(scenario, outcome, &effects)?;
        operations::check_operator_events(scenario, state, outcome)?;
    }
    let latest: Vec<&RunOutcome> = latest.into_values().collect();
    operations::check_failure_limits(scenario, state)?;
    system::check_outputs_are_unchanged(state, &latest)?;
    system::check_doubt_is_bounded_and_reported(scenario, state, &latest)?;
    system::check_chains_are_exclusive(scenario, state)?;
    system::check_rates(scenario, state)
}
