//! Gathers a folder's tokenizer, chat template and sampling defaults under GGUF's keys.

use std::collections::BTreeMap;
use std::path::Path;

use serde_json::Value as Json;

use super::vocabulary::{Vocabulary, is_gemma4, steps};
use super::{generation, read_bytes, read_json, sentencepiece};
use crate::{Metadata, ModelError};

/// The name of each special token in `transformers` and in GGUF.
const SPECIAL_TOKENS: &[(&str, &str)] =
    &[("bos", "bos"), ("eos", "eos"), ("unk", "unknown"), ("pad", "padding"), ("cls", "cls"), ("sep", "seperator")];

/// `size` is the number of tokens that have an embedding.
pub fn describe(folder: &Path, config: &Json, size: usize, metadata: &mut Metadata) -> Result<(), ModelError> {
    let optional = |name| read_json(folder, name).map(Option::unwrap_or_default);
    let (tokenizer, options) = (optional("tokenizer.json")?, optional("tokenizer_config.json")?);
    // Older models keep these settings in their config.
    let generation_config = read_json(folder, "generation_config.json")?;
    let (settings, file) =
        generation_config.as_ref().map_or((config, "config.json"), |own| (own, "generation_config.json"));

    // A byte-level model may have a `tokenizer.model` too, in tiktoken's format.
    let has_merges = !tokenizer.is_null() && tokenizer["model"]["byte_fallback"] != true || is_gemma4(&tokenizer);
    let mut vocabulary = match if has_merges { None } else { read_bytes(folder, "tokenizer.model")? } {
        Some(model) => sentencepiece::read(&folder.join("tokenizer.model"), &model, size)?,
        None if !tokenizer.is_null() => Vocabulary::from_json(&tokenizer, size)?,
        None => {
            let remedy = "copy the tokenizer's files into it from the model's repository";
            return Err(ModelError::foreign(folder, "a folder without tokenizer.json or tokenizer.model", remedy));
        }
    };
    add_tokens(&mut vocabulary, &optional("added_tokens.json")?, &tokenizer, &options)?;
    if optional("sentence_bert_config.json")?["do_lower_case"] == true {
        vocabulary.lower()?;
    }
    if vocabulary.is_sentencepiece() {
        vocabulary.space_prefix = options["add_prefix_space"].as_bool().or(vocabulary.space_prefix);
        metadata.insert("tokenizer.ggml.rstrip_token_ids", stripping_ids(&tokenizer, &options, size));
    }

    let in_range = |id: &i64| (0..size as i64).contains(id);
    for (name, key) in SPECIAL_TOKENS {
        let token = &options[format!("{name}_token")];
        let named = token.as_str().or(token["content"].as_str()).and_then(|text| vocabulary.id_of(text));
        if let Some(id) = named.or_else(|| ids(&config[format!("{name}_token_id")]).find(in_range)) {
            metadata.insert(format!("tokenizer.ggml.{key}_token_id"), id);
        }
    }
    let ends: Vec<i64> = ids(&settings["eos_token_id"]).filter(in_range).collect();
    metadata.insert("tokenizer.ggml.eos_token_ids", ends);
    let normalizers = steps(&tokenizer["normalizer"], "normalizers");
    if !tokenizer.is_null() {
        metadata.insert("tokenizer.ggml.normalizer.nfc", normalizers.iter().any(|step| step["type"] == "NFC"));
    }
    let [adds_bos, adds_eos] = added_ends(&tokenizer, &options, vocabulary.is_sentencepiece());
    metadata.insert("tokenizer.ggml.add_bos_token", adds_bos);
    metadata.insert("tokenizer.ggml.add_eos_token", adds_eos);
    // Qwen3-Embedding's is not its EOS.
    let last = single_template(&tokenizer).and_then(|template| template.last()?["SpecialToken"]["id"].as_str());
    if let Some(id) = last.and_then(|text| vocabulary.id_of(text)) {
        metadata.insert("tokenizer.ggml.closing_token_id", id);
    }
    vocabulary.store(metadata);

    chat_templates(folder, &options, metadata)?;
    generation::describe(settings, file, metadata)
}

/// One id, or a list of them.
fn ids(value: &Json) -> impl Iterator<Item = i64> + use<'_> {
    value.as_array().map_or(std::slice::from_ref(value), Vec::as_slice).iter().filter_map(Json::as_i64)
}

/// Three files may list added tokens. The later ones here say more about each, so they win.
fn add_tokens(vocabulary: &mut Vocabulary, plain: &Json, tokenizer: &Json, options: &Json) -> Result<(), ModelError> {
    fn entry(id: Option<u64>, token: &Json) -> (Option<u64>, Option<&str>, bool) {
        (id, token["content"].as_str(), token["special"] == true)
    }
    let plain = plain.as_object().into_iter().flatten().map(|(text, id)| (id.as_u64(), Some(text.as_str()), false));
    let listed = tokenizer["added_tokens"].as_array().into_iter().flatten();
    let decoded = options["added_tokens_decoder"].as_object().into_iter().flatten();
    for (id, text, special) in plain
        .chain(listed.map(|token| entry(token["id"].as_u64(), token)))
        .chain(decoded.map(|(id, token)| entry(id.parse().ok(), token)))
    {
        let malformed = || ModelError::Inconsistent("an added token lacks its id or its text".into());
        vocabulary.add(id.ok_or_else(malformed)?, text.ok_or_else(malformed)?, special)?;
    }
    Ok(())
}

/// The added tokens that take up the white space after them, as Phi-3's do.
fn stripping_ids(tokenizer: &Json, options: &Json, size: usize) -> Vec<i64> {
    let listed = tokenizer["added_tokens"].as_array().into_iter().flatten().map(|token| (token["id"].as_i64(), token));
    let decoded = options["added_tokens_decoder"].as_object().into_iter().flatten();
    let tokens = listed.chain(decoded.map(|(id, token)| (id.parse().ok(), token)));
    let strips: BTreeMap<i64, bool> = tokens.filter_map(|(id, token)| Some((id?, token["rstrip"] == true))).collect();
    strips.range(0..size as i64).filter(|(_, strips)| **strips).map(|(&id, _)| id).collect()
}

/// How one text is put among special tokens.
fn single_template(tokenizer: &Json) -> Option<&Vec<Json>> {
    steps(&tokenizer["post_processor"], "processors").iter().find_map(|step| step["single"].as_array())
}

/// Whether encoding puts a special token before the text, and after it.
fn added_ends(tokenizer: &Json, options: &Json, is_sentencepiece: bool) -> [bool; 2] {
    match single_template(tokenizer) {
        Some(template) => {
            [template.first(), template.last()].map(|end| end.is_some_and(|e| e["SpecialToken"].is_object()))
        }
        None => [options["add_bos_token"].as_bool().unwrap_or(is_sentencepiece), options["add_eos_token"] == true],
    }
}

fn chat_templates(folder: &Path, options: &Json, metadata: &mut Metadata) -> Result<(), ModelError> {
    const FILE: &str = "chat_template.jinja";
    let templates = match (read_bytes(folder, FILE)?, read_json(folder, "chat_template.json")?) {
        (Some(bytes), _) => String::from_utf8(bytes).map_err(|e| ModelError::corrupt(&folder.join(FILE), e))?.into(),
        (None, Some(file)) => file["chat_template"].clone(),
        (None, None) => options["chat_template"].clone(),
    };
    if let Some(template) = templates.as_str() {
        metadata.insert("tokenizer.chat_template", template);
    }
    for named in templates.as_array().into_iter().flatten() {
        match (named["name"].as_str(), named["template"].as_str()) {
            (Some("default"), Some(template)) => metadata.insert("tokenizer.chat_template", template),
            (Some(name), Some(template)) => metadata.insert(format!("tokenizer.chat_template.{name}"), template),
            _ => return Err(ModelError::Inconsistent("a chat template lacks its name or its text".into())),
        };
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    fn described(tokenizer: Json, config: Json) -> Metadata {
        let folder = tempfile::tempdir().unwrap();
        std::fs::write(folder.path().join("tokenizer.json"), tokenizer.to_string()).unwrap();
        let mut metadata = Metadata::default();
        describe(folder.path(), &config, 4, &mut metadata).unwrap();
        metadata
    }

    fn gemma(turn: &str) -> Json {
        json!({
            "added_tokens": [{"id": 3, "content": turn, "special": true, "rstrip": true}, {"id": 9, "content": "x", "rstrip": true}],
            "normalizer": {"type": "Replace", "pattern": {"String": " "}, "content": "▁"},
            "pre_tokenizer": {"type": "Split", "pattern": {"String": " "}, "behavior": "MergedWithPrevious"},
            "model": {"vocab": {"<0x41>": 0, "▁": 1, "▁▁": 2}, "merges": [["▁", "▁"]], "byte_fallback": true},
        })
    }

    #[test]
    fn gemma_4_keeps_its_merges_and_its_suppressed_tokens() {
        let metadata = described(gemma("<turn|>"), json!({"suppress_tokens": [2]}));
        assert_eq!(metadata.string("tokenizer.ggml.model"), Some("gemma4"));
        assert_eq!(metadata.strings("tokenizer.ggml.merges").unwrap(), ["▁ ▁"]);
        assert_eq!(metadata.integers("tokenizer.ggml.token_type").unwrap(), [6, 1, 1, 3]);
        assert_eq!(metadata.integers("tokenizer.ggml.suppress_tokens").unwrap(), [2]);
    }

    #[test]
    fn sentencepiece_keeps_the_tokens_that_strip_white_space() {
        let metadata = described(gemma("<end_of_turn>"), json!({}));
        assert_eq!(metadata.string("tokenizer.ggml.model"), Some("llama"));
        assert_eq!(metadata.integers("tokenizer.ggml.rstrip_token_ids").unwrap(), [3]);
    }

    #[test]
    fn word_piece_is_spelled_as_in_gguf() {
        let tokenizer = json!({
            "added_tokens": [{"id": 1, "content": "[SEP]", "special": true}],
            "normalizer": {"type": "BertNormalizer", "clean_text": true, "handle_chinese_chars": true, "lowercase": true},
            "pre_tokenizer": {"type": "BertPreTokenizer"},
            "model": {
                "vocab": {"[UNK]": 0, "[SEP]": 1, "a": 2, "##a": 3},
                "unk_token": "[UNK]", "continuing_subword_prefix": "##", "max_input_chars_per_word": 100,
            },
        });
        let metadata = described(tokenizer, json!({}));
        assert_eq!(metadata.string("tokenizer.ggml.model"), Some("bert"));
        assert_eq!(metadata.strings("tokenizer.ggml.tokens").unwrap(), ["[UNK]", "[SEP]", "▁a", "a"]);
        assert_eq!(metadata.boolean("tokenizer.ggml.normalizer.strip_accents"), Some(true));
    }

    #[test]
    fn unigram_keeps_its_scores_and_its_map_of_characters() {
        let tokenizer = json!({
            "normalizer": {"type": "Precompiled", "precompiled_charsmap": "AAAAAA=="},
            "pre_tokenizer": {"type": "Metaspace", "replacement": "▁"},
            "model": {"vocab": [["a", -1.5], ["<unk>", 0.0]], "unk_id": 1},
        });
        let metadata = described(tokenizer, json!({}));
        assert_eq!(metadata.string("tokenizer.ggml.model"), Some("t5"));
        assert_eq!(metadata.floats("tokenizer.ggml.scores").unwrap()[..2], [-1.5, 0.0]);
        assert_eq!(metadata.integers("tokenizer.ggml.token_type").unwrap(), [1, 2, 5, 5]);
        assert_eq!(metadata.integers("tokenizer.ggml.precompiled_charsmap").unwrap(), [0; 4]);
    }

    #[test]
    fn the_token_after_a_text_need_not_be_the_eos() {
        let mut tokenizer = gemma("<end>");
        tokenizer["post_processor"] = json!({"single": [{"Sequence": {"id": "A"}}, {"SpecialToken": {"id": "<end>"}}]});
        let metadata = described(tokenizer, json!({"eos_token_id": 1}));
        assert_eq!(metadata.boolean("tokenizer.ggml.add_eos_token"), Some(true));
        assert_eq!(metadata.integer("tokenizer.ggml.closing_token_id"), Some(3));
    }

    #[test]
    fn llama_3s_pattern_takes_words_whole_unless_the_model_says_otherwise() {
        let pattern = concat!(
            r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}|",
            r" ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
        );
        let split = json!({"type": "Split", "pattern": {"Regex": pattern}, "behavior": "Removed", "invert": true});
        let steps = json!([split, {"type": "ByteLevel", "add_prefix_space": false, "use_regex": false}]);
        for (ignores, name) in [(true, "llama-bpe"), (false, "dbrx")] {
            let model = json!({"vocab": {"a": 0}, "merges": [], "ignore_merges": ignores});
            let metadata = described(json!({"pre_tokenizer": {"pretokenizers": steps}, "model": model}), json!({}));
            assert_eq!(metadata.string("tokenizer.ggml.pre"), Some(name));
        }
    }
}
