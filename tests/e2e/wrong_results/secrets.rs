use paceline_tests::{MockApi, Response, TestDirectory};

use super::{create_directory, get_bodies};

#[test]
fn values_derived_from_a_secret_are_masked() {
    for (expression, secret, derived) in [
        ("('api:' ~ secret('T')) | base64", "hunter-22-secret", "aHVudGVyLTIyLXNlY3Jl"),
        ("('api:' ~ secret('T')) | base64", "hunter-22-secret", "bnRlci0yMi1zZWNy"),
        ("(row.a ~ secret('T')) | base64", "hunter-22-secret", "dW50ZXItMjItc2VjcmV0"),
        ("secret('T') | int", "0007654321", "7654321"),
        ("secret('T') | reverse", "hunter22", "22retnuh"),
        ("(row.a ~ secret('T') | upper) | int", "hunter22", "HUNTER22"),
    ] {
        let api = MockApi::new(|request| Response::new(400, request.body.clone()));
        let directory =
            create_directory(&api, &format!("json.key = \"{{{{ {expression} }}}}\""), "a\nxy\n").with_env("T", secret);
        let outputs = [directory.run_cli("run job.toml rows.csv --dry-run"), directory.run_job()];
        let shown = format!("{outputs:?}{}", directory.read_file("out/results.jsonl"));
        assert!(shown.contains("[secret]") && !shown.contains(derived), "{shown}");
    }
}

#[test]
fn html_escaped_echo_is_masked() {
    let api = MockApi::new(|_| Response::new(400, "<p>bad key k&lt;e&gt;y&amp;&#39;s</p>"));
    let directory = create_directory(&api, "headers.X-Key = \"{{ secret('T') }}\"", "a\nb\n").with_env("T", "k<e>y&'s");
    directory.run_job().assert_exit_code(3);
    assert_eq!(directory.read_results()[0]["steps"]["call"]["body"], "<p>bad key [secret]</p>");
}

#[test]
fn set_step_passes_on_row_data_that_equals_a_secret() {
    let api = MockApi::accept_all();
    let job = "[[steps]]\nname = 'made'\ntype = 'set'\nvalues.title = '{{ row.title }}'\n\
               [[steps]]\ntype = 'http'\nurl = 'API/'\nheaders.X-Key = \"{{ secret('T') }}\"\njson = '{{ steps.made }}'";
    TestDirectory::with_job(&api, job, "title\npostgres admin\n")
        .with_env("T", "postgres")
        .run_job()
        .assert_exit_code(0);
    assert_eq!(get_bodies(&api), [r#"{"title":"postgres admin"}"#]);
}
