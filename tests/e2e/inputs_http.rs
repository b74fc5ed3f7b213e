//! Jobs whose rows come from a paged API.

use std::collections::{HashMap, HashSet};
use std::fs;

use paceline_tests::{MockApi, Output, Request, Response, TestDirectory, get_workspace_root};
use serde_json::{Value, json};

const RUN: &str = "run job.toml --out out --json";

pub fn create_source_job(api: &MockApi, source: &str) -> TestDirectory {
    let job = format!(
        "[source]\ntype = 'http'\nurl = 'API/items?size=2'\n{source}\n[[steps]]\ntype = 'http'\nurl = 'API/rows'"
    );
    TestDirectory::with_job(api, &job, "")
}

/// An API that responds to `/items` with `page`, and accepts any row.
pub fn create_paged_api(mut page: impl FnMut(&Request) -> Response + Send + 'static) -> MockApi {
    MockApi::new(
        move |request| if request.path.starts_with("/items") { page(request) } else { Response::from_status(200) },
    )
}

fn get_query_param<'a>(request: &'a Request, name: &str) -> Option<&'a str> {
    request.path.split(['?', '&']).find_map(|pair| pair.strip_prefix(name)?.strip_prefix('='))
}

pub fn get_numeric_param(request: &Request, name: &str) -> usize {
    get_query_param(request, name).map_or(0, |text| text.parse().unwrap())
}

/// Two of the five items.
fn get_items_page(from: usize) -> Value {
    (from..5).take(2).map(|id| json!({ "id": id })).collect()
}

#[track_caller]
fn assert_reads_all_items(api: &MockApi, source: &str, pages: usize) {
    let directory = create_source_job(api, source);
    directory.run_cli(RUN).assert_exit_code(0);
    assert_eq!(
        directory.read_results().iter().map(|line| line["input"]["id"].clone()).collect::<Vec<_>>(),
        [0, 1, 2, 3, 4]
    );
    assert_eq!((api.get_requests_to("/items").len(), api.get_requests_to("/rows").len()), (pages, 5));
}

#[track_caller]
pub fn assert_refused(api: &MockApi, source: &str, message: &str) -> Output {
    let output = create_source_job(api, source).run_cli(RUN).assert_exit_code(2).assert_output_contains(message);
    assert!(api.get_requests_to("/rows").is_empty());
    output
}

#[test]
fn cursor_pagination_survives_empty_pages_and_errors() {
    let api = create_paged_api(|request| match (request.number, get_query_param(request, "after")) {
        (2, _) => Response::from_status(429).with_header("retry-after", "0"),
        (3, _) => Response::from_status(503),
        (_, None) => Response::from_json(200, json!({ "items": get_items_page(0), "next": "a+b&c" })),
        (_, Some("a%2Bb%26c")) => Response::new(200, r#"{"items":[],"next":18446744073709551617}"#),
        (_, Some("18446744073709551617")) => {
            Response::from_json(200, json!({ "items": get_items_page(2), "next": "z" }))
        }
        _ => Response::from_json(200, json!({ "items": get_items_page(4) })),
    });
    let source =
        "rows = 'page.body.items'\ncursor = { param = 'after', next = 'page.body.next' }\nretry.backoff = '1ms'";
    assert_reads_all_items(&api, source, 6);
}

#[test]
fn a_cursor_can_go_in_the_body() {
    let api = create_paged_api(|request| {
        let from = request.parse_json()["after"].as_u64().unwrap_or(0) as usize;
        Response::from_json(200, json!({ "nodes": get_items_page(from), "end": from + 2, "has_more": from < 4 }))
    });
    let source = "method = 'POST'\njson = { after = '{{ cursor }}' }\nrows = 'page.body.nodes'\n\
                  cursor = { next = 'page.body.end' }\nmore = 'page.body.has_more'";
    assert_reads_all_items(&api, source, 3);
}

#[test]
fn page_number_and_offset_stop_at_empty_page() {
    let api = create_paged_api(|request| {
        Response::from_json(200, get_items_page((get_numeric_param(request, "page") - 1) * 2))
    });
    assert_reads_all_items(&api, "page_number = { param = 'page' }", 4);
    let api = create_paged_api(|request| Response::from_json(200, get_items_page(get_numeric_param(request, "skip"))));
    assert_reads_all_items(&api, "offset = { param = 'skip' }", 4);
    assert_eq!(api.get_requests_to("/items")[3].path, "/items?size=2&skip=5");
}

#[test]
fn link_headers_are_followed_by_default() {
    let api = create_paged_api(|request| {
        let (from, host) = (get_numeric_param(request, "from"), request.get_header("host"));
        let next = format!("<http://{host}/items?f=a,b;c&from={}>; title=\"x\"; REL=\"next last\"", from + 2);
        let links = if from < 4 { format!("</items>; rel=first, {next}") } else { "</items>; rel=\"prev\"".into() };
        Response::from_json(200, get_items_page(from)).with_header("link", links)
    });
    assert_reads_all_items(&api, "", 3);
}

#[test]
fn a_next_url_keeps_a_secret_that_is_never_stored() {
    let api = create_paged_api(|request| {
        let from = get_numeric_param(request, "from");
        let next = (from < 4).then(|| format!("?key=s3cr3t-k3y&from={}", from + 2));
        Response::from_json(200, json!({ "items": get_items_page(from), "next": next }))
    });
    let source = "query = { key = \"{{ secret('KEY') }}\" }\nrows = 'page.body.items'\nnext_url = 'page.body.next'";
    assert_eq!(
        create_source_job(&api, source).with_env("KEY", "s3cr3t-k3y").run_cli(RUN).assert_exit_code(0).parse_json()["ok"],
        5
    );
    assert_eq!(api.get_requests_to("/items")[2].path, "/items?from=4&key=s3cr3t-k3y");
}

#[test]
fn a_next_url_on_another_host_is_refused() {
    let other = MockApi::accept_all();
    let next = format!("{}/items", other.url);
    let api = create_paged_api(move |_| Response::from_json(200, json!({ "items": get_items_page(0), "next": next })));
    assert_refused(&api, "rows = 'page.body.items'\nnext_url = 'page.body.next'", "another host");
    assert_eq!(other.get_request_count(), 0);
}

#[test]
fn infinite_pagination_is_refused() {
    let api = create_paged_api(|request| {
        let next = if get_query_param(request, "after") == Some("A") { "B" } else { "A" };
        Response::from_json(200, json!({ "items": [{ "id": request.number }], "next": next }))
    });
    assert_refused(
        &api,
        "rows = 'page.body.items'\ncursor = { param = 'after', next = 'page.body.next' }",
        "repeated cursor",
    );
    assert_refused(
        &create_paged_api(|_| Response::from_json(200, get_items_page(0))),
        "page_number = { param = 'page' }",
        "repeated page",
    );
    let endless = create_paged_api(|request| Response::from_json(200, json!([request.number])));
    assert_refused(&endless, "page_number = { param = 'page' }\nmax_pages = 3", "max_pages is 3");
    assert_eq!(endless.get_request_count(), 3);
}

#[test]
fn misconfigured_source_is_refused() {
    let api = create_paged_api(|_| {
        Response::from_json(200, json!({ "items": get_items_page(0), "next_cursor": "a", "more": true }))
    });
    assert_refused(&api, "", "rows = \"page.body.items\"");
    assert_refused(&api, "rows = 'page.body.item'", "did you mean `items`");
    assert_refused(
        &api,
        "rows = 'page.body.items'\ncursor = { param = 'c', next = 'page.body.next' }",
        "`page.body.next_cursor`",
    );
    assert_refused(&api, "rows = 'page.body.items'\nmore = 'page.body.more'", "nothing leads to it");
    assert_refused(&api, "offset = { param = 'o' }\nnext_url = 'page.body.next'", "more than one pagination setting");
    assert_refused(&create_paged_api(|_| Response::from_status(404)), "", "404");
}

#[test]
fn interrupted_source_resumes_at_last_page() {
    let api = create_paged_api(|request| {
        let page = get_numeric_param(request, "page");
        Response::from_json(200, if page <= 40 { json!([{ "id": page }]) } else { json!([]) }).with_delay_millis(25)
    });
    let directory = create_source_job(&api, "page_number = { param = 'page' }");
    let running = directory.spawn_cli(RUN);
    api.wait_for_requests(3);
    running.interrupt().assert_exit_code(130);
    directory.run_cli(RUN).assert_exit_code(0);
    let pages: Vec<usize> =
        api.get_requests_to("/items").iter().map(|request| get_numeric_param(request, "page")).collect();
    assert_eq!(pages, (1..=41).collect::<Vec<_>>());
    assert_eq!(api.get_requests_to("/rows").len(), 40);
}

#[test]
fn the_orders_sample_sends_each_paid_order_once() {
    // Customer N has N % 4 paid orders, and one that is not paid.
    let shop = MockApi::new(|request| match request.path.split('/').nth(2) {
        _ if request.get_header("authorization") != "Bearer shop-token" => Response::from_status(401),
        Some(customer) => {
            let order = |n| json!({ "id": format!("{customer}-{n}"), "total": 19.99, "paid": n > 0 });
            let orders: Vec<Value> = (0..=customer.parse::<usize>().unwrap() % 4).map(order).collect();
            Response::from_json(200, json!({ "orders": orders }))
        }
        None => {
            let (from, limit) = (get_numeric_param(request, "after"), get_numeric_param(request, "limit"));
            let customer = |id| json!({ "id": id, "email": format!("c{id}@example.com") });
            let customers: Vec<Value> = (from..120).take(limit).map(customer).collect();
            Response::from_json(
                200,
                json!({ "customers": customers, "next": (from + limit < 120).then_some(from + limit) }),
            )
        }
    });
    let ledger = MockApi::new(|request| Response::from_json(201, json!({ "id": request.parse_json()["order"] })));
    let directory = TestDirectory::new().with_env("SHOP_TOKEN", "shop-token");
    fs::copy(get_workspace_root().join("samples/orders/orders.toml"), directory.get_path("job.toml")).unwrap();
    let run = format!("{RUN} --var shop={} --var ledger={}", shop.url, ledger.url);
    let running = directory.spawn_cli(&run);
    ledger.wait_for_requests(50);
    running.kill();
    let summary = directory.run_cli(&run).assert_exit_code(0).parse_json();

    assert_eq!((&summary["ok"], &summary["totals"]["orders"]), (&json!(120), &json!(180)));
    let mut keys: HashMap<String, HashSet<String>> = HashMap::new();
    for request in ledger.get_requests() {
        keys.entry(request.get_text().into()).or_default().insert(request.get_header("idempotency-key").into());
    }
    assert!(keys.len() == 180 && keys.values().all(|keys| keys.len() == 1));
    assert!(keys.contains_key(r#"{"order":"3-2","customer":"c3@example.com","amount":19.99}"#));
    let results = directory.read_results();
    assert_eq!(results[3]["steps"]["entries"], json!(["3-1", "3-2", "3-3"]));
    assert_eq!(results[4]["steps"]["entries"], json!([]));
}

#[test]
fn next_cursor_without_pagination_is_refused() {
    let api = create_paged_api(|_| {
        Response::from_json(200, json!({ "data": get_items_page(0), "meta": { "nextCursor": "b" } }))
    });
    assert_refused(&api, "", "rows = \"page.body.data\"");
    assert_refused(&api, "rows = 'page.body.data'", "`page.body.meta.nextCursor` suggests");
    assert_eq!(
        create_source_job(&api, "rows = 'page.body.data'\nmore = 'false'")
            .run_cli(RUN)
            .assert_exit_code(0)
            .parse_json()["ok"],
        2
    );
}

#[test]
fn page_count_without_pagination_is_refused() {
    for (pages, code) in [(1, 0), (3, 2)] {
        let api =
            MockApi::new(move |_| Response::from_json(200, json!({ "data": [1], "meta": { "total_pages": pages } })));
        let source = "[source]\ntype = 'http'\nurl = 'API/'\nrows = 'page.body.data'";
        let directory =
            TestDirectory::with_job(&api, &format!("{source}\n[[steps]]\ntype = 'filter'\nkeep = 'true'"), "");
        assert_eq!(
            directory.run_cli("run job.toml").assert_exit_code(code).stderr.contains("meta.total_pages"),
            code == 2
        );
    }
}
