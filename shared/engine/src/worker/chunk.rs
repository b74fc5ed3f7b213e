//! The limits of the current chunk, and the reasons for which it stops starting rows.

use paceline_job::spec::Settings;

use crate::model::time::{Timestamp, to_nanos};
use crate::model::{ControlState, Counters};

#[derive(Debug, Clone, Copy, PartialEq)]
pub(super) enum StopReason {
    /// The lane's control state has a `halt_reason`.
    Halted,
    /// Responses in flight may still end the sequence of failures.
    ConsecutiveFailures {
        step_index: usize,
    },
    TokenBudget,
    /// By a signal, a change to the run record or a failed port call. Hooks stop too.
    Interrupted,
    Deadline,
}

impl StopReason {
    pub fn halts_run(self) -> bool {
        matches!(self, Self::Halted | Self::ConsecutiveFailures { .. } | Self::TokenBudget)
    }
}

pub(super) struct Chunk<'a> {
    settings: &'a Settings,
    remaining_row_count: u64,
    /// From the job's `chunk.time`. It applies only once the chunk has made progress.
    soft_deadline: Timestamp,
    /// From the lease.
    hard_deadline: Timestamp,
    has_progress: bool,
    is_interrupted: bool,
    /// One request at a time, to identify a row that crashes the worker.
    is_serial_mode: bool,
    /// The sum over the run's other chains when the chunk began.
    other_counters: Counters,
    last_failure: String,
}

impl<'a> Chunk<'a> {
    pub fn new(settings: &'a Settings, hard_deadline: Timestamp, is_serial_mode: bool) -> Self {
        Self {
            settings,
            remaining_row_count: settings.chunk.size.map_or(u64::MAX, u64::from),
            soft_deadline: Timestamp::NEVER,
            hard_deadline,
            has_progress: false,
            is_interrupted: false,
            is_serial_mode,
            other_counters: Counters::default(),
            last_failure: "see its failed rows".into(),
        }
    }

    /// The chunk ends after `chunk.time`, and no later than `latest_end`.
    pub fn start_timer(&mut self, now: Timestamp, latest_end: Timestamp) {
        self.soft_deadline = latest_end.min(now + to_nanos(self.settings.chunk.time.0));
    }

    pub fn get_remaining_row_count(&self) -> u64 {
        self.remaining_row_count
    }

    pub fn count_started_row(&mut self) {
        self.remaining_row_count = self.remaining_row_count.saturating_sub(1);
    }

    pub fn has_progress(&self) -> bool {
        self.has_progress
    }

    /// Returns whether this is the chunk's first progress.
    pub fn mark_progress(&mut self) -> bool {
        !std::mem::replace(&mut self.has_progress, true)
    }

    pub fn is_interrupted(&self) -> bool {
        self.is_interrupted
    }

    pub fn mark_interrupted(&mut self) {
        self.is_interrupted = true;
    }

    pub fn is_serial_mode(&self) -> bool {
        self.is_serial_mode
    }

    pub fn get_other_lanes_counters(&self) -> &Counters {
        &self.other_counters
    }

    pub fn set_other_lanes_counters(&mut self, counters: Counters) {
        self.other_counters = counters;
    }

    pub fn get_last_failure(&self) -> &str {
        &self.last_failure
    }

    pub fn set_last_failure(&mut self, message: &str) {
        message.clone_into(&mut self.last_failure);
    }

    /// A reason that halts the run takes precedence.
    pub fn find_stop_reason(&self, counters: &Counters, control: &ControlState, now: Timestamp) -> Option<StopReason> {
        let max_streak = self.settings.max_streak;
        let used_tokens = counters.tokens.get_total() + self.other_counters.tokens.get_total();
        if control.halt_reason.is_some() {
            Some(StopReason::Halted)
        } else if max_streak > 0
            && let Some(step_index) = control.consecutive_failures.iter().position(|count| *count >= max_streak)
        {
            Some(StopReason::ConsecutiveFailures { step_index })
        } else if self.settings.max_tokens_total.is_some_and(|max_tokens| used_tokens >= max_tokens.get()) {
            Some(StopReason::TokenBudget)
        } else if self.is_interrupted {
            Some(StopReason::Interrupted)
        } else {
            (self.has_progress && now >= self.soft_deadline || now >= self.hard_deadline)
                .then_some(StopReason::Deadline)
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::model::time::MINUTE;

    #[test]
    fn chunk_time_applies_only_after_progress_and_a_halt_takes_precedence() {
        let (settings, start) = (Settings::default(), Timestamp::EPOCH);
        let mut chunk = Chunk::new(&settings, start + 2 * MINUTE, false);
        chunk.start_timer(start, Timestamp::NEVER);
        let mut control = ControlState { consecutive_failures: vec![0, 19], ..ControlState::default() };
        let find_reason = |chunk: &Chunk<'_>, control: &ControlState, minutes: i64| {
            chunk.find_stop_reason(&Counters::default(), control, start + minutes * MINUTE)
        };
        assert_eq!(find_reason(&chunk, &control, 1), None);
        assert_eq!(find_reason(&chunk, &control, 2), Some(StopReason::Deadline));
        chunk.mark_progress();
        assert_eq!(find_reason(&chunk, &control, 1), Some(StopReason::Deadline));
        control.consecutive_failures[1] += 1;
        assert_eq!(find_reason(&chunk, &control, 1), Some(StopReason::ConsecutiveFailures { step_index: 1 }));
    }
}
