//! `report.html`: one self-contained page, whose size does not depend on the number of rows.

use std::time::Duration;

use minijinja::{Environment, context};
use paceline_job::{Rate, format_duration, json};
use serde::Serialize;

use crate::model::time::{MILLISECOND, MINUTE, SECOND, to_duration, to_nanos};
use crate::model::{ResultAggregates, RunMetrics, Summary, TimeBucket};

const CHART_WIDTH: f64 = 720.0;
const CHART_HEIGHT: f64 = 150.0;
const LATENCY_QUANTILES: [(&str, f64); 4] = [("Median", 0.5), ("90%", 0.9), ("99%", 0.99), ("Slowest", 1.0)];

#[derive(Serialize)]
struct Bar {
    x: f64,
    height: f64,
    throttled: bool,
    restarted: bool,
    title: String,
}

fn to_template_value(data: &impl Serialize) -> minijinja::Value {
    json::read_value(&serde_json::to_vec(data).expect("report data serializes").into())
}

fn format_throughput(per_second: f64) -> String {
    match per_second {
        10.0.. => format!("{per_second:.0}/s"),
        1.0.. => format!("{per_second:.1}/s"),
        _ => format!("{:.1}/min", per_second * 60.0),
    }
}

pub(crate) fn render_report(
    summary: &Summary,
    aggregates: &ResultAggregates,
    metrics: &RunMetrics,
    rates: &[Rate],
) -> String {
    let get_per_second = |rate: &Rate| rate.amount as f64 / rate.window.as_secs_f64();
    let paced_rates = rates.iter().filter(|rate| rate.unit.is_none() && to_nanos(rate.window) <= MINUTE);
    let limit = paced_rates.min_by(|a, b| get_per_second(a).total_cmp(&get_per_second(b)));
    let metrics = metrics.downsample_buckets(limit.map_or(0, |rate| to_nanos(rate.window) / rate.amount as i64));
    let bucket_seconds = metrics.get_bucket_width() as f64 / SECOND as f64;
    let bar_width = CHART_WIDTH / metrics.buckets.len().max(1) as f64;
    let get_throughput = |bucket: &TimeBucket| bucket.request_count as f64 / bucket_seconds;
    let peak = metrics.buckets.iter().map(get_throughput).fold(0.0, f64::max);
    let axis_max = peak.max(limit.map_or(0.0, get_per_second)).max(1e-9) * 1.1;
    let format_offset =
        |bucket_index: usize| format_duration(to_duration(bucket_index as i64 * metrics.get_bucket_width()));
    let build_bar = |(index, bucket): (usize, &TimeBucket)| Bar {
        x: index as f64 * bar_width,
        height: (get_throughput(bucket) / axis_max * CHART_HEIGHT).round(),
        throttled: bucket.throttled_count > 0,
        restarted: bucket.restart_count > 0,
        title: format!(
            "{}: {} requests, {} throttled",
            format_offset(index),
            bucket.request_count,
            bucket.throttled_count
        ),
    };
    let latencies = LATENCY_QUANTILES.into_iter().filter_map(|(name, quantile)| {
        Some((name, format_duration(to_duration(metrics.get_latency_quantile(quantile)?.max(MILLISECOND)))))
    });
    let limit_line =
        limit.map(|rate| (rate.to_string(), (CHART_HEIGHT * (1.0 - get_per_second(rate) / axis_max)).round()));
    let mut errors: Vec<_> = aggregates.errors.iter().collect();
    errors.sort_by_key(|(_, group)| std::cmp::Reverse(group.count));
    // A bottleneck that was seen only once may be chance.
    let bottlenecks = metrics.bottlenecks.iter().filter(|(_, duration)| **duration > SECOND);
    let bottlenecks = bottlenecks.map(|(description, duration)| (description, format_duration(to_duration(*duration))));
    let variables = context! {
        bottlenecks => to_template_value(&bottlenecks.collect::<Vec<_>>()),
        summary => to_template_value(summary),
        has_failures => summary.has_failures_or_doubts(),
        duration => format_duration(Duration::from_secs_f64(summary.seconds)),
        bars => to_template_value(&metrics.buckets.iter().enumerate().map(build_bar).collect::<Vec<_>>()),
        bar_width => bar_width,
        chart_duration => format_offset(metrics.buckets.len()),
        // A bucket is not aligned with the limit's window, so its count could overstate the peak.
        average => format_throughput(summary.requests as f64 / summary.seconds.max(0.001)),
        limit => to_template_value(&limit_line),
        latencies => to_template_value(&latencies.collect::<Vec<_>>()),
        errors => to_template_value(&errors),
    };
    // The name's extension enables HTML escaping.
    Environment::new()
        .render_named_str("report.html", include_str!("report.html"), variables)
        .expect("the report's template matches its variables")
}
