//! One define_contract_tests, which the local ports and the AWS ports must both satisfy.

use std::time::{Duration, Instant};

use bytes::Bytes;
use futures::future::join_all;
use paceline_engine::ports::{BlobKey, Item, Key, ObjectStore, Page, Part, PutOutcome};
use paceline_engine::{Ports, Stage};
use paceline_local::StateDirectory;
use paceline_tests::TestDirectory;
use paceline_tests::emulator::{block_on, create_aws_client, create_unique_name, get_sdk_config};

/// A set of ports, and a function that receives a message that is due.
struct Backend {
    ports: Ports,
    receive: Box<dyn Fn(Stage) -> Option<String>>,
    _directory: Option<TestDirectory>,
}

fn create_local_backend() -> Backend {
    let directory = TestDirectory::new();
    let local = StateDirectory::open(directory.get_path("state")).unwrap();
    let ports = local.get_ports();
    let receive = move |expected_stage| {
        let (stage, body) = local.queue.try_receive().ok()?;
        assert_eq!(stage, expected_stage);
        Some(body)
    };
    Backend { ports, receive: Box::new(receive), _directory: Some(directory) }
}

fn create_aws_backend() -> Backend {
    let stack = block_on(paceline_aws::dev::create_dev_stack(&create_aws_client(), &create_unique_name())).unwrap();
    let (ports, sqs) = (stack.create_ports(&create_aws_client()), aws_sdk_sqs::Client::new(get_sdk_config()));
    let receive = move |stage| {
        let request = sqs.receive_message().queue_url(stack.get_queue_url(stage)).wait_time_seconds(1);
        block_on(request.send()).unwrap().messages?.pop()?.body
    };
    Backend { ports, receive: Box::new(receive), _directory: None }
}

macro_rules! define_contract_tests {
    ($($check:ident),* $(,)?) => {
        mod local {
            $(#[test] fn $check() { super::$check(&super::create_local_backend()) })*
        }
        mod aws {
            $(#[test] fn $check() { super::$check(&super::create_aws_backend()) })*
        }
    };
}

define_contract_tests!(
    only_a_higher_version_is_stored,
    one_of_many_racing_writers_wins,
    a_partition_lists_in_order_across_pages,
    blobs_are_read_whole_and_by_range,
    a_blob_is_replaced_only_if_its_etag_matches,
    a_prefix_lists_in_order_across_pages,
    a_multipart_upload_is_visible_only_when_complete,
    a_message_is_delivered_after_its_delay,
    credentials_are_replaceable_and_separate_from_secrets,
    a_credential_lock_is_exclusive_until_released,
);

fn create_key(partition: &str, sort: &str) -> Key {
    Key { partition: partition.into(), sort: sort.into() }
}

fn parse_key(text: &str) -> BlobKey {
    text.parse().unwrap()
}

fn create_item(version: u64, body: impl Into<Bytes>) -> Item {
    Item { version, body: body.into() }
}

fn generate_random_bytes(length: usize) -> Bytes {
    let mut bytes = vec![0; length];
    fastrand::Rng::with_seed(length as u64).fill(&mut bytes);
    bytes.into()
}

async fn list_names<T>(page: impl AsyncFn(Option<&str>) -> Page<T>) -> Vec<String> {
    let (mut names, mut after) = (Vec::new(), None);
    loop {
        let Page { entries, next } = page(after.as_deref()).await;
        names.extend(entries.into_iter().map(|(name, _)| name));
        let Some(next) = next else { return names };
        after = Some(next);
    }
}

fn only_a_higher_version_is_stored(backend: &Backend) {
    let (store, key) = (&backend.ports.store, create_key("run/é", "head"));
    block_on(async {
        assert_eq!(store.get_item(&key).await.unwrap(), None);
        assert_eq!(store.put_item(&key, create_item(9, generate_random_bytes(300))).await.unwrap(), PutOutcome::Stored);
        for version in [1, 9] {
            assert_eq!(
                store.put_item(&key, create_item(version, "late")).await.unwrap(),
                PutOutcome::Conflict(create_item(9, generate_random_bytes(300)))
            );
        }
        // As text, "10" would come before "9".
        assert_eq!(store.put_item(&key, create_item(10, "")).await.unwrap(), PutOutcome::Stored);
        assert_eq!(store.get_item(&key).await.unwrap(), Some(create_item(10, "")));
        for _repetition in 0..2 {
            store.delete_item(&key).await.unwrap();
        }
        assert_eq!(store.put_item(&key, create_item(1, "anew")).await.unwrap(), PutOutcome::Stored);
    });
}

fn one_of_many_racing_writers_wins(backend: &Backend) {
    let (store, key) = (&backend.ports.store, create_key("run/a", "head"));
    for version in 1..=5 {
        let outcomes =
            block_on(join_all((0..16).map(|writer| store.put_item(&key, create_item(version, vec![writer])))));
        let stored_item = block_on(store.get_item(&key)).unwrap().unwrap();
        for (writer, outcome) in (0..).zip(outcomes) {
            let expected = if stored_item == create_item(version, vec![writer]) {
                PutOutcome::Stored
            } else {
                PutOutcome::Conflict(stored_item.clone())
            };
            assert_eq!(outcome.unwrap(), expected);
        }
    }
}

fn a_partition_lists_in_order_across_pages(backend: &Backend) {
    let store = &backend.ports.store;
    // In the order of their bytes, and together far more than DynamoDB's page of 1 MB.
    let sorts = ["10", "2", "B", "a", "a/b", "a0", "b", "é"];
    block_on(async {
        for sort in sorts.iter().rev() {
            store.put_item(&create_key("log", sort), create_item(1, generate_random_bytes(300_000))).await.unwrap();
        }
        store.put_item(&create_key("log/other", "a"), create_item(1, "")).await.unwrap();
        assert_eq!(list_names(async |after| store.list_items("log", after).await.unwrap()).await, sorts);
        let rest = store.list_items("log", Some("absent")).await.unwrap();
        assert_eq!(rest.entries[0], ("b".to_owned(), create_item(1, generate_random_bytes(300_000))));
        assert_eq!(store.list_items("lo", None).await.unwrap(), Page { entries: Vec::new(), next: None });
    });
}

fn blobs_are_read_whole_and_by_range(backend: &Backend) {
    let (blobs, name) = (&backend.ports.blobs, &parse_key("runs/a/b c+d%20é"));
    block_on(async {
        assert_eq!((blobs.get_blob(name).await.unwrap(), blobs.find_blob(name).await.unwrap()), (None, None));
        assert!(blobs.get_blob_range(name, 0, 1).await.is_err());
        for content in ["", "0123456789"] {
            blobs.put_blob(name, content.into()).await.unwrap();
            assert_eq!(blobs.get_blob(name).await.unwrap().unwrap(), content);
            assert_eq!(blobs.find_blob(name).await.unwrap().unwrap().size, content.len() as u64);
        }
        for (offset, length, expected) in [(2, 3, "234"), (8, 100, "89"), (4, 0, "")] {
            assert_eq!(blobs.get_blob_range(name, offset, length).await.unwrap(), expected);
        }
        assert_eq!(blobs.list_blobs(&parse_key("runs"), None).await.unwrap().entries, [(name.to_string(), 10)]);
        for _repetition in 0..2 {
            blobs.delete_blob(name).await.unwrap();
        }
        assert_eq!(blobs.get_blob(name).await.unwrap(), None);
    });
}

fn a_blob_is_replaced_only_if_its_etag_matches(backend: &Backend) {
    let (blobs, name) = (&backend.ports.blobs, &parse_key("runs/a/out/summary.json"));
    block_on(async {
        assert!(blobs.replace_blob(name, None, "first".into()).await.unwrap());
        assert!(!blobs.replace_blob(name, None, "late".into()).await.unwrap());
        let etag = blobs.find_blob(name).await.unwrap().unwrap().etag;
        assert!(blobs.replace_blob(name, Some(&etag), "second".into()).await.unwrap());
        assert!(!blobs.replace_blob(name, Some(&etag), "late".into()).await.unwrap());
        assert_eq!(blobs.get_blob(name).await.unwrap().unwrap(), "second");
    });
}

fn a_prefix_lists_in_order_across_pages(backend: &Backend) {
    let blobs = &backend.ports.blobs;
    // One more than S3's page.
    let names: Vec<String> = (0..1001).map(|index| format!("runs/a/{}/{index:04}", index / 600)).collect();
    block_on(async {
        for batch in names.rchunks(16) {
            join_all(batch.iter().map(async |name| blobs.put_blob(&parse_key(name), "x".into()).await))
                .await
                .into_iter()
                .for_each(Result::unwrap);
        }
        blobs.put_blob(&parse_key("runs/ab/0"), "x".into()).await.unwrap();
        assert_eq!(list_names(async |after| blobs.list_blobs(&parse_key("runs/a"), after).await.unwrap()).await, names);
        assert_eq!(
            blobs.list_blobs(&parse_key("runs/a"), Some(&names[999])).await.unwrap().entries,
            [(names[1000].clone(), 1)]
        );
        assert_eq!(
            blobs.list_blobs(&parse_key("runs/none"), None).await.unwrap(),
            Page { entries: Vec::new(), next: None }
        );
    });
}

fn a_multipart_upload_is_visible_only_when_complete(backend: &Backend) {
    let (blobs, name) = (&backend.ports.blobs, &parse_key("runs/a/out/results.jsonl"));
    let (size, whole) = (blobs.get_min_part_size(), generate_random_bytes(blobs.get_min_part_size() + 7));
    block_on(async {
        blobs.put_blob(name, "earlier".into()).await.unwrap();
        let upload = blobs.create_upload(name).await.unwrap();
        let put = async |number, offset: usize, bytes| {
            blobs.upload_part(name, &upload, Part { number, offset: offset as u64, bytes }).await.unwrap()
        };
        // Out of order, and one of them twice, as after a crash.
        put(2, size, whole.slice(size..)).await;
        let part_etags = [put(1, 0, whole.slice(..size)).await, put(2, size, whole.slice(size..)).await];
        assert_eq!(blobs.get_blob(name).await.unwrap().unwrap(), "earlier");
        assert!(blobs.complete_upload(name, &upload, &part_etags).await.unwrap());
        // A repeat may say either that it succeeded or that the upload is gone, but must not change the blob.
        blobs.complete_upload(name, &upload, &part_etags).await.unwrap();
        assert!(blobs.get_blob(name).await.unwrap().unwrap() == whole);
        assert_eq!(blobs.list_blobs(&parse_key("runs"), None).await.unwrap().entries.len(), 1);
    });
}

fn a_message_is_delivered_after_its_delay(backend: &Backend) {
    let queue = &backend.ports.queue;
    for (stage, delay) in [(Stage::Worker, Duration::ZERO), (Stage::Aggregator, Duration::from_secs(1))] {
        let (body, sent) = (format!("{{\"for\": \"{}\"}}", stage.get_name()), Instant::now());
        block_on(queue.send_message(stage, body.clone(), delay)).unwrap();
        let mut received = None;
        paceline_tests::wait_until("the message arrives", || {
            received = (backend.receive)(stage);
            received.is_some()
        });
        assert!(sent.elapsed() >= delay);
        assert_eq!(received, Some(body));
    }
}

fn credentials_are_replaceable_and_separate_from_secrets(backend: &Backend) {
    let (secret_store, name) = (&backend.ports.secret_store, "oauth-0a1b");
    block_on(async {
        assert_eq!(secret_store.get_credential(name).await.unwrap(), None);
        for value in ["first".to_owned(), "x".repeat(6_000)] {
            secret_store.put_credential(name, &value).await.unwrap();
            assert_eq!(secret_store.get_credential(name).await.unwrap(), Some(value));
        }
        assert_eq!(secret_store.get_secret(name).await.unwrap(), None);
        assert!(secret_store.get_secret_setup_hint("CRM_TOKEN").contains("CRM_TOKEN"));
    });
}

fn a_credential_lock_is_exclusive_until_released(backend: &Backend) {
    let try_lock = async |name| backend.ports.secret_store.try_lock_credential(name).await.unwrap();
    block_on(async {
        for name in ["oauth-first", "oauth-first", "oauth-second"] {
            let mut locks: Vec<_> =
                futures::future::join_all([name; 8].map(try_lock)).await.into_iter().flatten().collect();
            assert_eq!(locks.len(), 1);
            try_lock("oauth-other").await.unwrap().release().await;
            locks.remove(0).release().await;
        }
    });
}

#[test]
fn sqs_is_never_sent_an_invalid_delay() {
    let queue = create_aws_backend().ports.queue;
    let send = |delay| block_on(queue.send_message(Stage::Worker, "{}".into(), Duration::from_millis(delay)));
    assert!(send(900_000).is_ok() && send(901_000).is_err() && send(1_500).is_err());
}

#[test]
fn an_object_stays_pinned_when_it_is_overwritten() {
    let (aws, directory) = (create_aws_client(), TestDirectory::new());
    let (key, first) = ("odd/a b+c%2F//é?.csv", generate_random_bytes((5 << 20) + 9));
    directory.write_file("first", &first);
    directory.write_file("second", "");
    block_on(async {
        let stack = paceline_aws::dev::create_dev_stack(&aws, &create_unique_name()).await.unwrap();
        for (bucket, keeps_versions) in [(&stack.inbox_bucket, true), (&stack.work_bucket, false)] {
            assert_eq!(aws.find_object(bucket, key).await.unwrap(), None);
            aws.upload_file(bucket, key, directory.open_file("first")).await.unwrap();
            let object = aws.find_object(bucket, key).await.unwrap().unwrap();
            let (name, listed) = aws.list_objects(bucket, "odd/a b", None).await.unwrap().entries.remove(0);
            assert_eq!((&*name, listed.size, &listed.etag), (key, first.len() as u64, &object.etag));

            let across_parts = first.len() - 20..first.len();
            let read = || aws.read_object_range(&object, across_parts.start as u64..object.size);
            assert_eq!(read().await.unwrap(), Some(first.slice(across_parts.clone())));
            aws.upload_file(bucket, key, directory.open_file("second")).await.unwrap();
            assert_eq!(read().await.unwrap(), keeps_versions.then(|| first.slice(across_parts.clone())));
        }
    });
}
