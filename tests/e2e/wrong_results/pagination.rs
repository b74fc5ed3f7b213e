use paceline_tests::{MockApi, Response};
use serde_json::{Value, json};

use crate::inputs_http::{assert_refused, create_paged_api, create_source_job, get_numeric_param};

const ROWS: &str = "rows = 'page.body.items'\nretry.backoff = '1ms'";
const BY_PAGE: &str = "rows = 'page.body.items'\nretry.backoff = '1ms'\npage_number.param = 'page'";
const BY_OFFSET: &str = "rows = 'page.body.items'\noffset.param = 'skip'";

fn create_items(ids: impl Iterator<Item = usize>) -> Value {
    ids.map(|id| json!({ "id": id })).collect()
}

#[track_caller]
fn assert_row_count(api: &MockApi, source: &str, expected: usize) {
    let summary = create_source_job(api, source).run_cli("run job.toml --json").assert_exit_code(0).parse_json();
    assert_eq!(summary["ok"], expected, "{source}");
}

/// An API whose first page has two rows, and which answers later pages with `respond`.
fn create_two_row_api(mut respond: impl FnMut(usize) -> Response + Send + 'static) -> MockApi {
    create_paged_api(move |request| match get_numeric_param(request, "page") {
        1 => Response::from_json(200, json!({ "items": create_items(0..2) })),
        _ => respond(request.number),
    })
}

#[test]
fn sign_of_a_further_page_is_refused_with_the_likely_setting() {
    let cursor = "cursor = { param = 'after', next = 'page.body.next' }";
    for (mut body, setting, expected) in [
        (json!({ "meta": { "next_cursor": "b" } }), cursor, "next = \"page.body.meta.next_cursor\""),
        (json!({ "next": null, "has_more": true }), cursor, "page.body.has_more"),
        (json!({ "offset": "itr9/rec2" }), "", "next = \"page.body.offset\""),
        (json!({ "@odata.nextLink": "/items?p=2" }), "", "next_url = \"page.body['@odata.nextLink']\""),
        (json!({ "total": 50 }), "", "its total is 50"),
    ] {
        body["items"] = create_items(0..2);
        assert_refused(
            &create_paged_api(move |_| Response::from_json(200, body.clone())),
            &format!("{ROWS}\n{setting}"),
            expected,
        );
    }
}

#[test]
fn complete_single_page_is_not_refused() {
    for mut body in [
        json!({ "offset": 0, "total": 2 }),
        json!({ "offset": "0", "next": null }),
        json!({ "cursor": "abc", "has_more": false }),
        json!({ "paging": { "cursors": { "after": "abc" } } }),
        json!({ "project": { "done": false }, "timezone": { "offset": "+02:00" } }),
        json!({ "stats": { "total": 90 } }),
    ] {
        body["items"] = create_items(0..2);
        assert_row_count(&create_paged_api(move |_| Response::from_json(200, body.clone())), ROWS, 2);
    }
}

#[test]
fn status_past_the_last_page_can_end_the_list() {
    for status in [400, 404] {
        let api = create_two_row_api(move |_| Response::from_status(status));
        assert_refused(&api, BY_PAGE, &format!("end_on = [{status}]"));
        assert_row_count(&api, &format!("{BY_PAGE}\nend_on = [{status}]"), 2);
    }
    assert_row_count(&create_two_row_api(|_| Response::new(204, "")), BY_PAGE, 2);
    assert_refused(&create_paged_api(|_| Response::from_status(404)), &format!("{BY_PAGE}\nend_on = [404]"), "404");
}

#[test]
fn error_inside_a_200_is_retried_and_then_refused() {
    for (content_type, body, expected) in [
        ("text/html", "<h1>Back soon</h1>", "web page"),
        ("application/json", r#"{"errors":[{"message":"shard is down"}],"data":{"items":[null]}}"#, "shard is down"),
        ("application/json", r#"{"errors":[{"message":"Throttled","extensions":{"code":"THROTTLED"}}]}"#, "Throttled"),
        ("application/json", r#"{"items":[{"id":NaN}]}"#, "`NaN`"),
    ] {
        let create_error = move || Response::new(200, body).with_header("content-type", content_type);
        let failing = create_two_row_api(move |_| create_error());
        assert_refused(&failing, BY_PAGE, expected);
        assert_eq!(failing.get_request_count(), 1 + 5);
        let recovering = create_two_row_api(move |number| {
            if number == 2 { create_error() } else { Response::from_json(200, json!({ "items": [] })) }
        });
        assert_row_count(&recovering, BY_PAGE, 2);
    }
}

#[test]
fn list_that_changes_during_the_read_is_refused() {
    let create_api = |later_ids: std::ops::Range<usize>| {
        create_paged_api(move |request| {
            let ids = if request.number == 1 { 1..7 } else { later_ids.clone() };
            Response::from_json(
                200,
                json!({ "total": ids.len(), "items": create_items(ids.skip(get_numeric_param(request, "skip")).take(2)) }),
            )
        })
    };
    assert_refused(&create_api(0..7), BY_OFFSET, "on the previous page");
    assert_refused(&create_api(2..7), BY_OFFSET, "fell from 6 to 5");
    assert_row_count(&create_api(1..8), BY_OFFSET, 7);
    assert_row_count(&create_api(0..7), &format!("{BY_OFFSET}\nallow_repeats = true"), 7);
}

#[test]
fn list_shorter_than_its_total_is_refused() {
    let api = create_paged_api(|request| {
        let items = create_items((0..5).skip(get_numeric_param(request, "page") * 2).take(2));
        Response::from_json(200, json!({ "items": items, "meta": { "totalCount": 5 } }))
    });
    assert_refused(&api, BY_PAGE, "first = 0");
    assert_row_count(&api, &format!("{BY_PAGE}\npage_number.first = 0"), 5);
    assert_row_count(&api, &format!("{BY_PAGE}\ntotal = 'none'"), 3);
}
