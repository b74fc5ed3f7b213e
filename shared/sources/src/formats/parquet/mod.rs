//! Parquet, read a page at a time.

mod row_size;
mod values;

use std::sync::Arc;

use bytes::Bytes;
use paceline_engine::Result;
use paceline_job::{Cell, Problem};
use parquet::basic::{Compression, ConvertedType, Type as Physical};
use parquet::errors::ParquetError;
use parquet::file::metadata::{ParquetMetaData, ParquetMetaDataReader};
use parquet::file::reader::{ChunkReader, FileReader, Length};
use parquet::file::serialized_reader::{ReadOptionsBuilder, SerializedFileReader};
use parquet::record::Field;
use parquet::schema::types::{SchemaDescriptor, Type, TypePtr};
use serde::{Deserialize, Serialize};

use super::format::Format;
use crate::batches::BatchWriter;
use crate::content::{Content, ContentReader};
use crate::input::{Input, MAX_ROW_BYTES, create_row_size_problem};
use crate::table::names;

pub const FORMAT: Format = Format {
    name: "parquet",
    extensions: &["parquet", "pq"],
    // The fifth byte distinguishes Parquet from a CSV whose first column is named PAR1.
    signatures: &[b"PAR1\x15", b"PAR1\0", b"PARE\x15"],
    read_rows,
};

/// A row group can only be read from its start, which must be possible within one invocation.
const MAX_GROUP_BYTES: i64 = 2 << 30;
/// The memory for the list elements of the rows that are decoded together: 2 million numbers.
const MAX_LIST_MEMORY: u64 = 256 << 20;

#[derive(Default, Serialize, Deserialize)]
struct Position {
    group: usize,
    /// How many of its rows have been read.
    rows: usize,
}

fn read_rows(input: &Input, batches: &mut BatchWriter) -> Result<()> {
    let to_error = |error: ParquetError| input.create_corrupt_error(error);
    let metadata = ParquetMetaDataReader::new().parse_and_finish(&input.content).map_err(to_error)?;
    check_metadata(input, &metadata)?;
    let schema = metadata.file_metadata().schema_descr().root_schema_ptr();
    let columns = schema.get_fields();
    batches.start_table(&names::make_unique_names(&columns.iter().map(|column| column.name()).collect::<Vec<_>>()));

    let options = ReadOptionsBuilder::new()
        .with_parquet_schema(Arc::new(SchemaDescriptor::new(replace_int96_with_bytes(&schema))));
    let file = SerializedFileReader::new_with_options(input.content.clone(), options.build()).map_err(to_error)?;
    let (from, mut json) = (input.parse_position::<Position>()?.unwrap_or_default(), Vec::new());
    for group in from.group..file.num_row_groups() {
        let reader = file.get_row_group(group).map_err(to_error)?;
        let row_memory = row_size::estimate_max_repeated_field_bytes(&*reader).map_err(to_error)?;
        if row_memory > MAX_LIST_MEMORY {
            let message = format!(
                "has a row whose lists need more than {} MiB of memory, which is the limit",
                MAX_LIST_MEMORY >> 20
            );
            return Err(input.create_error(message, "export it with shorter lists, or one row for each element"));
        }
        let batch_size = (MAX_LIST_MEMORY / row_memory.max(1)).min(1024) as usize;
        let rows = reader.get_row_iter(None).map_err(to_error)?.with_batch_size(batch_size);
        for (index, row) in rows.enumerate().skip(if group == from.group { from.rows } else { 0 }) {
            let (row, start) = (row.map_err(to_error)?, batches.rows.bytes.len());
            let refuse =
                |problem| input.create_error_at(format_args!("row {} of group {}", index + 1, group + 1), problem);
            for ((_, field), column) in row.get_column_iter().zip(columns) {
                if let Field::Str(text) = field {
                    batches.rows.push_cell(Cell::Text(text));
                    continue;
                }
                json.clear();
                let written = values::write_field(&mut json, field, column);
                written
                    .map_err(|reason| refuse(Problem::new(format!("`{}` cannot be read: {reason}", column.name()))))?;
                batches.rows.push_cell(Cell::Json(str::from_utf8(&json).expect("JSON is written as text")));
            }
            if batches.rows.bytes.len() - start > MAX_ROW_BYTES {
                return Err(refuse(create_row_size_problem()));
            }
            batches.rows.end_row();
            batches.flush_if_full(|| Position { group, rows: index + 1 })?;
        }
    }
    Ok(())
}

fn check_metadata(input: &Input, metadata: &ParquetMetaData) -> Result<()> {
    for column in metadata.file_metadata().schema_descr().columns() {
        if column.converted_type() == ConvertedType::INTERVAL {
            let message = format!("has the INTERVAL column {}, which cannot be read", column.path());
            return Err(input.create_error(message, "export that column as text or as a number"));
        }
        if column.path().parts().len() > paceline_job::json::MAX_DEPTH {
            let message =
                format!("is nested more than {} levels deep, which is the limit", paceline_job::json::MAX_DEPTH);
            return Err(input.create_error(message, "export it with flatter columns"));
        }
    }
    for group in metadata.row_groups() {
        if group.total_byte_size().cast_unsigned() > input.get_max_expanded_size() {
            return Err(input.create_expansion_problem().into());
        }
        if group.total_byte_size() > MAX_GROUP_BYTES {
            let message = format!("has a row group of more than {} GiB, which is the limit", MAX_GROUP_BYTES >> 30);
            return Err(input.create_error(message, "write it with smaller row groups"));
        }
        if group
            .columns()
            .iter()
            .any(|column| matches!(column.compression(), Compression::BROTLI(_) | Compression::LZO))
        {
            return Err(
                input.create_error("is compressed with Brotli or LZO", "write it with Snappy, gzip, zstd or LZ4")
            );
        }
    }
    Ok(())
}

/// The schema with INT96 timestamps as plain bytes, since the library would round them to milliseconds.
fn replace_int96_with_bytes(schema_type: &TypePtr) -> TypePtr {
    match Type::clone(schema_type) {
        Type::PrimitiveType { basic_info, physical_type: Physical::INT96, scale, precision, .. } => {
            let physical_type = Physical::FIXED_LEN_BYTE_ARRAY;
            Arc::new(Type::PrimitiveType { basic_info, physical_type, type_length: 12, scale, precision })
        }
        Type::GroupType { basic_info, fields } => {
            Arc::new(Type::GroupType { basic_info, fields: fields.iter().map(replace_int96_with_bytes).collect() })
        }
        Type::PrimitiveType { .. } => schema_type.clone(),
    }
}

impl Length for Content {
    fn len(&self) -> u64 {
        self.get_size()
    }
}

impl ChunkReader for Content {
    type T = ContentReader;

    fn get_read(&self, start: u64) -> parquet::errors::Result<ContentReader> {
        Ok(self.create_reader(start))
    }

    fn get_bytes(&self, start: u64, length: usize) -> parquet::errors::Result<Bytes> {
        let bytes = self.read_at(start, length)?;
        if bytes.len() == length {
            Ok(bytes)
        } else {
            Err(ParquetError::EOF("a page extends past the end of the file".into()))
        }
    }
}
