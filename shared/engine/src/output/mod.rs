//! Renders results as the output files.

mod csv_writer;
mod json_lines;
mod renderer;
mod report;
mod totals;

pub(crate) use json_lines::{OutputBuffers, OutputSink};
pub(crate) use renderer::Renderer;
pub(crate) use report::render_report;
pub(crate) use totals::{add_row_to_totals, initialize_totals};
