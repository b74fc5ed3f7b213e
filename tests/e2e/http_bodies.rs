//! The `http` step's bodies, files and batches.

use std::collections::BTreeSet;

use paceline_tests::{MockApi, Request, Response, TestDirectory, create_numbered_csv};
use serde_json::{Value, json};

use crate::http::create_http_job;

#[test]
fn forms_and_text_are_encoded_for_their_type() {
    for (keys, media_type, body) in [
        ("form = { v = '{{ row.v }}', n = [1, 2] }", "application/x-www-form-urlencoded", "v=a+b%26c%3D%C3%A9&n=1&n=2"),
        ("text = '<{{ row.v }}>'", "text/plain; charset=utf-8", "<a b&c=é>"),
        ("text = ''\nheaders.content-type = 'text/csv'", "text/csv", ""),
    ] {
        let api = MockApi::accept_all();
        TestDirectory::with_job(&api, &create_http_job(&format!("url = 'API/'\n{keys}")), "v\na b&c=é\n")
            .run_job()
            .assert_exit_code(0);
        let request = &api.get_requests()[0];
        assert_eq!((request.get_header("content-type"), request.get_text()), (media_type, body));
        assert_eq!(request.get_header("content-length"), body.len().to_string());
    }
}

#[test]
fn multipart_mixes_fields_and_files_the_same_on_every_attempt() {
    let api = MockApi::new(|request| Response::from_status(if request.number == 1 { 503 } else { 200 }));
    let job = create_http_job(
        "url = 'API/'\nroot = 'files'\nmultipart = { title = '{{ row.title }}', doc = { file = '{{ row.name }}' } }",
    );
    let directory = TestDirectory::with_job(&api, &job, "title,name\n\"two\nlines\",\"a\"\"b.txt\"\n");
    directory.write_file("files/a\"b.txt", "content");
    directory.run_job().assert_exit_code(0);
    let requests = api.get_requests();
    let boundary = requests[1].get_header("content-type").strip_prefix("multipart/form-data; boundary=").unwrap();
    let expected = "--B\r\nContent-Disposition: form-data; name=\"title\"\r\n\r\ntwo\nlines\r\n\
        --B\r\nContent-Disposition: form-data; name=\"doc\"; filename=\"a%22b.txt\"\r\nContent-Type: text/plain\r\n\r\ncontent\r\n--B--\r\n";
    assert_eq!(requests[1].get_text().replace(boundary, "B"), expected);
    assert_eq!(requests[0].body, requests[1].body);
}

#[test]
fn files_are_streamed_and_saved_only_under_the_root() {
    let api = MockApi::new(|request| Response::new(200, request.body.clone()));
    let job =
        create_http_job("method = 'PUT'\nurl = 'API/'\nroot = 'files'\nfile = '{{ row.from }}'\nsave = '{{ row.to }}'");
    let directory = TestDirectory::with_job(&api, &job, "");
    let mut random = fastrand::Rng::with_seed(1);
    let content: Vec<u8> = std::iter::repeat_with(|| random.u8(..)).take(100_003).collect::<Vec<_>>().repeat(200);
    directory.write_file("files/in/big.png", &content);
    directory.write_file("files/small", "small");
    directory.write_file("outside/private", "private");
    std::os::unix::fs::symlink(directory.get_path("outside"), directory.get_path("files/link")).unwrap();
    let absolute = directory.get_path("outside/private").display().to_string();
    let rows = [
        "in/big.png,copies/big.png",
        "../outside/private,a",
        &format!("{absolute},b"),
        "link/private,c",
        "missing,d",
        "in,e",
        "small,../f",
        "small,link/new/g",
    ];
    directory.write_file("rows.csv", format!("from,to\n{}\n", rows.join("\n")));
    directory.run_job().assert_exit_code(3);

    assert_eq!(directory.get_rows_with_status("ok"), [1]);
    assert_eq!(
        directory.read_results()[0]["steps"]["call"]["body"],
        json!({ "file": "copies/big.png", "bytes": content.len() })
    );
    assert!(std::fs::read(directory.get_path("files/copies/big.png")).unwrap() == content);
    assert!(api.get_requests().iter().any(|request| request.get_header("content-type") == "image/png"));
    assert!(api.get_requests().iter().all(|request| request.body != "private"));
    assert!(!directory.get_path("f").exists() && !directory.get_path("outside/new").exists());
}

fn get_batch_ids(request: &Request) -> Vec<String> {
    let body = request.parse_json();
    body.get("inputs")
        .unwrap_or(&body)
        .as_array()
        .unwrap()
        .iter()
        .map(|row| row["id"].as_str().unwrap().to_owned())
        .collect()
}

const BY_ID: &str = "url = 'API/'\n[steps.batch]\nsize = 5\njson = { inputs = '{{ batch }}' }\n\
    results = 'reply.body.results'\nerrors = 'reply.body.errors'\nid = 'row.id'\nentry_id = 'entry.id'";

#[test]
fn entries_are_matched_by_id_and_only_the_failed_row_is_retried() {
    let api = MockApi::new(|request| match request.number {
        1 => Response::from_json(
            207,
            json!({ "results": [{ "id": 5 }, { "id": 1 }, { "id": 4, "n": 40 }], "errors": [{ "id": ["3"], "why": "taken" }] }),
        ),
        _ => Response::from_json(200, json!({ "results": [{ "id": 3 }] })),
    });
    let directory = TestDirectory::with_job(&api, &create_http_job(BY_ID), &create_numbered_csv(5));
    let run = directory.run_job().assert_exit_code(3).parse_json()["run"].as_str().unwrap().to_owned();
    let statuses = || directory.read_results().iter().map(|line| line["status"].clone()).collect::<Vec<Value>>();
    assert_eq!(statuses(), ["ok", "in_doubt", "failed", "ok", "ok"]);
    assert_eq!(directory.read_results()[3]["steps"]["call"], json!({ "status": 207, "body": { "id": 4, "n": 40 } }));
    assert!(directory.read_results()[2]["error"]["message"].as_str().unwrap().contains("taken"));

    directory.run_cli(&format!("retry {run} --out out")).assert_exit_code(3);
    assert_eq!(statuses(), ["ok", "in_doubt", "ok", "ok", "ok"]);
    assert_eq!(
        api.get_requests().iter().map(get_batch_ids).collect::<Vec<_>>(),
        [vec!["1", "2", "3", "4", "5"], vec!["3"]]
    );
}

#[test]
fn unmatched_batch_row_is_never_ok() {
    let by_position = "ok_if = 'entry.ok'\nbatch = { size = 3, results = 'reply.body' }";
    let errors_only = "batch = { size = 3, errors = 'reply.body.errors', id = 'index', entry_id = 'entry.at' }";
    for (keys, status, reply, expected) in [
        (by_position, 200, json!([{ "ok": true }, { "ok": false }, { "ok": true }]), ["ok", "failed", "ok"]),
        (by_position, 200, json!([{ "ok": true }, { "ok": true }]), ["in_doubt"; 3]),
        (errors_only, 200, json!({ "errors": [{ "at": 0 }] }), ["failed", "ok", "ok"]),
        (errors_only, 200, json!({ "errors": [{ "at": 0 }, { "what": "?" }] }), ["failed", "in_doubt", "in_doubt"]),
        (errors_only, 200, json!({ "faults": [{ "at": 0 }] }), ["in_doubt"; 3]),
        ("batch.size = 3", 207, json!({}), ["in_doubt"; 3]),
        ("batch.size = 3", 200, json!({}), ["ok"; 3]),
    ] {
        let api = MockApi::new(move |_| Response::from_json(status, reply.clone()));
        let directory =
            TestDirectory::with_job(&api, &create_http_job(&format!("url = 'API/'\n{keys}")), &create_numbered_csv(3));
        directory.run_job();
        assert_eq!(
            directory.read_results().iter().map(|line| line["status"].clone()).collect::<Vec<_>>(),
            expected,
            "{keys}"
        );
        assert_eq!(api.get_request_count(), 1);
    }
}

#[test]
fn bisection_isolates_rejected_row() {
    let has_invalid_row = |request: &Request| get_batch_ids(request).contains(&"3".into());
    let api = MockApi::new(move |request| Response::from_status(if has_invalid_row(request) { 422 } else { 200 }));
    let directory = TestDirectory::with_job(
        &api,
        &create_http_job("url = 'API/'\nbatch = { size = 8, atomic = true }"),
        &create_numbered_csv(8),
    );
    directory.run_job().assert_exit_code(3);
    let mut stored: Vec<String> =
        api.get_requests().iter().filter(|request| !has_invalid_row(request)).flat_map(get_batch_ids).collect();
    stored.sort();
    assert_eq!((directory.get_rows_with_status("failed"), stored.concat().as_str()), (vec![3], "1245678"));
}

#[test]
fn in_doubt_batch_is_resent_unchanged_after_kill() {
    let api = MockApi::new(|request| {
        Response::from_status(200).with_delay_millis(if request.number == 2 { 60_000 } else { 0 })
    });
    let directory = TestDirectory::with_job(
        &api,
        &create_http_job("url = 'API/'\nidempotent = true\nconcurrency = 1\nbatch.size = 4"),
        &create_numbered_csv(10),
    );
    let process = directory.spawn_job();
    api.wait_for_requests(2);
    process.kill();
    directory.run_job().assert_exit_code(0);
    let requests = api.get_requests();
    let again = requests[2..].iter().find(|request| request.body == requests[1].body).unwrap();
    assert_eq!(again.get_header("idempotency-key"), requests[1].get_header("idempotency-key"));
}

#[test]
fn batches_of_one_row_are_not_merged_when_they_are_resent() {
    let api = MockApi::new(|request| match request.number {
        1 => Response::from_status(413),
        2 | 3 => Response::from_status(200).with_delay_millis(60_000),
        _ => Response::from_status(200),
    });
    let directory = TestDirectory::with_job(
        &api,
        &create_http_job("url = 'API/'\nidempotent = true\nbatch.size = 2"),
        &create_numbered_csv(2),
    );
    let process = directory.spawn_job();
    api.wait_for_requests(3);
    process.kill();
    directory.run_job().assert_exit_code(0);
    let keys = |requests: &[Request]| {
        BTreeSet::from_iter(requests.iter().map(|request| request.get_header("idempotency-key").to_owned()))
    };
    assert_eq!(keys(&api.get_requests()[3..]), keys(&api.get_requests()[1..3]));
}

#[test]
fn text_bodies_batch_as_lines_up_to_a_size() {
    let api = MockApi::accept_all();
    let job = create_http_job(
        "url = 'API/'\nconcurrency = 1\ntext = '{{ row.name }}'\nbatch = { size = 100, bytes = '15B' }",
    );
    TestDirectory::with_job(&api, &job, &create_numbered_csv(3)).run_job().assert_exit_code(0);
    assert_eq!(api.get_requests().iter().map(Request::get_text).collect::<Vec<_>>(), ["name 1\nname 2\n", "name 3\n"]);
}

#[test]
fn nested_tables_and_lists_are_written_with_brackets() {
    let api = MockApi::accept_all();
    let fields = "{ metadata = { order = '{{ row.order }}', note = '{{ row.note | omit_if_blank }}', tags = ['a', 'b'] }, \
        items = [{ price = 'p', count = 2 }], 'expand[]' = ['x', 'y'], address = '{{ row.address }}', raw = '{{ row.address | tojson }}' }";
    let directory = TestDirectory::with_job(
        &api,
        &create_http_job(&format!("url = 'API/'\nform = {fields}\nquery = {fields}")),
        "",
    );
    let addresses = [r#"{"city": "A&B"}"#, r#"{"a][admin": 1}"#, r#"{"city": null}"#, "{}"];
    let rows = addresses.map(|address| format!(r#"{{"order": "7=8", "note": "", "address": {address}}}"#));
    directory.write_file("rows.jsonl", rows.join("\n"));
    directory.run_cli("run job.toml rows.jsonl --out out").assert_exit_code(3);
    assert_eq!((directory.get_rows_with_status("failed"), api.get_request_count()), (vec![2, 3, 4], 1));
    let request = &api.get_requests()[0];
    for encoded in [request.get_text(), request.path.trim_start_matches("/?")] {
        let pairs = url::form_urlencoded::parse(encoded.as_bytes()).map(|(name, value)| format!("{name} {value}"));
        assert_eq!(
            pairs.collect::<Vec<_>>().join(", "),
            "metadata[order] 7=8, metadata[tags][0] a, metadata[tags][1] b, items[0][price] p, items[0][count] 2, \
             expand[] x, expand[] y, address[city] A&B, raw {\"city\": \"A&B\"}"
        );
    }
}
