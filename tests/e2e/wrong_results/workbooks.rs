use std::io::{Cursor, Write};

use paceline_tests::{MockApi, Output, TestDirectory};
use zip::write::SimpleFileOptions;

use super::{assert_row_error, create_directory, get_bodies};

fn build_zip(parts: &[(&str, &str)]) -> Vec<u8> {
    let mut archive = zip::ZipWriter::new(Cursor::new(Vec::new()));
    for (name, text) in parts {
        archive.start_file(name, SimpleFileOptions::default().compression_level(Some(2))).unwrap();
        archive.write_all(text.as_bytes()).unwrap();
    }
    archive.finish().unwrap().into_inner()
}

/// A workbook with one sheet. Style 1 has the format `00000`, and style 2 `000-00-0000`.
pub fn build_xlsx(rows: &str, after_rows: &str, shared_strings: &str) -> Vec<u8> {
    let create_relationship = |kind: &str, target: &str| {
        let kind = format!("http://schemas.openxmlformats.org/officeDocument/2006/relationships/{kind}");
        format!(r#"<Relationships><Relationship Id="r1" Type="{kind}" Target="{target}"/></Relationships>"#)
    };
    let styles = r#"<styleSheet><numFmts><numFmt numFmtId="164" formatCode="00000"/><numFmt numFmtId="165" formatCode="000\-00\-0000"/></numFmts>
        <cellXfs><xf numFmtId="0"/><xf numFmtId="164"/><xf numFmtId="165"/></cellXfs></styleSheet>"#;
    build_zip(&[
        ("_rels/.rels", &create_relationship("officeDocument", "xl/workbook.xml")),
        ("xl/_rels/workbook.xml.rels", &create_relationship("worksheet", "/xl/worksheets/sheet1.xml")),
        ("xl/workbook.xml", r#"<workbook><sheets><sheet name="R&amp;D" sheetId="1" r:id="r1"/></sheets></workbook>"#),
        ("xl/styles.xml", styles),
        ("xl/sharedStrings.xml", &format!("<sst>{shared_strings}</sst>")),
        ("xl/worksheets/sheet1.xml", &format!("<worksheet><sheetData>{rows}</sheetData>{after_rows}</worksheet>")),
    ])
}

/// A cell that starts with `<` is XML, and any other is text.
pub fn format_row(attributes: &str, cells: &[&str]) -> String {
    let format_cell = |cell: &&str| match *cell {
        "" => "<c/>".to_owned(),
        xml if xml.starts_with('<') => xml.to_owned(),
        text => format!(r#"<c t="inlineStr"><is><t>{text}</t></is></c>"#),
    };
    format!("<row {attributes}>{}</row>", cells.iter().map(format_cell).collect::<String>())
}

fn run_on_workbook(api: &MockApi, keys: &str, workbook: &[u8]) -> (Output, TestDirectory) {
    let directory = create_directory(api, keys, "");
    directory.write_file("book", workbook);
    (directory.run_cli("run job.toml book --out out"), directory)
}

#[test]
fn numbers_are_read_as_shown() {
    let api = MockApi::accept_all();
    let cells = [
        r#"<c s="1"><v>3766</v></c>"#,
        r#"<c s="2"><v>1234567</v></c>"#,
        "<c><f>1.1+2.2</f><v>3.3000000000000003</v></c>",
        r#"<c t="str"><f>""</f><v></v></c>"#,
    ];
    let rows = format_row("", &["zip", "ssn", "sum", "note"]) + &format_row("", &cells);
    run_on_workbook(&api, "", &build_xlsx(&rows, "", "")).0.assert_exit_code(0);
    assert_eq!(get_bodies(&api), [r#"{"zip":"03766","ssn":"001-23-4567","sum":3.3,"note":""}"#]);
}

#[test]
fn hidden_rows_need_a_setting_and_merged_cells_fill_their_rows() {
    let xlsx_rows = [
        ("", ["company", "name"]),
        ("hidden=\"1\"", ["Acme", "Ann"]),
        ("", ["", "Bo"]),
        ("", ["", "Cy"]),
        ("", ["", "Di"]),
    ];
    let xlsx_rows: String = xlsx_rows.iter().map(|(attributes, cells)| format_row(attributes, cells)).collect();
    let xlsx = build_xlsx(&xlsx_rows, r#"<mergeCells><mergeCell ref="A2:A4"/></mergeCells>"#, "");
    let content = r#"<office:spreadsheet><table:table table:name="S">
        <table:table-row>[>company][>name]</table:table-row>
        <table:table-row table:visibility="filter">[ table:number-rows-spanned="3">Acme][>Ann]</table:table-row>
        <table:table-row><table:covered-table-cell/>[>Bo]</table:table-row>
        <table:table-row><table:covered-table-cell/>[>Cy]</table:table-row>
        <table:table-row><table:table-cell/>[>Di]</table:table-row></table:table></office:spreadsheet>"#
        .replace("[>", "[ ><text:p>")
        .replace("\"3\">", "\"3\"><text:p>")
        .replace('[', r#"<table:table-cell office:value-type="string""#)
        .replace(']', "</text:p></table:table-cell>");
    let ods = build_zip(&[
        ("mimetype", "application/vnd.oasis.opendocument.spreadsheet"),
        ("META-INF/manifest.xml", "<m/>"),
        ("content.xml", &content),
    ]);
    for workbook in [xlsx, ods] {
        let run = |settings: &str| {
            let api = MockApi::accept_all();
            let keys = format!("text = '{{{{ row.company }}}}:{{{{ row.name }}}}'\n[input]\n{settings}");
            (run_on_workbook(&api, &keys, &workbook).0, get_bodies(&api))
        };
        run("").0.assert_exit_code(2).assert_output_contains("row 2: this row is hidden");
        assert_eq!(run("hidden_rows = 'skip'").1, ["Acme:Bo", "Acme:Cy", ":Di"]);
        assert_eq!(run("hidden_rows = 'keep'").1, ["Acme:Ann", "Acme:Bo", "Acme:Cy", ":Di"]);
    }
}

#[test]
fn error_cell_fails_the_row_that_reads_it() {
    let (api, error) = (MockApi::accept_all(), r#"<c t="e"><v>#N/A</v></c>"#);
    let rows = [["name", "note"], [error, "a"], ["Bo", error]].map(|cells| format_row("", &cells)).concat();
    let (output, directory) = run_on_workbook(&api, "text = 'Dear {{ row.name }}'", &build_xlsx(&rows, "", ""));
    output.assert_exit_code(3);
    assert_row_error(&directory, 1, "#N/A");
    assert_eq!(get_bodies(&api), ["Dear Bo"]);
}

#[test]
fn identifier_beyond_fifteen_digits_fails_its_row() {
    let api = MockApi::accept_all();
    let rows = ["card", "<c><v>378282246310005</v></c>", "<c><v>4.11111111111111E+15</v></c>"]
        .map(|cell| format_row("", &[cell]))
        .concat();
    let (output, directory) = run_on_workbook(&api, "text = '{{ row.card }}'", &build_xlsx(&rows, "", ""));
    output.assert_exit_code(3);
    assert_row_error(&directory, 2, "lost its last digits");
    assert_eq!(get_bodies(&api), ["378282246310005"]);
}

#[test]
fn exact_sixteen_digit_integer_is_read() {
    for numbers in [["1700000001000000", "1700000002123000"], ["1700000001123450", "1700000001123456"]] {
        let api = MockApi::accept_all();
        let rows = numbers.map(|number| format_row("", &[&format!("<c><v>{number}</v></c>")])).concat();
        let workbook = build_xlsx(&(format_row("", &["micros"]) + &rows), "", "");
        run_on_workbook(&api, "text = '{{ row.micros }}'", &workbook).0.assert_exit_code(0);
        assert_eq!(get_bodies(&api), numbers);
    }
}
