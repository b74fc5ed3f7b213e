//! What was sent and when, in a bounded number of entries for each window.

use serde::{Deserialize, Serialize};

use crate::model::time::{DAY, Nanos, SECOND, Timestamp};
use crate::model::{Amount, RateRule};

/// An entry expires with its last request, so a quota is released at most one entry's interval late.
const ENTRIES_PER_WINDOW: i64 = 64;

type Entry = (Timestamp, Amount);

#[derive(Debug, Clone, Default, Serialize, Deserialize)]
pub(super) struct UsageLog {
    /// The entries for each window length, shortest first. A day's are always kept, for limits that are added later.
    pub windows: Vec<(Nanos, Vec<Entry>)>,
}

impl UsageLog {
    /// Starts a log for each new window of `rules`, and drops expired entries.
    pub fn update_windows<'r>(&mut self, rules: impl Iterator<Item = &'r RateRule>, now: Timestamp) {
        let logged_windows = rules.filter(|rule| rule.needs_usage_log()).map(|rule| rule.window);
        let required: Vec<Nanos> = logged_windows.chain([DAY]).collect();
        for &window in &required {
            if let Err(index) = self.windows.binary_search_by_key(&window, |(window, _)| *window) {
                self.windows.insert(index, (window, self.find_entries_for_window(window).to_vec()));
            }
        }
        self.windows.retain_mut(|(window, entries)| {
            entries.retain(|(used_at, _)| *used_at + *window + SECOND > now);
            required.contains(window) || !entries.is_empty() && *window > DAY
        });
    }

    /// A negative cost is a correction, and is subtracted from the latest entries.
    pub fn record_usage(&mut self, used_at: Timestamp, amount: Amount) {
        if amount == Amount::ZERO {
            return;
        }
        for (window, entries) in &mut self.windows {
            let interval = (*window / ENTRIES_PER_WINDOW).max(1);
            match entries.last_mut() {
                Some((last_at, total)) if used_at.round_down(interval) <= last_at.round_down(interval) => {
                    (*last_at, *total) = (used_at.max(*last_at), *total + amount);
                }
                _ => entries.push((used_at, amount)),
            }
            let mut refund = 0;
            for (_, total) in entries.iter_mut().rev() {
                (total.cost, refund) = ((total.cost + refund).max(0), (total.cost + refund).min(0));
            }
        }
    }

    /// Treats usage that was recorded under a clock that was ahead as used at `now`.
    pub fn clamp_times(&mut self, now: Timestamp) {
        for (used_at, _) in self.windows.iter_mut().flat_map(|(_, entries)| entries) {
            *used_at = now.min(*used_at);
        }
    }

    /// When the rule's whole burst is available again. Like a token bucket, it refills at the rule's rate.
    pub fn compute_burst_refill_time(&self, rule: &RateRule, now: Timestamp) -> Timestamp {
        let add_usage = |refilled_at: Timestamp, (expires_at, count): (Timestamp, i64)| {
            refilled_at.max(expires_at - rule.get_padded_window()) + rule.compute_refill_time(count)
        };
        self.list_unexpired_usage(rule, now).fold(Timestamp::EPOCH, add_usage).max(now)
    }

    /// The usage that still counts against `rule`, oldest first, each with its expiry time.
    pub fn list_unexpired_usage(&self, rule: &RateRule, now: Timestamp) -> impl Iterator<Item = (Timestamp, i64)> {
        let entries = self.find_entries_for_window(rule.window).iter();
        let counted =
            entries.map(|(used_at, amount)| (*used_at + rule.get_padded_window(), amount.get_component_for_rule(rule)));
        counted.filter(move |(expires_at, _)| *expires_at > now)
    }

    /// The entries of the shortest log that covers `window`, or else of the longest.
    fn find_entries_for_window(&self, window: Nanos) -> &[Entry] {
        let log = self.windows.iter().find(|(length, _)| *length >= window).or(self.windows.last());
        log.map_or(&[], |(_, entries)| entries)
    }
}
