//! Translates between each API's JSON and the server's jobs.

pub mod chat;
pub mod completions;
mod content;
pub mod embeddings;
mod infill;
pub mod llama;
pub mod messages;
pub mod ollama;
mod options;
pub mod responses;
mod sampling;
mod stages;
mod toolbox;
mod tools;
mod unsupported;

use engine::Task;
use rand::distr::{Alphanumeric, SampleString};
use serde_json::{Value, json};

use crate::job::Job;
use crate::model::About;
use crate::respond::Wire;
use crate::run::{Ending, Usage};
use crate::service::{Service, now};
use crate::site::{Entry, Site, Work};

/// A request that has been understood.
pub struct Call {
    pub job: Job,
    pub wire: Box<dyn Wire>,
    pub stream: bool,
}

fn new_id(prefix: &str) -> String {
    format!("{prefix}{}", Alphanumeric.sample_string(&mut rand::rng(), 24))
}

/// It has OpenAI's fields, Anthropic's, and the context's size under each name that clients look for.
pub fn model(entry: &Entry, site: &Site) -> Value {
    let (name, context) = (&entry.about().name, entry.context());
    let task = match entry.about().task {
        Task::Generate => "generate",
        Task::Rank { .. } => "rank",
        _ => "embed",
    };
    let described = json!({
        "id": name, "object": "model", "created": site.common.started_at, "owned_by": "powerinfer",
        "type": "model", "display_name": name, "created_at": "1970-01-01T00:00:00Z", "lifecycle": "active",
        "context_length": context, "max_model_len": context, "max_input_tokens": context, "task": task,
    });
    with_capabilities(described, entry.about())
}

/// Adds what a model can do, in Ollama's words and with llama.cpp's for images.
pub fn with_capabilities(mut described: Value, about: &About) -> Value {
    let images = about.images.iter().flat_map(|_| ["vision", "multimodal"]);
    described["capabilities"] = [Work::of(about).capability()].into_iter().chain(images).collect();
    if let Some(dimensions) = about.dimensions {
        described["dimensions"] = dimensions.into();
    }
    described
}

pub fn model_list(site: &Site) -> Value {
    let models: Vec<Value> = site.models().iter().map(|entry| model(entry, site)).collect();
    let id = |index: usize| models[index]["id"].clone();
    json!({"object": "list", "data": models, "has_more": false, "first_id": id(0), "last_id": id(models.len() - 1)})
}

/// Adds to a string that may not exist yet.
fn append(place: &mut Value, more: &str) {
    match place {
        Value::String(text) => text.push_str(more),
        _ => *place = more.into(),
    }
}

/// Adds to an array that may not exist yet.
fn extend(place: &mut Value, more: impl IntoIterator<Item = Value>) {
    match place {
        Value::Array(items) => items.extend(more),
        _ => *place = more.into_iter().collect(),
    }
}

/// What chat and text completions wrap their choices in.
struct Envelope {
    id: String,
    created: u64,
    model: String,
    include_usage: bool,
}

impl Envelope {
    fn new(id_prefix: &str, body: &crate::fields::Field, service: &Service) -> crate::error::Result<Self> {
        let include_usage = body.get("stream_options").get("include_usage").boolean()?.unwrap_or(false);
        Ok(Envelope { id: new_id(id_prefix), created: now(), model: service.name().into(), include_usage })
    }

    fn wrap(&self, object: &str, choices: Vec<Value>, usage: Option<Usage>) -> Value {
        let mut whole = json!({"id": self.id, "object": object, "created": self.created, "model": self.model});
        whole["choices"] = choices.into();
        if let Some(Usage { prompt, cached, generated, reasoning, .. }) = usage {
            whole["usage"] = json!({
                "prompt_tokens": prompt, "completion_tokens": generated, "total_tokens": prompt + generated,
                "prompt_tokens_details": {"cached_tokens": cached},
                "completion_tokens_details": {"reasoning_tokens": reasoning},
            });
        } else if self.include_usage {
            whole["usage"] = Value::Null;
        }
        whole
    }

    fn close(&self, chunk_object: &str, usage: Usage, events: &mut crate::respond::Events) {
        if self.include_usage {
            events.data(|| self.wrap(chunk_object, Vec::new(), Some(usage)));
        }
        events.raw("data: [DONE]\n\n");
    }
}

fn finish_reason(ending: &Ending) -> &'static str {
    match ending {
        Ending::Natural | Ending::StopString(_) => "stop",
        Ending::Length => "length",
        Ending::ToolCalls => "tool_calls",
    }
}

/// What each token or alternative in a [`logprob_entry`] takes.
const LOGPROB_BYTES: usize = 800;

/// A token and its alternatives, as chat completions and responses give them.
fn logprob_entry(tokenizer: &text::Tokenizer, sampled: &text::Sampled) -> Option<Value> {
    let entry = |id: u32, logprob: f32| json!({"token": token_label(tokenizer, id), "logprob": finite(logprob), "bytes": tokenizer.piece(id)});
    let logprobs = sampled.logprobs.as_ref()?;
    let mut chosen = entry(sampled.token, logprobs.chosen);
    chosen["top_logprobs"] = logprobs.top.iter().map(|&(id, logprob)| entry(id, logprob)).collect();
    Some(chosen)
}

/// Tells apart the tokens that have no text, or only part of a character.
fn token_label(tokenizer: &text::Tokenizer, id: u32) -> String {
    match std::str::from_utf8(tokenizer.piece(id)) {
        Ok("") => tokenizer.vocabulary().tokens[id as usize].clone(),
        Ok(text) => text.into(),
        Err(_) => tokenizer.piece(id).iter().fold("bytes:".into(), |label, byte| format!("{label}\\x{byte:02x}")),
    }
}

/// JSON has no infinity, and this is OpenAI's stand-in for it.
fn finite(logprob: f32) -> f32 {
    logprob.max(-9999.0)
}
