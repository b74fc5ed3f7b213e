//! The settings of a job file. Their comments become the JSON Schema's descriptions.

use std::num::{NonZeroU16, NonZeroU32, NonZeroU64};
use std::time::Duration;

use indexmap::IndexMap;
use schemars::JsonSchema;
use serde::Deserialize;
use serde::de::{self, Deserializer, IntoDeserializer};

use crate::{DurationSpec, Rate, Size, Text};

/// What applies to the whole job.
#[derive(Debug, Clone, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields, default)]
pub struct Settings {
    /// The job's name. Defaults to the file's stem.
    pub name: Option<Text>,
    /// A column, or a template, that names a row. Rows that share a key run one at a time, in input order.
    pub key: Option<Text>,
    /// The most requests in flight in each lane. By default it follows the rate, and is 16 if there is none.
    pub concurrency: Option<NonZeroU16>,
    /// Parallel chains over disjoint rows. They share the rate limits.
    pub lanes: NonZeroU16,
    /// Whether the run goes on after a row fails.
    pub on_error: RunOnError,
    /// Halt once more rows than this have failed: a count, or a share of the input such as "5%".
    pub max_failures: Option<Failures>,
    /// Halt after this many consecutive rows are rejected at one step. 0 never halts.
    pub max_streak: u32,
    /// How long one continuous outage may last before the run halts.
    pub outage_timeout: DurationSpec,
    /// Halt once LLM steps have used this many tokens.
    pub max_tokens_total: Option<NonZeroU64>,
    /// Start a new run on the same input once the last one has finished.
    pub repeat: bool,
    /// Send only what is new, failed or changed since the job's earlier runs, as --incremental does.
    pub incremental: bool,
    /// On AWS, start a run at each tick of "cron(...)" or "rate(...)". Needs a [source].
    pub schedule: Option<Text>,
    /// Keep each key's last successful outputs between runs, as `previous`.
    pub remember: bool,
    /// Defaults for --var NAME=VALUE.
    #[schemars(with = "IndexMap<String, serde_json::Value>")]
    pub vars: IndexMap<String, toml::Value>,
    pub chunk: Chunk,
    pub input: Input,
    /// Extra columns for results.csv: a name and an expression each.
    pub columns: IndexMap<String, Text>,
    /// Sums and counts over the rows that ended ok, shown in the summary.
    pub totals: IndexMap<String, Total>,
}

/// The requests in flight if neither `concurrency` nor a rate is known.
pub const DEFAULT_CONCURRENCY: usize = 16;

impl Default for Settings {
    fn default() -> Self {
        Self {
            name: None,
            key: None,
            concurrency: None,
            lanes: NonZeroU16::MIN,
            on_error: RunOnError::Continue,
            max_failures: None,
            max_streak: 20,
            outage_timeout: DurationSpec(Duration::from_hours(1)),
            max_tokens_total: None,
            repeat: false,
            incremental: false,
            schedule: None,
            remember: false,
            vars: IndexMap::new(),
            chunk: Chunk::default(),
            input: Input::default(),
            columns: IndexMap::new(),
            totals: IndexMap::new(),
        }
    }
}

#[derive(Debug, Clone, Copy, PartialEq, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum RunOnError {
    Continue,
    Stop,
}

#[derive(Debug, Clone, Copy, Deserialize, JsonSchema)]
#[serde(untagged, expecting = "expected a count such as 50, or a share such as \"5%\"")]
pub enum Failures {
    Count(u64),
    Share(Percent),
}

#[derive(Debug, Clone, Copy, Deserialize, JsonSchema)]
#[serde(try_from = "String")]
pub struct Percent(f64);

impl TryFrom<String> for Percent {
    type Error = &'static str;

    fn try_from(text: String) -> Result<Self, Self::Error> {
        let number = text.trim().strip_suffix('%').and_then(|number| number.trim().parse().ok());
        number.filter(|share| (0.0..=100.0).contains(share)).map(Percent).ok_or("not a percentage")
    }
}

impl Failures {
    pub fn get_max_count(self, rows: u64) -> u64 {
        match self {
            Failures::Count(count) => count,
            Failures::Share(Percent(share)) => (rows as f64 * share / 100.0) as u64,
        }
    }
}

/// An invocation starts no more work after whichever of `size` and `time` comes first.
#[derive(Debug, Clone, Copy, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields, default)]
pub struct Chunk {
    /// Rows in a chunk. By default only `time` ends one.
    pub size: Option<NonZeroU64>,
    /// Longer chunks cost less; shorter ones recover sooner from a crash on AWS.
    pub time: DurationSpec,
    /// A wait between chunks.
    pub pause: DurationSpec,
}

impl Default for Chunk {
    fn default() -> Self {
        Self { size: None, time: DurationSpec(Duration::from_secs(45)), pause: DurationSpec::default() }
    }
}

/// How to read a file that does not explain itself.
#[derive(Debug, Clone, Default, PartialEq, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields, default)]
pub struct Input {
    /// csv, tsv, jsonl, json, excel or parquet. Defaults to what the file's name says.
    pub format: Option<String>,
    /// The character between cells.
    pub delimiter: Option<char>,
    /// How a quote is written inside a cell in quotes.
    pub quoting: Quoting,
    /// The text encoding, such as "windows-1252", of a file that is not UTF-8 and has no byte order mark.
    pub encoding: Option<String>,
    /// The line that holds the column names, counting from 1. 0 means there is none.
    pub header_row: Option<u64>,
    /// The sheet of a workbook.
    pub sheet: Option<String>,
    /// Where the array of rows is in a JSON document, such as "data.items".
    pub path: Option<String>,
    /// What to do about a row that does not fit the table, such as one with more cells than the header.
    pub bad_rows: BadRows,
    /// What to do about a row that starts with a word such as "Total". By default it is a bad row.
    pub total_rows: Option<SkipOrKeep>,
    /// What to do about a row of a results.csv that ended ok or in doubt. By default the file is refused.
    pub sent_rows: Option<SkipOrKeep>,
    /// What to do about notes below the table, after a blank row. By default they are bad rows.
    pub footer_rows: Option<SkipOrKeep>,
    /// What to do about a workbook's hidden or filtered rows. By default the file is refused.
    pub hidden_rows: Option<SkipOrKeep>,
    /// What to do about a cell that a spreadsheet has damaged, such as #N/A or 4.47701E+11.
    pub error_cells: ErrorCells,
}

#[derive(Debug, Clone, Copy, PartialEq, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum SkipOrKeep {
    /// Leave it out.
    Skip,
    /// Run it like any other.
    Keep,
}

#[derive(Debug, Clone, Copy, Default, PartialEq, serde::Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum Quoting {
    /// Twice, as spreadsheets write it.
    #[default]
    Doubled,
    /// After a backslash, as MySQL and Spark write it.
    Backslash,
    /// Cells are never in quotes, so a quote is text like any other.
    None,
}

#[derive(Debug, Clone, Copy, Default, PartialEq, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum BadRows {
    /// Refuse the file.
    #[default]
    Refuse,
    /// Fail that row and run the rest.
    Fail,
}

#[derive(Debug, Clone, Copy, Default, PartialEq, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum ErrorCells {
    /// Fail the row when a step reads the cell.
    #[default]
    Fail,
    /// Read it as text.
    Keep,
}

#[derive(Debug, Clone, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum Total {
    /// Adds up an expression.
    Sum(Text),
    /// Counts the rows for which an expression is true.
    Count(Text),
    /// Counts the rows for each value of an expression.
    CountBy(Text),
}

/// What every step takes, whatever its type.
#[derive(Debug, Clone, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Step {
    #[serde(rename = "type")]
    pub kind: Text,
    /// How later steps and the results refer to this one.
    pub name: Option<Text>,
    /// An expression. The step is passed over when it is false.
    pub when: Option<Text>,
    /// An expression for a list. The step runs once for each element, as `item`.
    pub for_each: Option<Text>,
    /// Whether a request in doubt may be sent again.
    pub idempotent: Option<bool>,
    /// How long the API remembers an Idempotency-Key. An older doubt is held, not resent.
    pub key_lifetime: Option<DurationSpec>,
    /// The limits from the API's docs.
    #[serde(default)]
    pub rate: OneOrMany<Rate>,
    /// How many requests may be sent at once, as long as no window of `rate` is exceeded.
    pub burst: Option<NonZeroU32>,
    /// Steps, runs and jobs in one group share their limits. Defaults to the host and port. A template gives each value its own group.
    pub rate_group: Option<Text>,
    /// An expression for what a request uses of a weighted limit.
    pub cost: Option<Text>,
    /// The most requests of this step in flight in each lane.
    pub concurrency: Option<NonZeroU16>,
    #[serde(default)]
    pub retry: Retry,
    /// How long one request may take.
    pub timeout: Option<DurationSpec>,
    /// What a failure of this step leads to.
    #[serde(default)]
    pub on_error: StepOnError,
    /// Many rows in one request.
    pub batch: Option<Batch>,
    /// For a progress step: a number of chunks, or a duration.
    pub every: Option<Every>,
    /// For a done step: run again after `paceline retry`.
    #[serde(default)]
    pub rerun: bool,
    /// A request that looks up whether a request in doubt had its effect.
    pub reconcile: Option<Reconcile>,
}

impl Step {
    pub(crate) const KEYS: [&str; 18] = [
        "type",
        "name",
        "when",
        "for_each",
        "idempotent",
        "key_lifetime",
        "rate",
        "burst",
        "rate_group",
        "cost",
        "concurrency",
        "retry",
        "timeout",
        "on_error",
        "batch",
        "every",
        "rerun",
        "reconcile",
    ];
}

/// Its other keys are those of an `http` step.
#[derive(Debug, Clone, Deserialize, JsonSchema)]
pub struct Reconcile {
    /// An expression on `reply` that is true if the request in doubt had its effect.
    pub applied_if: Text,
    /// How long after a doubt arises the lookup is sent. Defaults to 2 minutes, or the step's timeout if that is longer.
    pub delay: Option<DurationSpec>,
    /// The lookups' own limits. By default those of an `http` step count against its rate.
    #[serde(default)]
    pub rate: OneOrMany<Rate>,
    pub rate_group: Option<Text>,
    #[serde(default)]
    pub retry: Retry,
    pub timeout: Option<DurationSpec>,
}

impl Reconcile {
    pub(crate) const KEYS: [&str; 6] = ["applied_if", "delay", "rate", "rate_group", "retry", "timeout"];
}

#[derive(Debug, Clone, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields, default)]
pub struct Retry {
    /// Tries in all, the first included. Throttled tries do not count.
    pub attempts: NonZeroU32,
    /// The wait after the first failure. It doubles with each further one.
    pub backoff: DurationSpec,
    /// The HTTP statuses to retry, in place of the usual ones.
    pub on: Option<Vec<u16>>,
}

impl Default for Retry {
    fn default() -> Self {
        Self {
            attempts: NonZeroU32::new(5).expect("5 is not 0"),
            backoff: DurationSpec(Duration::from_millis(500)),
            on: None,
        }
    }
}

#[derive(Debug, Clone, Copy, Default, PartialEq, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum StepOnError {
    /// Go on to the next step.
    Continue,
    /// Fail the row.
    #[default]
    Fail,
    /// Fail the row and halt the run.
    Stop,
}

#[derive(Debug, Clone, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Batch {
    /// The most rows in a request.
    pub size: NonZeroU16,
    /// The most that their bodies may add up to.
    pub bytes: Option<Size>,
    /// The request's JSON body, in which `batch` is the list of the rows' bodies. Defaults to that list.
    pub json: Option<crate::SpannedValue>,
    /// An expression for the list in `reply` that has an entry for each row that landed.
    pub results: Option<Text>,
    /// An expression for the list in `reply` that has an entry for each row that failed.
    pub errors: Option<Text>,
    /// An expression for a row's id, which may use its `index` in the batch. Without it, results are matched by position.
    pub id: Option<Text>,
    /// An expression for the id in an `entry` of `results` or `errors`.
    pub entry_id: Option<Text>,
    /// Whether the API applies no row of a batch that it rejects, which makes it safe to bisect a rejected POST or PATCH.
    pub atomic: Option<bool>,
}

#[derive(Debug, Clone, Copy, Deserialize, JsonSchema)]
#[serde(untagged, expecting = "expected a number of chunks such as 10, or a duration such as \"5min\"")]
pub enum Every {
    Chunks(NonZeroU32),
    Time(DurationSpec),
}

/// A value, or a list of them.
#[derive(Debug, Clone)]
pub struct OneOrMany<T>(pub Vec<T>);

impl<T> Default for OneOrMany<T> {
    fn default() -> Self {
        Self(Vec::new())
    }
}

impl<T: JsonSchema> JsonSchema for OneOrMany<T> {
    fn schema_name() -> std::borrow::Cow<'static, str> {
        format!("OneOrMany{}", T::schema_name()).into()
    }

    fn json_schema(generator: &mut schemars::SchemaGenerator) -> schemars::Schema {
        schemars::json_schema!({ "anyOf": [generator.subschema_for::<T>(), generator.subschema_for::<Vec<T>>()] })
    }
}

// Implemented manually, because an untagged enum discards an element's error message.
impl<'de, T: Deserialize<'de>> Deserialize<'de> for OneOrMany<T> {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        struct Visitor<T>(std::marker::PhantomData<T>);

        impl<'de, T: Deserialize<'de>> de::Visitor<'de> for Visitor<T> {
            type Value = Vec<T>;

            fn expecting(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
                f.write_str("a string, or a list of strings")
            }

            fn visit_str<E: de::Error>(self, text: &str) -> Result<Vec<T>, E> {
                Ok(vec![T::deserialize(text.into_deserializer())?])
            }

            fn visit_seq<A: de::SeqAccess<'de>>(self, list: A) -> Result<Vec<T>, A::Error> {
                Vec::deserialize(de::value::SeqAccessDeserializer::new(list))
            }
        }

        deserializer.deserialize_any(Visitor(std::marker::PhantomData)).map(OneOrMany)
    }
}
