//! The `email` step, against aiosmtpd.

use std::collections::BTreeSet;
use std::io::{BufRead, BufReader, Write};

use paceline_tests::{MockApi, Process, Response, TestDirectory, get_workspace_root, wait_until};
use serde_json::{Value, json};

use crate::http_sockets::{create_certificates, create_client_certificate, spawn_tcp_server};

pub struct SmtpServer {
    /// The host and port.
    address: String,
    _process: Process,
    directory: TestDirectory,
}

impl SmtpServer {
    /// `security` is `plain`, `starttls`, `tls`, or `mutual` for TLS with a client certificate.
    pub fn start(security: &str) -> Self {
        let python = std::env::var_os("PACELINE_TEST_PYTHON").expect("PACELINE_TEST_PYTHON is not set: use tests/run");
        let directory = TestDirectory::new();
        create_certificates(&directory);
        let mut process = Process::spawn(
            directory.create_command(python).arg(get_workspace_root().join("tests/e2e/email_server.py")).arg(security),
        );
        wait_until("the SMTP server has started", || directory.get_path("port").exists() || process.has_exited());
        assert!(!process.has_exited(), "{}", process.wait().stderr);
        Self { address: format!("127.0.0.1:{}", directory.read_file("port")), _process: process, directory }
    }

    pub fn read_messages(&self) -> Vec<Value> {
        self.directory.read_file("mail.jsonl").lines().map(|line| serde_json::from_str(line).unwrap()).collect()
    }

    /// `SERVER` in `url` stands for this server.
    pub fn create_job_directory(&self, url: &str, keys: &str, csv: &str) -> TestDirectory {
        let directory = TestDirectory::new().with_env("SMTP_URL", &url.replace("SERVER", &self.address));
        let step = "[[steps]]\nname = 'send'\ntype = 'email'\nurl = \"{{ secret('SMTP_URL') }}\"\nfrom = 'shop@example.com'\nretry.backoff = '1ms'";
        directory.write_file("job.toml", format!("{step}\n{keys}\n"));
        directory.write_file("rows.csv", csv);
        directory.write_file("ca.pem", self.directory.read_file("ca.pem"));
        directory
    }
}

const MESSAGE_KEYS: &str = "to = '{{ row.to }}'\nsubject = 'Hello'\ntext = 'Hello'";

#[test]
fn killed_campaign_sends_no_duplicate() {
    let server = SmtpServer::start("plain");
    let address = |n: usize| if n == 200 { "stall@example.com".into() } else { format!("reader{n}@example.com") };
    let csv =
        (1..=500).fold("Email,Name,Code\n".to_owned(), |csv, n| csv + &format!("{},Reader {n},C{n}\n", address(n)));
    let directory =
        server.create_job_directory("smtp://SERVER", "", &(csv + "Reader1@example.com,Reader 1 again,C1\n"));
    directory
        .write_file("job.toml", std::fs::read(get_workspace_root().join("samples/campaign/campaign.toml")).unwrap());
    let process = directory.spawn_job();
    wait_until("row 200 has been sent", || server.directory.read_file("mail.jsonl").contains("stall@"));
    process.kill();
    directory.run_job().assert_exit_code(3);

    let mail = server.read_messages();
    let reached: BTreeSet<&str> = mail.iter().map(|message| message["recipients"][0].as_str().unwrap()).collect();
    let (ok, in_doubt) = (directory.get_rows_with_status("ok"), directory.get_rows_with_status("in_doubt"));
    assert_eq!(reached.len(), mail.len());
    assert_eq!((ok.len() + in_doubt.len(), directory.get_rows_with_status("skipped")), (500, vec![501]));
    assert!(in_doubt.contains(&200) && in_doubt.len() <= 2, "{in_doubt:?}");
    assert!(ok.iter().all(|row| reached.contains(address(*row).as_str())));
    assert_eq!(
        directory.read_results()[0]["steps"]["send"],
        json!({ "message_id": mail[0]["headers"]["message-id"], "reply": "250 Queued" })
    );
}

#[test]
fn message_parts_are_built_with_escaped_values() {
    let server = SmtpServer::start("plain");
    let keys = "to = '{{ row.name }} <{{ row.to }}>'\ncc = '{{ row.cc }}'\nbcc = ['log@example.com']\nsubject = 'For {{ row.name }}'\n\
        text = '{{ row.note }}'\nhtml = '<p>{{ row.note }}</p>'\nroot = 'files'\nattachments = '{{ row.file }}'\nheaders.X-Campaign = 'spring'";
    let directory = server.create_job_directory(
        "smtp://SERVER",
        keys,
        "name,to,cc,note,file\n\"Café, Inc.\",a@example.com,,\"<b>&\n.\nMAIL FROM:x\",März.csv\n",
    );
    directory.write_file("files/März.csv", "a\nb\n");
    directory.run_job().assert_exit_code(0);
    let message = &server.read_messages()[0];
    let (headers, parts) = (&message["headers"], &message["parts"]);
    assert_eq!(message["recipients"], json!(["a@example.com", "log@example.com"]));
    assert_eq!(
        (&headers["to"], &headers["subject"]),
        (&json!("\"Café, Inc.\" <a@example.com>"), &json!("For Café, Inc."))
    );
    assert_eq!(
        (&headers["bcc"], &headers["cc"], &headers["x-campaign"]),
        (&Value::Null, &Value::Null, &json!("spring"))
    );
    assert_eq!(parts["text/plain"], "<b>&\r\n.\r\nMAIL FROM:x");
    assert_eq!(parts["text/html"], "<p>&lt;b&gt;&amp;\r\n.\r\nMAIL FROM:x</p>");
    assert_eq!(parts["März.csv"], "a\nb\n");
}

#[test]
fn a_row_cannot_add_recipients_headers_or_files() {
    let server = SmtpServer::start("plain");
    let rows = [
        "\"a@example.com, b@example.com\",s,",
        "\"a@example.com, B <b@example.com>\",s,",
        "\"a@example.com\r\nBcc: b@example.com\",s,",
        "a@example.com,\"s\r\nBcc: b@example.com\",",
        "a@example.com,s,../ca.pem",
        ",s,",
    ];
    let keys =
        "to = '{{ row.to }}'\nsubject = '{{ row.subject }}'\ntext = ''\nroot = 'files'\nattachments = '{{ row.file }}'";
    let directory =
        server.create_job_directory("smtp://SERVER", keys, &format!("to,subject,file\n{}\n", rows.join("\n")));
    assert_eq!(directory.run_job().assert_exit_code(3).parse_json()["failed"], rows.len());
    assert_eq!(server.read_messages().len(), 0);
}

#[test]
fn smtp_replies_map_to_row_statuses() {
    let server = SmtpServer::start("plain");
    let directory = server.create_job_directory(
        "smtp://SERVER",
        MESSAGE_KEYS,
        "to\nunknown@example.com\nbusy@example.com\ndrop@example.com\nlast@example.com\n",
    );
    directory.run_job().assert_exit_code(3);
    let results = directory.read_results();
    assert_eq!(
        results.iter().map(|line| line["status"].clone()).collect::<Vec<_>>(),
        ["failed", "ok", "in_doubt", "ok"]
    );
    assert_eq!(results[0]["error"]["message"], "SMTP 550: 5.1.1 No such user");
    assert_eq!(server.read_messages().len(), 3);
}

#[test]
fn tls_and_logins_are_checked_before_any_mail() {
    let (rows, with_ca) = ("to\na@example.com\n", format!("{MESSAGE_KEYS}\nca = 'ca.pem'"));
    let (plain, starttls, tls) = (SmtpServer::start("plain"), SmtpServer::start("starttls"), SmtpServer::start("tls"));
    plain
        .create_job_directory("smtp://SERVER", &with_ca, rows)
        .run_job()
        .assert_exit_code(1)
        .assert_output_contains("does not offer STARTTLS");
    starttls
        .create_job_directory("smtp://me:wrong@SERVER", &with_ca, rows)
        .run_job()
        .assert_exit_code(1)
        .assert_output_contains("SMTP 535");
    starttls
        .create_job_directory("smtp://SERVER", &with_ca, rows)
        .run_job()
        .assert_exit_code(1)
        .assert_output_contains("SMTP 530");
    tls.create_job_directory("smtps://SERVER", MESSAGE_KEYS, rows)
        .run_job()
        .assert_exit_code(1)
        .assert_output_contains("certificate");
    assert_eq!(plain.read_messages().len() + starttls.read_messages().len() + tls.read_messages().len(), 0);

    starttls.create_job_directory("smtp://me:p%40ss%20word@SERVER", &with_ca, rows).run_job().assert_exit_code(0);
    tls.create_job_directory("smtps://SERVER", &with_ca, rows).run_job().assert_exit_code(0);
    assert_eq!((&starttls.read_messages()[0]["encrypted"], tls.read_messages().len()), (&json!(true), 1));
}

#[test]
fn unexpected_smtp_reply_code_is_not_success() {
    // Each case is the reply to DATA, the reply to the message, and the expected row status.
    for (to_data, to_message, status) in [("250", "250", "pending"), ("354", "354", "in_doubt"), ("354", "250", "ok")] {
        let port = spawn_tcp_server(move |mut socket| {
            let (lines, mut is_in_message) = (BufReader::new(socket.try_clone().unwrap()).lines(), false);
            socket.write_all(b"220 hello\r\n").unwrap();
            for line in lines.map_while(Result::ok) {
                let code = match (is_in_message, line.as_str()) {
                    (false, "DATA") => to_data,
                    (false, _) => "250",
                    (true, ".") => to_message,
                    (true, _) => continue,
                };
                is_in_message = line == "DATA" && code == "354";
                socket.write_all(format!("{code} fine\r\n").as_bytes()).unwrap();
            }
        });
        let directory = TestDirectory::new();
        let step = "[[steps]]\ntype = 'email'\nfrom = 'shop@example.com'\nretry.backoff = '1ms'";
        directory.write_file("job.toml", format!("{step}\nurl = 'smtp://127.0.0.1:{port}'\n{MESSAGE_KEYS}"));
        directory.write_file("rows.csv", "to\na@example.com\n");
        assert_eq!(directory.run_job().parse_json()[status], 1, "{to_data} and {to_message}");
    }
}

fn create_recipient_csv(second_recipient: &str) -> String {
    format!("to\nfirst@example.com\n{second_recipient}@example.com\n{}", "later@example.com\n".repeat(28))
}

#[test]
fn a_daily_quota_leaves_rows_pending() {
    let server = SmtpServer::start("plain");
    let directory = server.create_job_directory("smtp://SERVER", MESSAGE_KEYS, &create_recipient_csv("quota"));
    let summary = directory.run_job().assert_exit_code(1).assert_output_contains("5.4.5").parse_json();
    assert_eq!((&summary["ok"], &summary["pending"]), (&json!(1), &json!(29)));
}

#[test]
fn throttling_makes_every_row_wait_and_spends_no_attempt() {
    let (server, keys) = (SmtpServer::start("plain"), format!("{MESSAGE_KEYS}\nretry.attempts = 1"));
    let csv = "to\nfirst@example.com\nthrottle@example.com\nlater@example.com\nlast@example.com\n";
    let summary = server.create_job_directory("smtp://SERVER", &keys, csv).run_job().assert_exit_code(0).parse_json();
    assert!((1..10).contains(&summary["throttled"].as_u64().unwrap()), "{summary}");
    assert_eq!(server.read_messages().len(), 4);
}

#[test]
fn a_list_of_addresses_gets_one_message_with_idna_domains() {
    let server = SmtpServer::start("plain");
    let keys = MESSAGE_KEYS.replace("row.to", "row.to | split(\";\")");
    let csv = "to,id\ninfo@bücher.example; B <b@example.com>;,1\n\"a@example.com;b@example.com, c@example.com\",2\n";
    let directory = server.create_job_directory("smtp://SERVER", &keys, csv);
    directory.run_job().assert_exit_code(3);
    let messages = server.read_messages();
    assert_eq!((directory.get_rows_with_status("failed"), messages.len()), (vec![2], 1));
    assert_eq!(messages[0]["recipients"], json!(["info@xn--bcher-kva.example", "b@example.com"]));
}

#[test]
fn the_client_has_a_domain_name_and_the_key_has_its_own_header() {
    for (keys, expected_name) in [("", "example.com"), ("ehlo_name = 'out.example.org'", "out.example.org")] {
        let server = SmtpServer::start("plain");
        let keys = format!("{MESSAGE_KEYS}\n{keys}");
        server.create_job_directory("smtp://SERVER", &keys, "to\na@example.com\n").run_job().assert_exit_code(0);
        let message = &server.read_messages()[0];
        assert_eq!(message["ehlo_name"], expected_name);
        let key = message["headers"]["x-paceline-key"].as_str().unwrap();
        assert_eq!(message["headers"]["message-id"], format!("<{key}@example.com>"));
    }
}

#[test]
fn an_oauth_token_logs_in_and_is_replaced_once_if_refused() {
    for (second_token, exit_code) in [("valid-token", 0), ("other-token", 1)] {
        let server = SmtpServer::start("starttls");
        let api = MockApi::new(move |request| {
            Response::from_json(
                200,
                json!({ "access_token": if request.number == 1 { "revoked" } else { second_token } }),
            )
        });
        let auth = format!("{{ type = 'oauth2', token_url = '{}', client_id = 'a', client_secret = 'b' }}", api.url);
        let keys = format!("{MESSAGE_KEYS}\nca = 'ca.pem'\nusername = 'me'\nauth = {auth}");
        let output = server.create_job_directory("smtp://SERVER", &keys, &create_recipient_csv("second")).run_job();
        assert_eq!(output.assert_exit_code(exit_code).parse_json()[if exit_code == 0 { "ok" } else { "pending" }], 30);
        assert_eq!(api.get_request_count(), 2);
    }
}

#[test]
fn a_client_certificate_is_presented_to_the_server() {
    let server = SmtpServer::start("mutual");
    create_client_certificate(&server.directory, "shop");
    for (keys, exit_code) in [("", 1), ("client_cert = 'client.pem'", 0)] {
        let keys = format!("{MESSAGE_KEYS}\nca = 'ca.pem'\n{keys}");
        let directory = server.create_job_directory("smtps://SERVER", &keys, "to\na@example.com\n");
        directory.write_file(
            "client.pem",
            ["client.pem", "client.key"].map(|name| server.directory.read_file(name)).concat(),
        );
        directory.run_job().assert_exit_code(exit_code);
    }
    assert_eq!(server.read_messages().len(), 1);
}
