//! llama.cpp's own routes, which editors and front ends for stories use.

mod tokens;
mod wire;

use std::sync::Arc;
use std::time::Duration;

use serde_json::{Value, json};
use text::{Encoding, Sampling};
pub use tokens::{detokenize, tokenize};
use wire::CompletionWire;

use super::infill::{Marks, Snippet};
use super::options::MaxTokens;
use super::{Call, options, unsupported};
use crate::error::Result;
use crate::fields::Field;
use crate::job::{Input, MOST_CHOICES};
use crate::lines::LineLimits;
use crate::service::Service;
use crate::visit::Visit;

pub fn completion(body: &Field, service: &Service, visit: &Visit) -> Result<Call> {
    let field = body.get("prompt");
    // An array with an id in it is one prompt, made of ids and pieces of text.
    let is_list = field.value.as_array().is_some_and(|items| !items.iter().any(Value::is_number));
    let fields = if is_list { field.some_items()? } else { vec![field.clone()] };
    if fields.len() > MOST_CHOICES {
        return Err(field.error(format_args!("has more than {MOST_CHOICES} prompts; send several requests")));
    }
    let prompt = |field: &Field| {
        visit.go_on()?;
        let ids = tokens::mixed(field, Encoding::FULL, service)?;
        service.check_length(ids.len()).map(|()| ids)
    };
    call(body, fields.iter().map(prompt).collect::<Result<_>>()?, &[], false, service)
}

pub fn infill(body: &Field, service: &Service, _: &Visit) -> Result<Call> {
    let marks = Marks::of(&service.tokenizer, "input_suffix")?;
    let plain = |key: &str| tokens::mixed(&body.get(key), Encoding::PLAIN, service);
    let mut prefix = plain("input_prefix")?;
    if body.get("prompt").exists() {
        prefix.extend(plain("prompt")?);
    }
    let extra = body.get("input_extra").items()?;
    let snippet = |field| -> Result<Snippet> {
        let field: &Field = field;
        Ok(Snippet { file: field.get("filename").string()?, text: field.get("text").required_string()? })
    };
    let snippets: Vec<Snippet> = extra.iter().map(snippet).collect::<Result<_>>()?;
    service.check_size(snippets.iter().map(|snippet| snippet.text.len() + snippet.file.map_or(0, str::len)).sum())?;
    let context = service.generator.status().context;
    let reply = body.get("n_predict").value.as_u64().map_or(usize::MAX, |count| count as usize);
    let room = context - reply.clamp(1, context.div_ceil(4));
    let (prompt, is_cut) = marks.within(room, &snippets, &prefix, &plain("input_suffix")?, &service.tokenizer);
    call(body, vec![prompt], &marks.ends(), is_cut, service)
}

/// `end_ids` end a reply as the model's own end tokens do.
fn call(body: &Field, prompts: Vec<Vec<u32>>, end_ids: &[u32], is_cut: bool, service: &Service) -> Result<Call> {
    unsupported::refuse_here(body, &["best_of", "echo", "instructions", "suffix", "system", "tools"])?;
    let milliseconds = body.get("t_max_predict_ms").integer(i64::MIN..=i64::MAX)?.filter(|&limit| limit > 0);
    let lines = LineLimits {
        least_indent: body.get("n_indent").integer(0..=i64::MAX)?.unwrap_or(0) as usize,
        most_time: milliseconds.map(|limit| Duration::from_millis(limit as u64)),
    };
    let mut common = body.object()?.cloned().unwrap_or_default();
    // SillyTavern sends the last two for other servers, and the same again in `ignore_eos` and `logit_bias`.
    for key in ["n_indent", "t_max_predict_ms", "ban_eos_token", "custom_token_bans"] {
        common.shift_remove(key);
    }
    common.entry("temperature_last").or_insert(true.into());
    let count = prompts.len();
    let most = MaxTokens { least: 0, usual: usize::MAX };
    let mut job = options::job(&Field::root(&common.into()), Input::Prompts(prompts), most, service)?;
    if count * job.choices > MOST_CHOICES {
        return Err(body.get("n_cmpl").error(format_args!("asks for more than {MOST_CHOICES} replies in all")));
    }
    job.lines = lines;
    job.sampling.counts_recent = true;
    job.sampling.logprobs = options::logprobs(body)?;
    job.end_also_at(end_ids);
    if job.ignore_end {
        let ends = service.tokenizer.end_ids().iter().chain(end_ids);
        Arc::make_mut(&mut job.sampling.logit_bias).extend(ends.map(|&id| (id, f32::NEG_INFINITY)));
    }
    job.keeps_tokens = true;
    let wire = CompletionWire::new(body, service, settings(&job.sampling), is_cut)?;
    Ok(Call { job, wire: Box::new(wire), stream: options::stream(body)? })
}

fn settings(sampling: &Sampling) -> Value {
    json!({
        "seed": sampling.seed.unwrap_or(u32::MAX.into()), "temperature": decimal(sampling.temperature),
        "top_k": sampling.top_k, "top_p": decimal(sampling.top_p), "min_p": decimal(sampling.min_p),
        "repeat_last_n": sampling.repetition_window as i64, "repeat_penalty": decimal(sampling.repetition_penalty),
        "presence_penalty": decimal(sampling.presence_penalty), "frequency_penalty": decimal(sampling.frequency_penalty),
    })
}

/// 0.8, and not 0.800000011920929.
fn decimal(number: f32) -> f64 {
    number.to_string().parse().unwrap_or_default()
}

pub fn props(service: &Service) -> Value {
    let vocabulary = service.tokenizer.vocabulary();
    let name = |id: Option<u32>| id.and_then(|id| vocabulary.tokens.get(id as usize)).map_or("", String::as_str);
    let status = service.generator.status();
    let usual = service.template.as_ref().ok().and_then(|template| template.thinks_by_default());
    json!({
        "default_generation_settings": {"n_ctx": status.context, "params": settings(&service.usual_sampling())},
        "total_slots": service.model.parallel,
        "model_alias": service.name(), "model_path": service.name(),
        "modalities": {"vision": service.model.about.images.is_some(), "audio": false},
        "chat_template": service.template_source(), "bos_token": name(vocabulary.bos), "eos_token": name(vocabulary.eos),
        "build_info": concat!("PowerInfer ", env!("CARGO_PKG_VERSION")),
        "is_sleeping": !status.is_loaded,
        "thinking": usual.map(|usual| service.common.options.thinking.unwrap_or(usual)),
    })
}
