//! Writes `results.jsonl`. An output that is in response blobs is streamed from them, one element at a time.

use paceline_job::{Row, json, strip_seals, write_stripped_json};

use crate::model::{Output, OutputFile, Result, RowFailure, RowStatus, TaskState};
use crate::plan::OutputSchema;
use crate::storage::ResponseBlobs;

/// One buffer for each of `OutputFile::ALL`.
pub(crate) type OutputBuffers = [Vec<u8>; OutputFile::ALL.len()];

/// Receives the output files' bytes.
pub(crate) trait OutputSink {
    fn get_buffers(&mut self) -> &mut OutputBuffers;

    /// Takes as much from the buffers as it can.
    async fn flush_buffers(&mut self) -> Result<()>;
}

pub(super) struct RowView<'a> {
    pub row_number: u64,
    pub row: &'a Row,
    pub key: Option<String>,
    pub status: RowStatus,
    pub outputs: &'a [(u16, Output)],
    pub failure: Option<&'a RowFailure>,
    /// The steps whose requests differ from those that an earlier run sent.
    pub changed_step_names: Vec<String>,
}

pub(super) async fn write_json_line(
    sink: &mut impl OutputSink,
    schema: &OutputSchema,
    blobs: &ResponseBlobs<'_>,
    view: &RowView<'_>,
) -> Result<()> {
    let buffer = get_results_buffer(sink);
    buffer.extend_from_slice(b"{\"row\":");
    buffer.extend_from_slice(view.row_number.format_into(&mut core::fmt::NumBuffer::new()).as_bytes());
    if let Some(key) = &view.key {
        json::write_key(buffer, "key");
        json::write_str(buffer, key);
    }
    buffer.extend_from_slice(b",\"status\":\"");
    buffer.extend_from_slice(view.status.get_name().as_bytes());
    buffer.extend_from_slice(b"\",\"input\":");
    view.row.write_json(buffer);
    buffer.extend_from_slice(b",\"steps\":{");

    let failed_output = view.failure.and_then(|failure| Some((failure.step_index, build_failed_output(failure)?)));
    let failed_index = failed_output.as_ref().map(|(step_index, _)| *step_index);
    let mut separator: &[u8] = b"";
    for output_index in 0..=view.outputs.len() {
        let (step_index, output) = match (view.outputs.get(output_index), &failed_output) {
            (Some((step_index, _)), _) if Some(*step_index) == failed_index => continue,
            (Some(entry), _) | (None, Some(entry)) => entry,
            (None, None) => break,
        };
        let buffer = get_results_buffer(sink);
        buffer.extend_from_slice(std::mem::replace(&mut separator, b","));
        json::write_str(buffer, schema.get_step_name(*step_index));
        buffer.push(b':');
        match output {
            Output::Json(json) => write_stripped_json(json, buffer),
            _ => write_spilled_output(sink, blobs, output).await?,
        }
    }

    let buffer = get_results_buffer(sink);
    buffer.push(b'}');
    if !view.changed_step_names.is_empty() {
        json::write_key(buffer, "changed_not_sent");
        buffer.extend(serde_json::to_vec(&view.changed_step_names).expect("names serialize"));
    }
    if let Some(RowFailure { step_index, detail, .. }) = view.failure {
        buffer.extend_from_slice(b",\"error\":{");
        let step_name = &**schema.get_step_name(*step_index);
        for (name, text) in [("step", step_name), ("kind", &detail.kind), ("message", &detail.message)] {
            json::write_key(buffer, name);
            json::write_str(buffer, text);
        }
        buffer.push(b'}');
    }
    buffer.extend_from_slice(b"}\n");
    Ok(())
}

fn get_results_buffer(sink: &mut impl OutputSink) -> &mut Vec<u8> {
    &mut sink.get_buffers()[0]
}

async fn write_spilled_output(sink: &mut impl OutputSink, blobs: &ResponseBlobs<'_>, output: &Output) -> Result<()> {
    let (opening, elements, closing) = match output {
        Output::Array(elements) => ("[", &elements[..], "]"),
        _ => ("", std::slice::from_ref(output), ""),
    };
    for (index, element) in elements.iter().enumerate() {
        let json = match element {
            Output::Shared { first_row_number, first_element_index, .. } if !opening.is_empty() => {
                format!("{{\"same_as_row\":{first_row_number},\"element\":{}}}", first_element_index + 1).into()
            }
            Output::Shared { first_row_number, .. } => format!("{{\"same_as_row\":{first_row_number}}}").into(),
            _ => strip_seals(blobs.load_output(element).await?),
        };
        get_results_buffer(sink).extend_from_slice(if index == 0 { opening } else { "," }.as_bytes());
        get_results_buffer(sink).extend_from_slice(&json);
        sink.flush_buffers().await?;
    }
    get_results_buffer(sink).extend_from_slice(closing.as_bytes());
    Ok(())
}

/// The response to the failed step. For a `for_each`, it includes the elements that succeeded.
fn build_failed_output(failure: &RowFailure) -> Option<Output> {
    if failure.tasks.len() < 2 {
        return failure.detail.output.clone().map(Output::Json);
    }
    let outputs = failure.tasks.iter().map(|task| match &task.state {
        TaskState::Succeeded(output) => output.clone(),
        TaskState::Failed(detail) => detail.output.clone().map_or(Output::NULL, Output::Json),
        _ => Output::NULL,
    });
    Some(Output::from_elements(outputs.collect()))
}
