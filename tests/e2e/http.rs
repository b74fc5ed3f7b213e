//! The `http` step's requests, and the outcome of each response.

use std::collections::HashMap;
use std::time::Duration;

use paceline_tests::{MockApi, Request, Response, TestDirectory, create_numbered_csv};
use serde_json::json;

/// A job with one step and a 1 ms retry backoff.
pub fn create_http_job(keys: &str) -> String {
    format!("[[steps]]\nname = 'call'\ntype = 'http'\nretry.backoff = '1ms'\n{keys}\n")
}

/// Responds to `/N` with the statuses of script N in order, and then repeats the last. 0 closes the connection.
fn create_scripted_api(scripts: &'static [&'static [u16]]) -> MockApi {
    let mut calls = HashMap::new();
    MockApi::new(move |request| {
        let script = scripts[request.path[1..].parse::<usize>().unwrap() - 1];
        let call: &mut usize = calls.entry(request.path.clone()).or_default();
        *call += 1;
        match script[script.len().min(*call) - 1] {
            0 => Response::close_connection(),
            status => Response::from_json(status, json!({ "error": null })),
        }
    })
}

/// Each row's status, and how many calls it took.
fn run_job_with_status_sequences(keys: &str, scripts: &'static [&'static [u16]]) -> Vec<String> {
    let api = create_scripted_api(scripts);
    let directory = TestDirectory::with_job(
        &api,
        &create_http_job(&format!("url = 'API/{{{{ row.id }}}}'\n{keys}")),
        &create_numbered_csv(scripts.len()),
    );
    directory.run_job();
    let calls = |row: usize| api.get_requests().iter().filter(|request| request.path == format!("/{row}")).count();
    directory
        .read_results()
        .iter()
        .zip(1..)
        .map(|(line, row)| format!("{} {}", line["status"].as_str().unwrap(), calls(row)))
        .collect()
}

#[test]
fn post_is_retried_only_without_effect() {
    let scripts: &[&[u16]] =
        &[&[200], &[503, 503, 200], &[400], &[500], &[0], &[408, 200], &[403], &[503], &[302], &[301]];
    let expected = [
        "ok 1",
        "ok 3",
        "failed 1",
        "in_doubt 1",
        "in_doubt 1",
        "ok 2",
        "failed 1",
        "failed 5",
        "in_doubt 1",
        "failed 1",
    ];
    assert_eq!(run_job_with_status_sequences("", scripts), expected);
}

#[test]
fn doubt_is_resolved_only_by_definite_response() {
    let scripts: &[&[u16]] = &[&[502, 200], &[0, 409, 200], &[504, 404], &[500, 503], &[500, 422], &[409], &[404]];
    let expected = ["ok 2", "ok 3", "in_doubt 2", "in_doubt 5", "failed 2", "failed 1", "failed 1"];
    assert_eq!(run_job_with_status_sequences("method = 'DELETE'", scripts), expected);
}

#[test]
fn retry_on_and_also_ok_override_status_defaults() {
    let scripts: &[&[u16]] = &[&[477, 200], &[503, 200], &[500, 200], &[409]];
    assert_eq!(
        run_job_with_status_sequences("retry.on = [477, 500]\nalso_ok = [409]", scripts),
        ["ok 2", "failed 1", "in_doubt 1", "ok 1"]
    );
}

#[test]
fn a_resend_has_the_same_key_and_body() {
    let api = create_scripted_api(&[&[500, 0, 200], &[200]]);
    let directory = TestDirectory::with_job(
        &api,
        &create_http_job("url = 'API/{{ row.id }}'\nidempotent = true"),
        &create_numbered_csv(2),
    );
    assert_eq!(directory.run_job().assert_exit_code(0).parse_json()["resent"], 2);
    let sent = |request: &Request| (request.get_header("idempotency-key").to_owned(), request.body.clone());
    let first: Vec<_> = api.get_requests_to("/1").iter().map(sent).collect();
    assert_eq!(first, vec![first[0].clone(); 3]);
    assert_ne!(first[0].0, sent(&api.get_requests_to("/2")[0]).0);
}

#[test]
fn row_values_are_encoded_losslessly() {
    let api = MockApi::new(|_| Response::new(201, "{\n \"id\": 18446744073709551617, \"price\": 1.50\n}"));
    let job = create_http_job(
        "url = 'API/a/{{ row.v }}?v={{ row.v }}'\nquery = { q = '{{ row.v }}', none = \"{{ '' | int | omit_if_blank }}\", n = [1, 2] }\nheaders.X-V = '{{ row.v }}'",
    ) + "[[steps]]\ntype = 'http'\nmethod = 'GET'\nurl = 'API/b/{{ steps.call.body.id }}'";
    let directory = TestDirectory::with_job(
        &api,
        &format!("concurrency = 1\n{job}"),
        "v\n00731\n+4400\n1e5\n../x y?a=b&c#d\n%2e%2e\nZoë\n",
    );
    directory.run_job().assert_exit_code(0);
    let values = ["00731", "+4400", "1e5", "../x y?a=b&c#d", "%2e%2e", "Zoë"];
    let encoded = ["00731", "%2B4400", "1e5", "..%2Fx%20y%3Fa%3Db%26c%23d", "%252e%252e", "Zo%C3%AB"];
    assert_eq!(api.get_requests_to("/a/").len(), values.len());
    for ((request, value), encoded) in api.get_requests_to("/a/").iter().zip(values).zip(encoded) {
        assert_eq!(request.path, format!("/a/{encoded}?v={encoded}&q={encoded}&n=1&n=2"));
        assert_eq!((request.get_header("x-v"), request.parse_json()), (value, json!({ "v": value })));
    }
    assert_eq!(api.get_requests_to("/b/18446744073709551617").len(), values.len());
    assert!(
        directory
            .read_file("out/results.jsonl")
            .contains(r#"{"status":201,"body":{"id":18446744073709551617,"price":1.50}}"#)
    );
}

#[test]
fn path_or_header_injection_fails_row_unsent() {
    let api = MockApi::accept_all();
    let job = create_http_job("method = 'DELETE'\nurl = 'API/users/{{ row.id }}'\nheaders.X-Note = '{{ row.note }}'");
    let directory = TestDirectory::with_job(&api, &job, "id,note\n,a\n.,a\n..,a\n7,\"a\r\nX-Admin: 1\"\n...,a\n");
    directory.run_job().assert_exit_code(3);
    assert_eq!(directory.get_rows_with_status("failed"), [1, 2, 3, 4]);
    assert_eq!(api.get_requests().iter().map(|request| request.path.as_str()).collect::<Vec<_>>(), ["/users/..."]);
}

#[test]
fn row_host_must_match_allow_hosts() {
    let (allowed, other) = (MockApi::accept_all(), MockApi::accept_all());
    let host = allowed.url.trim_start_matches("http://");
    let rows = format!(
        "link\n{0}/a%20b?c=d\n{1}/x\nhttp://{host}@{2}/x\nfile:///x\n",
        allowed.url,
        other.url,
        &other.url[7..]
    );
    TestDirectory::with_job(&allowed, &create_http_job("url = '{{ row.link }}'"), &rows)
        .run_job()
        .assert_exit_code(2)
        .assert_output_contains("allow_hosts");

    let directory = TestDirectory::with_job(
        &allowed,
        &create_http_job(&format!("url = '{{{{ row.link }}}}'\nallow_hosts = ['{host}']")),
        &rows,
    );
    directory.run_job().assert_exit_code(3);
    assert_eq!((directory.get_rows_with_status("failed"), other.get_request_count()), (vec![2, 3, 4], 0));
    assert_eq!(allowed.get_requests()[0].path, "/a%20b?c=d");
}

#[test]
fn invalid_step_is_refused_with_hint() {
    let api = MockApi::accept_all();
    for (keys, hint) in [
        ("url = 'example.com/a'", "must start with http://"),
        ("url = 'API/'\nmethod = 'PSOT'", "did you mean `POST`?"),
        ("url = 'API/'\njson = {}\ntext = ''", "more than one body"),
        ("url = 'API/'\nfile = 'a'", "needs a `root`"),
        ("url = 'API/'\nauth = { type = 'bearer' }", "needs `token`"),
        ("url = 'API/'\nheaders.Content-Length = '1'", "leave this header out"),
        ("url = 'API/{{ row.id }}'\nbatch.size = 5", "the rows of a batch share this"),
        ("url = 'API/'\nok_if = 'replay.body.ok'", "did you mean `reply`?"),
    ] {
        TestDirectory::with_job(&api, &create_http_job(keys), &create_numbered_csv(1))
            .run_job()
            .assert_exit_code(2)
            .assert_output_contains(hint);
    }
    assert_eq!(api.get_request_count(), 0);
}

#[test]
fn throttle_delays_host_without_counting_attempt() {
    let api = MockApi::new(|request| match request.number {
        2 => Response::from_status(429).with_header("retry-after", "0.3"),
        4 => Response::from_status(403).with_header("x-ratelimit-remaining", 0).with_header("x-ratelimit-reset", "0.3"),
        6 => Response::from_json(200, json!({ "errors": [{ "code": "THROTTLED" }] })).with_header("retry-after", "0.3"),
        _ => Response::from_status(200),
    });
    let job = create_http_job(
        "url = 'API/'\nconcurrency = 1\nretry.attempts = 1\nthrottled_if = \"reply.body.errors[0].code == 'THROTTLED'\"",
    );
    assert_eq!(
        TestDirectory::with_job(&api, &job, &create_numbered_csv(4)).run_job().assert_exit_code(0).parse_json()["throttled"],
        3
    );
    let requests = api.get_requests();
    for throttled in [1, 3, 5] {
        assert!(requests[throttled + 1].received_at - requests[throttled].received_at >= Duration::from_millis(300));
    }
}

#[test]
fn ok_if_and_output_apply_to_response() {
    let api = MockApi::new(|request| match request.get_id() {
        1 => Response::from_json(200, json!({ "ok": true, "id": 7, "noise": 1 })).with_header("Location", "/7"),
        2 => Response::from_json(200, json!({ "ok": false, "error": "no such channel" })),
        _ => Response::from_json(200, json!({ "ok": true })),
    });
    let job = create_http_job(
        "url = 'API/'\nok_if = 'reply.body.ok'\noutput = { id = '{{ reply.body.id }}', at = '{{ reply.headers.location }}' }",
    );
    let directory = TestDirectory::with_job(&api, &job, &create_numbered_csv(3));
    directory.run_job().assert_exit_code(3);
    let results = directory.read_results();
    assert_eq!(results[0]["steps"]["call"], json!({ "id": 7, "at": "/7" }));
    assert_eq!(results[1]["steps"]["call"]["body"]["error"], "no such channel");
    assert_eq!(
        directory.get_rows_with_status("ok"),
        [1, 3],
        "the third had its effect, though `output` could not be made"
    );
    assert!(results[2]["steps"]["call"]["note"].as_str().unwrap().contains("has no `id`"));
}

#[test]
fn non_json_bodies_are_stored_as_text_or_null() {
    // "Zoë", gzipped.
    const GZIP: &[u8] =
        b"\x1f\x8b\x08\x00\x00\x00\x00\x00\x02\x03\x8b\xca\x3f\xbc\x1a\x00\x2a\x42\xac\x67\x04\x00\x00\x00";
    let api = MockApi::new(|request| match request.get_id() {
        1 => Response::new(200, "00731"),
        2 => Response::new(204, ""),
        3 => Response::new(200, &b"Zo\xeb"[..]).with_header("content-type", "text/plain; charset=ISO-8859-1"),
        4 => Response::new(200, GZIP).with_header("content-encoding", "gzip"),
        5 => Response::new(200, &b"\xff\xd8\xff"[..]),
        _ => Response::new(200, vec![b'x'; 17 << 20]),
    });
    let directory = TestDirectory::with_job(&api, &create_http_job("url = 'API/'"), &create_numbered_csv(6));
    directory.run_job().assert_exit_code(0);
    let outputs: Vec<_> = directory.read_results().iter().map(|line| line["steps"]["call"].clone()).collect();
    let bodies: Vec<_> = outputs.iter().map(|output| output["body"].as_str()).collect();
    assert_eq!(bodies, [Some("00731"), None, Some("Zoë"), Some("Zoë"), None, None]);
    assert!(outputs[5]["note"].as_str().unwrap().contains("16 MB"));
}

#[test]
fn redirects_repeat_no_effect_and_leak_no_credential() {
    let elsewhere = MockApi::accept_all();
    let away = format!("{}/away", elsewhere.url);
    let api = MockApi::new(move |request| match request.path.as_str() {
        "/1" => Response::from_status(307).with_header("location", "/moved"),
        "/2" => Response::from_status(303).with_header("location", "/result"),
        "/3" => Response::from_status(303).with_header("location", "/gone"),
        "/4" | "/5" => Response::from_status(307).with_header("location", &away),
        "/6" => Response::from_status(302).with_header("location", "/never"),
        "/gone" => Response::from_status(404),
        _ => Response::from_status(200),
    });
    let job = create_http_job(
        "url = 'API/{{ row.id }}'\nauth = { type = 'bearer', token = \"{{ secret('TOKEN') }}\" }\nheaders.X-Key = 'mine'\n\
         json = { id = '{{ row.id }}', token = \"{{ secret('TOKEN') if row.id == '5' else '' }}\" }",
    );
    let directory = TestDirectory::with_job(&api, &job, &create_numbered_csv(6)).with_env("TOKEN", "t0ken-t0ken");
    directory.run_job().assert_exit_code(3);
    assert_eq!(
        (directory.get_rows_with_status("ok"), directory.get_rows_with_status("in_doubt")),
        (vec![1, 2, 3, 4], vec![6])
    );
    let (moved, result, away) =
        (&api.get_requests_to("/moved")[0], &api.get_requests_to("/result")[0], elsewhere.get_requests());
    assert_eq!(
        (moved.get_id(), moved.get_header("authorization"), moved.get_header("x-key")),
        (1, "Bearer t0ken-t0ken", "mine")
    );
    assert_eq!((result.method.as_str(), result.get_text()), ("GET", ""));
    assert_eq!(
        (away.len(), away[0].get_id(), away[0].get_header("authorization"), away[0].get_header("x-key")),
        (1, 4, "", "")
    );
    assert!(api.get_requests_to("/never").is_empty());
}

#[test]
fn set_computes_fields_and_stores_no_secret() {
    let api = MockApi::accept_all();
    let job = |values: &str| {
        format!(
            "[[steps]]\ntype = 'filter'\nkeep = \"row.id != '2'\"\n[[steps]]\nname = 'made'\ntype = 'set'\nvalues = {values}\n"
        ) + &create_http_job("url = 'API/'\njson = '{{ steps.made }}'")
    };
    let run = |values| {
        TestDirectory::with_job(&api, &job(values), &create_numbered_csv(2)).with_env("KEY", "hunter22").run_job()
    };
    assert_eq!(run("{ twice = '{{ row.id | int * 2 }}' }").assert_exit_code(0).parse_json()["skipped"], 1);
    run("{ key = \"{{ secret('KEY') }}\" }").assert_exit_code(2).assert_output_contains("holds a secret");
    assert_eq!(run("{ key = \"{{ row.id }}:{{ secret('KEY') }}\" }").assert_exit_code(3).parse_json()["failed"], 1);
    assert_eq!(api.get_requests().iter().map(Request::parse_json).collect::<Vec<_>>(), [json!({ "twice": 2 })]);
}

/// A run that is resumed by a later release must resend with the keys that it used before.
#[test]
fn idempotency_key_format_is_stable() {
    let api = MockApi::accept_all();
    let job = format!("concurrency = 1\n{}{}", create_http_job("url = 'API/'\nfor_each = '[1, 2]'"), crate::run::DONE);
    let summary =
        TestDirectory::with_job(&api, &job, &create_numbered_csv(1)).run_job().assert_exit_code(0).parse_json();
    let run = summary["run"].as_str().unwrap();
    let keys: Vec<_> =
        api.get_requests().iter().map(|request| request.get_header("idempotency-key").replace(run, "")).collect();
    assert_eq!(keys, ["-1-1-0", "-1-1-0-1", "-h0-2-0"]);
}

#[test]
fn path_template_cannot_change_host() {
    for (rest, path) in
        [("//a/{{ row.id }}", "//a/1"), ("?id={{ row.id }}", "/?id=1"), ("/a/../{{ row.id }}?b#c", "/1?b")]
    {
        let (api, directory) = (MockApi::accept_all(), TestDirectory::new());
        directory.write_file("job.toml", create_http_job(&format!("url = '{}{rest}'", api.url)));
        directory.write_file("rows.csv", create_numbered_csv(1));
        directory.run_job().assert_exit_code(0);
        assert_eq!(api.get_requests()[0].path, path);
    }
}
