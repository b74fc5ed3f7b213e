//! Stands in for SQS, Lambda and the watchdog's schedule: delivers messages and runs invocations.

use std::sync::{Arc, Mutex};
use std::time::Duration;

use futures::FutureExt;
use futures::future::BoxFuture;
use paceline_engine::ports::{CommandFormatter, OperatorCommand};
use paceline_engine::time::MILLISECOND;
use paceline_engine::{Engine, Error, Message, Ports};
use tokio::sync::mpsc;
use tokio::time::sleep;

use crate::process::{InjectedFault, Process};
use crate::scenario::Scenario;
use crate::steps::register_kinds;
use crate::world::World;

/// As in the stack's template.
const VISIBILITY_MARGIN: Duration = Duration::from_secs(30);
const MAX_RECEIVE_COUNT: u32 = 5;
const WATCHDOG_INTERVAL: Duration = Duration::from_secs(60);

pub struct Platform {
    pub world: Arc<World>,
    warm_environments: Mutex<Vec<Environment>>,
}

/// Serves further invocations unless one crashes in it.
struct Environment {
    process: Arc<Process>,
    engine: Arc<Engine>,
    faults: mpsc::UnboundedReceiver<InjectedFault>,
}

struct DebugCommands;

impl CommandFormatter for DebugCommands {
    fn format_command(&self, command: OperatorCommand<'_>) -> String {
        format!("{command:?}")
    }
}

impl Platform {
    pub fn new(scenario: &Scenario) -> Arc<Self> {
        Arc::new(Self { world: Arc::new(World::new(scenario)), warm_environments: Mutex::default() })
    }

    /// Drops the environments, which refer back to the platform.
    pub fn shut_down(&self) {
        self.warm_environments.lock().expect("an earlier panic ends the simulation").clear();
    }

    pub fn create_operator_engine(self: &Arc<Self>) -> Engine {
        self.start_process(None).1
    }

    fn start_process(
        self: &Arc<Self>,
        fault_sender: Option<mpsc::UnboundedSender<InjectedFault>>,
    ) -> (Arc<Process>, Engine) {
        let (platform, max_skew) = (self.clone(), self.world.scenario.faults.clock_skew_millis * MILLISECOND);
        let (seed, clock_skew) =
            self.world.with_state(|state| (state.rng.u64(..), state.rng.i64(-max_skew..=max_skew)));
        let enqueue = Arc::new(move |text, delay| drop(tokio::spawn(platform.clone().deliver_message(text, delay))));
        let process = Arc::new(Process {
            world: self.world.clone(),
            enqueue,
            invocation: Mutex::default(),
            clock_skew,
            fault_sender,
        });
        let ports = Ports {
            store: process.clone(),
            queue: process.clone(),
            blobs: process.clone(),
            secret_store: process.clone(),
        };
        let engine = Engine::new(ports, process.clone(), register_kinds(&process), Arc::new(DebugCommands));
        (process.clone(), engine.with_simulated_sources(process, seed))
    }

    /// Runs `work` as an invocation. `None` if that crashed or timed out.
    pub async fn run_invocation<F: Future>(self: &Arc<Self>, work: impl FnOnce(Arc<Engine>) -> F) -> Option<F::Output> {
        let warm = self.warm_environments.lock().expect("an earlier panic ends the simulation").pop();
        let Environment { process, engine, mut faults } = warm.unwrap_or_else(|| {
            let (fault_sender, faults) = mpsc::unbounded_channel();
            let (process, engine) = self.start_process(Some(fault_sender));
            Environment { process, engine: Arc::new(engine), faults }
        });
        let (world, started_at) = (&self.world, self.world.get_elapsed());
        *process.invocation.lock().expect("an earlier panic ends the simulation") =
            (world.with_state(|state| state.rng.u64(..)), started_at);
        let (mut work, mut deadline) = (Box::pin(work(engine.clone())), Box::pin(sleep(world.scenario.time_budget)));
        let mut was_frozen = false;
        let output = loop {
            tokio::select! {
                biased;
                Some(fault) = faults.recv() => match fault {
                    InjectedFault::Crash => break None,
                    InjectedFault::Freeze(duration) => {
                        was_frozen = true;
                        sleep(duration).await;
                    }
                },
                // A frozen invocation continues past its deadline, which tests the fencing.
                () = &mut deadline, if !was_frozen => {
                    world.with_state(|state| state.timeout_count += 1);
                    break None;
                }
                output = &mut work => break Some(output),
            }
        };
        world.with_state(|state| {
            state.usage.seconds += (world.get_elapsed() - started_at).as_secs_f64();
            state.failed_invocation_count += u64::from(output.is_none() || was_frozen);
        });
        if output.is_some() && faults.is_empty() {
            self.warm_environments.lock().expect("an earlier panic ends the simulation").push(Environment {
                process,
                engine,
                faults,
            });
        }
        output
    }

    /// The message may be lost, delayed past others, or duplicated.
    fn deliver_message(self: Arc<Self>, text: String, delay: Duration) -> BoxFuture<'static, ()> {
        let delivery = async move {
            let world = &self.world;
            if world.sample_probability(world.scenario.faults.message) {
                let (kind, extra_delay) =
                    world.with_state(|state| (state.rng.u8(..3), Duration::from_millis(1 << state.rng.u32(..18))));
                match kind {
                    0 => return,
                    1 => sleep(extra_delay).await,
                    _ => drop(tokio::spawn(self.clone().deliver_message(text.clone(), delay + extra_delay))),
                }
            }
            world.with_state(|state| {
                state.queued_count += 1;
                state.max_queued_count = state.max_queued_count.max(state.queued_count);
            });
            sleep(delay + Duration::from_millis(20)).await;
            let message = Message::parse(&text).expect("the message is valid").expect("the message is Paceline's");
            for _ in 0..MAX_RECEIVE_COUNT {
                let (platform, message) = (self.clone(), message.clone());
                let visibility_timeout = sleep(world.scenario.time_budget + VISIBILITY_MARGIN);
                let invocation = tokio::spawn(async move { platform.handle_message(message).await });
                tokio::select! {
                    biased;
                    Ok(true) = invocation => break,
                    () = visibility_timeout => {}
                }
            }
            world.with_state(|state| state.queued_count -= 1);
        };
        delivery.boxed()
    }

    /// Returns whether the message may be deleted.
    async fn handle_message(self: &Arc<Self>, message: Message) -> bool {
        let time_budget = self.world.scenario.time_budget;
        let work = |engine: Arc<Engine>| async move { engine.handle_message(&message, Some(time_budget)).await };
        let result = std::panic::AssertUnwindSafe(self.run_invocation(work)).catch_unwind().await;
        match &result {
            Err(_) => self.world.record_violation("an invocation panicked".into()),
            Ok(Some(Err(Error::Port(_)))) => self.world.with_state(|state| state.failed_invocation_count += 1),
            Ok(Some(Err(error))) => self.world.record_violation(format!("an invocation failed: {error}")),
            Ok(_) => {}
        }
        matches!(result, Ok(Some(Ok(()))))
    }

    pub async fn schedule_watchdog(self: Arc<Self>) {
        loop {
            sleep(WATCHDOG_INTERVAL).await;
            // Until a fault has occurred, the chains must progress without the watchdog.
            if self.world.scenario.faults.message > 0.0
                || self.world.with_state(|state| state.failed_invocation_count) > 0
            {
                let platform = self.clone();
                tokio::spawn(async move {
                    platform.run_invocation(|engine| async move { engine.run_watchdog().await }).await
                });
            }
        }
    }
}
