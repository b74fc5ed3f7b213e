//! Runs on the deployed template, from the upload to the done step.

use std::collections::BTreeMap;
use std::time::Duration;

use paceline_engine::Stage;
use paceline_tests::emulator::Deployment;
use paceline_tests::{MockApi, Request, Response, TestDirectory, create_numbered_csv};
use serde_json::json;

/// Two steps, of which the second uses the first's response, and a done step.
pub const STEPS: &str = r#"
[[steps]]
name = "create"
type = "http"
url = "API/create"

[[steps]]
name = "tag"
type = "http"
url = "API/tag/{{ steps.create.body.ref }}"

[[done]]
type = "http"
url = "API/done"
json = { ok = "{{ summary.ok }}" }
"#;

/// Responds to the requests of [`STEPS`].
pub fn respond_to_steps(request: &Request) -> Response {
    match request.path.as_str() {
        "/create" => Response::from_json(201, json!({ "ref": format!("r{}", request.get_id()) })),
        _ => Response::from_status(200),
    }
}

/// The ids that were sent to a path, in order of id.
pub fn get_sorted_ids(api: &MockApi, path: &str) -> Vec<usize> {
    let mut ids: Vec<usize> = api.get_requests_to(path).iter().map(Request::get_id).collect();
    ids.sort_unstable();
    ids
}

/// Checks that [`STEPS`] ran exactly once for each of `row_count` rows, and the done step once after them.
#[track_caller]
pub fn assert_sent_once(api: &MockApi, row_count: usize) {
    for path in ["/create", "/tag"] {
        assert_eq!(get_sorted_ids(api, path), (1..=row_count).collect::<Vec<_>>(), "{path}");
    }
    let done = api.get_requests_to("/done");
    assert_eq!(
        done.iter().map(|done| (done.number, done.parse_json())).collect::<Vec<_>>(),
        [(2 * row_count + 1, json!({ "ok": row_count }))]
    );
}

#[test]
fn upload_through_a_long_chain_matches_a_local_run() {
    let api = MockApi::new(|request| match request.path.as_str() {
        "/tag/r7" => {
            Response::from_json(422, json!({ "error": "not with this token", "token": request.get_header("x-token") }))
        }
        _ => respond_to_steps(request),
    });
    let steps = STEPS.replace("name = \"tag\"", "name = \"tag\"\nheaders = { x-token = \"{{ secret('TOKEN') }}\" }");
    let job = format!("[chunk]\nsize = 2\npause = \"3s\"\n{steps}");
    let deployment = Deployment::new(TestDirectory::with_job(&api, &job, &create_numbered_csv(44)), &[]);
    deployment
        .run_cli("push job.toml")
        .assert_exit_code(2)
        .assert_output_contains(&format!("/paceline/{}/secrets/TOKEN", deployment.stack.name));
    deployment.set_secret("TOKEN", "hunter2-token");
    deployment.run_cli("push job.toml").assert_exit_code(0);
    deployment.upload_file("rows.csv", "job/march rows+1 100%.csv");

    // A pause of 3 s is an SQS delay, and nothing is invoked meanwhile. A few of them are enough.
    api.wait_for_requests(16);
    deployment.run_cli("tune last --chunk-pause 0s").assert_exit_code(0);
    let creates = api.get_requests_to("/create");
    assert!(creates[6].received_at - creates[0].received_at >= Duration::from_secs(9));

    let summary = deployment.fetch_outputs(&deployment.wait_for_runs(1)[0]);
    assert_eq!(
        json!([summary["input"], summary["ok"], summary["failed"]]),
        json!(["job/march rows+1 100%.csv", 43, 1])
    );
    assert_eq!(
        (get_sorted_ids(&api, "/tag").len(), api.get_requests_to("/done").len(), api.get_request_count()),
        (44, 1, 89)
    );
    assert_eq!(api.get_requests_to("/tag")[0].get_header("x-token"), "hunter2-token");
    deployment.wait_until_idle();

    let chunks = deployment.find_log_entries(Stage::Worker, "chunk recorded");
    let request_ids =
        chunks.iter().filter(|line| line["Requests"] != 0).map(|line| line["requestId"].as_str().unwrap());
    assert!(request_ids.collect::<std::collections::BTreeSet<_>>().len() >= 22);
    assert_eq!(chunks.iter().map(|line| line["RowsOk"].as_u64().unwrap()).sum::<u64>(), 43);
    let failed = &deployment.find_log_entries(Stage::Worker, "failed")[0];
    assert_eq!(json!([failed["run"], failed["chunk"], failed["row"]]), json!([summary["run"], 4, 7]));
    assert!(Stage::ALL.iter().all(|stage| !deployment.read_log(*stage).contains("hunter2")));

    let local = TestDirectory::with_job(&api, &steps, &create_numbered_csv(44)).with_env("TOKEN", "hunter2-token");
    local.run_job().assert_exit_code(3);
    assert_eq!(deployment.directory.read_file("out/results.jsonl"), local.read_file("out/results.jsonl"));
}

#[test]
fn four_lanes_run_concurrently_and_preserve_key_and_result_order() {
    const LATENCY: u64 = 100;
    let api = MockApi::new(|request| respond_to_steps(request).with_delay_millis(LATENCY));
    let csv = (1..=80).fold("id,team\n".to_owned(), |csv, id| csv + &format!("{id},team {}\n", id % 20));
    let job = format!("key = \"team\"\nlanes = 4\nconcurrency = 1\n{STEPS}");
    let deployment = Deployment::new(TestDirectory::with_job(&api, &job, &csv), &[]);
    deployment.run_cli("push job.toml").assert_exit_code(0);
    deployment.upload_file("rows.csv", "job/rows.csv");
    deployment.fetch_outputs(&deployment.wait_for_runs(1)[0]);

    assert_sent_once(&api, 80);
    assert_eq!(deployment.directory.get_rows_with_status("ok"), (1..=80).collect::<Vec<_>>());
    let mut last_of_team = BTreeMap::new();
    for request in api.get_requests_to("/create") {
        assert!(last_of_team.insert(request.get_id() % 20, request.get_id()) < Some(request.get_id()));
    }
    // One lane has one request in flight at a time.
    let overlaps = |pair: &[Request]| pair[1].received_at - pair[0].received_at < Duration::from_millis(LATENCY);
    assert!(api.get_requests().windows(2).any(overlaps));
    let chunks = deployment.find_log_entries(Stage::Worker, "chunk recorded");
    for lane in 0..4 {
        assert!(chunks.iter().any(|line| line["chain"] == format!("lane-0-{lane}") && line["RowsOk"] != 0));
    }
}

#[test]
fn two_runs_share_one_rate_limit() {
    let api = MockApi::accept_all();
    let job = "[vars]\nrun = \"\"\n[[steps]]\ntype = \"http\"\nurl = \"API/{{ vars.run }}\"\nrate = \"5/s\"";
    let deployment = Deployment::new(TestDirectory::with_job(&api, job, &create_numbered_csv(25)), &[]);
    deployment.run_cli("push job.toml").assert_exit_code(0);
    deployment.directory.write_file("other.csv", create_numbered_csv(26));
    let runs = ["rows.csv --var run=a", "other.csv --var run=b"];
    for run in runs.map(|run| deployment.spawn_cli(&format!("submit job {run} --wait"))) {
        run.wait().assert_exit_code(0);
    }

    let (requests, a, b) = (api.get_requests(), api.get_requests_to("/a"), api.get_requests_to("/b"));
    assert_eq!((a.len(), b.len()), (25, 26));
    assert!(a[0].number < b[25].number && b[0].number < a[24].number, "the runs did not overlap");
    // A busy machine can delay a request between its permit and its arrival, which adds one to a window.
    // Runs that did not share the limit would add five.
    for window in requests.windows(7) {
        assert!(
            window[6].received_at - window[0].received_at >= Duration::from_secs(1),
            "requests {} on",
            window[0].number
        );
    }
    assert!(requests[50].received_at - requests[0].received_at >= Duration::from_millis(9_500));
}

#[test]
fn retry_sends_only_the_failed_step_of_the_failed_rows() {
    let api = MockApi::new(|request| match request.path.starts_with("/tag") && request.get_id() % 50 == 0 {
        true if request.get_header("x-fixed").is_empty() => Response::from_status(422),
        _ => respond_to_steps(request),
    });
    let deployment = Deployment::new(TestDirectory::with_job(&api, STEPS, &create_numbered_csv(300)), &[]);
    deployment.run_cli("push job.toml").assert_exit_code(0);
    let first = deployment.run_cli("submit job rows.csv --wait --json").assert_exit_code(3).parse_json();
    assert_eq!((&first["ok"], &first["failed"], api.get_request_count()), (&json!(294), &json!(6), 601));

    let fixed = deployment
        .directory
        .read_file("job.toml")
        .replace("name = \"tag\"", "name = \"tag\"\nheaders = { x-fixed = \"1\" }");
    deployment.directory.write_file("fixed.toml", fixed);
    deployment.run_cli("retry last --job fixed.toml").assert_exit_code(0);
    let summary = deployment.fetch_outputs(&deployment.wait_for_runs(1)[0]);

    let mut retried_paths: Vec<String> =
        api.get_requests().split_off(601).into_iter().map(|request| request.path).collect();
    retried_paths.sort();
    assert_eq!(retried_paths, [100, 150, 200, 250, 300, 50].map(|id| format!("/tag/r{id}")));
    assert_eq!((&summary["ok"], deployment.directory.get_rows_with_status("ok").len()), (&json!(300), 300));
}
