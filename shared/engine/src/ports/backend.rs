//! The services that hold a run's state and trigger its invocations.

use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;
use bytes::Bytes;
use futures::future::BoxFuture;

use crate::model::{BlobKey, PortError, Stage};

pub type PortResult<T> = Result<T, PortError>;

#[derive(Clone)]
pub struct Ports {
    pub store: Arc<dyn KeyValueStore>,
    pub queue: Arc<dyn Queue>,
    pub blobs: Arc<dyn BlobStore>,
    pub secret_store: Arc<dyn SecretStore>,
}

/// Both parts are compared exactly, and are never interpreted as paths.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord)]
pub struct Key {
    pub partition: String,
    pub sort: String,
}

impl std::fmt::Display for Key {
    fn fmt(&self, formatter: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(formatter, "the item {}/{}", self.partition, self.sort)
    }
}

#[derive(Debug, Clone, PartialEq)]
pub struct Item {
    pub version: u64,
    pub body: Bytes,
}

#[derive(Debug, Clone, PartialEq)]
pub enum PutOutcome {
    Stored,
    /// The existing item, whose version is the same or higher.
    Conflict(Item),
}

/// Part of a listing, sorted by name.
#[derive(Debug, Clone, PartialEq)]
pub struct Page<T> {
    pub entries: Vec<(String, T)>,
    /// The `after` argument for the next page. An empty page may still have one.
    pub next: Option<String>,
}

/// Small items, with strongly consistent reads and durable writes.
#[async_trait]
pub trait KeyValueStore: Send + Sync {
    /// Whether compressing small state saves more than it costs.
    fn is_billed_by_size(&self) -> bool {
        true
    }

    async fn get_item(&self, key: &Key) -> PortResult<Option<Item>>;

    /// Stores `item` only if `key` is absent or holds a lower version.
    ///
    /// The engine builds compare-and-swap, leases and fencing on this one condition.
    async fn put_item(&self, key: &Key, item: Item) -> PortResult<PutOutcome>;

    async fn list_items(&self, partition: &str, after: Option<&str>) -> PortResult<Page<Item>>;

    async fn delete_item(&self, key: &Key) -> PortResult<()>;
}

pub const MAX_DELAY: Duration = Duration::from_secs(900);

/// Messages may be delivered late, twice or never.
#[async_trait]
pub trait Queue: Send + Sync {
    /// `delay` is at most [`MAX_DELAY`], and a multiple of [`Queue::get_delay_resolution`].
    async fn send_message(&self, stage: Stage, message: String, delay: Duration) -> PortResult<()>;

    fn get_delay_resolution(&self) -> Duration;
}

/// One part of a multipart upload.
pub struct Part {
    /// Counts from 1.
    pub number: u32,
    pub offset: u64,
    pub bytes: Bytes,
}

#[derive(Debug, Clone, PartialEq)]
pub struct BlobMetadata {
    pub size: u64,
    /// Changes whenever the content does.
    pub etag: String,
}

/// Large values, written atomically and durably.
#[async_trait]
pub trait BlobStore: Send + Sync {
    async fn put_blob(&self, key: &BlobKey, bytes: Bytes) -> PortResult<()>;

    async fn get_blob(&self, key: &BlobKey) -> PortResult<Option<Bytes>>;

    /// Up to `length` bytes from `offset`, which must lie inside the blob.
    async fn get_blob_range(&self, key: &BlobKey, offset: u64, length: u64) -> PortResult<Bytes>;

    async fn find_blob(&self, key: &BlobKey) -> PortResult<Option<BlobMetadata>>;

    /// Writes the blob only if it has `etag` or, for `None`, does not exist. Returns whether it did.
    async fn replace_blob(&self, key: &BlobKey, etag: Option<&str>, bytes: Bytes) -> PortResult<bool>;

    /// The keys and sizes of the blobs at any depth under `prefix/`.
    async fn list_blobs(&self, prefix: &BlobKey, after: Option<&str>) -> PortResult<Page<u64>>;

    async fn delete_blob(&self, key: &BlobKey) -> PortResult<()>;

    /// Deletes what the backend keeps under `prefix/` besides blobs, such as empty directories and unfinished uploads.
    async fn delete_unfinished_uploads_and_directories(&self, _prefix: &BlobKey) -> PortResult<()> {
        Ok(())
    }

    /// The minimum size of every part but the last.
    fn get_min_part_size(&self) -> usize;

    /// Returns the upload's id.
    async fn create_upload(&self, key: &BlobKey) -> PortResult<String>;

    /// Returns the part's ETag, for `complete_upload`.
    async fn upload_part(&self, key: &BlobKey, upload_id: &str, part: Part) -> PortResult<String>;

    /// Returns false if there is no such upload, as after an earlier call that succeeded.
    async fn complete_upload(&self, key: &BlobKey, upload_id: &str, part_etags: &[String]) -> PortResult<bool>;

    /// Whether `location`, a canonical path or an S3 URL, belongs to this backend's state.
    fn is_reserved_location(&self, location: &str) -> bool;

    /// The path or URL at which a user finds the blob.
    fn get_location(&self, key: &BlobKey) -> String;
}

/// The secrets that users set, and the credentials that steps store between invocations.
#[async_trait]
pub trait SecretStore: Send + Sync {
    async fn get_secret(&self, name: &str) -> PortResult<Option<String>>;

    /// Tells a user how to set the secret `name`.
    fn get_secret_setup_hint(&self, name: &str) -> String;

    async fn get_credential(&self, name: &str) -> PortResult<Option<String>>;

    async fn put_credential(&self, name: &str, value: &str) -> PortResult<()>;

    /// Excludes every other holder of this store from the credential `name`. `None` if one of them has the lock.
    async fn try_lock_credential(&self, name: &str) -> PortResult<Option<CredentialLock>>;
}

/// A lock that is not released ends with its process, or expires.
pub struct CredentialLock(BoxFuture<'static, ()>);

impl CredentialLock {
    pub fn new(release: impl Future<Output = ()> + Send + 'static) -> Self {
        Self(Box::pin(release))
    }

    pub async fn release(self) {
        self.0.await;
    }
}
