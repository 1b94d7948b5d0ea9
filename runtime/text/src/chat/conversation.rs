//! A conversation, in terms common to all the APIs.

use serde_json::{Map, Value};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Role {
    System,
    User,
    Assistant,
    Tool,
}

impl Role {
    pub(super) fn name(self) -> &'static str {
        match self {
            Role::System => "system",
            Role::User => "user",
            Role::Assistant => "assistant",
            Role::Tool => "tool",
        }
    }
}

#[derive(Clone, Debug, PartialEq)]
pub struct ToolCall {
    pub id: String,
    pub name: String,
    pub arguments: Map<String, Value>,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Message {
    pub role: Role,
    /// The speaker, or the tool whose result this is.
    pub name: Option<String>,
    /// An image is its [`image_mark`](super::image_mark) here.
    pub content: String,
    pub reasoning: Option<String>,
    pub tool_calls: Vec<ToolCall>,
    /// The call that a tool's result answers.
    pub tool_call_id: Option<String>,
}

impl Message {
    pub fn new(role: Role, content: impl Into<String>) -> Self {
        let content = content.into();
        Message { role, name: None, content, reasoning: None, tool_calls: Vec::new(), tool_call_id: None }
    }
}

#[derive(Clone, Debug, Default)]
pub struct Chat {
    pub messages: Vec<Message>,
    /// Each is `{"type": "function", "function": {..}}`.
    pub tools: Vec<Value>,
    /// More variables for the template, such as `enable_thinking`.
    pub variables: Map<String, Value>,
    /// Reasoning put in the assistant's mouth. Without a `reply_start`, its reply continues this.
    pub reasoning_start: String,
    /// Words put in the assistant's mouth, which its reply continues.
    pub reply_start: String,
}

impl Chat {
    /// Has the reply go on from the end of this message of the assistant's.
    pub fn continue_from(&mut self, begun: Message) {
        self.reasoning_start = begun.reasoning.unwrap_or_default();
        self.reply_start = begun.content;
    }
}
