//! Credentials that a server issues: OAuth grants, sessions and Google service accounts.

use std::collections::HashMap;
use std::io::{BufRead, BufReader, Read, Write};
use std::net::TcpStream;
use std::process::Stdio;

use base64::Engine;
use base64::prelude::BASE64_URL_SAFE_NO_PAD;
use paceline_tests::{MockApi, Request, Response, TestDirectory, create_numbered_csv, get_executable_path};
use serde_json::{Value, json};
use sha2::{Digest, Sha256};
use url::Url;

use crate::http::create_http_job;
use crate::http_auth::directory_contains;
use crate::http_sockets::run_openssl;

const ROTATING_AUTH: &str =
    "auth = { type = 'oauth2', token_url = 'API/token', client_id = 'me', refresh_token = 'refresh-0' }";

fn parse_form(text: &str) -> HashMap<String, String> {
    url::form_urlencoded::parse(text.as_bytes()).into_owned().collect()
}

pub fn create_job_directory(api: &MockApi, keys: &str, row_count: usize) -> TestDirectory {
    let job = create_http_job(&format!("url = 'API/rows'\n{keys}"));
    TestDirectory::with_job(api, &job, &create_numbered_csv(row_count)).with_env("PASSWORD", "hunter22")
}

/// Rotates the refresh token, and revokes the grant for good if an old one is presented. An access token is valid for
/// `requests_per_token` requests.
pub fn start_rotating_api(requests_per_token: usize) -> MockApi {
    let (mut generation, mut use_count, mut is_revoked) = (0, 0, false);
    MockApi::new(move |request| {
        if request.path == "/token" {
            let presented = parse_form(request.get_text()).remove("refresh_token");
            is_revoked |= presented.is_some_and(|token| token != format!("refresh-{generation}"));
            if is_revoked {
                return Response::from_json(400, json!({ "error": "invalid_grant" }));
            }
            (generation, use_count) = (generation + 1, 0);
            let (access_token, refresh_token) = (format!("access-{generation}"), format!("refresh-{generation}"));
            let body = json!({ "access_token": access_token, "refresh_token": refresh_token, "expires_in": 3600 });
            // The delay makes another process need a token during this refresh.
            return Response::from_json(200, body).with_delay_millis(300);
        }
        let is_valid = request.get_header("authorization") == format!("Bearer access-{generation}")
            && !is_revoked
            && use_count < requests_per_token;
        use_count += usize::from(is_valid);
        Response::from_status(if is_valid { 200 } else { 401 }).with_delay_millis(10)
    })
}

#[test]
fn processes_refresh_one_at_a_time_and_share_the_access_token() {
    let api = start_rotating_api(250);
    let directory = create_job_directory(&api, ROTATING_AUTH, 300);
    let start_job = |name: &str| {
        directory.write_file(&format!("{name}.toml"), directory.read_file("job.toml"));
        directory.spawn_cli(&format!("run {name}.toml rows.csv --json --again"))
    };
    directory.run_cli("run job.toml rows.csv --limit 1").assert_exit_code(0);
    for process in ["a", "b", "c"].map(start_job) {
        assert_eq!(process.wait().assert_exit_code(0).parse_json()["ok"], 300);
    }
    assert_eq!(api.get_requests_to("/token").len(), 901_usize.div_ceil(250));
}

#[test]
fn a_refresh_token_stored_by_an_earlier_version_is_used() {
    let api = MockApi::new(|_| Response::from_json(200, json!({ "access_token": "access-token" })));
    let directory = create_job_directory(
        &api,
        &format!("proxy = '{}'\n{}", api.url, ROTATING_AUTH.replace("API", "http://id.invalid")),
        1,
    );
    directory.write_file(".paceline/credentials/oauth-ac3dc992cb4f1c46477bd535ebf0d050", "refresh-7");
    directory.run_job().assert_exit_code(0);
    assert_eq!(parse_form(api.get_requests()[0].get_text())["refresh_token"], "refresh-7");
}

#[test]
fn token_params_are_added_to_the_grant() {
    let api = MockApi::new(|_| Response::from_json(200, json!({ "access_token": "access-token" })));
    let auth = "auth = { type = 'oauth2', token_url = 'API/token', client_id = 'me', client_secret = 'x', token_params = \
        { audience = 'https://a/?b', resource = ['c', 'd'], grant_type = 'account_credentials' } }";
    create_job_directory(&api, auth, 1).run_job().assert_exit_code(0);
    assert_eq!(
        api.get_requests()[0].get_text(),
        "grant_type=account_credentials&audience=https%3A%2F%2Fa%2F%3Fb&resource=c&resource=d"
    );
}

/// A session lasts for 40 requests, after which the API answers with `refuse`. Responses echo the credential.
fn start_session_api(refuse: fn() -> Response) -> MockApi {
    let (mut session_number, mut use_count) = (0, 0);
    MockApi::new(move |request: &Request| match request.path.as_str() {
        "/login" if request.method == "GET" || request.get_text() == "password=wrong" => {
            Response::new(200, "<html><input type=password>").with_header("set-cookie", "id=anonymous")
        }
        "/login" if !request.get_text().contains("hunter22") => {
            Response::from_json(403, json!({ "error": "bad login" }))
        }
        "/login" => {
            (session_number, use_count) = (session_number + 1, 0);
            Response::from_status(302).with_header("location", "/welcome").with_header("set-cookie", "theme=dark")
        }
        "/welcome" => Response::from_json(200, json!({ "token": format!("session-{session_number}") }))
            .with_header("set-cookie", format!("id=session-{session_number}; Path=/; HttpOnly"))
            .with_header("set-cookie", "admin=elsewhere; Path=/admin"),
        _ => {
            let credential = [request.get_header("cookie"), request.get_header("authorization")].concat();
            if !credential.contains(&format!("session-{session_number}")) || use_count == 40 {
                return refuse();
            }
            use_count += 1;
            Response::from_json(200, json!({ "echo": credential }))
        }
    })
}

#[test]
fn a_session_logs_in_once_and_again_when_it_expires() {
    const JSON: &str = "json = { user = 'me', password = \"{{ secret('PASSWORD') }}\" }";
    let reject: fn() -> Response = || Response::from_status(401);
    let redirect: fn() -> Response = || Response::from_status(302).with_header("location", "/login");
    for (keys, method, refuse, expected_parts) in [
        (JSON.to_owned(), "POST", reject, &["id=[secret]", "theme=dark"][..]),
        (JSON.replace("json", "form"), "GET", redirect, &["id=[secret]", "theme=dark"]),
        (format!("{JSON}, token_from = 'reply.body.token'"), "POST", reject, &["Bearer [secret]"]),
    ] {
        let api = start_session_api(refuse);
        let auth = format!("method = '{method}'\nauth = {{ type = 'session', login_url = 'API/login', {keys} }}");
        let directory = create_job_directory(&api, &auth, 100);
        assert_eq!(directory.run_job().assert_exit_code(0).parse_json()["ok"], 100, "{keys}");
        assert_eq!(api.get_requests_to("/welcome").len(), 3, "{keys}");
        let results = directory.read_results();
        let mut parts: Vec<_> = results[0]["steps"]["call"]["body"]["echo"].as_str().unwrap().split("; ").collect();
        parts.sort_unstable();
        assert_eq!(parts, expected_parts);
        assert!(!directory_contains(&directory.get_path(""), "session-"));
    }
}

#[test]
fn a_session_keeps_and_masks_renewed_cookies() {
    let api = MockApi::new(|request| {
        let is_current =
            request.number == 1 || request.get_header("cookie") == format!("id=cookie-{}", request.number - 1);
        Response::from_json(if is_current { 200 } else { 400 }, json!({ "id": format!("cookie-{}", request.number) }))
            .with_header("set-cookie", format!("id=cookie-{}", request.number))
    });
    let directory =
        create_job_directory(&api, "concurrency = 1\nauth = { type = 'session', login_url = 'API/login' }", 5);
    directory.run_job().assert_exit_code(0);
    assert!(!directory_contains(&directory.get_path(""), "cookie-"));
}

#[test]
fn a_refused_login_halts_with_every_row_pending() {
    for (keys, reason) in [
        ("json = { password = 'wrong' }", "bad login"),
        ("form = { password = 'wrong' }", "led back to a sign-in page"),
        ("json = { password = 'hunter22' }, token_from = 'reply.body.missing'", "`token_from` found no token"),
    ] {
        let api = start_session_api(|| Response::from_status(401));
        let auth = format!("auth = {{ type = 'session', login_url = 'API/login', {keys} }}");
        let output = create_job_directory(&api, &auth, 30).run_job().assert_exit_code(1).assert_output_contains(reason);
        assert_eq!((&output.parse_json()["pending"], api.get_requests_to("/login").len()), (&json!(30), 1));
    }
}

#[test]
fn auth_that_is_incomplete_or_reads_a_row_is_refused() {
    for (auth, reason) in [
        ("type = 'session'", "needs `login_url`"),
        ("type = 'session', login_url = 'API/', json = { user = '{{ row.name }}' }", "no variable `row`"),
        ("type = 'google_service_account', credentials = '{}', scopes = ['a']", "`client_email`"),
        (
            "type = 'oauth2', token_url = 'API/', client_id = 'a', authorization_url = 'API/', redirect_url = 'https://example.com'",
            "loopback",
        ),
    ] {
        let directory = create_job_directory(&MockApi::accept_all(), &format!("auth = {{ {auth} }}"), 1);
        directory.run_cli("check job.toml").assert_exit_code(2).assert_output_contains(reason);
    }
}

#[test]
fn a_service_account_signs_an_assertion_that_openssl_verifies() {
    let api = MockApi::new(|_| Response::from_json(200, json!({ "access_token": "google-token", "expires_in": 3599 })));
    let auth = "auth = { type = 'google_service_account', credentials = \"{{ secret('KEY') }}\", scopes = ['a', 'b'], \
        subject = 'user@example.com' }";
    let (directory, token_url) = (create_job_directory(&api, auth, 20), format!("{}/token", api.url));
    run_openssl(&directory, "genpkey -algorithm RSA -out key.pem");
    let private_key = directory.read_file("key.pem");
    let key = json!({ "client_email": "robot@example.com", "private_key": private_key, "private_key_id": "k1", "token_uri": token_url });
    let directory = directory.with_env("KEY", &key.to_string());
    directory.run_job().assert_exit_code(0);

    let requests = api.get_requests();
    assert_eq!((requests.len(), requests[1].get_header("authorization")), (21, "Bearer google-token"));
    let form = parse_form(requests[0].get_text());
    assert_eq!(form["grant_type"], "urn:ietf:params:oauth:grant-type:jwt-bearer");
    let (message, signature) = form["assertion"].rsplit_once('.').unwrap();
    let decode = |part| serde_json::from_slice::<Value>(&BASE64_URL_SAFE_NO_PAD.decode(part).unwrap()).unwrap();
    let (header, claims) = message.split_once('.').map(|(header, claims)| (decode(header), decode(claims))).unwrap();
    assert_eq!(header, json!({ "alg": "RS256", "typ": "JWT", "kid": "k1" }));
    assert_eq!(
        ["iss", "scope", "aud", "sub"].map(|name| &claims[name]),
        ["robot@example.com", "a b", &token_url, "user@example.com"]
    );
    assert!((1..=3600).contains(&(claims["exp"].as_i64().unwrap() - claims["iat"].as_i64().unwrap())));
    directory.write_file("message", message);
    directory.write_file("signature", BASE64_URL_SAFE_NO_PAD.decode(signature).unwrap());
    run_openssl(&directory, "dgst -sha256 -prverify key.pem -signature signature message");
    assert!(!directory_contains(&directory.get_path(""), "google-token"));
}

/// Runs `login` and acts as the browser, which the provider redirects with `result`. Returns the exit code and the
/// parameters of the authorization URL.
pub fn run_login(directory: &TestDirectory, arguments: &str, result: &str) -> (Option<i32>, HashMap<String, String>) {
    let mut command = directory.create_command(get_executable_path("paceline"));
    command.args(["login", "--no-browser"]).args(arguments.split(' ')).stdout(Stdio::null()).stderr(Stdio::piped());
    let mut process = command.spawn().unwrap();
    let mut lines = BufReader::new(process.stderr.take().unwrap()).lines().map(Result::unwrap);
    let params = parse_form(lines.find(|line| line.starts_with("http")).unwrap().split_once('?').unwrap().1);
    let redirect_url = Url::parse(&params["redirect_uri"]).unwrap();
    let connect = || TcpStream::connect(("127.0.0.1", redirect_url.port().unwrap())).unwrap();
    let fetch_page = |query: &str| {
        let (mut socket, mut page) = (connect(), String::new());
        write!(socket, "GET {}?{query} HTTP/1.1\r\nhost: localhost\r\n\r\n", redirect_url.path()).unwrap();
        socket.read_to_string(&mut page).unwrap();
        page
    };
    let _spare_connection = connect();
    assert!(fetch_page("code=forged&state=other").starts_with("HTTP/1.1 404"));
    fetch_page(&format!("{result}&state={}", params["state"]));
    (process.wait().unwrap().code(), params)
}

pub const BROWSER_AUTH: &str = "auth = { type = 'oauth2', token_url = 'API/token', client_id = 'me', scopes = ['mail'], \
    authorization_url = 'API/authorize?tenant=1', authorization_params = { access_type = 'offline' } }";

#[test]
fn login_stores_a_refresh_token_for_its_job_alone() {
    let api = MockApi::new(|_| {
        Response::from_json(200, json!({ "access_token": "access-token", "refresh_token": "refresh-token" }))
    });
    let directory = create_job_directory(&api, BROWSER_AUTH, 3);
    assert_eq!(directory.run_job().assert_exit_code(1).assert_output_contains("`login`").parse_json()["pending"], 3);
    assert_eq!(run_login(&directory, "job.toml", "error=access_denied").0, Some(2));
    assert_eq!(api.get_request_count(), 0);

    let (exit_code, params) = run_login(&directory, "job.toml", "code=the-code");
    assert_eq!(exit_code, Some(0));
    let names = ["tenant", "response_type", "client_id", "scope", "access_type", "code_challenge_method"];
    assert_eq!(names.map(|name| &params[name]), ["1", "code", "me", "mail", "offline", "S256"]);
    let form = parse_form(api.get_requests()[0].get_text());
    assert_eq!(
        ["grant_type", "code", "redirect_uri"].map(|name| &form[name]),
        ["authorization_code", "the-code", &params["redirect_uri"]]
    );
    assert_eq!(BASE64_URL_SAFE_NO_PAD.encode(Sha256::digest(&form["code_verifier"])), params["code_challenge"]);

    directory.run_job().assert_exit_code(0);
    assert_eq!(parse_form(api.get_requests()[1].get_text())["refresh_token"], "refresh-token");
    assert!(!directory_contains(&directory.get_path("out"), "-token"));
    directory.write_file("other.toml", directory.read_file("job.toml"));
    directory.run_cli("run other.toml rows.csv").assert_exit_code(1).assert_output_contains("`login`");
}
