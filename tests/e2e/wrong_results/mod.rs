//! Jobs and inputs that could end `ok` with the wrong data sent, each with its right result.

mod batches;
mod databases_and_mail;
mod doubts;
mod expressions;
mod limits;
mod masking;
mod pagination;
mod reporting;
mod requests;
mod responses;
mod secrets;
mod tables;
mod workbooks;

use paceline_tests::{MockApi, TestDirectory};
use serde_json::Value;

use crate::http::create_http_job;

/// A directory whose job has one `http` step with `keys` that calls `API/`.
fn create_directory(api: &MockApi, keys: &str, csv: &str) -> TestDirectory {
    TestDirectory::with_job(api, &create_http_job(&format!("url = 'API/'\nconcurrency = 1\n{keys}")), csv)
}

fn get_bodies(api: &MockApi) -> Vec<String> {
    api.get_requests().iter().map(|request| request.get_text().to_owned()).collect()
}

fn get_statuses(directory: &TestDirectory) -> Vec<Value> {
    directory.read_results().iter().map(|result| result["status"].clone()).collect()
}

#[track_caller]
fn assert_row_error(directory: &TestDirectory, row_number: usize, expected: &str) {
    let result = &directory.read_results()[row_number - 1];
    assert!(result["error"]["message"].as_str().is_some_and(|message| message.contains(expected)), "{result}");
}
