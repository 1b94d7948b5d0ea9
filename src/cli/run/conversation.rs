//! Keeps a chat's messages, and as many of them as fit the context.

use anyhow::Result;
use engine::generate::{GenerateError, Placed};
use text::{Chat, Message, Prompt, Role};

use super::pictures::Pictures;
use super::speaker::Speaker;

pub struct Conversation<'a> {
    speaker: &'a Speaker,
    chat: Chat,
    /// They belong to the first question, and are forgotten with it.
    pictures: Option<Pictures>,
}

/// A chat as the model is to read it.
struct Fitted {
    prompt: Prompt,
    tokens: Vec<u32>,
    images: Vec<Placed>,
}

impl<'a> Conversation<'a> {
    pub fn new(speaker: &'a Speaker, system: Option<&str>, thinking: Option<bool>, pictures: Option<Pictures>) -> Self {
        let mut chat = Chat::default();
        chat.messages.extend(system.map(|text| Message::new(Role::System, text)));
        chat.variables.extend(thinking.map(|thinking| ("enable_thinking".into(), thinking.into())));
        Conversation { speaker, chat, pictures }
    }

    /// Forgets all but the system message.
    pub fn clear(&mut self) {
        self.chat.messages.retain(|message| message.role == Role::System);
        self.pictures = None;
    }

    /// After a failure, the conversation is as it was.
    pub fn answer(&mut self, question: String) -> Result<()> {
        let template = self.speaker.runner.template()?;
        let mut chat = self.chat.clone();
        let is_first = chat.messages.iter().all(|message| message.role == Role::System);
        let marks = self.pictures.as_ref().filter(|_| is_first).map_or_else(String::new, Pictures::marks);
        chat.messages.push(Message::new(Role::User, marks + &question));
        let Fitted { prompt, tokens, images } = self.fit(&mut chat)?;
        let has_images = !images.is_empty();
        let written = self.speaker.speak(tokens, images, template.reply_parser(&prompt, None))?;
        let reply = template.read_reply(&prompt, &written);
        // A question whose reply was stopped before its first word is taken back.
        if !reply.content.is_empty() {
            chat.messages.push(reply);
            self.chat = chat;
            self.pictures.take_if(|_| !has_images);
        }
        Ok(())
    }

    /// Drops the oldest turns if the reply would have little room. What is left has to be read again, so it drops
    /// enough for several turns to come.
    fn fit(&self, chat: &mut Chat) -> Result<Fitted> {
        let runner = &self.speaker.runner;
        let context = runner.generator.status().context;
        let first = usize::from(chat.messages[0].role == Role::System);
        let mut most = context - self.speaker.max_tokens.min(context / 4);
        let mut dropped = 0;
        loop {
            let prompt = runner.template()?.prompt(chat)?;
            let (tokens, images) = match self.pictures.as_ref().filter(|_| dropped == 0) {
                Some(pictures) => pictures.place(&prompt, &runner.tokenizer)?,
                None => (prompt.tokens(&runner.tokenizer), Vec::new()),
            };
            let turns = (chat.messages.len() - first) / 2;
            if tokens.len() <= most || turns == 0 {
                GenerateError::check_length(tokens.len(), context)?;
                if dropped > 0 {
                    tracing::warn!(
                        "the context is full, so the model forgets the oldest {dropped} turns; --ctx sets its size"
                    );
                }
                return Ok(Fitted { prompt, tokens, images });
            }
            let count = turns.div_ceil(8);
            chat.messages.drain(first..first + 2 * count);
            dropped += count;
            most = context / 2;
        }
    }
}
