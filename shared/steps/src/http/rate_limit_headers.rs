//! Parses rate-limit response headers.

use std::time::Duration;

use http::header::{DATE, HeaderMap};
use jiff::{SignedDuration, Timestamp};
use paceline_engine::step::RemainingQuota;

#[derive(Debug, Default, Clone, Copy, PartialEq)]
pub struct RateLimitHeaders {
    pub retry_after: Option<Duration>,
    /// The most restrictive quota in the response.
    pub remaining: Option<RemainingQuota>,
}

/// One quota, accumulated from its headers.
#[derive(Default)]
struct Quota {
    name: String,
    remaining: Option<u64>,
    resets_in: Option<Duration>,
}

impl RateLimitHeaders {
    pub fn from_headers(headers: &HeaderMap) -> Self {
        let (mut limits, mut quotas) = (Self::default(), Vec::new());
        for (name, value) in headers {
            let (name, value) = (name.as_str(), || value.to_str().unwrap_or_default().trim());
            match name {
                "retry-after" => limits.retry_after = limits.retry_after.or(parse_delay(value(), headers)),
                "retry-after-ms" => limits.retry_after = parse_milliseconds(value()).or(limits.retry_after),
                "ratelimit" if value().contains(';') => quotas.extend(value().split(',').map(parse_quota_policy)),
                "ratelimit" => quotas.push(parse_quota_policy(value())),
                _ => {
                    if let Some(rest) = strip_rate_limit_prefix(name) {
                        record_quota_header(&mut quotas, rest, value(), headers);
                    }
                }
            }
        }
        let configured = quotas.iter().filter_map(|quota| {
            // A token quota bounds the request count only when it is exhausted.
            let requests = quota.remaining.filter(|remaining| *remaining == 0 || !quota.name.contains("tokens"))?;
            Some(RemainingQuota { request_count: requests, resets_in: quota.resets_in? })
        });
        limits.remaining = configured.min_by_key(|limit| (limit.request_count, std::cmp::Reverse(limit.resets_in)));
        limits
    }

    /// The delay before a throttled request may be resent, if the response specifies one.
    pub fn get_retry_delay(&self) -> Option<Duration> {
        self.retry_after.or(self.remaining.filter(|limit| limit.request_count == 0).map(|limit| limit.resets_in))
    }
}

fn strip_rate_limit_prefix(name: &str) -> Option<&str> {
    let prefixes = ["x-ratelimit-", "ratelimit-", "x-rate-limit-", "anthropic-ratelimit-", "x-hubspot-ratelimit-"];
    prefixes.iter().find_map(|prefix| name.strip_prefix(prefix))
}

/// Records a header such as `remaining`, `reset-tokens` or `requests-reset` in `quotas`.
fn record_quota_header(quotas: &mut Vec<Quota>, header: &str, value: &str, headers: &HeaderMap) {
    let (name, remaining, resets_in) = match header {
        "interval-milliseconds" => (String::new(), None, parse_milliseconds(value)),
        "secondly-remaining" => ("secondly".into(), parse_count(value), Some(Duration::from_secs(1))),
        _ if header.contains("remaining") => (header.replace("remaining", ""), parse_count(value), None),
        _ if header.contains("reset") => (header.replace("reset", ""), None, parse_delay(value, headers)),
        _ => return,
    };
    match quotas.iter_mut().find(|quota| quota.name == name) {
        Some(quota) => {
            (quota.remaining, quota.resets_in) = (remaining.or(quota.remaining), resets_in.or(quota.resets_in))
        }
        None => quotas.push(Quota { name, remaining, resets_in }),
    }
}

/// The IETF draft's `"name";r=50;t=30`, or its earlier `limit=100, remaining=50, reset=30`.
fn parse_quota_policy(text: &str) -> Quota {
    let mut quota = Quota { name: "policy".into(), ..Quota::default() };
    for (key, value) in text.split([';', ',']).filter_map(|parameter| parameter.trim().split_once('=')) {
        match key {
            "r" | "remaining" => quota.remaining = parse_count(value),
            "t" | "reset" => quota.resets_in = parse_count(value).map(|remaining| clamp_to_duration(remaining as f64)),
            _ => {}
        }
    }
    quota
}

fn parse_non_negative(text: &str) -> Option<f64> {
    text.parse().ok().filter(|number: &f64| number.is_finite() && *number >= 0.0)
}

fn parse_count(text: &str) -> Option<u64> {
    parse_non_negative(text).map(|number| number as u64)
}

fn parse_milliseconds(text: &str) -> Option<Duration> {
    parse_non_negative(text).map(|number| clamp_to_duration(number / 1e3))
}

fn clamp_to_duration(seconds: f64) -> Duration {
    const MAX_SECONDS: f64 = 31.0 * 86_400.0;
    Duration::from_secs_f64(seconds.clamp(0.0, MAX_SECONDS))
}

/// Reads seconds, a duration such as `6m0s`, a Unix time in seconds or milliseconds, or a date.
fn parse_delay(text: &str, headers: &HeaderMap) -> Option<Duration> {
    let timestamp = match parse_non_negative(text) {
        Some(number) if number < 1e9 => return Some(clamp_to_duration(number)),
        Some(number) => Timestamp::from_millisecond(if number < 1e12 { number * 1e3 } else { number } as i64).ok()?,
        None if let Ok(duration) = text.parse::<SignedDuration>() => {
            return Some(clamp_to_duration(duration.as_secs_f64()));
        }
        None => text.parse().ok().or_else(|| parse_http_date(text))?,
    };
    Some(clamp_to_duration(timestamp.duration_since(get_server_time(headers)).as_secs_f64()))
}

/// The local clock is more precise than `Date`, so it is used unless they differ by more than 2 s.
fn get_server_time(headers: &HeaderMap) -> Timestamp {
    let now = Timestamp::now();
    let configured = headers.get(DATE).and_then(|date| parse_http_date(date.to_str().ok()?));
    configured.filter(|configured| now.duration_since(*configured).abs() > SignedDuration::from_secs(2)).unwrap_or(now)
}

fn parse_http_date(text: &str) -> Option<Timestamp> {
    let parse_obsolete_format = || httpdate::parse_http_date(text).ok()?.try_into().ok();
    jiff::fmt::rfc2822::DateTimeParser::new().parse_timestamp(text).ok().or_else(parse_obsolete_format)
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Reads `name: value` lines from a server whose clock stands at Unix time 1,600,000,000.
    fn read(lines: &str) -> RateLimitHeaders {
        let lines = lines.lines().chain(["date: Sun, 13 Sep 2020 12:26:40 GMT"]);
        let header =
            |line: &str| line.split_once(": ").map(|(name, value)| (name.parse().unwrap(), value.parse().unwrap()));
        RateLimitHeaders::from_headers(&lines.filter_map(header).collect())
    }

    #[test]
    fn retry_after_parses_in_every_format() {
        for (value, millis) in [
            ("2", Some(2000)),
            ("0.25", Some(250)),
            ("Sun, 13 Sep 2020 12:26:47 GMT", Some(7000)),
            ("Sun, 13 Sep 2020 12:00:00 GMT", Some(0)),
            ("Sunday, 13-Sep-20 12:26:47 GMT", Some(7000)),
            ("Sun Sep 13 12:26:47 2020", Some(7000)),
            ("1e300", None),
            ("NaN", None),
            ("soon", None),
        ] {
            assert_eq!(
                read(&format!("retry-after: {value}")).retry_after,
                millis.map(Duration::from_millis),
                "{value}"
            );
        }
    }

    #[test]
    fn most_restrictive_quota_is_parsed_from_each_header_format() {
        for (lines, requests, millis) in [
            ("ratelimit: \"day\";r=900;t=5000, \"burst\";r=4;t=2", 4, 2000),
            ("ratelimit: limit=100, remaining=50, reset=5", 50, 5000),
            ("ratelimit-remaining: 3\nratelimit-reset: 9", 3, 9000),
            ("x-ratelimit-limit: 60\nx-ratelimit-remaining: 0\nx-ratelimit-reset: 1600000060", 0, 60_000),
            ("x-rate-limit-remaining: 1\nx-rate-limit-reset: 1600000000500", 1, 500),
            (
                "x-ratelimit-remaining-requests: 59\nx-ratelimit-reset-requests: 20ms\nx-ratelimit-remaining-tokens: 7\nx-ratelimit-reset-tokens: 1s",
                59,
                20,
            ),
            (
                "x-ratelimit-remaining-requests: 59\nx-ratelimit-reset-requests: 1s\nx-ratelimit-remaining-tokens: 0\nx-ratelimit-reset-tokens: 6m0.5s",
                0,
                360_500,
            ),
            (
                "anthropic-ratelimit-requests-remaining: 8\nanthropic-ratelimit-requests-reset: 2020-09-13T12:27:00Z",
                8,
                20_000,
            ),
            (
                "x-hubspot-ratelimit-remaining: 12\nx-hubspot-ratelimit-interval-milliseconds: 10000\nx-hubspot-ratelimit-daily-remaining: 5000",
                12,
                10_000,
            ),
        ] {
            let expected = RemainingQuota { request_count: requests, resets_in: Duration::from_millis(millis) };
            assert_eq!(read(lines).remaining, Some(expected), "{lines}");
        }
        assert_eq!(read("x-ratelimit-remaining: 5\nserver: nginx"), RateLimitHeaders::default());
    }
}
