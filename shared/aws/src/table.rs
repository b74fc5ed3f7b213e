//! The key-value store on DynamoDB. Every read is consistent, and the one conditional put needs no transaction.

use std::collections::HashMap;

use async_trait::async_trait;
use aws_sdk_dynamodb::operation::put_item::PutItemError;
use aws_sdk_dynamodb::primitives::Blob;
use aws_sdk_dynamodb::types::{AttributeValue, ReturnValuesOnConditionCheckFailure};
use paceline_engine::ports::{Item, Key, KeyValueStore, Page, PortError, PortResult, PutOutcome};

use crate::clients::Aws;
use crate::error::ResultExt;

// Attribute names count towards an item's billed size.
pub(crate) const PARTITION: &str = "pk";
pub(crate) const SORT: &str = "sk";
const VERSION: &str = "v";
const BODY: &str = "b";

type Attributes = HashMap<String, AttributeValue>;

pub(crate) struct Table {
    pub aws: Aws,
    pub name: String,
}

fn build_key_attributes(partition: &str, sort: &str) -> Attributes {
    [(PARTITION, partition), (SORT, sort)].map(|(name, text)| (name.into(), AttributeValue::S(text.into()))).into()
}

impl Table {
    fn decode_item(&self, mut attributes: Attributes) -> PortResult<(String, Item)> {
        let version = attributes.get(VERSION).and_then(|version| version.as_n().ok()?.parse().ok());
        match (attributes.remove(SORT), version, attributes.remove(BODY)) {
            (Some(AttributeValue::S(sort)), Some(version), Some(AttributeValue::B(body))) => {
                Ok((sort, Item { version, body: body.into_inner().into() }))
            }
            _ => Err(PortError(format!("the table {} holds an item that Paceline did not write", self.name))),
        }
    }
}

#[async_trait]
impl KeyValueStore for Table {
    async fn get_item(&self, key: &Key) -> PortResult<Option<Item>> {
        let request = self.aws.get_dynamodb().await?.get_item().table_name(&self.name).consistent_read(true);
        let existing = request.set_key(Some(build_key_attributes(&key.partition, &key.sort))).send().await;
        let existing = existing.add_context(format_args!("read the table {}", self.name))?.item;
        existing.map(|attributes| Ok(self.decode_item(attributes)?.1)).transpose()
    }

    async fn put_item(&self, key: &Key, item: Item) -> PortResult<PutOutcome> {
        let version = AttributeValue::N(item.version.to_string());
        let result = (self.aws.get_dynamodb().await?.put_item())
            .table_name(&self.name)
            .set_item(Some(build_key_attributes(&key.partition, &key.sort)))
            .item(VERSION, version.clone())
            .item(BODY, AttributeValue::B(Blob::new(item.body)))
            .condition_expression("attribute_not_exists(#version) OR #version < :version")
            .expression_attribute_names("#version", VERSION)
            .expression_attribute_values(":version", version)
            .return_values_on_condition_check_failure(ReturnValuesOnConditionCheckFailure::AllOld)
            .send()
            .await;
        if let Err(error) = &result
            && let Some(PutItemError::ConditionalCheckFailedException(conflict)) = error.as_service_error()
            && let Some(existing) = conflict.item.clone()
        {
            return Ok(PutOutcome::Conflict(self.decode_item(existing)?.1));
        }
        result.add_context(format_args!("write to the table {}", self.name)).map(|_| PutOutcome::Stored)
    }

    async fn list_items(&self, partition: &str, after: Option<&str>) -> PortResult<Page<Item>> {
        let page = (self.aws.get_dynamodb().await?.query())
            .table_name(&self.name)
            .consistent_read(true)
            .key_condition_expression("#partition = :partition")
            .expression_attribute_names("#partition", PARTITION)
            .expression_attribute_values(":partition", AttributeValue::S(partition.into()))
            .set_exclusive_start_key(after.map(|sort| build_key_attributes(partition, sort)))
            .send()
            .await
            .add_context(format_args!("query the table {}", self.name))?;
        let entries = page.items.into_iter().flatten().map(|item| self.decode_item(item)).collect::<PortResult<_>>()?;
        let next = page.last_evaluated_key.and_then(|key| key.get(SORT)?.as_s().ok().cloned());
        Ok(Page { entries, next })
    }

    async fn delete_item(&self, key: &Key) -> PortResult<()> {
        let request = self.aws.get_dynamodb().await?.delete_item().table_name(&self.name);
        let result = request.set_key(Some(build_key_attributes(&key.partition, &key.sort))).send().await;
        result.add_context(format_args!("delete from the table {}", self.name)).map(drop)
    }
}
