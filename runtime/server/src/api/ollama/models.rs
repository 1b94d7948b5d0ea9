//! Describes the models as Ollama does.

use chrono::{DateTime, SecondsFormat};
use serde_json::{Value, json};
use text::{Chat, Message, Role, Thinking};

use crate::api::infill::Marks;
use crate::error::Result;
use crate::fields::Field;
use crate::model::About;
use crate::service::{Service, now};
use crate::site::{Entry, Site, Work};

/// The release of Ollama whose API this follows. Clients refuse a server that reports an early one.
const API_RELEASE: &str = "0.12.11";
/// Ollama gives a model that stays for good a date centuries away.
const FOR_GOOD_SECONDS: u64 = 200 * 365 * 24 * 3600;

pub fn version() -> Value {
    json!({"version": API_RELEASE, "powerinfer": env!("CARGO_PKG_VERSION")})
}

pub(super) fn date(seconds: u64) -> String {
    DateTime::from_timestamp(seconds as i64, 0).unwrap_or_default().to_rfc3339_opts(SecondsFormat::Secs, true)
}

fn details(about: &About) -> Value {
    let size = match about.parameters as f64 {
        count @ ..1e9 => format!("{:.2}M", count / 1e6),
        count => format!("{:.1}B", count / 1e9),
    };
    json!({
        "parent_model": "", "format": "pinfer", "family": about.architecture, "families": [about.architecture],
        "parameter_size": size, "quantization_level": about.quant,
    })
}

fn listed(about: &About, len_bytes: u64) -> Value {
    json!({
        "name": about.name, "model": about.name, "modified_at": date(about.modified_at), "size": len_bytes,
        "digest": about.digest, "details": details(about),
    })
}

pub fn tags(site: &Site) -> Value {
    let models = site.models().iter().map(|entry| listed(entry.about(), entry.about().file_bytes));
    json!({"models": models.collect::<Vec<_>>()})
}

pub fn loaded(site: &Site) -> Value {
    let describe = |entry: &Entry| {
        let status = Some(entry.status()).filter(|status| status.is_loaded)?;
        let about = entry.about();
        let mut model = listed(about, about.host_bytes + about.gpu_bytes);
        let left = status.idle_left.map_or(FOR_GOOD_SECONDS, |left| left.as_secs().min(FOR_GOOD_SECONDS));
        model["size_vram"] = about.gpu_bytes.into();
        model["context_length"] = status.context.into();
        model["expires_at"] = date(now() + left).into();
        model["unloads_in_seconds"] = status.idle_left.map(|left| left.as_secs()).into();
        model["replies"] = (status.running + status.waiting).into();
        Some(model)
    };
    json!({"models": site.models().iter().filter_map(describe).collect::<Vec<_>>()})
}

pub fn show(_: &Field, service: &Service) -> Result<Value> {
    let about = &service.model.about;
    let usual = service.usual_sampling();
    let context = service.generator.status().context;
    let work = Work::of(about);
    let template = service.template.as_ref().ok().filter(|_| work == Work::Generate);
    let chat = Chat { messages: vec![Message::new(Role::User, "text")], ..Chat::default() };
    let thinks = template.is_some_and(|template| {
        template.thinks_by_default().is_some()
            || template.prompt(&chat).is_ok_and(|prompt| prompt.thinking == Thinking::Open)
    });
    let fills_in = work == Work::Generate && Marks::of(&service.tokenizer, "suffix").is_ok();
    let capabilities = [
        (work.capability(), true),
        ("vision", about.images.is_some()),
        ("tools", template.is_some()),
        ("insert", fills_in),
        ("thinking", thinks),
    ];
    let capabilities: Vec<&str> = capabilities.into_iter().filter_map(|(name, has)| has.then_some(name)).collect();
    let sampling = format!(
        "\ntemperature {}\ntop_k {}\ntop_p {}\nmin_p {}\nrepeat_penalty {}",
        usual.temperature, usual.top_k, usual.top_p, usual.min_p, usual.repetition_penalty
    );
    let parameters = format!("num_ctx {context}{}", if work == Work::Generate { &sampling } else { "" });
    let mut shown = json!({
        "modelfile": "", "parameters": parameters, "template": service.template_source(), "details": details(about),
        "model_info": {
            "general.architecture": about.architecture, "general.basename": about.name,
            "general.parameter_count": about.parameters, format!("{}.context_length", about.architecture): context,
        },
        "capabilities": capabilities, "modified_at": date(about.modified_at),
    });
    if let Some(dimensions) = about.dimensions {
        shown["model_info"][format!("{}.embedding_length", about.architecture)] = dimensions.into();
    }
    Ok(shown)
}
