//! Secrets in Parameter Store. The functions may read `PREFIX/secrets/`, and write only `PREFIX/kept/`.

use std::hash::{BuildHasher, RandomState};
use std::sync::Arc;

use async_trait::async_trait;
use aws_sdk_ssm::error::ProvideErrorMetadata;
use aws_sdk_ssm::types::{ParameterTier, ParameterType};
use paceline_engine::ports::{CredentialLock, Item, Key, KeyValueStore, PortResult, PutOutcome, SecretStore};
use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, utf8_percent_encode};

use crate::clients::Aws;
use crate::error::ResultExt;
use crate::table::Table;

const LOCK_PARTITION: &str = "credential-locks";
/// Well above the 10 s that a token request may take.
const LOCK_DURATION_MILLIS: i64 = 30_000;

pub(crate) struct Parameters {
    pub aws: Aws,
    pub prefix: String,
    /// Holds the locks, because Parameter Store has no conditional update.
    pub table: Arc<Table>,
}

impl Parameters {
    /// No name can leave its directory, select a version, or hold a character that Parameter Store refuses.
    fn build_path(&self, directory: &str, name: &str) -> String {
        const ESCAPED: &AsciiSet = &NON_ALPHANUMERIC.remove(b'_').remove(b'-');
        format!("{}/{directory}/{}", self.prefix, utf8_percent_encode(name, ESCAPED).to_string().replace('%', "."))
    }
}

impl Aws {
    pub(crate) async fn get_parameter(&self, path: &str) -> PortResult<Option<String>> {
        match self.get_ssm().await?.get_parameter().name(path).with_decryption(true).send().await {
            Err(error) if error.code() == Some("ParameterNotFound") => Ok(None),
            result => Ok(result
                .add_context(format_args!("read the parameter {path}"))?
                .parameter
                .and_then(|parameter| parameter.value)),
        }
    }

    pub(crate) async fn put_parameter(&self, path: &str, value: &str) -> PortResult<()> {
        let request = self.get_ssm().await?.put_parameter().name(path).value(value).r#type(ParameterType::SecureString);
        // The free tier holds 4 KB, which some tokens exceed.
        let result = request.tier(ParameterTier::IntelligentTiering).overwrite(true).send().await;
        result.add_context(format_args!("write the parameter {path}")).map(drop)
    }
}

#[async_trait]
impl SecretStore for Parameters {
    async fn get_secret(&self, name: &str) -> PortResult<Option<String>> {
        self.aws.get_parameter(&self.build_path("secrets", name)).await
    }

    fn get_secret_setup_hint(&self, name: &str) -> String {
        format!("aws ssm put-parameter --type SecureString --name {} --value VALUE", self.build_path("secrets", name))
    }

    async fn get_credential(&self, name: &str) -> PortResult<Option<String>> {
        self.aws.get_parameter(&self.build_path("kept", name)).await
    }

    async fn put_credential(&self, name: &str, value: &str) -> PortResult<()> {
        self.aws.put_parameter(&self.build_path("kept", name), value).await
    }

    /// The lock's item holds its expiry time and a tag of its writer.
    async fn try_lock_credential(&self, name: &str) -> PortResult<Option<CredentialLock>> {
        let key = Key { partition: LOCK_PARTITION.into(), sort: name.into() };
        let (existing, now) = (self.table.get_item(&key).await?, jiff::Timestamp::now().as_millisecond());
        let parse_expiry = |item: &Item| str::from_utf8(&item.body).ok()?.split(' ').next()?.parse::<i64>().ok();
        if existing.as_ref().and_then(parse_expiry).is_some_and(|expires_at| expires_at > now) {
            return Ok(None);
        }
        let version = existing.map_or(0, |item| item.version) + 1;
        let body = format!("{} {:x}", now + LOCK_DURATION_MILLIS, RandomState::new().hash_one(0));
        let item = Item { version, body: body.into() };
        // The SDK's retry of a write that succeeded conflicts with that write.
        if matches!(self.table.put_item(&key, item.clone()).await?, PutOutcome::Conflict(other) if other != item) {
            return Ok(None);
        }
        let table = self.table.clone();
        Ok(Some(CredentialLock::new(async move {
            let _expires_on_failure =
                table.put_item(&key, Item { version: version + 1, body: "released".into() }).await;
        })))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_name_cannot_leave_its_prefix() {
        let table = Arc::new(Table { aws: Aws::new(), name: String::new() });
        let parameters = Parameters { aws: Aws::new(), prefix: "/paceline/a".into(), table };
        assert_eq!(parameters.build_path("secrets", "CRM_TOKEN"), "/paceline/a/secrets/CRM_TOKEN");
        assert_eq!(parameters.build_path("kept", "../b:1 é"), "/paceline/a/kept/.2E.2E.2Fb.3A1.20.C3.A9");
    }
}
