//! The `http` step with protocol errors, proxies and TLS.

use std::io::{BufRead, BufReader, Read, Write};
use std::net::{TcpListener, TcpStream};
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};
use std::time::Duration;

use paceline_tests::{MockApi, Process, Response, TestDirectory, create_numbered_csv};
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer};
use rustls::server::WebPkiClientVerifier;

use crate::http::create_http_job;

const OK: &[u8] = b"HTTP/1.1 200 OK\r\ncontent-length: 2\r\n\r\n{}";

/// Serves each connection on a thread of its own, and returns the port.
pub fn spawn_tcp_server(serve: impl Fn(TcpStream) + Send + Sync + 'static) -> u16 {
    let (listener, serve) = (TcpListener::bind("127.0.0.1:0").unwrap(), Arc::new(serve));
    let port = listener.local_addr().unwrap().port();
    std::thread::spawn(move || {
        for socket in listener.incoming().flatten() {
            let serve = serve.clone();
            std::thread::spawn(move || serve(socket));
        }
    });
    port
}

/// Splits `arguments` at spaces, and returns the standard output.
#[track_caller]
pub fn run_openssl(directory: &TestDirectory, arguments: &str) -> String {
    Process::spawn(directory.create_command("openssl").args(arguments.split(' '))).wait().assert_exit_code(0).stdout
}

const NEW_CERTIFICATE: &str = "req -x509 -newkey ec -pkeyopt ec_paramgen_curve:prime256v1 -nodes -days 2";
const SIGNED_BY_CA: &str = "-CA ca.pem -CAkey ca.key -addext basicConstraints=CA:FALSE";

/// Writes `ca.pem`, and `server.pem` and `server.key` for the name 127.0.0.1 alone.
pub fn create_certificates(directory: &TestDirectory) {
    run_openssl(directory, &format!("{NEW_CERTIFICATE} -subj /CN=authority -keyout ca.key -out ca.pem"));
    let server = "-subj /CN=server -keyout server.key -out server.pem -addext subjectAltName=IP:127.0.0.1";
    run_openssl(directory, &format!("{NEW_CERTIFICATE} {server} {SIGNED_BY_CA}"));
}

/// Writes `client.pem` and `client.key`.
pub fn create_client_certificate(directory: &TestDirectory, name: &str) {
    run_openssl(
        directory,
        &format!("{NEW_CERTIFICATE} -subj /CN={name} -keyout client.key -out client.pem {SIGNED_BY_CA}"),
    );
}

/// Uses the files of [`create_certificates`].
pub fn create_server_config(directory: &TestDirectory, requires_client_certificate: bool) -> rustls::ServerConfig {
    let read_certificate = |name| CertificateDer::from_pem_file(directory.get_path(name)).unwrap();
    let key = PrivateKeyDer::from_pem_file(directory.get_path("server.key")).unwrap();
    let (provider, mut roots) =
        (Arc::new(rustls::crypto::aws_lc_rs::default_provider()), rustls::RootCertStore::empty());
    roots.add(read_certificate("ca.pem")).unwrap();
    let verifier = match requires_client_certificate {
        true => WebPkiClientVerifier::builder_with_provider(roots.into(), provider.clone()).build().unwrap(),
        false => WebPkiClientVerifier::no_client_auth(),
    };
    let builder = rustls::ServerConfig::builder_with_provider(provider).with_safe_default_protocol_versions().unwrap();
    builder.with_client_cert_verifier(verifier).with_single_cert(vec![read_certificate("server.pem")], key).unwrap()
}

/// Responds to every request with 200, and returns the port.
fn spawn_tls_server(config: rustls::ServerConfig) -> u16 {
    let config = Arc::new(config);
    spawn_tcp_server(move |socket| {
        let mut stream = rustls::StreamOwned::new(rustls::ServerConnection::new(config.clone()).unwrap(), socket);
        while read_request(&mut stream) {
            stream.write_all(OK).unwrap();
        }
        // Closing with unread data would reset the connection before the client has read an alert.
        stream.sock.read_to_end(&mut Vec::new()).ok();
    })
}

/// Returns false if the connection ended first.
pub fn read_request(socket: &mut impl Read) -> bool {
    let (mut reader, mut length) = (BufReader::new(socket), 0);
    loop {
        let mut line = String::new();
        match reader.read_line(&mut line) {
            Ok(0) | Err(_) => return false,
            Ok(2) => return reader.read_exact(&mut vec![0; length]).is_ok(),
            Ok(_) => {
                length = line.strip_prefix("content-length: ").map_or(length, |value| value.trim().parse().unwrap())
            }
        }
    }
}

pub fn write_job(directory: &TestDirectory, url: &str, keys: &str, rows: usize) {
    directory.write_file("job.toml", create_http_job(&format!("url = '{url}'\n{keys}")));
    directory.write_file("rows.csv", create_numbered_csv(rows));
}

fn create_job_directory(port: u16, keys: &str, rows: usize) -> TestDirectory {
    let directory = TestDirectory::new();
    write_job(&directory, &format!("http://127.0.0.1:{port}/hooks/private-path"), keys, rows);
    directory
}

#[test]
fn a_server_that_closes_after_each_reply_puts_no_row_in_doubt() {
    let seen = Arc::new(AtomicUsize::new(0));
    let count = seen.clone();
    let port = spawn_tcp_server(move |mut socket| {
        if read_request(&mut socket) {
            count.fetch_add(1, SeqCst);
            socket.write_all(OK).unwrap();
            // Long enough for the next request to be written, if the connection were used again.
            std::thread::sleep(Duration::from_millis(1));
        }
    });
    assert_eq!(create_job_directory(port, "", 500).run_job().assert_exit_code(0).parse_json()["ok"], 500);
    assert_eq!(seen.load(SeqCst), 500);
}

#[test]
fn a_connection_is_reused_while_busy_and_not_once_idle() {
    let opened = Arc::new(AtomicUsize::new(0));
    let count = opened.clone();
    let port = spawn_tcp_server(move |mut socket| {
        count.fetch_add(1, SeqCst);
        let mut answered = std::time::Instant::now();
        // A request that meets the server's idle timeout is lost.
        while read_request(&mut socket) && answered.elapsed() < Duration::from_secs(1) {
            socket.write_all(OK).unwrap();
            answered = std::time::Instant::now();
        }
    });
    assert_eq!(
        create_job_directory(port, "rate = '100/s'\nconcurrency = 1", 100).run_job().assert_exit_code(0).parse_json()["ok"],
        100
    );
    assert!(opened.load(SeqCst) < 50, "{opened:?} connections");
    let directory = create_job_directory(port, "concurrency = 1", 300);
    directory.write_file(
        "job.toml",
        format!("chunk = {{ size = 100, pause = '1100ms' }}\n{}", directory.read_file("job.toml")),
    );
    directory.run_job().assert_exit_code(0);
}

#[test]
fn truncated_response_retries_get_but_not_post() {
    for (keys, status, calls) in
        [("method = 'GET'", "ok", 2), ("", "ok", 1), ("ok_if = 'reply.body.ok'", "in_doubt", 1)]
    {
        let seen = Arc::new(AtomicUsize::new(0));
        let count = seen.clone();
        let port = spawn_tcp_server(move |mut socket| {
            if read_request(&mut socket) {
                socket.write_all(if count.fetch_add(1, SeqCst) == 0 { &OK[..OK.len() - 1] } else { OK }).unwrap();
            }
        });
        let directory = create_job_directory(port, keys, 1);
        directory.run_job();
        assert_eq!((directory.get_rows_with_status(status), seen.load(SeqCst)), (vec![1], calls), "{keys}");
    }
}

#[test]
fn every_accepted_encoding_is_decompressed() {
    // Each is `[1]`.
    let replies: [(&str, &[u8]); 3] = [
        ("Deflate", b"\x78\x9c\x8b\x36\x8c\x05\x00\x01\xd3\x00\xea"),
        ("br", b"\x0b\x01\x80[1]\x03"),
        ("zstd", b"\x28\xb5\x2f\xfd\x20\x03\x19\x00\x00[1]"),
    ];
    for (encoding, body) in replies {
        let api = MockApi::new(move |_| Response::new(200, body).with_header("content-encoding", encoding));
        let directory = TestDirectory::with_job(&api, &create_http_job("url = 'API/'"), &create_numbered_csv(1));
        directory.run_job().assert_exit_code(0);
        assert!(directory.read_file("out/results.jsonl").contains(r#""body":[1]"#), "{encoding}");
        assert!(api.get_requests()[0].get_header("accept-encoding").contains(&encoding.to_lowercase()));
    }
}

#[test]
fn a_head_request_has_no_body_to_decompress() {
    let port = spawn_tcp_server(|mut socket| {
        while read_request(&mut socket) {
            socket.write_all(b"HTTP/1.1 200 OK\r\ncontent-length: 900\r\ncontent-encoding: gzip\r\n\r\n").unwrap();
        }
    });
    assert_eq!(
        create_job_directory(port, "method = 'HEAD'", 1).run_job().assert_exit_code(0).parse_json()["requests"],
        1
    );
}

#[test]
fn an_unreachable_host_halts_the_run_without_showing_the_url() {
    // A port that is bound but not listening.
    let socket = tokio::net::TcpSocket::new_v4().unwrap();
    socket.bind(([127, 0, 0, 1], 0).into()).unwrap();
    let output = create_job_directory(socket.local_addr().unwrap().port(), "", 50)
        .run_job()
        .assert_exit_code(1)
        .assert_output_contains("cannot connect");
    assert_eq!(output.parse_json()["pending"], 50);
    assert!(!format!("{output:?}").contains("private-path"));
}

#[test]
fn handshake_timeout_leaves_row_pending() {
    let port = spawn_tcp_server(|mut socket| drop(socket.read_to_end(&mut Vec::new())));
    let directory = TestDirectory::new();
    write_job(&directory, &format!("https://127.0.0.1:{port}/"), "timeout = '900ms'\nretry.attempts = 1", 1);
    assert_eq!(directory.run_job().assert_exit_code(1).parse_json()["pending"], 1);
}

#[test]
fn private_ca_is_trusted_only_when_configured() {
    let directory = TestDirectory::new();
    create_certificates(&directory);
    let port = spawn_tls_server(create_server_config(&directory, false));
    for (host, keys, code) in
        [("127.0.0.1", "", 1), ("localhost", "ca = 'ca.pem'", 1), ("127.0.0.1", "ca = 'ca.pem'", 0)]
    {
        write_job(&directory, &format!("https://{host}:{port}/"), keys, 3);
        let output = directory.run_cli(&format!("run job.toml rows.csv --state {host}{code}")).assert_exit_code(code);
        assert_eq!(output.stdout.contains("certificate"), code == 1, "{output:?}");
    }

    let (sender, receiver) = std::sync::mpsc::channel();
    let proxy = spawn_tcp_server(move |mut client| {
        let lines = BufReader::new(&client).lines().map(Result::unwrap).take_while(|line| !line.is_empty());
        sender.send(lines.collect::<Vec<_>>().join("\n")).unwrap();
        let mut server = TcpStream::connect(("127.0.0.1", port)).unwrap();
        client.write_all(b"HTTP/1.1 200 OK\r\n\r\n").unwrap();
        let (mut from, mut to) = (server.try_clone().unwrap(), client.try_clone().unwrap());
        std::thread::spawn(move || std::io::copy(&mut from, &mut to));
        std::io::copy(&mut client, &mut server).ok();
    });
    let keys = format!("ca = 'ca.pem'\nproxy = 'http://user:word@127.0.0.1:{proxy}'");
    write_job(&directory, &format!("https://127.0.0.1:{port}/"), &keys, 3);
    directory.run_job().assert_exit_code(0);
    let tunnel = receiver.recv().unwrap();
    assert!(tunnel.starts_with(&format!("CONNECT 127.0.0.1:{port} ")) && tunnel.contains("Basic dXNlcjp3b3Jk"));
}

#[test]
fn requests_go_through_the_proxy() {
    let (proxy, behind) = (MockApi::accept_all(), MockApi::accept_all());
    let address = proxy.url.replace("//", "//user:word@");
    TestDirectory::with_job(
        &behind,
        &create_http_job(&format!("url = 'API/a'\nproxy = '{address}'")),
        &create_numbered_csv(1),
    )
    .run_job()
    .assert_exit_code(0);
    let request = &proxy.get_requests()[0];
    assert_eq!(
        (&request.path, request.get_header("proxy-authorization")),
        (&format!("{}/a", behind.url), "Basic dXNlcjp3b3Jk")
    );

    TestDirectory::with_job(&behind, &create_http_job("url = 'API/a'"), &create_numbered_csv(1))
        .with_env("HTTP_PROXY", &proxy.url)
        .run_job()
        .assert_exit_code(0);
    assert_eq!(
        (proxy.get_request_count(), behind.get_request_count()),
        (1, 1),
        "the environment's proxy is not for loopback"
    );
}

#[test]
fn echoed_proxy_credentials_are_masked() {
    let proxy = MockApi::new(|request| Response::from_json(200, request.get_header("proxy-authorization").into()));
    let address = proxy.url.replace("//", "//user:word@");
    // The name is never looked up: the proxy gets the whole URL.
    for (keys, variable) in [(format!("proxy = '{address}'"), ""), (String::new(), &*address)] {
        let directory = TestDirectory::new().with_env("HTTP_PROXY", variable);
        write_job(&directory, "http://api.invalid/", &keys, 1);
        directory.run_job().assert_exit_code(0);
        assert_eq!(directory.read_results()[0]["steps"]["call"]["body"], "Basic [secret]");
    }
}

#[test]
fn a_request_that_timed_out_is_not_finished_later() {
    const SIZE: usize = 15 << 20;
    let (sender, receiver) = std::sync::mpsc::channel();
    let (stalled, first) = (std::sync::Mutex::new(None), AtomicUsize::new(0));
    // The first request is left unread, so that most of it cannot be written, until the second comes.
    let port = spawn_tcp_server(move |mut socket| {
        if first.fetch_add(1, SeqCst) == 0 {
            return *stalled.lock().unwrap() = Some(socket);
        }
        sender.send(read_request(stalled.lock().unwrap().as_mut().unwrap())).unwrap();
        if read_request(&mut socket) {
            socket.write_all(OK).ok();
        }
    });
    let directory = create_job_directory(port, "concurrency = 1\ntimeout = '3s'", 0);
    directory.write_file("rows.csv", format!("id,text\n1,{}\n2,short\n", "x".repeat(SIZE)));
    directory.run_job().assert_exit_code(3);
    assert!(!receiver.recv().unwrap(), "the whole request arrived");
}

#[test]
fn malformed_headers_do_not_put_a_success_in_doubt() {
    for header in ["x-note: first\r\n second", "x-note : first", "x note(1): first"] {
        let port = spawn_tcp_server(move |mut socket| {
            while read_request(&mut socket) {
                write!(socket, "HTTP/1.1 200 OK\r\n{header}\r\ncontent-length: 2\r\n\r\n{{}}").unwrap();
            }
        });
        assert_eq!(create_job_directory(port, "", 2).run_job().parse_json()["ok"], 2, "{header}");
    }
}

#[test]
fn a_client_certificate_is_presented_and_its_absence_leaves_rows_pending() {
    let directory = TestDirectory::new();
    create_certificates(&directory);
    create_client_certificate(&directory, "client");
    let key = directory.read_file("client.key");
    directory.write_file("both.pem", directory.read_file("client.pem") + &key);
    let url = format!("https://127.0.0.1:{}/", spawn_tls_server(create_server_config(&directory, true)));
    let directory = directory.with_env("KEY", &key);
    let run_job = |keys: &str, state: &str| {
        write_job(&directory, &url, &format!("ca = 'ca.pem'\n{keys}"), 5);
        directory.run_cli(&format!("run job.toml rows.csv --json --state {state}"))
    };
    run_job("client_cert = 'client.pem'\nclient_key = \"{{ secret('KEY') }}\"", "separate").assert_exit_code(0);
    run_job("client_cert = 'both.pem'", "combined").assert_exit_code(0);
    assert_eq!(run_job("", "absent").assert_output_contains("`client_cert`").parse_json()["pending"], 5);
    run_job("client_cert = 'client.pem'\nclient_key = 'server.key'", "mismatched")
        .assert_exit_code(2)
        .assert_output_contains("does not belong to the client certificate");
}
