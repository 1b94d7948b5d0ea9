//! Reads a request to OpenAI's Responses API.

mod input;
mod offers;
mod wire;

use axum::http::StatusCode;
use input::History;
use serde_json::json;
use text::{Message, Role};
use wire::ResponseWire;

use super::options::MaxTokens;
use super::{Call, new_id, options, tools, unsupported};
use crate::error::{ApiError, Result};
use crate::fields::Field;
use crate::job::{Conversation, Input};
use crate::service::{Service, now};
use crate::store::{NOT_STORED, Store};
use crate::visit::Visit;

pub fn read(body: &Field, service: &Service, _: &Visit) -> Result<Call> {
    unsupported::refuse_here(body, &["best_of", "echo", "n", "n_cmpl", "suffix", "system"])?;
    body.get("conversation").refuse("use `previous_response_id`, or send the whole conversation in `input`")?;
    body.get("prompt").refuse("send the prompt's text in `instructions`")?;
    body.get("background").refuse("wait for the response, or stream it")?;
    let mut history = History::default();
    history.album = service.album();
    history.messages.extend(body.get("instructions").string()?.map(|text| Message::new(Role::System, text)));
    history.offers.offer(&body.get("tools").items()?)?;
    let input = history.add_input(body, &service.common.responses)?;
    let is_stored = body.get("store").boolean()?.unwrap_or(true);

    let History { messages, album, offers, settings, .. } = history;
    let mut conversation = Conversation { album, ..Conversation::default() };
    let setting = |key: &str| Field::root(&settings).get(key).or(body.get(key));
    conversation.chat.messages = messages;
    tools::choose(body, &mut conversation.tool_use, offers.chooser())?;
    offers.toolbox.finish(&mut conversation);
    options::conversation(body, &setting("reasoning").get("effort"), &mut conversation)?;

    let mut job =
        options::job(body, Input::Chat(conversation.into()), MaxTokens { least: 1, usual: usize::MAX }, service)?;
    job.format = options::format(&setting("text").get("format"))?.or(job.format);
    let is_included = body.get("include").items()?.iter().any(|item| *item.value == "message.output_text.logprobs");
    job.sampling.logprobs = options::logprobs(body)?.or(is_included.then_some(0));

    let mut response = json!({
        "id": new_id("resp_"), "object": "response", "created_at": now(), "status": "in_progress",
        "model": service.name(), "output": [], "usage": null, "error": null, "incomplete_details": null,
        "store": is_stored, "previous_response_id": body.value["previous_response_id"],
        "instructions": null, "max_output_tokens": null, "metadata": {},
        "parallel_tool_calls": true, "reasoning": null, "temperature": job.sampling.temperature,
        "text": {"format": {"type": "text"}}, "tool_choice": "auto", "tools": [], "top_p": job.sampling.top_p,
    });
    let echoed = "instructions max_output_tokens metadata parallel_tool_calls reasoning temperature text tool_choice tools top_p";
    for key in echoed.split(' ').filter(|key| setting(key).exists()) {
        response[key] = setting(key).value.clone();
    }
    let storing = is_stored.then(|| (service.common.responses.clone(), input));
    let wire = ResponseWire::new(response, offers.known, service.tokenizer.clone(), storing);
    Ok(Call { job, wire: Box::new(wire), stream: options::stream(body)? })
}

pub fn retrieve(id: &str, store: &Store) -> Result<String> {
    store.get(id).map(|stored| stored.response.clone()).ok_or_else(not_found)
}

pub fn delete(id: &str, store: &Store) -> Result<String> {
    let deleted = || json!({"id": id, "object": "response", "deleted": true}).to_string();
    store.remove(id).then(deleted).ok_or_else(not_found)
}

fn not_found() -> ApiError {
    ApiError::new(StatusCode::NOT_FOUND, format!("that response {NOT_STORED}"))
}
