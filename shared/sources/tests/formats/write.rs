//! Writes inputs, for the tests and for the `intake_speed` example.

use std::io::{BufWriter, Cursor, Write};
use std::sync::Arc;

use parquet::basic::Compression;
use parquet::data_type::{ByteArray, ByteArrayType};
use parquet::file::properties::WriterProperties;
use parquet::file::writer::SerializedFileWriter;
use parquet::schema::parser::parse_message_type;
use zip::write::SimpleFileOptions;

pub fn compress_gzip(bytes: &[u8]) -> Vec<u8> {
    let mut encoder = flate2::write::GzEncoder::new(Vec::new(), flate2::Compression::fast());
    encoder.write_all(bytes).unwrap();
    encoder.finish().unwrap()
}

pub fn compress_zstd(bytes: &[u8]) -> Vec<u8> {
    zstd::encode_all(bytes, 1).unwrap()
}

pub fn encode_utf16(text: &str, bytes_of: fn(u16) -> [u8; 2]) -> Vec<u8> {
    std::iter::once(0xFEFF).chain(text.encode_utf16()).flat_map(bytes_of).collect()
}

/// An archive of `parts`, and of one more that is named `last` and that `write` fills.
fn build_zip(parts: &[(&str, &str)], last: &str, write: impl FnOnce(&mut dyn Write)) -> Vec<u8> {
    let options = SimpleFileOptions::default().compression_level(Some(1));
    let mut archive = zip::ZipWriter::new(Cursor::new(Vec::new()));
    for (name, text) in parts {
        archive.start_file(name, options).unwrap();
        archive.write_all(text.as_bytes()).unwrap();
    }
    archive.start_file(last, options).unwrap();
    write(&mut BufWriter::new(&mut archive));
    archive.finish().unwrap().into_inner()
}

/// A workbook of one sheet, with every cell as text.
pub fn build_xlsx(rows: impl Iterator<Item = Vec<String>>) -> Vec<u8> {
    let relation = |kind: &str, target: &str| {
        let kind = format!("http://schemas.openxmlformats.org/officeDocument/2006/relationships/{kind}");
        format!(r#"<Relationships><Relationship Id="r1" Type="{kind}" Target="{target}"/></Relationships>"#)
    };
    let parts = [
        ("_rels/.rels", &*relation("officeDocument", "xl/workbook.xml")),
        ("xl/_rels/workbook.xml.rels", &relation("worksheet", "worksheets/sheet1.xml")),
        ("xl/workbook.xml", r#"<workbook><sheets><sheet name="Sheet1" sheetId="1" r:id="r1"/></sheets></workbook>"#),
    ];
    build_zip(&parts, "xl/worksheets/sheet1.xml", |out| {
        write!(out, "<worksheet><sheetData>").unwrap();
        for row in rows {
            write!(out, "<row>").unwrap();
            for text in row.iter().map(quick_xml::escape::escape) {
                write!(out, r#"<c t="inlineStr"><is><t xml:space="preserve">{text}</t></is></c>"#).unwrap();
            }
            write!(out, "</row>").unwrap();
        }
        write!(out, "</sheetData></worksheet>").unwrap();
    })
}

/// An OpenDocument of one sheet, from the XML of its rows.
pub fn build_ods(rows: impl Iterator<Item = String>) -> Vec<u8> {
    let parts = [("mimetype", "application/vnd.oasis.opendocument.spreadsheet"), ("META-INF/manifest.xml", "<m/>")];
    build_zip(&parts, "content.xml", |out| {
        write!(out, r#"<office:spreadsheet><table:table table:name="Sheet1">"#).unwrap();
        rows.for_each(|row| out.write_all(row.as_bytes()).unwrap());
        write!(out, "</table:table></office:spreadsheet>").unwrap();
    })
}

pub fn format_ods_row(cells: &[String]) -> String {
    let cell =
        |text| format!(r#"<table:table-cell office:value-type="string"><text:p>{text}</text:p></table:table-cell>"#);
    let cells: String = cells.iter().map(quick_xml::escape::escape).map(cell).collect();
    format!("<table:table-row>{cells}</table:table-row>")
}

/// A Parquet file of text columns, named by the first row.
pub fn build_parquet(mut rows: impl Iterator<Item = Vec<String>>, group_size: usize) -> Vec<u8> {
    let header = rows.next().unwrap();
    let columns: String = header.iter().map(|name| format!("required binary {name} (STRING);")).collect();
    let schema = Arc::new(parse_message_type(&format!("message rows {{ {columns} }}")).unwrap());
    let properties = Arc::new(WriterProperties::builder().set_compression(Compression::SNAPPY).build());
    let mut file = SerializedFileWriter::new(Vec::new(), schema, properties).unwrap();
    let groups = std::iter::repeat_with(|| rows.by_ref().take(group_size).collect::<Vec<_>>());
    for rows in groups.take_while(|rows| !rows.is_empty()) {
        let mut group = file.next_row_group().unwrap();
        for index in 0..header.len() {
            let values: Vec<ByteArray> = rows.iter().map(|row| row[index].as_str().into()).collect();
            let mut column = group.next_column().unwrap().unwrap();
            column.typed::<ByteArrayType>().write_batch(&values, None, None).unwrap();
            column.close().unwrap();
        }
        group.close().unwrap();
    }
    file.into_inner().unwrap()
}
