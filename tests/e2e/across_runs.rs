//! What a job's runs know of each other: the refusal of a repeat, `--incremental`, and re-imported files.

use paceline_tests::emulator::Deployment;
use paceline_tests::{
    MockApi, Output, Process, Response, TestDirectory, create_numbered_csv, find_files, get_executable_path, wait_until,
};
use serde_json::{Value, json};

use crate::aws::get_sorted_ids;
use crate::run::POST;

pub const CREATE_AND_CHARGE: &str = r#"
[[steps]]
name = "create"
type = "http"
url = "API/create"
json = { id = "{{ row.id }}", name = "{{ row.name }}" }

[[steps]]
name = "charge"
type = "http"
url = "API/charge/{{ steps.create.body.customer }}"
json = { id = "{{ row.id }}", amount = "{{ row.amount | int }}" }
"#;
pub const CUSTOMERS: &str = "id,name,amount\n1,Ann,10\n2,Bob,n/a\n3,Cy,30\n";

pub fn create_customer_api() -> MockApi {
    MockApi::new(|request| Response::from_json(200, json!({ "customer": format!("c{}", request.get_id()) })))
}

/// The method, path and body of the requests after the first `skipped_count`, sorted.
pub fn list_requests_after(api: &MockApi, skipped_count: usize) -> Vec<String> {
    let requests = api.get_requests().into_iter().skip(skipped_count);
    let mut lines: Vec<_> =
        requests.map(|request| format!("{} {} {}", request.method, request.path, request.get_text())).collect();
    lines.sort();
    lines
}

pub fn get_run_id(output: Output) -> String {
    output.parse_json()["run"].as_str().unwrap().to_owned()
}

fn run_incrementally(directory: &TestDirectory, csv: &str) -> Output {
    directory.write_file("rows.csv", csv);
    directory.run_cli("run job.toml rows.csv --incremental --out out --json")
}

fn prepend_to_job(directory: &TestDirectory, settings: &str) {
    directory.write_file("job.toml", format!("{settings}\n{}", directory.read_file("job.toml")));
}

fn select_fields(summary: &Value, names: &[&str]) -> Value {
    names.iter().map(|name| summary[name].clone()).collect()
}

const BOBS_CHARGE: &str = r#"POST /charge/c2 {"id":"2","amount":20}"#;

#[test]
fn corrected_file_is_refused_and_then_continues_from_the_failed_step() {
    for settings in ["", "key = 'id'\nlanes = 2"] {
        let api = create_customer_api();
        let directory = TestDirectory::with_job(&api, &format!("{settings}{CREATE_AND_CHARGE}"), CUSTOMERS);
        let first_id = get_run_id(directory.run_job().assert_exit_code(3));
        let corrected = "amount,id,name\n30,3,Cy\n20,2,Bob\n10,1,Ann\n";
        for name in ["rows.csv", "renamed.csv"] {
            directory.write_file(name, corrected);
            let refusal = directory.run_cli(&format!("run job.toml {name}")).assert_exit_code(2);
            for text in ["3 of the 3 rows", &first_id, "--incremental", "--again"] {
                assert!(refusal.stderr.contains(text), "{}", refusal.stderr);
            }
        }
        let summary = run_incrementally(&directory, corrected).assert_exit_code(0).parse_json();
        assert_eq!(select_fields(&summary, &["ok", "reused", "changed_not_sent", "requests"]), json!([3, 3, 0, 1]));
        let customers: Value =
            directory.read_results().iter().map(|line| line["steps"]["charge"]["body"]["customer"].clone()).collect();
        assert_eq!(customers, json!(["c3", "c2", "c1"]));
        directory.run_cli(&format!("retry {first_id} --out old")).assert_exit_code(3);
        assert!(directory.read_file("old/failed.csv").contains("has taken this row over"));
        assert_eq!(list_requests_after(&api, 5), [BOBS_CHARGE]);
    }
}

#[test]
fn reimported_rows_continue_once_however_often_they_are_imported_or_retried() {
    let jsonl = "{\"id\":\"1\",\"name\":\"Ann\",\"amount\":10}\n{\"id\":\"2\",\"name\":\"Bob\",\"amount\":\"n/a\"}\n";
    for (extension, content, sent_count) in [("csv", CUSTOMERS, 5), ("jsonl", jsonl, 3)] {
        let api = create_customer_api();
        let directory = TestDirectory::with_job(&api, CREATE_AND_CHARGE, "");
        directory.write_file(&format!("rows.{extension}"), content);
        let first_id = get_run_id(
            directory.run_cli(&format!("run job.toml rows.{extension} --out out --json")).assert_exit_code(3),
        );
        // The edited name changes the first request, so only the row's id identifies it.
        for name in ["Robert", "Bobby"] {
            let corrected =
                directory.read_file(&format!("out/failed.{extension}")).replacen("n/a", "20", 1).replace("Bob", name);
            directory.write_file(&format!("{name}.{extension}"), corrected);
            let summary = directory
                .run_cli(&format!("run job.toml {name}.{extension} --out next --json"))
                .assert_exit_code(0)
                .parse_json();
            assert_eq!(select_fields(&summary, &["ok", "changed_not_sent"]), json!([1, 1]));
            assert!(!directory.read_file("next/results.jsonl").contains("paceline_row_id"));
        }
        directory.run_cli(&format!("retry {first_id}")).assert_exit_code(3);
        assert_eq!(list_requests_after(&api, sent_count), [BOBS_CHARGE]);
    }
}

#[test]
fn different_request_for_the_same_key_is_no_repeat() {
    let api = MockApi::accept_all();
    let directory = TestDirectory::with_job(&api, &format!("key = 'id'\n{POST}"), "id,month\n1,May\n2,May\n");
    directory.run_job().assert_exit_code(0);
    directory.write_file("rows.csv", "id,month\n1,June\n2,June\n");
    directory.run_job().assert_exit_code(0);
    directory.write_file("rows.csv", "id,month\n1,July\n2,May\n");
    directory.run_job().assert_exit_code(2).assert_output_contains("1 of the 2 rows");
    let summary = run_incrementally(&directory, "id,month\n1,July\n2,May\n3,July\n").assert_exit_code(0).parse_json();
    assert_eq!(select_fields(&summary, &["ok", "reused", "changed_not_sent"]), json!([3, 1, 1]));
    assert_eq!(directory.read_results()[0]["changed_not_sent"], json!(["send"]));
    assert!(directory.read_file("out/results.csv").contains("1,July,ok,changed_not_sent: send"));
    assert_eq!(get_sorted_ids(&api, "/"), [1, 1, 2, 2, 3]);
}

#[test]
fn requests_are_compared_without_run_values_and_with_secrets_by_name() {
    for body in ["'{{ run.id }} {{ run.row }} {{ run.started }}'", "\"{{ secret('TOKEN') }}\""] {
        let api = MockApi::accept_all();
        let job = format!("{POST}json = {{ id = '{{{{ row.id }}}}', note = {body} }}");
        let directory = TestDirectory::with_job(&api, &job, "id\n1\n2\n").with_env("TOKEN", "first-token");
        directory.run_job().assert_exit_code(0);
        let directory = directory.with_env("TOKEN", "second-token");
        directory.write_file("rows.csv", "id\n3\n2\n1\n");
        directory.run_job().assert_exit_code(2).assert_output_contains("2 of the 3 rows");
        let summary = run_incrementally(&directory, "id\n3\n2\n1\n").assert_exit_code(0).parse_json();
        assert_eq!(select_fields(&summary, &["reused", "changed_not_sent"]), json!([2, 0]));
        assert_eq!(get_sorted_ids(&api, "/"), [1, 2, 3]);
    }
}

#[test]
fn rows_that_differ_only_in_a_header_are_different_requests() {
    let api = MockApi::accept_all();
    let directory =
        TestDirectory::with_job(&api, &format!("{POST}json = {{}}\nheaders.account = '{{{{ row.id }}}}'"), "id\n1\n");
    directory.run_job().assert_exit_code(0);
    directory.write_file("rows.csv", "id\n2\n");
    directory.run_job().assert_exit_code(0);
    assert_eq!(api.get_request_count(), 2);
}

#[test]
fn added_rows_and_one_changed_prompt_are_the_only_completions() {
    let completion = json!({ "choices": [{ "finish_reason": "stop", "message": { "content": "yes" } }] });
    let api = MockApi::new(move |_| Response::from_json(200, completion.clone()));
    let step = |prompt| {
        format!("[[steps]]\ntype = 'llm'\nurl = 'API/v1'\nmodel = 'm'\nprompt = '{prompt} {{{{ row.name }}}}'\n")
    };
    let directory = TestDirectory::with_job(&api, &(step("Classify") + &step("Translate")), &create_numbered_csv(20));
    directory.run_job().assert_exit_code(0);
    directory.write_file("rows.csv", create_numbered_csv(30));
    directory.run_job().assert_exit_code(2).assert_output_contains("--incremental");
    run_incrementally(&directory, &create_numbered_csv(30)).assert_exit_code(0);
    assert_eq!(api.get_request_count(), 60);
    directory.write_file("job.toml", directory.read_file("job.toml").replace("Classify", "Label"));
    run_incrementally(&directory, &create_numbered_csv(30)).assert_exit_code(0);
    let resent = list_requests_after(&api, 60);
    assert!(resent.len() == 30 && resent.iter().all(|request| request.contains("Label")), "{resent:?}");
    assert!(
        directory
            .read_results()
            .iter()
            .all(|line| line["steps"]["step1"]["text"] == "yes" && line["steps"]["step2"]["text"] == "yes")
    );
}

#[test]
fn edited_row_needs_a_key_which_may_be_added_later() {
    let api = MockApi::accept_all();
    let directory = TestDirectory::with_job(&api, &POST.replace("name = \"send\"", ""), "id,name\n1,Ann\n2,Bob\n");
    directory.run_job().assert_exit_code(0);
    let edited = "id,name\n1,Anne\n2,Bob\n3,Cy\n";
    run_incrementally(&directory, edited).assert_exit_code(2).assert_output_contains("`key`");
    // The filter also shifts the default name of the step that was sent.
    prepend_to_job(&directory, "key = 'id'\n[[steps]]\ntype = 'filter'\nkeep = 'true'");
    assert_eq!(run_incrementally(&directory, edited).assert_exit_code(0).parse_json()["changed_not_sent"], 1);
    assert_eq!(get_sorted_ids(&api, "/"), [1, 2, 3]);
}

#[test]
fn partly_sent_list_continues_with_its_unsent_elements_in_any_order() {
    let api = MockApi::new(|request| Response::from_status(if request.path == "/bad" { 422 } else { 200 }));
    let job =
        "key = 'id'\n[[steps]]\ntype = 'http'\nfor_each = \"row.tags | split(' ')\"\nurl = 'API/{{ item }}'\njson = {}";
    let directory = TestDirectory::with_job(&api, job, "id,tags\n1,a bad c\n");
    directory.run_job().assert_exit_code(3);
    run_incrementally(&directory, "id,tags\n1,b c d a\n").assert_exit_code(0);
    assert_eq!(list_requests_after(&api, 3), ["POST /b {}", "POST /d {}"]);
}

#[test]
fn doubt_survives_later_runs_until_it_is_settled_or_reconciled() {
    let api = MockApi::new(|request| match request.method.as_str() {
        "POST" if request.get_id() <= 2 => Response::close_connection(),
        _ => Response::from_json(200, json!({ "found": true })),
    });
    let directory = TestDirectory::with_job(&api, &format!("key = 'id'\n{POST}"), "id\n1\n2\n3\n");
    directory.run_job().assert_exit_code(3);
    directory.write_file("rows.csv", "id\n4\n1\n");
    directory.run_job().assert_exit_code(2).assert_output_contains("1 of the 2 rows");
    run_incrementally(&directory, "id\n4\n1\n").assert_exit_code(3);
    assert_eq!(directory.get_rows_with_status("in_doubt"), [2]);
    directory.run_cli("settle last").assert_exit_code(0);
    let reconcile = format!(
        "\n[steps.reconcile]\nurl = '{}/find/{{{{ row.id }}}}'\napplied_if = 'reply.body.found'\ndelay = '1ms'",
        api.url
    );
    directory.write_file("job.toml", directory.read_file("job.toml") + &reconcile);
    run_incrementally(&directory, "id\n1\n2\n").assert_exit_code(0);
    assert_eq!(
        (get_sorted_ids(&api, "/rows"), list_requests_after(&api, 4)),
        (vec![1, 2, 3, 4], vec!["GET /find/2 ".to_owned()])
    );
}

/// Its fourth request never gets a response.
pub fn kill_run_at_row_four(job: &str) -> (MockApi, TestDirectory, String) {
    let api = MockApi::new(|request| {
        Response::from_status(200).with_delay_millis(if request.number == 4 { 100_000 } else { 0 })
    });
    let directory = TestDirectory::with_job(&api, &format!("concurrency = 1\n{job}"), &create_numbered_csv(10));
    let process = directory.spawn_job();
    api.wait_for_requests(4);
    wait_until("three rows are recorded", || directory.run_cli("status last --json").parse_json()["ok"] == 3);
    process.kill();
    let run_id = get_run_id(directory.run_cli("status last --json"));
    (api, directory, run_id)
}

/// Each of the rows up to `row_count` was sent once or, if it is in doubt, at most once.
#[track_caller]
pub fn assert_rows_sent_once(api: &MockApi, directory: &TestDirectory, row_count: usize) {
    let (sent, in_doubt) = (get_sorted_ids(api, "/"), directory.get_rows_with_status("in_doubt"));
    assert!(in_doubt.contains(&4) && in_doubt.len() <= 3, "{in_doubt:?}");
    assert_eq!(sent, (1..=row_count).filter(|id| sent.contains(id) || !in_doubt.contains(id)).collect::<Vec<_>>());
}

#[test]
fn interrupted_run_blocks_a_repeat_and_is_superseded_by_incremental() {
    let (api, directory, run_id) = kill_run_at_row_four(POST);
    directory.write_file("more.csv", create_numbered_csv(11));
    directory.write_file("copy.toml", directory.read_file("job.toml"));
    let mut piped = directory.create_command(get_executable_path("paceline"));
    let piped = Process::spawn(piped.args(["run", "job.toml", "-"]).stdin(directory.open_file("more.csv")));
    piped.wait().assert_exit_code(2).assert_output_contains(&run_id);
    directory.run_cli("run copy.toml rows.csv").assert_exit_code(2).assert_output_contains(&run_id);
    directory.write_file("elsewhere/empty", "");
    let mut moved = directory.create_command(get_executable_path("paceline"));
    let moved = moved.args(["run", "../job.toml", "../rows.csv"]).current_dir(directory.get_path("elsewhere"));
    Process::spawn(moved).wait().assert_exit_code(2).assert_output_contains(&run_id);
    run_incrementally(&directory, &create_numbered_csv(11)).assert_exit_code(3);
    assert_rows_sent_once(&api, &directory, 11);
    assert_eq!(directory.run_cli(&format!("status {run_id} --json")).parse_json()["state"], "cancelled");
}

#[test]
fn runs_that_start_together_send_each_row_once() {
    for flag in ["", " --incremental"] {
        let api = MockApi::new(|_| Response::from_status(200).with_delay_millis(20));
        let directory = TestDirectory::with_job(&api, &format!("concurrency = 2\n{POST}"), "id\n");
        directory.run_job().assert_exit_code(0);
        let processes = [20, 21, 22].map(|row_count| {
            directory.write_file(&format!("{row_count}.csv"), create_numbered_csv(row_count));
            directory.spawn_cli(&format!("run job.toml {row_count}.csv{flag}"))
        });
        let mut codes = processes.map(|process| process.wait().code.unwrap());
        codes.sort();
        let sent = get_sorted_ids(&api, "/");
        assert_eq!(sent, Vec::from_iter(1..=sent.len()));
        assert_eq!((codes, sent.len() >= 20), (if flag.is_empty() { [0, 2, 2] } else { [0; 3] }, true));
        assert!(flag.is_empty() || sent.len() == 22);
    }
}

#[test]
fn check_and_dry_run_count_the_rows_and_change_nothing() {
    let api =
        MockApi::new(
            |request| if request.get_id() == 3 { Response::close_connection() } else { Response::from_status(200) },
        );
    let directory = TestDirectory::with_job(&api, &format!("key = 'id'\n{POST}"), &create_numbered_csv(3));
    directory.run_job().assert_exit_code(3);
    directory.write_file("rows.csv", create_numbered_csv(5).replace("name 2", "edited"));
    let file_count = find_files(&directory.get_path(".paceline/runs")).len();
    let preview =
        directory.run_cli("run job.toml rows.csv --dry-run --incremental --json").assert_exit_code(0).parse_json();
    assert_eq!(select_fields(&preview["earlier_runs"], &["new", "reused", "changed", "in_doubt"]), json!([2, 1, 1, 1]));
    assert_eq!(json!([preview["requests"], preview["rendered"][0]["row"]]), json!([2, 4]));
    directory
        .run_cli("check job.toml rows.csv")
        .assert_output_contains("2 new, 1 reused, 1 changed, 0 unfinished, 1 in doubt")
        .assert_output_contains("2 would repeat");
    assert_eq!(find_files(&directory.get_path(".paceline/runs")).len(), file_count);
}

#[test]
fn check_after_a_trial_counts_the_remaining_requests() {
    let api = MockApi::accept_all();
    let directory = TestDirectory::with_job(&api, POST, &create_numbered_csv(5));
    directory.run_cli("run job.toml rows.csv --limit 2").assert_exit_code(0);
    let preview = directory.run_cli("check job.toml rows.csv --json").assert_exit_code(0).parse_json();
    assert_eq!(json!([preview["requests"], preview["earlier_runs"]["repeated"]]), json!([3, 0]));
    directory.write_file("job.toml", directory.read_file("job.toml").replace("/rows", "/fixed"));
    assert_eq!(
        run_incrementally(&directory, &create_numbered_csv(5)).assert_exit_code(0).parse_json()["changed_not_sent"],
        2
    );
    assert_eq!(get_sorted_ids(&api, "/fixed"), [3, 4, 5]);
}

#[test]
fn vars_separate_runs_only_if_a_step_reads_them() {
    let api = MockApi::accept_all();
    let job = format!("vars.stage = 'test'\n{}", POST.replace("rows", "{{ vars.stage }}"));
    let directory = TestDirectory::with_job(&api, &job, &create_numbered_csv(2));
    directory.run_job().assert_exit_code(0);
    prepend_to_job(&directory, "vars.label = 'first'\ncolumns.label = 'vars.label'");
    for label in ["first", "second"] {
        directory.run_cli(&format!("run job.toml rows.csv --out out --var label={label}")).assert_exit_code(0);
        assert!(directory.read_file("out/results.csv").contains(&format!("name 2,{label},ok")));
    }
    prepend_to_job(&directory, "repeat = true\ncolumns.code = 'steps.send.status'");
    directory.run_cli("results last --job job.toml --out out").assert_exit_code(0);
    assert!(directory.read_file("out/results.csv").contains("name 2,200,second,ok"));
    directory.run_cli("run job.toml rows.csv --incremental --var stage=live").assert_exit_code(0);
    assert_eq!((get_sorted_ids(&api, "/test"), get_sorted_ids(&api, "/live")), (vec![1, 2], vec![1, 2]));
}

#[test]
fn index_is_merged_and_survives_damage_and_deletions() {
    let api = MockApi::accept_all();
    let directory = TestDirectory::with_job(&api, &format!("key = 'id'\nincremental = true\n{POST}"), "");
    let run_on_ids = |ids: &[usize]| {
        directory.write_file("rows.csv", ids.iter().fold("id\n".to_owned(), |csv, id| csv + &format!("{id}\n")));
        get_run_id(directory.run_job().assert_exit_code(0))
    };
    let list_index_files = || {
        let files = find_files(&directory.get_path(".paceline/runs")).into_iter();
        files.filter(|path| path.file_name().unwrap().to_str().unwrap().starts_with("entries-")).collect::<Vec<_>>()
    };
    let run_ids: Vec<String> = (1..=12).map(|night| run_on_ids(&[night, night + 1])).collect();
    assert_eq!(list_index_files().len(), 3);
    list_index_files().iter().for_each(|path| std::fs::write(path, "damaged").unwrap());
    let last_id = run_on_ids(&Vec::from_iter(1..=13));
    assert_eq!(get_sorted_ids(&api, "/"), Vec::from_iter(1..=13));
    for run_id in [&last_id, &run_ids[0], &run_ids[7]] {
        directory.run_cli(&format!("delete {run_id}")).assert_exit_code(0).assert_output_contains("will forget");
    }
    run_on_ids(&Vec::from_iter(1..=13));
    assert_eq!(list_requests_after(&api, 13), [r#"POST /rows {"id":"1"}"#]);
}

#[test]
fn large_reordered_input_reuses_every_output_after_the_first_run_is_deleted() {
    let api = MockApi::new(|request| {
        Response::from_json(200, json!({ "first": request.parse_json()[0]["id"], "padding": "x".repeat(100) }))
    });
    let job = format!("lanes = 2\n{POST}batch.size = 500\n[columns]\nfirst = 'steps.send.body.first'");
    let directory = TestDirectory::with_job(&api, &job, &create_numbered_csv(9000));
    let first_id = get_run_id(directory.run_job().assert_exit_code(0));
    let (first_csv, request_count) = (directory.read_file("out/results.csv"), api.get_request_count());
    let reversed = (1..=9001).rev().fold("id,name\n".to_owned(), |csv, id| csv + &format!("{id},name {id}\n"));
    assert_eq!(run_incrementally(&directory, &reversed).assert_exit_code(0).parse_json()["reused"], 9000);
    directory.run_cli(&format!("delete {first_id}")).assert_exit_code(0);
    let csv = directory.run_cli("results last --csv").assert_exit_code(0).stdout;
    assert!(csv.lines().skip(2).eq(first_csv.lines().skip(1).collect::<Vec<_>>().into_iter().rev()));
    assert_eq!(api.get_request_count(), request_count + 1);
}

#[test]
fn source_sees_last_run_and_carries_its_failed_rows() {
    let mut page_count = 0;
    let api = MockApi::new(move |request| {
        if request.method != "GET" {
            let is_rejected = page_count == 1 && request.path.starts_with("/charge") && request.get_id() > 1;
            return Response::from_json(if is_rejected { 422 } else { 200 }, json!({ "customer": "c" }));
        }
        page_count += 1;
        let ids: &[u32] = [&[1, 2, 3][..], &[3, 4], &[]][page_count - 1];
        Response::from_json(200, ids.iter().map(|id| json!({ "id": id, "name": "n", "amount": page_count })).collect())
    });
    let source = "[source]\ntype = 'http'\nurl = 'API/changes'\nquery.since = '{{ last_run.started | omit_if_blank }}'";
    let directory = TestDirectory::with_job(
        &api,
        &format!("key = 'id'\nrepeat = true\nincremental = true\n{source}{CREATE_AND_CHARGE}"),
        "",
    );
    let summaries = [3, 0, 0].map(|code| directory.run_cli("run job.toml --json").assert_exit_code(code).parse_json());
    assert_eq!(summaries.each_ref().map(|summary| summary["rows"].as_u64().unwrap()), [3, 3, 0]);
    let queries: Vec<String> =
        api.get_requests_to("/changes").iter().map(|request| request.path.replace("%3A", ":")).collect();
    let expected_query = |index: usize| format!("/changes?since={}", summaries[index]["started"].as_str().unwrap());
    assert_eq!(queries, ["/changes".into(), expected_query(0), expected_query(1)]);
    assert_eq!(
        (get_sorted_ids(&api, "/create"), get_sorted_ids(&api, "/charge")),
        (vec![1, 2, 3, 4], vec![1, 2, 2, 3, 3, 4])
    );
}

#[test]
fn stack_refuses_a_repeated_upload_and_continues_incrementally() {
    let api = create_customer_api();
    let deployment = Deployment::new(TestDirectory::with_job(&api, CREATE_AND_CHARGE, CUSTOMERS), &[]);
    let directory = &deployment.directory;
    deployment.run_cli("push job.toml").assert_exit_code(0);
    deployment.run_cli("submit job rows.csv --limit 2 --wait").assert_exit_code(3);
    deployment.run_cli("cancel last").assert_exit_code(0);
    deployment.upload_file("rows.csv", "job/rows.csv");
    let refused = &deployment.wait_for_runs(2)[0];
    assert!(
        refused["state"] == "refused" && refused["reason"].as_str().unwrap().contains("2 of the 3 rows"),
        "{refused:#}"
    );
    deployment.run_cli("check job.toml rows.csv").assert_output_contains("1 new, 1 reused");

    prepend_to_job(directory, "incremental = true");
    deployment.run_cli("push job.toml").assert_exit_code(0);
    directory.write_file("rows.csv", CUSTOMERS.replace("n/a", "20"));
    deployment.upload_file("rows.csv", "job/rows.csv");
    deployment.fetch_outputs(&deployment.wait_for_runs(3)[0]);
    assert_eq!(directory.get_rows_with_status("ok"), [1, 2, 3]);
    assert_eq!((get_sorted_ids(&api, "/create"), get_sorted_ids(&api, "/charge")), (vec![1, 2, 3], vec![1, 2, 3]));
}

#[test]
fn database_write_is_no_natural_repeat() {
    let server = crate::postgres_server::Postgres::start();
    server.query("CREATE TABLE t (id int)");
    let insert = "sql = 'INSERT INTO t VALUES ($1)'\nparams = ['row.id']";
    let directory = crate::postgres::create_job_directory(&server.get_url(), insert, &create_numbered_csv(2));
    directory.run_job().assert_exit_code(0);
    directory.write_file("more.csv", create_numbered_csv(3));
    directory.run_cli("run job.toml more.csv").assert_exit_code(2).assert_output_contains("2 of the 3 rows");
    directory.run_cli("run job.toml more.csv --incremental").assert_exit_code(0);
    assert_eq!(server.query("SELECT id FROM t ORDER BY id"), "1\n2\n3");
}

#[test]
fn lost_result_page_is_not_taken_for_unsent_rows() {
    for limit in [3, 4] {
        let api = MockApi::accept_all();
        let directory = TestDirectory::with_job(&api, POST, &create_numbered_csv(4));
        directory.run_cli(&format!("run job.toml rows.csv --limit {limit}")).assert_exit_code(0);
        let files = find_files(&directory.get_path(".paceline/runs"));
        std::fs::remove_file(files.iter().find(|path| path.to_str().unwrap().contains("/pages/")).unwrap()).unwrap();
        directory.write_file("more.csv", create_numbered_csv(5));
        directory
            .run_cli("run job.toml more.csv --incremental")
            .assert_exit_code(1)
            .assert_output_contains("missing or damaged");
        assert_eq!(api.get_request_count(), limit);
    }
}
