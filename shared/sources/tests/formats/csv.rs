use crate::{Case, create_case, format_row_json, write};

const PEOPLE: [&str; 2] = [r#"{"id":"00731","name":"Zoë"}"#, r#"{"id":"+4400","name":"12 €"}"#];

fn create_csv_case(text: impl AsRef<[u8]>) -> Case {
    create_case("in.csv", text)
}

#[test]
fn all_csv_dialects_give_same_rows() {
    for text in [
        "id,name\n00731,Zoë\n+4400,12 €\n",
        "id;name\r\n00731;Zoë\r\n+4400;12 €",
        "id\tname\r00731\tZoë\r+4400\t12 €\r",
        "id|name\n00731|Zoë\r\n+4400|12 €\n\n\n",
        "\u{FEFF}\"id\",\"name\"\n\"00731\", \"Zoë\" \n+4400,12 €\n",
        "id, name\n00731, Zoë\n+4400, \"12 €\"\n",
        "sep=:\r\nid:name\r\n00731:Zoë\r\n+4400:12 €\r\n",
        "\n,\n id , name \n00731,Zoë\n  \n,,,,\n+4400,12 €\n",
        "Contacts\n\nid;name\n00731;Zoë\n+4400;12 €\n",
        "Contacts,\nMarch,\nid,name\n00731,Zoë\n+4400,12 €\n",
        ",id,name,,\n,00731,Zoë,,\n,+4400,12 €,,\n",
        "id,name\n00731,Zoë,\n+4400,12 €,\n",
    ] {
        for name in ["in.csv", "IN.CSV", "in.tsv", "in.txt", "stdin"] {
            assert_eq!(create_case(name, text).read_json_rows(), PEOPLE, "{name}: {text:?}");
            assert_eq!(
                create_case(name, text).with_required_columns(&["NAME"]).read_json_rows(),
                PEOPLE,
                "{name}: {text:?}"
            );
        }
    }
}

#[test]
fn encoding_comes_from_bom_or_setting() {
    let text = "id;name\n00731;Zoë\n+4400;12 €\n";
    let (legacy, utf16) = (encoding_rs::WINDOWS_1252.encode(text).0, write::encode_utf16(text, u16::to_le_bytes));
    assert_eq!(create_csv_case(&utf16).read_json_rows(), PEOPLE);
    assert_eq!(create_csv_case(write::encode_utf16(text, u16::to_be_bytes)).read_json_rows(), PEOPLE);
    assert_eq!(create_csv_case(&utf16[2..]).with_settings("encoding = 'utf-16le'").read_json_rows(), PEOPLE);
    assert_eq!(create_csv_case(&legacy).with_settings("encoding = 'windows-1252'").read_json_rows(), PEOPLE);
    assert_eq!(
        create_csv_case(format!("\u{FEFF}{text}")).with_settings("encoding = 'windows-1252'").read_json_rows(),
        PEOPLE
    );
    create_csv_case(&legacy).assert_refused(&["in.csv, line 2", "not UTF-8", "encoding ="]);
    create_csv_case(&legacy).with_settings("encoding = 'utf-8'").assert_refused(&["line 2", "not UTF-8"]);
    create_csv_case(&utf16[2..]).assert_refused(&["line 1", "utf-16le"]);
    create_csv_case(&utf16[..utf16.len() - 1]).assert_refused(&["line 3", "not UTF-16LE"]);
    create_csv_case(b"a\n\x81\n").with_settings("encoding = 'shift_jis'").assert_refused(&["line 2", "not Shift_JIS"]);
    create_csv_case(text).with_settings("encoding = 'ansi'").assert_refused(&["no encoding `ansi`"]);
}

#[test]
fn column_names_are_made_unique() {
    assert_eq!(
        create_csv_case("tag,tag,,tag_2\na,b,c,d").read_json_rows(),
        [r#"{"tag":"a","tag_3":"b","column_3":"c","tag_2":"d"}"#]
    );
    assert_eq!(create_csv_case(" tag,tag \na,b").read_json_rows(), [r#"{" tag":"a","tag ":"b"}"#]);
    assert_eq!(
        create_csv_case("a,b\nc\n").with_settings("header_row = 0").read_json_rows()[1],
        r#"{"column_1":"c","column_2":""}"#
    );
    assert_eq!(create_csv_case("a,b\nc\n").with_settings("header_row = 0").read_json_rows().len(), 2);
}

#[test]
fn a_single_column_keeps_its_punctuation() {
    assert_eq!(
        create_csv_case("note\n\"a, b\"\nc;d\ne\n").read_json_rows(),
        [r#"{"note":"a, b"}"#, r#"{"note":"c;d"}"#, r#"{"note":"e"}"#]
    );
    assert_eq!(
        create_csv_case("tags\na|b\nc|d\n").with_required_columns(&["tags"]).read_json_rows(),
        [r#"{"tags":"a|b"}"#, r#"{"tags":"c|d"}"#]
    );
    create_csv_case("price\n1,50\n").with_required_columns(&["price"]).assert_refused(&[
        "line 2",
        "2 cells",
        "delimiter",
    ]);
    assert_eq!(
        create_csv_case("price\n1,50\n").with_settings("delimiter = ';'").read_json_rows(),
        [r#"{"price":"1,50"}"#]
    );
}

#[test]
fn ambiguous_header_or_delimiter_is_refused() {
    let prices = create_csv_case("name;price, EUR\nTea;1,50\n");
    prices.assert_refused(&["line 1", "delimiter = \",\"", "delimiter = \";\""]);
    assert_eq!(prices.with_required_columns(&["name"]).read_json_rows(), [r#"{"name":"Tea","price, EUR":"1,50"}"#]);

    let titled = create_csv_case("People\nname,city\nAnn,Oslo\n");
    titled.assert_refused(&["line 1", "header_row = 2"]);
    assert_eq!(titled.clone().with_required_columns(&["city"]).read_json_rows(), [r#"{"name":"Ann","city":"Oslo"}"#]);
    assert_eq!(titled.with_settings("header_row = 2").read_json_rows(), [r#"{"name":"Ann","city":"Oslo"}"#]);

    create_csv_case("Ann,ann@example.com\nBo,bo@example.com\n").assert_refused(&["line 1", "header_row = 0"]);
    create_csv_case("name,contact\nAnn,email\nBo,phone\n")
        .with_required_columns(&["email"])
        .assert_refused(&["line 1", "header_row"]);
    create_csv_case("a\nb\n").with_settings("header_row = 9").assert_refused(&["line 9", "no header"]);
    assert_eq!(
        create_csv_case("\"Q1\" report\r\n\r\na\r\nb").with_settings("header_row = 3").read_json_rows(),
        [r#"{"a":"b"}"#]
    );
}

#[test]
fn bad_quoting_is_refused_where_it_starts() {
    create_csv_case("id,name\n1,\"a\r\nb\"\n2,\"Bo\n3,Cy\n").assert_refused(&["line 4", "never closed"]);
    create_csv_case("id,name\n1,\"Ann\n2,\"Bo\"\n").assert_refused(&["line 2", "quote"]);
    create_csv_case("id;\"name\nx;Ann\n").assert_refused(&["line 1", "never closed"]);
    let escaped = create_csv_case(
        r#"a,b
"say \"hi\"","c:\\d\e""#,
    );
    escaped.assert_refused(&["line 2", "quoting = \"backslash\""]);
    assert_eq!(
        escaped.with_settings("quoting = 'backslash'").read_json_rows(),
        [r#"{"a":"say \"hi\"","b":"c:\\d\\e"}"#]
    );
    assert_eq!(
        create_csv_case("a\tb\n\"Al\" Y\t5\"").with_settings("quoting = 'none'").read_json_rows(),
        [r#"{"a":"\"Al\" Y","b":"5\""}"#]
    );
}

#[test]
fn bad_row_refuses_file_or_fails_row() {
    let ragged = create_csv_case("id,name\n1,Smith, Jo\n2\n");
    ragged.assert_refused(&["line 2", "3 cells", "bad_rows = \"fail\""]);
    let rows = ragged.with_settings("bad_rows = 'fail'").read_rows();
    assert!(
        rows[0].get_parse_error().is_some_and(|flaw| flaw.contains("3 cells")) && rows[1].get_parse_error().is_none()
    );
    assert_eq!(format_row_json(&rows[0]), r#"{"id":"1","name":"Smith","extra_3":" Jo"}"#);
    assert_eq!(format_row_json(&rows[1]), r#"{"id":"2","name":""}"#);

    create_csv_case("id,name,note\n1,Ann,\n2,Smith, Jo,\n").assert_refused(&["line 3", "4 cells"]);
    create_csv_case("id,name\n1,Ann\n\u{FEFF}id,name\n2,Bo\n").assert_refused(&["line 3", "repeats the header"]);
    create_csv_case(format!("a,b,\n{}1,2,3\n", "1,2,\n".repeat(200))).assert_refused(&["line 202", "column 3"]);
}

#[test]
fn total_row_requires_total_rows_setting() {
    let sums = create_csv_case("name,city,paid\nTotal,Paris,1\nTOTAL:,,1\n");
    sums.assert_refused(&["line 3", "total_rows = \"skip\""]);
    assert_eq!(
        sums.clone().with_settings("total_rows = 'skip'").read_json_rows(),
        [r#"{"name":"Total","city":"Paris","paid":"1"}"#]
    );
    assert_eq!(sums.with_settings("total_rows = 'keep'").read_json_rows().len(), 2);
    assert_eq!(create_csv_case("word\ntotal").read_json_rows().len(), 1);
}

#[test]
fn spaces_are_kept_unless_one_follows_every_delimiter() {
    assert_eq!(create_csv_case("a,b\n x, y ").read_json_rows(), [r#"{"a":" x","b":" y "}"#]);
    assert_eq!(create_csv_case("a, b\nx,  y").read_json_rows(), [r#"{"a":"x","b":" y"}"#]);
    assert_eq!(
        create_csv_case("a, b\nx, y\nz,\"1,2\"").read_json_rows(),
        [r#"{"a":"x","b":"y"}"#, r#"{"a":"z","b":"1,2"}"#]
    );

    assert_eq!(
        create_csv_case("a, b\nx, y").with_settings("delimiter = ','").read_json_rows(),
        [r#"{"a":"x","b":" y"}"#]
    );
}

#[test]
fn a_file_with_no_rows_is_no_error() {
    for text in ["id,name", "id,name\r\n,\r\n"] {
        assert!(create_csv_case(text).read_json_rows().is_empty(), "{text:?}");
    }
}

#[test]
fn failed_csv_ignores_input_settings() {
    let failed = "\u{FEFF}phone,'=sum,note,paceline_status,paceline_error\r\n'+4400,''=1,'tis,failed,HTTP 422\r\n";
    for settings in ["", "delimiter = ';'\nheader_row = 3\nencoding = 'latin1'", "format = 'excel'\nsheet = 'A'"] {
        assert_eq!(
            create_csv_case(failed).with_settings(settings).read_json_rows(),
            [r#"{"phone":"+4400","=sum":"'=1","note":"'tis"}"#]
        );
    }
    assert_eq!(
        create_csv_case("phone,paceline_status\n'+4400,x").read_json_rows(),
        [r#"{"phone":"'+4400","paceline_status":"x"}"#]
    );
}

#[test]
fn size_limits_and_unsupported_formats_are_reported() {
    create_csv_case(format!("a\nb\n{}", "x".repeat(17 << 20))).assert_refused(&["line 3", "16 MiB"]);
    create_csv_case(",".repeat(20_000)).assert_refused(&["line 1", "16384"]);
    create_csv_case("<!DOCTYPE html>\n<p>Sign in</p>").assert_refused(&["web page"]);
    create_csv_case("a").with_settings("format = 'cvs'").assert_refused(&["no input format `cvs`"]);
    create_csv_case("a").with_settings("delimiter = '§'").assert_refused(&["cannot be a delimiter"]);
    assert_eq!(create_csv_case("PAR1,PAR2\na,b").read_json_rows(), [r#"{"PAR1":"a","PAR2":"b"}"#]);
}

#[test]
fn omitted_rows_are_reported_with_their_lines() {
    let case = create_csv_case("name,city,paid\nAnn,Oslo,1\nTotal,,\nSum,,1\nBo,Rome,2\n\nConfidential\n");
    let batches = case.with_settings("total_rows = 'skip'\nfooter_rows = 'skip'").read_batches_from(None).unwrap();
    let omitted: Vec<_> =
        batches[0].omitted_rows.iter().map(|rows| (rows.reason.as_str(), rows.lines.clone())).collect();
    assert_eq!((batches[0].rows.row_count, omitted), (2, vec![("total row", 3..=4), ("footer", 7..=7)]));
}

#[test]
fn position_without_row_statistics_resumes() {
    let position = r#"{"mark":{"offset":7,"line_ends":1,"after_cr":false},"dialect":{"delimiter":44,"quoting":"doubled","is_spaced":false},
        "table":{"names":["a","b"],"header_line":1,"written":["a","b"],"kept":[0,1],"margins":[],"width":2,"is_own_output":false}}"#;
    let batches = create_csv_case("a,b\n1,2\n3,4\n").read_batches_from(Some(position.into())).unwrap();
    assert_eq!(batches[0].rows.bytes, b"3\xFF4\xFF\xFE");
}
