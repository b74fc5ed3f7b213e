//! The blobs in a stack's work bucket.

use async_trait::async_trait;
use bytes::Bytes;
use paceline_engine::ports::{BlobKey, BlobMetadata, BlobStore, Page, Part, PortError, PortResult};

use crate::clients::Aws;
use crate::s3::{MIN_PART_BYTES, S3Location};

pub(crate) struct Bucket {
    pub aws: Aws,
    pub name: String,
}

impl Bucket {
    async fn build_object_location<'a>(&'a self, key: &'a str) -> PortResult<S3Location<'a>> {
        self.aws.locate_object(&self.name, key).await
    }
}

#[async_trait]
impl BlobStore for Bucket {
    async fn put_blob(&self, key: &BlobKey, bytes: Bytes) -> PortResult<()> {
        self.build_object_location(key).await?.put_object(bytes).await
    }

    async fn get_blob(&self, key: &BlobKey) -> PortResult<Option<Bytes>> {
        self.build_object_location(key).await?.get_object(None, |request| request).await
    }

    async fn get_blob_range(&self, key: &BlobKey, offset: u64, length: u64) -> PortResult<Bytes> {
        // An empty range is malformed, and S3 answers a malformed range with the whole object.
        if length == 0 {
            return Ok(Bytes::new());
        }
        let bytes = self
            .build_object_location(key)
            .await?
            .get_object(Some(offset..offset.saturating_add(length)), |request| request)
            .await?;
        bytes.ok_or_else(|| PortError(format!("{} is missing, or shorter than {offset} bytes", self.get_location(key))))
    }

    async fn find_blob(&self, key: &BlobKey) -> PortResult<Option<BlobMetadata>> {
        Ok(self
            .build_object_location(key)
            .await?
            .head_object()
            .await?
            .map(|object| BlobMetadata { size: object.size, etag: object.etag }))
    }

    async fn replace_blob(&self, key: &BlobKey, etag: Option<&str>, bytes: Bytes) -> PortResult<bool> {
        self.build_object_location(key).await?.replace_object(etag, bytes).await
    }

    async fn list_blobs(&self, prefix: &BlobKey, after: Option<&str>) -> PortResult<Page<u64>> {
        let Page { entries, next } =
            self.build_object_location(&format!("{prefix}/")).await?.list_objects(after).await?;
        Ok(Page { entries: entries.into_iter().map(|(key, metadata)| (key, metadata.size)).collect(), next })
    }

    async fn delete_blob(&self, key: &BlobKey) -> PortResult<()> {
        self.build_object_location(key).await?.delete_object().await
    }

    fn get_min_part_size(&self) -> usize {
        MIN_PART_BYTES
    }

    async fn create_upload(&self, key: &BlobKey) -> PortResult<String> {
        self.build_object_location(key).await?.create_upload().await
    }

    async fn upload_part(&self, key: &BlobKey, upload_id: &str, part: Part) -> PortResult<String> {
        self.build_object_location(key).await?.upload_part(upload_id, part.number, part.bytes).await
    }

    async fn complete_upload(&self, key: &BlobKey, upload_id: &str, part_etags: &[String]) -> PortResult<bool> {
        self.build_object_location(key).await?.complete_upload(upload_id, part_etags).await
    }

    fn is_reserved_location(&self, location: &str) -> bool {
        location.starts_with(&format!("s3://{}/", self.name))
    }

    fn get_location(&self, key: &BlobKey) -> String {
        format!("s3://{}/{key}", self.name)
    }
}
