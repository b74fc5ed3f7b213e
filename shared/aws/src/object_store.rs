//! The user's own buckets.

use std::ops::Range;

use async_trait::async_trait;
use bytes::Bytes;
use paceline_engine::ports::{Object, ObjectMetadata, ObjectStore, Page, PortError, PortResult};
use tokio::io::{AsyncReadExt, AsyncSeekExt};

use crate::clients::Aws;
use crate::s3::{MIN_PART_BYTES, S3Location};

const MAX_PARTS: u64 = 10_000;

#[async_trait]
impl ObjectStore for Aws {
    async fn find_object(&self, bucket: &str, key: &str) -> PortResult<Option<Object>> {
        self.locate_object(bucket, key).await?.head_object().await
    }

    async fn read_object_range(&self, object: &Object, range: Range<u64>) -> PortResult<Option<Bytes>> {
        let location = self.locate_object(&object.bucket, &object.key).await?;
        // The ETag comes first, because reading by version takes a permission that many users lack.
        let current = location
            .get_object(Some(range.clone()), |request| request.if_match(format!("\"{}\"", object.etag)))
            .await?;
        match (current, &object.version) {
            (None, Some(version)) => location.get_object(Some(range), |request| request.version_id(version)).await,
            (current, _) => Ok(current),
        }
    }

    async fn list_objects(&self, bucket: &str, prefix: &str, after: Option<&str>) -> PortResult<Page<ObjectMetadata>> {
        self.locate_object(bucket, prefix).await?.list_objects(after).await
    }

    async fn upload_file(&self, bucket: &str, key: &str, file: std::fs::File) -> PortResult<()> {
        let (location, mut parts) = (self.locate_object(bucket, key).await?, PartReader::open(file).await?);
        let first = parts.read_part().await?;
        if (first.len() as u64) < parts.size {
            return location.put_object(first).await;
        }
        let upload = location.create_upload().await?;
        let result = upload_parts(&location, &upload, first, parts).await;
        if result.is_err() {
            // The upload's error is the one to report.
            let _ = location.abort_upload(&upload).await;
        }
        result
    }
}

async fn upload_parts(
    location: &S3Location<'_>,
    upload: &str,
    mut part: Bytes,
    mut remaining_parts: PartReader,
) -> PortResult<()> {
    let mut part_etags = Vec::new();
    while !part.is_empty() {
        let part_etag;
        (part_etag, part) = futures::try_join!(
            location.upload_part(upload, part_etags.len() as u32 + 1, part),
            remaining_parts.read_part()
        )?;
        part_etags.push(part_etag);
    }
    match location.complete_upload(upload, &part_etags).await? {
        true => Ok(()),
        false => Err(PortError(format!("could not complete {location}: its parts are gone"))),
    }
}

/// A file, read one part at a time.
struct PartReader {
    file: tokio::fs::File,
    size: u64,
}

impl PartReader {
    async fn open(file: std::fs::File) -> PortResult<Self> {
        let mut file = tokio::fs::File::from_std(file);
        file.rewind().await.map_err(create_read_error)?;
        let length = file.metadata().await.map_err(create_read_error)?.len();
        Ok(Self { file, size: length.div_ceil(MAX_PARTS).max(MIN_PART_BYTES as u64) })
    }

    /// Empty at the end of the file.
    async fn read_part(&mut self) -> PortResult<Bytes> {
        let mut part = Vec::with_capacity(self.size as usize);
        (&mut self.file).take(self.size).read_to_end(&mut part).await.map_err(create_read_error)?;
        Ok(part.into())
    }
}

fn create_read_error(error: std::io::Error) -> PortError {
    PortError(format!("could not read the file to upload: {error}"))
}
