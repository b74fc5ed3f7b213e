//! The engine's only sources of time, randomness and interruption, so that a simulator can replace them.

use std::hash::{BuildHasher, RandomState};
use std::sync::{Arc, Mutex};
use std::time::{SystemTime, UNIX_EPOCH};

use tokio_util::sync::CancellationToken;

use crate::model::time::{Timestamp, to_nanos};

pub trait Clock: Send + Sync {
    fn get_time(&self) -> Timestamp;
}

pub struct SystemClock;

impl Clock for SystemClock {
    fn get_time(&self) -> Timestamp {
        Timestamp::EPOCH + to_nanos(SystemTime::now().duration_since(UNIX_EPOCH).unwrap_or_default())
    }
}

pub(crate) struct Environment {
    clock: Arc<dyn Clock>,
    rng: Mutex<fastrand::Rng>,
    /// Cancelled to request a graceful stop.
    pub stop_token: CancellationToken,
}

impl Default for Environment {
    fn default() -> Self {
        Self::new(Arc::new(SystemClock), RandomState::new().hash_one(0))
    }
}

impl Environment {
    pub fn new(clock: Arc<dyn Clock>, seed: u64) -> Self {
        Self { clock, rng: Mutex::new(fastrand::Rng::with_seed(seed)), stop_token: CancellationToken::new() }
    }

    pub fn get_time(&self) -> Timestamp {
        self.clock.get_time()
    }

    pub fn generate_random(&self) -> u64 {
        self.rng.lock().expect("the lock is not poisoned").u64(..)
    }
}
