//! What a row has inherited from the same row of an earlier run.

use serde::{Deserialize, Serialize};
use smallvec::SmallVec;

/// The hash of each request of a step, rendered without `run` values.
pub(crate) type Fingerprints = SmallVec<u64, 1>;

#[derive(Debug, Clone, Serialize, Deserialize)]
pub(crate) struct Lineage {
    /// The same for every row that descends from one row. The low 32 bits are that row's input index.
    pub origin: u64,
    /// The steps that an earlier run has sent, or may have, and that this run has not.
    pub steps: SmallVec<InheritedStep, 1>,
    /// Under `remember`, an earlier row with this key continues an unfinished one. It has succeeded once the keyed state
    /// has this version, and until then this row could repeat its effects.
    pub min_state_version: Option<u64>,
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub(crate) struct InheritedStep {
    pub step_index: u16,
    /// Empty if they are unknown, in which case any request counts as the same.
    pub fingerprints: Fingerprints,
    /// `None` until the row reaches the step.
    pub comparison: Option<Comparison>,
}

/// How a step's present requests compare with those that an earlier run sent.
#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize)]
pub(crate) enum Comparison {
    #[serde(rename = "s")]
    Same,
    /// They differ, and the earlier output is kept, because sending them could repeat an effect.
    #[serde(rename = "c")]
    ChangedNotSent,
    /// The earlier output is discarded.
    #[serde(rename = "o")]
    Outdated,
}

impl Lineage {
    pub fn find_step(&self, step_index: usize) -> Option<&InheritedStep> {
        self.steps.iter().find(|step| usize::from(step.step_index) == step_index)
    }

    pub fn remove_step(&mut self, step_index: u16) {
        self.steps.retain(|step| step.step_index != step_index);
    }

    pub fn list_step_indexes(&self, comparison: Comparison) -> impl Iterator<Item = u16> {
        self.steps.iter().filter(move |step| step.comparison == Some(comparison)).map(|step| step.step_index)
    }
}

impl InheritedStep {
    /// `present` is `None` if the requests cannot be rendered.
    pub fn compare_requests(&self, present: Option<&Fingerprints>, is_repeatable: bool) -> Comparison {
        match present {
            Some(present) if self.fingerprints.is_empty() || self.fingerprints == *present => Comparison::Same,
            _ if is_repeatable => Comparison::Outdated,
            _ => Comparison::ChangedNotSent,
        }
    }

    pub fn shares_request_with(&self, present: &Fingerprints) -> bool {
        let mut sorted = self.fingerprints.clone();
        sorted.sort_unstable();
        present.iter().any(|fingerprint| sorted.is_empty() || sorted.binary_search(fingerprint).is_ok())
    }

    /// For each present request, the index of the earlier one that it continues: an identical one or else, if
    /// `matches_by_index`, the one at its own index.
    pub fn align_elements(&self, present: &Fingerprints, matches_by_index: bool) -> Vec<Option<usize>> {
        let mut unused: std::collections::BTreeSet<(u64, usize)> = self.fingerprints.iter().copied().zip(0..).collect();
        let mut take_identical = |fingerprint: &u64| {
            let identical = (*fingerprint, 0)..=(*fingerprint, usize::MAX);
            unused.extract_if(identical, |_| true).next().map(|(_, index)| index)
        };
        let mut indexes: Vec<Option<usize>> = present.iter().map(&mut take_identical).collect();
        for (index, earlier_index) in indexes.iter_mut().enumerate().filter(|_| matches_by_index) {
            let is_unused = self.fingerprints.get(index).is_none_or(|earlier| unused.contains(&(*earlier, index)));
            *earlier_index = earlier_index.or(is_unused.then_some(index));
        }
        indexes
    }
}

/// One hash for all the requests of a step. For a single request it is that request's hash.
pub(crate) fn combine_hashes(combined: u64, hash: u64) -> u64 {
    combined.rotate_left(1).wrapping_mul(31) ^ hash
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn elements_align_by_request_and_then_by_index() {
        let step = InheritedStep { step_index: 0, fingerprints: [7, 8, 9].into_iter().collect(), comparison: None };
        let present = [9, 5, 7, 7].into_iter().collect();
        assert_eq!(step.align_elements(&present, false), [Some(2), None, Some(0), None]);
        assert_eq!(step.align_elements(&present, true), [Some(2), Some(1), Some(0), Some(3)]);
    }
}
