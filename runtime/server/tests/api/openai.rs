//! Chat and text completions.

use serde_json::{Value, json};

use crate::harness::*;

#[test]
fn replies_are_divided_stopped_and_cut_alike_whole_or_streamed() {
    let (_server, client) = start_with(QWEN_JSON);
    client.script("<think>\nno 3\n</think>\n\n1, 2, 3 é");
    assert_eq!(client.chat(json!({"model": "any", "max_tokens": 1_000_000})), "no 3|1, 2, 3 é||stop");
    assert_eq!(client.chat(json!({"stop": [", 3", "x"]})), "no 3|1, 2||stop");
    assert_eq!(client.chat(json!({"stop": "é!"})), "no 3|1, 2, 3 é||stop");
    assert_eq!(client.chat(json!({"max_completion_tokens": 19})), "no 3|1, 2, 3 \u{fffd}||length");
}

#[test]
fn usage_counts_a_prompt_once_and_reports_reuse() {
    let (_server, client) = start_with(QWEN_JSON);
    let first = client.script("<think>a</think>b").ok(CHAT, &with(hello(), json!({"n": 2})));
    assert_eq!(first["choices"][1]["message"]["content"], "b");
    assert_eq!(first["usage"]["completion_tokens"], 10);
    assert_eq!(first["usage"]["completion_tokens_details"]["reasoning_tokens"], 6);
    assert_eq!(client.metric("generated_tokens_total"), 10.0);
    let again = client.post(CHAT, &with(hello(), json!({"stream": true, "stream_options": {"include_usage": true}})));
    let (last, prompt) = (again.events().pop().unwrap(), first["usage"]["prompt_tokens"].as_u64().unwrap());
    assert_eq!((&last["choices"], &last["usage"]["prompt_tokens"]), (&json!([]), &json!(prompt)));
    assert_eq!(last["usage"]["prompt_tokens_details"]["cached_tokens"], prompt - 1);
    assert!(again.text.ends_with("data: [DONE]\n\n"));
}

#[test]
fn logprobs_cover_the_content_only() {
    let (_server, client) = start_with(QWEN_JSON);
    let request = with(hello(), json!({"logprobs": true, "top_logprobs": 2}));
    let reply = client.script("<think>a</think>\n\nbé").ok(CHAT, &request);
    let entries = reply["choices"][0]["logprobs"]["content"].as_array().unwrap();
    assert_eq!(entries.iter().map(|e| &e["token"]).collect::<Vec<_>>(), ["b", r"bytes:\xc3", r"bytes:\xa9"]);
    assert_eq!((&entries[1]["bytes"], &entries[1]["top_logprobs"][1]["token"]), (&json!([0xc3]), &json!("<|im_end|>")));
}

#[test]
fn thinking_follows_the_request_and_then_the_server() {
    let (_server, client) =
        start(powerinfer_server::Options { chat_template: template(""), thinking: Some(false), ..Default::default() });
    let thinks = |options| {
        client.ok(CHAT, &with(hello(), options));
        !client.prompt().ends_with("</think>")
    };
    assert!(!thinks(json!({})));
    assert!(thinks(json!({"reasoning_effort": "low"})));
    assert!(!thinks(json!({"reasoning_effort": "high", "chat_template_kwargs": {"enable_thinking": false}})));
}

#[test]
fn text_completions_take_lists_ids_echo_and_logprobs() {
    let (_server, client) = start_with("");
    let request = json!({"prompt": ["a<|reply|>", [98, 256]], "n": 2, "echo": true, "max_tokens": 2, "temperature": 0});
    let reply = client.script("xyz").ok(TEXT, &request);
    let texts: Vec<&Value> = reply["choices"].as_array().unwrap().iter().map(|choice| &choice["text"]).collect();
    assert_eq!(texts, ["a<|reply|>xy", "a<|reply|>xy", "bxy", "bxy"]);
    let reply = client.ok(TEXT, &json!({"prompt": [98, 256], "logprobs": 0, "temperature": 0}));
    let logprobs = &reply["choices"][0]["logprobs"];
    assert_eq!((&logprobs["tokens"], &logprobs["text_offset"]), (&json!(["x", "y", "z"]), &json!([1, 2, 3])));
}

#[test]
fn an_echo_scores_the_prompt_whole_or_streamed() {
    let (_server, client) = start_with("");
    let request = json!({"prompt": "<|reply|>xq", "echo": true, "logprobs": 1, "max_tokens": 1, "temperature": 0});
    let reply = client.script("xyz").ok(TEXT, &request);
    let (text, lists) = (&reply["choices"][0]["text"], &reply["choices"][0]["logprobs"]);
    assert_eq!((text, &lists["tokens"]), (&json!("<|reply|>xqz"), &json!(["<|reply|>", "x", "q", "z"])));
    assert_eq!(lists["text_offset"], json!([0, 9, 10, 11]));
    let rounded = lists["token_logprobs"].as_array().unwrap().iter().map(|value| value.as_f64().map(f64::round));
    assert_eq!(rounded.collect::<Vec<_>>(), [None, Some(0.0), Some(-20.0), Some(0.0)]);
    assert!(lists["top_logprobs"][0].is_null() && lists["top_logprobs"][2]["y"].is_number());
    let events = client.post(TEXT, &with(request, json!({"stream": true, "max_tokens": 0}))).events();
    assert_eq!(events[0]["choices"][0]["logprobs"]["tokens"], json!(["<|reply|>", "x", "q"]));
}

#[test]
fn best_of_gives_the_likeliest_replies_and_counts_them_all() {
    let (_server, client) = start_with("");
    // The bias makes the draw even between the script's letter and one that the model finds unlikely.
    let request = json!({"prompt": ["<|reply|>", "<|reply|>"], "max_tokens": 1, "logit_bias": {"97": 20}, "seed": 1});
    let texts = |reply: &Value| reply["choices"].as_array().unwrap().iter().map(|c| c["text"].clone()).collect();
    let all: Vec<Value> = texts(&client.script("x").ok(TEXT, &with(request.clone(), json!({"n": 16}))));
    assert!(all[..4].contains(&json!("a")));
    let best = client.ok(TEXT, &with(request.clone(), json!({"n": 4, "best_of": 16})));
    assert_eq!((texts(&best), &best["usage"]["completion_tokens"]), (vec![json!("x"); 8], &json!(32)));
    assert_eq!((&best["choices"][7]["index"], &best["choices"][7]["logprobs"]), (&json!(7), &Value::Null));
    let streamed = client.post(TEXT, &with(request, json!({"best_of": 2, "stream": true})));
    assert_eq!(streamed.json()["error"]["param"], "best_of");
}

#[test]
fn a_suffix_needs_a_model_that_fills_in_the_middle() {
    let request = json!({"prompt": "a", "suffix": "<|reply|>", "max_tokens": 1});
    let (_server, client) = start_knowing(&["<|fim_prefix|>", "<|fim_suffix|>", "<|fim_middle|>"], Default::default());
    client.ok(TEXT, &request);
    assert_eq!(client.seen(), [&[262, 97, 263][..], &b"<|reply|>".map(u32::from), &[264]].concat());
    let (_server, client) = start_with("");
    assert_eq!(client.post(TEXT, &request).json()["error"]["param"], "suffix");
}

#[test]
fn a_stop_string_ends_a_reply_among_its_guessed_tokens() {
    for speculate in [true, false] {
        let (_server, client) = start(powerinfer_server::Options { speculate, ..Default::default() });
        let (first, again) = ("abcdefgh".repeat(20), "abcdefgh".repeat(9));
        let request = json!({"prompt": "<|reply|>", "temperature": 0, "max_tokens": 999, "stop": "!abcd"});
        let reply = client.script(&format!("{first}!{again}")).ok(TEXT, &request);
        assert_eq!((&reply["choices"][0]["text"], &reply["usage"]["completion_tokens"]), (&json!(first), &json!(165)));
        assert_eq!(client.metric("draft_tokens_accepted_total") > 0.0, speculate);
    }
}

#[test]
fn bad_requests_are_refused_by_name() {
    let (_server, client) = start_with("");
    let image = json!([{"role": "user", "content": [{"type": "image_url", "image_url": {"url": "data:,"}}]}]);
    let cases = [
        (json!({"messages": []}), "messages"),
        (json!({"messages": [{"role": "wizard", "content": "x"}]}), "messages[0].role"),
        (json!({"messages": image}), "messages[0].content[0]"),
        (json!({"temperature": "hot"}), "temperature"),
        (json!({"n": 0}), "n"),
        (json!({"stop": [1]}), "stop[0]"),
        (json!({"logit_bias": {"262": 1}}), "logit_bias"),
        (json!({"grammar": "root ::= x"}), "grammar"),
        (json!({"tool_choice": "required"}), "tool_choice"),
        (json!({"tools": [{"type": "function", "function": {}}]}), "tools[0].function.name"),
    ];
    for (options, param) in cases {
        let answer = client.post(CHAT, &with(hello(), options));
        assert_eq!((answer.status, &answer.json()["error"]["param"]), (400, &json!(param)));
    }
    for body in ["", "[]", "{\"messages\": [", &"[".repeat(100_000)] {
        assert_eq!(client.send("POST", CHAT, &[], body).json()["error"]["type"], "invalid_request_error");
    }
    assert_eq!(client.send("POST", CHAT, &[], &" ".repeat(33 << 20)).status, 413);
    assert_eq!((client.get("/v1/nothing").status, client.get(CHAT).status), (404, 405));
}

#[test]
fn a_prompt_past_the_context_is_refused_before_any_stream_begins() {
    let (_server, client) = start_with("");
    for (size, words) in [(2000, "has 2000 tokens, but the context holds 1024"), (2 << 20, "has at least")] {
        let error = client.post(TEXT, &json!({"prompt": "7".repeat(size), "stream": true})).json()["error"].take();
        assert_eq!(error["code"], "context_length_exceeded");
        assert!(error["message"].as_str().unwrap().contains(words), "{error}");
    }
}

#[test]
fn a_model_without_a_template_completes_text_and_explains_chat() {
    let (_server, client) = start(Default::default());
    assert!(client.post(CHAT, &hello()).text.contains("--chat-template"));
    assert_eq!(client.script("ok").ok(TEXT, &json!({"prompt": "<|reply|>", "top_k": 1}))["choices"][0]["text"], "ok");
}
