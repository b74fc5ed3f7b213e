use std::io::{Read, Write};

use paceline_tests::{MockApi, Response, TestDirectory, create_numbered_csv};
use serde_json::json;

use super::{assert_row_error, create_directory, get_statuses};
use crate::http::create_http_job;
use crate::http_sockets::spawn_tcp_server;

#[test]
fn invalid_json_fails_any_expression_that_reads_it() {
    for (body, cause) in
        [(&b"{\"a\": NaN}"[..], "`NaN`"), (b"{\"a\": [1,", "EOF"), (b"{\"a\": \"Jos\xE9\"}", "not UTF-8")]
    {
        let api = MockApi::new(move |_| Response::new(200, body).with_header("content-type", "application/json"));
        for (keys, status) in [
            ("ok_if = 'not reply.body.error'", "in_doubt"),
            ("method = 'GET'\n[[steps]]\ntype = 'filter'\nkeep = 'steps.call.body.a'", "failed"),
            ("[[steps]]\ntype = 'set'\nvalues.a = '{{ steps.call.body.a | default(0) }}'", "failed"),
            ("ok_if = 'reply.status == 200'", "ok"),
            ("", "ok"),
        ] {
            let directory = create_directory(&api, keys, &create_numbered_csv(1));
            directory.run_job();
            assert_eq!(get_statuses(&directory), [status], "{keys}");
            assert!(directory.read_file("out/results.jsonl").contains(cause), "{keys}");
        }
    }
}

#[test]
fn error_envelope_fails_its_row_unless_ok_if_is_set() {
    for (body, message) in [
        (json!({ "ok": false, "error": "invalid_auth" }), "invalid_auth"),
        (json!({ "errors": [{ "message": "no such field" }], "data": null }), "no such field"),
    ] {
        let api = MockApi::new(move |_| Response::from_json(200, body.clone()));
        let directory = create_directory(&api, "", &create_numbered_csv(1));
        directory.run_job().assert_exit_code(3);
        assert_eq!(get_statuses(&directory), ["failed"]);
        assert_row_error(&directory, 1, message);
        create_directory(&api, "ok_if = 'true'", &create_numbered_csv(1)).run_job().assert_exit_code(0);
    }
}

#[test]
fn redirect_to_a_sign_in_page_is_not_a_success() {
    let redirects =
        [(200, ""), (303, "/thanks"), (303, "/users/sign_in"), (307, "/gate"), (302, "/login?next=a"), (302, "/6/")];
    let api = MockApi::new(move |request| match (request.path[1..].parse::<usize>(), request.path.as_str()) {
        (Ok(id), _) => Response::from_status(redirects[id - 1].0).with_header("location", redirects[id - 1].1),
        (_, "/gate") => {
            Response::new(200, "<form><input type=\"password\"></form>").with_header("content-type", "text/html")
        }
        _ => Response::new(200, "<p>Hello</p>").with_header("content-type", "text/html"),
    });
    let directory =
        TestDirectory::with_job(&api, &create_http_job("url = 'API/{{ row.id }}'"), &create_numbered_csv(6));
    directory.run_job().assert_exit_code(3);
    assert_eq!(get_statuses(&directory), ["ok", "ok", "in_doubt", "failed", "in_doubt", "failed"]);
    for row_number in 3..=6 {
        assert_row_error(&directory, row_number, &format!("Location: {}{}", api.url, redirects[row_number - 1].1));
    }
    assert!(!directory.read_file("out/results.jsonl").contains("also_ok"));
}

#[test]
fn gateway_503_after_forwarding_is_in_doubt() {
    for (reason, status, request_count) in [("connection termination", "in_doubt", 1), ("connection failure", "ok", 2)]
    {
        let text = format!("upstream connect error or disconnect/reset before headers. reset reason: {reason}");
        let api = MockApi::new(move |request| {
            if request.number == 1 { Response::new(503, text.clone()) } else { Response::from_status(200) }
        });
        let directory = create_directory(&api, "", &create_numbered_csv(1));
        directory.run_job();
        assert_eq!((directory.get_rows_with_status(status), api.get_request_count()), (vec![1], request_count));
    }
}

#[test]
fn success_with_many_headers_is_ok() {
    let api = MockApi::new(|_| {
        (0..120).fold(Response::from_status(201), |response, n| response.with_header(&format!("x-{n}"), n))
    });
    create_directory(&api, "", &create_numbered_csv(1)).run_job().assert_exit_code(0);
}

#[test]
fn success_whose_body_outlasts_the_timeout_is_ok() {
    let port = spawn_tcp_server(|mut socket| {
        assert!(socket.read(&mut [0; 4096]).unwrap() > 0);
        socket.write_all(b"HTTP/1.1 201 Created\r\ncontent-length: 1000\r\n\r\n{").unwrap();
        while socket.write_all(b" ").is_ok() {
            std::thread::sleep(std::time::Duration::from_millis(100));
        }
    });
    let directory = TestDirectory::new();
    directory.write_file("job.toml", create_http_job(&format!("url = 'http://127.0.0.1:{port}/'\ntimeout = '2s'")));
    directory.write_file("rows.csv", create_numbered_csv(1));
    assert_eq!(directory.run_job().assert_exit_code(0).parse_json()["requests"], 1);
}

#[test]
fn error_envelope_does_not_replace_a_saved_file() {
    let api = MockApi::new(|request| match request.number {
        1 => Response::new(200, "%PDF"),
        _ => Response::new(200, "{ \"ok\": false, \"error\": \"invalid_auth\" }\n"),
    });
    let keys = "method = 'GET'\nroot = '.'\nsave = 'a.pdf'";
    let directory = create_directory(&api, keys, &create_numbered_csv(1));
    directory.run_job().assert_exit_code(0);
    directory.run_cli("run job.toml rows.csv --out out --again").assert_exit_code(3);
    assert_row_error(&directory, 1, "invalid_auth");
    assert_eq!(directory.read_file("a.pdf"), "%PDF");
    create_directory(&api, &format!("{keys}\nok_if = 'true'"), &create_numbered_csv(1)).run_job().assert_exit_code(0);
}

#[test]
fn success_code_in_the_error_field_is_ok() {
    for error in [json!({ "code": 0, "message": "success" }), json!("0"), json!("OK")] {
        let api = MockApi::new(move |_| Response::from_json(200, json!({ "error": error })));
        create_directory(&api, "", &create_numbered_csv(1)).run_job().assert_exit_code(0);
    }
}

#[test]
fn ok_if_may_compare_a_field_as_both_number_and_text() {
    for (condition, status) in [
        ("reply.body.code == 200 or reply.body.code == '200'", "ok"),
        ("not (reply.body.code != 200 and reply.body.code != '200')", "ok"),
        ("row.id == 1 or row.id == '1'", "ok"),
        ("reply.body.code == 200 or reply.body.code == ''", "in_doubt"),
    ] {
        let api = MockApi::new(|_| Response::from_json(200, json!({ "code": "200" })));
        let directory = create_directory(&api, &format!("ok_if = {condition:?}"), &create_numbered_csv(1));
        directory.run_job();
        assert_eq!(get_statuses(&directory), [status], "{condition}");
    }
}

#[test]
fn header_compared_with_a_number_is_refused() {
    let directory =
        create_directory(&MockApi::accept_all(), "ok_if = \"reply.headers['content-length'] > 0\"", "a\nb\n");
    directory.run_job().assert_exit_code(2).assert_output_contains("`| int`");
}
