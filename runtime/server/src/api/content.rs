//! Reads the text and the images of messages, which each API lets clients divide into parts.

use serde_json::{Map, Value};
use text::{Message, Role, meet_at_image};

use crate::album::{Album, ONLY_BYTES};
use crate::body::without_lone_surrogates;
use crate::error::{ApiError, Result};
use crate::fields::Field;

/// A refusal would repeat at every later turn, since an agent cannot take a tool's result back.
const OMITTED: &str = "[This part is not text, so it cannot be shown.]";

pub fn role(field: &Field) -> Result<Role> {
    match field.value.as_str() {
        Some("system" | "developer") => Ok(Role::System),
        Some("user") => Ok(Role::User),
        Some("assistant") => Ok(Role::Assistant),
        Some("tool" | "function") => Ok(Role::Tool),
        _ => Err(field.must_be("system, developer, user, assistant or tool")),
    }
}

/// A string, or parts whose texts are joined by line breaks. Only an assistant or a tool may say nothing at all.
pub fn text(content: &Field, role: Role, album: &mut Album) -> Result<String> {
    match content.value {
        Value::String(text) => Ok(text.clone()),
        Value::Null if matches!(role, Role::Assistant | Role::Tool) => Ok(String::new()),
        Value::Array(_) => content.items()?.iter().enumerate().try_fold(String::new(), |mut text, (index, next)| {
            let next = part(next, role, album)?;
            text.extend([if index == 0 || meet_at_image(&text, &next) { "" } else { "\n" }, &next]);
            Ok(text)
        }),
        _ => Err(content.must_be("a string or an array of parts")),
    }
}

pub fn part(part: &Field, role: Role, album: &mut Album) -> Result<String> {
    let mut titled = |content: Field, headings: &[&str]| {
        let headings = headings.iter().filter_map(|&key| part.value[key].as_str().map(String::from));
        Ok(headings.chain([text(&content, role, album)?]).collect::<Vec<_>>().join("\n"))
    };
    let text = match part.get("type").required_string()? {
        "text" | "input_text" | "output_text" | "reasoning_text" | "summary_text" => part.get("text").required_string(),
        "refusal" => part.get("refusal").required_string(),
        "document" if matches!(part.value["source"]["type"].as_str(), Some("text" | "content")) => {
            return titled(part.get("source").get("content").or(part.get("source").get("data")), &["title", "context"]);
        }
        "search_result" => return titled(part.get("content"), &["title", "source"]),
        "image" | "image_url" | "input_image" => return image(part, role, album),
        _ if role == Role::Tool => return Ok(omitted()),
        kind => Err(unsupported(part, kind)),
    };
    text.map(String::from)
}

/// Gives the mark of an image, which is a part in any API's form, or Ollama's plain base64.
pub fn image(part: &Field, role: Role, album: &mut Album) -> Result<String> {
    let refusal =
        |problem: &str| part.error(format_args!("is an image, but {problem}")).with_code("unsupported_parameter");
    match (album.can_see(), role) {
        (false, Role::Tool) => return Ok(omitted()),
        (false, _) => {
            return Err(refusal(
                "this model reads only text; leave it out, or compile the model with its encoder of images (--mmproj FILE)",
            ));
        }
        (true, Role::System | Role::Assistant) => {
            return Err(refusal("only a user's message or a tool's result can have one; move it there"));
        }
        (true, Role::User | Role::Tool) => {}
    }
    let source = part.get("source");
    let url = part.get("image_url").get("url").or(part.get("image_url"));
    match part.value {
        Value::String(_) => album.add(part),
        _ if source.value["type"] == "base64" => album.add(&source.get("data")),
        _ if url.value.as_str().is_some_and(|url| url.starts_with("data:")) => album.add(&url),
        _ if source.exists() => Err(source.error(format_args!("must have the type \"base64\"; {ONLY_BYTES}"))),
        _ => Err(url.error(format_args!("must be data:image/TYPE;base64,BYTES; {ONLY_BYTES}"))),
    }
}

fn omitted() -> String {
    tracing::warn!("the model cannot read part of a tool's result, and is told that it was left out");
    OMITTED.into()
}

pub fn unsupported(part: &Field, kind: &str) -> ApiError {
    part.error(format_args!("has the type {kind:?}, which this model cannot read; leave it out"))
        .with_code("unsupported_parameter")
}

/// A call that was cut short comes back in the history as broken JSON. The model is shown what it wrote.
pub fn arguments(field: &Field) -> Result<Map<String, Value>> {
    match field.value {
        Value::Null => Ok(Map::new()),
        Value::Object(arguments) => Ok(arguments.clone()),
        Value::String(text) if text.trim().is_empty() => Ok(Map::new()),
        Value::String(text) => Ok(serde_json::from_slice(&without_lone_surrogates(text.clone().into()))
            .unwrap_or_else(|_| Map::from_iter([("arguments".into(), field.value.clone())]))),
        _ => Err(field.must_be("a JSON object, or a string that holds one")),
    }
}

pub fn tool_result(id: &Field, text: String) -> Result<Message> {
    Ok(Message { tool_call_id: id.string()?.map(String::from), ..Message::new(Role::Tool, text) })
}

/// Adds words from the user's side that ask no new question. Right after a tool's result they join it, since in a turn
/// of their own they would make the template drop the reasoning of the calls before them.
pub fn aside(messages: &mut Vec<Message>, text: &str) {
    match messages.last_mut().filter(|last| matches!(last.role, Role::Tool | Role::User)) {
        Some(last) => join(&mut last.content, text),
        None => messages.push(Message::new(Role::User, text)),
    }
}

/// Adds a system message, unless it is empty.
pub fn note(messages: &mut Vec<Message>, text: String) {
    messages.extend((!text.is_empty()).then(|| Message::new(Role::System, text)));
}

/// The assistant's turn that is being assembled from the pieces in which some APIs send it.
pub fn assistant_turn(messages: &mut Vec<Message>) -> &mut Message {
    if messages.last().is_none_or(|last| last.role != Role::Assistant) {
        messages.push(Message::new(Role::Assistant, ""));
    }
    messages.last_mut().expect("there is one now")
}

/// Adds a line to `text`.
pub fn join(text: &mut String, more: &str) {
    text.push_str(if text.is_empty() || more.is_empty() || meet_at_image(text, more) { "" } else { "\n" });
    text.push_str(more);
}

/// Joins the lines that are not empty.
pub fn lines(mut lines: impl Iterator<Item = Result<String>>) -> Result<String> {
    lines.try_fold(String::new(), |mut text, line| {
        join(&mut text, &line?);
        Ok(text)
    })
}
