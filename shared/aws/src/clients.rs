//! The SDK's clients, each created when it is first needed.

use std::sync::{Arc, OnceLock};
use std::time::Duration;

use aws_config::retry::RetryConfig;
use aws_config::timeout::TimeoutConfig;
use aws_config::{BehaviorVersion, SdkConfig};
use aws_sdk_s3::config::{RequestChecksumCalculation, ResponseChecksumValidation, StalledStreamProtectionConfig};
use paceline_engine::ports::{PortError, PortResult};
use tokio::sync::OnceCell;

/// Access to AWS, configured as the AWS CLI is. Creating one reads nothing, and clones share their connections.
#[derive(Clone)]
pub struct Aws(Arc<Clients>);

#[derive(Default)]
struct Clients {
    /// Both include the SDK's own retries. `transfer_timeout` applies to S3, and `call_timeout` to the other services.
    call_timeout: Duration,
    transfer_timeout: Duration,
    config: OnceCell<SdkConfig>,
    dynamodb: OnceLock<aws_sdk_dynamodb::Client>,
    lambda: OnceLock<aws_sdk_lambda::Client>,
    s3: OnceLock<aws_sdk_s3::Client>,
    sqs: OnceLock<aws_sdk_sqs::Client>,
    ssm: OnceLock<aws_sdk_ssm::Client>,
}

impl Default for Aws {
    fn default() -> Self {
        Self::new()
    }
}

impl Aws {
    /// The timeouts allow for a slow connection, and for signing in during a call.
    pub fn new() -> Self {
        Self::with_timeouts(Duration::from_secs(30), Duration::from_secs(600))
    }

    /// For use inside Lambda, where a call must time out within the engine's shutdown reserve of ten seconds.
    pub fn for_lambda() -> Self {
        Self::with_timeouts(Duration::from_secs(2), Duration::from_secs(8))
    }

    fn with_timeouts(call_timeout: Duration, transfer_timeout: Duration) -> Self {
        Self(Arc::new(Clients { call_timeout, transfer_timeout, ..Clients::default() }))
    }

    pub(crate) async fn get_config(&self) -> PortResult<&SdkConfig> {
        let load = || {
            let retries = RetryConfig::standard().with_initial_backoff(Duration::from_millis(100));
            let loader = aws_config::defaults(BehaviorVersion::latest()).retry_config(retries);
            Box::pin(loader.timeout_config(build_timeout_config(self.0.call_timeout)).load())
        };
        let config = self.0.config.get_or_init(load).await;
        match config.region() {
            Some(_) => Ok(config),
            None => {
                Err(PortError("no AWS region is set; set AWS_REGION, or AWS_PROFILE to a profile that has one".into()))
            }
        }
    }

    pub(crate) async fn get_dynamodb(&self) -> PortResult<&aws_sdk_dynamodb::Client> {
        self.get_client(&self.0.dynamodb, aws_sdk_dynamodb::Client::new).await
    }

    pub(crate) async fn get_sqs(&self) -> PortResult<&aws_sdk_sqs::Client> {
        self.get_client(&self.0.sqs, aws_sdk_sqs::Client::new).await
    }

    pub(crate) async fn get_ssm(&self) -> PortResult<&aws_sdk_ssm::Client> {
        self.get_client(&self.0.ssm, aws_sdk_ssm::Client::new).await
    }

    pub(crate) async fn get_s3(&self) -> PortResult<&aws_sdk_s3::Client> {
        let create_client = |shared: &SdkConfig| {
            let mut config =
                aws_sdk_s3::config::Builder::from(shared).timeout_config(build_timeout_config(self.0.transfer_timeout));
            // Other stores with the S3 API often have no host name for each bucket, and mishandle optional checksums.
            if shared.endpoint_url().is_some() || std::env::var_os("AWS_ENDPOINT_URL_S3").is_some() {
                config = config
                    .force_path_style(true)
                    .request_checksum_calculation(RequestChecksumCalculation::WhenRequired)
                    .response_checksum_validation(ResponseChecksumValidation::WhenRequired);
            }
            aws_sdk_s3::Client::from_conf(config.build())
        };
        self.get_client(&self.0.s3, create_client).await
    }

    /// Only the engine may retry an invocation or time one out, because only it knows whether that is safe.
    pub(crate) async fn get_lambda(&self) -> PortResult<&aws_sdk_lambda::Client> {
        let create_client = |shared: &SdkConfig| {
            let config = aws_sdk_lambda::config::Builder::from(shared)
                .retry_config(RetryConfig::disabled())
                .timeout_config(TimeoutConfig::builder().disable_operation_timeout().build())
                .stalled_stream_protection(StalledStreamProtectionConfig::disabled());
            aws_sdk_lambda::Client::from_conf(config.build())
        };
        self.get_client(&self.0.lambda, create_client).await
    }

    async fn get_client<'a, C>(
        &self,
        cell: &'a OnceLock<C>,
        create_client: impl FnOnce(&SdkConfig) -> C,
    ) -> PortResult<&'a C> {
        let config = self.get_config().await?;
        Ok(cell.get_or_init(|| create_client(config)))
    }
}

fn build_timeout_config(timeout: Duration) -> TimeoutConfig {
    TimeoutConfig::builder().operation_timeout(timeout).build()
}
