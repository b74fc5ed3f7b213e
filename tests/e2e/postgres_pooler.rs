//! The `postgres` step and source, through PgBouncer in transaction mode.

use std::net::{TcpListener, TcpStream};

use paceline_tests::{Process, create_numbered_csv, wait_until};
use serde_json::json;

use crate::postgres::create_job_directory;
use crate::postgres_server::{Postgres, create_server_command};

struct Pooler {
    url: String,
    _process: Process,
}

impl Pooler {
    /// The pool has three connections, and hands them out in turn.
    fn start(server: &Postgres) -> Self {
        let program =
            std::env::var("PACELINE_TEST_PGBOUNCER").expect("PACELINE_TEST_PGBOUNCER is not set: use tests/run");
        let port = TcpListener::bind("127.0.0.1:0").unwrap().local_addr().unwrap().port();
        let settings = format!(
            "[databases]\npostgres = host=127.0.0.1 port={}\n[pgbouncer]\nlisten_addr = 127.0.0.1\nlisten_port = {port}\n\
             unix_socket_dir =\nauth_type = scram-sha-256\nauth_file = users.txt\npool_mode = transaction\n\
             default_pool_size = 3\nmin_pool_size = 3\nserver_round_robin = 1\n",
            server.port
        );
        server.directory.write_file("pgbouncer.ini", settings);
        server.directory.write_file("users.txt", "\"owner\" \"pass word\"\n");
        let mut process = Process::spawn(create_server_command(&server.directory, &program).arg("pgbouncer.ini"));
        wait_until("PgBouncer has started", || TcpStream::connect(("127.0.0.1", port)).is_ok() || process.has_exited());
        assert!(!process.has_exited(), "{}", process.wait().stderr);
        Self { url: server.get_url().replace(&server.port.to_string(), &port.to_string()), _process: process }
    }

    /// Other clients, which leave statements under the names that the driver picks first.
    fn start_other_traffic(&self, server: &Postgres) -> Process {
        let script = "DO $$ BEGIN FOR n IN 0..40 LOOP BEGIN EXECUTE format('PREPARE s%s AS SELECT ''other''', n); \
            EXCEPTION WHEN duplicate_prepared_statement THEN END; END LOOP; END $$;\n\\sleep 20 ms\n";
        server.directory.write_file("traffic.sql", script);
        let arguments = ["-n", "-c4", "-T600", "-ftraffic.sql", &self.url];
        let mut process = Process::spawn(create_server_command(&server.directory, "pgbench").args(arguments));
        let count_sql = "SELECT count(*) FROM pg_stat_activity WHERE query LIKE 'DO %'";
        wait_until("every connection has been used", || server.query(count_sql) == "3" || process.has_exited());
        assert!(!process.has_exited(), "{}", process.wait().stderr);
        process
    }
}

const SCHEMA: &str = "CREATE TYPE mood AS ENUM ('calm'); CREATE TABLE t (id int CHECK (id <> 7777), mood mood)";

#[test]
fn rows_are_inserted_once_with_other_traffic_and_kills() {
    let server = Postgres::start();
    server.query(SCHEMA);
    let pooler = Pooler::start(&server);
    let mut traffic = pooler.start_other_traffic(&server);
    for (returning, row_count) in [("", 60_000), (" RETURNING mood", 12_000)] {
        server.query("TRUNCATE t");
        let keys = format!(
            "sql = 'INSERT INTO t VALUES ($1, $2){returning}'\nparams = ['row.id', '\"calm\"']\nbatch.size = 200"
        );
        let directory = create_job_directory(&pooler.url, &keys, &create_numbered_csv(row_count));
        for fifth in 1..=3 {
            let mut process = directory.spawn_job();
            wait_until("enough rows have been inserted", || {
                server.query("SELECT count(*) FROM t").parse::<usize>().unwrap() >= row_count * fifth / 5
                    || process.has_exited()
            });
            process.kill();
        }
        assert_eq!(directory.run_job().assert_exit_code(3).parse_json()["ok"], row_count - 1);
        assert_eq!(directory.get_rows_with_status("failed"), [7777]);
        assert_eq!(server.query("SELECT count(*), count(DISTINCT id) FROM t"), format!("{0}|{0}", row_count - 1));
    }
    assert!(!traffic.has_exited(), "{}", traffic.wait().stderr);
}

#[test]
fn a_source_and_lookups_work_and_leave_no_statement_behind() {
    let server = Postgres::start();
    server.query(&format!("{SCHEMA}; INSERT INTO t SELECT n, 'calm' FROM generate_series(1, 5000) n"));
    let pooler = Pooler::start(&server);
    let _traffic = pooler.start_other_traffic(&server);
    let keys = "read_only = true\nsql = 'SELECT id, mood FROM t WHERE ctid = $1 AND mood = $2'\nparams = ['row.ctid', 'row.mood']\n\
        batch.size = 100\nretry.attempts = 1\n[source]\ntype = 'postgres'\nurl = \"{{ secret('DATABASE_URL') }}\"\n\
        sql = 'SELECT ctid, * FROM t WHERE mood = $1'\nparams = ['\"calm\"']\nkey = 'id'\npage_size = 700";
    let directory = create_job_directory(&pooler.url, keys, "");
    assert_eq!(directory.run_cli("run job.toml --out out --json").assert_exit_code(0).parse_json()["ok"], 5000);
    for (result, id) in directory.read_results().iter().zip(1..) {
        assert_eq!(result["steps"]["db"]["rows"], json!([{ "id": id, "mood": "calm" }]));
    }
    // PgBouncer 1.21 and later keep statements of their own, under other names.
    let count_sql = "SELECT count(*) FROM pg_prepared_statements WHERE NOT from_sql AND name ~ '^s[0-9]'";
    for _ in 0..12 {
        assert_eq!(server.query_at(&pooler.url, count_sql), "0");
    }
}
