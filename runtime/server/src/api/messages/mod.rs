//! Reads a request to Anthropic's Messages API.

mod wire;

use serde_json::{Value, json};
use text::{Message, Role, ToolCall};
use wire::MessageWire;

use super::options::MaxTokens;
use super::toolbox::Toolbox;
use super::tools::Tool;
use super::{Call, content, options, tools, unsupported};
use crate::album::Album;
use crate::error::Result;
use crate::fields::Field;
use crate::job::{Conversation, Input, ToolNeed};
use crate::service::Service;
use crate::visit::Visit;

/// How the types of tools begin that the client runs.
const BUILT_IN: &[&str] = &["bash_", "browser_", "computer_", "memory_", "text_editor_"];
/// How the notes begin that Claude Code adds to a user's turn.
const ASIDES: &[&str] = &["<system-reminder>", "Tool loaded."];

pub fn read(body: &Field, service: &Service, _: &Visit) -> Result<Call> {
    unsupported::refuse_here(
        body,
        &["best_of", "echo", "instructions", "n", "n_cmpl", "previous_response_id", "suffix"],
    )?;
    let input = Input::Chat(conversation(body, service)?.into());
    let mut job = options::job(body, input, MaxTokens { least: 0, usual: usize::MAX }, service)?;
    job.format =
        options::format(&body.get("output_config").get("format").or(body.get("output_format")))?.or(job.format);
    let wire = MessageWire::new(service.name(), job.max_tokens);
    Ok(Call { job, wire: Box::new(wire), stream: options::stream(body)? })
}

pub fn count_tokens(body: &Field, service: &Service) -> Result<Value> {
    let mut conversation = conversation(body, service)?;
    let prompt = service.prompt(&mut conversation)?;
    Ok(json!({"input_tokens": conversation.album.count(&prompt, &service.tokenizer)?}))
}

fn conversation(body: &Field, service: &Service) -> Result<Conversation> {
    let mut conversation = Conversation { album: service.album(), ..Conversation::default() };
    let mut toolbox = toolbox(&body.get("tools").items()?)?;
    let album = &mut conversation.album;
    let messages = &mut conversation.chat.messages;
    if body.get("system").exists() {
        messages.push(Message::new(Role::System, content::text(&body.get("system"), Role::System, album)?));
    }
    let turns = body.get("messages").some_items()?;
    let last_user = turns.iter().rposition(|turn| turn.value["role"] == "user");
    for (index, turn) in turns.iter().enumerate() {
        let is_cleared = match turn.get("clear_at").string()? {
            None | Some("never") => false,
            Some("next_user_message") => Some(index) < last_user,
            Some(_) => return Err(turn.get("clear_at").must_be("never or next_user_message")),
        };
        add_message(turn, is_cleared, messages, &mut toolbox, album)?;
    }
    if let Some(begun) = messages.pop_if(|last| last.role == Role::Assistant && last.tool_calls.is_empty()) {
        conversation.chat.continue_from(begun);
    }

    let (choice, tool_use) = (body.get("tool_choice"), &mut conversation.tool_use);
    tool_use.one_call = choice.get("disable_parallel_tool_use").boolean()? == Some(true)
        || body.get("parallel_tool_calls").boolean()? == Some(false);
    match choice.value["type"].as_str() {
        _ if !choice.exists() => {}
        Some("auto") => {}
        Some("none") => tool_use.need = ToolNeed::Forbidden,
        Some("any") => tool_use.need = ToolNeed::Required,
        Some("tool") => tools::demand(tool_use, choice.get("name").required_string()?.into()),
        _ => return Err(choice.get("type").must_be("auto, any, tool or none")),
    }
    toolbox.finish(&mut conversation);

    // In this API a model thinks only when asked to.
    options::conversation(body, &body.get("reasoning").get("effort"), &mut conversation)?;
    conversation.thinking = conversation.thinking.or(service.common.options.thinking).or(Some(false));
    Ok(conversation)
}

/// Deferred tools wait for the client to load them. A hosted search is skipped, so with one they cannot wait.
fn toolbox(entries: &[Field]) -> Result<Toolbox> {
    let is_search = |entry: &Field| entry.value["type"].as_str().is_some_and(|kind| kind.starts_with("tool_search_"));
    let (mut toolbox, can_wait) = (Toolbox::default(), !entries.iter().any(is_search));
    for entry in entries {
        match tool(entry)? {
            Some(tool) if can_wait && tools::is_deferred(entry)? => drop(toolbox.defer(tool)?),
            Some(tool) => toolbox.offer(tool)?,
            None => {}
        }
    }
    Ok(toolbox)
}

/// `None` for a hosted one.
fn tool(entry: &Field) -> Result<Option<Tool>> {
    match entry.get("type").string()? {
        None | Some("custom") => Tool::function(tools::name(&entry.get("name"))?, entry, "input_schema").map(Some),
        Some(kind) if BUILT_IN.iter().any(|start| kind.starts_with(start)) => Err(tools::built_in(entry)),
        Some(kind) => {
            tools::skip_hosted(kind);
            Ok(None)
        }
    }
}

/// Applies a `tool_addition` or a `tool_removal`, and gives the words that tell the model.
fn change_tools(block: &Field, toolbox: &mut Toolbox) -> Result<String> {
    let (changed, is_added) = (block.get("tool"), block.value["type"] == "tool_addition");
    let name = match changed.get("type").required_string()? {
        "tool_reference" => changed.get("name").required_string()?.to_string(),
        "tool_definition" if is_added => match tool(&changed.get("definition"))? {
            Some(tool) => toolbox.defer(tool)?,
            None => return Ok(String::new()),
        },
        kind if kind.starts_with("mcp_") => {
            tools::skip_hosted(kind);
            return Ok(String::new());
        }
        _ => return Err(changed.get("type").must_be("tool_reference, or in an addition, tool_definition")),
    };
    if is_added { toolbox.add(&name) } else { toolbox.withdraw(&name) }
}

/// A search's result names the tools that it found, and those are loaded.
fn tool_result(block: &Field, toolbox: &mut Toolbox, album: &mut Album) -> Result<Message> {
    let parts = block.get("content");
    let read = |part: &Field| match part.value["type"].as_str() {
        Some("tool_reference") => toolbox.load(part.get("tool_name").required_string()?),
        _ => content::part(part, Role::Tool, album),
    };
    let mut text = match parts.value.is_array() {
        true => content::lines(parts.items()?.iter().map(read))?,
        false => content::text(&parts, Role::Tool, album)?,
    };
    if block.get("is_error").boolean()? == Some(true) {
        text.insert_str(0, "Error: ");
    }
    content::tool_result(&block.get("tool_use_id"), text)
}

/// The text of a message that `is_cleared` is left out, but its changes to the tools hold.
fn add_message(
    message: &Field,
    is_cleared: bool,
    messages: &mut Vec<Message>,
    toolbox: &mut Toolbox,
    album: &mut Album,
) -> Result<()> {
    let (role, blocks) = (content::role(&message.get("role"))?, message.get("content"));
    // Neighbouring turns of one role are one turn.
    let say = |messages: &mut Vec<Message>, text: &str| match messages.last_mut().filter(|last| last.role == role) {
        _ if role == Role::System && (is_cleared || text.is_empty()) => {}
        Some(last) => content::join(&mut last.content, text),
        None if role == Role::User && ASIDES.iter().any(|start| text.trim_start().starts_with(start)) => {
            content::aside(messages, text);
        }
        None => messages.push(Message::new(role, text)),
    };
    // A system message may bring only settings.
    if !blocks.value.is_array() && (blocks.exists() || role != Role::System) {
        say(messages, &content::text(&blocks, role, album)?);
        return Ok(());
    }
    for block in blocks.items()? {
        match (block.get("type").required_string()?, role) {
            ("thinking", Role::Assistant) => {
                let reasoning = content::assistant_turn(messages).reasoning.get_or_insert_default();
                content::join(reasoning, block.get("thinking").required_string()?);
            }
            ("tool_use", Role::Assistant) => content::assistant_turn(messages).tool_calls.push(ToolCall {
                id: block.get("id").required_string()?.into(),
                name: block.get("name").required_string()?.into(),
                arguments: content::arguments(&block.get("input"))?,
            }),
            ("tool_result", Role::User) => messages.push(tool_result(&block, toolbox, album)?),
            ("tool_addition" | "tool_removal", _) => content::note(messages, change_tools(&block, toolbox)?),
            // Another vendor's model left these, and only it can read them.
            ("redacted_thinking" | "fallback", Role::Assistant) => {}
            (kind, Role::Assistant)
                if ["_tool_use", "_tool_result", "_tool_listing"].iter().any(|end| kind.ends_with(end)) =>
            {
                tools::skip_hosted(kind);
            }
            _ => say(messages, &content::part(&block, role, album)?),
        }
    }
    Ok(())
}
