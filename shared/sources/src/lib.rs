//! The input file formats, and the sources of jobs without an input file.

mod batches;
mod channel;
mod content;
mod file_reader;
mod formats;
mod input;
mod objects;
mod panics;
mod sources;
mod table;
mod text;

pub use content::create_file_input_ref;
pub use file_reader::FileReader;
pub use sources::register;
