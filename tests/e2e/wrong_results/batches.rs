use paceline_tests::{MockApi, Response, create_numbered_csv};
use serde_json::json;

use super::{assert_row_error, create_directory, get_statuses};

#[test]
fn only_a_missing_list_counts_as_empty() {
    let results = json!([{ "id": 1 }, { "id": 2 }]);
    let with_error = json!({ "results": results, "errors": [{ "id": 2 }] });
    for (errors, reply, expected) in [
        ("reply.body.errors", with_error.clone(), ["ok", "failed"]),
        ("reply.body.errors", json!({ "results": results }), ["ok"; 2]),
        ("reply.body.erors", with_error.clone(), ["in_doubt"; 2]),
        ("reply.body.erors | list", with_error.clone(), ["in_doubt"; 2]),
        ("reply.body.errors | fromjson | int", with_error, ["in_doubt"; 2]),
        ("reply.body.errors", json!({ "results": results, "errors": [{ "row": 2 }] }), ["in_doubt"; 2]),
    ] {
        let api = MockApi::new(move |_| Response::from_json(200, reply.clone()));
        let keys = format!(
            "[steps.batch]\nsize = 2\nresults = 'reply.body.results'\nerrors = '{errors}'\nid = 'row.id'\nentry_id = 'entry.id'"
        );
        let directory = create_directory(&api, &keys, &create_numbered_csv(2));
        directory.run_job();
        assert_eq!(get_statuses(&directory), expected, "{errors}");
    }
}

#[test]
fn rejected_batch_is_bisected_only_if_no_effect_can_repeat() {
    for (keys, status, is_bisected) in [
        ("", 400, false),
        ("idempotent = true", 400, false),
        ("idempotent = true\nok_if = 'reply.body.ok'", 200, false),
        ("idempotent = true", 200, false),
        ("method = 'PUT'\nidempotent = false", 400, false),
        ("method = 'PUT'", 400, true),
        ("batch.atomic = true", 400, true),
        ("batch.atomic = true\nok_if = 'reply.body.ok'", 200, true),
        ("", 413, true),
    ] {
        let api = MockApi::new(move |request| match request.get_text().contains("name 3") {
            true => Response::from_json(status, json!({ "ok": false, "error": "invalid" })),
            false => Response::from_json(200, json!({ "ok": true })),
        });
        let directory = create_directory(&api, &format!("batch.size = 4\n{keys}"), &create_numbered_csv(4));
        directory.run_job().assert_exit_code(3);
        if is_bisected {
            assert_eq!(get_statuses(&directory), ["ok", "ok", "failed", "ok"], "{keys}");
        } else {
            assert_eq!((directory.get_rows_with_status("in_doubt").len(), api.get_request_count()), (4, 1), "{keys}");
            assert_row_error(&directory, 1, "batch.atomic = true");
            assert_row_error(&directory, 1, "retry --in-doubt --job FIXED.toml");
        }
    }
}

#[test]
fn line_break_in_a_cell_adds_no_record() {
    let api = MockApi::accept_all();
    let directory = create_directory(&api, "text = \"add\\n{{ row.name }}\"\nbatch.size = 5", "name\na\n\"b\nc\"\nd\n");
    directory.run_job().assert_exit_code(3);
    assert_eq!(super::get_bodies(&api), ["add\na\nadd\nd\n"]);
    assert_row_error(&directory, 2, "line break");
}

#[test]
fn error_envelope_in_a_batch_entry_fails_its_row() {
    let entries = json!([
        { "success": true, "id": 1, "errors": [] },
        { "success": false, "errors": [{ "message": "bad" }] },
        { "ok": false, "id": 3, "error": "bad" },
    ]);
    let api = MockApi::new(move |_| Response::from_json(200, entries.clone()));
    for (keys, expected) in [("", ["ok", "failed", "failed"]), ("ok_if = 'true'", ["ok"; 3])] {
        let keys = format!("batch = {{ size = 3, results = 'reply.body' }}\n{keys}");
        let directory = create_directory(&api, &keys, &create_numbered_csv(3));
        directory.run_job();
        assert_eq!(get_statuses(&directory), expected, "{keys}");
    }
}
