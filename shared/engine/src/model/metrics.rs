//! The report's time series and latency histogram. Both have a bounded size, however long the run is.

use indexmap::IndexMap;
use serde::{Deserialize, Serialize};

use super::counters::LaneStatus;
use super::time::{MILLISECOND, Nanos, Timestamp};

const MAX_BUCKETS: usize = 96;
const MAX_BOTTLENECKS: usize = 8;
const INITIAL_BUCKET_WIDTH: Nanos = 125 * MILLISECOND;
const BINS_PER_DOUBLING: f64 = 4.0;
const MIN_LATENCY: f64 = 0.25 * MILLISECOND as f64;

#[derive(Debug, Clone, Copy, Default, Serialize, Deserialize)]
pub(crate) struct TimeBucket {
    pub request_count: u64,
    pub throttled_count: u64,
    pub restart_count: u64,
}

#[derive(Debug, Clone, Default, Serialize, Deserialize)]
pub(crate) struct RunMetrics {
    /// Equal intervals from the run's start.
    pub buckets: Vec<TimeBucket>,
    /// How often the bucket width has doubled.
    pub doubling_count: u32,
    pub latency_bins: Vec<u64>,
    /// The highest latency in each bin, or 0 if that was not recorded.
    #[serde(default)]
    pub latency_maxima: Vec<Nanos>,
    /// How long each bottleneck held the run under its rate.
    #[serde(default)]
    pub bottlenecks: IndexMap<String, Nanos>,
}

impl std::ops::AddAssign for TimeBucket {
    fn add_assign(&mut self, other: TimeBucket) {
        self.request_count += other.request_count;
        self.throttled_count += other.throttled_count;
        self.restart_count += other.restart_count;
    }
}

impl RunMetrics {
    pub fn get_bucket_width(&self) -> Nanos {
        INITIAL_BUCKET_WIDTH << self.doubling_count
    }

    /// Records the throttles and restarts between two consecutive log records.
    pub fn record_throttles_and_restarts(
        &mut self,
        run_started_at: Timestamp,
        before: &LaneStatus,
        after: &LaneStatus,
    ) {
        let delta = TimeBucket {
            request_count: 0,
            throttled_count: after.counters.throttled_count - before.counters.throttled_count,
            restart_count: after.counters.restart_count - before.counters.restart_count,
        };
        self.add_to_bucket(after.updated_at - run_started_at, delta);
    }

    /// `elapsed` is the time from the run's start until they were sent.
    pub fn record_requests(&mut self, elapsed: Nanos, request_count: u64) {
        self.add_to_bucket(elapsed, TimeBucket { request_count, ..TimeBucket::default() });
    }

    pub fn record_latency(&mut self, latency: Nanos) {
        self.add_to_bin(((latency as f64 / MIN_LATENCY).log2() * BINS_PER_DOUBLING).ceil() as usize, 1, latency);
    }

    pub fn record_bottleneck(&mut self, description: &str, duration: Nanos) {
        if self.bottlenecks.len() < MAX_BOTTLENECKS || self.bottlenecks.contains_key(description) {
            *self.bottlenecks.entry(description.to_owned()).or_default() += duration;
        }
    }

    pub fn merge_from(&mut self, other: &RunMetrics) {
        // Lanes run at the same time, so their durations do not add up.
        for (description, duration) in &other.bottlenecks {
            let longest = self.bottlenecks.entry(description.clone()).or_default();
            *longest = *duration.max(longest);
        }
        while self.doubling_count < other.doubling_count {
            self.double_bucket_width();
        }
        for (bucket, index) in other.buckets.iter().zip(0..) {
            self.add_to_bucket(index * other.get_bucket_width(), *bucket);
        }
        for (bin, count) in other.latency_bins.iter().enumerate() {
            self.add_to_bin(bin, *count, other.latency_maxima.get(bin).copied().unwrap_or(0));
        }
    }

    /// A copy with buckets so wide that neither commits nor requests `request_interval` apart cause aliasing.
    pub fn downsample_buckets(&self, request_interval: Nanos) -> RunMetrics {
        let (mut metrics, min_width) = (self.clone(), 8 * request_interval.max(INITIAL_BUCKET_WIDTH));
        while metrics.buckets.len() > 8 && metrics.get_bucket_width() < min_width {
            metrics.double_bucket_width();
        }
        metrics
    }

    /// The highest latency in the bin that holds `quantile`. It is at most 19% above the exact value.
    pub fn get_latency_quantile(&self, quantile: f64) -> Option<Nanos> {
        let mut remaining = (self.latency_bins.iter().sum::<u64>() as f64 * quantile).ceil() as u64;
        let bin = self.latency_bins.iter().position(|count| {
            remaining = remaining.saturating_sub(*count);
            remaining == 0
        })?;
        let upper_bound = (MIN_LATENCY * (bin as f64 / BINS_PER_DOUBLING).exp2()) as Nanos;
        Some(self.latency_maxima.get(bin).copied().filter(|latency| *latency > 0).unwrap_or(upper_bound))
    }

    fn add_to_bin(&mut self, bin: usize, count: u64, max_latency: Nanos) {
        self.latency_bins.resize(self.latency_bins.len().max(bin + 1), 0);
        self.latency_bins[bin] += count;
        self.latency_maxima.resize(self.latency_bins.len(), 0);
        self.latency_maxima[bin] = self.latency_maxima[bin].max(max_latency);
    }

    fn add_to_bucket(&mut self, elapsed: Nanos, delta: TimeBucket) {
        while elapsed / self.get_bucket_width() >= MAX_BUCKETS as Nanos {
            self.double_bucket_width();
        }
        let index = (elapsed.max(0) / self.get_bucket_width()) as usize;
        self.buckets.resize(self.buckets.len().max(index + 1), TimeBucket::default());
        self.buckets[index] += delta;
    }

    fn double_bucket_width(&mut self) {
        let merge_pair = |pair: &[TimeBucket]| {
            let mut merged = pair[0];
            merged += pair.get(1).copied().unwrap_or_default();
            merged
        };
        self.buckets = self.buckets.chunks(2).map(merge_pair).collect();
        self.doubling_count += 1;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn quantile_is_a_latency_that_occurred() {
        let (mut lane, mut merged) = (RunMetrics::default(), RunMetrics::default());
        [3000, 3000, 3000, 9000].into_iter().for_each(|millis| lane.record_latency(millis * MILLISECOND));
        merged.merge_from(&lane);
        assert_eq!(
            [0.5, 1.0].map(|quantile| merged.get_latency_quantile(quantile).unwrap() / MILLISECOND),
            [3000, 9000]
        );
    }
}
