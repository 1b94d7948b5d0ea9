//! Builds GGUF's token lists from a `tokenizer.json`.

use std::collections::HashMap;

use base64::Engine;
use serde_json::Value as Json;

use crate::{Metadata, ModelError};

/// GGUF's name for each pattern that a `Split` pre-tokenizer may have.
const SPLIT_PATTERNS: &[(&str, &str)] = &[
    (
        "llama-bpe",
        concat!(
            r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|",
            r"\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+",
        ),
    ),
    (
        "qwen2",
        concat!(
            r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|",
            r"\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+",
        ),
    ),
    (
        "qwen35",
        concat!(
            r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?[\p{L}\p{M}]+|",
            r"\p{N}| ?[^\s\p{L}\p{M}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+",
        ),
    ),
    (
        "gpt-4o",
        concat!(
            r"[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]*[\p{Ll}\p{Lm}\p{Lo}\p{M}]+",
            r"(?i:'s|'t|'re|'ve|'m|'ll|'d)?|",
            r"[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]+[\p{Ll}\p{Lm}\p{Lo}\p{M}]*",
            r"(?i:'s|'t|'re|'ve|'m|'ll|'d)?|",
            r"\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+",
        ),
    ),
    (
        "tekken",
        concat!(
            r"[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]*[\p{Ll}\p{Lm}\p{Lo}\p{M}]+|",
            r"[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]+[\p{Ll}\p{Lm}\p{Lo}\p{M}]*|",
            r"\p{N}| ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+",
        ),
    ),
];

/// The score of a token that merging never has to rank.
const UNRANKED: f32 = -1000.0;

/// Numbered alike in SentencePiece and GGUF.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Kind {
    Normal = 1,
    Unknown,
    Control,
    UserDefined,
    Unused,
    Byte,
}

impl Kind {
    pub fn from_number(number: u64) -> Option<Self> {
        let all = [Self::Normal, Self::Unknown, Self::Control, Self::UserDefined, Self::Unused, Self::Byte];
        all.into_iter().find(|&kind| kind as u64 == number)
    }
}

pub enum Algorithm {
    /// It has scores in place of merges.
    SentencePiece,
    ByteBpe {
        pre_tokenizer: &'static str,
        merges: Vec<String>,
    },
    /// Gemma's BPE on characters.
    LetterBpe {
        merges: Vec<String>,
    },
    WordPiece {
        lowercase: bool,
        strip_accents: bool,
    },
    Unigram {
        character_map: Vec<u8>,
    },
}

pub struct Vocabulary {
    algorithm: Algorithm,
    tokens: Vec<String>,
    kinds: Vec<Kind>,
    scores: Vec<f32>,
    pub space_prefix: Option<bool>,
}

impl Vocabulary {
    /// Starts as placeholders, which remain where the embedding table is longer than the tokenizer.
    pub fn new(algorithm: Algorithm, size: usize) -> Self {
        let tokens = (0..size).map(|id| format!("[PAD{id}]")).collect();
        Self { algorithm, tokens, kinds: vec![Kind::Unused; size], scores: vec![-10_000.0; size], space_prefix: None }
    }

    pub fn from_json(tokenizer: &Json, size: usize) -> Result<Self, ModelError> {
        let model = &tokenizer["model"];
        // Older files do not name the model's type.
        if model["type"] == "WordPiece" || model["max_input_chars_per_word"].is_number() {
            return Self::word_piece(tokenizer, size);
        }
        if let Some(pieces) = model["vocab"].as_array() {
            return Self::unigram(tokenizer, pieces, size);
        }
        let has_affix = |key: &str| model[key].as_str().is_some_and(|affix| !affix.is_empty());
        let is_plain = !has_affix("continuing_subword_prefix") && !has_affix("end_of_word_suffix");
        let (Some(ids), Some(merges), true) = (model["vocab"].as_object(), model["merges"].as_array(), is_plain) else {
            return Err(ModelError::UnknownTokenizer("tokenizer.json does not hold a plain BPE model".into()));
        };
        let merges = merges.iter().map(merge_pair).collect::<Option<Vec<_>>>().ok_or_else(|| malformed("a merge"))?;

        // SentencePiece merges by the score of the result, so a token scores by the first merge that makes it.
        let mut ranks = HashMap::new();
        let has_byte_tokens = model["byte_fallback"] == true;
        let pairs = || merges.iter().map(|(left, right)| format!("{left} {right}")).collect();
        let space_prefix = has_byte_tokens.then(|| space_prefix(tokenizer)).transpose()?;
        let algorithm = match space_prefix {
            None => Algorithm::ByteBpe { pre_tokenizer: pre_tokenizer(tokenizer)?, merges: pairs() },
            Some(false) if is_gemma4(tokenizer) => Algorithm::LetterBpe { merges: pairs() },
            Some(_) => {
                let joined = merges.iter().map(|(left, right)| format!("{left}{right}"));
                ranks.extend(joined.enumerate().rev().map(|(rank, token)| (token, rank)));
                Algorithm::SentencePiece
            }
        };
        let mut vocabulary = Self { space_prefix, ..Self::new(algorithm, size) };
        for (text, id) in ids {
            let is_byte = has_byte_tokens && text.len() == 6 && text.starts_with("<0x") && text.ends_with('>');
            let kind = match () {
                () if is_byte => Kind::Byte,
                () if has_byte_tokens && model["unk_token"] == text.as_str() => Kind::Unknown,
                () => Kind::Normal,
            };
            let score = -(*ranks.get(text).unwrap_or(&merges.len()) as f32);
            vocabulary.set(id.as_u64().ok_or_else(|| malformed("an id"))?, text, kind, score)?;
        }
        Ok(vocabulary)
    }

    fn word_piece(tokenizer: &Json, size: usize) -> Result<Self, ModelError> {
        let model = &tokenizer["model"];
        let normalizer = &tokenizer["normalizer"];
        let is_on = |key: &str| normalizer[key] == true;
        if normalizer["type"] != "BertNormalizer" || !is_on("clean_text") || !is_on("handle_chinese_chars") {
            return Err(unknown("normalizer", normalizer));
        }
        if tokenizer["pre_tokenizer"]["type"] != "BertPreTokenizer" {
            return Err(unknown("pre-tokenizer", &tokenizer["pre_tokenizer"]));
        }
        for (key, usual) in [("continuing_subword_prefix", Json::from("##")), ("max_input_chars_per_word", 100.into())]
        {
            if model[key] != usual {
                return Err(unknown(key, &model[key]));
            }
        }
        let lowercase = is_on("lowercase");
        let strip_accents = normalizer["strip_accents"].as_bool().unwrap_or(lowercase);
        let mut vocabulary = Self::new(Algorithm::WordPiece { lowercase, strip_accents }, size);
        for (text, id) in model["vocab"].as_object().ok_or_else(|| malformed("the vocabulary"))? {
            let (spelling, kind) = match text.strip_prefix("##") {
                _ if model["unk_token"] == text.as_str() => (text.clone(), Kind::Control),
                Some(rest) => (rest.into(), Kind::Normal),
                None => (format!("▁{text}"), Kind::Normal),
            };
            vocabulary.set(id.as_u64().ok_or_else(|| malformed("an id"))?, &spelling, kind, UNRANKED)?;
        }
        Ok(vocabulary)
    }

    /// Files spell SentencePiece's treatment of spaces in several ways, which differ only at a text's ends.
    fn unigram(tokenizer: &Json, pieces: &[Json], size: usize) -> Result<Self, ModelError> {
        let model = &tokenizer["model"];
        let mut character_map = Vec::new();
        let mut marks_spaces = false;
        let normalizers = steps(&tokenizer["normalizer"], "normalizers");
        for step in normalizers.iter().chain(steps(&tokenizer["pre_tokenizer"], "pretokenizers")) {
            let has_prefix = step["add_prefix_space"] != false && step["prepend_scheme"] != "never";
            let squeezes = step["pattern"]["Regex"] == " {2,}" && (step["content"] == " " || step["content"] == "▁");
            match step["type"].as_str() {
                Some("Precompiled") if character_map.is_empty() => {
                    let encoded = step["precompiled_charsmap"].as_str().unwrap_or_default();
                    let decoded = base64::engine::general_purpose::STANDARD.decode(encoded);
                    character_map = decoded.map_err(|_| malformed("the map of characters"))?;
                }
                Some("Metaspace") if step["replacement"] == "▁" && has_prefix => marks_spaces = true,
                Some("Replace") if squeezes => {}
                Some("Strip" | "WhitespaceSplit") => {}
                _ => return Err(unknown("normalizer or pre-tokenizer", step)),
            }
        }
        if !marks_spaces || model["byte_fallback"] == true {
            return Err(ModelError::UnknownTokenizer("its Unigram model is not of XLM-R's kind".into()));
        }
        let mut vocabulary = Self::new(Algorithm::Unigram { character_map }, size);
        for (piece, id) in pieces.iter().zip(0..) {
            let (text, score) = piece[0].as_str().zip(piece[1].as_f64()).ok_or_else(|| malformed("a piece"))?;
            vocabulary.set(id, text, if model["unk_id"] == id { Kind::Unknown } else { Kind::Normal }, score as f32)?;
        }
        Ok(vocabulary)
    }

    /// Puts text in lower case first.
    pub fn lower(&mut self) -> Result<(), ModelError> {
        let Algorithm::WordPiece { lowercase, .. } = &mut self.algorithm else {
            return Err(ModelError::UnknownTokenizer("sentence_bert_config.json sets `do_lower_case`".into()));
        };
        *lowercase = true;
        Ok(())
    }

    pub fn set(&mut self, id: u64, text: &str, kind: Kind, score: f32) -> Result<(), ModelError> {
        let size = self.tokens.len();
        let Some(id) = usize::try_from(id).ok().filter(|&id| id < size) else {
            return Err(ModelError::Inconsistent(format!(
                "token {text:?} has id {id}, but only {size} have embeddings"
            )));
        };
        (self.tokens[id], self.kinds[id], self.scores[id]) = (text.into(), kind, score);
        Ok(())
    }

    /// Adds a token that is matched whole, before any merging.
    pub fn add(&mut self, id: u64, text: &str, special: bool) -> Result<(), ModelError> {
        // Fine-tunes often list a padding token that the model has no embedding for, and never needs.
        if id >= self.tokens.len() as u64 || self.kinds[id as usize] == Kind::Unknown {
            return Ok(());
        }
        // Some models do not mark their control tokens as special.
        let is_bracketed = |open, close| text.starts_with(open) && text.ends_with(close);
        if special || is_bracketed("<|", "|>") || is_bracketed("<｜", "｜>") {
            self.set(id, text, Kind::Control, UNRANKED)
        } else {
            self.set(id, &text.replace('▁', " "), Kind::UserDefined, UNRANKED)
        }
    }

    pub fn id_of(&self, text: &str) -> Option<i64> {
        self.tokens.iter().rposition(|token| token == text).map(|id| id as i64)
    }

    pub fn is_sentencepiece(&self) -> bool {
        matches!(self.algorithm, Algorithm::SentencePiece)
    }

    pub fn store(self, metadata: &mut Metadata) {
        let (model, pre_tokenizer) = match self.algorithm {
            Algorithm::SentencePiece => ("llama", "default"),
            Algorithm::ByteBpe { pre_tokenizer, .. } => ("gpt2", pre_tokenizer),
            Algorithm::LetterBpe { .. } => ("gemma4", "default"),
            Algorithm::WordPiece { .. } => ("bert", "default"),
            Algorithm::Unigram { .. } => ("t5", "default"),
        };
        metadata.insert("tokenizer.ggml.model", model);
        metadata.insert("tokenizer.ggml.pre", pre_tokenizer);
        metadata.insert("tokenizer.ggml.tokens", self.tokens);
        metadata.insert("tokenizer.ggml.token_type", self.kinds.iter().map(|&kind| kind as i64).collect::<Vec<_>>());
        match self.algorithm {
            Algorithm::ByteBpe { merges, .. } | Algorithm::LetterBpe { merges } => {
                metadata.insert("tokenizer.ggml.merges", merges)
            }
            Algorithm::SentencePiece => metadata.insert("tokenizer.ggml.scores", self.scores),
            Algorithm::Unigram { character_map } => {
                let bytes: Vec<i64> = character_map.into_iter().map(i64::from).collect();
                metadata.insert("tokenizer.ggml.precompiled_charsmap", bytes);
                metadata.insert("tokenizer.ggml.scores", self.scores)
            }
            Algorithm::WordPiece { lowercase, strip_accents } => {
                metadata.insert("tokenizer.ggml.normalizer.lowercase", lowercase);
                metadata.insert("tokenizer.ggml.normalizer.strip_accents", strip_accents)
            }
        };
        if let Some(flag) = self.space_prefix {
            metadata.insert("tokenizer.ggml.add_space_prefix", flag);
        }
    }
}

fn malformed(what: &str) -> ModelError {
    ModelError::Inconsistent(format!("{what} in tokenizer.json is malformed"))
}

fn unknown(part: &str, definition: &Json) -> ModelError {
    ModelError::UnknownTokenizer(format!("its {part} is {:.400}", definition.to_string()))
}

fn merge_pair(merge: &Json) -> Option<(&str, &str)> {
    match merge {
        Json::String(both) => both.split_once(' '),
        _ => merge[0].as_str().zip(merge[1].as_str()),
    }
}

/// The steps of a stage of the pipeline, which is absent, a single step, or a sequence under `list`.
pub fn steps<'a>(stage: &'a Json, list: &str) -> &'a [Json] {
    match stage[list].as_array() {
        Some(steps) => steps,
        None if stage.is_null() => &[],
        None => std::slice::from_ref(stage),
    }
}

/// Only its tokens tell Gemma 4's tokenizer, which goes by its merges, from one that was made of SentencePiece's scores.
pub fn is_gemma4(tokenizer: &Json) -> bool {
    tokenizer["added_tokens"].as_array().into_iter().flatten().any(|token| token["content"] == "<turn|>")
}

/// Recognises a byte-level pre-tokenizer by its definition.
fn pre_tokenizer(tokenizer: &Json) -> Result<&'static str, ModelError> {
    if !steps(&tokenizer["normalizer"], "normalizers").iter().all(|step| step["type"] == "NFC") {
        return Err(unknown("normalizer", &tokenizer["normalizer"]));
    }
    let is_bytes = |step: &Json, splits: bool| {
        step["type"] == "ByteLevel" && step["add_prefix_space"] == false && (step["use_regex"] != false) == splits
    };
    // The patterns leave no text unmatched, so removing that is the same.
    let keeps_matches =
        |split: &Json| split["behavior"] == if split["invert"] == true { "Removed" } else { "Isolated" };
    let name = match steps(&tokenizer["pre_tokenizer"], "pretokenizers") {
        [bytes] if is_bytes(bytes, true) => Some("gpt-2"),
        [digits, bytes] if digits["individual_digits"] == true && is_bytes(bytes, true) => Some("smollm"),
        [split, bytes] if keeps_matches(split) && is_bytes(bytes, false) => {
            SPLIT_PATTERNS.iter().find(|known| split["pattern"]["Regex"] == known.1).map(|known| known.0)
        }
        _ => None,
    };
    // Llama 3's pattern serves others too, of which some take no word whole.
    let name = name
        .map(|name| if name == "llama-bpe" && tokenizer["model"]["ignore_merges"] == false { "dbrx" } else { name });
    name.ok_or_else(|| unknown("pre-tokenizer", &tokenizer["pre_tokenizer"]))
}

/// Checks that a tokenizer only marks spaces as SentencePiece does, and says whether it puts one in front.
fn space_prefix(tokenizer: &Json) -> Result<bool, ModelError> {
    let normalizers = steps(&tokenizer["normalizer"], "normalizers");
    let marks_spaces = normalizers.iter().any(|step| step["type"] == "Replace");
    let mut prefix = false;
    for step in normalizers.iter().chain(steps(&tokenizer["pre_tokenizer"], "pretokenizers")) {
        prefix |= match step["type"].as_str() {
            Some("NFC") => false,
            Some("Prepend") if step["prepend"] == "▁" => true,
            Some("Replace") if step["pattern"]["String"] == " " && step["content"] == "▁" => false,
            // No space is left to split at.
            Some("Split") if marks_spaces && step["pattern"]["String"] == " " && step["invert"] != true => false,
            Some("Metaspace") if step["replacement"] == "▁" && step["split"] == false => {
                step["prepend_scheme"] != "never"
            }
            _ => return Err(unknown("normalizer or pre-tokenizer", step)),
        };
    }
    Ok(prefix)
}
