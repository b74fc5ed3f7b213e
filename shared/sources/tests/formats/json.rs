use crate::create_case;

const ROWS: [&str; 2] = [r#"{"id":18446744073709551617,"price":1.50}"#, r#"{"tags":["a","]"]}"#];

#[test]
fn all_json_layouts_give_same_rows() {
    let [first, second] = ROWS;
    let indented = first.replace(',', ",\r\n  ");
    for (name, text) in [
        ("in.jsonl", format!("\u{FEFF}{first}\r\n\r\n  \n\u{FEFF}{second}")),
        ("IN.NDJSON", format!("{first}\r{second}\r")),
        ("in.json", format!("\u{FEFF}[\n{indented} ,\n{second}\n]\n")),
        ("in.json", format!("{indented}\n{second}\n")),
        ("stdin", format!("{first}\n{second}\n")),
        ("in.csv", format!("[{first},{second}]")),
        ("stdin", format!(" [{first},{second}]")),
    ] {
        assert_eq!(create_case(name, &text).read_json_rows(), ROWS, "{name}: {text}");
        assert_eq!(create_case(name, &text).read_batches_from(None).unwrap()[0].columns, ["id", "price", "tags"]);
    }
    assert_eq!(
        create_case("in.json", r#"["a", 12, [1]]"#).read_json_rows(),
        [r#"{"value":"a"}"#, r#"{"value":12}"#, r#"{"value":[1]}"#]
    );
    for (name, text) in [("in.jsonl", ""), ("in.json", "[ ]"), ("in.jsonl", "\n")] {
        assert!(create_case(name, text).read_json_rows().is_empty());
    }
}

#[test]
fn an_array_inside_an_object_needs_its_path() {
    let text = format!(
        r#"{{"n":2,"meta":{{"items":[0]}},"data":{{"a":"}}","items":[{}],"z":1e5}},"next":null}}"#,
        ROWS.join(",")
    );
    let wrapped = create_case("in.json", &text);
    wrapped.assert_refused(&["path = \"data.items\"", "format = \"jsonl\""]);
    assert_eq!(wrapped.clone().with_settings("path = 'data.items'").read_json_rows(), ROWS);
    assert_eq!(wrapped.clone().with_required_columns(&["n"]).read_json_rows(), [text.as_str()]);
    wrapped.clone().with_settings("path = 'data.item'").assert_refused(&["did you mean `items`"]);
    wrapped.with_settings("path = 'data'").assert_refused(&["`data` is not an array"]);
    create_case("in.json", &text[..text.len() - 1]).with_settings("path = 'data.items'").assert_refused(&["truncated"]);
    create_case("in.json", r#"{"a":[1],"a":[2]}"#).with_settings("path = 'a'").assert_refused(&["a second `a`"]);
}

#[test]
fn bad_json_is_refused_with_its_line() {
    create_case("in.jsonl", "{}\n\n{\"a\":}\n{}").assert_refused(&["in.jsonl, line 3", "not valid JSON"]);
    create_case("in.jsonl", "{}\n{\"a\":1").assert_refused(&["line 2", "truncated"]);
    create_case("in.jsonl", "{} {}").assert_refused(&["line 1", "trailing characters"]);
    create_case("in.jsonl", "[{}]").assert_refused(&["line 1", "format = \"json\""]);
    create_case("in.jsonl", b"{}\n{\"a\":\"\xEB\"}").assert_refused(&["line 2", "encoding"]);
    create_case("in.json", "[{},\n{\"a\":\nNaN}]").assert_refused(&["line 3", "not valid JSON"]);
    create_case("in.json", "[{},\n{}").assert_refused(&["line 2", "truncated"]);
    create_case("in.json", "[{},\n]").assert_refused(&["line 2", "not valid JSON"]);
    create_case("in.json", "[{}]\n[{}]").assert_refused(&["line 2", "more after the end"]);
    create_case("in.json", "[{},\nnull]").assert_refused(&["line 2", "mix objects"]);
}

#[test]
fn size_and_depth_limits_are_reported() {
    let deep = format!("{{\"a\":{}{}}}", "[".repeat(50_000), "]".repeat(50_000));
    create_case("in.jsonl", &deep).assert_refused(&["line 1", "100 levels"]);
    create_case("in.json", format!("[{deep}]")).assert_refused(&["line 1", "100 levels"]);
    let large = format!("{{\"a\":\"{}\"}}", "x".repeat(17 << 20));
    create_case("in.jsonl", &large).assert_refused(&["line 1", "16 MiB"]);
    create_case("in.json", &large).assert_refused(&["16 MiB", "`path`"]);
}
