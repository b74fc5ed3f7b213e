//! The `postgres` step and source, against a real server.

use std::io::{Read, Write};
use std::net::{Shutdown, TcpStream};
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};

use paceline_tests::{MockApi, TestDirectory, create_numbered_csv, get_workspace_root, wait_until};
use serde_json::json;

use crate::http_sockets::spawn_tcp_server;
use crate::postgres_server::Postgres;

pub fn create_job_directory(url: &str, keys: &str, csv: &str) -> TestDirectory {
    let directory = TestDirectory::new().with_env("DATABASE_URL", url);
    let step =
        "[[steps]]\nname = 'db'\ntype = 'postgres'\nurl = \"{{ secret('DATABASE_URL') }}\"\nretry.backoff = '1ms'";
    directory.write_file("job.toml", format!("{step}\n{keys}\n"));
    directory.write_file("rows.csv", csv);
    directory
}

const INSERT: &str = "sql = 'INSERT INTO t VALUES ($1)'\nparams = ['row.id']";

#[test]
fn valid_rows_are_inserted_once_across_kills() {
    let (server, sample) = (Postgres::start(), get_workspace_root().join("samples/postgres"));
    server.query(&std::fs::read_to_string(sample.join("schema.sql")).unwrap());
    let line =
        |n: usize| format!("{n:06}, Buyer{n}@Example.com,{},2026-03-04\n", if n == 54_321 { "-1" } else { "19.90" });
    let directory = create_job_directory(
        &server.get_url(),
        "",
        &format!("Order,Email,Total,Placed\n{}", (1..=100_000).map(line).collect::<String>()),
    );
    directory.write_file("job.toml", std::fs::read(sample.join("orders.toml")).unwrap());
    for rows in [10_000, 40_000, 70_000] {
        let process = directory.spawn_job();
        wait_until("enough rows have landed", || {
            server.query("SELECT count(*) FROM orders").parse::<usize>().unwrap() >= rows
        });
        process.kill();
    }
    assert_eq!(directory.run_job().assert_exit_code(3).parse_json()["ok"], 99_999);
    assert_eq!(directory.get_rows_with_status("failed"), [54_321]);
    assert_eq!(server.query("SELECT count(*), count(DISTINCT number) FROM orders"), "99999|99999");
    assert_eq!(
        server.query("SELECT * FROM orders WHERE number = '000731'"),
        "000731|buyer731@example.com|19.90|2026-03-04"
    );
}

#[test]
fn unacknowledged_commit_is_not_repeated() {
    let server = Postgres::start();
    server.query("CREATE TABLE t (id int CHECK (id <> 3), serial serial)");
    let (port, commits) = (server.port, AtomicUsize::new(0));
    // A TCP relay that disconnects the client at the first batch's COMMIT.
    let relay = spawn_tcp_server(move |mut client| {
        let mut server = TcpStream::connect(("127.0.0.1", port)).unwrap();
        let (mut from, mut to) = (server.try_clone().unwrap(), client.try_clone().unwrap());
        std::thread::spawn(move || std::io::copy(&mut from, &mut to));
        let mut buffer = [0; 1 << 16];
        while let Ok(length @ 1..) = client.read(&mut buffer) {
            if buffer[..length].ends_with(b"\x0bCOMMIT\0") && commits.fetch_add(1, SeqCst) == 0 {
                client.shutdown(Shutdown::Both).unwrap();
            }
            server.write_all(&buffer[..length]).unwrap();
        }
    });
    let url = server.get_url().replace(&port.to_string(), &relay.to_string()) + "?sslmode=disable";
    let directory = create_job_directory(
        &url,
        "sql = 'INSERT INTO t VALUES ($1) RETURNING serial'\nparams = ['row.id']",
        &create_numbered_csv(5),
    );
    assert_eq!(directory.run_job().assert_exit_code(3).parse_json()["resent"], 5);
    let results = directory.read_results();
    assert!(results[2]["error"]["message"].as_str().unwrap().contains("t_id_check"));
    let reported = [1, 2, 4, 5].map(|id| format!("{id}|{}", results[id - 1]["steps"]["db"]["rows"][0]["serial"]));
    assert_eq!(server.query("SELECT * FROM t ORDER BY id"), reported.join("\n"));
}

#[test]
fn bad_rows_fail_alone_and_only_they_are_retried() {
    let server = Postgres::start();
    for constraint in ["UNIQUE", "UNIQUE DEFERRABLE INITIALLY DEFERRED"] {
        server
            .query(&format!("DROP TABLE IF EXISTS t; CREATE TABLE t (id int {constraint}); INSERT INTO t VALUES (3)"));
        let directory = create_job_directory(&server.get_url(), INSERT, "id\n1\n2\n3\n4\n5\nsix\n");
        let run = directory.run_job().assert_exit_code(3).parse_json()["run"].as_str().unwrap().to_owned();
        assert_eq!(directory.get_rows_with_status("failed"), [3, 6]);
        server.query("DELETE FROM t WHERE id = 3");
        directory.run_cli(&format!("retry {run} --out out")).assert_exit_code(3);
        assert_eq!(directory.get_rows_with_status("failed"), [6]);
        assert_eq!(server.query("SELECT string_agg(id::text, '' ORDER BY id) FROM t"), "12345");
    }
}

#[test]
fn multi_row_insert_reports_per_row_outcomes() {
    let server = Postgres::start();
    server.query("CREATE TABLE t (id int PRIMARY KEY, seen int)");
    let counts = |conflict: &str, csv: &str| {
        let keys = format!("sql = 'INSERT INTO t VALUES ($1, 1) ON CONFLICT (id) {conflict}'\nparams = ['row.id']");
        let directory = create_job_directory(&server.get_url(), &keys, csv);
        directory.run_job().assert_exit_code(0);
        directory.read_results().iter().map(|line| line["steps"]["db"]["count"].as_u64().unwrap()).collect::<Vec<_>>()
    };
    assert_eq!(counts("DO NOTHING", &create_numbered_csv(70)), [1; 70]);
    assert_eq!(server.query("SELECT count(DISTINCT cmin::text) FROM t"), "21", "fifty rows share a statement");
    assert_eq!(counts("DO NOTHING", &create_numbered_csv(120)), [&[0; 70][..], &[1; 50]].concat());
    assert_eq!(counts("DO UPDATE SET seen = t.seen + 1", &format!("id\n{}", "7\n".repeat(60))), [1; 60]);
    assert_eq!(server.query("SELECT count(*), max(seen) FROM t"), "120|61");

    server.query(
        "TRUNCATE t; CREATE FUNCTION tally() RETURNS trigger LANGUAGE plpgsql AS
         $$ BEGIN UPDATE t SET seen = (SELECT count(*) FROM t) WHERE id = NEW.id; RETURN NULL; END $$;
         CREATE TRIGGER tally AFTER INSERT ON t FOR EACH ROW EXECUTE FUNCTION tally()",
    );
    assert_eq!(counts("DO NOTHING", &create_numbered_csv(60)), [1; 60]);
    assert_eq!(server.query("SELECT bool_and(seen = id) FROM t"), "t", "a trigger sees no later row");
}

#[test]
fn values_read_back_exactly_and_convert_as_postgresql_does() {
    let server = Postgres::start();
    server.query("CREATE TYPE mood AS ENUM ('calm'); CREATE TABLE t (v text, n numeric, b bool, d date, m mood, tags text[], doc jsonb)");
    let values =
        [json!("a, b"), json!("it's"), json!(""), json!(null), json!("'); DROP TABLE t; --"), json!("Zoë\n\\N $1")];
    let line = |value| {
        format!(r#"{{"v": {value}, "n": 18446744073709551617, "tags": [{value}, "x\"y"], "doc": [{{"k": 1.50}}]}}"#)
            + "\n"
    };
    let sql = "sql = 'INSERT INTO t VALUES ($1, $2, $3, $4, $5, $6, $7) RETURNING *'";
    let params = "params = ['row.v', 'row.n', '\"yes\"', '\"March 4, 2026\"', '\"calm\"', 'row.tags', 'row.doc']";
    let directory = create_job_directory(&server.get_url(), &format!("{sql}\n{params}"), "");
    directory.write_file("rows.jsonl", values.iter().map(line).collect::<String>());
    directory.run_cli("run job.toml rows.jsonl --out out").assert_exit_code(0);
    for (result, value) in directory.read_results().iter().zip(&values) {
        let row = &result["steps"]["db"]["rows"][0];
        assert_eq!((&row["v"], &row["tags"]), (value, &json!([value, "x\"y"])));
        assert_eq!((&row["b"], &row["d"], &row["m"]), (&json!(true), &json!("2026-03-04"), &json!("calm")));
    }
    assert_eq!(server.query("SELECT DISTINCT n, doc FROM t"), r#"18446744073709551617|[{"k": 1.50}]"#);
    assert_eq!(server.query("SELECT count(*) FILTER (WHERE v = ''), count(*) FILTER (WHERE v IS NULL) FROM t"), "1|1");
}

#[test]
fn configuration_error_halts_with_rows_pending() {
    let server = Postgres::start();
    server.query("CREATE TABLE t (id int)");
    let url = server.get_url();
    for (url, keys, reason) in [
        (&url.replace("pass%20word", "wrong"), INSERT, "password authentication failed"),
        (&url, "sql = 'INSERT INTO missing VALUES (1)'", "does not exist"),
        (&url, "sql = 'INSERT INTO t VALUES ($1)'", "takes 1 parameters"),
        (&url, &format!("{INSERT}\nread_only = true"), "read-only transaction"),
    ] {
        assert_eq!(
            create_job_directory(url, keys, &create_numbered_csv(30))
                .run_job()
                .assert_exit_code(1)
                .assert_output_contains(reason)
                .parse_json()["pending"],
            30
        );
    }
    create_job_directory(&url, "sql = 'INSERT INTO t VALUES ({{ row.id }})'", &create_numbered_csv(1))
        .run_job()
        .assert_exit_code(2)
        .assert_output_contains("write $1 here");
    assert_eq!(server.query("SELECT count(*) FROM t"), "0");
}

#[test]
fn tls_follows_sslmode() {
    let server = Postgres::start();
    let root = format!("sslrootcert={}", server.directory.get_path("ca.pem").display());
    for (host, query, is_encrypted) in [
        ("127.0.0.1", "sslmode=disable".to_owned(), Some(false)),
        ("127.0.0.1", "application_name=test".to_owned(), Some(true)),
        ("127.0.0.1", "sslmode=require".to_owned(), Some(true)),
        ("127.0.0.1", "sslmode=verify-full".to_owned(), None),
        ("127.0.0.1", format!("sslmode=verify-full&{root}"), Some(true)),
        ("localhost", format!("sslmode=verify-full&{root}"), None),
        ("localhost", format!("{root}&sslmode=verify-ca"), Some(true)),
    ] {
        let url = format!("{}?{query}", server.get_url().replace("127.0.0.1", host));
        let directory = create_job_directory(
            &url,
            "read_only = true\nsql = 'SELECT ssl FROM pg_stat_ssl WHERE pid = pg_backend_pid()'",
            &create_numbered_csv(1),
        );
        match is_encrypted {
            Some(ssl) => {
                directory.run_job().assert_exit_code(0);
                assert_eq!(
                    directory.read_results()[0]["steps"]["db"],
                    json!({ "count": 1, "rows": [{ "ssl": ssl }] }),
                    "{url}"
                );
            }
            None => drop(directory.run_job().assert_exit_code(1).assert_output_contains("certificate")),
        }
    }
    assert_eq!(server.query("SELECT to_regclass('paceline_markers') IS NULL"), "t");
}

#[test]
fn source_requires_unique_non_null_key() {
    let (server, api) = (Postgres::start(), MockApi::accept_all());
    server.query("CREATE TABLE t AS SELECT n AS id, n / 10 AS \"Team\", nullif(n, 55) AS gappy, E'{\\n}'::json AS doc FROM generate_series(95, 1, -1) n");
    let run = |key: &str| {
        let source = format!(
            "[source]\ntype = 'postgres'\nurl = '{}'\nsql = 'SELECT * FROM t WHERE id > $1;'\nparams = ['5']",
            server.get_url()
        );
        let directory = TestDirectory::with_job(
            &api,
            &format!("{source}\nkey = {key}\npage_size = 9\n[[steps]]\ntype = 'http'\nurl = 'API/'"),
            "",
        );
        (directory.run_cli("run job.toml --out out"), directory)
    };
    run("'Team'").0.assert_exit_code(2).assert_output_contains("in more than one row");
    run("'gappy'").0.assert_exit_code(2).assert_output_contains("is null in some rows");
    run("'missing'").0.assert_exit_code(2).assert_output_contains("does not exist");
    assert_eq!(api.get_request_count(), 0);
    for key in ["'id'", "['Team', 'id']"] {
        let (output, directory) = run(key);
        output.assert_exit_code(0);
        assert_eq!(
            directory.read_results().iter().map(|line| line["input"]["id"].clone()).collect::<Vec<_>>(),
            Vec::from_iter(6..=95)
        );
    }
}
