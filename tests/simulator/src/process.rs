//! One execution environment: its clock, and the faults that are injected into it and its port calls.

use std::sync::{Arc, Mutex};
use std::time::Duration;

use paceline_engine::ports::{Clock, PortError, PortResult};
use paceline_engine::time::{MILLISECOND, Nanos, Timestamp, to_nanos};
use tokio::sync::mpsc;
use tokio::time::sleep;

use crate::world::{World, WorldState};

const START_TIME: Timestamp = Timestamp::from_unix_nanos(1_800_000_000_000 * MILLISECOND);

#[derive(Debug)]
pub enum InjectedFault {
    Crash,
    Freeze(Duration),
}

#[derive(Debug, Clone, Copy)]
enum CallResult {
    Throttled,
    ResponseLost,
    AppliedLate,
    Applied,
}

pub struct Process {
    pub world: Arc<World>,
    /// Takes each message that the process sends, with its delay.
    pub enqueue: Arc<dyn Fn(String, Duration) + Send + Sync>,
    /// The id and start time of the current invocation.
    pub invocation: Mutex<(u64, Duration)>,
    pub clock_skew: Nanos,
    /// `None` for the operator, which meets no faults.
    pub fault_sender: Option<mpsc::UnboundedSender<InjectedFault>>,
}

impl Clock for Process {
    fn get_time(&self) -> Timestamp {
        START_TIME + to_nanos(self.world.get_elapsed()) + self.clock_skew
    }
}

impl Process {
    pub fn get_invocation(&self) -> (u64, Duration) {
        *self.invocation.lock().expect("an earlier panic ends the simulation")
    }

    /// A point at which the process may crash or freeze.
    pub async fn maybe_inject_fault(&self) {
        let faults = &self.world.scenario.faults;
        if self.sample_fault(faults.crash) {
            self.inject_crash().await;
        } else if self.sample_fault(faults.freeze) {
            let duration = Duration::from_millis(self.world.with_state(|state| 1 << state.rng.u32(6..19)));
            self.report_fault_to_platform(InjectedFault::Freeze(duration));
            tokio::task::yield_now().await;
        }
    }

    pub async fn inject_crash(&self) {
        self.report_fault_to_platform(InjectedFault::Crash);
        std::future::pending().await
    }

    fn report_fault_to_platform(&self, fault: InjectedFault) {
        self.world.trace_event(|| format!("{:04x} {fault:?}", self.get_invocation().0 as u16));
        // The invocation may already have crashed.
        let _ = self.fault_sender.as_ref().map(|sender| sender.send(fault));
    }

    pub fn sample_fault(&self, probability: f64) -> bool {
        self.fault_sender.is_some() && self.world.sample_probability(probability)
    }

    /// Runs `apply` as a port call, with its latency and every fault that can affect it.
    pub async fn call_port<T: Send + 'static>(
        &self,
        describe: impl FnOnce() -> String,
        apply: impl FnOnce(&mut WorldState) -> T + Send + 'static,
    ) -> PortResult<T> {
        let (world, faults) = (&self.world, &self.world.scenario.faults);
        self.maybe_inject_fault().await;
        let latency = faults.store_latency_millis;
        sleep(Duration::from_millis(world.with_state(|state| state.rng.u64(latency / 2..=latency * 3 / 2)))).await;
        if self.sample_fault(faults.port_outage) {
            world.with_state(|state| {
                state.ports_down_until = world.get_elapsed() + Duration::from_secs(state.rng.u64(1..20))
            });
        }
        let result =
            if self.fault_sender.is_some() && world.with_state(|state| state.ports_down_until) > world.get_elapsed() {
                CallResult::Throttled
            } else if self.sample_fault(faults.port_error) {
                let index = world.with_state(|state| state.rng.u8(0..3));
                [CallResult::Throttled, CallResult::ResponseLost, CallResult::AppliedLate][usize::from(index)]
            } else {
                CallResult::Applied
            };
        world.trace_event(|| format!("{:04x} {} ({result:?})", self.get_invocation().0 as u16, describe()));
        let response = match result {
            CallResult::Throttled => None,
            CallResult::ResponseLost => Some(world.with_state(apply)).and(None),
            CallResult::AppliedLate => {
                let (world, delay) =
                    (world.clone(), Duration::from_millis(world.with_state(|state| state.rng.u64(..3000))));
                tokio::spawn(async move {
                    sleep(delay).await;
                    world.with_state(apply);
                });
                None
            }
            CallResult::Applied => Some(world.with_state(apply)),
        };
        self.maybe_inject_fault().await;
        response.ok_or_else(|| PortError("injected".into()))
    }
}
