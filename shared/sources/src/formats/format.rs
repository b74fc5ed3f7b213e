//! The description of a file format.

use paceline_engine::Result;

use crate::batches::BatchWriter;
use crate::input::Input;

pub struct Format {
    /// The value of `format` under `[input]`.
    pub name: &'static str,
    pub extensions: &'static [&'static str],
    /// What a binary format's files start with. A text format has none.
    pub signatures: &'static [&'static [u8]],
    /// Adds every row from the input's position on.
    pub read_rows: fn(&Input, &mut BatchWriter) -> Result<()>,
}
