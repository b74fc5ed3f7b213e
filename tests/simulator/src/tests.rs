use std::time::Duration;

use crate::figures::{create_typical_scenario, estimate_usage, measure_throughput};
use crate::invariants::check_invariants;
use crate::scenario::{ApiBehavior, Faults, OperatorActions, Scenario, StepShape};
use crate::simulation::run_scenario;
use crate::world::WorldState;

#[track_caller]
pub fn run_scenario_and_check_invariants(scenario: &Scenario) -> WorldState {
    let state = run_scenario(scenario);
    assert_eq!(check_invariants(scenario, &state), Ok(()));
    state
}

#[test]
fn invariants_hold_for_the_first_seeds() {
    assert_eq!(crate::simulation::count_failing_seeds(0..200), 0);
}

#[test]
fn invariants_hold_for_seeds_with_rare_interleavings() {
    for seed in [139, 463, 1311, 1350, 3092, 5182, 6520, 8539, 11793, 14882, 19512, 20136, 21935] {
        run_scenario_and_check_invariants(&Scenario::from_core_seed(seed));
    }
}

#[test]
fn quota_holds_when_a_usage_report_fails_during_intake() {
    run_scenario_and_check_invariants(&Scenario::from_seed(16520));
}

#[test]
fn invariants_hold_when_crashes_and_a_cancel_meet_handoffs() {
    for seed in [3578, 4704, 6659] {
        run_scenario_and_check_invariants(&Scenario::from_seed_with_pacing(seed));
    }
}

#[test]
fn cancel_stops_a_chunk_and_the_reading_of_a_source() {
    for page_size in [None, Some(1)] {
        let state = run_scenario_and_check_invariants(&Scenario {
            page_size,
            rates: vec!["5/s"],
            actions: OperatorActions { cancel_at_poll: Some(4), ..OperatorActions::default() },
            ..Scenario::from_row_count(300)
        });
        assert!((1..25).contains(&state.api.arrivals.len()), "{}", state.api.arrivals.len());
    }
}

#[test]
fn rejected_batch_is_bisected_across_invocations() {
    let state = run_scenario_and_check_invariants(&Scenario {
        steps: vec![StepShape { batch_size: Some(8), ..StepShape::default() }],
        rates: vec!["5/min"],
        api: ApiBehavior { bad_row_modulus: Some(8), ..ApiBehavior::default() },
        ..Scenario::from_row_count(8)
    });
    assert_eq!((state.api.arrivals.len(), &state.outcomes[0].summary["failed"]), (7, &1.into()));
}

#[test]
fn a_batch_does_not_wait_for_rows_that_cannot_be_read_yet() {
    let steps = vec![StepShape { batch_size: Some(200), ..StepShape::default() }];
    let state =
        run_scenario_and_check_invariants(&Scenario { steps, segment_rows: 1, ..Scenario::from_row_count(400) });
    let max_interval = state.api.arrivals.windows(2).map(|pair| pair[1].arrived_at - pair[0].arrived_at).max().unwrap();
    assert!(max_interval < Duration::from_secs(2), "{max_interval:?}");
}

#[test]
fn a_seed_replays_exactly() {
    for seed in 0..20 {
        let [first, second] = [(); 2]
            .map(|()| run_scenario(&Scenario::from_seed_with_pacing(seed)))
            .map(|state| format!("{:?} {:?}", state.api.arrivals, state.usage));
        assert!(first == second, "seed {seed}");
    }
}

#[test]
fn poison_row_halts_the_run_and_is_named() {
    let api = ApiBehavior { poison_row: Some(13), latency_millis: 50, ..ApiBehavior::default() };
    let state = run_scenario(&Scenario {
        steps: vec![StepShape { is_idempotent: true, ..StepShape::default() }],
        api,
        ..Scenario::from_row_count(40)
    });
    assert!(state.halt_reasons[0].contains("row 13, at s0"), "{:?}", state.halt_reasons);
    assert!((1..13).all(|row| state.api.effects.iter().any(|effect| effect.call.row_number == row)));
}

#[test]
fn run_resumes_within_three_minutes_of_a_crash() {
    for seed in 0..10 {
        let faults = Faults { crash: 0.001, store_latency_millis: 10, ..Faults::default() };
        let state = run_scenario_and_check_invariants(&Scenario {
            seed,
            rates: vec!["5/s"],
            faults,
            ..Scenario::from_row_count(300)
        });
        let max_interval =
            state.api.arrivals.windows(2).map(|pair| pair[1].arrived_at - pair[0].arrived_at).max().unwrap();
        assert!(max_interval < Duration::from_secs(180), "seed {seed}: {max_interval:?}");
    }
}

#[test]
fn a_crash_at_a_slow_rate_leaves_no_more_in_doubt_than_is_due_in_a_second() {
    for (seed, (rate, max_in_doubt)) in (0..30).zip([("1/s", 1), ("5/s", 5), ("5/min", 1)].into_iter().cycle()) {
        let faults = Faults { crash: 0.004, store_latency_millis: 10, ..Faults::default() };
        let state = run_scenario_and_check_invariants(&Scenario {
            seed,
            rates: vec![rate],
            faults,
            ..Scenario::from_row_count(40)
        });
        assert!(
            state.outcomes[0].summary["in_doubt"].as_u64().unwrap() <= max_in_doubt * state.failed_invocation_count,
            "seed {seed}"
        );
    }
}

#[test]
fn slow_rates_wait_in_the_queue() {
    let state = run_scenario_and_check_invariants(&create_typical_scenario(500, "5/min", 16));
    assert!(state.usage.seconds < 0.05 * state.api.arrivals[499].arrived_at.as_secs_f64(), "{:?}", state.usage);
    assert!(measure_throughput(&state) > 0.95 * 5.0 / 60.0, "{}", measure_throughput(&state));
}

#[test]
fn throughput_is_close_to_the_configured_rate() {
    for (rate, per_second, lanes) in [("100/s", 100.0, 1), ("5/s", 5.0, 1), ("100/10s", 10.0, 1), ("100/s", 100.0, 4)] {
        let state = run_scenario_and_check_invariants(&Scenario {
            lane_count: lanes,
            ..create_typical_scenario(30 * per_second as u64, rate, 16)
        });
        assert!(
            measure_throughput(&state) > if lanes == 1 { 0.975 } else { 0.9 } * per_second,
            "{rate} on {lanes} lanes: {}",
            measure_throughput(&state)
        );
    }
}

#[test]
fn runs_on_one_limit_get_equal_shares() {
    for rate in ["5/s", "100/s", "5/min"] {
        let rows = if rate == "100/s" { 1000 } else { 60 };
        let state =
            run_scenario_and_check_invariants(&Scenario { run_count: 2, ..create_typical_scenario(rows, rate, 16) });
        let first_half = &state.api.arrivals[..rows as usize];
        let share = first_half.iter().filter(|arrival| arrival.calls[0].run_id == first_half[0].calls[0].run_id).count()
            as f64
            / rows as f64;
        assert!((0.38..0.62).contains(&share), "{rate}: {share}");
    }
}

#[test]
fn adaptive_rate_converges_on_a_hidden_limit() {
    let state = run_scenario_and_check_invariants(&Scenario {
        api: ApiBehavior { hidden_limit: Some(100), latency_millis: 50, ..ApiBehavior::default() },
        ..Scenario::from_row_count(5500)
    });
    let throttled = state.api.arrivals.iter().filter(|arrival| arrival.is_throttled).count();
    assert!(
        measure_throughput(&state) >= 85.0 && throttled * 50 < state.api.arrivals.len(),
        "{}/s with {throttled} throttled",
        measure_throughput(&state)
    );
}

#[test]
fn persistent_throttling_halts_the_run() {
    let state = run_scenario(&Scenario {
        api: ApiBehavior { hidden_limit: Some(0), ..ApiBehavior::default() },
        ..Scenario::from_row_count(100)
    });
    assert!(state.halt_reasons[0].contains("throttled"), "{:?}", state.halt_reasons);
}

#[test]
fn outage_that_times_out_leaves_rows_pending() {
    for seed in 0..3 {
        let state = run_scenario_and_check_invariants(&Scenario {
            seed,
            outage_timeout: "10min",
            api: ApiBehavior { outage: Some(1..3000), latency_millis: 50, ..ApiBehavior::default() },
            ..Scenario::from_row_count(600)
        });
        assert!(
            !state.halt_reasons.is_empty() && state.outcomes[0].summary["ok"] == 600,
            "{}",
            state.outcomes[0].summary
        );
    }
}

#[test]
fn lanes_multiply_throughput_against_a_slow_api() {
    let measure_with_lanes = |lanes| {
        measure_throughput(&run_scenario_and_check_invariants(&Scenario {
            lane_count: lanes,
            api: ApiBehavior { latency_millis: 1000, ..ApiBehavior::default() },
            ..Scenario::from_row_count(2000)
        }))
    };
    assert!(measure_with_lanes(4) > 3.5 * measure_with_lanes(1));
}

#[test]
fn the_cost_estimate_is_near_what_the_ports_count() {
    for scenario in [
        create_typical_scenario(20_000, "100/s", 16),
        create_typical_scenario(2000, "5/s", 16),
        create_typical_scenario(30_000, "2000/s", 128),
        create_typical_scenario(100, "5/min", 16),
    ] {
        let ratio = estimate_usage(&scenario).compute_dollars()
            / run_scenario_and_check_invariants(&scenario).usage.compute_dollars();
        assert!((0.7..1.4).contains(&ratio), "{}: {ratio}", scenario.rates[0]);
    }
}
