//! Measures the lists in a row group before it is read, because run-length encoding lets a few bytes describe a row
//! of any size, and the library builds a whole row in memory.

use parquet::basic::Type as Physical;
use parquet::column::page::Page;
use parquet::errors::{ParquetError, Result};
use parquet::file::reader::RowGroupReader;

/// The approximate memory that the library needs for one list element, apart from its text.
const BYTES_PER_ELEMENT: u64 = 128;

/// An upper bound on the memory for the list and map elements of one row.
pub fn estimate_max_repeated_field_bytes(group: &dyn RowGroupReader) -> Result<u64> {
    let mut total: u64 = 0;
    for (index, column) in group.metadata().columns().iter().enumerate() {
        let Some(max_level_log) = column.column_descr().max_rep_level().checked_ilog2() else { continue };
        let (mut lengths, mut longest_text) =
            (ListLengths { bit_width: max_level_log as usize + 1, current: 0, longest: 0 }, 0);
        for page in group.get_column_page_reader(index)? {
            let scanned = match page? {
                Page::DictionaryPage { buf, .. } if column.column_type() == Physical::BYTE_ARRAY => {
                    longest_text = find_longest_dictionary_entry(&buf);
                    Some(())
                }
                Page::DictionaryPage { .. } => Some(()),
                // In version 1, the levels follow their length.
                Page::DataPage { buf, num_values, .. } => {
                    buf.get(4..).and_then(|levels| lengths.scan_levels(levels, num_values.into()))
                }
                Page::DataPageV2 { buf, num_values, .. } => lengths.scan_levels(&buf, num_values.into()),
            };
            scanned.ok_or_else(|| ParquetError::General("a page's repetition levels are truncated".into()))?;
        }
        total = total.saturating_add(lengths.longest.saturating_mul(BYTES_PER_ELEMENT + longest_text));
    }
    Ok(total)
}

/// The length of the longest entry in a dictionary of length-prefixed byte arrays.
fn find_longest_dictionary_entry(mut dictionary: &[u8]) -> u64 {
    let mut longest = 0;
    while let Some((prefix, rest)) = dictionary.split_first_chunk() {
        let length = u32::from_le_bytes(*prefix);
        longest = longest.max(length.into());
        dictionary = rest.get(length as usize..).unwrap_or_default();
    }
    longest
}

/// Counts the values in each row of a column. A repetition level of 0 starts a row.
struct ListLengths {
    bit_width: usize,
    current: u64,
    longest: u64,
}

impl ListLengths {
    fn add_level_run(&mut self, starts_rows: bool, length: u64) {
        self.current = if starts_rows { 1 } else { self.current + length };
        self.longest = self.longest.max(self.current);
    }

    /// Decodes Parquet's hybrid of run-length encoding and bit packing. `None` if `levels` ends early.
    fn scan_levels(&mut self, mut levels: &[u8], mut remaining_count: u64) -> Option<()> {
        while remaining_count > 0 {
            let header_length = levels.iter().take(5).position(|byte| byte & 0x80 == 0)? + 1;
            let header = levels
                .split_off(..header_length)?
                .iter()
                .rev()
                .fold(0, |value, byte| value << 7 | u64::from(byte & 0x7F));
            let is_bit_packed = header & 1 == 1;
            let count = if is_bit_packed { header / 2 * 8 } else { header / 2 }.min(remaining_count);
            if is_bit_packed {
                let bits = levels.split_off(..(count as usize * self.bit_width).div_ceil(8))?;
                for start in (0..count as usize * self.bit_width).step_by(self.bit_width) {
                    let is_zero = (start..start + self.bit_width).all(|bit| bits[bit / 8] >> (bit % 8) & 1 == 0);
                    self.add_level_run(is_zero, 1);
                }
            } else {
                self.add_level_run(
                    levels.split_off(..self.bit_width.div_ceil(8))?.iter().all(|byte| *byte == 0),
                    count,
                );
            }
            remaining_count -= count;
        }
        Some(())
    }
}
