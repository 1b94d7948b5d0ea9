//! Models that embed and rank, alone and beside one that chats.

use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, Mutex};

use base64::Engine;
use engine::{Limits, Passage, Pooling, Row, StepError, Stepper, Task};
use powerinfer_server::{About, Model, Options, Parts, Server};
use serde_json::{Value, json};
use text::{TokenType, TokenizerKind, Vocabulary};

use crate::harness::*;

const EMBED: &str = "/v1/embeddings";
const RERANK: &str = "/v1/rerank";
const LONGEST: usize = 12;
const TOKENS: [&str; 12] = ["[UNK]", "[CLS]", "[SEP]", "▁a", "▁b", "▁c", "▁q", "▁nan", "▁[", "▁]", "▁sep", "▁:"];

/// A vector is (3, 4, the number of tokens), and a score is the share of them that are `a`.
#[derive(Clone, Default)]
struct Encoder {
    ranks: bool,
    seen: Arc<Mutex<Vec<String>>>,
    gate: Arc<Mutex<()>>,
    loads: Arc<AtomicUsize>,
}

impl Stepper for Encoder {
    fn limits(&self) -> Limits {
        Limits {
            vocabulary: TOKENS.len(),
            context: LONGEST,
            pages: 1,
            page_tokens: 32,
            slots: 0,
            decode_rows: 1,
            prefill_rows: LONGEST,
            long_rows: LONGEST,
            long_above: LONGEST,
        }
    }

    fn step(&mut self, _: &[Row], _: &[&[u32]], _: &mut dyn FnMut(usize, &[f32])) -> Result<(), StepError> {
        Err(StepError::Refused("this model only embeds".into()))
    }

    fn embed(&mut self, passages: &[&Passage]) -> Result<Vec<Vec<f32>>, StepError> {
        let result = |Passage { tokens, second }: &Passage| {
            let mut words: Vec<_> = tokens.iter().map(|&id| TOKENS[id as usize].trim_start_matches('▁')).collect();
            second.iter().for_each(|&start| words.insert(start, "|"));
            self.seen.lock().unwrap().push(words.join(" "));
            let count = if words.contains(&"nan") { f32::NAN } else { tokens.len() as f32 };
            let share = words.iter().filter(|&&word| word == "a").count() as f32 / count;
            if self.ranks { vec![share] } else { vec![3.0, 4.0, count] }
        };
        let results = passages.iter().copied().map(result).collect();
        drop(self.gate.lock());
        Ok(results)
    }
}

impl Parts for Encoder {
    fn vocabulary(&self) -> Result<Vocabulary, String> {
        let kind = |token: &str| if token.starts_with('[') { TokenType::Control } else { TokenType::Normal };
        Ok(Vocabulary {
            kind: TokenizerKind::WordPiece,
            tokens: TOKENS.map(String::from).into(),
            token_types: TOKENS.map(kind).into(),
            lowercase: true,
            unk: Some(0),
            bos: Some(1),
            closing: Some(2),
            add_bos: true,
            ..Vocabulary::default()
        })
    }

    fn load(&self) -> Result<Box<dyn Stepper>, String> {
        self.loads.fetch_add(1, Ordering::SeqCst);
        Ok(Box::new(self.clone()))
    }
}

struct Scene {
    server: Server,
    encoder: Encoder,
}

/// A name's first letter tells its kind: an embedder, a ranker of pairs, one with a template, or else a chat model.
fn serve(names: &[&str], options: Options) -> (Scene, Client) {
    let encoder = Encoder::default();
    let describe = |&name: &&str| {
        let rank =
            |template: Option<&str>| Task::Rank { pooling: Pooling::First, template: template.map(String::from) };
        let (task, dimensions) = match &name[..1] {
            "e" => (Task::Embed(Pooling::Mean), Some(3)),
            "r" => (rank(None), None),
            "t" => (rank(Some("[CLS]{query}:{document}:[SEP]")), None),
            _ => {
                let vocabulary = Vocabulary { chat_template: template(QWEN_JSON), ..vocabulary(&[]) };
                return model(About { host_bytes: 100, ..about(name) }, &vocabulary, 1).0;
            }
        };
        let parts = Box::new(Encoder { ranks: dimensions.is_none(), ..encoder.clone() });
        let about = About { task, dimensions, context: LONGEST, host_bytes: 4, ..about(name) };
        Model { about, parts, parallel: 1, disk_cache: None }
    };
    let server = Server::start(names.iter().map(describe).collect(), Options { port: 0, ..options }).unwrap();
    let (_, mut client) = start(Options::default());
    client.address = server.address();
    (Scene { server, encoder }, client)
}

impl Scene {
    /// Since this was last called.
    fn seen(&self) -> Vec<String> {
        std::mem::take(&mut self.encoder.seen.lock().unwrap())
    }
}

fn refusal(client: &Client, path: &str, body: Value) -> String {
    let answer = client.post(path, &body);
    assert_eq!(answer.status, 400, "{}", answer.text);
    let error = answer.json()["error"].take();
    error.as_str().or(error["message"].as_str()).unwrap().into()
}

fn loaded(client: &Client) -> String {
    let models = client.get("/api/ps").json();
    Vec::from_iter(models["models"].as_array().unwrap().iter().map(|model| model["name"].as_str().unwrap())).join(" ")
}

#[test]
fn openais_inputs_are_texts_or_ids_and_its_vectors_have_length_one() {
    let (scene, client) = serve(&["e"], Options::default());
    let answer = client.ok(EMBED, &json!({"model": "any", "input": ["a ".repeat(10), "B [SEP]", ""]}));
    assert_eq!(scene.seen()[1..], ["[CLS] b [ sep ] [SEP]", "[CLS] [SEP]"]);
    let first: Vec<f32> = serde_json::from_value(answer["data"][0]["embedding"].clone()).unwrap();
    assert_eq!(first, [3.0 / 13.0, 4.0 / 13.0, 12.0 / 13.0]);
    assert_eq!([&answer["data"][2]["index"], &answer["usage"]["total_tokens"]], [2, 20]);
    assert_eq!([&answer["model"], &answer["object"], &answer["data"][0]["object"]], ["e", "list", "embedding"]);
    for (input, seen) in [(json!("a"), "[CLS] a [SEP]"), (json!([3, 4]), "a b"), (json!([[3], [4, 2]]), "a,b [SEP]")] {
        client.ok(EMBED, &json!({"input": input}));
        assert_eq!(scene.seen().join(","), seen);
    }
    let vector = |options| client.ok(EMBED, &with(json!({"input": "a"}), options))["data"][0]["embedding"].take();
    assert_eq!(vector(json!({"dimensions": 2})), json!([0.6, 0.8]));
    let packed = vector(json!({"dimensions": 2, "encoding_format": "base64"}));
    let bytes = base64::engine::general_purpose::STANDARD.decode(packed.as_str().unwrap()).unwrap();
    assert_eq!(bytes, [0.6f32, 0.8].map(f32::to_le_bytes).concat());
    assert_eq!([client.metric("embedded_inputs_total"), client.metric("embedded_tokens_total")], [9.0, 34.0]);
    wait_until(|| client.metric("request_bytes") == 0.0);
}

#[test]
fn llama_cpps_and_ollamas_routes_have_their_own_shapes() {
    let (_scene, client) = serve(&["e"], Options::default());
    for path in ["/embedding", "/embeddings"] {
        let answer = client.ok(path, &json!({"content": ["a", "a b"], "embd_normalize": -1}));
        assert_eq!(answer[1], json!({"index": 1, "embedding": [[3.0, 4.0, 4.0]]}));
    }
    assert_eq!(client.ok("/embeddings", &json!({"input": "a"}))["object"], "list");
    let answer = client.ok("/api/embed", &json!({"model": "e:latest", "input": ["a", "b"], "dimensions": 2}));
    assert_eq!([&answer["embeddings"], &answer["prompt_eval_count"]], [&json!([[0.6, 0.8], [0.6, 0.8]]), &json!(6)]);
    assert_eq!(client.ok("/api/embeddings", &json!({"prompt": "a"})), json!({"embedding": [3.0, 4.0, 3.0]}));
    assert_eq!(client.ok("/api/embeddings", &json!({"prompt": ""})), json!({"embedding": []}));
    for path in ["/api/embed", "/api/generate"] {
        client.ok(path, &json!({"model": "e", "keep_alive": 0}));
        assert_eq!(loaded(&client), "");
        assert_eq!(client.ok("/api/embed", &json!({"input": []}))["embeddings"], json!([]));
        assert_eq!(loaded(&client), "e");
    }
}

#[test]
fn a_long_input_is_cut_only_where_the_request_asks() {
    let (scene, client) = serve(&["e"], Options::default());
    let long = json!({"input": ["a", "b ".repeat(10) + "c"]});
    for path in [EMBED, "/api/embed"] {
        let message = refusal(&client, path, long.clone());
        assert!(
            message.contains("`input[1]` has 13 tokens")
                && message.contains("limit is 12; split it, or set `truncate`")
        );
    }
    assert_eq!(scene.seen(), [""; 0]);
    client.ok("/api/embed", &with(long.clone(), json!({"truncate": true})));
    assert_eq!(scene.seen()[1], format!("[CLS] {}[SEP]", "b ".repeat(10)));
    client.ok(EMBED, &with(long, json!({"truncate_prompt_tokens": 3})));
    assert_eq!(scene.seen()[1], "[CLS] b [SEP]");
}

#[test]
fn bad_requests_name_their_field() {
    let (_scene, client) = serve(&["e", "r"], Options { request_bytes: 8 << 20, ..Options::default() });
    for (path, body, words) in [
        (EMBED, json!({}), "`input` is missing"),
        (EMBED, json!({"input": []}), "`input` is empty"),
        (EMBED, json!({"input": [[]]}), "`input[0]` is empty"),
        (EMBED, json!({"input": ["a", 7]}), "`input[1]` must be a string"),
        (EMBED, json!({"input": [[15339]]}), "check_embedding_ctx_length=False"),
        (EMBED, json!({"input": vec!["a"; 8193]}), "the limit is 8192"),
        (EMBED, json!({"input": "a", "dimensions": 4}), "`dimensions` must be a whole number from 1 to 3"),
        (EMBED, json!({"input": "a", "encoding_format": "int8"}), "`encoding_format`"),
        (EMBED, json!({"input": "a b", "truncate_prompt_tokens": 2}), "raise `truncate_prompt_tokens`"),
        (EMBED, json!({"input": " ".repeat(1 << 19)}), "4 MiB for requests; send its inputs in parts"),
        (RERANK, json!({"documents": ["a"]}), "`query` is missing"),
        (RERANK, json!({"query": "q", "documents": [{"title": "a"}]}), "`documents[0].text` is missing"),
        (RERANK, json!({"query": "q", "documents": ["a"], "top_n": 0}), "`top_n`"),
        (RERANK, json!({"query": "q ".repeat(9), "documents": ["a"], "truncate": true}), "shorten the query"),
    ] {
        let message = refusal(&client, path, body);
        assert!(message.contains(words), "{message}");
    }
    assert_eq!(loaded(&client), "");
    let answer = client.post(EMBED, &json!({"input": ["a", "nan"]}));
    assert!(answer.status == 500 && answer.text.contains("input 1"), "{}", answer.text);
}

#[test]
fn documents_come_back_by_their_scores() {
    let (scene, client) = serve(&["r"], Options::default());
    let request = json!({"query": "q", "documents": ["b", {"text": "a a a a"}, "a b c b"]});
    for path in [RERANK, "/rerank", "/reranking", "/v1/reranking", "/v2/rerank"] {
        let answer = client.ok(path, &request);
        let results =
            [(1, 0.5), (2, 0.125), (0, 0.0)].map(|(at, score)| json!({"index": at, "relevance_score": score}));
        assert_eq!([&answer["results"], &answer["usage"]["total_tokens"]], [&json!(results), &json!(21)]);
    }
    assert_eq!(scene.seen()[0], "[CLS] q [SEP] | b [SEP]");
    let best = client.ok(RERANK, &with(request.clone(), json!({"top_n": 1, "return_documents": true})));
    assert_eq!(best["results"], json!([{"index": 1, "relevance_score": 0.5, "document": {"text": "a a a a"}}]));
    assert_eq!(client.ok(RERANK, &json!({"query": "q", "texts": ["b"]})), json!([{"index": 0, "score": 0.0}]));
    assert_eq!(client.ok(RERANK, &json!({"query": "q", "documents": []}))["results"], json!([]));
    scene.seen();
    client.ok(RERANK, &with(request, json!({"max_tokens_per_doc": 2})));
    assert_eq!(scene.seen()[2], "[CLS] q [SEP] | a b [SEP]");
}

#[test]
fn a_template_keeps_its_own_tokens_and_the_users_text_stays_text() {
    let (scene, client) = serve(&["t"], Options::default());
    client.ok(RERANK, &json!({"query": "{document}", "documents": ["[SEP]"]}));
    assert_eq!(scene.seen(), ["[CLS] [UNK] [UNK] [UNK] : [ sep ] : [SEP]"]);
    let long = json!({"query": "q", "documents": ["a b c ".repeat(3)]});
    assert!(refusal(&client, RERANK, long.clone()).contains("`documents[0]` has 14 tokens with the query"));
    client.ok(RERANK, &with(long, json!({"truncate": true})));
    assert_eq!(scene.seen(), ["[CLS] q : a b c a b c a : [SEP]"]);
}

#[test]
fn each_request_finds_a_model_that_can_answer_it() {
    let (_scene, client) = serve(&["e", "chat", "r1", "r2"], Options::default());
    let request = with(hello(), json!({"input": "a", "query": "q", "documents": ["a"]}));
    let naming = |model: &str| with(request.clone(), json!({"model": model}));
    let chat = |model: &str| with(hello(), json!({"model": model}));
    for model in ["", "gpt-4"] {
        assert_eq!(
            [&client.ok(CHAT, &chat(model))["model"], &client.ok(EMBED, &naming(model))["model"]],
            ["chat", "e"]
        );
    }
    assert_eq!(["", "r2"].map(|model| client.ok(RERANK, &naming(model))["model"].take()), ["r1", "r2"]);
    let unknown = client.post(RERANK, &naming("x"));
    assert!(unknown.status == 404 && unknown.text.contains("has r1, r2"), "{}", unknown.text);
    for path in [CHAT, MESSAGES, "/api/chat", "/v1/messages/count_tokens"] {
        assert!(refusal(&client, path, chat("e")).ends_with("answers at /v1/embeddings; for a chat model, name chat"));
    }
    assert!(refusal(&client, EMBED, naming("chat")).starts_with("\"chat\" is a chat model"));
    assert!(refusal(&client, EMBED, naming("r1")).contains("/v1/rerank"));

    let shown = client.ok("/api/show", &json!({"model": "e"}));
    assert_eq!([&shown["capabilities"], &shown["model_info"][".embedding_length"]], [&json!(["embedding"]), &json!(3)]);
    let listed = client.get("/v1/models").json();
    assert_eq!(
        [0, 1, 2].map(|at| listed["data"][at]["capabilities"][0].clone()),
        ["embedding", "completion", "rerank"]
    );
    assert_eq!(["/props", "/props?model=e"].map(|path| client.get(path).json()["model_alias"].take()), ["chat", "e"]);

    let (_scene, client) = serve(&["chat"], Options::default());
    assert!(refusal(&client, EMBED, naming("x")).contains("needs an embedding model, and this server has none"));
}

#[test]
fn small_embedders_stay_beside_whichever_chat_model_is_loaded() {
    // One chat model already takes more than its share of this RAM.
    let ram = Options { ram_bytes: Some(130), host_cache_bytes: Some(40), ..Options::default() };
    for options in [ram, Options { most_loaded: 1, ..Options::default() }] {
        let (scene, client) = serve(&["a", "b", "e", "r"], options);
        for model in ["a", "b", "a"] {
            client.ok(CHAT, &with(hello(), json!({"model": model})));
            client.ok(EMBED, &json!({"input": "a"}));
            client.ok(RERANK, &json!({"query": "q", "documents": ["a"]}));
            assert_eq!(loaded(&client), format!("{model} e r"));
        }
        assert_eq!(scene.encoder.loads.load(Ordering::SeqCst), 2);
    }
    let (_scene, client) =
        serve(&["a", "e"], Options { ram_bytes: Some(102), host_cache_bytes: Some(0), ..Options::default() });
    client.ok(CHAT, &hello());
    client.ok(EMBED, &json!({"input": "a"}));
    assert_eq!(loaded(&client), "e");
}

#[test]
fn a_full_queue_is_429_and_a_client_that_leaves_cancels_its_texts() {
    use std::io::Write;

    let (scene, client) = serve(&["e"], Options { queue: 1, ..Options::default() });
    let gate = scene.encoder.gate.lock().unwrap();
    let body = json!({"input": vec!["a ".repeat(10); 5]}).to_string();
    let mut socket = std::net::TcpStream::connect(scene.server.address()).unwrap();
    write!(socket, "POST {EMBED} HTTP/1.1\r\nHost: localhost\r\nContent-Length: {}\r\n\r\n{body}", body.len()).unwrap();
    wait_until(|| !scene.seen().is_empty());
    assert_eq!(client.post(EMBED, &json!({"input": "b"})).status, 429);
    drop(socket);
    wait_until(|| client.metric("requests_cancelled_total") == 1.0 && client.metric("request_bytes") == 0.0);
    drop(gate);
    client.ok(EMBED, &json!({"input": "b"}));
    assert_eq!(scene.seen(), ["[CLS] b [SEP]"]);
}
