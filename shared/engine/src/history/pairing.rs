//! Pairs the input's rows with the earlier rows that have the same identity.

use std::cmp::Reverse;

use super::identity::{IndexEntry, join_words, split_word};
use crate::model::time::Timestamp;

/// An input row, and the earlier row that it may continue.
#[derive(Debug, Clone, Copy, PartialEq)]
pub(super) struct RowPair {
    /// The earlier row's run ordinal and input index.
    pub location: u64,
    pub row_index: u32,
    pub kind: PairKind,
}

#[derive(Debug, Clone, Copy, PartialEq)]
pub(super) enum PairKind {
    /// By the row's `paceline_row_id`.
    Linked,
    SameRequest,
    SameKey,
    /// Under `remember`: the key's state comes from another row, and this one only must not be sent any more.
    Obsolete,
    /// Under `remember`: an earlier input row with the same key continues that row.
    Follower,
}

impl RowPair {
    pub fn encode(self) -> [u64; 2] {
        [self.location, join_words(self.kind as u32, self.row_index)]
    }

    pub fn decode([location, word]: [u64; 2]) -> Self {
        let (kind, row_index) = split_word(word);
        let kinds =
            [PairKind::Linked, PairKind::SameRequest, PairKind::SameKey, PairKind::Obsolete, PairKind::Follower];
        Self { location, row_index, kind: kinds[kind as usize] }
    }

    fn from_entries(earlier: &IndexEntry, row: &IndexEntry) -> Self {
        let kind = if earlier.request_hash == row.request_hash { PairKind::SameRequest } else { PairKind::SameKey };
        Self { location: earlier.get_location(), row_index: row.row_index, kind }
    }
}

/// The order time of each run by ordinal, or `None` if it has been deleted.
pub(super) type RunOrder = [Option<Timestamp>];

/// The latest row that has a result sorts first.
fn rank_entry(order: &RunOrder, entry: &IndexEntry) -> impl Ord + use<> {
    Reverse((entry.has_result, order[entry.run_ordinal as usize], entry.run_ordinal, entry.row_index))
}

/// Sorts `entries` by identity, and keeps only the latest of the rows that have one origin.
pub(super) fn remove_outdated_entries(entries: &mut Vec<IndexEntry>, order: &RunOrder) {
    entries.retain(|entry| order[entry.run_ordinal as usize].is_some());
    entries.sort_unstable_by(|left, right| {
        let by_row = (left.identity, left.origin).cmp(&(right.identity, right.origin));
        by_row.then_with(|| rank_entry(order, left).cmp(&rank_entry(order, right)))
    });
    entries.dedup_by_key(|entry| (entry.identity, entry.origin));
}

/// Pairs rows that share an identity: those with identical cells first, then identical requests, then by order.
pub(super) fn pair_rows(earlier: &[IndexEntry], rows: &[IndexEntry], order: &RunOrder, pairs: &mut Vec<RowPair>) {
    if let ([earlier], [row]) = (earlier, rows) {
        return pairs.push(RowPair::from_entries(earlier, row));
    }
    let (mut earlier, mut rows) = (earlier.to_vec(), rows.to_vec());
    for mask in [u64::MAX, u64::MAX << 32, 0] {
        let get_class = |entry: &IndexEntry| join_words(entry.request_hash, entry.cells_hash) & mask;
        earlier.sort_unstable_by_key(|entry| (get_class(entry), rank_entry(order, entry)));
        rows.sort_unstable_by_key(|row| (get_class(row), row.row_index));
        let (mut unpaired_earlier, mut unpaired_rows, mut remaining) = (Vec::new(), Vec::new(), &mut earlier[..]);
        for class_rows in rows.chunk_by(|left, right| get_class(left) == get_class(right)) {
            let class = get_class(&class_rows[0]);
            let (before, rest) = remaining.split_at_mut(remaining.partition_point(|entry| get_class(entry) < class));
            let pair_count = rest.partition_point(|entry| get_class(entry) == class).min(class_rows.len());
            let (chosen, rest) = rest.split_at_mut(pair_count);
            chosen.sort_unstable_by_key(|entry| entry.origin as u32);
            pairs.extend(chosen.iter().zip(class_rows).map(|(earlier, row)| RowPair::from_entries(earlier, row)));
            unpaired_earlier.extend_from_slice(before);
            unpaired_rows.extend_from_slice(&class_rows[pair_count..]);
            remaining = rest;
        }
        unpaired_earlier.extend_from_slice(remaining);
        (earlier, rows) = (unpaired_earlier, unpaired_rows);
    }
}

/// Under `remember`, a key's first row continues its last row, and replaces the rows that its last run has not reached.
pub(super) fn pair_key(earlier: &[IndexEntry], rows: &[IndexEntry], order: &RunOrder, pairs: &mut Vec<RowPair>) {
    let last = earlier.iter().min_by_key(|entry| rank_entry(order, entry));
    let Some((last, row)) = last.zip(rows.iter().min_by_key(|row| row.row_index)) else { return };
    pairs.push(RowPair::from_entries(last, row));
    let followers = rows.iter().filter(|other| other.row_index != row.row_index);
    pairs.extend(followers.map(|other| RowPair { kind: PairKind::Follower, ..RowPair::from_entries(last, other) }));
    let unreached = earlier.iter().filter(|entry| !entry.has_result && entry.get_location() != last.get_location());
    pairs.extend(unreached.map(|entry| RowPair { kind: PairKind::Obsolete, ..RowPair::from_entries(entry, row) }));
}

#[cfg(test)]
mod tests {
    use super::*;

    fn create_entries(run_ordinal: u32, request_hashes: &[u32]) -> Vec<IndexEntry> {
        let create_entry = |(&request_hash, row_index)| {
            let origin = join_words(run_ordinal, row_index);
            IndexEntry { request_hash, run_ordinal, row_index, origin, has_result: true, ..IndexEntry::default() }
        };
        request_hashes.iter().zip(0..).map(create_entry).collect()
    }

    #[test]
    fn rows_that_share_a_key_pair_by_request_and_then_by_order() {
        let mut pairs = Vec::new();
        pair_rows(
            &create_entries(0, &[1, 2, 3]),
            &create_entries(0, &[3, 8, 9, 7]),
            &[Some(Timestamp::EPOCH)],
            &mut pairs,
        );
        let indexes: Vec<_> = pairs.iter().map(|pair| (pair.row_index, pair.location, pair.kind)).collect();
        assert_eq!(indexes, [(0, 2, PairKind::SameRequest), (1, 0, PairKind::SameKey), (2, 1, PairKind::SameKey)]);
    }

    #[test]
    fn identical_request_of_an_older_run_precedes_the_latest_row() {
        let (earlier, mut pairs) = ([create_entries(0, &[1]), create_entries(1, &[2])].concat(), Vec::new());
        let order = [Some(Timestamp::EPOCH), Some(Timestamp::NEVER)];
        for request_hash in [1, 5] {
            pair_rows(&earlier, &create_entries(0, &[request_hash]), &order, &mut pairs);
        }
        assert_eq!(pairs.iter().map(|pair| split_word(pair.location).0).collect::<Vec<_>>(), [0, 1]);
    }
}
