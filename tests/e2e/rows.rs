//! Row logic: keys, lists, memory between runs, totals and hooks.

use paceline_tests::{MockApi, Response, TestDirectory, create_numbered_csv, wait_until};
use serde_json::json;

use crate::run::POST;

#[test]
fn rows_that_share_a_key_run_in_order_even_across_lanes() {
    let api = MockApi::new(|request| {
        Response::from_status(if request.number % 7 == 0 { 503 } else { 200 })
            .with_delay_millis(request.number as u64 % 5)
    });
    let csv = (1..=90).fold("id,owner\n".to_owned(), |csv, id| csv + &format!("{id},{}\n", id % 5));
    let directory = TestDirectory::with_job(
        &api,
        &format!("key = \"Owner\"\nlanes = 3\n{POST}retry = {{ attempts = 20, backoff = \"10ms\" }}"),
        &csv,
    );
    directory.run_job().assert_exit_code(0);
    assert_eq!(directory.get_rows_with_status("ok"), (1..=90).collect::<Vec<_>>());
    for owner in 0..5 {
        assert!(api.get_requests().iter().map(|request| request.get_id()).filter(|id| id % 5 == owner).is_sorted());
    }
}

#[test]
fn a_kill_inside_a_list_repeats_no_finished_element() {
    let job = "concurrency = 1\n[[steps]]\nname = \"child\"\ntype = \"http\"\nmethod = \"PUT\"\nfor_each = \"row.children\"\nurl = \"API/{{ item }}\"";
    let api = MockApi::new(|request| {
        Response::from_json(200, json!(request.path)).with_delay_millis(if request.number == 4 { 60_000 } else { 0 })
    });
    let directory = TestDirectory::with_job(&api, job, "");
    directory.write_file(
        "rows.jsonl",
        "{\"children\":[\"a\",\"b\"]}\n{\"children\":[]}\n{\"children\":[\"c\",\"d\",\"e\"]}\n",
    );
    let first = directory.spawn_cli("run job.toml rows.jsonl");
    wait_until("three are on record", || {
        api.get_request_count() == 4 && directory.run_cli("status last --json").parse_json()["requests"] == 3
    });
    first.kill();
    directory.run_cli("run job.toml rows.jsonl --out out").assert_exit_code(0);
    assert_eq!(api.get_requests().iter().map(|request| request.path.clone()).collect::<String>(), "/a/b/c/d/d/e");
    let bodies = |line: &serde_json::Value| {
        line["steps"]["child"]
            .as_array()
            .unwrap()
            .iter()
            .map(|output| output["body"].as_str().unwrap())
            .collect::<String>()
    };
    assert_eq!(directory.read_results().iter().map(bodies).collect::<Vec<_>>(), ["/a/b", "", "/c/d/e"]);
}

#[test]
fn retry_sends_only_the_elements_that_failed() {
    let job = "concurrency = 1\n[[steps]]\nname = \"child\"\ntype = \"http\"\nfor_each = \"[1, 2, 3]\"\nurl = \"API/{{ item }}\"";
    let api = MockApi::new(|request| Response::from_status(if request.number == 2 { 400 } else { 200 }));
    let directory = TestDirectory::with_job(&api, job, &create_numbered_csv(1));
    directory.run_job().assert_exit_code(3);
    assert!(directory.read_results()[0]["error"]["message"].as_str().unwrap().starts_with("element 2"));
    directory.run_cli("retry last --out out").assert_exit_code(0);
    assert_eq!(api.get_requests().iter().map(|request| request.path.clone()).collect::<String>(), "/1/2/3/2");
}

#[test]
fn step_on_error_controls_row_and_run() {
    let next = "[[steps]]\ntype = \"http\"\nurl = \"API/next\"\njson = { status = \"{{ steps.send.status }}\", failed = \"{{ steps.send.error is defined }}\" }";
    for (on_error, code, sent) in [("continue", 0, 6), ("fail", 3, 5), ("stop", 1, 1)] {
        let api = MockApi::new(|request| Response::from_status(if request.number == 1 { 404 } else { 200 }));
        TestDirectory::with_job(
            &api,
            &format!("concurrency = 1\n{POST}on_error = \"{on_error}\"\n{next}"),
            &create_numbered_csv(3),
        )
        .run_job()
        .assert_exit_code(code);
        assert_eq!(api.get_request_count(), sent, "{on_error}");
        assert_eq!(
            api.get_requests_to("/next")
                .iter()
                .any(|request| request.parse_json() == json!({ "status": 404, "failed": true })),
            code == 0
        );
    }
}

#[test]
fn remember_gives_create_or_update_and_only_what_changed() {
    let job = r#"
        key = "{{ row.email | lower }}"
        remember = true
        repeat = true

        [[steps]]
        name = "seen"
        type = "set"
        values = { name = "{{ row.name }}" }

        [[steps]]
        type = "filter"
        keep = "not previous or previous.seen.name != row.name"

        [[steps]]
        name = "create"
        type = "http"
        when = "not previous"
        url = "API/create"

        [[steps]]
        type = "http"
        when = "previous"
        url = "API/update/{{ previous.create.body.id }}"
    "#;
    let api = MockApi::new(|request| {
        Response::from_json(
            if request.parse_json()["name"] == "bad" { 400 } else { 200 },
            json!({ "id": request.parse_json()["name"] }),
        )
    });
    let directory = TestDirectory::with_job(&api, job, "");
    let paths_for = |rows: &str| {
        let before = api.get_request_count();
        directory.write_file("rows.csv", format!("email,name\n{rows}"));
        directory.run_job();
        let mut paths: Vec<String> = api.get_requests()[before..].iter().map(|request| request.path.clone()).collect();
        paths.sort();
        paths
    };
    assert_eq!(paths_for("a,one\nA,one\nb,two\nc,bad\n"), ["/create"; 3]);
    assert_eq!(paths_for("a,one\nb,changed\nc,three\n"), ["/create", "/update/two"]);
    assert_eq!(paths_for("a,one\nb,again\nc,three\n"), ["/update/two"]);
    directory.run_cli("delete --memory job").assert_exit_code(0);
    assert_eq!(paths_for("a,one\n"), ["/create"]);
}

#[test]
fn totals_are_exact_and_hooks_receive_context() {
    let job = r#"
        chunk = { size = 5 }
        totals = { price = { sum = "row.price" }, even = { count = "row.id | int is even" }, by = { count_by = "steps.send.status" } }

        [[steps]]
        name = "send"
        type = "http"
        url = "API/rows"

        [[failed]]
        type = "http"
        url = "API/failed"
        json = ["{{ row.id }}", "{{ error.step }}", "{{ error.reply.status }}"]

        [[progress]]
        type = "http"
        every = 2
        url = "API/progress"
        json = ["{{ summary.chunk }}", "{{ summary.pending }}"]

        [[done]]
        type = "http"
        url = "API/done"
        json = ["{{ summary.totals }}", "{{ summary.results }}"]
    "#;
    let api = MockApi::new(|request| Response::from_status(if request.parse_json()["id"] == "7" { 400 } else { 201 }));
    let directory = TestDirectory::with_job(
        &api,
        job,
        &(1..=23).fold("id,price\n".to_owned(), |csv, id| csv + &format!("{id},0.10\n")),
    );
    directory.run_job().assert_exit_code(3);
    let bodies = |path| api.get_requests_to(path).iter().map(|request| request.parse_json()).collect::<Vec<_>>();
    assert_eq!(bodies("/failed"), [json!(["7", "send", 400])]);
    assert_eq!(bodies("/progress"), [json!([2, 13]), json!([4, 3])]);
    assert!(api.get_requests_to("/done")[0].get_text().starts_with(r#"[{"price":2.20,"even":11,"by":{"201":22}},"#));
    assert!(directory.get_path(bodies("/done")[0][1].as_str().unwrap()).join("results.jsonl").exists());
}

#[test]
fn corrected_columns_and_totals_are_written_without_sending_anything() {
    let api = MockApi::accept_all();
    let job = |sum: &str| {
        let outputs = format!("columns.twice = '{sum}'\ntotals.all.sum = '{sum}'");
        format!("{outputs}\n{POST}[[done]]\ntype = 'http'\nurl = 'API/done'\nrerun = true").replace("API", &api.url)
    };
    let directory = TestDirectory::with_job(&api, &job("row.id | date"), &create_numbered_csv(3));
    assert!(directory.run_job().assert_exit_code(0).parse_json()["totals"]["all"]["error"].is_string());
    assert!(directory.read_file("out/results.csv").contains("#ERROR"));
    directory.write_file("job.toml", job("2 * (row.id | int)"));
    let summary = directory.run_job().assert_exit_code(0).parse_json();
    assert_eq!(json!([summary["totals"]["all"], summary["ok"], summary["done"]["status"]]), json!([12, 3, "ok"]));
    assert!(directory.read_file("out/results.csv").contains(",6,ok,"));
    directory.write_file("job.toml", job("row.id"));
    assert_eq!(
        directory.run_cli("retry last --job job.toml --json").assert_exit_code(0).parse_json()["totals"]["all"],
        6
    );
    assert_eq!(api.get_request_count(), 4);
}

#[test]
fn hook_errors_are_reported_and_unknown_fields_refused() {
    let api = MockApi::new(|request| Response::from_json(422, json!(format!("no {}", request.path))));
    let job = |hook: &str, value: &str| {
        let job =
            format!("{POST}[[{hook}]]\nname = 'tell'\ntype = 'http'\nurl = 'API/hook'\njson = '{{{{ {value} }}}}'");
        TestDirectory::with_job(&api, &job, &create_numbered_csv(1))
    };
    job("failed", "error.mesage").run_job().assert_exit_code(2).assert_output_contains("did you mean `message`");
    job("done", "summary.total").run_job().assert_exit_code(2).assert_output_contains("did you mean `totals`");
    let directory = job("failed", "error.message");
    directory.run_job().assert_exit_code(3).assert_output_contains("in its row's `steps`");
    assert_eq!(directory.read_results()[0]["steps"]["tell"]["error"], "HTTP 422: no /hook");
    directory
        .run_cli("run job.toml out/failed.csv --out out")
        .assert_exit_code(2)
        .assert_output_contains("would replace out/failed.csv");

    let summary = job("progress", "summary.ok").run_job().assert_exit_code(3).parse_json();
    assert_eq!(summary["hook_error"], "HTTP 422: no /hook");
    let fields: Vec<String> = summary.as_object().unwrap().keys().map(|name| format!("summary.{name}")).collect();
    job("done", &format!("[{}]", fields.join(", "))).run_cli("check job.toml").assert_exit_code(0);
}

#[test]
fn runs_sharing_keyed_state_are_serialized() {
    let api = MockApi::new(|_| Response::from_status(200).with_delay_millis(100));
    let job = format!("key = 'id'\nremember = true\nconcurrency = 1\n{POST}when = 'not previous'");
    let directory = TestDirectory::with_job(&api, &job, &create_numbered_csv(10));
    directory.write_file("more.csv", create_numbered_csv(12));
    let first = directory.spawn_job();
    api.wait_for_requests(1);
    directory.run_cli("run job.toml more.csv").assert_exit_code(0);
    first.wait().assert_exit_code(0);
    assert_eq!(api.get_requests().iter().map(|request| request.get_id()).collect::<Vec<_>>(), Vec::from_iter(1..=12));
}

#[test]
fn retry_does_not_send_a_key_that_a_later_run_has_sent() {
    let api = MockApi::new(|request| Response::from_status(if request.number == 1 { 422 } else { 200 }));
    let update = "[[steps]]\ntype = 'http'\nurl = 'API/update'\nwhen = 'previous'";
    let job = format!("key = 'id'\nremember = true\nrepeat = true\n{update}\n{POST}when = 'not previous'");
    let directory = TestDirectory::with_job(&api, &job, &create_numbered_csv(1));
    let first = directory.run_job().assert_exit_code(3).parse_json();
    directory.run_job().assert_exit_code(0);
    directory
        .run_cli(&format!("retry {}", first["run"].as_str().unwrap()))
        .assert_exit_code(3)
        .assert_output_contains("superseded");
    assert_eq!(api.get_requests().iter().map(|request| &request.path).collect::<Vec<_>>(), ["/rows", "/rows"]);
}

#[test]
fn misspelled_response_field_is_an_error() {
    let api =
        MockApi::new(|_| Response::from_json(200, json!({ "success": true, "userId": 7, "amount": 5, "line1": "a" })));
    let outputs = "columns = { user = 'steps.step1.body.user_id', line = 'steps.step1.body.line2' }\n\
                   totals = { all.sum = 'steps.step1.body.amout', refunds.sum = 'steps.step1.body.refund' }";
    let job = "[[steps]]\ntype = 'http'\nurl = 'API/'\n";
    let directory = TestDirectory::with_job(&api, &format!("{outputs}\n{job}"), &create_numbered_csv(1));
    let totals = &directory.run_job().assert_exit_code(0).parse_json()["totals"];
    assert!(totals["all"]["error"].as_str().unwrap().contains("did you mean `amount`"));
    assert_eq!(totals["refunds"], 0);
    let results = directory.read_file("out/results.csv");
    assert!(results.contains("did you mean `userId`") && results.contains(",,ok,"), "{results}");

    let directory =
        TestDirectory::with_job(&api, &format!("{job}ok_if = 'reply.body.sucess'"), &create_numbered_csv(1));
    directory.run_job().assert_exit_code(3);
    assert_eq!(directory.get_rows_with_status("in_doubt"), [1]);
}

#[test]
fn check_computes_totals_independent_of_responses() {
    let totals = "totals = { ids.sum = 'row.id', names.sum = 'row.name', later.sum = 'steps.step2.status' }";
    let steps = "[[steps]]\ntype = 'filter'\nkeep = 'row.id != \"2\"'\n[[steps]]\ntype = 'http'\nurl = 'API/'";
    let directory =
        TestDirectory::with_job(&MockApi::accept_all(), &format!("{totals}\n{steps}"), &create_numbered_csv(3));
    let totals = &directory.run_cli("check job.toml rows.csv --json").assert_exit_code(0).parse_json()["totals"];
    assert_eq!((&totals["ids"], totals.get("later")), (&json!(4), None));
    directory.run_cli("check job.toml rows.csv").assert_output_contains("`name 1` is not a plain number");
}
