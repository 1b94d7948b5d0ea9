//! Turns a request's texts into passages that fit the model.

use engine::{Passage, Task};
use serde_json::Value;
use text::{Encoding, Frame};

use crate::error::{ApiError, Result};
use crate::fields::Field;
use crate::service::Service;
use crate::visit::Visit;

/// Four times what OpenAI takes.
const MOST_INPUTS: usize = 8192;
/// What encoding takes for a while, for each byte of a text.
const ENCODING_BYTES: usize = 8;

pub struct Inputs<'a> {
    service: &'a Service,
    visit: &'a Visit,
    pub frame: Frame,
    /// The most tokens in a passage.
    limit: usize,
    may_cut: bool,
}

/// Refuses a list that is too long.
pub fn listed<'a>(field: &Field<'a>) -> Result<Vec<Field<'a>>> {
    match field.value.as_array().map_or(0, Vec::len) {
        ..=MOST_INPUTS => field.items(),
        count => Err(field.error(format_args!("has {count} inputs, and the limit is {MOST_INPUTS}; send it in parts"))),
    }
}

impl<'a> Inputs<'a> {
    pub fn new(body: &Field, service: &'a Service, visit: &'a Visit) -> Result<Self> {
        let context = service.generator.status().context;
        // vLLM's, in which -1 stands for the context.
        let field = body.get("truncate_prompt_tokens");
        let stated = field.integer(-1..=context as i64)?;
        if stated == Some(0) {
            return Err(field.must_be("a number of tokens, or -1 for the model's limit"));
        }
        for key in ["truncation_side", "truncation_direction"] {
            let side = body.get(key);
            if side.string()?.is_some_and(|side| !side.eq_ignore_ascii_case("right")) {
                return Err(side.must_be("\"right\", since a text is cut only at its end"));
            }
        }
        Ok(Inputs {
            service,
            visit,
            frame: service.tokenizer.frame(),
            limit: stated.and_then(|count| usize::try_from(count).ok()).unwrap_or(context),
            may_cut: body.first(&["truncate", "truncation"]).boolean()? == Some(true)
                || stated.is_some()
                || body.get("max_tokens_per_doc").exists(),
        })
    }

    /// A text, token ids, or a list of those.
    pub fn all(&self, field: &Field) -> Result<Vec<Passage>> {
        match field.value {
            Value::Array(items) if !items.first().is_some_and(Value::is_number) => {
                listed(field)?.iter().map(|item| self.one(item)).collect()
            }
            _ => Ok(vec![self.one(field)?]),
        }
    }

    /// Ids are taken as they are, and a text gets the model's special tokens.
    fn one(&self, field: &Field) -> Result<Passage> {
        let Frame { before, after, .. } = &self.frame;
        let tokens = match field.value {
            Value::String(text) => [&before[..], &self.encode(text)?, after].concat(),
            Value::Array(ids) => ids.iter().map(|id| self.id(id, field)).collect::<Result<_>>()?,
            _ => return Err(field.must_be("a string, an array of token ids, or an array of those")),
        };
        let end = tokens.len() - if tokens.ends_with(after) { after.len() } else { 0 };
        self.fit(Passage { tokens, second: None }, before.len()..end, field)
    }

    fn id(&self, value: &Value, among: &Field) -> Result<u32> {
        let count = self.service.tokenizer.token_count();
        value.as_u64().filter(|&id| id < count as u64).map(|id| id as u32).ok_or_else(|| {
            among.error(format_args!(
                "has {:.60}, but this model's token ids are whole numbers below {count}; send text, for which \
                 LangChain's OpenAIEmbeddings needs check_embedding_ctx_length=False",
                value.to_string()
            ))
        })
    }

    /// It gives no special token.
    pub fn encode(&self, text: &str) -> Result<Vec<u32>> {
        self.metered(text.len(), || self.service.tokenizer.encode(text, Encoding::PLAIN))
    }

    /// Only the parts marked `true` may spell special tokens.
    pub fn encode_parts(&self, parts: &[(&str, bool)]) -> Result<Vec<u32>> {
        self.metered(parts.iter().map(|(text, _)| text.len()).sum(), || self.service.tokenizer.encode_parts(parts))
    }

    fn metered(&self, text_bytes: usize, encode: impl FnOnce() -> Vec<u32>) -> Result<Vec<u32>> {
        self.visit.go_on()?;
        self.visit.request.hold(text_bytes * ENCODING_BYTES).map_err(in_parts)?;
        let tokens = encode();
        self.visit.request.release(text_bytes * ENCODING_BYTES);
        Ok(tokens)
    }

    /// If it is too long, and the request allows it, the last of the tokens in `spare` go.
    pub fn fit(&self, mut passage: Passage, spare: std::ops::Range<usize>, field: &Field) -> Result<Passage> {
        let count = passage.tokens.len();
        let excess = count.saturating_sub(self.limit);
        if count == 0 {
            return Err(field.error("is empty; give it at least one token"));
        } else if excess > 0 {
            let can_cut = excess < spare.len();
            if !can_cut || !self.may_cut {
                return Err(self.too_long(count, can_cut, field));
            }
            passage.tokens.drain(spare.end - excess..spare.end);
        }
        passage.tokens.shrink_to_fit();
        self.visit.request.hold(size_of_val(&passage.tokens[..])).map_err(in_parts)?;
        Ok(passage)
    }

    fn too_long(&self, count: usize, can_cut: bool, field: &Field) -> ApiError {
        let is_pair = matches!(self.service.model.about.task, Task::Rank { .. });
        let with = if is_pair { "the query and " } else { "" };
        let remedy = match can_cut {
            true => "split it, or set `truncate` to true to drop its end",
            false if is_pair => "shorten the query",
            false => "raise `truncate_prompt_tokens`",
        };
        let limit = self.limit;
        let error = field.error(format_args!(
            "has {count} tokens with {with}the model's special ones, and the limit is {limit}; {remedy}"
        ));
        let context = self.service.generator.status().context;
        ApiError { param: error.param, ..ApiError::too_long(error.message, count, context) }
    }
}

/// Gives a request that is too large for the server's memory the remedy that suits it.
pub fn in_parts(mut error: ApiError) -> ApiError {
    if let Some((cause, _)) = error.message.split_once("; ").filter(|_| error.code.is_none()) {
        error.message = format!("{cause}; send its inputs in parts");
    }
    error
}
