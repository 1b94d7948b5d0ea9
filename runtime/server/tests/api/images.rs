//! Images, in each API's form. Here a pixel is a token, which the prompt shows as `#`.

use std::io::Cursor;

use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use engine::Task;
use image::{ImageFormat, RgbImage};
use images::{Optics, Sizing};
use powerinfer_server::{About, Options, Server};
use serde_json::{Value, json};

use crate::harness::*;

fn start_seeing(side: usize, options: Options) -> (Server, Client) {
    let optics = Optics {
        patch: side,
        merge: 1,
        sizing: Sizing::Nearest { least_tokens: 1 },
        tokens: 600,
        mean: [0.0; 3],
        deviation: [1.0; 3],
        placeholder: "#".into(),
        around: ["{".into(), "}".into()],
        is_mutual: false,
        has_axes: false,
    };
    let about = About { images: Some(optics), ..about("seeing") };
    let (server, mut clients) =
        start_all(vec![about], &vocabulary(&[]), 4, Options { chat_template: template(QWEN_JSON), ..options });
    (server, clients.remove(0))
}

fn png(width: u32, height: u32, level: u8) -> Vec<u8> {
    let mut file = Cursor::new(Vec::new());
    RgbImage::from_pixel(width, height, [level; 3].into()).write_to(&mut file, ImageFormat::Png).unwrap();
    file.into_inner()
}

fn url(file: &[u8]) -> String {
    format!("data:image/png;base64,{}", STANDARD.encode(file))
}

fn image_url(url: &str) -> Value {
    json!({"type": "image_url", "image_url": {"url": url}})
}

fn asking(content: Value) -> Value {
    json!({"messages": [{"role": "user", "content": content}], "stream": false})
}

fn refusal(client: &Client, path: &str, body: &Value) -> String {
    let answer = client.post(path, body);
    assert_eq!(answer.status, 400, "{}", answer.text);
    answer.text
}

#[test]
fn each_api_puts_images_among_the_text_and_in_tool_results() {
    let (_server, client) = start_seeing(1, Options::default());
    let [first, second] = [png(2, 1, 10), png(1, 3, 20)];
    let text = |text| json!({"type": "text", "text": text});
    let block = |file| json!({"type": "image", "source": {"type": "base64", "data": STANDARD.encode(file)}});
    let input = |file| json!({"type": "input_image", "image_url": url(file)});
    let calls = json!([{"id": "1", "function": {"name": "f", "arguments": {}}}]);
    let chat = json!({"messages": [
        {"role": "user", "content": [text("a"), text("b"), image_url(&url(&first)), text("c")]},
        {"role": "assistant", "tool_calls": calls},
        {"role": "tool", "content": [image_url(&url(&second)), text("d")]},
    ]});
    let responses = json!({"input": [
        {"role": "user", "content": [text("a"), text("b"), input(&first), text("c")]},
        {"type": "function_call", "call_id": "1", "name": "f", "arguments": "{}"},
        {"type": "function_call_output", "call_id": "1", "output": [input(&second), text("d")]},
    ]});
    let messages = json!({"messages": [
        {"role": "user", "content": [text("a"), text("b"), block(&first), text("c")]},
        {"role": "assistant", "content": [{"type": "tool_use", "id": "1", "name": "f", "input": {}}]},
        {"role": "user", "content": [{"type": "tool_result", "tool_use_id": "1", "content": [block(&second), text("d")]}]},
    ]});
    let ollama = json!({"stream": false, "messages": [
        {"role": "user", "content": "c", "images": [STANDARD.encode(&first)]},
        {"role": "assistant", "tool_calls": calls},
        {"role": "tool", "content": "d", "images": [STANDARD.encode(&second)]},
    ]});
    let requests = [(CHAT, &chat), (RESPONSES, &responses), (MESSAGES, &messages), ("/api/chat", &ollama)];
    for (path, body) in requests {
        client.ok(path, body);
        let before = if path == "/api/chat" { "" } else { "a\nb" };
        let expected = format!("[user {before}{{##}}c][assistant {}][tool {{###}}d]", call("f", "{}"));
        assert!(client.prompt().starts_with(&expected), "{path}: {}", client.prompt());
    }
    assert_eq!(*client.stage.encoded.lock().unwrap(), [[10; 3], [20; 3]]);
    let usage = &client.ok(MESSAGES, &messages)["usage"];
    let read = usage["input_tokens"].as_u64().unwrap() + usage["cache_read_input_tokens"].as_u64().unwrap();
    assert_eq!(client.ok("/v1/messages/count_tokens", &messages)["input_tokens"], read);
    assert_eq!(client.get("/props").json()["modalities"]["vision"], true);
}

#[test]
fn a_stored_response_keeps_its_images_and_ollamas_context_does_not() {
    let (_server, client) = start_seeing(1, Options::default());
    let input = json!([{"role": "user", "content": [{"type": "input_image", "image_url": url(&png(2, 2, 0))}]}]);
    let id = client.ok(RESPONSES, &json!({"input": input}))["id"].take();
    client.ok(RESPONSES, &json!({"previous_response_id": id, "input": "And?"}));
    assert!(client.prompt().starts_with("[user {####}]") && client.prompt().contains("And?"), "{}", client.prompt());

    let mut body = json!({"prompt": "a", "images": [STANDARD.encode(png(2, 1, 1))], "stream": false});
    body["context"] = client.ok("/api/generate", &body)["context"].take();
    client.ok("/api/generate", &body);
    assert!(client.text_seen().starts_with("[user {}a]") && client.text_seen().contains("[user {##}a]"));
    assert!(refusal(&client, "/api/generate", &with(body, json!({"raw": true, "context": null}))).contains("`raw`"));
}

#[test]
fn a_bad_image_is_refused_by_its_place_before_the_model_loads() {
    let (_server, client) = start_seeing(1, Options::default());
    let loads = client.stage.loads.load(std::sync::atomic::Ordering::SeqCst);
    let whole = png(20, 20, 0);
    let own_url = format!("http://{}/image.png", client.address);
    let cases = [
        (image_url(&own_url), "[0].image_url.url` must be data:image/TYPE;base64,BYTES; this server fetches no URL"),
        (json!({"type": "input_image", "file_id": "file-1"}), "send the image's bytes"),
        (json!({"type": "image", "source": {"type": "url", "url": own_url}}), "send the image's bytes"),
        (image_url("data:image/png;base64,cat.png"), "is not base64"),
        (image_url(&url(b"<svg/>")), "is not a PNG"),
        (image_url(&url(&whole[..whole.len() - 24])), "[0].image_url.url` is damaged"),
        (image_url(&url(&png(201, 1, 0))), "at most 200 times"),
    ];
    for (part, words) in cases {
        let message = refusal(&client, CHAT, &asking(json!([part])));
        assert!(message.contains(words), "{message}");
    }
    let system = json!({"messages": [{"role": "system", "content": [image_url(&url(&whole))]}]});
    assert!(refusal(&client, CHAT, &system).contains("only a user's message"));
    // Their damage would show if they were decoded.
    let many = vec![image_url(&url(&whole[..whole.len() - 24])); 3];
    assert!(refusal(&client, CHAT, &asking(many.into())).contains("images alone have 1200 tokens"));
    assert_eq!(client.stage.loads.load(std::sync::atomic::Ordering::SeqCst), loads);
}

#[test]
fn pictures_count_toward_the_memory_of_requests() {
    let (_server, client) = start_seeing(512, Options { request_bytes: 4 << 20, ..Options::default() });
    let images = |count| asking(vec![image_url(&url(&png(1, 1, 0))); count].into());
    assert!(refusal(&client, CHAT, &images(3)).contains("fewer or smaller images"));
    client.ok(CHAT, &images(2));
}

#[test]
fn a_model_without_an_encoder_names_the_remedy_and_leaves_a_tools_image_out() {
    let (_server, client) = start_with(QWEN_JSON);
    let content = json!([image_url(&url(&png(1, 1, 0)))]);
    assert!(refusal(&client, CHAT, &asking(content.clone())).contains("--mmproj"));
    client.ok(CHAT, &json!({"messages": [{"role": "tool", "content": content}]}));
    assert!(client.prompt().contains("cannot be shown"));
    assert_eq!(client.get("/props").json()["modalities"]["vision"], false);
}

#[test]
fn an_image_in_another_api_s_form_is_refused_and_not_dropped() {
    let (_server, clients) = start_all(vec![about("m")], &vocabulary(&[]), 1, Options::default());
    let chat = json!({"messages": [{"role": "user", "content": "a", "images": ["AAAA"]}]});
    assert!(refusal(&clients[0], CHAT, &chat).contains("image_url"));
    let text = json!({"prompt": "a", "image_data": [{"id": 1, "data": "AAAA"}]});
    assert!(refusal(&clients[0], "/completion", &text).contains("chat's message"));
}

#[test]
fn a_model_that_embeds_is_not_asked_for_text() {
    let about = About { task: Task::Embed(engine::Pooling::Mean), ..about("vectors") };
    let (_server, clients) = start_all(vec![about], &vocabulary(&[]), 1, Options::default());
    for (path, body) in [(CHAT, hello()), ("/v1/messages/count_tokens", hello()), (TEXT, json!({"prompt": "a"}))] {
        assert!(refusal(&clients[0], path, &body).contains("call /v1/embeddings"), "{path}");
    }
    assert_eq!(clients[0].get("/v1/models").json()["data"][0]["task"], "embed");
}
