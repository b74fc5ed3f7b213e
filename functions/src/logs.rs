//! Logs as one flat JSON object a line. Fields named `metric.X` become CloudWatch metrics, by the embedded format.

use std::io::Write;

use serde_json::{Map, Value, json};
use tracing::field::{Field, Visit};
use tracing::{Event, Subscriber, span};
use tracing_subscriber::filter::Targets;
use tracing_subscriber::layer::{Context, Layer, SubscriberExt};
use tracing_subscriber::registry::LookupSpan;
use tracing_subscriber::util::SubscriberInitExt;

/// The template's alarms name this and the `Stack` dimension.
const NAMESPACE: &str = "Paceline";
const METRIC: &str = "metric.";

/// The filter is fixed: the alarms need these lines, and the SDK's lower levels would show secrets.
pub fn install_subscriber(stack: &str) -> Result<(), crate::Error> {
    let filter: Targets = "info,aws=warn".parse()?;
    let write = |line: Value| drop(std::io::stdout().write_all(format!("{line}\n").as_bytes()));
    Ok(tracing_subscriber::registry().with(filter).with(JsonLines { stack: stack.to_owned(), write }).try_init()?)
}

struct JsonLines<W> {
    stack: String,
    write: W,
}

#[derive(Default)]
struct Fields(Map<String, Value>);

impl<S, W> Layer<S> for JsonLines<W>
where
    S: Subscriber + for<'a> LookupSpan<'a>,
    W: Fn(Value) + 'static,
{
    fn on_new_span(&self, attributes: &span::Attributes<'_>, id: &span::Id, context: Context<'_, S>) {
        let mut fields = Fields::default();
        attributes.record(&mut fields);
        if let Some(span) = context.span(id) {
            span.extensions_mut().insert(fields);
        }
    }

    fn on_record(&self, id: &span::Id, values: &span::Record<'_>, context: Context<'_, S>) {
        if let Some(span) = context.span(id)
            && let Some(fields) = span.extensions_mut().get_mut::<Fields>()
        {
            values.record(fields);
        }
    }

    fn on_event(&self, event: &Event<'_>, context: Context<'_, S>) {
        let now = jiff::Timestamp::now();
        let mut fields = Fields::default();
        fields.0.insert("timestamp".into(), format!("{now:.3}").into());
        fields.0.insert("level".into(), event.metadata().level().as_str().into());
        for span in context.event_scope(event).into_iter().flat_map(|scope| scope.from_root()) {
            fields.0.extend(span.extensions().get::<Fields>().map(|fields| fields.0.clone()).unwrap_or_default());
        }
        event.record(&mut fields);

        let mut line = Value::Object(fields.0);
        let metrics = event.fields().filter_map(|field| field.name().strip_prefix(METRIC));
        let metrics: Vec<Value> = metrics.map(|name| json!({ "Name": name, "Unit": "Count" })).collect();
        if !metrics.is_empty() {
            let directive = json!({ "Namespace": NAMESPACE, "Dimensions": [["Stack"]], "Metrics": metrics });
            line["Stack"] = json!(self.stack);
            line["_aws"] = json!({ "Timestamp": now.as_millisecond(), "CloudWatchMetrics": [directive] });
        }
        (self.write)(line);
    }
}

impl Fields {
    fn insert_field(&mut self, field: &Field, value: impl Into<Value>) {
        self.0.insert(field.name().trim_start_matches(METRIC).into(), value.into());
    }
}

impl Visit for Fields {
    fn record_debug(&mut self, field: &Field, value: &dyn std::fmt::Debug) {
        self.insert_field(field, format!("{value:?}"));
    }

    fn record_str(&mut self, field: &Field, value: &str) {
        self.insert_field(field, value);
    }

    fn record_i64(&mut self, field: &Field, value: i64) {
        self.insert_field(field, value);
    }

    fn record_u64(&mut self, field: &Field, value: u64) {
        self.insert_field(field, value);
    }

    fn record_f64(&mut self, field: &Field, value: f64) {
        self.insert_field(field, value);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn lines_carry_their_spans_fields_and_declare_their_metrics() {
        let (sender, lines) = std::sync::mpsc::channel();
        let layer = JsonLines { stack: "demo".into(), write: move |line| sender.send(line).unwrap() };
        tracing::subscriber::with_default(tracing_subscriber::registry().with(layer), || {
            let span = tracing::info_span!("invocation", run = "r1", chunk = tracing::field::Empty).entered();
            span.record("chunk", 3);
            tracing::warn!(row = 7, "failed");
            tracing::info!(metric.RowsOk = 5, "chunk recorded");
        });
        let (plain, metric): (Value, Value) = (lines.recv().unwrap(), lines.recv().unwrap());
        assert_eq!(json!([plain["run"], plain["chunk"], plain["row"], plain["_aws"]]), json!(["r1", 3, 7, null]));
        assert_eq!(json!([metric["Stack"], metric["RowsOk"]]), json!(["demo", 5]));
        assert!(metric["_aws"]["Timestamp"].is_i64());
        let metrics = json!([{ "Name": "RowsOk", "Unit": "Count" }]);
        let directive = json!({ "Namespace": "Paceline", "Dimensions": [["Stack"]], "Metrics": metrics });
        assert_eq!(metric["_aws"]["CloudWatchMetrics"], json!([directive]));
    }
}
