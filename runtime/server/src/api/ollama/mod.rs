//! Reads requests to Ollama's API, by giving them the shape that the other APIs have.

pub mod keep_alive;
mod models;
mod wire;

pub use models::{loaded, show, tags, version};
use serde_json::{Map, Value, json};
use text::{Encoding, Message, Role};
use wire::{OllamaWire, Route};

use super::infill::Marks;
use super::options::MaxTokens;
use super::{Call, chat, content, options, unsupported};
use crate::album::Album;
use crate::error::Result;
use crate::fields::Field;
use crate::job::{Conversation, Input, Stay};
use crate::service::Service;
use crate::visit::Visit;

/// The body with its `options` beside its other fields, without its messages, and with Ollama's own spellings replaced.
fn flattened(body: &Field) -> Result<Value> {
    let mut flat = body.get("options").object()?.cloned().unwrap_or_default();
    let own = body.object()?.into_iter().flatten();
    let apart = ["options", "format", "think", "messages"];
    let own = own.filter(|(key, value)| !value.is_null() && !apart.contains(&key.as_str()));
    flat.extend(own.map(|(key, value)| (key.clone(), value.clone())));
    if flat.get("num_predict").and_then(Value::as_f64).is_some_and(|count| count <= 0.0) {
        flat.shift_remove("num_predict");
    }
    let format = body.get("format");
    match format.value {
        Value::Null => None,
        Value::String(kind) if kind.is_empty() => None,
        Value::String(kind) if kind == "json" => flat.insert("response_format".into(), json!({"type": "json_object"})),
        Value::Object(_) => flat.insert("json_schema".into(), format.value.clone()),
        _ => return Err(format.must_be("\"json\" or a JSON Schema")),
    };
    let think = body.get("think");
    flat.insert(if think.value.is_string() { "reasoning_effort" } else { "think" }.into(), think.value.clone());
    Ok(flat.into())
}

/// A text after the `images` of its message or its request, where Ollama puts them.
fn illustrated(field: &Field, text: &str, role: Role, album: &mut Album) -> Result<String> {
    let images = field.get("images");
    let images = if *images.value == "" { Vec::new() } else { images.items()? };
    content::lines(images.iter().map(|image| content::image(image, role, album)).chain([Ok(text.into())]))
}

/// Clients leave empty content out, and name a result's tool in `tool_name`.
fn message(field: &Field, album: &mut Album) -> Result<Value> {
    let own = field.object()?.into_iter().flatten().filter(|(key, _)| *key != "images");
    let mut message: Map<String, Value> = own.map(|(key, value)| (key.clone(), value.clone())).collect();
    let text = field.get("content").string()?.unwrap_or_default();
    message.insert("content".into(), illustrated(field, text, content::role(&field.get("role"))?, album)?.into());
    message.extend(field.get("tool_name").string()?.map(|name| ("name".into(), name.into())));
    Ok(message.into())
}

pub fn chat(body: &Field, service: &Service, _: &Visit) -> Result<Call> {
    let mut album = service.album();
    let messages = body.get("messages").items()?;
    let messages: Vec<Value> = messages.iter().map(|field| message(field, &mut album)).collect::<Result<_>>()?;
    let mut flat = flattened(body)?;
    let Some(last) = messages.last() else { return call(&flat, Route::Chat, Input::Prompts(Vec::new()), service) };
    // A last message of the assistant's is the start of its reply.
    let has_calls = last["tool_calls"].as_array().is_some_and(|calls| !calls.is_empty());
    flat["continue_final_message"] = (last["role"] == "assistant" && !has_calls).into();
    flat["messages"] = messages.into();
    let (conversation, _) = chat::conversation(&Field::root(&flat), album)?;
    call(&flat, Route::Chat, Input::Chat(conversation.into()), service)
}

pub fn generate(body: &Field, service: &Service, _: &Visit) -> Result<Call> {
    body.get("template").refuse("start the server with --chat-template, or write the prompt whole and set `raw`")?;
    let mut flat = flattened(body)?;
    flat["images"].take();
    let text = |key: &str| body.get(key).string().map(Option::unwrap_or_default);
    let (prompt, system, suffix) = (text("prompt")?, text("system")?, text("suffix")?);
    service.check_size(prompt.len() + suffix.len())?;
    let is_raw = body.get("raw").boolean()? == Some(true);
    if is_raw || !suffix.is_empty() {
        for key in ["system", "context"] {
            body.get(key).refuse("it cannot go with `raw` or `suffix`, so put it into the prompt")?;
        }
        body.get("images").refuse("they need the chat template, so leave `raw` and `suffix` out")?;
    }
    let mut album = service.album();
    let said = illustrated(body, prompt, Role::User, &mut album)?;
    let has_images = said.len() > prompt.len();
    let plain = Route::Generate { gives_context: false };
    if !suffix.is_empty() {
        let marks = Marks::of(&service.tokenizer, "suffix")?;
        let encode = |text| service.tokenizer.encode(text, Encoding::PLAIN);
        let mut call =
            call(&flat, plain, Input::Prompts(vec![marks.prompt(&encode(prompt), &encode(suffix))]), service)?;
        call.job.end_also_at(&marks.ends());
        return Ok(call);
    } else if said.is_empty() {
        return call(&flat, plain, Input::Prompts(Vec::new()), service);
    } else if is_raw || service.template_source().is_empty() && system.is_empty() && !has_images {
        return call(&flat, plain, Input::Prompts(vec![service.tokenizer.encode_prompt(prompt)]), service);
    }
    let mut conversation =
        Conversation { album, earlier: options::token_ids(&body.get("context"))?, ..Default::default() };
    conversation.chat.messages.extend((!system.is_empty()).then(|| Message::new(Role::System, system)));
    conversation.chat.messages.push(Message::new(Role::User, said));
    let root = Field::root(&flat);
    options::conversation(&root, &root.get("reasoning_effort"), &mut conversation)?;
    call(&flat, Route::Generate { gives_context: true }, Input::Chat(conversation.into()), service)
}

/// With no prompts, it only loads the model or unloads it.
fn call(flat: &Value, route: Route, input: Input, service: &Service) -> Result<Call> {
    let body = &Field::root(flat);
    unsupported::refuse_here(body, &["n", "n_cmpl"])?;
    let is_empty = matches!(&input, Input::Prompts(prompts) if prompts.is_empty());
    let mut job = options::job(body, input, MaxTokens { least: 1, usual: usize::MAX }, service)?;
    job.sampling.counts_recent = true;
    job.sampling.logprobs = options::logprobs(body)?;
    job.stay = keep_alive::read(&body.get("keep_alive"))?;
    job.keeps_tokens = route == Route::Generate { gives_context: true };
    let errand = is_empty.then_some(if job.stay == Stay::NOT_AT_ALL { "unload" } else { "load" });
    let stream = !is_empty && body.get("stream").boolean()?.unwrap_or(true);
    Ok(Call { job, wire: Box::new(OllamaWire::new(route, errand, service)), stream })
}
