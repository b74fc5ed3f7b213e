//! The `http` step's credentials.

use std::path::Path;
use std::time::{Duration, Instant};

use paceline_tests::{MockApi, Request, Response, TestDirectory, create_numbered_csv};
use serde_json::json;

use crate::http::create_http_job;

const OAUTH: &str = "url = 'API/rows'\n[steps.auth]\ntype = 'oauth2'\ntoken_url = 'API/token'\nclient_id = 'me'\n\
    client_secret = \"{{ secret('CLIENT_SECRET') }}\"\nscopes = ['read', 'write']";

/// Issues access tokens, and tracks their expiry.
pub struct TokenIssuer {
    lifetime: Duration,
    issued: Vec<Instant>,
}

impl TokenIssuer {
    pub fn with_lifetime(lifetime: Duration) -> Self {
        Self { lifetime, issued: Vec::new() }
    }

    pub fn issue_token(&mut self) -> String {
        self.issued.push(Instant::now());
        format!("access-{}-token", self.issued.len() - 1)
    }

    pub fn is_authorized(&self, request: &Request) -> bool {
        let number =
            request.get_header("authorization").split('-').nth(1).and_then(|number| number.parse::<usize>().ok());
        number.is_some_and(|number| self.issued[number].elapsed() < self.lifetime)
    }
}

/// Whether any file under `directory` holds `text`.
pub fn directory_contains(directory: &Path, text: &str) -> bool {
    std::fs::read_dir(directory).unwrap().map(|entry| entry.unwrap().path()).any(|path| match path.is_dir() {
        true => directory_contains(&path, text),
        false => String::from_utf8_lossy(&std::fs::read(path).unwrap()).contains(text),
    })
}

#[test]
fn fixed_credentials_are_sent_and_masked_when_echoed() {
    for (keys, header) in [
        (
            "url = 'API/'\nauth = { type = 'basic', username = 'me', password = \"{{ secret('WORD') }}\" }",
            "Basic bWU6aHVudGVyMjI=",
        ),
        ("url = 'API/'\nauth = { type = 'bearer', token = \"{{ secret('WORD') }}\" }", "Bearer hunter22"),
        ("url = \"{{ secret('URL') }}\"", "Basic bWU6aHVudGVyMjI="),
    ] {
        let api =
            MockApi::new(|request| Response::from_json(400, json!({ "got": request.get_header("authorization") })));
        let url = api.url.replace("//", "//me:hunter22@");
        let directory = TestDirectory::with_job(&api, &create_http_job(keys), &create_numbered_csv(1))
            .with_env("WORD", "hunter22")
            .with_env("URL", &url);
        directory.run_job().assert_exit_code(3);
        assert_eq!(api.get_requests()[0].get_header("authorization"), header);
        assert!(!directory_contains(&directory.get_path(""), header.split(' ').nth(1).unwrap()));
    }
}

#[test]
fn tokens_that_expire_mid_run_fail_no_row() {
    // A token lasts 2 s and the run 7 s. Only the first server says how long a token lasts.
    let run = |(expires_in, refusal): (Option<u64>, u16)| {
        let mut tokens = TokenIssuer::with_lifetime(Duration::from_secs(2));
        let api = MockApi::new(move |request| match request.path.as_str() {
            "/token" => {
                Response::from_json(200, json!({ "access_token": tokens.issue_token(), "expires_in": expires_in }))
            }
            _ if tokens.is_authorized(request) => {
                Response::from_json(200, json!({ "echo": request.get_header("authorization") })).with_delay_millis(100)
            }
            _ => Response::from_status(refusal).with_delay_millis(100),
        });
        let directory = TestDirectory::with_job(
            &api,
            &create_http_job(&format!("rate = '30/s'\n{OAUTH}")),
            &create_numbered_csv(210),
        )
        .with_env("CLIENT_SECRET", "hunter22");
        let summary = directory.run_job().assert_exit_code(0).parse_json();
        let fetches = api.get_requests_to("/token");
        assert_eq!(fetches[0].get_text(), "grant_type=client_credentials&scope=read+write");
        assert_eq!(fetches[0].get_header("authorization"), "Basic bWU6aHVudGVyMjI=");
        assert!(
            fetches.windows(2).all(|pair| pair[1].received_at - pair[0].received_at > Duration::from_secs(1)),
            "one renewal serves all"
        );
        assert!(
            fetches.len() >= 3
                && summary["ok"] == 210
                && !directory_contains(&directory.get_path(""), "access-0-token")
        );
    };
    std::thread::scope(|scope| {
        for case in [(Some(2), 401), (None, 401), (None, 403)] {
            scope.spawn(move || run(case));
        }
    });
}

#[test]
fn bad_credentials_halt_with_every_row_pending() {
    for gives_tokens in [false, true] {
        let api = MockApi::new(move |request| match request.path.as_str() {
            "/token" if gives_tokens => {
                Response::from_json(200, json!({ "access_token": format!("useless-{}", request.number) }))
            }
            _ => Response::from_json(401, json!({ "error": "invalid_client" })),
        });
        let directory = TestDirectory::with_job(&api, &create_http_job(OAUTH), &create_numbered_csv(100))
            .with_env("CLIENT_SECRET", "wrong-secret");
        assert_eq!(
            directory.run_job().assert_exit_code(1).assert_output_contains("invalid_client").parse_json()["pending"],
            100
        );
        assert_eq!(api.get_requests_to("/token").len(), 2);
    }
}

#[test]
fn rotated_refresh_token_is_persisted_and_masked() {
    let mut newest = 0;
    let api = MockApi::new(move |request| match request.path.as_str() {
        // This server reads the client's credentials only from the form.
        "/token"
            if request.get_text().contains(&format!("=refresh-{newest}&"))
                && request.get_text().contains("client_secret=hunter22") =>
        {
            newest += 1;
            Response::from_json(
                200,
                json!({ "access_token": "access-token", "refresh_token": format!("refresh-{newest}") }),
            )
        }
        "/token" => Response::from_json(400, json!({ "error": "invalid_grant" })),
        _ => Response::from_json(200, json!({ "echo": format!("refresh-{newest}") })),
    });
    let auth = format!("{OAUTH}\nrefresh_token = \"{{{{ secret('REFRESH') }}}}\"");
    let job =
        format!("repeat = true\n{}{}", create_http_job(&auth), create_http_job(&auth).replace("'call'", "'second'"));
    let directory = TestDirectory::with_job(&api, &job, &create_numbered_csv(20))
        .with_env("CLIENT_SECRET", "hunter22")
        .with_env("REFRESH", "refresh-0");
    for _ in 0..3 {
        directory.run_job().assert_exit_code(0);
        assert!(!directory_contains(&directory.get_path("out"), "refresh-"));
    }
    assert_eq!(
        api.get_requests_to("/token").iter().filter(|request| request.get_text().contains("client_secret")).count(),
        3
    );
}
