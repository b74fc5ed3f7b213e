//! Rate limits that hold across chunks, lanes, runs and processes.
//!
//! Every chain that sends to a destination shares one item, its [`shared_state`]. About once a second, each chain's
//! [`RateLimiter`] reports its usage and obtains a permit: spans of the [`timeline`] for evenly paced windows, and an
//! allowance from the [`usage_log`] for quotas, bursts and weighted limits. The same exchange keeps the circuit
//! breakers of a run's lanes in agreement ([`shared_health`]).

mod adaptive_rate;
mod breaker_client;
mod limiter;
mod permit;
mod renewal;
mod server_quota;
mod shared_health;
mod shared_state;
mod timeline;
mod usage_log;

pub(crate) use breaker_client::BreakerClient;
pub(crate) use limiter::{RateLimiter, Slot};
pub(crate) use renewal::Renewal;
