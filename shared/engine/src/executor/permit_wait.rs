//! How long a request has to wait for its rate limiter and its circuit breaker.

use crate::model::Amount;
use crate::model::time::{Nanos, Timestamp};
use crate::rate_limit::{RateLimiter, Slot};

/// A request, and what must be sent before it.
#[derive(Clone, Copy)]
pub(crate) struct PermitNeed {
    pub ahead: Amount,
    pub amount: Amount,
    /// Hooks and sources are not covered by the circuit breaker.
    pub obeys_breaker: bool,
}

#[derive(Clone, Copy)]
pub(crate) struct PermitWait {
    pub slot: Slot,
    pub renew_at: Timestamp,
}

impl PermitNeed {
    pub fn find_slot(self, limiter: &RateLimiter<'_>, now: Timestamp) -> Slot {
        let slot = limiter.find_slot(self.ahead, self.amount, now);
        self.find_blocked_until(limiter).map_or(slot, |time| Slot::NotBefore(time.max(slot.get_time())))
    }

    pub fn compute_wait(self, limiter: &RateLimiter<'_>, now: Timestamp) -> PermitWait {
        let slot = self.find_slot(limiter, now);
        let renew_at = match self.find_blocked_until(limiter) {
            Some(time) => limiter.get_probe_request_time(time),
            None => limiter.get_renewal_time(slot, self.ahead + self.amount),
        };
        PermitWait { slot, renew_at }
    }

    fn find_blocked_until(self, limiter: &RateLimiter<'_>) -> Option<Timestamp> {
        limiter.breaker.find_blocked_until(self.ahead.requests).filter(|_| self.obeys_breaker)
    }
}

impl PermitWait {
    /// `lead_time` before the slot, or never if the current permit has no slot for the request.
    pub fn get_ready_time(&self, lead_time: Nanos) -> Timestamp {
        match self.slot {
            Slot::At(slot_time) => slot_time - lead_time,
            Slot::NotBefore(_) => Timestamp::NEVER,
        }
    }
}
