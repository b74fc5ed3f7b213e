//! The SDK's errors, as one actionable line.

use std::error::Error;
use std::fmt::Display;

use aws_credential_types::provider::error::CredentialsError;
use aws_sdk_s3::config::http::HttpResponse;
use aws_sdk_s3::error::{ProvideErrorMetadata, SdkError};
use paceline_engine::ports::{PortError, PortResult};

/// Every service's client has this same error type.
pub(crate) type CallError<E> = SdkError<E, HttpResponse>;

pub(crate) trait ServiceError: Error + ProvideErrorMetadata + 'static {}

impl<E: Error + ProvideErrorMetadata + 'static> ServiceError for E {}

pub(crate) trait ResultExt<T> {
    /// `action` completes "could not ...".
    fn add_context(self, action: impl Display) -> PortResult<T>;
}

impl<T, E: ServiceError> ResultExt<T> for Result<T, CallError<E>> {
    fn add_context(self, action: impl Display) -> PortResult<T> {
        self.map_err(|error| PortError(format!("could not {action}: {}", describe_error(&error))))
    }
}

pub(crate) fn get_http_status<E>(error: &CallError<E>) -> Option<u16> {
    error.raw_response().map(|response| response.status().as_u16())
}

pub(crate) fn list_error_sources<'a>(
    error: &'a (dyn Error + 'static),
) -> impl Iterator<Item = &'a (dyn Error + 'static)> {
    std::iter::successors(Some(error), |error: &&'a (dyn Error + 'static)| (*error).source())
}

pub(crate) fn lacks_credentials<E: ServiceError>(error: &CallError<E>) -> bool {
    list_error_sources(error).any(|cause| cause.is::<CredentialsError>())
}

/// The SDK's own message either says "service error" or dumps the whole response.
pub(crate) fn describe_error<E: ServiceError>(error: &CallError<E>) -> String {
    let innermost = || list_error_sources(error).last().map(ToString::to_string).unwrap_or_default();
    match (error, error.code(), error.message()) {
        (_, Some(code), Some(message)) => format!("{code}: {message}"),
        (_, Some(code), None) => code.to_owned(),
        // An answer to HEAD has no body to name the error in.
        (SdkError::ServiceError(answer), ..) => match answer.raw().headers().get("x-amz-bucket-region") {
            Some(region) if answer.raw().status().as_u16() == 301 => {
                format!("the bucket is in another region, {region}")
            }
            _ => format!("HTTP {}", answer.raw().status()),
        },
        _ if lacks_credentials(error) => {
            format!(
                "no usable AWS credentials ({}); set AWS_PROFILE or AWS_ACCESS_KEY_ID, or sign in again",
                innermost()
            )
        }
        _ => innermost(),
    }
}
