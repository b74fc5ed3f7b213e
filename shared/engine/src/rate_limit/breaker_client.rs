//! One chain's copy of its run's circuit breaker. It reacts to each response at once, and reports it with the next renewal.

use super::shared_health::{HealthGrant, HealthReport};
use crate::model::time::{Nanos, Timestamp};
use crate::model::{CircuitBreaker, Health, HealthSample, RunRecord};

/// Twice the breaker's window, so that the latest samples alone determine its state.
const MAX_UNREPORTED_SAMPLES: usize = 40;

#[derive(Default)]
pub(crate) struct BreakerClient {
    breaker: CircuitBreaker,
    next_report: HealthReport,
    run_created_at: Timestamp,
    probe: Option<Probe>,
    recheck_at: Timestamp,
    /// Whether the breaker has opened or half-opened since the last report.
    has_changed: bool,
}

#[derive(Clone, Copy)]
struct Probe {
    /// A probe is valid until the breaker opens again.
    opened_at: Timestamp,
    is_sent: bool,
}

impl BreakerClient {
    /// `probe_timeout` is the longest that a request of the group may take.
    pub fn new(run: &RunRecord, outage_timeout: Nanos, probe_timeout: Nanos) -> Self {
        let scope = format!("{}/{}/{}", run.id, run.rerun_index, run.resume_count);
        let next_report = HealthReport { scope, outage_timeout, probe_timeout, ..HealthReport::default() };
        Self { next_report, run_created_at: run.created_at, ..Self::default() }
    }

    /// Whether the service has answered any request since the run began.
    pub fn has_service_answered(&self) -> bool {
        self.next_report.answered_at >= self.run_created_at
    }

    pub fn is_open(&self) -> bool {
        self.breaker.get_open_outage().is_some()
    }

    pub fn is_failing(&self) -> bool {
        self.breaker.is_failing()
    }

    /// How long the outage had lasted at its last failed probe.
    pub fn get_outage_duration(&self) -> Option<Nanos> {
        self.breaker.outage.map(|outage| outage.opened_at - outage.started_at)
    }

    /// While the service recovers, each healthy response allows one more request in flight.
    pub fn get_max_in_flight(&self) -> usize {
        self.breaker.outage.map_or(usize::MAX, |outage| 1 + outage.healthy_count as usize)
    }

    /// When a probe can next be requested. `None` if a request with `ahead_count` others before it may be sent.
    pub fn find_blocked_until(&self, ahead_count: i64) -> Option<Timestamp> {
        let outage = self.breaker.get_open_outage()?;
        match self.get_valid_probe() {
            Some(probe) => (probe.is_sent || ahead_count > 0).then_some(Timestamp::NEVER),
            None => Some(outage.probe_at.max(self.recheck_at)),
        }
    }

    pub fn record_request(&mut self) {
        self.probe.iter_mut().for_each(|probe| probe.is_sent = true);
    }

    pub fn record_answer(&mut self, now: Timestamp) {
        self.next_report.answered_at = now;
    }

    /// `health` is `None` if the attempt says nothing about the service.
    pub fn record_attempt(&mut self, health: Option<Health>, sent_at: Timestamp, received_at: Timestamp) {
        self.probe.take_if(|probe| probe.is_sent && sent_at > probe.opened_at);
        let sample = health.map(|health| HealthSample { health, sent_at, received_at });
        let Some(sample) = sample.filter(|sample| !self.breaker.ignores_sample(sample)) else { return };
        let (was_open, samples) = (self.is_open(), &mut self.next_report.samples);
        samples.drain(..samples.len().saturating_sub(MAX_UNREPORTED_SAMPLES - 1));
        samples.push(sample);
        self.breaker.record_sample(&sample, self.next_report.outage_timeout);
        self.has_changed |= was_open || self.is_open();
    }

    /// Whether the other lanes must learn of a change at once.
    pub(super) fn has_changed(&self) -> bool {
        self.has_changed
    }

    pub(super) fn drop_probe(&mut self) {
        self.probe = None;
    }

    pub(super) fn take_report(&mut self, needs_probe: bool) -> HealthReport {
        let (samples, has_probe) = (std::mem::take(&mut self.next_report.samples), self.get_valid_probe().is_some());
        self.has_changed = false;
        HealthReport { samples, has_probe, needs_probe, ..self.next_report.clone() }
    }

    pub(super) fn apply_grant(&mut self, grant: HealthGrant) {
        (self.breaker, self.recheck_at) = (grant.breaker, grant.recheck_at);
        self.next_report.answered_at = self.next_report.answered_at.max(grant.answered_at);
        if let Some(outage) = grant.breaker.outage.filter(|_| grant.has_probe) {
            self.probe = Some(Probe { opened_at: outage.opened_at, is_sent: false });
        }
        for sample in &self.next_report.samples {
            self.breaker.record_sample(sample, self.next_report.outage_timeout);
        }
    }

    fn get_valid_probe(&self) -> Option<Probe> {
        self.probe
            .filter(|probe| self.breaker.get_open_outage().is_some_and(|outage| outage.opened_at == probe.opened_at))
    }
}
