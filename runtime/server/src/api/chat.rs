//! OpenAI's chat completions.

use std::collections::HashSet;
use std::sync::Arc;

use serde_json::{Value, json};
use text::{Message, Part, Tokenizer, ToolCall};

use super::options::MaxTokens;
use super::toolbox::Toolbox;
use super::tools::Tool;
use super::{
    Call, Envelope, LOGPROB_BYTES, append, content, extend, finish_reason, logprob_entry, new_id, options, tools,
    unsupported,
};
use crate::album::Album;
use crate::error::Result;
use crate::fields::Field;
use crate::job::{Conversation, Input};
use crate::respond::{Events, Wire};
use crate::run::{Update, Usage};
use crate::service::Service;
use crate::visit::Visit;

const CHUNK: &str = "chat.completion.chunk";

pub fn read(body: &Field, service: &Service, _: &Visit) -> Result<Call> {
    unsupported::refuse_here(body, &["best_of", "echo", "instructions", "previous_response_id", "suffix", "system"])?;
    body.get("functions").refuse("send them as `tools`")?;
    body.get("audio").refuse("this model writes only text")?;
    body.get("web_search_options").refuse("offer a search tool of your own in `tools`")?;
    if let Some(other) = body.get("modalities").items()?.iter().find(|modality| *modality.value != "text") {
        return Err(other.must_be("text"));
    }
    let (conversation, custom_tools) = conversation(body, service.album())?;
    let mut job =
        options::job(body, Input::Chat(conversation.into()), MaxTokens { least: 1, usual: usize::MAX }, service)?;
    job.sampling.logprobs = options::logprobs(body)?;
    let wants_logprobs = job.sampling.logprobs.is_some();

    let envelope = Envelope::new("chatcmpl-", body, service)?;
    let wire =
        ChatWire { envelope, tokenizer: service.tokenizer.clone(), wants_logprobs, custom_tools, choices: Vec::new() };
    Ok(Call { job, wire: Box::new(wire), stream: options::stream(body)? })
}

/// With the names of its custom tools.
pub(super) fn conversation(body: &Field, album: Album) -> Result<(Conversation, HashSet<String>)> {
    let mut conversation = Conversation { album, ..Conversation::default() };
    for field in body.get("messages").some_items()? {
        conversation.chat.messages.push(message(&field, &mut conversation.album)?);
    }
    let (mut toolbox, mut custom_tools) = (Toolbox::default(), HashSet::new());
    for tool in body.get("tools").items()? {
        let (details, is_custom) = details(&tool)?;
        let name = tools::name(&details.get("name"))?;
        if is_custom {
            toolbox.offer(Tool::custom(name, &details)?)?;
            custom_tools.insert(name.to_string());
        } else {
            toolbox.offer(Tool::function(name, &details, "parameters")?)?;
        }
    }
    let name_of = |tool: &Field| match details(tool) {
        Ok((details, _)) => Ok(Some(details.get("name").required_string()?.to_string())),
        Err(_) => Ok(None),
    };
    tools::choose(body, &mut conversation.tool_use, name_of)?;
    toolbox.finish(&mut conversation);
    options::conversation(body, &body.get("reasoning").get("effort"), &mut conversation)?;
    Ok((conversation, custom_tools))
}

/// What a tool has under the name of its type, and whether that is `custom`.
fn details<'a>(tool: &Field<'a>) -> Result<(Field<'a>, bool)> {
    match tool.get("type").string()?.unwrap_or("function") {
        kind @ ("function" | "custom") => Ok((tool.get(kind), kind == "custom")),
        _ => Err(tool.get("type").must_be("function or custom")),
    }
}

fn message(field: &Field, album: &mut Album) -> Result<Message> {
    let call = |call: &Field| {
        // Clients that join streamed pieces can leave any type here.
        let (function, custom) = (call.get("function"), call.get("custom"));
        Ok(ToolCall {
            id: call.get("id").string()?.unwrap_or_default().into(),
            name: custom.get("name").or(function.get("name")).required_string()?.into(),
            arguments: match custom.exists() {
                true => tools::custom_arguments(&custom)?,
                false => content::arguments(&function.get("arguments"))?,
            },
        })
    };
    field.get("function_call").refuse("send it in `tool_calls`")?;
    let role = content::role(&field.get("role"))?;
    field.get("images").refuse("put each in `content`, as a part of the type image_url")?;
    Ok(Message {
        role,
        name: field.get("name").string()?.map(String::from),
        content: content::text(&field.get("content").or(field.get("refusal")), role, album)?,
        reasoning: field.first(&["reasoning_content", "reasoning", "thinking"]).string()?.map(String::from),
        tool_calls: field.get("tool_calls").items()?.iter().map(call).collect::<Result<_>>()?,
        tool_call_id: field.get("tool_call_id").string()?.map(String::from),
    })
}

struct ChatWire {
    envelope: Envelope,
    tokenizer: Arc<Tokenizer>,
    wants_logprobs: bool,
    custom_tools: HashSet<String>,
    choices: Vec<Value>,
}

impl ChatWire {
    fn send(&self, index: usize, delta: Value, logprobs: Value, reason: Option<&str>, events: &mut Events) {
        let choice = || json!({"index": index, "delta": delta, "logprobs": logprobs, "finish_reason": reason});
        events.data(|| self.envelope.wrap(CHUNK, vec![choice()], None));
    }

    /// Until a custom tool's call ends, it holds the `arguments` of the function that stands in for the tool.
    fn end_custom_call(&mut self, index: usize, events: &mut Events) {
        let Some(Value::Array(calls)) = self.choices[index]["message"].get_mut("tool_calls") else { return };
        let last = calls.len() - 1;
        let Some(Value::Object(custom)) = calls[last].get_mut("custom") else { return };
        let Some(Value::String(arguments)) = custom.shift_remove("arguments") else { return };
        let input = tools::custom_input(&arguments);
        custom["input"] = input.as_str().into();
        self.send(
            index,
            json!({"tool_calls": [{"index": last, "custom": {"input": input}}]}),
            Value::Null,
            None,
            events,
        );
    }
}

impl Wire for ChatWire {
    fn begin(&mut self, choices: usize, _: Usage, events: &mut Events) {
        for index in 0..choices {
            let message = json!({"role": "assistant", "content": "", "refusal": null});
            let logprobs = self.wants_logprobs.then(|| json!({"content": [], "refusal": null}));
            self.choices.push(json!({"index": index, "message": message, "logprobs": logprobs}));
            self.send(index, message, Value::Null, None, events);
        }
    }

    fn update(&mut self, index: usize, update: Update, events: &mut Events) {
        if !matches!(update, Update::Part(Part::Arguments(_), _)) {
            self.end_custom_call(index, events);
        }
        let choice = &mut self.choices[index];
        let calls = choice["message"].get("tool_calls").and_then(Value::as_array).map_or(0, Vec::len);
        let mut logprobs = Value::Null;
        let delta = match update {
            Update::Prompt(_) => return,
            Update::Part(Part::Reasoning(text), _) => {
                append(&mut choice["message"]["reasoning_content"], &text);
                json!({"reasoning_content": text})
            }
            Update::Part(Part::Content(text), scored) => {
                append(&mut choice["message"]["content"], &text);
                if self.wants_logprobs {
                    let entries: Vec<Value> = scored.iter().filter_map(|s| logprob_entry(&self.tokenizer, s)).collect();
                    logprobs = json!({"content": entries, "refusal": null});
                    extend(&mut choice["logprobs"]["content"], entries.into_iter().filter(|_| !events.are_sent()));
                }
                json!({"content": text})
            }
            Update::Part(Part::Call(name), _) => {
                let is_custom = self.custom_tools.contains(&name);
                let (kind, key) = if is_custom { ("custom", "input") } else { ("function", "arguments") };
                let mut call = json!({"id": new_id("call_"), "type": kind, kind: {"name": name, key: ""}});
                extend(&mut choice["message"]["tool_calls"], [call.clone()]);
                call["index"] = calls.into();
                json!({"tool_calls": [call]})
            }
            Update::Part(Part::Arguments(text), _) => {
                let call = &mut choice["message"]["tool_calls"][calls - 1];
                if let Some(custom) = call.get_mut("custom") {
                    return append(&mut custom["arguments"], &text);
                }
                append(&mut call["function"]["arguments"], &text);
                json!({"tool_calls": [{"index": calls - 1, "function": {"arguments": text}}]})
            }
            Update::End(ending) => {
                choice["finish_reason"] = finish_reason(&ending).into();
                if calls > 0 && choice["message"]["content"] == "" {
                    choice["message"]["content"] = Value::Null;
                }
                return self.send(index, json!({}), Value::Null, Some(finish_reason(&ending)), events);
            }
        };
        self.send(index, delta, logprobs, None, events);
    }

    fn logprob_bytes(&self, is_streamed: bool) -> usize {
        if is_streamed { 0 } else { LOGPROB_BYTES }
    }

    fn end(&mut self, usage: Usage, events: &mut Events) -> Value {
        self.envelope.close(CHUNK, usage, events);
        self.envelope.wrap("chat.completion", std::mem::take(&mut self.choices), Some(usage))
    }
}
