//! The aggregator's state: aggregates over the results, and the output files' unfinished uploads.

use bytes::Bytes;
use indexmap::IndexMap;
use rust_decimal::Decimal;
use serde::{Deserialize, Serialize};
use serde_json::value::RawValue;

use super::counters::{MAX_ERROR_KINDS, OTHER_ERROR_KIND, RowCounts};
use super::time::Timestamp;

const MAX_EXAMPLES: usize = 5;
/// The columns of `in_doubt.csv` that a user fills in.
pub(crate) const RESOLUTION_COLUMN: &str = "paceline_resolution";
pub(crate) const OUTPUT_COLUMN: &str = "paceline_output";

/// The output files that have a line for each row.
#[derive(Debug, Clone, Copy, PartialEq)]
pub enum OutputFile {
    ResultsJson,
    ResultsCsv,
    FailedCsv,
    /// The failed rows of a JSON input, whose types a CSV file cannot keep.
    FailedJson,
    InDoubtCsv,
}

impl OutputFile {
    pub const ALL: [OutputFile; 5] =
        [Self::ResultsJson, Self::ResultsCsv, Self::FailedCsv, Self::FailedJson, Self::InDoubtCsv];
    pub const SUMMARY: &str = "summary.json";
    pub const REPORT: &str = "report.html";

    pub fn get_name(self) -> &'static str {
        match self {
            Self::ResultsJson => "results.jsonl",
            Self::ResultsCsv => "results.csv",
            Self::FailedCsv => "failed.csv",
            Self::FailedJson => "failed.jsonl",
            Self::InDoubtCsv => "in_doubt.csv",
        }
    }

    /// The name of every output, including the summary and the report.
    pub fn list_all_names() -> impl Iterator<Item = &'static str> {
        Self::ALL.map(Self::get_name).into_iter().chain([Self::SUMMARY, Self::REPORT])
    }
}

#[derive(Default, Serialize, Deserialize)]
pub(crate) struct AggregatorState {
    /// The input index of the next row to render.
    pub cursor: u64,
    pub aggregates: ResultAggregates,
    pub finished_at: Option<Timestamp>,
    pub multipart: MultipartState,
}

/// One entry for each of [`OutputFile::ALL`] that its writer knew.
#[derive(Default, Serialize, Deserialize)]
pub(crate) struct MultipartState {
    pub uploads: Vec<MultipartUpload>,
    /// The bytes that do not fill a part yet.
    pub pending_bytes: Vec<Bytes>,
}

#[derive(Clone, Default, Serialize, Deserialize)]
pub(crate) struct MultipartUpload {
    pub id: Option<String>,
    pub part_count: u32,
    pub uploaded_bytes: u64,
    pub part_etags: Vec<String>,
}

/// Computed from the results alone, so it is exact after any crash.
#[derive(Debug, Clone, Default, Serialize, Deserialize)]
pub(crate) struct ResultAggregates {
    pub counts: RowCounts,
    pub pending_count: u64,
    pub errors: IndexMap<String, ErrorGroup>,
    pub totals: IndexMap<String, Total>,
    /// Rows that have the output of an earlier run's identical request.
    #[serde(default)]
    pub reused_count: u64,
    #[serde(default)]
    pub changed_not_sent_count: u64,
}

#[derive(Debug, Clone, Default, Serialize, Deserialize)]
pub(crate) struct ErrorGroup {
    pub count: u64,
    pub examples: Vec<ErrorExample>,
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub(crate) struct ErrorExample {
    pub row_number: u64,
    pub key: String,
    pub message: String,
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub(crate) enum Total {
    /// A serialized [`Decimal`].
    Sum([u8; 16]),
    Count(u64),
    CountBy(IndexMap<String, u64>),
    /// A total that omitted a row would be wrong, so the error replaces it.
    Error(String),
}

impl ResultAggregates {
    pub fn record_error(&mut self, kind: String, row_number: u64, key: Option<&str>, message: &str) {
        let has_capacity = self.errors.len() < MAX_ERROR_KINDS || self.errors.contains_key(&kind);
        let group = self.errors.entry(if has_capacity { kind } else { OTHER_ERROR_KIND.into() }).or_default();
        group.count += 1;
        if group.examples.len() < MAX_EXAMPLES {
            let key = key.unwrap_or_default().chars().take(80).collect();
            group.examples.push(ErrorExample { row_number, key, message: message.into() });
        }
    }

    pub fn serialize_totals(&self) -> IndexMap<String, Box<RawValue>> {
        let serialize = |total: &Total| match total {
            Total::Sum(sum) => Decimal::deserialize(*sum).to_string(),
            Total::Count(count) => count.to_string(),
            Total::CountBy(counts) => serde_json::json!(counts).to_string(),
            Total::Error(message) => serde_json::json!({ "error": message }).to_string(),
        };
        let to_raw = |total| RawValue::from_string(serialize(total)).expect("a total is valid JSON");
        self.totals.iter().map(|(name, total)| (name.clone(), to_raw(total))).collect()
    }
}
