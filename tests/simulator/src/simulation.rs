//! Runs scenarios to their end.

use std::ops::Range;
use std::panic::RefUnwindSafe;
use std::sync::Arc;
use std::time::Duration;

use crate::invariants::check_invariants;
use crate::operator::operate_runs;
use crate::platform::Platform;
use crate::scenario::Scenario;
use crate::world::WorldState;

const SIMULATION_TIMEOUT: Duration = Duration::from_hours(30 * 24);
const MAX_REPORTED_FAILURES: usize = 10;

pub fn run_scenario(scenario: &Scenario) -> WorldState {
    simulate_operator(scenario, operate_runs)
}

pub fn simulate_operator(scenario: &Scenario, operate: impl AsyncFnOnce(&Arc<Platform>)) -> WorldState {
    let runtime =
        tokio::runtime::Builder::new_current_thread().enable_time().start_paused(true).build().expect("a runtime");
    runtime.block_on(async {
        let platform = Platform::new(scenario);
        let watchdog = tokio::spawn(platform.clone().schedule_watchdog());
        if tokio::time::timeout(SIMULATION_TIMEOUT, operate(&platform)).await.is_err() {
            platform.world.record_violation("a run never ended".into());
        }
        watchdog.abort();
        // Frozen invocations and delayed messages get time to do damage, and must then be gone.
        tokio::time::sleep(Duration::from_hours(4)).await;
        platform.shut_down();
        platform.world.with_state(std::mem::take)
    })
}

pub fn count_failing_seeds(seeds: Range<u64>) -> usize {
    count_failures(seeds, |seed| {
        let scenario = Scenario::from_seed_with_pacing(seed);
        check_invariants(&scenario, &run_scenario(&scenario))
    })
}

/// Prints each seed that fails.
pub fn count_failures(seeds: Range<u64>, check_seed: impl Fn(u64) -> Result<(), String> + RefUnwindSafe) -> usize {
    let is_failing = |seed: &u64| {
        std::panic::catch_unwind(|| check_seed(*seed))
            .unwrap_or_else(|_| Err("panicked".into()))
            .inspect_err(|violation| println!("seed {seed}: {violation}"))
            .is_err()
    };
    let failure_count = seeds.clone().filter(is_failing).take(MAX_REPORTED_FAILURES).count();
    match failure_count {
        0 => println!("seeds {seeds:?} hold"),
        _ => println!("replay one with: cargo run --release -p paceline-simulator -- [histories] SEED"),
    }
    failure_count
}
