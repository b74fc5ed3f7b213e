//! Masking changes what is stored and shown, and never what is sent.

use paceline_tests::{MockApi, Process, Response, TestDirectory, create_numbered_csv};
use serde_json::json;

const CREATE: &str = r#"
[[steps]]
name = "create"
type = "http"
when = "not previous"
url = "API/create"
headers = { x-key = "{{ secret('PIN') }} {{ secret('WORD') }}" }
"#;

fn create_directory_with_secrets(api: &MockApi, job: &str) -> TestDirectory {
    TestDirectory::with_job(api, job, &create_numbered_csv(1)).with_env("PIN", "91234").with_env("WORD", "postgres")
}

#[track_caller]
fn assert_no_secret_is_stored(directory: &TestDirectory) {
    let mut grep = directory.create_command("grep");
    Process::spawn(grep.args(["-rE", "postgres|55912340", ".paceline", "out"])).wait().assert_exit_code(1);
}

#[test]
fn source_rows_positions_and_outputs_reach_later_steps_unchanged() {
    let api = MockApi::new(|request| match request.path.as_str() {
        "/source" => Response::from_json(200, json!({ "rows": [{ "role": "postgres admin" }], "next": "postgres-2" })),
        "/source?after=postgres-2" => Response::from_json(200, json!({ "rows": [], "next": null })),
        "/use/55912340" if request.number < 5 => Response::from_status(422),
        _ => Response::from_json(200, json!({ "id": 55_912_340, "postgres": request.parse_json() })),
    });
    let job = format!(
        r#"key = "role"
        remember = true
        repeat = true
        columns = {{ id = "steps.create.body.id" }}
        source = {{ type = "http", url = "API/source", rows = "page.body.rows", cursor = {{ param = "after", next = "page.body.next" }} }}
        {CREATE}
        [[steps]]
        name = "copy"
        type = "set"
        values = {{ body = "{{{{ (previous or steps).create.body }}}}" }}
        [[steps]]
        type = "http"
        url = "API/use/{{{{ steps.copy.body.id }}}}"
        json = "{{{{ steps.copy.body }}}}""#
    );
    let directory = create_directory_with_secrets(&api, &job);
    directory.run_cli("run job.toml --out out").assert_exit_code(3);
    assert_no_secret_is_stored(&directory);
    directory.run_cli("retry last --out out").assert_exit_code(0);
    assert_eq!(directory.read_results()[0]["input"], json!({ "role": "[secret] admin" }));
    assert!(directory.read_file("out/results.csv").contains("[secret] admin,55[secret]0,ok"));
    directory.run_cli("run job.toml --out out").assert_exit_code(0);
    assert_no_secret_is_stored(&directory);

    let bodies: Vec<_> = api.get_requests_to("/use/55912340").iter().map(|request| request.parse_json()).collect();
    assert_eq!(bodies, vec![json!({ "id": 55_912_340, "postgres": { "role": "postgres admin" } }); 3]);
}

#[test]
fn changed_secret_fails_only_a_template_that_reads_its_old_value() {
    for (field, exit_code) in [("body.name", 0), ("body.id", 3), ("body", 3)] {
        let api = MockApi::new(|request| match request.number {
            2 => Response::from_status(401),
            _ => Response::from_json(200, json!({ "id": 55_912_340, "name": "postgres" })),
        });
        let step = format!("[[steps]]\ntype = \"http\"\nurl = \"API/use\"\njson = \"{{{{ steps.create.{field} }}}}\"");
        let directory = create_directory_with_secrets(&api, &(CREATE.replace("when = \"not previous\"", "") + &step));
        directory.run_job().assert_exit_code(1);
        let directory = directory.with_env("PIN", "77777");
        directory.run_job().assert_exit_code(exit_code);
        match exit_code {
            0 => assert_eq!(api.get_requests()[2].parse_json(), "postgres"),
            _ => assert!(
                api.get_request_count() == 2
                    && directory.read_file("out/failed.csv").contains("secret that has changed")
            ),
        }
    }
}

#[test]
fn template_error_that_quotes_a_restored_secret_is_stored_masked() {
    let api = MockApi::new(|_| Response::from_json(200, json!({ "name": format!("{}postgres", "x".repeat(35)) })));
    for expression in ["steps.create.body.name | int", "steps.create.body.name > 1"] {
        let step = format!("[[steps]]\ntype = \"http\"\nurl = \"API/use\"\njson = \"{{{{ {expression} }}}}\"");
        let directory = create_directory_with_secrets(&api, &(CREATE.replace("when = \"not previous\"", "") + &step));
        directory.run_job().assert_exit_code(3);
        assert_no_secret_is_stored(&directory);
        assert!(!directory.read_file("out/failed.csv").contains("xpost"));
    }
}

#[test]
fn failed_hook_receives_a_masked_error() {
    let api =
        MockApi::new(|request| Response::new(if request.path == "/create" { 400 } else { 200 }, "bad key postgres"));
    let hook = "[[failed]]\ntype = \"http\"\nurl = \"API/alert\"\njson = \"{{ error.reply.body }}\"";
    create_directory_with_secrets(&api, &(CREATE.replace("when = \"not previous\"", "") + hook))
        .run_job()
        .assert_exit_code(3);
    assert_eq!(api.get_requests_to("/alert")[0].parse_json(), "bad key [secret]");
}
