//! A scripted model, a server for it, and a client.

use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use engine::{Limits, Row, Seen, StepError, Stepper};
use images::{Optics, Picture};
use powerinfer_server::{About, Options, Parts, Server};
use serde_json::{Value, json};
use text::{Encoding, TokenType, Tokenizer, Vocabulary};

pub const CHAT: &str = "/v1/chat/completions";
pub const TEXT: &str = "/v1/completions";
pub const RESPONSES: &str = "/v1/responses";
pub const MESSAGES: &str = "/v1/messages";
pub const CONTEXT: usize = 1024;

/// Bytes are their own ids. These follow, and the model replies after `<|reply|>`.
const SPECIAL: [&str; 6] = ["<|reply|>", "<|im_end|>", "<think>", "</think>", "<tool_call>", "</tool_call>"];
const REPLY: u32 = 256;
const END: u32 = 257;
const PAGE: usize = 16;

pub const QWEN_JSON: &str =
    r#"<tool_call>{"name": "{{ c.name }}", "arguments": {{ c.arguments | tojson }}}</tool_call>"#;
pub const QWEN_XML: &str = "<tool_call><function={{ c.name }}>{% for k, v in c.arguments | items %}\
                            <parameter={{ k }}>{{ v }}</parameter>{% endfor %}</function></tool_call>";
pub const LLAMA: &str = r#"{"name": "{{ c.name }}", "parameters": {{ c.arguments | tojson }}}"#;

/// A template that writes each call `c` as `call` does.
pub fn template(call: &str) -> Option<String> {
    let before = "{% for t in tools or [] %}[tool {{ t.function.name }}]{% endfor %}{% for m in messages %}\
                  [{{ m.role }} {% if m.reasoning_content %}({{ m.reasoning_content }}){% endif %}{{ m.content }}\
                  {% for c in (m.tool_calls or []) | map(attribute='function') %}";
    let after = "{% endfor %}]{% endfor %}{% if enable_thinking is false %}<think></think>{% endif %}<|reply|>";
    Some([before, call, after].concat())
}

pub fn vocabulary(more: &[&str]) -> Vocabulary {
    let special = SPECIAL.iter().chain(more).map(|&token| token.into());
    let tokens: Vec<String> = (0..256).map(|byte| format!("<0x{byte:02X}>")).chain(special).collect();
    let added = vec![TokenType::UserDefined; 4 + more.len()];
    let token_types = [&[TokenType::Byte; 256][..], &[TokenType::Control; 2], &added].concat();
    Vocabulary { scores: vec![0.0; tokens.len()], tokens, token_types, eos: Some(END), ..Vocabulary::default() }
}

#[derive(Default)]
pub struct Stage {
    script: Mutex<Vec<u32>>,
    /// What the model writes where a grammar forbids the script, to get out as soon as it can. The last is its favourite.
    ways_out: Mutex<Vec<u32>>,
    prompt: Mutex<Vec<u32>>,
    seen: Mutex<Vec<u32>>,
    /// Steps wait while a test holds this.
    pub gate: Mutex<()>,
    pub steps: AtomicUsize,
    pub loads: AtomicUsize,
    pub lacks_gpu_memory: Mutex<Option<Box<dyn Fn() -> bool + Send>>>,
    pub fault: Mutex<Option<String>>,
    optics: Option<Optics>,
    /// The first pixel of each picture that was encoded.
    pub encoded: Mutex<Vec<[u8; 3]>>,
}

struct Model {
    vocabulary: usize,
    cache: Vec<u32>,
    stage: Arc<Stage>,
}

impl Stepper for Model {
    fn limits(&self) -> Limits {
        let pages = self.cache.len() / PAGE;
        Limits {
            vocabulary: self.vocabulary,
            context: CONTEXT,
            pages,
            page_tokens: PAGE,
            slots: 0,
            decode_rows: 4,
            prefill_rows: 64,
            long_rows: 64,
            long_above: 64,
        }
    }

    fn optics(&self) -> Option<&Optics> {
        self.stage.optics.as_ref()
    }

    fn see(&mut self, picture: &Picture) -> Result<Seen, StepError> {
        self.stage.encoded.lock().unwrap().extend(picture.rgb().first_chunk());
        Ok(Seen { grid: picture.grid(self.optics().unwrap()), floats: Vec::new() })
    }

    fn step(&mut self, rows: &[Row], pages: &[&[u32]], logits: &mut dyn FnMut(usize, &[f32])) -> Result<(), StepError> {
        self.stage.steps.fetch_add(1, Ordering::SeqCst);
        drop(self.stage.gate.lock());
        if let Some(fault) = self.stage.fault.lock().unwrap().clone() {
            return Err(StepError::Fault(fault));
        }
        for (index, row) in rows.iter().enumerate() {
            let slot = |at: usize| pages[row.sequence][at / PAGE] as usize * PAGE + at % PAGE;
            self.cache[slot(row.position as usize)] = row.token;
            if !row.wants_logits {
                continue;
            }
            let seen: Vec<u32> = (0..=row.position as usize).map(|at| self.cache[slot(at)]).collect();
            let start = seen.iter().position(|&token| token == REPLY).map_or(0, |at| at + 1);
            let mut values = vec![0.0; self.vocabulary];
            let ways_out = self.stage.ways_out.lock().unwrap().clone().into_iter().chain([END]);
            ways_out.enumerate().for_each(|(rank, token)| values[token as usize] = 1.0 + rank as f32 / 10.0);
            let next = self.stage.script.lock().unwrap().get(seen.len() - start).copied().unwrap_or(END);
            values[next as usize] = 20.0;
            *self.stage.prompt.lock().unwrap() = seen[..start].to_vec();
            *self.stage.seen.lock().unwrap() = seen;
            logits(index, &values);
        }
        Ok(())
    }
}

pub struct Answer {
    pub status: u16,
    pub headers: ureq::http::HeaderMap,
    pub text: String,
}

impl Answer {
    pub fn json(&self) -> Value {
        serde_json::from_str(&self.text).unwrap_or_else(|_| panic!("not JSON: {}", self.text))
    }

    pub fn events(&self) -> Vec<Value> {
        let data = self.text.lines().filter_map(|line| line.strip_prefix("data: ")).filter(|&data| data != "[DONE]");
        data.map(|data| serde_json::from_str(data).unwrap()).collect()
    }
}

pub struct Client {
    pub address: std::net::SocketAddr,
    pub stage: Arc<Stage>,
    tokenizer: Tokenizer,
}

pub fn start(options: Options) -> (Server, Client) {
    start_knowing(&[], options)
}

/// The model has `more` tokens.
pub fn start_knowing(more: &[&str], options: Options) -> (Server, Client) {
    start_on(vocabulary(more), options)
}

struct Scripted {
    vocabulary: Vocabulary,
    stage: Arc<Stage>,
}

impl Parts for Scripted {
    fn vocabulary(&self) -> Result<Vocabulary, String> {
        Ok(self.vocabulary.clone())
    }

    fn load(&self) -> Result<Box<dyn Stepper>, String> {
        self.stage.loads.fetch_add(1, Ordering::SeqCst);
        let vocabulary = self.vocabulary.tokens.len();
        Ok(Box::new(Model { vocabulary, cache: vec![0; 4 * CONTEXT], stage: self.stage.clone() }))
    }

    fn lacks_gpu_memory(&self) -> bool {
        self.stage.lacks_gpu_memory.lock().unwrap().as_ref().is_some_and(|lacks| lacks())
    }
}

pub fn about(name: &str) -> About {
    About { name: name.into(), context: CONTEXT, ..About::default() }
}

pub fn model(about: About, vocabulary: &Vocabulary, parallel: usize) -> (powerinfer_server::Model, Arc<Stage>) {
    let stage = Arc::new(Stage { optics: about.images.clone(), ..Stage::default() });
    let parts = Box::new(Scripted { vocabulary: vocabulary.clone(), stage: stage.clone() });
    (powerinfer_server::Model { about, parts, parallel, disk_cache: None }, stage)
}

pub fn start_on(vocabulary: Vocabulary, options: Options) -> (Server, Client) {
    let (server, mut clients) = start_all(vec![about("powerinfer")], &vocabulary, 4, options);
    (server, clients.remove(0))
}

/// Each client directs one model.
pub fn start_all(all: Vec<About>, vocabulary: &Vocabulary, parallel: usize, options: Options) -> (Server, Vec<Client>) {
    let (models, stages): (Vec<_>, Vec<_>) = all.into_iter().map(|about| model(about, vocabulary, parallel)).unzip();
    let server = Server::start(models, Options { port: 0, ..options }).unwrap();
    let client =
        |stage| Client { address: server.address(), stage, tokenizer: Tokenizer::new(vocabulary.clone()).unwrap() };
    let clients: Vec<Client> = stages.into_iter().map(client).collect();
    clients.iter().for_each(|client| client.get_out_by("17{\n,]}\"</tool_call>"));
    (server, clients)
}

pub fn start_with(call: &str) -> (Server, Client) {
    start(Options { chat_template: template(call), ..Options::default() })
}

impl Client {
    pub fn script(&self, reply: &str) -> &Self {
        // Spaces go by another name in SentencePiece, and this vocabulary has only their byte.
        let words: Vec<Vec<u32>> = reply.split(' ').map(|word| self.tokenizer.encode(word, Encoding::FULL)).collect();
        *self.stage.script.lock().unwrap() = words.join(&32);
        self
    }

    pub fn get_out_by(&self, tokens: &str) {
        *self.stage.ways_out.lock().unwrap() = self.tokenizer.encode(tokens, Encoding::FULL);
    }

    /// All that the model read last.
    pub fn seen(&self) -> Vec<u32> {
        self.stage.seen.lock().unwrap().clone()
    }

    pub fn text_seen(&self) -> String {
        let bytes: Vec<u8> = self.seen().iter().flat_map(|&id| self.tokenizer.spelling(id)).copied().collect();
        String::from_utf8_lossy(&bytes).replace('▁', " ")
    }

    /// What the model read last.
    pub fn prompt(&self) -> String {
        self.tokenizer.decode(&self.stage.prompt.lock().unwrap()).replace('▁', " ")
    }

    pub fn send(&self, method: &str, path: &str, headers: &[(&str, &str)], body: &str) -> Answer {
        let request = ureq::http::Request::builder().method(method).uri(format!("http://{}{path}", self.address));
        let request = headers.iter().fold(request, |request, &(name, value)| request.header(name, value));
        let agent = ureq::Agent::config_builder().http_status_as_error(false).proxy(None).build().new_agent();
        let (head, mut body) = agent.run(request.body(body).unwrap()).unwrap().into_parts();
        Answer { status: head.status.as_u16(), headers: head.headers, text: body.read_to_string().unwrap() }
    }

    pub fn get(&self, path: &str) -> Answer {
        self.send("GET", path, &[], "")
    }

    pub fn post(&self, path: &str, body: &Value) -> Answer {
        self.send("POST", path, &[], &body.to_string())
    }

    pub fn ok(&self, path: &str, body: &Value) -> Value {
        let answer = self.post(path, body);
        assert_eq!(answer.status, 200, "{}", answer.text);
        answer.json()
    }

    /// Asks whole and streamed, checks that they agree, and gives `reasoning|content|calls|finish`.
    pub fn chat(&self, options: Value) -> String {
        let request = with(hello(), options);
        let show = |choices: Vec<&Value>, key: &str| {
            let joined = |field: &str| choices.iter().filter_map(|c| c[key][field].as_str()).collect::<String>();
            let calls = choices.iter().filter_map(|c| c[key]["tool_calls"].as_array()).flatten();
            let calls = calls.flat_map(|call| ["name", "arguments"].map(|field| call["function"][field].as_str()));
            let (calls, finish) = (calls.flatten().collect::<String>(), &choices.last().unwrap()["finish_reason"]);
            format!("{}|{}|{calls}|{}", joined("reasoning_content"), joined("content"), finish.as_str().unwrap())
        };
        let whole = show(vec![&self.ok(CHAT, &request)["choices"][0]], "message");
        let events = self.post(CHAT, &with(request, json!({"stream": true}))).events();
        assert_eq!(show(events.iter().map(|event| &event["choices"][0]).collect(), "delta"), whole);
        whole
    }

    pub fn metric(&self, name: &str) -> f64 {
        let (text, name) = (self.get("/metrics").text, format!("powerinfer_{name} "));
        text.lines().find_map(|line| line.strip_prefix(&name)).unwrap().parse().unwrap()
    }
}

pub fn call(name: &str, arguments: &str) -> String {
    format!(r#"<tool_call>{{"name": "{name}", "arguments": {arguments}}}</tool_call>"#)
}

/// The events' types, without repeats.
pub fn outline(events: &[Value]) -> String {
    let mut types: Vec<&str> = events.iter().map(|event| event["type"].as_str().unwrap()).collect();
    types.dedup();
    types.join(" ").replace("response.", "")
}

pub fn hello() -> Value {
    json!({"messages": [{"role": "user", "content": "Hi"}], "temperature": 0})
}

pub fn with(mut request: Value, options: Value) -> Value {
    request.as_object_mut().unwrap().extend(options.as_object().unwrap().clone());
    request
}

pub fn wait_until(condition: impl Fn() -> bool) {
    while !condition() {
        std::thread::sleep(Duration::from_millis(2));
    }
}
