//! Read-only views of a run: its summary, its outputs so far, and a preview of its requests.

mod export;
mod open_rows;
mod preview;
mod reader;
mod rerun_check;

pub(crate) use export::{export_outputs, list_rows_in_doubt};
pub(crate) use open_rows::load_lane_rows;
pub use preview::Preview;
pub(crate) use preview::preview_run;
pub(crate) use reader::StatusReader;
pub use reader::SummaryFiles;
pub(crate) use rerun_check::{create_missing_page_error, find_superseded_rows};
