//! Keeps secrets out of the errors that are stored and shown.

use paceline_job::Secrets;

use crate::model::ErrorDetail;

const MAX_KIND_CHARS: usize = 60;
const MAX_MESSAGE_CHARS: usize = 400;

/// Masks before it truncates, so that no prefix of a secret remains.
pub(crate) fn sanitize_error(detail: &mut ErrorDetail, secrets: &Secrets) {
    let sanitize_text = |text: &str, max_chars: usize| {
        let masked = secrets.mask(text);
        let mut sanitized: String =
            masked.chars().take(max_chars).map(|c| if c.is_control() { ' ' } else { c }).collect();
        sanitized.extend(masked.chars().nth(max_chars).map(|_| '…'));
        sanitized
    };
    detail.kind = sanitize_text(&detail.kind, MAX_KIND_CHARS);
    detail.message = sanitize_text(&detail.message, MAX_MESSAGE_CHARS);
    detail.output = detail.output.take().map(|output| secrets.seal_json(output));
}
