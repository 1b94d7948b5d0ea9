//! Orders documents by how well they answer a query, as Cohere, Jina and llama.cpp do.

use engine::{Passage, Task};
use serde_json::{Value, json};
use text::Frame;

use super::inputs::{Inputs, in_parts, listed};
use super::{Order, Results};
use crate::api::new_id;
use crate::error::Result;
use crate::fields::Field;
use crate::job::Stay;
use crate::service::Service;
use crate::visit::Visit;

const QUERY: &str = "{query}";
const DOCUMENT: &str = "{document}";

/// A result as a value and as text, without its document.
const RESULT_BYTES: usize = 1024;
/// A byte of a document that is sent back: its copy, and its longest escape.
const ECHO_BYTES: usize = 1 + 6;

pub fn rerank(body: &Field, service: &Service, visit: &Visit) -> Result<Order> {
    let query = body.get("query").required_string()?;
    // Hugging Face's own server says `texts`, and its answer has another shape.
    let has_texts = !body.get("documents").exists() && body.get("texts").exists();
    let field = body.first(&["documents", "texts"]);
    if !field.exists() {
        return Err(field.must_be("an array of strings"));
    }
    for key in ["rank_fields", "instruction", "raw_scores"] {
        body.get(key).refuse("leave it out")?;
    }
    let most = body.first(&["top_n", "top_k"]).integer(1..=i64::MAX)?.map_or(usize::MAX, |count| count as usize);
    let echoes = body.first(&["return_documents", "return_text"]).boolean()? == Some(true);
    let most_tokens = body.get("max_tokens_per_doc").integer(1..=i64::MAX)?.map_or(usize::MAX, |count| count as usize);

    let inputs = Inputs::new(body, service, visit)?;
    let query_tokens = inputs.encode(query)?;
    let mut passages = Vec::new();
    let mut echoed = Vec::new();
    for item in listed(&field)? {
        let item = if item.value.is_object() { item.get("text") } else { item };
        let document = item.required_string()?;
        let (mut passage, mut own) = match &service.model.about.task {
            Task::Rank { template: Some(template), .. } => filled(&inputs, template, query, document)?,
            _ => paired(&inputs.frame, &query_tokens, &inputs.encode(document)?),
        };
        own.end -= passage.tokens.drain(own.start + most_tokens.min(own.len())..own.end).len();
        passages.push(inputs.fit(passage, own, &item)?);
        visit.reply.hold(RESULT_BYTES + if echoes { document.len() * ECHO_BYTES } else { 0 }).map_err(in_parts)?;
        echoed.push(echoes.then(|| document.to_owned()));
    }

    let model = service.name().to_owned();
    let write = move |Results { vectors, tokens, .. }| {
        let mut ranked: Vec<_> = vectors.iter().map(|score| score[0]).zip(echoed).enumerate().collect();
        ranked.sort_by(|(_, (a, _)), (_, (b, _))| b.total_cmp(a));
        let result = |(index, (score, text)): (usize, (f32, Option<String>))| match (has_texts, text) {
            (true, None) => json!({"index": index, "score": score}),
            (true, Some(text)) => json!({"index": index, "score": score, "text": text}),
            (false, None) => json!({"index": index, "relevance_score": score}),
            (false, Some(text)) => json!({"index": index, "relevance_score": score, "document": {"text": text}}),
        };
        let results: Value = ranked.into_iter().take(most).map(result).collect();
        if has_texts {
            return results.to_string();
        }
        let usage = json!({"prompt_tokens": tokens, "total_tokens": tokens});
        let mut whole = json!({"id": new_id("rerank-"), "object": "list", "model": model, "usage": usage});
        whole["results"] = results;
        whole.to_string()
    };
    Ok(Order { passages, stay: Stay::Usual, write: Box::new(write) })
}

/// A passage, and where its document lies.
type Placed = (Passage, std::ops::Range<usize>);

fn paired(Frame { before, between, after }: &Frame, query: &[u32], document: &[u32]) -> Placed {
    let start = before.len() + query.len() + between.len();
    let tokens = [before, query, between, document, after].concat();
    (Passage { tokens, second: Some(start) }, start..start + document.len())
}

fn filled(inputs: &Inputs, template: &str, query: &str, document: &str) -> Result<Placed> {
    let encode = |document: &str| {
        let mut parts = Vec::new();
        for (index, section) in template.split(DOCUMENT).enumerate() {
            parts.extend((index > 0).then_some((document, false)));
            for (index, own) in section.split(QUERY).enumerate() {
                parts.extend((index > 0).then_some((query, false)));
                parts.push((own, true));
            }
        }
        inputs.encode_parts(&parts)
    };
    // A token may span the document's edge, so its own are those that the same text without it lacks.
    let tokens = encode(document)?;
    let without = encode("")?;
    let start = tokens.iter().zip(&without).take_while(|(a, b)| a == b).count();
    let tail = tokens[start..].iter().rev().zip(without[start..].iter().rev()).take_while(|(a, b)| a == b).count();
    let end = tokens.len() - tail;
    Ok((Passage { tokens, second: None }, start..end))
}
