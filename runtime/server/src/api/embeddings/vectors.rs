//! The routes that give a vector for each input.

use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use serde_json::{Value, json};

use super::inputs::{Inputs, in_parts};
use super::{Order, Results};
use crate::api::ollama::keep_alive;
use crate::error::Result;
use crate::fields::Field;
use crate::job::Stay;
use crate::service::Service;
use crate::visit::Visit;

/// A number as a float, and as the longest text that one has in JSON.
const NUMBER_BYTES: usize = 4 + 16;
/// The text around a vector.
const ITEM_BYTES: usize = 64;

/// What a request wants done to each vector.
#[derive(Clone, Copy)]
struct Form {
    dimensions: usize,
    is_normalised: bool,
    is_base64: bool,
}

impl Form {
    fn read(body: &Field, service: &Service) -> Result<Self> {
        let most = service.model.about.dimensions.unwrap_or_default();
        let format = body.get("encoding_format");
        let is_base64 = match format.string()? {
            None | Some("float") => false,
            Some("base64") => true,
            Some(_) => return Err(format.must_be("\"float\" or \"base64\"")),
        };
        let norm = body.get("embd_normalize");
        let is_normalised = match norm.integer(i64::MIN..=i64::MAX)? {
            None | Some(2) => true,
            Some(-1) => false,
            Some(_) => return Err(norm.must_be("2 for a length of 1, or -1 for the model's own")),
        };
        let dimensions = body.get("dimensions").integer(1..=most as i64)?.map_or(most, |count| count as usize);
        Ok(Form { dimensions, is_normalised, is_base64 })
    }

    /// A `Value` would print each number in 64 bits, and take several times the memory.
    fn write(&self, mut vector: Vec<f32>) -> String {
        vector.truncate(self.dimensions);
        let length = vector.iter().map(|&x| f64::from(x).powi(2)).sum::<f64>().sqrt();
        if self.is_normalised && length > 0.0 {
            vector.iter_mut().for_each(|x| *x = (f64::from(*x) / length) as f32);
        }
        if self.is_base64 {
            return format!("\"{}\"", STANDARD.encode(Vec::from_iter(vector.iter().flat_map(|x| x.to_le_bytes()))));
        }
        serde_json::to_string(&vector).expect("numbers serialise")
    }

    /// An array between two texts. `item` is given each vector's index and its JSON.
    fn write_all(&self, around: [&str; 2], vectors: Vec<Vec<f32>>, item: fn(usize, String) -> String) -> String {
        let mut text = format!("{}[", around[0]);
        for (index, vector) in vectors.into_iter().enumerate() {
            text += if index > 0 { "," } else { "" };
            text += &item(index, self.write(vector));
        }
        text + "]" + around[1]
    }
}

/// An object's JSON up to the value of one more key.
fn opened(object: Value, key: &str) -> String {
    let mut text = object.to_string();
    text.pop();
    format!("{text},\"{key}\":")
}

/// `may_be_empty` lets a request with no input only load the model, or unload it, as Ollama's does.
fn order(
    body: &Field,
    field: &Field,
    may_be_empty: bool,
    service: &Service,
    visit: &Visit,
    write: impl FnOnce(Results) -> String + Send + 'static,
) -> Result<Order> {
    let is_empty = may_be_empty && (!field.exists() || *field.value == "");
    let passages = if is_empty { Vec::new() } else { Inputs::new(body, service, visit)?.all(field)? };
    if passages.is_empty() && !may_be_empty {
        return Err(field.error("is empty; give it at least one text"));
    }
    let each_bytes = service.model.about.dimensions.unwrap_or_default() * NUMBER_BYTES + ITEM_BYTES;
    visit.reply.hold(passages.len() * each_bytes).map_err(in_parts)?;
    let stay = if may_be_empty { keep_alive::read(&body.get("keep_alive"))? } else { Stay::Usual };
    Ok(Order { passages, stay, write: Box::new(write) })
}

pub fn openai(body: &Field, service: &Service, visit: &Visit) -> Result<Order> {
    let form = Form::read(body, service)?;
    let model = service.name().to_owned();
    order(
        body,
        &body.first(&["input", "content"]),
        false,
        service,
        visit,
        move |Results { vectors, tokens, .. }| {
            let head =
                json!({"object": "list", "model": model, "usage": {"prompt_tokens": tokens, "total_tokens": tokens}});
            let item = |index, vector| format!(r#"{{"object":"embedding","index":{index},"embedding":{vector}}}"#);
            form.write_all([&opened(head, "data"), "}"], vectors, item)
        },
    )
}

/// llama.cpp gives a list of vectors for each input, which has one where they are pooled.
pub fn llama(body: &Field, service: &Service, visit: &Visit) -> Result<Order> {
    let form = Form { is_base64: false, ..Form::read(body, service)? };
    order(body, &body.first(&["content", "input"]), false, service, visit, move |results| {
        form.write_all([""; 2], results.vectors, |index, vector| {
            format!(r#"{{"index":{index},"embedding":[{vector}]}}"#)
        })
    })
}

/// Both llama.cpp's clients, and OpenAI's that lack the prefix, come to `/embeddings`.
pub fn unprefixed(body: &Field, service: &Service, visit: &Visit) -> Result<Order> {
    if body.get("content").exists() { llama(body, service, visit) } else { openai(body, service, visit) }
}

pub fn ollama(body: &Field, service: &Service, visit: &Visit) -> Result<Order> {
    let form = Form { is_base64: false, ..Form::read(body, service)? };
    let model = service.name().to_owned();
    order(body, &body.get("input"), true, service, visit, move |Results { vectors, tokens, load_ns, total_ns }| {
        let head =
            json!({"model": model, "total_duration": total_ns, "load_duration": load_ns, "prompt_eval_count": tokens});
        form.write_all([&opened(head, "embeddings"), "}"], vectors, |_, vector| vector)
    })
}

/// Ollama's older route takes one text, and leaves its vector's length as the model gave it.
pub fn ollama_legacy(body: &Field, service: &Service, visit: &Visit) -> Result<Order> {
    let form = Form { is_base64: false, is_normalised: false, ..Form::read(body, service)? };
    let prompt = body.get("prompt");
    if prompt.string()?.is_none() {
        body.get("input").refuse("send it to /api/embed, or give one text as `prompt`")?;
    }
    order(body, &prompt, true, service, visit, move |mut results| {
        format!(r#"{{"embedding":{}}}"#, form.write(results.vectors.pop().unwrap_or_default()))
    })
}
