//! The calls to S3 that the work bucket and the user's buckets have in common.

use std::fmt;
use std::ops::Range;

use aws_sdk_s3::error::ProvideErrorMetadata;
use aws_sdk_s3::operation::get_object::builders::GetObjectFluentBuilder;
use aws_sdk_s3::operation::put_object::builders::PutObjectFluentBuilder;
use aws_sdk_s3::types::{ChecksumAlgorithm, CompletedMultipartUpload, CompletedPart, EncodingType};
use bytes::Bytes;
use paceline_engine::ports::{Object, ObjectMetadata, Page, PortError, PortResult};

use crate::clients::Aws;
use crate::error::{ResultExt, get_http_status};

/// S3's minimum size for every part but the last.
pub(crate) const MIN_PART_BYTES: usize = 5 << 20;

/// A key in a bucket.
pub(crate) struct S3Location<'a> {
    s3: &'a aws_sdk_s3::Client,
    bucket: &'a str,
    key: &'a str,
}

impl Aws {
    pub(crate) async fn locate_object<'a>(&'a self, bucket: &'a str, key: &'a str) -> PortResult<S3Location<'a>> {
        Ok(S3Location { s3: self.get_s3().await?, bucket, key })
    }
}

impl fmt::Display for S3Location<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "s3://{}/{}", self.bucket, self.key)
    }
}

/// Notifications and listings give keys form-encoded.
pub(crate) fn decode_key(key: &str) -> String {
    percent_encoding::percent_decode_str(&key.replace('+', " ")).decode_utf8_lossy().into_owned()
}

/// Headers and listings quote an ETag, and notifications do not.
pub(crate) fn unquote_etag(etag: Option<&str>) -> String {
    etag.unwrap_or_default().trim_matches('"').to_owned()
}

/// The version "null" belongs to whatever was last written while versioning was off, so it pins nothing.
pub(crate) fn normalize_version_id(version: Option<String>) -> Option<String> {
    version.filter(|version| !version.is_empty() && version != "null")
}

/// A browser that is given a link to an output should not have to sniff its type.
fn guess_content_type(key: &str) -> &'static str {
    match key.rsplit('.').next() {
        Some("html") => "text/html; charset=utf-8",
        Some("csv") => "text/csv",
        Some("json") => "application/json",
        _ => "application/octet-stream",
    }
}

impl S3Location<'_> {
    pub async fn head_object(&self) -> PortResult<Option<Object>> {
        let response = match self.s3.head_object().bucket(self.bucket).key(self.key).send().await {
            Err(error) if get_http_status(&error) == Some(404) => return Ok(None),
            result => result.add_context(format_args!("look up {self}"))?,
        };
        Ok(Some(Object {
            bucket: self.bucket.to_owned(),
            key: self.key.to_owned(),
            etag: unquote_etag(response.e_tag()),
            size: response.content_length.unwrap_or(0) as u64,
            version: normalize_version_id(response.version_id),
        }))
    }

    /// `None` if there is no such object, or none that meets the conditions that `add_conditions` adds.
    pub async fn get_object(
        &self,
        range: Option<Range<u64>>,
        add_conditions: impl FnOnce(GetObjectFluentBuilder) -> GetObjectFluentBuilder,
    ) -> PortResult<Option<Bytes>> {
        let header = range.as_ref().map(|range| format!("bytes={}-{}", range.start, range.end - 1));
        let response = match add_conditions(self.s3.get_object().bucket(self.bucket).key(self.key).set_range(header))
            .send()
            .await
        {
            Err(error)
                if matches!(get_http_status(&error), Some(404 | 412 | 416)) && error.code() != Some("NoSuchBucket") =>
            {
                return Ok(None);
            }
            result => result.add_context(format_args!("read {self}"))?,
        };
        let body =
            response.body.collect().await.map_err(|error| PortError(format!("could not read {self}: {error}")))?;
        let body = body.into_bytes();
        // Some stores that speak S3 ignore the range, at least for an older version, and send the whole object.
        let clamp_offset = |offset: u64| offset.min(body.len() as u64) as usize;
        Ok(Some(match range.filter(|_| response.content_range.is_none()) {
            Some(range) => body.slice(clamp_offset(range.start)..clamp_offset(range.end)),
            None => body,
        }))
    }

    pub async fn put_object(&self, bytes: Bytes) -> PortResult<()> {
        self.build_put_request(bytes).send().await.add_context(format_args!("write {self}")).map(drop)
    }

    /// Returns false if the object does not have this ETag or, for `None`, exists.
    pub async fn replace_object(&self, etag: Option<&str>, bytes: Bytes) -> PortResult<bool> {
        let request = match etag {
            Some(etag) => self.build_put_request(bytes).if_match(format!("\"{etag}\"")),
            None => self.build_put_request(bytes).if_none_match("*"),
        };
        match request.send().await {
            Err(error) if matches!(get_http_status(&error), Some(409 | 412)) || error.code() == Some("NoSuchKey") => {
                Ok(false)
            }
            result => result.add_context(format_args!("write {self}")).map(|_| true),
        }
    }

    fn build_put_request(&self, bytes: Bytes) -> PutObjectFluentBuilder {
        self.s3
            .put_object()
            .bucket(self.bucket)
            .key(self.key)
            .content_type(guess_content_type(self.key))
            .body(bytes.into())
    }

    pub async fn delete_object(&self) -> PortResult<()> {
        let result = self.s3.delete_object().bucket(self.bucket).key(self.key).send().await;
        result.add_context(format_args!("delete {self}")).map(drop)
    }

    /// The objects whose keys start with this one.
    pub async fn list_objects(&self, after: Option<&str>) -> PortResult<Page<ObjectMetadata>> {
        let request = self.s3.list_objects_v2().bucket(self.bucket).prefix(self.key);
        // XML cannot carry every character that a key may hold.
        let request = request.set_start_after(after.map(String::from)).encoding_type(EncodingType::Url);
        let mut token = None;
        // A page may be empty and not the last, as behind many delete markers, and then has no key to continue from.
        let page = loop {
            let page =
                request.clone().set_continuation_token(token).send().await.add_context(format_args!("list {self}"))?;
            token = page.next_continuation_token.clone().filter(|_| page.contents().is_empty());
            if token.is_none() {
                break page;
            }
        };
        let entry = |object: &aws_sdk_s3::types::Object| {
            let key = object.key().unwrap_or_default();
            let modified = object.last_modified().and_then(|at| jiff::Timestamp::from_second(at.secs()).ok());
            let (size, etag) = (object.size.unwrap_or(0) as u64, unquote_etag(object.e_tag()));
            let key = if page.encoding_type.is_some() { decode_key(key) } else { key.to_owned() };
            (key, ObjectMetadata { size, etag, modified: modified.unwrap_or_default() })
        };
        let entries: Vec<_> = page.contents().iter().map(entry).collect();
        let next = entries.last().filter(|_| page.is_truncated == Some(true)).map(|(key, _)| key.clone());
        Ok(Page { next, entries })
    }

    /// S3 refuses a part's checksum unless the upload declared it, and then requires it again at the end.
    pub async fn create_upload(&self) -> PortResult<String> {
        let request = self.s3.create_multipart_upload().bucket(self.bucket).key(self.key);
        let request = request.content_type(guess_content_type(self.key)).checksum_algorithm(ChecksumAlgorithm::Crc32);
        Ok(request.send().await.add_context(format_args!("begin {self}"))?.upload_id.unwrap_or_default())
    }

    /// Returns the part's checksum and ETag.
    pub async fn upload_part(&self, upload: &str, number: u32, bytes: Bytes) -> PortResult<String> {
        let request = self.s3.upload_part().bucket(self.bucket).key(self.key).upload_id(upload);
        let request = request.part_number(number as i32).checksum_algorithm(ChecksumAlgorithm::Crc32);
        let part =
            request.body(bytes.into()).send().await.add_context(format_args!("write part {number} of {self}"))?;
        Ok(format!("{} {}", part.checksum_crc32().unwrap_or_default(), part.e_tag().unwrap_or_default()))
    }

    /// Returns false if there is no such upload.
    pub async fn complete_upload(&self, upload: &str, part_etags: &[String]) -> PortResult<bool> {
        let part = |(number, part_etag): (i32, &String)| {
            let (checksum, etag) = part_etag.split_once(' ').unwrap_or_default();
            let checksum = (!checksum.is_empty()).then(|| checksum.to_owned());
            CompletedPart::builder().part_number(number).e_tag(etag).set_checksum_crc32(checksum).build()
        };
        let parts = CompletedMultipartUpload::builder().set_parts(Some((1..).zip(part_etags).map(part).collect()));
        let request = self.s3.complete_multipart_upload().bucket(self.bucket).key(self.key).upload_id(upload);
        match request.multipart_upload(parts.build()).send().await {
            Err(error) if error.code() == Some("NoSuchUpload") => Ok(false),
            result => result.add_context(format_args!("complete {self}")).map(|_| true),
        }
    }

    pub async fn abort_upload(&self, upload: &str) -> PortResult<()> {
        let request = self.s3.abort_multipart_upload().bucket(self.bucket).key(self.key).upload_id(upload);
        request.send().await.add_context(format_args!("abort the upload of {self}")).map(drop)
    }

    /// The keys and ids of up to a thousand unfinished uploads whose keys start with this one.
    pub async fn list_uploads(&self) -> PortResult<Vec<(String, String)>> {
        let page = self.s3.list_multipart_uploads().bucket(self.bucket).prefix(self.key).send().await;
        let uploads = page.add_context(format_args!("list the uploads under {self}"))?.uploads.into_iter().flatten();
        Ok(uploads.filter_map(|upload| upload.key.zip(upload.upload_id)).collect())
    }
}
