use crate::{create_case, load_fixture, write};

#[test]
fn every_kind_of_workbook_gives_the_same_values() {
    let row = r#"{"zip":"00731","day":"2021-01-01","moment":"2021-01-01T13:45:30","time":"09:30:00","number":44197,"price":1.5,"paid":true}"#;
    for name in ["values-1900.xlsx", "values-1904.xlsx", "values.xls", "values.ods"] {
        assert_eq!(load_fixture(name).read_json_rows(), [row], "{name}");
        assert_eq!(create_case("stdin", load_fixture(name).bytes).read_json_rows(), [row], "{name}");
    }
}

#[test]
fn sheet_is_selected_by_name_or_columns() {
    let people = [r#"{"Email":"a@example.com","Age":30}"#, r#"{"Email":"b@example.com","Age":""}"#];
    let workbook = || load_fixture("sheets.xlsx");
    assert_eq!(workbook().with_settings("sheet = 'people'").read_json_rows(), people);
    assert_eq!(workbook().with_settings("sheet = 'People'\nheader_row = 3").read_json_rows(), people);
    assert_eq!(workbook().with_required_columns(&["email"]).read_json_rows(), people);
    assert_eq!(workbook().with_settings("sheet = 'Old'").read_json_rows(), [r#"{"Email":"old@example.com"}"#]);
    workbook().assert_refused(&["several sheets", "`Notes`, `People`, `Sums`", "sheet ="]);
    workbook().with_settings("sheet = 'Peple'").assert_refused(&["did you mean `People`"]);
    workbook().with_settings("sheet = 'Sums'").assert_refused(&["sheet `Sums`, row 2", "no saved result"]);
}

#[test]
fn invalid_workbook_is_refused() {
    let bytes = load_fixture("values-1900.xlsx").bytes;
    create_case("in.xlsx", &bytes[..bytes.len() / 2]).assert_refused(&["damaged"]);
    create_case("in.xlsx", "").assert_refused(&["not in the excel format"]);
    create_case("in.xls", "a\tb\n").assert_refused(&["format = \"csv\""]);
    create_case("in.xlsx.gz", write::compress_gzip(&bytes)).assert_refused(&["unpack it"]);
    create_case("in.csv", &bytes).with_settings("format = 'csv'").assert_refused(&["in the excel format"]);
}

#[test]
fn a_small_file_of_repeats_is_refused_before_it_is_expanded() {
    let cell = r#"<table:table-cell table:number-columns-repeated="90" office:value-type="float" office:value="1"/>"#;
    let row = format!(r#"<table:table-row table:number-rows-repeated="1000000">{cell}</table:table-row>"#);
    create_case("in.ods", write::build_ods([row].into_iter())).assert_refused(&["too large", "512 MiB"]);
}
