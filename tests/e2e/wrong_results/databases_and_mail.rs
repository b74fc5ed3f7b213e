use paceline_tests::{TestDirectory, wait_until};

use crate::email::SmtpServer;
use crate::postgres::create_job_directory;
use crate::postgres_server::Postgres;

#[test]
fn subject_arrives_unchanged() {
    let server = SmtpServer::start("plain");
    let subjects = ["Zoë  Müller", "a  b", "=?utf-8?q?paid?=", "é  ".repeat(40).trim_end()].map(String::from);
    let keys = "to = '{{ row.to }}'\nsubject = '{{ row.subject }}'\ntext = 'Hello'";
    let rows: String = subjects.iter().map(|subject| format!("\u{200B}a@example.com,{subject}\n")).collect();
    server.create_job_directory("smtp://SERVER", keys, &format!("to,subject\n{rows}")).run_job().assert_exit_code(0);
    let messages = server.read_messages();
    assert_eq!(
        messages.iter().map(|message| message["headers"]["subject"].as_str().unwrap()).collect::<Vec<_>>(),
        subjects
    );
    assert_eq!(messages[0]["recipients"][0], "a@example.com");
}

#[test]
fn string_stays_a_string_in_jsonb() {
    let server = Postgres::start();
    server.query("CREATE TABLE t (id serial, plain jsonb, encoded jsonb)");
    let keys = "sql = 'INSERT INTO t (plain, encoded) VALUES ($1, $2)'\nparams = ['row.v', 'row.v | tojson']";
    let directory = create_job_directory(&server.get_url(), keys, "");
    directory.write_file("rows.jsonl", "{\"v\":\"123\"}\n{\"v\":123}\n{\"v\":\"true\"}\n{\"v\":{\"a\":1}}\n");
    directory.run_cli("run job.toml rows.jsonl").assert_exit_code(0);
    assert_eq!(
        server.query("SELECT plain FROM t WHERE plain = encoded ORDER BY id"),
        "\"123\"\n123\n\"true\"\n{\"a\": 1}"
    );
}

#[test]
fn row_updated_during_the_read_is_not_read_twice() {
    let server = Postgres::start();
    server.query(
        "CREATE TABLE t AS SELECT n AS id, now() - n * interval '1 day' AS updated FROM generate_series(1, 12) n",
    );
    for is_interrupted in [false, true] {
        let directory = TestDirectory::new();
        let source = format!("[source]\ntype = 'postgres'\nurl = '{}'\nsql = 'SELECT * FROM t'", server.get_url());
        directory.write_file(
            "job.toml",
            format!(
                "{source}\nkey = 'updated'\npage_size = 2\nrate = '2/s'\n[[steps]]\ntype = 'filter'\nkeep = 'true'"
            ),
        );
        let process = directory.spawn_cli("run job.toml --json");
        wait_until("a page has been read", || {
            server.query("SELECT count(*) FROM pg_stat_activity WHERE state = 'idle in transaction' AND query LIKE '%rank()%) > (%'") == "1"
        });
        server.query("UPDATE t SET updated = now() WHERE updated = (SELECT min(updated) FROM t)");
        if is_interrupted {
            process.interrupt().assert_exit_code(130);
            directory.run_cli("run job.toml").assert_exit_code(2).assert_output_contains("rows moved");
        } else {
            assert_eq!(process.wait().assert_exit_code(0).parse_json()["ok"], 12);
        }
    }
}
