//! The stored circuit breakers of a rate group: one for each run, shared by its lanes.

use serde::{Deserialize, Serialize};

use crate::model::time::{Nanos, SECOND, Timestamp};
use crate::model::{CircuitBreaker, HealthSample, compute_probe_interval};

/// Runs that end with recent errors leave their entries behind, so the oldest are dropped.
const MAX_RUNS: usize = 16;

#[derive(Debug, Clone, Default, Serialize, Deserialize)]
pub(super) struct SharedHealth {
    answered_at: Timestamp,
    /// Least recently used first.
    runs: Vec<RunHealth>,
}

#[derive(Debug, Clone, Default, Serialize, Deserialize)]
struct RunHealth {
    scope: String,
    breaker: CircuitBreaker,
    /// The client that has the only probe, and when that expires.
    prober: Option<(String, Timestamp)>,
}

#[derive(Debug, Clone, Default)]
pub(super) struct HealthReport {
    /// Identifies the run, and changes when it is resumed.
    pub scope: String,
    pub outage_timeout: Nanos,
    pub probe_timeout: Nanos,
    pub samples: Vec<HealthSample>,
    pub answered_at: Timestamp,
    pub has_probe: bool,
    pub needs_probe: bool,
}

#[derive(Debug, Clone, Copy, Default)]
pub(super) struct HealthGrant {
    pub breaker: CircuitBreaker,
    pub answered_at: Timestamp,
    pub has_probe: bool,
    /// When to ask for the result of another client's probe.
    pub recheck_at: Timestamp,
}

impl SharedHealth {
    /// `is_new` is false for a report that has been applied before.
    pub fn apply_report(
        &mut self,
        client_id: &str,
        report: &HealthReport,
        is_new: bool,
        now: Timestamp,
    ) -> HealthGrant {
        let index = self.runs.iter().position(|run| run.scope == report.scope);
        let RunHealth { mut breaker, mut prober, .. } = index.map_or_default(|index| self.runs.remove(index));
        for sample in report.samples.iter().filter(|_| is_new) {
            breaker.record_sample(sample, report.outage_timeout);
        }
        self.answered_at = self.answered_at.max(report.answered_at);
        prober.take_if(|(id, expires_at)| *expires_at < now || id == client_id && !report.has_probe);
        let mut grant = HealthGrant { breaker, answered_at: self.answered_at, ..HealthGrant::default() };
        match (breaker.get_open_outage(), &prober) {
            (None, _) => prober = None,
            (Some(outage), Some(_)) => grant.recheck_at = now + compute_probe_interval(now - outage.started_at, false),
            (Some(outage), None) if report.needs_probe && now >= outage.probe_at => {
                prober = Some((client_id.to_owned(), now + report.probe_timeout + 5 * SECOND));
                grant.has_probe = true;
            }
            (Some(_), None) => {}
        }
        if breaker != CircuitBreaker::default() {
            self.runs.drain(..self.runs.len().saturating_sub(MAX_RUNS - 1));
            self.runs.push(RunHealth { scope: report.scope.clone(), breaker, prober });
        }
        grant
    }
}
