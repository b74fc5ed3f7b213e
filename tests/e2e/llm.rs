//! The `llm` step.

use paceline_tests::{MockApi, Request, Response, TestDirectory, create_numbered_csv, get_workspace_root};
use serde_json::{Value, json};

fn create_llm_job(keys: &str) -> String {
    format!(
        "[[steps]]\nname = 'ask'\ntype = 'llm'\nurl = 'API/v1'\nmodel = 'small'\nretry = {{ attempts = 3, backoff = '1ms' }}\n{keys}\n"
    )
}

fn create_completion(text: &str, finish_reason: &str) -> Response {
    let choice = json!({ "index": 0, "message": { "role": "assistant", "content": text, "refusal": null }, "finish_reason": finish_reason });
    Response::from_json(
        200,
        json!({ "choices": [choice], "usage": { "prompt_tokens": 30, "completion_tokens": 10, "total_tokens": 40 } }),
    )
}

fn get_prompt(request: &Request) -> String {
    request.parse_json()["messages"].as_array().unwrap().last().unwrap()["content"].as_str().unwrap().to_owned()
}

#[test]
fn a_nightly_batch_killed_at_row_312_resumes_there() {
    let mut has_stalled = false;
    let api = MockApi::new(move |request| {
        let stalls = get_prompt(request) == "Ticket: text 312" && !std::mem::replace(&mut has_stalled, true);
        create_completion(r#"{"topic": "billing", "urgent": false}"#, "stop").with_delay_millis(if stalls {
            60_000
        } else {
            0
        })
    });
    let directory = TestDirectory::new().with_env("LLM_API_KEY", "sk-test-key");
    let sample = std::fs::read_to_string(get_workspace_root().join("samples/llm/tickets.toml")).unwrap();
    directory.write_file("tickets.toml", format!("concurrency = 8\n{sample}"));
    directory.write_file(
        "tickets.csv",
        (1..=400).fold("Ticket,Text\n".to_owned(), |csv, n| csv + &format!("{n},text {n}\n")),
    );
    let command = format!("run tickets.toml tickets.csv --out out --json --var api={}/v1", api.url);
    let process = directory.spawn_cli(&command);
    api.wait_for_requests(312);
    process.kill();
    let summary = directory.run_cli(&command).assert_exit_code(0).parse_json();

    assert_eq!(directory.get_rows_with_status("ok"), Vec::from_iter(1..=400));
    assert!(api.get_request_count() <= 400 + 16, "{} requests", api.get_request_count());
    assert_eq!(summary["usage"], json!({ "input_tokens": 12_000, "output_tokens": 4000, "total_tokens": 16_000 }));
    assert!(directory.read_file("out/results.csv").contains("billing,false"));
    let (request, body) = (&api.get_requests()[0], api.get_requests()[0].parse_json());
    assert_eq!(
        (request.path.as_str(), request.get_header("authorization")),
        ("/v1/chat/completions", "Bearer sk-test-key")
    );
    assert_eq!(
        (&body["model"], &body["max_tokens"], &body["temperature"]),
        (&json!("gpt-4o-mini"), &json!(100), &json!(0))
    );
    assert_eq!(body["response_format"]["json_schema"]["schema"]["required"], json!(["topic", "urgent"]));
    assert_eq!(body["messages"][0]["role"], "system");
}

#[test]
fn completion_must_be_complete_and_match_schema() {
    const ANSWERS: [(&str, &str); 7] = [
        (r#"{"a": "x", "n": 18446744073709551617}"#, "stop"),
        ("Here it is:\n```json\n{\n  \"a\": \"x\"\n}\n```\n", "stop"),
        ("```\n{\"a\": \"```json {} ```\"}\n```", "stop"),
        (r#"{"a": "x"}"#, "length"),
        (r#"{"b": "x"}"#, "stop"),
        (r#"{"a": "x"#, "stop"),
        ("", "content_filter"),
    ];
    let api = MockApi::new(|request| {
        let (text, reason) = ANSWERS[get_prompt(request).parse::<usize>().unwrap() - 1];
        create_completion(text, reason)
    });
    let directory = TestDirectory::with_job(
        &api,
        &create_llm_job("prompt = '{{ row.id }}'\nschema = { type = 'object', required = ['a'] }"),
        &create_numbered_csv(7),
    );
    assert_eq!(directory.run_job().assert_exit_code(3).parse_json()["usage"]["total_tokens"], 40 * 13);
    assert_eq!((directory.get_rows_with_status("failed"), api.get_request_count()), (vec![4, 5, 6, 7], 3 + 3 * 3 + 1));
    let results = directory.read_results();
    assert!(directory.read_file("out/results.jsonl").contains(r#""n": 18446744073709551617}"#));
    assert_eq!(
        (&results[1]["steps"]["ask"]["json"], &results[2]["steps"]["ask"]["json"]["a"]),
        (&json!({ "a": "x" }), &json!("```json {} ```"))
    );
    for (result, (raw, _)) in results.iter().zip(ANSWERS) {
        assert_eq!(result["steps"]["ask"]["text"], raw);
    }
}

#[test]
fn anthropic_provider_uses_messages_format() {
    let api = MockApi::new(|request| {
        let content = json!([{ "type": "thinking", "thinking": "hm" }, { "type": "text", "text": "Hel" }, { "type": "text", "text": "lo" }]);
        let usage = json!({ "input_tokens": 5, "cache_read_input_tokens": 20, "cache_creation_input_tokens": null, "output_tokens": 2 });
        match request.number {
            1 => Response::from_json(529, json!({ "type": "error", "error": { "type": "overloaded_error" } })),
            2 => Response::from_json(200, json!({ "content": [], "stop_reason": "max_tokens" })),
            _ => Response::from_json(200, json!({ "content": content, "stop_reason": "end_turn", "usage": usage })),
        }
    });
    let job = create_llm_job(
        "provider = 'anthropic'\napi_key = \"{{ secret('KEY') }}\"\nsystem = 'Be brief.'\nprompt = 'Greet {{ row.name }}'",
    );
    let directory = TestDirectory::with_job(&api, &job, &create_numbered_csv(1)).with_env("KEY", "sk-ant-test");
    directory.run_job().assert_exit_code(0);
    let request = &api.get_requests()[2];
    assert_eq!(
        (request.path.as_str(), request.get_header("x-api-key"), request.get_header("anthropic-version")),
        ("/v1/messages", "sk-ant-test", "2023-06-01")
    );
    let messages = json!([{ "role": "user", "content": "Greet name 1" }]);
    assert_eq!(
        request.parse_json(),
        json!({ "model": "small", "max_tokens": 4096, "system": "Be brief.", "messages": messages })
    );
    assert_eq!(
        directory.read_results()[0]["steps"]["ask"],
        json!({ "text": "Hello", "tokens": { "input": 25, "output": 2 } })
    );
}

#[test]
fn embeddings_are_batched_and_matched_by_index() {
    let api = MockApi::new(|request| {
        let texts = request.parse_json()["input"].as_array().unwrap().clone();
        let entry = |(index, text): (usize, &Value)| json!({ "index": index, "embedding": [text.as_str().unwrap().parse::<f64>().unwrap()] });
        Response::from_json(
            200,
            json!({ "data": texts.iter().enumerate().rev().map(entry).collect::<Vec<_>>(), "usage": { "prompt_tokens": texts.len() } }),
        )
    });
    let directory = TestDirectory::with_job(&api, &create_llm_job("embed = '{{ row.id }}'"), &create_numbered_csv(100));
    assert_eq!(directory.run_job().assert_exit_code(0).parse_json()["usage"]["input_tokens"], 100);
    assert!(api.get_requests_to("/v1/embeddings").len() < 10);
    for (result, row) in directory.read_results().iter().zip(1..) {
        assert_eq!(result["steps"]["ask"], json!({ "embedding": [f64::from(row)] }));
    }
}

#[test]
fn exhausted_quota_or_unknown_model_halts_run() {
    for (status, error, reason) in [
        (429, json!({ "type": "insufficient_quota", "code": "insufficient_quota" }), "quota is used up"),
        (
            400,
            json!({ "type": "invalid_request_error", "message": "Your credit balance is too low" }),
            "quota is used up",
        ),
        (404, json!({ "code": "model_not_found" }), "check `model`"),
    ] {
        let api = MockApi::new(move |_| Response::from_json(status, json!({ "error": error })));
        let summary = TestDirectory::with_job(&api, &create_llm_job("prompt = 'Hello'"), &create_numbered_csv(50))
            .run_job()
            .assert_exit_code(1)
            .assert_output_contains(reason)
            .parse_json();
        assert_eq!((&summary["pending"], &summary["throttled"]), (&json!(50), &json!(0)));
    }
}

#[test]
fn a_placeholder_key_is_not_masked_out_of_answers() {
    let api = MockApi::new(|_| create_completion("none of them", "stop"));
    let directory =
        TestDirectory::with_job(&api, &create_llm_job("api_key = 'none'\nprompt = 'Which?'"), &create_numbered_csv(1));
    directory.run_job().assert_exit_code(0);
    assert_eq!(directory.read_results()[0]["steps"]["ask"]["text"], "none of them");
}

#[test]
fn the_token_budget_halts_the_run() {
    let api = MockApi::new(|_| create_completion("Hello", "stop"));
    let job = format!("max_tokens_total = 400\nconcurrency = 1\n{}", create_llm_job("prompt = 'Hello'"));
    TestDirectory::with_job(&api, &job, &create_numbered_csv(50))
        .run_job()
        .assert_exit_code(1)
        .assert_output_contains("max_tokens_total");
    assert!((10..=11).contains(&api.get_request_count()), "{} requests", api.get_request_count());
}
