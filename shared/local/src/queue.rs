//! An in-process queue, and the loop that stands in for the event source mapping.
//!
//! Messages need no durability: they only trigger invocations, and a new process recreates them from the store.

use std::cmp::Reverse;
use std::collections::BinaryHeap;
use std::sync::Mutex;
use std::time::{Duration, SystemTime};

use async_trait::async_trait;
use futures::StreamExt;
use futures::stream::FuturesUnordered;
use paceline_engine::ports::{PortResult, Queue};
use paceline_engine::{Engine, Message, Result, RunId, RunRecord, Stage};
use tokio_util::sync::CancellationToken;

/// How often a waiting run's record is read, to notice a command from another process.
const POLL_INTERVAL: Duration = Duration::from_millis(250);

/// Ordered by wall-clock time, which advances while a laptop is suspended.
#[derive(Default)]
pub struct LocalQueue(Mutex<BinaryHeap<Reverse<(SystemTime, Stage, String)>>>);

#[async_trait]
impl Queue for LocalQueue {
    async fn send_message(&self, stage: Stage, message: String, delay: Duration) -> PortResult<()> {
        self.0.lock().expect("the lock is not poisoned").push(Reverse((SystemTime::now() + delay, stage, message)));
        Ok(())
    }

    fn get_delay_resolution(&self) -> Duration {
        Duration::from_millis(1)
    }
}

impl LocalQueue {
    /// Takes a message that is due, or else returns the time until the next one is.
    pub fn try_receive(&self) -> Result<(Stage, String), Duration> {
        let mut messages = self.0.lock().expect("the lock is not poisoned");
        match messages
            .peek()
            .map_or(Ok(Duration::MAX), |Reverse((due_at, ..))| due_at.duration_since(SystemTime::now()))
        {
            Ok(delay) => Err(delay),
            Err(_) => messages.pop().map(|Reverse((_, stage, message))| (stage, message)).ok_or(Duration::MAX),
        }
    }

    /// Handles messages until the run is inactive, or `stop_token`, which the engine must share, is cancelled.
    pub async fn process_messages(
        &self,
        engine: &Engine,
        run_id: RunId,
        stop_token: &CancellationToken,
    ) -> Result<RunRecord> {
        let (mut invocations, mut first_error) = (FuturesUnordered::new(), None);
        let mut seen_version = engine.get_run(run_id).await?.version;
        loop {
            let delay = loop {
                match if stop_token.is_cancelled() { Err(POLL_INTERVAL) } else { self.try_receive() } {
                    Ok((_, text)) => invocations.extend(
                        Message::parse(&text)?
                            .map(|message| async move { engine.handle_message(&message, None).await }),
                    ),
                    Err(delay) => break delay.min(POLL_INTERVAL),
                }
            };
            if invocations.is_empty() {
                first_error.take().map_or(Ok(()), Err)?;
                let run = engine.get_run(run_id).await?;
                if !run.is_active() || stop_token.is_cancelled() {
                    return Ok(run);
                }
                if std::mem::replace(&mut seen_version, run.version) != run.version {
                    engine.enqueue_chains(&run).await?;
                    continue;
                }
            }
            tokio::select! {
                Some(result) = invocations.next() => if let Err(error) = result {
                    // The other lanes still record their requests in flight.
                    first_error.get_or_insert(error);
                    stop_token.cancel();
                },
                () = tokio::time::sleep(delay) => {}
            }
        }
    }
}
