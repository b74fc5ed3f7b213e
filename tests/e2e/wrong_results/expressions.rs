use paceline_tests::{MockApi, TestDirectory};

use super::{assert_row_error, create_directory, get_bodies, get_statuses};

#[test]
fn text_is_never_used_as_a_number() {
    for keys in [
        "when = 'row.Qty > 10'",
        "when = 'row.Qty == 3'",
        "when = 'row.Qty in [3, 4]'",
        "when = 'row.Qty > row.Price'",
        "json = '{{ (row.Price * 2) | int }}'",
        "json = '{{ (row.Price + row.Qty) | int }}'",
        "text = '{% if row.Qty >= 10 %}many{% endif %}'",
        "text = '{% set total = row.Price * 2 %}{{ total }}'",
        "text = '{% for n in [1] if row.Qty > n %}x{% endfor %}'",
    ] {
        let api = MockApi::accept_all();
        let directory = create_directory(&api, keys, "Qty,Price\n3,19\n");
        directory.run_cli("check job.toml rows.csv").assert_output_contains("`| int`");
        assert_ne!(directory.run_job().code, Some(0), "{keys}");
        assert_eq!(api.get_request_count(), 0, "{keys}");
    }
}

#[test]
fn converted_and_typed_values_compare_as_numbers() {
    let api = MockApi::accept_all();
    create_directory(&api, "when = 'row.Qty | int < 10'\njson = '{{ row.Qty | int * 2 }}'", "Qty,a\n3,a\n19,a\n,a\n")
        .run_job()
        .assert_exit_code(0);
    let directory = create_directory(&api, "when = 'row.Qty > 10'\njson = '{{ row.Qty * 2 }}'", "");
    directory.write_file("rows.jsonl", "{\"Qty\":3}\n{\"Qty\":19}\n");
    directory.run_cli("run job.toml rows.jsonl").assert_exit_code(0);
    assert_eq!(get_bodies(&api), ["6", "38"]);
}

#[test]
fn false_text_is_never_a_true_condition() {
    let create = |keep: &str| {
        let job = format!("[[steps]]\ntype = 'filter'\nkeep = '{keep}'");
        TestDirectory::with_job(&MockApi::accept_all(), &job, "name,opt_in\na,false\nb,0\nc,No\nd,yes\ne,\n")
    };
    for keep in ["row.opt_in", "row.opt_in and row.name", "row.name and row.opt_in", "not (not row.opt_in)"] {
        let directory = create(keep);
        directory.run_job().assert_exit_code(3);
        assert_eq!(get_statuses(&directory), ["failed", "failed", "failed", "ok", "skipped"], "{keep}");
        assert_row_error(&directory, 1, "`| bool`");
    }
    let directory = create("row.opt_in | bool");
    directory.run_job().assert_exit_code(0);
    assert_eq!(directory.get_rows_with_status("ok"), [4]);
}

#[test]
fn condition_on_a_printed_value_tests_for_a_blank() {
    let api = MockApi::accept_all();
    let keys = "text = '{% if row.initial %}{{ row.initial }}.{% endif %}{{ row.floor if row.floor else \"-\" }}'";
    create_directory(&api, keys, "name,initial,floor\na,N,0\nb,,\n").run_job().assert_exit_code(0);
    assert_eq!(get_bodies(&api), ["N.0", "-"]);
}

#[test]
fn expressions_give_the_right_value() {
    for (expression, expected) in [
        ("'Dear ' ~ row.name", r#""Dear ""#),
        ("[row.name, 'x'] | join(' ')", r#"" x""#),
        ("row.a.b.c | default(false)", "false"),
        ("row.email | trim", r#""a@example.com""#),
        (
            "'2027-03-24 09:00' | datetime(zone='Europe/Paris') | add_time('7 days') | strftime('%H:%M%:z')",
            r#""09:00+02:00""#,
        ),
        ("'2024-03-04 10:00:00 -0500' | unix_time", "1709564400"),
        ("'2024-03-04 15:00:00 UTC' | unix_time", "1709564400"),
        ("'Mon, 04 Mar 2024 15:00:00 +0000' | unix_time", "1709564400"),
    ] {
        let api = MockApi::accept_all();
        let directory = create_directory(&api, &format!("json = \"{{{{ {expression} }}}}\""), "");
        directory.write_file("rows.jsonl", r#"{"name":null,"a":{},"email":"\ufeff\u200ba@example.com"}"#);
        directory.run_cli("run job.toml rows.jsonl").assert_exit_code(0);
        assert_eq!(get_bodies(&api), [expected]);
    }
}

#[test]
fn ambiguous_date_error_names_a_format_that_fits() {
    for (text, format) in [("7/15/2021", "%m/%d/%Y"), ("15.07.2021", "%d.%m.%Y"), ("44392", "excel")] {
        let (api, csv) = (MockApi::accept_all(), format!("day\n{text}\n"));
        let directory = create_directory(&api, "json = '{{ row.day | date }}'", &csv);
        directory.run_job().assert_exit_code(3);
        assert_row_error(&directory, 1, &format!("use date('{format}')"));
        create_directory(&api, &format!("json = \"{{{{ row.day | date('{format}') }}}}\""), &csv)
            .run_job()
            .assert_exit_code(0);
        assert_eq!(get_bodies(&api), ["\"2021-07-15\""]);
    }
}

#[test]
fn heavy_template_fails_only_its_row() {
    for text in [
        "{% for a in range(row.n | int) %}{% for b in range(row.n | int) %}{% endfor %}{% endfor %}x",
        "{{ \"a\\nb\" | indent((row.n | int) ** 2) }}",
    ] {
        let api = MockApi::accept_all();
        let directory = create_directory(&api, &format!("text = '{text}'"), "n\n99999\n2\n");
        directory.run_job().assert_exit_code(3);
        assert_eq!(get_statuses(&directory), ["failed", "ok"]);
        assert_row_error(&directory, 1, "exceeds the limit");
    }
}

#[test]
fn invalid_setting_is_refused_with_its_cause() {
    for (keys, expected) in [
        ("batch.size = 65536", "from 1 to 65535"),
        ("retry.on = [202]", "throttled_if = \"reply.status == 202\""),
        ("retry.on = [409]\nalso_ok = [409]", "both"),
    ] {
        create_directory(&MockApi::accept_all(), keys, "a\nb\n")
            .run_job()
            .assert_exit_code(2)
            .assert_output_contains(expected);
    }
}

#[test]
fn text_fails_as_a_typed_key_or_test_subject() {
    for (text, hint) in [
        ("{{ row.id is odd }}", "`| int`"),
        ("{{ row.id is divisibleby 1 }}", "`| int`"),
        ("{{ {1: 'gold'}[row.id] | default('none') }}", "`| int`"),
        ("{{ 'a' if ['x', 'y'][row.id] else 'b' }}", "`| int`"),
        ("{{ row.id in {1: 'gold'} }}", "`| int`"),
        ("{{ {false: 'no'}[row.o] | default('none') }}", "`| bool`"),
        ("{{ row.o }}. {% if row.o %}Subscribed{% endif %}", "`| bool`"),
        ("{% if row.o %}Subscribed{% else %}{{ row.o }}{% endif %}", "`| bool`"),
    ] {
        let directory = create_directory(&MockApi::accept_all(), &format!("text = {text:?}"), "id,o\n1,false\n");
        directory.run_job().assert_exit_code(3);
        assert_row_error(&directory, 1, hint);
    }
}

#[test]
fn date_format_hint_keeps_the_time() {
    for filter in ["datetime(zone='UTC')", "strftime('%H')"] {
        let keys = format!("json = \"{{{{ row.day | {filter} }}}}\"");
        let directory = create_directory(&MockApi::accept_all(), &keys, "day,n\n25/12/2021 10:30,1\n");
        directory.run_job().assert_exit_code(3);
        assert_row_error(&directory, 1, "use datetime('%d/%m/%Y %H:%M')");
    }
}
