//! The events that a function accepts.

use std::collections::BTreeMap;

use serde::Deserialize;
use serde_json::Value;

#[derive(Debug, PartialEq)]
pub enum Event {
    Messages(Vec<Record>),
    Task(ScheduledTask),
    Start(StartEvent),
}

/// A message from the function's queue.
#[derive(Debug, PartialEq, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Record {
    pub message_id: String,
    pub body: String,
    #[serde(default)]
    attributes: Value,
}

/// The tasks that the template's schedules invoke.
#[derive(Debug, PartialEq, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum ScheduledTask {
    #[serde(rename = "sweep")]
    RunWatchdog,
    #[serde(rename = "drop_abandoned_parts")]
    AbortAbandonedUploads,
}

/// A direct invocation of intake.
#[derive(Debug, PartialEq, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct StartEvent {
    pub job: String,
    /// `s3://BUCKET/KEY`. Without it, the job reads its `[source]`.
    pub input: Option<String>,
    #[serde(default)]
    vars: BTreeMap<String, Value>,
    /// Invocations of one job with the same id start one run.
    pub id: Option<String>,
}

impl Event {
    pub fn parse(mut payload: Value) -> Result<Event, String> {
        let parsed = if let Some(records) = payload.get_mut("Records") {
            serde_json::from_value(records.take()).map(Event::Messages)
        } else if let Some(task) = payload.get_mut("task") {
            serde_json::from_value(task.take()).map(Event::Task)
        } else {
            serde_json::from_value(payload).map(Event::Start)
        };
        let example = r#"{"job": "NAME", "input": "s3://BUCKET/KEY", "vars": {"K": "V"}}"#;
        parsed.map_err(|error| format!("this event is not understood: {error}; to start a run, send intake {example}"))
    }
}

impl Record {
    /// Counts this message's deliveries from 1. A higher number follows a crash, a timeout or a failure.
    pub fn get_receive_count(&self) -> u64 {
        self.attributes["ApproximateReceiveCount"].as_str().and_then(|count| count.parse().ok()).unwrap_or(1)
    }
}

impl StartEvent {
    /// As `--var` would give them.
    pub fn format_vars(&self) -> Vec<(String, String)> {
        let text = |value: &Value| value.as_str().map_or_else(|| value.to_string(), String::from);
        self.vars.iter().map(|(name, value)| (name.clone(), text(value))).collect()
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn vars_of_any_type_become_text() {
        let Ok(Event::Start(start)) = Event::parse(json!({ "job": "a", "vars": { "n": 7, "zip": "00731" } })) else {
            panic!("this starts a run");
        };
        assert_eq!(start.format_vars(), [("n".into(), "7".into()), ("zip".into(), "00731".into())]);
    }

    #[test]
    fn a_misspelt_key_is_named() {
        let error = Event::parse(json!({ "job": "a", "inptu": "s3://b/k" })).unwrap_err();
        assert!(error.contains("`inptu`") && error.contains("s3://BUCKET/KEY"), "{error}");
    }
}
