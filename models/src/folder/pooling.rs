//! Reads what a folder says of embedding or ranking with its model, as `sentence-transformers` saves that.

use std::path::Path;

use serde_json::Value as Json;

use super::read_json;
use crate::{Metadata, ModelError, Result};

/// With the older key of each, and GGUF's number for it.
const MODES: [(&str, &str, i64); 3] = [
    ("mean", "pooling_mode_mean_tokens", 1),
    ("cls", "pooling_mode_cls_token", 2),
    ("lasttoken", "pooling_mode_lasttoken", 3),
];
/// GGUF's number for ranking.
const RANK: i64 = 4;

/// Sets GGUF's `pooling_type`, if the folder has a module that pools or scores.
pub fn describe(folder: &Path, metadata: &mut Metadata) -> Result<()> {
    let modules = read_json(folder, "modules.json")?.unwrap_or_default();
    for module in modules.as_array().into_iter().flatten() {
        let kind = module["type"].as_str().and_then(|path| path.rsplit('.').next());
        let number = match kind.unwrap_or_default() {
            "Transformer" | "Normalize" => continue,
            "LogitScore" => RANK,
            "Pooling" => mode(folder, module["path"].as_str().unwrap_or_default())?,
            _ => return Err(ModelError::setting("modules.json's type", &module["type"])),
        };
        metadata.insert(metadata.own_key("pooling_type"), number);
    }
    Ok(())
}

fn mode(folder: &Path, inner: &str) -> Result<i64> {
    let is_inside = system::is_file_name(inner) && !inner.contains(std::path::is_separator);
    let config = is_inside.then(|| read_json(&folder.join(inner), "config.json")).transpose()?.flatten();
    let missing = || ModelError::Inconsistent(format!("modules.json names {inner:.80?}, which has no config.json"));
    let config: Json = config.ok_or_else(missing)?;
    if config["include_prompt"] == false {
        return Err(ModelError::setting("include_prompt", false));
    }
    let flags =
        config.as_object().into_iter().flatten().filter(|(key, on)| key.starts_with("pooling_mode_") && *on == true);
    let stated: Vec<&str> = flags.map(|(key, _)| key.as_str()).chain(config["pooling_mode"].as_str()).collect();
    let known = MODES.iter().find(|(name, key, _)| stated == [*name] || stated == [*key]);
    known.map(|mode| mode.2).ok_or_else(|| ModelError::setting("pooling_mode", stated.join(" and ")))
}
