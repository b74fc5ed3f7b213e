//! Joins the input's entries with the index, one range of identities at a time.

use paceline_job::Problem;

use super::identity::IndexEntry;
use super::index::{MAX_FILE_RECORDS, build_index_key, count_records};
use super::indexing::save_index;
use super::matcher::{MatchStage, Matcher, MatcherState};
use super::pairing::{PairKind, RowPair, pair_key, pair_rows, remove_outdated_entries};
use crate::model::{Error, RepeatPolicy, Result};
use crate::storage::read_sorted_range;

/// Also merges the index's files, if that is due.
pub(super) async fn join_identity_range(matcher: &mut Matcher<'_>) -> Result<()> {
    let (storage, state, settings) = (matcher.lease.storage, &matcher.state, &matcher.plan.job.settings);
    let file_lists = [&state.index.files, &state.unfinished_files, &state.input_files];
    let record_count: u64 = file_lists.map(|files| count_records(files)).iter().sum();
    let range_count = record_count.div_ceil(MAX_FILE_RECORDS as u64);
    if state.cursor == range_count {
        return finish_join(matcher).await;
    }
    let get_boundary = |range_index: u64| (u128::from(range_index) << 64) / u128::from(range_count);
    let range = get_boundary(state.cursor) as u64..=(get_boundary(state.cursor + 1) - 1) as u64;
    let read_entries = async |files| -> Result<Vec<IndexEntry>> {
        Ok(read_sorted_range(storage, files, range.clone()).await?.into_iter().map(IndexEntry::decode).collect())
    };
    let mut earlier = match read_entries(&state.index.files).await {
        Err(error @ (Error::Corrupt(_) | Error::NewerFormat(_))) => return rebuild_index(matcher, error).await,
        entries => entries?,
    };
    let (unfinished, mut rows) =
        (read_entries(&state.unfinished_files).await?, read_entries(&state.input_files).await?);
    let mut order: Vec<_> = state.list_runs().map(|run| Some(run.ordered_at)).collect();
    state.deleted_ordinals.iter().for_each(|ordinal| order[*ordinal as usize] = None);
    if state.index.needs_merge() {
        remove_outdated_entries(&mut earlier, &order);
        matcher.entries.extend(earlier.iter().map(|entry| entry.encode()));
    }
    let to_linked_pair =
        |row: IndexEntry| RowPair { location: row.origin, row_index: row.row_index, kind: PairKind::Linked };
    let mut pairs: Vec<RowPair> = rows.extract_if(.., |row| row.is_linked).map(to_linked_pair).collect();
    let (linked_count, identities) =
        (pairs.len(), rows.iter().map(|row| row.identity).collect::<foldhash::HashSet<_>>());
    earlier.extend(unfinished);
    let missing = earlier.extract_if(.., |entry| !identities.contains(&entry.identity));
    let missing_count = missing.filter(|entry| entry.has_effect && order[entry.run_ordinal as usize].is_some()).count();
    remove_outdated_entries(&mut earlier, &order);
    rows.sort_unstable_by_key(|row| row.identity);
    let have_same_identity = |left: &IndexEntry, right: &IndexEntry| left.identity == right.identity;
    let (mut groups, pair_group) =
        (rows.chunk_by(have_same_identity), if settings.remember { pair_key } else { pair_rows });
    for group in earlier.chunk_by(have_same_identity) {
        let group_rows = groups.find(|rows| rows[0].identity == group[0].identity).unwrap_or_default();
        pair_group(group, group_rows, &order, &mut pairs);
    }
    matcher.state.missing_count += missing_count as u64;
    matcher.state.unpaired_count += (rows.len() + linked_count).saturating_sub(pairs.len()) as u64;
    matcher.state.cursor += 1;
    matcher.pairs.extend(pairs.into_iter().map(RowPair::encode));
    matcher.flush_buffers_if_full().await
}

/// Starts again without the stored index, unless this run has built all of it.
async fn rebuild_index(matcher: &mut Matcher<'_>, error: Error) -> Result<()> {
    let (lease, files) = (matcher.lease, &matcher.state.index.files);
    files.iter().any(|file| !file.key.contains(&format!("/match-{}/", lease.run.id))).ok_or(error)?;
    lease.verify_ownership().await?;
    lease.storage.delete_item(&build_index_key(matcher.plan, &lease.run)).await?;
    (matcher.entries, matcher.pairs) = Default::default();
    matcher.state.enter_stage(MatchStage::ListRuns);
    Ok(())
}

async fn finish_join(matcher: &mut Matcher<'_>) -> Result<()> {
    matcher.flush_buffers().await?;
    let (lease, manifest) = (matcher.lease, &matcher.segments.manifest);
    let MatcherState { missing_count, unpaired_count, .. } = matcher.state;
    let is_ambiguous = missing_count > 0 && unpaired_count > 0 && !matcher.plan.schema.has_key();
    if is_ambiguous && matcher.get_policy() == RepeatPolicy::Incremental && manifest.row_id_segments.is_empty() {
        let name = lease.run.input.get_name();
        let message = format!(
            "{name} lacks {missing_count} of the rows that earlier runs sent and has {unpaired_count} that they did not, \
             and with no `key` an edited row cannot be told from a new one"
        );
        let help = "add key = \"COLUMN\" at the top of the job, naming a column that identifies a row";
        return Err(Problem::new(message).help(help).into());
    }
    matcher.state.enter_stage(MatchStage::Inherit);
    if matcher.state.index.needs_merge() {
        let index = &mut matcher.state.index;
        let replaced = std::mem::replace(&mut index.files, std::mem::take(&mut matcher.state.merged_files));
        index.merged_file_count = index.files.len();
        save_index(matcher).await?;
        matcher.save_state_and_delete_blobs(replaced.into_iter().map(|file| file.key).collect()).await?;
    }
    Ok(())
}
