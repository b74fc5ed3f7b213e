//! Connection strings and certificates. Where every psql agrees on a case, psql is run on it too.

use std::os::unix::fs::PermissionsExt;

use paceline_tests::{Process, create_numbered_csv, wait_until};

use crate::http_sockets::{create_client_certificate, run_openssl};
use crate::postgres::create_job_directory;
use crate::postgres_server::{Postgres, get_program_path};

const NEW_KEY: &str = "-newkey rsa:2048 -nodes";

/// `DIR` in `connection_string` stands for the server's directory.
#[track_caller]
fn assert_connects_like_psql(server: &Postgres, connection_string: &str, expected: bool) {
    let text = connection_string.replace("DIR/", server.directory.get_path("").to_str().unwrap());
    let directory =
        create_job_directory(&text, "read_only = true\nsql = 'SELECT 1'\nretry.attempts = 1", &create_numbered_csv(1));
    let psql =
        Process::spawn(directory.create_command(get_program_path("psql")).args(["-Xw", "-c", "SELECT", "-d", &text]))
            .wait();
    assert_eq!(psql.code == Some(0), expected, "psql with {text}: {}", psql.stderr);
    let output = directory.run_job();
    assert_eq!(output.code == Some(0), expected, "{text}: {output:?}");
}

fn build_url(server: &Postgres, host: &str, query: &str) -> String {
    format!("{}?{query}", server.get_url().replace("127.0.0.1", host))
}

fn set_option(server: &Postgres, name: &str, value: &str) {
    server.query(&format!("ALTER SYSTEM SET {name} = '{value}'"));
    reload_settings(server);
}

fn reload_settings(server: &Postgres) {
    let loaded_at = server.query("SELECT pg_conf_load_time()");
    server.query("SELECT pg_reload_conf()");
    wait_until("the settings are reloaded", || server.query("SELECT pg_conf_load_time()") != loaded_at);
}

#[test]
fn libpq_parameters_are_accepted() {
    let server = Postgres::start();
    let query = "gssencmode=disable&client_encoding=UTF8&keepalives_count=3&tcp_user_timeout=9000&sslcompression=0&\
        fallback_application_name=a&target_session_attrs=primary&sslsni=0&ssl_max_protocol_version=TLSv1.2&ssl=true";
    assert_connects_like_psql(&server, &build_url(&server, "127.0.0.1", query), true);
    let pairs = format!("hostaddr = 127.0.0.1 port={} user=owner password='pass word' dbname=postgres", server.port);
    assert_connects_like_psql(&server, &pairs, true);
    assert_connects_like_psql(&server, &format!("{pairs} sslmode = 'verify-full'"), false);
    assert_connects_like_psql(&server, &format!("{pairs} gssencmode=require"), false);
}

#[test]
fn only_the_named_roots_are_trusted() {
    let server = Postgres::start();
    run_openssl(
        &server.directory,
        &format!("req -x509 {NEW_KEY} -subj /CN=authority -keyout other.key -out other.pem"),
    );
    let other_root = format!("sslmode=verify-full&sslrootcert={}", server.directory.get_path("other.pem").display());
    for (host, query, system_root, default_root, expected_code) in [
        ("127.0.0.1", "sslrootcert=system", "ca.pem", None, 0),
        ("127.0.0.1", "sslrootcert=system", "other.pem", None, 1),
        ("localhost", "sslrootcert=system&sslmode=require", "ca.pem", None, 1),
        ("127.0.0.1", &other_root, "ca.pem", None, 1),
        ("127.0.0.1", "sslmode=require", "ca.pem", Some("other.pem"), 1),
        ("127.0.0.1", "sslmode=require", "other.pem", Some("ca.pem"), 0),
    ] {
        let url = build_url(&server, host, query);
        let directory = create_job_directory(&url, "read_only = true\nsql = 'SELECT 1'", &create_numbered_csv(1))
            .with_env("SSL_CERT_FILE", server.directory.get_path(system_root).to_str().unwrap());
        default_root.inspect(|name| directory.write_file(".postgresql/root.crt", server.directory.read_file(name)));
        let output = directory.run_job().assert_exit_code(expected_code);
        assert_eq!(output.stderr.contains("certificate"), expected_code == 1, "{output:?}");
    }
}

#[test]
fn self_signed_and_version_1_certificates_are_checked() {
    let server = Postgres::start();
    let directory = &server.directory;
    run_openssl(directory, &format!("req -x509 {NEW_KEY} -subj /CN=authority -keyout other.key -out other.pem"));
    run_openssl(directory, "req -x509 -key server.key -subj /CN=localhost -out self.pem");
    create_version_1_certificate(&server, "version1.pem", 2);
    for (certificate, root) in [("self.pem", "self.pem"), ("version1.pem", "ca.pem")] {
        directory.write_file("server.pem", directory.read_file(certificate));
        reload_settings(&server);
        for (host, query, expected) in [
            ("127.0.0.1", "sslmode=prefer".to_owned(), true),
            ("127.0.0.1", "sslmode=require&ssl_max_protocol_version=TLSv1.2".to_owned(), true),
            ("127.0.0.1", format!("sslmode=verify-ca&sslrootcert=DIR/{root}"), true),
            ("localhost", format!("sslmode=verify-full&sslrootcert=DIR/{root}"), true),
            ("127.0.0.1", format!("sslmode=verify-full&sslrootcert=DIR/{root}"), false),
            ("localhost", "sslmode=require&sslrootcert=DIR/other.pem".to_owned(), false),
        ] {
            assert_connects_like_psql(&server, &build_url(&server, host, &query), expected);
        }
    }
    create_version_1_certificate(&server, "server.pem", 0);
    reload_settings(&server);
    std::thread::sleep(std::time::Duration::from_millis(1100));
    assert_connects_like_psql(
        &server,
        &build_url(&server, "localhost", "sslmode=verify-ca&sslrootcert=DIR/ca.pem"),
        false,
    );
}

fn create_version_1_certificate(server: &Postgres, name: &str, day_count: u32) {
    let directory = &server.directory;
    run_openssl(directory, "req -new -key server.key -subj /CN=localhost -out request.pem");
    // OpenSSL 3.2 and later write version 1 only through `req -x509v1`, which earlier releases lack.
    let signing = format!("-in request.pem -CA ca.pem -CAkey ca.key -days {day_count} -out {name}");
    let has_flag =
        String::from_utf8_lossy(&directory.create_command("openssl").args(["req", "-help"]).output().unwrap().stderr)
            .contains("x509v1");
    run_openssl(directory, &format!("{} {signing}", if has_flag { "req -x509v1" } else { "x509 -req" }));
    assert!(run_openssl(directory, &format!("x509 -text -in {name}")).contains("Version: 1 "));
}

#[test]
fn a_client_certificate_authenticates() {
    let server = Postgres::start();
    create_client_certificate(&server.directory, "robot");
    std::fs::set_permissions(server.directory.get_path("client.key"), PermissionsExt::from_mode(0o600)).unwrap();
    server.query("CREATE ROLE robot LOGIN; CREATE ROLE plain LOGIN");
    let rules = "hostssl all robot all cert\nhostnossl all plain all trust\nhost all owner all scram-sha-256\n";
    server.directory.write_file("data/pg_hba.conf", rules);
    set_option(&server, "ssl_ca_file", "../ca.pem");
    let url = format!("postgres://robot@127.0.0.1:{}/postgres", server.port);
    assert_connects_like_psql(&server, &format!("{url}?sslcert=DIR/client.pem&sslkey=DIR/client.key"), true);
    assert_connects_like_psql(&server, &url, false);
    assert_connects_like_psql(&server, &url.replace("robot", "plain"), true);

    let keys = "read_only = true\nsql = 'SELECT 1'\nclient_cert = \"{{ secret('CERT') }}\"\nclient_key = \"{{ secret('KEY') }}\"";
    create_job_directory(&url, keys, &create_numbered_csv(1))
        .with_env("CERT", &server.directory.read_file("client.pem"))
        .with_env("KEY", &server.directory.read_file("client.key"))
        .run_job()
        .assert_exit_code(0);
}

#[test]
fn a_revoked_certificate_is_refused() {
    let server = Postgres::start();
    let directory = &server.directory;
    directory.write_file(
        "ca.conf",
        "[ca]\ndefault_ca = own\n[own]\ndatabase = index.txt\ncrlnumber = number\ndefault_md = sha256\n",
    );
    directory.write_file("index.txt", "");
    directory.write_file("number", "01");
    let run_authority = |arguments: &str| {
        run_openssl(directory, &format!("ca -config ca.conf -cert ca.pem -keyfile ca.key {arguments}"))
    };
    let url = build_url(&server, "127.0.0.1", "sslmode=verify-ca&sslrootcert=DIR/ca.pem&sslcrl=DIR/list.pem");
    run_authority("-gencrl -crldays 2 -out list.pem");
    assert_connects_like_psql(&server, &url, true);
    run_authority("-revoke server.pem");
    run_authority("-gencrl -crldays 2 -out list.pem");
    assert_connects_like_psql(&server, &url, false);
}
