//! The ports in memory, with the limits and the billing of DynamoDB, SQS and S3.

use std::collections::BTreeMap;
use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};
use std::time::Duration;

use async_trait::async_trait;
use bytes::Bytes;
use futures::StreamExt;
use futures::stream::BoxStream;
use paceline_engine::InputRef;
use paceline_engine::Stage;
use paceline_engine::ports::*;
use paceline_job::{Cell, RowBuffer};

use crate::process::Process;

const MAX_ITEM_BYTES: usize = 400 * 1024;
const MAX_PAGE_BYTES: usize = 1 << 20;
const MIN_PART_BYTES: usize = 5 << 20;

fn compute_item_size(key: &Key, item: &Item) -> usize {
    key.partition.len() + key.sort.len() + item.body.len() + 24
}

/// As in S3, the same content has the same ETag.
fn compute_etag(blob: &Bytes) -> String {
    BuildHasherDefault::<DefaultHasher>::default().hash_one((blob.len(), &blob[..blob.len().min(1 << 16)])).to_string()
}

/// Ends the page at `MAX_PAGE_BYTES`, or after `max_entries` entries.
fn build_page<T>(entries: impl Iterator<Item = (String, T, usize)>, max_entries: usize) -> (Page<T>, usize) {
    let (mut page, mut bytes) = (Page { entries: Vec::new(), next: None }, 0);
    for (name, value, size) in entries {
        bytes += size;
        page.next = (bytes >= MAX_PAGE_BYTES || page.entries.len() + 1 >= max_entries).then(|| name.clone());
        page.entries.push((name, value));
        if page.next.is_some() {
            break;
        }
    }
    (page, bytes)
}

impl Process {
    fn choose_page_length(&self) -> usize {
        if self.sample_fault(self.world.scenario.faults.message) { 2 } else { 1000 }
    }
}

#[async_trait]
impl KeyValueStore for Process {
    async fn get_item(&self, key: &Key) -> PortResult<Option<Item>> {
        let owned_key = key.clone();
        self.call_port(
            || format!("get {} {}", key.partition, key.sort),
            move |state| {
                let item = state.items.get(&owned_key).cloned();
                state.usage.read_units +=
                    item.as_ref().map_or(1, |item| compute_item_size(&owned_key, item).div_ceil(4096)) as f64;
                item
            },
        )
        .await
    }

    async fn put_item(&self, key: &Key, item: Item) -> PortResult<PutOutcome> {
        assert!(
            compute_item_size(key, &item) <= MAX_ITEM_BYTES / 4,
            "an item of {} bytes is too near DynamoDB's limit",
            item.body.len()
        );
        let (owned_key, version) = (key.clone(), item.version);
        self.call_port(
            || format!("put {} {} v{version}", key.partition, key.sort),
            move |state| {
                let old = state.items.get(&owned_key);
                state.usage.write_units += compute_item_size(&owned_key, &item)
                    .max(old.map_or(0, |old| compute_item_size(&owned_key, old)))
                    .div_ceil(1024) as f64;
                match old {
                    Some(old) if old.version >= item.version => PutOutcome::Conflict(old.clone()),
                    _ => (state.items.insert(owned_key, item), PutOutcome::Stored).1,
                }
            },
        )
        .await
    }

    async fn list_items(&self, partition: &str, after: Option<&str>) -> PortResult<Page<Item>> {
        let (start_key, max_entries) =
            (Key { partition: partition.into(), sort: after.unwrap_or_default().into() }, self.choose_page_length());
        self.call_port(
            || format!("list {partition}"),
            move |state| {
                let entries = state
                    .items
                    .range(&start_key..)
                    .filter(|(key, _)| **key != start_key)
                    .take_while(|(key, _)| key.partition == start_key.partition);
                let (page, bytes) = build_page(
                    entries.map(|(key, item)| (key.sort.clone(), item.clone(), compute_item_size(key, item))),
                    max_entries,
                );
                state.usage.read_units += bytes.max(1).div_ceil(4096) as f64;
                page
            },
        )
        .await
    }

    async fn delete_item(&self, key: &Key) -> PortResult<()> {
        let owned_key = key.clone();
        self.call_port(
            || format!("delete {} {}", key.partition, key.sort),
            move |state| {
                state.usage.write_units += state
                    .items
                    .remove(&owned_key)
                    .map_or(1, |item| compute_item_size(&owned_key, &item).div_ceil(1024))
                    as f64;
            },
        )
        .await
    }
}

#[async_trait]
impl Queue for Process {
    async fn send_message(&self, _: Stage, message: String, delay: Duration) -> PortResult<()> {
        assert!(delay <= Duration::from_secs(900) && delay.subsec_nanos() == 0, "SQS refuses a delay of {delay:?}");
        let (enqueue, text) = (self.enqueue.clone(), message.clone());
        self.call_port(
            || format!("send {message} in {delay:?}"),
            move |state| {
                state.usage.messages += 1.0;
                enqueue(text, delay);
            },
        )
        .await
    }

    fn get_delay_resolution(&self) -> Duration {
        Duration::from_secs(1)
    }
}

#[async_trait]
impl BlobStore for Process {
    async fn put_blob(&self, name: &BlobKey, bytes: Bytes) -> PortResult<()> {
        let owned_key = name.to_string();
        self.call_port(
            || format!("put {name}"),
            move |state| {
                state.usage.puts += 1.0;
                state.blobs.insert(owned_key, bytes);
            },
        )
        .await
    }

    async fn get_blob(&self, name: &BlobKey) -> PortResult<Option<Bytes>> {
        let owned_key = name.to_string();
        self.call_port(
            || format!("get {name}"),
            move |state| {
                state.usage.gets += 1.0;
                state.blobs.get(&owned_key).cloned()
            },
        )
        .await
    }

    async fn get_blob_range(&self, name: &BlobKey, offset: u64, length: u64) -> PortResult<Bytes> {
        let blob = BlobStore::get_blob(self, name).await?.ok_or_else(|| PortError(format!("no blob {name}")))?;
        assert!((offset as usize) < blob.len(), "S3 refuses a range past the end");
        Ok(blob.slice(offset as usize..blob.len().min((offset + length) as usize)))
    }

    async fn find_blob(&self, name: &BlobKey) -> PortResult<Option<BlobMetadata>> {
        Ok(BlobStore::get_blob(self, name)
            .await?
            .map(|blob| BlobMetadata { size: blob.len() as u64, etag: compute_etag(&blob) }))
    }

    async fn replace_blob(&self, name: &BlobKey, etag: Option<&str>, bytes: Bytes) -> PortResult<bool> {
        let (owned_key, etag) = (name.to_string(), etag.map(str::to_owned));
        self.call_port(
            || format!("replace {name}"),
            move |state| {
                state.usage.puts += 1.0;
                (state.blobs.get(&owned_key).map(compute_etag) == etag)
                    .then(|| state.blobs.insert(owned_key, bytes))
                    .is_some()
            },
        )
        .await
    }

    async fn list_blobs(&self, directory: &BlobKey, after: Option<&str>) -> PortResult<Page<u64>> {
        let prefix = format!("{directory}/");
        let (start_key, max_entries) = (after.unwrap_or(&prefix).to_owned(), self.choose_page_length());
        self.call_port(
            || format!("list {directory}"),
            move |state| {
                state.usage.puts += 1.0;
                let entries = state
                    .blobs
                    .range(start_key.clone()..)
                    .filter(|(name, _)| **name != start_key)
                    .take_while(|(name, _)| name.starts_with(&prefix));
                build_page(entries.map(|(name, blob)| (name.clone(), blob.len() as u64, 0)), max_entries).0
            },
        )
        .await
    }

    async fn delete_blob(&self, name: &BlobKey) -> PortResult<()> {
        let owned_key = name.to_string();
        self.call_port(|| format!("delete {name}"), move |state| drop(state.blobs.remove(&owned_key))).await
    }

    fn get_min_part_size(&self) -> usize {
        MIN_PART_BYTES
    }

    async fn create_upload(&self, name: &BlobKey) -> PortResult<String> {
        self.call_port(
            || format!("begin {name}"),
            |state| {
                let id = state.rng.u64(..).to_string();
                state.usage.puts += 1.0;
                state.uploads.insert(id.clone(), BTreeMap::new());
                id
            },
        )
        .await
    }

    async fn upload_part(&self, name: &BlobKey, upload: &str, part: Part) -> PortResult<String> {
        let (upload, part_etag) = (upload.to_owned(), format!("{}/{}", part.number, part.bytes.len()));
        let stored = self.call_port(
            || format!("part {name}"),
            move |state| {
                state.usage.puts += 1.0;
                state.uploads.get_mut(&upload).map(|parts| drop(parts.insert(part.number, part.bytes)))
            },
        );
        stored.await?.map(|()| part_etag).ok_or_else(|| PortError("NoSuchUpload".into()))
    }

    async fn complete_upload(&self, name: &BlobKey, upload: &str, part_etags: &[String]) -> PortResult<bool> {
        let (owned_key, upload, part_etags) = (name.to_string(), upload.to_owned(), part_etags.to_vec());
        self.call_port(
            || format!("join {name}"),
            move |state| {
                let Some(parts) = state.uploads.remove(&upload) else { return false };
                assert!(
                    parts.iter().map(|(number, bytes)| format!("{number}/{}", bytes.len())).eq(part_etags),
                    "InvalidPart"
                );
                assert!(parts.values().rev().skip(1).all(|part| part.len() >= MIN_PART_BYTES), "EntityTooSmall");
                state.usage.puts += 1.0;
                state.blobs.insert(owned_key, parts.into_values().collect::<Vec<_>>().concat().into());
                true
            },
        )
        .await
    }

    fn is_reserved_location(&self, _: &str) -> bool {
        false
    }

    fn get_location(&self, name: &BlobKey) -> String {
        name.to_string()
    }
}

/// The simulated jobs have no secrets.
#[async_trait]
impl SecretStore for Process {
    async fn get_secret(&self, _: &str) -> PortResult<Option<String>> {
        Ok(None)
    }

    fn get_secret_setup_hint(&self, _: &str) -> String {
        String::new()
    }

    async fn get_credential(&self, _: &str) -> PortResult<Option<String>> {
        Ok(None)
    }

    async fn put_credential(&self, _: &str, _: &str) -> PortResult<()> {
        Err(PortError("the simulator stores no credentials".into()))
    }

    async fn try_lock_credential(&self, _: &str) -> PortResult<Option<paceline_engine::ports::CredentialLock>> {
        Err(PortError("the simulator stores no credentials".into()))
    }
}

/// A table of ids and keys, which takes long enough to read that intake needs several invocations.
impl InputReader for Process {
    fn read_batches(&self, request: ReadRequest) -> BoxStream<'static, paceline_engine::Result<RowBatch>> {
        let world = self.world.clone();
        let first_row = request.position.map_or(0, |position| position.parse().expect("our own position"));
        let file = match &request.input {
            InputRef::Object { object, .. } if let Ok(index) = object.key.parse::<usize>() => {
                Some(world.with_state(|state| state.files[index].clone()))
            }
            _ => None,
        };
        let row_count = file.as_ref().map_or(world.scenario.row_count, |file| file.rows.len() as u64);
        let starts = (first_row..row_count.max(1)).step_by(world.scenario.segment_rows as usize);
        let read_batch = move |start: u64| {
            let (scenario, mut rows) = (&world.scenario, RowBuffer::default());
            let end = row_count.min(start + scenario.segment_rows);
            for row in start + 1..=end {
                let generate_cells = || vec![row.to_string(), scenario.get_row_key(row).to_string()];
                let cells = file.as_ref().map_or_else(generate_cells, |file| file.rows[row as usize - 1].clone());
                cells.iter().for_each(|cell| rows.push_cell(Cell::Text(cell)));
                rows.end_row();
            }
            let columns = file
                .as_ref()
                .map_or(&["id", "key"][..], |file| &file.columns)
                .iter()
                .map(|name| name.to_string())
                .collect();
            let (position, millis) =
                ((end < row_count).then(|| end.to_string()), if scenario.segment_rows < 100 { 400 } else { 10 });
            async move {
                tokio::time::sleep(Duration::from_millis(millis)).await;
                Ok(RowBatch { rows, columns, is_table: true, position, ..RowBatch::default() })
            }
        };
        futures::stream::iter(starts).then(read_batch).boxed()
    }
}
