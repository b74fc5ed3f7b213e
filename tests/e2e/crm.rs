//! The CRM sample, against a CRM with bulk endpoints, a strict limit and short-lived tokens.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use paceline_tests::{MockApi, Request, Response, TestDirectory, get_workspace_root};
use serde_json::{Value, json};

use crate::http_auth::TokenIssuer;

type Contacts = BTreeMap<String, Value>;

fn handle_bulk_request(request: &Request, contacts: &mut Contacts) -> Response {
    let (mut results, mut errors) = (Vec::new(), Vec::new());
    for input in request.parse_json()["inputs"].as_array().unwrap().iter().rev() {
        let email = input["properties"]["email"].as_str().unwrap();
        let id = format!("id of {email}");
        let is_allowed =
            if request.path.ends_with("create") { !contacts.contains_key(email) } else { input["id"] == id };
        if is_allowed && input["properties"]["plan"] != "retired" {
            contacts.insert(email.to_owned(), input["properties"].clone());
            results.push(json!({ "id": id, "email": email }));
        } else {
            errors.push(json!({ "email": email, "message": "not accepted" }));
        }
    }
    Response::from_json(if errors.is_empty() { 200 } else { 207 }, json!({ "results": results, "errors": errors }))
}

fn create_contacts_csv(plan: impl Fn(usize) -> &'static str) -> String {
    let email = |n: usize| if n.is_multiple_of(100) { " ".into() } else { format!(" Contact{n}@Example.com ") };
    (1..=10_000).fold("Email,Name,Plan\n".to_owned(), |csv, n| csv + &format!("{},Contact {n},{}\n", email(n), plan(n)))
}

#[test]
fn a_second_sync_sends_only_what_changed() {
    let contacts = Arc::new(Mutex::new(Contacts::new()));
    let (stored, mut tokens) = (contacts.clone(), TokenIssuer::with_lifetime(Duration::from_secs(3)));
    let crm = MockApi::new(move |request| match request.path.as_str() {
        "/oauth/token" => Response::from_json(200, json!({ "access_token": tokens.issue_token() })),
        _ if !tokens.is_authorized(request) => Response::from_status(401),
        "/sync-errors" => Response::from_status(200),
        _ => handle_bulk_request(request, &mut stored.lock().unwrap()),
    });
    let chat = MockApi::accept_all();
    let directory = TestDirectory::new().with_env("CRM_CLIENT_SECRET", "hunter22").with_env("CHAT_WEBHOOK", &chat.url);
    directory.write_file("crm.toml", std::fs::read(get_workspace_root().join("samples/crm/crm.toml")).unwrap());
    let sync = || directory.run_cli(&format!("run crm.toml contacts.csv --out out --var api={}", crm.url));
    let is_retired = |n: usize| n % 2000 == 7;

    directory.write_file("contacts.csv", create_contacts_csv(|n| if is_retired(n) { "retired" } else { "free" }));
    sync().assert_exit_code(3);
    assert_eq!(contacts.lock().unwrap().len(), 9895);
    assert_eq!(
        contacts.lock().unwrap()["contact1@example.com"],
        json!({ "email": "contact1@example.com", "name": "Contact 1", "plan": "free" })
    );
    let logged = crm
        .get_requests_to("/sync-errors")
        .iter()
        .flat_map(|request| request.parse_json().as_array().unwrap().clone())
        .collect::<Vec<_>>();
    let logged: BTreeSet<u64> = logged.iter().map(|entry| entry["row"].as_u64().unwrap()).collect();
    assert_eq!(Vec::from_iter(logged), [7, 2007, 4007, 6007, 8007]);
    let limited: Vec<Request> =
        crm.get_requests().into_iter().filter(|request| request.path != "/oauth/token").collect();
    assert!(
        limited.len() > 100
            && limited
                .windows(101)
                .all(|calls| calls[100].received_at - calls[0].received_at >= Duration::from_secs(10))
    );

    // Five that failed are corrected, and five others change.
    let before = crm.get_request_count();
    directory.write_file(
        "contacts.csv",
        create_contacts_csv(|n| if is_retired(n) || n % 2000 == 8 { "pro" } else { "free" }),
    );
    sync().assert_exit_code(0);
    let sent = |path: &str| -> usize {
        let requests = crm.get_requests_to(path).into_iter().filter(|request| request.number > before);
        // A batch that met an expired token arrives twice.
        let inputs = requests.flat_map(|request| request.parse_json()["inputs"].as_array().unwrap().clone());
        inputs.map(|input| input.to_string()).collect::<BTreeSet<_>>().len()
    };
    assert_eq!((sent("/contacts/batch/create"), sent("/contacts/batch/update")), (5, 5));
    assert_eq!(contacts.lock().unwrap().values().filter(|contact| contact["plan"] == "pro").count(), 10);
    let messages: Vec<Value> = chat.get_requests().iter().map(|request| request.parse_json()["text"].clone()).collect();
    assert_eq!(
        messages,
        [
            "CRM sync: 9895 sent, 100 blank or unchanged, 5 failed",
            "CRM sync: 10 sent, 9990 blank or unchanged, 0 failed"
        ]
    );
}
