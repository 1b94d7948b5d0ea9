//! Turns a conversation into a prompt, with the model's own Jinja template.

mod context;
mod conversation;
mod detect;
mod escape;
mod image;
mod jinja;
mod outline;
mod prompt;
mod repair;
#[cfg(test)]
mod tests;

use std::sync::Arc;

pub use context::OWN_VARIABLES;
pub use conversation::{Chat, Message, Role, ToolCall};
use detect::Habits;
use image::ImageForm;
pub use image::{image_mark, meet_at_image};
use jinja::Template;
use outline::Outline;
pub use prompt::{ImageFrame, ImagePlace, Prompt};
use repair::{Arranged, Repair, arrange};
use serde_json::{Map, Value};

use crate::format::ReplyFormat;
use crate::reply::{Callable, Part, ReplyParser};
use crate::tokenizer::Tokenizer;

#[derive(Clone, Debug, thiserror::Error)]
pub enum ChatError {
    #[error(
        "the chat template leaves the user's message out; give --chat-template a Jinja file that writes `messages`"
    )]
    DropsMessages,
    #[error("the chat template does not write each image once; replace it with --chat-template FILE")]
    DropsImages,
    #[error("this model has no chat template; give one with --chat-template FILE, or use plain text completion")]
    NoTemplate,
    #[error("the chat template does not work ({0}); replace it with --chat-template FILE")]
    Broken(String),
    #[error(
        "the chat template is past a limit: {0}; shorten the conversation, or replace it with --chat-template FILE"
    )]
    OverLimit(String),
    #[error("the model's chat template refuses this conversation: {0}")]
    Refused(String),
}

impl From<minijinja::Error> for ChatError {
    fn from(error: minijinja::Error) -> Self {
        for cause in std::iter::successors(Some(&error as &dyn std::error::Error), |cause| cause.source()) {
            if cause.is::<jinja::Raised>() {
                return ChatError::Refused(cause.to_string());
            } else if cause.is::<jinja::OverLimit>() {
                return ChatError::OverLimit(cause.to_string());
            }
        }
        match error.kind() {
            minijinja::ErrorKind::OutOfFuel => ChatError::OverLimit("it runs too long".into()),
            _ => ChatError::Broken(error.to_string()),
        }
    }
}

const EFFORT: &str = "reasoning_effort";
/// All that the APIs and the templates have, from the least.
const EFFORTS: [&str; 8] = ["none", "no_think", "minimal", "low", "medium", "high", "xhigh", "max"];

pub struct ChatTemplate {
    tokenizer: Arc<Tokenizer>,
    plain: Template,
    /// Some models have a second template for chats with tools.
    with_tools: Option<Template>,
    habits: Habits,
    call_token: Option<u32>,
    /// Absent if the template knows only text. Images then pass through it as text.
    image_form: Option<ImageForm>,
}

impl ChatTemplate {
    /// Uses the Jinja source in `replacement` if there is one, and otherwise the model's.
    pub fn new(tokenizer: Arc<Tokenizer>, replacement: Option<&str>) -> Result<Self, ChatError> {
        let vocabulary = tokenizer.vocabulary();
        let plain = replacement.or(vocabulary.chat_template.as_deref()).ok_or(ChatError::NoTemplate)?;
        let with_tools = vocabulary.tool_chat_template.as_deref().filter(|_| replacement.is_none());
        let mut template = ChatTemplate {
            plain: Template::compile(plain)?,
            with_tools: with_tools.map(Template::compile).transpose()?,
            habits: Habits::PLAIN,
            call_token: None,
            image_form: None,
            tokenizer: tokenizer.clone(),
        };
        // One that refuses this may still work with a request's variables.
        let probe = Chat { messages: vec![Message::new(Role::User, "text")], ..Chat::default() };
        if let Err(error @ (ChatError::DropsMessages | ChatError::OverLimit(_))) = template.render(&probe) {
            return Err(error);
        }
        let (messages, tools) = detect::probe();
        let probed = template.run(&arrange(&messages, &tools, &[Repair::EmptyFields], Habits::PLAIN), &Map::new());
        // A template that refuses a call has no form for one.
        template.habits = Habits::of(plain, &probed.unwrap_or_default(), vocabulary);
        let open = Some(template.format().calls.open).filter(|open| template.knows_tools() && !open.is_empty());
        template.call_token =
            open.and_then(|open| vocabulary.tokens.iter().position(|token| token == open)).map(|id| id as u32);
        template.image_form = ImageForm::of(|role, content| {
            let last = messages.iter().position(|message| message.role == role)?;
            let arranged = arrange(&messages[..=last], &[], &[Repair::EmptyFields], template.habits);
            let mut context = context::context(&arranged, &Map::new(), template.habits, &tokenizer);
            context["messages"][last]["content"] = content;
            template.plain.render(&context).ok()
        });
        Ok(template)
    }

    /// The prompt for the assistant's next turn.
    pub fn prompt(&self, chat: &Chat) -> Result<Prompt, ChatError> {
        Ok(Prompt::new(self.render(chat)?, chat, self.habits, &self.tokenizer))
    }

    /// Whether the model thinks when a chat does not say, or `None` if saying changes nothing.
    pub fn thinks_by_default(&self) -> Option<bool> {
        let prompt = |thinking: Option<bool>| {
            let mut chat = Chat { messages: vec![Message::new(Role::User, "text")], ..Chat::default() };
            chat.variables.extend(thinking.map(|thinking| ("enable_thinking".into(), thinking.into())));
            self.prompt(&chat).ok().map(|prompt| prompt.text)
        };
        let off = prompt(Some(false))?;
        (prompt(Some(true))? != off).then_some(prompt(None)? != off)
    }

    pub fn encode(&self, chat: &Chat) -> Result<Vec<u32>, ChatError> {
        Ok(self.prompt(chat)?.tokens(&self.tokenizer))
    }

    /// Whether the template has tool calls in a form that can be read. If not, the system message describes the tools.
    pub fn knows_tools(&self) -> bool {
        self.habits.knows_tools
    }

    pub fn format(&self) -> ReplyFormat {
        self.habits.format
    }

    /// The token that opens a call, if calls have one.
    pub fn call_token(&self) -> Option<u32> {
        self.call_token
    }

    pub fn reply_parser(&self, prompt: &Prompt, callable: Option<Callable>) -> ReplyParser {
        let parser = ReplyParser::new(self.format(), prompt.thinking, callable);
        match () {
            () if prompt.is_continued => parser.continuing(prompt.quotation),
            () if self.tokenizer.vocabulary().add_space_prefix => parser.with_space_prefix(),
            () => parser,
        }
    }

    /// A whole reply to `prompt`, which offered no tools, as the message that goes back into the conversation.
    pub fn read_reply(&self, prompt: &Prompt, reply: &str) -> Message {
        let mut parser = self.reply_parser(prompt, None);
        let mut message = Message::new(Role::Assistant, "");
        for part in [parser.push(reply), parser.finish(false)].concat() {
            match part {
                Part::Reasoning(text) => message.reasoning.get_or_insert_default().push_str(&text),
                Part::Content(text) | Part::Call(text) | Part::Arguments(text) => message.content.push_str(&text),
            }
        }
        message
    }

    fn run(&self, arranged: &Arranged, variables: &Map<String, Value>) -> Result<String, ChatError> {
        let has_tools = arranged.tools.as_ref().is_some_and(|tools| !tools.is_empty());
        let template = self.with_tools.as_ref().filter(|_| has_tools).unwrap_or(&self.plain);
        let whole = || context::context(arranged, variables, self.habits, &self.tokenizer);
        let mut context = whole();
        let Some(form) = &self.image_form else { return Ok(template.render(&context)?) };
        let images = form.divide(&arranged.messages, &mut context["messages"]);
        let written = template.render(&context)?;
        if images.is_empty() {
            return Ok(written);
        }
        // Where a vocabulary has no token for the template's image, a message can spell one more.
        form.marked(&written, &images).map_or_else(|| Ok(template.render(&whole())?), Ok)
    }

    /// As [`Self::run`], but a refusal is `None`.
    fn attempt(&self, arranged: &Arranged, variables: &Map<String, Value>) -> Result<Option<String>, ChatError> {
        match self.run(arranged, variables) {
            Err(error @ ChatError::OverLimit(_)) => Err(error),
            outcome => Ok(outcome.ok()),
        }
    }

    fn render(&self, chat: &Chat) -> Result<String, ChatError> {
        self.arrange_and_render(chat).map(|(_, text)| text)
    }

    /// Adds repairs in their order until the template writes all the text, and then takes back those it can do without.
    ///
    /// The request's variables have no part in that choice, so that a refusal of one is reported and not worked around.
    fn arrange_and_render(&self, chat: &Chat) -> Result<(Arranged, String), ChatError> {
        let variables = self.with_known_effort(&chat.variables)?;
        let outline = Outline::of(chat);
        let outlined = |repairs: &[Repair]| arrange(&outline.messages, &outline.tools, repairs, self.habits);
        let whole = |repairs: &[Repair]| arrange(&chat.messages, &chat.tools, repairs, self.habits);
        let try_out = |repairs: &[Repair]| {
            if !self.attempt(&outlined(repairs), &Map::new())?.is_some_and(|text| outline.is_all_in(&text)) {
                return Ok(None);
            }
            let arranged = whole(repairs);
            match self.run(&arranged, &variables) {
                Err(error @ ChatError::OverLimit(_)) => Err(error),
                Err(_) if variables.is_empty() || self.attempt(&arranged, &Map::new())?.is_none() => Ok(None),
                outcome => Ok(Some(outcome.map(|text| (arranged, text)))),
            }
        };
        let is_emulated = !self.knows_tools() && !chat.tools.is_empty();
        let mut needed = if is_emulated { vec![Repair::ToolsAsText, Repair::CallsAsText] } else { Vec::new() };
        needed.extend(self.format().false_end.map(|_| Repair::TextApart));
        let mut repairs = needed.clone();
        let mut found = try_out(&repairs)?;
        let mut tried = outlined(&repairs);
        for repair in Repair::ALL.into_iter().filter(|repair| !needed.contains(repair)) {
            if found.is_some() {
                break;
            }
            repairs.push(repair);
            let next = outlined(&repairs);
            if next != tried {
                found = try_out(&repairs)?;
                tried = next;
            }
        }
        let Some(mut found) = found else {
            let arranged = whole(&needed);
            let text = self.run(&arranged, &variables)?;
            let is_whole = outline.is_all_in(&self.run(&outlined(&needed), &variables)?);
            return if is_whole { Ok((arranged, text)) } else { Err(ChatError::DropsMessages) };
        };
        for index in (needed.len()..repairs.len().saturating_sub(1)).rev() {
            let repair = repairs.remove(index);
            let next = outlined(&repairs);
            if next == tried {
                continue;
            }
            match try_out(&repairs)? {
                Some(simpler) => (found, tried) = (simpler, next),
                None => repairs.insert(index, repair),
            }
        }
        found
    }

    /// Swaps an effort that the template or the format refuses for the nearest that it takes, the greater of two.
    fn with_known_effort(&self, variables: &Map<String, Value>) -> Result<Map<String, Value>, ChatError> {
        let mut variables = variables.clone();
        let asked = variables.get(EFFORT).and_then(|asked| EFFORTS.iter().position(|effort| asked == effort));
        let Some(asked) = asked else { return Ok(variables) };
        let mut places: Vec<usize> = (0..EFFORTS.len()).rev().collect();
        places.retain(|&place| self.format().efforts.is_none_or(|known| known.contains(&EFFORTS[place])));
        places.sort_by_key(|place| place.abs_diff(asked));
        let probe = Arranged { messages: vec![Message::new(Role::User, "text")], tools: None };
        for place in places {
            let mut trial = Map::from_iter([(EFFORT.into(), EFFORTS[place].into())]);
            trial.extend(variables.get_key_value("enable_thinking").map(|(key, value)| (key.clone(), value.clone())));
            if self.attempt(&probe, &trial)?.is_some() {
                variables[EFFORT] = EFFORTS[place].into();
                break;
            }
        }
        Ok(variables)
    }
}
