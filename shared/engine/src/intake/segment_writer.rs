//! Stores row batches as segments, and keeps the manifest.

use std::collections::HashSet;
use std::sync::Arc;

use bytes::Bytes;
use paceline_job::{Columns, Problem, Row, RowBuffer};

use super::row_ids::extract_row_ids;
use crate::chain::{Lease, SnapshotTimer};
use crate::model::{ChainOutcome, ChainProgress, Continuation, Manifest, Result};
use crate::plan::Plan;
use crate::ports::RowBatch;
use crate::storage::{BoundedWriter, SegmentReader, codec, encode_lane_groups, keys};

const MAX_COLUMNS: usize = 16_384;

pub(super) struct SegmentWriter<'a> {
    pub manifest: Manifest,
    lease: &'a Lease<'a>,
    plan: &'a Plan,
    known_columns: HashSet<String>,
    writes: BoundedWriter<'a, ()>,
    snapshot_timer: SnapshotTimer<'a>,
}

impl<'a> SegmentWriter<'a> {
    pub async fn open(lease: &'a Lease<'a>, plan: &'a Plan) -> Result<Self> {
        let mut manifest: Manifest = lease.load_snapshot().await?;
        manifest.secrets_hash = (!plan.uses_run_values).then(|| plan.hash_secrets());
        let known_columns = manifest.columns.iter().cloned().collect();
        let (writes, snapshot_timer) = (BoundedWriter::new(), SnapshotTimer::new(lease));
        Ok(Self { manifest, lease, plan, known_columns, writes, snapshot_timer })
    }

    pub async fn open_written_segments(&mut self) -> Result<SegmentReader<'a>> {
        self.writes.flush_writes().await?;
        Ok(SegmentReader::from_manifest(self.lease.storage, &self.lease.run, self.manifest.clone()))
    }

    pub async fn append_batch(&mut self, mut batch: RowBatch) -> Result<()> {
        let (lease, manifest) = (self.lease, &mut self.manifest);
        let row_ids = extract_row_ids(&mut batch, manifest.row_count)?;
        let is_header = manifest.columns.is_empty() && batch.is_table && !batch.columns.is_empty();
        manifest.columns.extend(batch.columns.into_iter().filter(|name| self.known_columns.insert(name.clone())));
        (manifest.is_table, manifest.position) = (batch.is_table, batch.position);
        manifest.ambiguous_decimal_separator = batch.ambiguous_decimal_separator;
        manifest.is_text_only = batch.is_text_only;
        batch.omitted_rows.into_iter().for_each(|omitted| manifest.record_omission(omitted.reason, omitted.lines));
        if manifest.columns.len() > MAX_COLUMNS {
            let name = lease.run.input.get_name();
            return Err(Problem::new(format!("{name} has more than {MAX_COLUMNS} columns, which is the limit")).into());
        }
        if batch.rows.row_count > 0 {
            let key = keys::build_segment_key(lease.run.id, manifest.segments.len(), lease.token.epoch);
            let first_index = manifest.row_count;
            if !row_ids.is_empty() {
                manifest.row_id_segments.push(manifest.segments.len());
                let (key, blob) = (keys::build_row_ids_key(&key), codec::encode_value(&row_ids));
                manifest.content_hash = blake3::keyed_hash(&manifest.content_hash, &blob).into();
                self.writes.start_write(async move { lease.storage.put_blob(&key, blob).await }).await?;
            }
            manifest.has_lane_groups |=
                manifest.segments.is_empty() && self.plan.schema.has_key() && lease.run.lane_count > 1;
            manifest.row_bytes += batch.rows.bytes.len() as u64;
            manifest.segments.push((manifest.row_count, lease.token.epoch));
            manifest.row_count += u64::from(batch.rows.row_count);
            if lease.run.content_hash.is_none() {
                manifest.content_hash = blake3::keyed_hash(&manifest.content_hash, &batch.rows.bytes).into();
            }
            let blob = codec::wrap_bytes(&batch.rows.bytes);
            if manifest.has_lane_groups {
                let (key, blob) = (keys::build_lane_groups_key(&key), self.group_rows_by_lane(first_index, batch.rows));
                self.writes.start_write(async move { lease.storage.put_blob(&key, blob).await }).await?;
            }
            self.writes.start_write(async move { lease.storage.put_blob(&key, blob).await }).await?;
        }
        if is_header {
            self.plan.check_columns(lease.run.input.get_name(), &self.manifest)?;
        }
        if self.snapshot_timer.is_due() && self.manifest.position.is_some() {
            self.writes.flush_writes().await?;
            self.snapshot_timer.save_snapshot(codec::encode_value(&self.manifest), self.build_progress()).await?;
        }
        Ok(())
    }

    pub async fn release_lease(mut self, next: Continuation) -> Result<()> {
        if matches!(next, Continuation::End(ChainOutcome::Finished)) && self.manifest.row_count > 0 {
            self.plan.check_columns(self.lease.run.input.get_name(), &self.manifest)?;
        }
        self.writes.flush_writes().await?;
        self.lease.save_and_release(codec::encode_value(&self.manifest), self.build_progress(), next).await
    }

    fn group_rows_by_lane(&self, first_index: u64, rows: RowBuffer) -> Bytes {
        let (run, manifest) = (&self.lease.run, &self.manifest);
        let (globals, columns) = (run.build_globals(&Arc::default()), Arc::new(Columns::new(manifest.columns.clone())));
        let rows = (first_index..).zip(Row::decode_all(&rows.bytes.into(), manifest.is_table.then_some(&columns)));
        let add_lane = |(index, row)| (self.plan.schema.find_lane(&globals, index, &row, run.lane_count), index, row);
        encode_lane_groups(run.lane_count, rows.map(add_lane))
    }

    fn build_progress(&self) -> ChainProgress {
        let mut progress =
            ChainProgress::from_progress_count(self.manifest.row_count + self.manifest.pagination.page_count);
        progress.status.counters.rows.ok = self.manifest.row_count as i64;
        progress
    }
}
