//! S3's notification of an upload.

use paceline_engine::ports::Object;
use serde::Deserialize;

use crate::s3::{decode_key, normalize_version_id, unquote_etag};

/// A file that has arrived in a bucket.
#[derive(Debug, PartialEq)]
pub struct Upload {
    /// The same each time this notification is delivered, and different for another upload of the same bytes.
    pub identity: String,
    pub object: Object,
}

#[derive(Deserialize)]
#[serde(untagged)]
enum Notification {
    Events {
        #[serde(rename = "Records")]
        records: Vec<Record>,
    },
    /// Sent once, when the bucket is configured.
    Test {
        #[serde(rename = "Event")]
        event: String,
    },
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct Record {
    event_name: String,
    s3: S3Entity,
}

#[derive(Deserialize)]
struct S3Entity {
    bucket: BucketEntity,
    object: ObjectEntity,
}

#[derive(Deserialize)]
struct BucketEntity {
    name: String,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct ObjectEntity {
    key: String,
    #[serde(default)]
    size: u64,
    e_tag: Option<String>,
    version_id: Option<String>,
    sequencer: Option<String>,
}

impl Upload {
    /// The files that a message announces, which may be none. `None` if it is not from S3.
    pub fn parse(message: &str) -> Option<Vec<Upload>> {
        match serde_json::from_str(message).ok()? {
            Notification::Events { records } => Some(records.into_iter().filter_map(Upload::from_record).collect()),
            Notification::Test { event } => (event == "s3:TestEvent").then(Vec::new),
        }
    }

    fn from_record(Record { event_name, s3: S3Entity { bucket, object } }: Record) -> Option<Upload> {
        let (key, etag) = (decode_key(&object.key), unquote_etag(object.e_tag.as_deref()));
        // The console marks a directory with the first of these, and Hadoop with the second.
        let is_directory_marker = object.size == 0 && (key.ends_with('/') || key.ends_with("_$folder$"));
        if is_directory_marker || !event_name.contains("ObjectCreated:") {
            return None;
        }
        let version = normalize_version_id(object.version_id);
        let pin = version.clone().unwrap_or_else(|| format!("{etag}-{}", object.sequencer.unwrap_or_default()));
        let identity = format!("upload/{pin}/{}/{key}", bucket.name);
        Some(Upload { identity, object: Object { bucket: bucket.name, key, version, etag, size: object.size } })
    }
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;

    fn parse_event(event: &str, object: Value) -> Vec<Upload> {
        let record = json!({ "eventName": event, "s3": { "bucket": { "name": "inbox" }, "object": object } });
        Upload::parse(&json!({ "Records": [record] }).to_string()).unwrap()
    }

    #[test]
    fn a_key_is_decoded_exactly_once() {
        for event in ["ObjectCreated:Put", "ObjectCreated:Copy", "ObjectCreated:CompleteMultipartUpload"] {
            let uploads = parse_event(event, json!({ "key": "job/a+b%2Bc%2520%C3%A9.csv", "size": 3, "eTag": "e" }));
            assert_eq!(uploads[0].object.key, "job/a b+c%20é.csv");
        }
    }

    #[test]
    fn only_a_redelivery_has_the_same_identity() {
        let identity = |version: &str, sequencer: &str| {
            let object = json!({ "key": "j/a", "size": 3, "eTag": "e", "versionId": version, "sequencer": sequencer });
            parse_event("ObjectCreated:Put", object).remove(0).identity
        };
        assert_eq!(identity("v1", "0A"), identity("v1", "0A"));
        assert_ne!(identity("v1", "0A"), identity("v2", "0B"));
        assert_ne!(identity("null", "0A"), identity("null", "0B"));
    }

    #[test]
    fn test_events_directories_and_removals_yield_no_upload() {
        assert_eq!(Upload::parse(r#"{"Service":"Amazon S3","Event":"s3:TestEvent","Bucket":"inbox"}"#), Some(vec![]));
        assert_eq!(parse_event("ObjectCreated:Put", json!({ "key": "job%2F", "size": 0, "eTag": "e" })), []);
        assert_eq!(parse_event("ObjectRemoved:Delete", json!({ "key": "job/a.csv" })), []);
        assert_eq!(Upload::parse(r#"{"job":"a"}"#), None);
    }
}
