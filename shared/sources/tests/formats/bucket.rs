//! A bucket in memory, for the tests and for the `intake_speed` example.

use std::ops::Range;

use async_trait::async_trait;
use bytes::Bytes;
use paceline_engine::ports::{Object, ObjectMetadata, ObjectStore, Page, PortError, PortResult};

/// Holds one object. A read that ends after `readable_bytes` returns `later_result`.
pub struct Bucket {
    pub bytes: Bytes,
    pub readable_bytes: u64,
    pub later_result: PortResult<Option<Bytes>>,
}

impl Bucket {
    pub fn with_object(bytes: Vec<u8>) -> Self {
        Self { bytes: bytes.into(), readable_bytes: u64::MAX, later_result: Ok(None) }
    }
}

fn create_denied_error<T>() -> PortResult<T> {
    Err(PortError("this bucket allows only reading".into()))
}

#[async_trait]
impl ObjectStore for Bucket {
    async fn read_object_range(&self, _: &Object, range: Range<u64>) -> PortResult<Option<Bytes>> {
        match range.end <= self.readable_bytes {
            true => Ok(Some(self.bytes.slice(range.start as usize..range.end as usize))),
            false => self.later_result.clone(),
        }
    }

    async fn find_object(&self, _: &str, _: &str) -> PortResult<Option<Object>> {
        create_denied_error()
    }

    async fn list_objects(&self, _: &str, _: &str, _: Option<&str>) -> PortResult<Page<ObjectMetadata>> {
        create_denied_error()
    }

    async fn upload_file(&self, _: &str, _: &str, _: std::fs::File) -> PortResult<()> {
        create_denied_error()
    }
}
