//! Inputs in S3, on the emulator.

use std::fs;

use paceline_tests::emulator::{block_on, create_unique_name, get_sdk_config};
use paceline_tests::{MockApi, Response, TestDirectory, create_numbered_csv, get_workspace_root};
use serde_json::json;

struct Bucket {
    name: String,
    client: aws_sdk_s3::Client,
}

impl Bucket {
    fn new() -> Self {
        let settings = aws_sdk_s3::config::Builder::from(get_sdk_config()).force_path_style(true);
        let bucket = Self { name: create_unique_name(), client: aws_sdk_s3::Client::from_conf(settings.build()) };
        block_on(bucket.client.create_bucket().bucket(&bucket.name).send()).unwrap();
        bucket
    }

    fn put_object(&self, key: &str, text: &str) {
        block_on(self.client.put_object().bucket(&self.name).key(key).body(Vec::from(text).into()).send()).unwrap();
    }

    fn get_object(&self, key: &str) -> Vec<u8> {
        let object = block_on(self.client.get_object().bucket(&self.name).key(key).send()).unwrap();
        block_on(object.body.collect()).unwrap().to_vec()
    }
}

const NO_EFFECT: &str = "[[steps]]\ntype = 'filter'\nkeep = 'true'\n";

#[test]
fn an_object_is_read_as_a_file_is() {
    let (bucket, directory) = (Bucket::new(), TestDirectory::new());
    bucket.put_object("in/a+b.CSV", &create_numbered_csv(30_000));
    directory.write_file("job.toml", NO_EFFECT);
    let run = |key: &str| directory.run_cli(&format!("run job.toml s3://{}/{key} --out out --json", bucket.name));
    assert_eq!(run("in/a+b.CSV").assert_exit_code(0).parse_json()["ok"], 30_000);
    assert_eq!(directory.read_results()[29_999]["input"], json!({ "id": "30000", "name": "name 30000" }));
    run("in/none.csv").assert_exit_code(2).assert_output_contains("none.csv");
}

#[test]
fn a_listing_has_a_row_for_each_object_on_every_page() {
    let (bucket, directory) = (Bucket::new(), TestDirectory::new());
    let keys: Vec<String> = (0..1010).map(|number| format!("in/{number:04} a+é.txt")).collect();
    keys.iter().for_each(|key| bucket.put_object(key, "abc"));
    bucket.put_object("in/directory/", "");
    bucket.put_object("inner.txt", "abc");
    directory.write_file("job.toml", format!("[source]\ntype = 's3'\nurl = 's3://{}/in/'\n{NO_EFFECT}", bucket.name));
    directory.run_cli("run job.toml --out out").assert_exit_code(0);
    let results = directory.read_results();
    assert_eq!(results.iter().map(|line| line["input"]["key"].as_str().unwrap()).collect::<Vec<_>>(), keys);
    assert_eq!((&results[0]["input"]["name"], &results[0]["input"]["size"]), (&json!("0000 a+é.txt"), &json!(3)));
}

#[test]
fn the_files_sample_converts_what_is_new_or_has_changed() {
    let api = MockApi::new(|request| Response::new(200, request.get_text().to_uppercase()));
    let (bucket, directory) = (Bucket::new(), TestDirectory::new().with_env("OCR_TOKEN", "ocr-token"));
    for (key, text) in [("scans/a b.pdf", "one"), ("scans/2027/c.PDF", "two"), ("scans/d.png", "no"), ("e.pdf", "no")] {
        bucket.put_object(key, text);
    }
    fs::copy(get_workspace_root().join("samples/files/files.toml"), directory.get_path("files.toml")).unwrap();
    let run = format!("run files.toml --json --var bucket={} --var api={}", bucket.name, api.url);
    assert_eq!(directory.run_cli(&run).assert_exit_code(0).parse_json()["totals"]["bytes"], 6);
    assert_eq!(
        [bucket.get_object("text/scans/a b.pdf.txt"), bucket.get_object("text/scans/2027/c.PDF.txt")],
        [b"ONE", b"TWO"]
    );

    bucket.put_object("scans/a b.pdf", "three");
    assert_eq!(directory.run_cli(&run).assert_exit_code(0).parse_json()["skipped"], 1);
    assert_eq!((api.get_request_count(), bucket.get_object("text/scans/a b.pdf.txt")), (3, b"THREE".to_vec()));
}

/// The emulator never gives such a page, so a plain server stands in for S3.
#[test]
fn listing_continues_past_empty_page() {
    let s3 = MockApi::new(|request| {
        let page = match request.path.contains("continuation-token=on") {
            true => "<IsTruncated>false</IsTruncated><Contents><Key>in/a</Key><Size>3</Size></Contents>",
            false => "<IsTruncated>true</IsTruncated><NextContinuationToken>on</NextContinuationToken>",
        };
        Response::new(200, format!("<ListBucketResult>{page}</ListBucketResult>"))
    });
    let directory = TestDirectory::new().with_env("AWS_ENDPOINT_URL", &s3.url);
    directory.write_file("job.toml", format!("[source]\ntype = 's3'\nurl = 's3://bucket/in/'\n{NO_EFFECT}"));
    assert_eq!(directory.run_cli("run job.toml --json").assert_exit_code(0).parse_json()["ok"], 1);
    assert_eq!(s3.get_request_count(), 2);
}
