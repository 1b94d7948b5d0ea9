//! Reads the Responses API's input items, and those of the responses that they go on from.

use std::sync::Arc;

use serde_json::{Value, json};
use text::{Message, Role, ToolCall};

use super::offers::{Offers, SEARCH, called_name};
use crate::album::Album;
use crate::api::{content, tools};
use crate::error::Result;
use crate::fields::Field;
use crate::store::{NOT_STORED, Store};

/// A reference is a few bytes long, so the body's limit does not bound what references stand for.
const REFERRED_LIMIT_MIB: usize = 16;

/// What the items so far come to.
#[derive(Default)]
pub struct History {
    pub messages: Vec<Message>,
    pub album: Album,
    pub offers: Offers,
    /// The `reasoning` and `text` of the last `configuration_update` to set each.
    pub settings: Value,
    /// Whether anything but instructions has been said.
    is_begun: bool,
}

impl History {
    /// Adds the previous response's items and then this request's, and gives them all as JSON.
    pub fn add_input(&mut self, body: &Field, store: &Store) -> Result<Vec<Arc<str>>> {
        let (previous, input, mut items) = (body.get("previous_response_id"), body.get("input"), Vec::new());
        let lost = |field: &Field| field.error(format_args!("names what {NOT_STORED}; send it whole in `input`"));
        if let Some(id) = previous.string()?.filter(|id| !id.is_empty()) {
            let stored = store.get(id).ok_or_else(|| lost(&previous).with_code("previous_response_not_found"))?;
            items.extend(stored.items().cloned());
            items.iter().try_for_each(|item| self.add_stored(item))?;
        }
        if let Some(text) = input.value.as_str() {
            self.messages.push(Message::new(Role::User, text));
            items.push(json!({"role": "user", "content": text}).to_string().into());
            return Ok(items);
        }
        let mut referred_bytes = 0;
        for item in if items.is_empty() { input.some_items()? } else { input.items()? } {
            let is_bare_id = item.get("id").exists() && !item.get("type").exists() && !item.get("role").exists();
            if item.value["type"] != "item_reference" && !is_bare_id {
                self.add_item(&item)?;
                items.push(item.value.to_string().into());
                continue;
            }
            let stored = store.item(item.get("id").required_string()?).ok_or_else(|| lost(&item))?;
            referred_bytes += stored.len();
            if referred_bytes > REFERRED_LIMIT_MIB << 20 {
                return Err(input.error(format_args!("refers to over {REFERRED_LIMIT_MIB} MiB of items; send fewer")));
            }
            self.add_stored(&stored)?;
            items.push(stored);
        }
        Ok(items)
    }

    fn add_stored(&mut self, item: &str) -> Result<()> {
        self.add_item(&Field::root(&serde_json::from_str(item).unwrap_or_default()))
    }

    fn add_item(&mut self, item: &Field) -> Result<()> {
        let Self { messages, album, offers, .. } = self;
        let is_hosted = item.value["execution"] == "server";
        match item.get("type").string()?.unwrap_or("message") {
            "message" => {
                let role = content::role(&item.get("role"))?;
                let text = content::text(&item.get("content"), role, album)?;
                match role {
                    Role::Assistant => content::join(&mut content::assistant_turn(messages).content, &text),
                    _ => messages.push(Message::new(role, text)),
                }
            }
            "agent_message" => {
                // Codex calls what our own model wrote for another agent encrypted, but nothing has encrypted it.
                let read = |part: &Field| match part.get("encrypted_content").string()? {
                    Some(text) => Ok(text.into()),
                    None => content::part(part, Role::User, album),
                };
                let author = item.get("author").string()?.map(|author| Ok(format!("From {author}:")));
                let parts = item.get("content").items()?;
                content::aside(messages, &content::lines(author.into_iter().chain(parts.iter().map(read)))?);
            }
            "reasoning" => {
                let whole = content::text(&item.get("content"), Role::Assistant, album)?;
                let text =
                    if whole.is_empty() { content::text(&item.get("summary"), Role::Assistant, album)? } else { whole };
                if !text.is_empty() {
                    content::join(content::assistant_turn(messages).reasoning.get_or_insert_default(), &text);
                }
            }
            kind @ ("function_call" | "custom_tool_call" | "tool_search_call") if !is_hosted => {
                let (name, arguments) = match kind {
                    "function_call" => (called_name(item)?, content::arguments(&item.get("arguments"))?),
                    "custom_tool_call" => (called_name(item)?, tools::custom_arguments(item)?),
                    _ => (SEARCH.into(), content::arguments(&item.get("arguments"))?),
                };
                let call = ToolCall { id: item.get("call_id").string()?.unwrap_or_default().into(), name, arguments };
                content::assistant_turn(messages).tool_calls.push(call);
            }
            "function_call_output" | "custom_tool_call_output" => {
                let text = content::text(&item.get("output"), Role::Tool, album)?;
                messages.push(content::tool_result(&item.get("call_id"), text)?);
            }
            "tool_search_output" if !is_hosted => {
                let found = Some(offers.load(&item.get("tools").items()?)?).filter(|found| !found.is_empty());
                messages
                    .push(content::tool_result(&item.get("call_id"), found.unwrap_or("No tool was found.".into()))?);
            }
            "additional_tools" if !self.is_begun => offers.offer(&item.get("tools").items()?)?,
            "additional_tools" => content::note(messages, offers.add(&item.get("tools").items()?)?),
            "tool_search_output" => content::note(messages, offers.load(&item.get("tools").items()?)?),
            "configuration_update" => {
                content::note(messages, offers.update(&item.get("tools"))?);
                for (key, inner) in [("reasoning", "effort"), ("text", "format")] {
                    if item.get(key).get(inner).exists() {
                        self.settings[key] = item.value[key].clone();
                    }
                }
            }
            "current_time_reminder" => {
                content::note(messages, format!("The time is {}.", item.get("current_time").required_string()?));
            }
            kind if kind.ends_with("_call") || kind.ends_with("_output") || kind.starts_with("mcp_") => {
                tools::skip_hosted(kind);
            }
            kind => return Err(content::unsupported(item, kind)),
        }
        self.is_begun |= self.messages.last().is_some_and(|last| last.role != Role::System);
        Ok(())
    }
}
