//! A prompt's text, and where it leaves the model.

use std::ops::Range;

use super::conversation::Chat;
use super::detect::Habits;
use super::{ChatError, escape, image};
use crate::format::marks::harmony::PREAMBLE;
use crate::format::{Frame, ReplyFormat, Thought};
use crate::reply::{Quotation, Thinking};
use crate::tokenizer::{Encoding, Tokenizer};

pub struct Prompt {
    pub(super) text: String,
    pub thinking: Thinking,
    /// Whether the reply goes on from words that were put in the assistant's mouth.
    pub is_continued: bool,
    /// Where those words leave the answer.
    pub(super) quotation: Quotation,
}

/// What a model's processor makes of each image.
#[derive(Clone, Copy)]
pub struct ImageFrame<'a> {
    /// Fills the image's positions, if the vocabulary has it.
    pub placeholder: &'a str,
    /// The text before and after those, with its special tokens.
    pub around: &'a [String; 2],
}

/// Where an image lies among a prompt's tokens.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct ImagePlace {
    /// The index in its mark.
    pub image: usize,
    pub positions: Range<usize>,
}

impl Prompt {
    /// Adds the start of the reply, if `chat` has one, to what the template wrote.
    pub(super) fn new(text: String, chat: &Chat, habits: Habits, tokenizer: &Tokenizer) -> Self {
        let mut text = with_preambles(without_false_ends(text, habits.format), habits.format);
        let marks = habits.format.thought;
        let [after_open, _, before_answer] = marks.padding;
        // Control tokens may follow a tag.
        let end = &text[text.floor_char_boundary(text.len().saturating_sub(128))..];
        let mut thinking = match tokenizer.decode(&tokenizer.encode(end, Encoding::FULL)).trim_end() {
            end if !habits.thinks || end.ends_with(marks.close) => Thinking::Off,
            end if end.ends_with(marks.open) => Thinking::Open,
            _ => Thinking::Optional,
        };
        let Begun { thought, answer } = begun(chat, habits, thinking);
        let protect = |words: &str| escape::protect(words, &tokenizer.markup);
        if let Some(thought) = thought {
            // A template turns thinking off with an empty thought or its closing tag, whose place this one takes.
            if let Some(before) = text.trim_end().strip_suffix(marks.close) {
                text.truncate(before.trim_end().strip_suffix(marks.open).unwrap_or(before).len());
            }
            if thinking != Thinking::Open {
                text.extend([marks.open, after_open]);
            }
            let thought = thought.trim_start_matches('\n');
            text.push_str(&protect(if answer.is_some() { thought.trim_end_matches('\n') } else { thought }));
            thinking = Thinking::Open;
        }
        // Harmony's templates have no switch for thinking, so the empty thought is written here.
        let is_switched_off = chat.variables.get("enable_thinking").is_some_and(|thinks| thinks == false);
        if marks.frame == Frame::Channels && thinking == Thinking::Optional && is_switched_off {
            text.extend([marks.open, &marks.closing()]);
            thinking = Thinking::Off;
        }
        if let Some(answer) = answer {
            if thinking == Thinking::Open {
                text.extend([&marks.closing(), before_answer]);
            }
            text.extend([marks.answer_lead, &protect(answer)]);
            thinking = Thinking::Off;
        }
        let mut quotation = Quotation::new(marks);
        quotation.read(answer.unwrap_or_default());
        let is_continued = answer.or(thought).is_some_and(|words| !words.trim().is_empty());
        Prompt { text, thinking, is_continued, quotation }
    }

    pub fn len_bytes(&self) -> usize {
        self.text.len()
    }

    /// Special-token spellings in the messages stay text.
    pub fn tokens(&self, tokenizer: &Tokenizer) -> Vec<u32> {
        tokenizer.encode_restoring(&self.text, escape::restore)
    }

    /// The same for a chat with images, which take so many tokens each. Their places come in the prompt's order.
    pub fn tokens_with_images(
        &self,
        tokenizer: &Tokenizer,
        frame: ImageFrame<'_>,
        lengths: &[usize],
    ) -> Result<(Vec<u32>, Vec<ImagePlace>), ChatError> {
        let filler = match tokenizer.encode(frame.placeholder, Encoding { bos: false, special: true })[..] {
            [token] => token,
            _ => 0,
        };
        let [open, close] = frame.around.each_ref().map(String::as_str);
        let mut unplaced: Vec<Option<usize>> = lengths.iter().copied().map(Some).collect();
        let mut tokens = Vec::new();
        let mut places = Vec::new();
        for (run, image) in image::runs(&self.text) {
            let is_first = places.is_empty();
            let framed = [if is_first { "" } else { close }, run, if image.is_some() { open } else { "" }].concat();
            let encoded = tokenizer.encode_restoring(&framed, escape::restore).into_iter();
            tokens.extend(encoded.skip_while(|&id| !is_first && Some(id) == tokenizer.vocabulary().bos));
            let Some(image) = image else { continue };
            let length = unplaced.get_mut(image).and_then(Option::take).ok_or(ChatError::DropsImages)?;
            places.push(ImagePlace { image, positions: tokens.len()..tokens.len() + length });
            tokens.resize(tokens.len() + length, filler);
        }
        if places.len() == lengths.len() { Ok((tokens, places)) } else { Err(ChatError::DropsImages) }
    }
}

/// Keeps what is said beside a call in one turn with the call. Only the template can have written these marks.
fn without_false_ends(text: String, format: ReplyFormat) -> String {
    let Some(end) = format.false_end else { return text };
    [format.thought.open, format.calls.open]
        .into_iter()
        .fold(text, |text, next| text.replace(&[end, next].concat(), next))
}

/// Gives what was said before a call its own channel, where a template has written it as an answer.
fn with_preambles(text: String, format: ReplyFormat) -> String {
    let marks = format.thought;
    if marks.frame != Frame::Channels {
        return text;
    }
    let call = format!("{} {}", marks.resumption, format.calls.before_name);
    let mut answers = text.split(marks.answer_lead);
    let start = answers.next().unwrap_or_default();
    let headed = answers.flat_map(|answer| {
        let is_preamble = answer.split_once(marks.close).is_some_and(|(_, next)| next.starts_with(&call));
        [if is_preamble { PREAMBLE } else { marks.answer_lead }, answer]
    });
    [start].into_iter().chain(headed).collect()
}

/// The reasoning so far and the answer so far.
struct Begun<'a> {
    thought: Option<&'a str>,
    answer: Option<&'a str>,
}

/// A client may send them apart, or in one text with the tags.
fn begun(chat: &Chat, habits: Habits, thinking: Thinking) -> Begun<'_> {
    let Thought { open, close, .. } = *habits.format.thought;
    let apart = Some(chat.reasoning_start.as_str()).filter(|thought| habits.thinks && !thought.is_empty());
    let start = chat.reply_start.as_str();
    let is_closed_only = thinking == Thinking::Open && start.contains(close);
    let inside = start.trim_start().strip_prefix(open).or(is_closed_only.then_some(start));
    match inside.filter(|_| habits.thinks && apart.is_none()) {
        None => Begun { thought: apart, answer: Some(start).filter(|start| !start.is_empty()) },
        Some(inside) => match inside.split_once(close) {
            Some((thought, answer)) => Begun { thought: Some(thought), answer: Some(answer.trim_start_matches('\n')) },
            None => Begun { thought: Some(inside), answer: None },
        },
    }
}
