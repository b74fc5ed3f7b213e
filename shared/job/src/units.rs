//! Parses the durations, sizes and rates of a job file.

use std::fmt;
use std::str::FromStr;
use std::time::Duration;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

/// A duration such as "500ms", "45s" or "2h".
#[derive(Debug, Clone, Copy, Default, PartialEq, Deserialize, JsonSchema)]
#[serde(try_from = "String")]
pub struct DurationSpec(pub Duration);

/// A size such as "512KB" or "1MB".
#[derive(Debug, Clone, Copy, PartialEq, Deserialize, JsonSchema)]
#[serde(try_from = "String")]
pub struct Size(pub usize);

/// A limit such as "5/s", "100/10s", "250/day" or "30000 tokens/min".
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(try_from = "String", into = "String")]
pub struct Rate {
    pub amount: u64,
    /// What the step's `cost` counts, if this limit is not on requests.
    pub unit: Option<String>,
    pub window: Duration,
}

fn split_number_and_unit(text: &str) -> (&str, String) {
    let text = text.trim();
    let end = text.find(|c: char| !c.is_ascii_digit() && !".,_".contains(c)).unwrap_or(text.len());
    (&text[..end], text[end..].trim().to_lowercase())
}

fn get_unit_seconds(unit: &str) -> Option<f64> {
    Some(match unit {
        "ms" => 0.001,
        "s" | "sec" | "secs" | "second" | "seconds" => 1.0,
        "m" | "min" | "mins" | "minute" | "minutes" => 60.0,
        "h" | "hr" | "hour" | "hours" => 3_600.0,
        "d" | "day" | "days" => 86_400.0,
        "w" | "week" | "weeks" => 7.0 * 86_400.0,
        "month" | "months" => 31.0 * 86_400.0,
        _ => return None,
    })
}

fn parse_duration(number: &str, unit: &str) -> Option<Duration> {
    const TEN_YEARS: f64 = 3.2e8;
    let seconds = number.parse::<f64>().ok()? * get_unit_seconds(unit)?;
    (seconds <= TEN_YEARS).then(|| Duration::from_secs_f64(seconds))
}

impl FromStr for DurationSpec {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let (number, unit) = split_number_and_unit(text);
        parse_duration(number, &unit)
            .map(DurationSpec)
            .ok_or_else(|| format!("`{text}` is not a duration; write it like \"500ms\", \"45s\", \"10min\" or \"2h\""))
    }
}

impl FromStr for Size {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let (number, unit) = split_number_and_unit(text);
        let scale = match unit.as_str() {
            "b" => Some(1.0),
            "kb" => Some(1e3),
            "mb" => Some(1e6),
            "kib" => Some(1024.0),
            "mib" => Some(1024.0 * 1024.0),
            _ => None,
        };
        match (number.parse::<f64>(), scale) {
            (Ok(number), Some(scale)) => Ok(Size((number * scale) as usize)),
            _ => Err(format!("`{text}` is not a size; write it like \"512KB\" or \"1MB\"")),
        }
    }
}

impl FromStr for Rate {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let format_error = || format!("`{text}` is not a rate; write it like \"5/s\", \"100/10s\" or \"250/day\"");
        let (amount, window) = text.split_once('/').ok_or_else(format_error)?;
        let (amount, unit) = split_number_and_unit(amount);
        let grouped = amount.split(',').skip(1).all(|group| group.len() == 3);
        let amount: u64 = amount.replace([',', '_'], "").parse().ok().filter(|_| grouped).ok_or_else(format_error)?;
        let (count, period) = split_number_and_unit(window);
        let window = parse_duration(if count.is_empty() { "1" } else { count }, &period).ok_or_else(format_error)?;
        if amount == 0 || window < Duration::from_millis(1) {
            return Err(format!("a rate of `{text}` would never send anything; both sides must be above 0"));
        }
        let counts_requests = ["", "req", "request", "requests", "calls"].contains(&unit.as_str());
        Ok(Rate { amount, unit: (!counts_requests).then_some(unit), window })
    }
}

macro_rules! from_string {
    ($($name:ty),*) => {$(
        impl TryFrom<String> for $name {
            type Error = String;

            fn try_from(text: String) -> Result<Self, String> {
                text.parse()
            }
        }
    )*};
}
from_string!(DurationSpec, Size, Rate);

impl fmt::Display for Rate {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let millis = self.window.as_millis();
        let units = [(86_400_000, "day"), (3_600_000, "h"), (60_000, "min"), (1_000, "s")];
        let (length, name) = units.into_iter().find(|(length, _)| millis.is_multiple_of(*length)).unwrap_or((1, "ms"));
        let unit = self.unit.as_ref().map(|unit| format!(" {unit}")).unwrap_or_default();
        match millis / length {
            1 => write!(f, "{}{unit}/{name}", self.amount),
            count => write!(f, "{}{unit}/{count}{name}", self.amount),
        }
    }
}

impl From<Rate> for String {
    fn from(rate: Rate) -> String {
        rate.to_string()
    }
}

/// Formats `duration` in its two largest units.
pub fn format_duration(duration: Duration) -> String {
    match duration.as_secs() {
        0 => format!("{}ms", duration.as_millis()),
        1..10 if duration.subsec_millis() >= 100 => format!("{:.1}s", duration.as_secs_f64()),
        s @ ..60 => format!("{s}s"),
        s @ ..3_600 => format!("{}m {}s", s / 60, s % 60),
        s @ ..86_400 => format!("{}h {}m", s / 3_600, s % 3_600 / 60),
        s => format!("{}d {}h", s / 86_400, s % 86_400 / 3_600),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn rates_parse_in_common_notations() {
        for (text, expected) in [
            ("5/s", "5/s"),
            ("100 / 10 seconds", "100/10s"),
            ("250,000 requests/Day", "250000/day"),
            ("30000 tokens/min", "30000 tokens/min"),
            ("1/1.5s", "1/1500ms"),
        ] {
            assert_eq!(text.parse::<Rate>().unwrap().to_string(), expected);
        }
        for text in ["0/s", "5", "5/0s", "1,5/s", "0.5/s", "5/fortnight", "-1/s"] {
            assert!(text.parse::<Rate>().is_err(), "{text}");
        }
    }
}
