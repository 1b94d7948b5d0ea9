//! A request, in terms common to all the APIs.

use std::collections::BTreeSet;
use std::time::Duration;

use engine::generate::Reuse;
use serde_json::Value;
use text::{Chat, Sampling, Stage, StopStrings};

use crate::album::Album;
use crate::lines::LineLimits;

/// The most replies to one request.
pub const MOST_CHOICES: usize = 128;

pub struct Job {
    pub input: Input,
    pub sampling: Sampling,
    /// Replies to each prompt.
    pub choices: usize,
    pub max_tokens: usize,
    pub lengths: Lengths,
    pub stop: StopStrings,
    /// More tokens that end a reply, in order.
    pub stop_ids: Vec<u32>,
    pub reuse: Reuse,
    pub ignore_end: bool,
    pub score_prompt: bool,
    pub format: Option<JsonFormat>,
    /// In GBNF.
    pub grammar: Option<String>,
    pub lines: LineLimits,
    pub stay: Stay,
    /// Whether the reply's form needs the ids of its tokens.
    pub keeps_tokens: bool,
}

impl Job {
    /// These tokens end a reply as the model's own end tokens do.
    pub fn end_also_at(&mut self, ids: &[u32]) {
        self.stop_ids.extend(ids);
        self.stop_ids.sort_unstable();
        for stage in self.sampling.chain.iter_mut().flat_map(std::sync::Arc::make_mut) {
            if let Stage::Infill(infill) = stage {
                infill.end_ids.extend(ids);
            }
        }
    }
}

/// How long the model stays loaded without a request, from this one until the next.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Stay {
    /// As the server was set up.
    Usual,
    For(Duration),
    ForGood,
}

impl Stay {
    pub const NOT_AT_ALL: Stay = Stay::For(Duration::ZERO);
}

#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub struct Lengths {
    /// Tokens before which the reply may not end.
    pub least: usize,
    /// Tokens after which the reasoning is closed.
    pub most_reasoning: Option<usize>,
}

pub enum Input {
    Chat(Box<Conversation>),
    Prompts(Vec<Vec<u32>>),
}

#[derive(Default)]
pub struct Conversation {
    pub chat: Chat,
    pub album: Album,
    pub tool_use: ToolUse,
    /// `None` leaves it to the server's default.
    pub thinking: Option<bool>,
    /// The tokens of earlier turns, for a client that keeps them so.
    pub earlier: Vec<u32>,
}

#[derive(Clone, Default)]
pub struct ToolUse {
    /// The tools on offer at the conversation's end. The chat's own are those that head the prompt.
    pub offered: Vec<Value>,
    pub need: ToolNeed,
    /// The tools that may be called, if not all of them.
    pub only: Option<BTreeSet<String>>,
    /// Whether the client has others, which are deferred or withdrawn.
    pub withholds_some: bool,
    /// Tools whose arguments must fit their schemas.
    pub strict: BTreeSet<String>,
    pub grammars: Vec<InputGrammar>,
    pub one_call: bool,
}

/// A custom tool takes free text. The model knows only functions, so it sees one with this single parameter.
pub const CUSTOM_INPUT: &str = "input";

/// What a custom tool's input must fit.
#[derive(Clone, PartialEq)]
pub struct InputGrammar {
    pub tool: String,
    /// A regular expression, or else Lark.
    pub is_regex: bool,
    pub definition: String,
}

#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub enum ToolNeed {
    Forbidden,
    #[default]
    Optional,
    Required,
}

#[derive(Clone)]
pub struct JsonFormat {
    pub schema: Value,
    /// A keyword that cannot be enforced is an error.
    pub strict: bool,
}
