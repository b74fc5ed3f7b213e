//! The meaning of an SMTP error reply.

use paceline_engine::step::{Attempt, Cause, Failure, Outcome};

use crate::net::create_row_failure;

/// What the server was replying to.
#[derive(Clone, Copy)]
pub enum Phase<'a> {
    /// The connection or the login.
    Setup,
    Recipient(&'a Attempt),
    /// The sender or the content.
    Message(&'a Attempt),
}

pub fn classify_reply(code: u16, text: &str, phase: Phase<'_>) -> Outcome {
    let (kind, message) = (format!("SMTP {code}"), format!("SMTP {code}: {text}"));
    let lowercase = text.to_lowercase();
    let mentions = |phrases: &[&str]| phrases.iter().any(|phrase| lowercase.contains(phrase));
    // Enhanced codes X.1.X and X.2.X concern an address or a mailbox, such as one that is over its own quota.
    let enhanced_code: Vec<&str> = text.split_whitespace().next().unwrap_or_default().split('.').collect();
    let concerns_one_address = matches!(enhanced_code[..], [_, "1" | "2", _]);
    let is_quota = enhanced_code == ["5", "4", "5"] || mentions(&QUOTA_PHRASES);
    let is_throttle = mentions(&THROTTLE_PHRASES) || matches!((code, phase), (450 | 454, Phase::Message(_)));
    Outcome::Failed(match (code, phase) {
        _ if is_quota && (!concerns_one_address || mentions(&["submissionquota"])) => Failure::new(
            Cause::Denied,
            kind,
            format!("the sending quota is used up; resume once it has reset: {message}"),
        ),
        (..500, _)
            if is_throttle && !concerns_one_address && !mentions(&["too many recipients", "too many errors"]) =>
        {
            return Outcome::Throttled(None);
        }
        (..500, Phase::Setup) => Failure::new(Cause::Unreachable, kind, message),
        (..500, _) => {
            let is_service_error = !concerns_one_address && (code == 421 || matches!(phase, Phase::Message(_)));
            Failure { is_service_error, ..Failure::new(Cause::Unavailable, kind, message) }
        }
        (530 | 534 | 535 | 538, _) | (_, Phase::Setup) => Failure::new(Cause::Denied, kind, message),
        (_, Phase::Recipient(attempt) | Phase::Message(attempt)) => create_row_failure(attempt, kind, message),
    })
}

const QUOTA_PHRASES: [&str; 6] =
    ["sending quota", "sending limit", "daily message quota", "daily limit", "relay limit", "submissionquota"];
const THROTTLE_PHRASES: [&str; 9] = [
    "throttl",
    "rate limit",
    "ratelimit",
    "rate exceeded",
    "too many",
    "too much mail",
    "too fast",
    "too quickly",
    "server busy",
];

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn replies_about_the_sender_affect_every_row() {
        let attempt = Attempt { key: String::new(), is_resend: false };
        let (recipient, message) = (Phase::Recipient(&attempt), Phase::Message(&attempt));
        // `None` is a throttle.
        for (code, text, phase, expected) in [
            (550, "5.4.5 Daily user sending limit exceeded", message, Some(Cause::Denied)),
            (550, "5.4.5 No more today", recipient, Some(Cause::Denied)),
            (454, "Throttling failure: Daily message quota exceeded", message, Some(Cause::Denied)),
            (554, "5.2.0 STOREDRV.Submission.Exception:SubmissionQuotaExceededException", message, Some(Cause::Denied)),
            (454, "Throttling failure: Maximum sending rate exceeded", message, None),
            (450, "4.7.1 Error: too much mail from 192.0.2.1", recipient, None),
            (450, "Try later", message, None),
            (421, "4.7.0 Too many connections", Phase::Setup, None),
            (450, "4.2.1 The user is receiving mail too quickly", recipient, Some(Cause::Unavailable)),
            (450, "4.1.2 Domain not found", recipient, Some(Cause::Unavailable)),
            (452, "4.5.3 Too many recipients", recipient, Some(Cause::Unavailable)),
            (552, "5.2.2 The mailbox has reached its daily limit", recipient, Some(Cause::Rejected)),
            (550, "5.1.1 No such user", recipient, Some(Cause::Rejected)),
        ] {
            let cause = match classify_reply(code, text, phase) {
                Outcome::Failed(failure) => Some(failure.cause),
                _ => None,
            };
            assert_eq!(cause, expected, "{code} {text}");
        }
    }
}
