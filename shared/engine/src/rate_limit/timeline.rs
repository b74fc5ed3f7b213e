//! Even pacing as a timeline that clients divide among themselves.
//!
//! A request occupies a span as long as the interval that the rate requires. Spans never overlap, so no window can
//! hold too many requests, whichever clients send them.

use serde::{Deserialize, Serialize};

use crate::model::time::{MILLISECOND, MINUTE, Nanos, Timestamp};
use crate::model::{Amount, RateRule};

/// Clients alternate in time slices of about this length, so that none waits long for the others.
const TIME_SLICE: Nanos = 20 * MILLISECOND;
/// Shorter intervals align to a common grid, which avoids fragmentation. Timers for longer ones fire too late for that.
const MAX_ALIGNED_INTERVAL: Nanos = 500 * MILLISECOND;

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub(super) struct Span {
    pub start: Timestamp,
    pub end: Timestamp,
}

/// Sorts `spans` and joins those that overlap or touch.
pub(super) fn merge_spans(spans: &mut Vec<Span>) {
    spans.sort();
    spans.dedup_by(|next, previous| {
        let is_adjacent = next.start <= previous.end;
        previous.end = if is_adjacent { previous.end.max(next.end) } else { previous.end };
        is_adjacent
    });
}

/// The minimum intervals between requests.
#[derive(Debug, Clone, Copy, Default)]
pub(super) struct Spacing {
    pub per_request: Nanos,
    pub per_cost: f64,
    /// How long after its slot a request may still start. It is part of the rules' margin.
    pub tolerance: Nanos,
}

impl Spacing {
    pub fn from_rules(rules: &[RateRule]) -> Self {
        let mut spacing = Self { tolerance: 50 * MILLISECOND, ..Self::default() };
        for rule in rules.iter().filter(|rule| rule.is_evenly_paced()) {
            let interval = rule.get_padded_window() as f64 / rule.limit as f64;
            match rule.is_weighted {
                true => spacing.per_cost = spacing.per_cost.max(interval),
                false => spacing.per_request = spacing.per_request.max(interval.ceil() as Nanos),
            }
        }
        if spacing.compute_length(Amount::for_request(1)) == 0 {
            spacing.tolerance = 250 * MILLISECOND;
        }
        let margins = rules.iter().map(|rule| rule.get_margin() * 2 / 5);
        spacing.tolerance = margins.fold(spacing.tolerance, Nanos::min);
        spacing
    }

    /// The length of the span that `amount` occupies.
    pub fn compute_length(&self, amount: Amount) -> Nanos {
        (amount.requests * self.per_request).max((amount.cost as f64 * self.per_cost).min(MINUTE as f64 * 2.0) as Nanos)
    }
}

/// Allocates one client's share of a timeline that other clients use too.
pub(super) struct SlotAllocator {
    /// The earliest start that the client's share allows.
    pub next_start: Timestamp,
    pub share: f64,
    pub request_length: Nanos,
    pub is_aligned: bool,
}

impl SlotAllocator {
    /// Allocates spans that start from `earliest` to `horizon` and avoid `occupied`, which must be merged.
    /// Also returns where the next span would start.
    pub fn allocate_spans(
        &mut self,
        occupied: &[Span],
        earliest: Timestamp,
        horizon: Timestamp,
    ) -> (Vec<Span>, Timestamp) {
        let slice = if self.is_aligned { TIME_SLICE } else { 5 * TIME_SLICE };
        let (mut allocated, mut start, mut occupied) = (Vec::new(), earliest, occupied.iter().peekable());
        loop {
            start = start.max(self.next_start);
            if self.is_aligned && self.request_length <= MAX_ALIGNED_INTERVAL {
                start = start.round_up(self.request_length);
            }
            if let Some(span) = occupied.next_if(|span| span.start < start + self.request_length) {
                start = start.max(span.end);
                continue;
            }
            if start > horizon {
                return (allocated, start);
            }
            let available = occupied.peek().map_or(slice, |span| slice.min(span.start - start));
            let length = (available / self.request_length).max(1) * self.request_length;
            allocated.push(Span { start, end: start + length });
            // A client that others delayed slightly keeps its share.
            let due_at = self.next_start.max(start - slice.max(length.min(MAX_ALIGNED_INTERVAL)));
            self.next_start = due_at + (length as f64 / self.share) as Nanos;
            start += length;
        }
    }
}

/// The max-min fair share of a client that desires `own_demand`.
pub(super) fn compute_fair_share(own_demand: f64, other_demands: impl Iterator<Item = f64>) -> f64 {
    let mut demands: Vec<f64> = other_demands.chain([own_demand]).collect();
    demands.sort_by(f64::total_cmp);
    let mut remaining = 1.0;
    for (index, demand) in demands.iter().enumerate() {
        let equal_share = remaining / (demands.len() - index) as f64;
        if *demand >= equal_share {
            return own_demand.min(equal_share);
        }
        remaining -= demand;
    }
    own_demand + remaining / demands.len() as f64
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn small_demands_are_met_and_the_rest_is_split_equally() {
        assert_eq!(compute_fair_share(1.0, [1.0].into_iter()), 0.5);
        assert_eq!(compute_fair_share(1.0, [0.25, 1.0].into_iter()), 0.375);
        assert_eq!(compute_fair_share(0.25, [1.0, 1.0].into_iter()), 0.25);
    }
}
