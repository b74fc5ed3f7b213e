//! `reconcile`: a lookup resolves each request in doubt, judged from the effects at the server.

use std::sync::{Arc, Mutex};

use paceline_tests::emulator::Deployment;
use paceline_tests::{MockApi, Response, TestDirectory, create_numbered_csv};
use serde_json::{Value, json};

const CREATE: &str = r#"
[[steps]]
name = "create"
type = "http"
url = "API/contacts"
headers = { X-Api-Key = "key" }
"#;
const RECONCILE: &str = r#"
[steps.reconcile]
url = "API/search"
query = { id = "{{ row.id }}" }
applied_if = "reply.body.results | length > 0"
output = { status = 201, body = "{{ reply.body.results[0] }}" }
delay = "100ms"
"#;

type Effects = Arc<Mutex<Vec<usize>>>;

/// Of every ten writes, it applies one and answers 500, and answers another 500 without applying it.
fn create_flaky_api() -> (MockApi, Effects) {
    let (effects, mut write_count) = (Effects::default(), 0);
    let log = effects.clone();
    let api = MockApi::new(move |request| {
        let mut effects = log.lock().unwrap();
        if request.get_header("x-api-key") != "key" {
            return Response::from_status(401);
        }
        if let Some(id) = request.path.strip_prefix("/search?id=").map(|id| id.parse::<usize>().unwrap()) {
            let results: Vec<Value> =
                effects.iter().filter(|effect| **effect == id).map(|id| json!({ "id": id })).collect();
            return Response::from_json(200, json!({ "results": results }));
        }
        write_count += 1;
        let rows = request.parse_json().as_array().cloned().unwrap_or(vec![request.parse_json()]);
        let ids: Vec<usize> = rows.iter().map(|row| row["id"].as_str().unwrap().parse().unwrap()).collect();
        effects.extend(&ids[..if write_count % 10 == 7 { ids.len() / 2 } else { ids.len() }]);
        Response::from_json(if [3, 7].contains(&(write_count % 10)) { 500 } else { 201 }, json!({ "id": ids[0] }))
            .with_delay_millis(5)
    });
    (api, effects)
}

#[track_caller]
fn assert_one_effect_each(effects: &Effects, row_count: usize) {
    let mut ids = effects.lock().unwrap().clone();
    ids.sort_unstable();
    assert_eq!(ids, (1..=row_count).collect::<Vec<_>>());
}

#[test]
fn server_errors_and_kills_leave_one_effect_for_each_row_and_no_doubt() {
    let (api, effects) = create_flaky_api();
    let job = format!("{CREATE}retry = {{ attempts = 20 }}{RECONCILE}");
    let directory = TestDirectory::with_job(&api, &job, &create_numbered_csv(600));
    for _ in 0..3 {
        let process = directory.spawn_job();
        api.wait_for_requests(api.get_request_count() + 100);
        process.kill();
    }
    let summary = directory.run_job().assert_exit_code(0).parse_json();
    assert!(summary["ok"] == 600 && summary["resent"].as_u64().unwrap() > 50, "{summary}");
    assert_one_effect_each(&effects, 600);
    for line in directory.read_results() {
        assert_eq!(line["steps"]["create"], json!({ "status": 201, "body": { "id": line["row"] } }));
    }
}

#[test]
fn each_row_of_a_partly_applied_batch_is_looked_up_on_a_stack() {
    let (api, effects) = create_flaky_api();
    let job = format!("{CREATE}batch = {{ size = 4 }}{}", RECONCILE.replace("100ms", "4s"));
    let deployment = Deployment::new(TestDirectory::with_job(&api, &job, &create_numbered_csv(40)), &[]);
    deployment.run_cli("push job.toml").assert_exit_code(0);
    deployment.upload_file("rows.csv", "job/rows.csv");
    assert_eq!((&deployment.wait_for_runs(1)[0]["ok"], api.get_requests_to("/search").len()), (&json!(40), 8));
    assert_one_effect_each(&effects, 40);
}

#[test]
fn retry_in_doubt_with_a_corrected_job_looks_up_before_it_sends() {
    let (api, effects) = create_flaky_api();
    let directory = TestDirectory::with_job(&api, CREATE, &create_numbered_csv(50));
    assert_eq!(directory.run_job().assert_exit_code(3).parse_json()["in_doubt"], 10);
    directory.write_file("fixed.toml", format!("{CREATE}{RECONCILE}").replace("API/", &format!("{}/", api.url)));
    directory.run_cli("retry last --in-doubt --job fixed.toml").assert_exit_code(0);
    assert_one_effect_each(&effects, 50);
}

#[test]
fn row_stays_in_doubt_unless_the_lookup_gives_a_clear_answer() {
    let html = || {
        Response::new(200, "<!doctype html><html><body>Sign in</body></html>").with_header("content-type", "text/html")
    };
    type Lookup = fn() -> Response;
    let cases: [(Lookup, &str, &str); 5] = [
        (|| Response::from_status(404), "reply.body.found", "in_doubt"),
        (|| Response::from_status(500), "reply.body.found", "in_doubt"),
        (html, "reply.body.found", "in_doubt"),
        (
            || Response::new(200, "{\"fou").with_header("content-type", "application/json"),
            "reply.body.found",
            "in_doubt",
        ),
        (|| Response::from_status(404), "reply.status == 200", "ok"),
    ];
    for (respond_to_lookup, condition, expected_status) in cases {
        let api = MockApi::new(move |request| match (request.method.as_str(), request.number) {
            ("GET", _) => respond_to_lookup(),
            (_, 1) => Response::close_connection(),
            _ => Response::from_status(200),
        });
        let lookup = format!(
            "url = \"API/search\", applied_if = \"{condition}\", delay = \"1ms\", retry = {{ backoff = \"1ms\" }}"
        );
        let directory =
            TestDirectory::with_job(&api, &format!("{CREATE}reconcile = {{ {lookup} }}"), &create_numbered_csv(1));
        directory.run_job();
        let (line, write_count) = (&directory.read_results()[0], api.get_requests_to("/contacts").len());
        assert_eq!(
            (line["status"].as_str().unwrap(), write_count),
            (expected_status, 1 + usize::from(expected_status == "ok")),
            "{line}"
        );
        assert!(
            expected_status == "ok" || line["error"]["message"].as_str().unwrap().contains("lookup failed"),
            "{line}"
        );
    }
}

#[test]
fn lookup_is_checked_and_shown_before_the_run() {
    let api = MockApi::accept_all();
    let directory = TestDirectory::with_job(&api, &format!("{CREATE}{RECONCILE}"), &create_numbered_csv(1));
    directory
        .run_cli("run job.toml rows.csv --dry-run")
        .assert_output_contains("create, if in doubt")
        .assert_output_contains("/search?id=1");
    let job = directory.read_file("job.toml");
    for (valid, invalid, message) in [
        ("query", "qeury", "unknown key `qeury`"),
        ("row.id", "row.idd", "idd"),
        ("applied_if", "#", "`applied_if` is missing"),
        ("reply.body.results | length > 0", "true", "does not read"),
    ] {
        directory.write_file("job.toml", job.replace(valid, invalid));
        directory.run_cli("check job.toml rows.csv").assert_exit_code(2).assert_output_contains(message);
    }
    assert_eq!(api.get_request_count(), 0);
}
