//! A job's `schedule`, in EventBridge's syntax.

use croner::Cron;
use croner::parser::{CronParser, Seconds, Year};
use jiff::tz::TimeZone;
use paceline_job::{DurationSpec, Job, Problem};

use crate::model::time::{MINUTE, Nanos, Timestamp, to_nanos};

pub(super) enum Schedule {
    Cron(Box<Cron>),
    Interval(Nanos),
}

impl Schedule {
    pub fn from_job(job: &Job) -> Result<Option<Self>, Problem> {
        let Some(text) = &job.settings.schedule else { return Ok(None) };
        if job.get_source().is_none() {
            return Err(job
                .create_problem(text.span(), "a scheduled job has no upload to read")
                .help("give it a [source]"));
        }
        let help =
            "write it like \"cron(0 2 * * ? *)\" (minute, hour, day, month, weekday, year; UTC) or \"rate(2 hours)\"";
        Self::parse(text.as_str())
            .map(Some)
            .ok_or_else(|| job.create_problem(text.span(), "this is not a schedule").help(help))
    }

    fn parse(text: &str) -> Option<Self> {
        match text.trim().strip_suffix(')')?.split_once('(')? {
            ("cron", fields) => {
                let parser =
                    CronParser::builder().seconds(Seconds::Required).year(Year::Required).alternative_weekdays(true);
                Some(Self::Cron(parser.sloppy_ranges(true).build().parse(&format!("0 {fields}")).ok()?.into()))
            }
            ("rate", interval) => {
                let interval = to_nanos(interval.parse::<DurationSpec>().ok()?.0);
                (interval >= MINUTE).then_some(Self::Interval(interval))
            }
            _ => None,
        }
    }

    /// The latest tick that is not after `now`.
    pub fn find_last_tick(&self, now: Timestamp) -> Option<Timestamp> {
        match self {
            Self::Interval(interval) => Some(now.round_down(*interval)),
            Self::Cron(cron) => {
                let minute = jiff::ZonedDateTime::new(now.round_down(MINUTE).to_jiff(), TimeZone::UTC);
                let tick = cron.find_previous_occurrence(&minute, true).ok()?;
                Some(Timestamp::from_unix_nanos(tick.timestamp().as_nanosecond() as i64))
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn ticks_match_eventbridge() {
        let saturday = "2027-01-02T18:07:30Z".parse::<jiff::Timestamp>().unwrap();
        let now = Timestamp::from_unix_nanos(saturday.as_nanosecond() as i64);
        for (schedule, expected) in [
            ("cron(0 2 * * ? *)", "2027-01-02T02:00:00Z"),
            ("cron(0/5 * * * ? *)", "2027-01-02T18:05:00Z"),
            ("cron(30 9 ? * 2 *)", "2026-12-28T09:30:00Z"),
            ("cron(0 8 ? * MON-FRI *)", "2027-01-01T08:00:00Z"),
            ("cron(0 0 L * ? *)", "2026-12-31T00:00:00Z"),
            ("rate(2 hours)", "2027-01-02T18:00:00Z"),
        ] {
            let tick = Schedule::parse(schedule).unwrap().find_last_tick(now).unwrap();
            assert_eq!(tick.to_jiff().to_string(), expected, "{schedule}");
        }
        for invalid in ["0 2 * * *", "cron(0 2 * * *)", "rate(5 seconds)"] {
            assert!(Schedule::parse(invalid).is_none(), "{invalid}");
        }
    }
}
