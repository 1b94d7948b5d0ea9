//! The stored description of a model's tokenizer.

mod published;
pub(crate) mod scheme;

use scheme::Scheme;
use serde::{Deserialize, Serialize};

/// Artifacts keep these bytes for good. Versions 1 and 2 lack some optional fields, and are read as they are.
const FORMAT_VERSION: u32 = 3;

// Real vocabularies have up to 262,144 tokens, twice as many merges, and tokens of a few hundred bytes.
const MAX_TOKENS: usize = 1 << 21;
const MAX_MERGES: usize = 1 << 22;
const MAX_TOKEN_BYTES: usize = 4096;
/// For all the tokens that are matched by their spelling, of which each byte becomes a state of an automaton.
const MAX_SPECIAL_BYTES: usize = 2 << 20;
const MAX_MAP_BYTES: usize = 2 << 20;
const MAX_TEMPLATE_BYTES: usize = 1 << 20;

const CHARACTER_MAP: &str = "tokenizer.ggml.precompiled_charsmap";
const LOWERCASE: &str = "tokenizer.ggml.normalizer.lowercase";
const STRIP_ACCENTS: &str = "tokenizer.ggml.normalizer.strip_accents";

/// A model's settings, by GGUF key. A getter gives `None` when the key is absent or holds another type.
pub trait Metadata {
    fn string(&self, key: &str) -> Option<String>;
    fn integer(&self, key: &str) -> Option<i64>;
    fn float(&self, key: &str) -> Option<f32>;
    fn boolean(&self, key: &str) -> Option<bool>;
    fn strings(&self, key: &str) -> Option<Vec<String>>;
    fn integers(&self, key: &str) -> Option<Vec<i64>>;
    fn floats(&self, key: &str) -> Option<Vec<f32>>;
}

#[derive(Debug, thiserror::Error)]
pub enum VocabularyError {
    #[error("the model has no usable `{0}`; convert it again with its tokenizer files beside it")]
    Missing(&'static str),
    #[error(
        "the tokenizer model {0:?} is not supported; only \"llama\", \"gpt2\", \"gemma4\", \"bert\" and \"t5\" are"
    )]
    UnknownModel(String),
    #[error("the pre-tokenizer {0:?} is not supported; use a model with one of: {names}", names = Scheme::names())]
    UnknownPreTokenizer(String),
    #[error(
        "the model has no `tokenizer.ggml.pre`, its vocabulary does not tell which pre-tokenizer it needs, and a wrong \
         one would spoil its replies; use a GGUF file that was converted after May 2024, or its safetensors"
    )]
    NoPreTokenizer,
    #[error("the model's tokenizer sets `{0}`, which is not supported and changes the tokens; use a model without it")]
    UnknownSetting(&'static str),
    #[error("the model's vocabulary is damaged: {0}; download or convert the model again")]
    Damaged(String),
    #[error("the stored vocabulary has format {0}, and this program reads up to {FORMAT_VERSION}; upgrade PowerInfer")]
    Version(u32),
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum TokenizerKind {
    #[default]
    SentencePiece,
    ByteBpe,
    /// BPE on characters, with spaces and bytes spelled as in SentencePiece.
    LetterBpe,
    /// BERT's. A piece that starts a word is spelled with SentencePiece's space before it.
    WordPiece,
    /// SentencePiece's other model, as XLM-R has it.
    Unigram,
}

impl TokenizerKind {
    pub(crate) fn is_for_encoders(self) -> bool {
        matches!(self, Self::WordPiece | Self::Unigram)
    }

    fn has_scores(self) -> bool {
        matches!(self, Self::SentencePiece | Self::Unigram)
    }
}

/// Stored as GGUF's own number.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(into = "i64", try_from = "i64")]
pub enum TokenType {
    Normal = 1,
    Unknown = 2,
    Control = 3,
    UserDefined = 4,
    Unused = 5,
    Byte = 6,
}

impl From<TokenType> for i64 {
    fn from(kind: TokenType) -> i64 {
        kind as i64
    }
}

impl TryFrom<i64> for TokenType {
    type Error = String;

    fn try_from(number: i64) -> Result<Self, String> {
        use TokenType::*;
        let known = [Normal, Unknown, Control, UserDefined, Unused, Byte].into_iter().find(|&t| t as i64 == number);
        // GGUF's 0 is "undefined": such a token has no text.
        known.or((number == 0).then_some(Unused)).ok_or_else(|| format!("{number} is not a token type"))
    }
}

/// What the model's authors recommend.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct SamplingDefaults {
    pub temperature: Option<f32>,
    pub top_k: Option<u32>,
    pub top_p: Option<f32>,
    pub min_p: Option<f32>,
    pub repetition_penalty: Option<f32>,
    pub repetition_window: Option<u32>,
    pub presence_penalty: Option<f32>,
    pub frequency_penalty: Option<f32>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Vocabulary {
    pub kind: TokenizerKind,
    /// GGUF's name for the rule that cuts text into words. Only byte-level BPE has a use for one.
    pub pre_tokenizer: String,
    /// Whether text is brought to Unicode's composed form first. Most GGUF files do not say; `pre_tokenizer` then tells.
    pub nfc: Option<bool>,
    /// Only WordPiece has these two steps.
    pub lowercase: bool,
    pub strip_accents: bool,
    /// Unigram's normaliser, as SentencePiece compiles it.
    pub character_map: Vec<u8>,
    pub tokens: Vec<String>,
    /// One for each token under SentencePiece and Unigram, and otherwise none.
    pub scores: Vec<f32>,
    pub token_types: Vec<TokenType>,
    /// BPE's pairs, best first, each as two tokens with a space between.
    pub merges: Vec<String>,
    pub bos: Option<u32>,
    pub eos: Option<u32>,
    /// Ends a turn.
    pub eot: Option<u32>,
    /// Ends a message that waits for a tool.
    pub eom: Option<u32>,
    /// Any more that end a reply.
    pub other_ends: Vec<u32>,
    pub unk: Option<u32>,
    /// Follows a text that is embedded or ranked.
    pub closing: Option<u32>,
    /// Tokens that are never sampled.
    pub suppressed: Vec<u32>,
    /// Special tokens that take up the white space after them.
    pub stripping: Vec<u32>,
    pub add_bos: bool,
    pub add_space_prefix: bool,
    pub chat_template: Option<String>,
    /// Some models have a second template for chats with tools.
    pub tool_chat_template: Option<String>,
    pub sampling: SamplingDefaults,
}

#[derive(Serialize, Deserialize)]
struct Stored<V> {
    version: u32,
    vocabulary: V,
}

impl Vocabulary {
    pub fn from_metadata(metadata: &dyn Metadata) -> Result<Self, VocabularyError> {
        use VocabularyError::{Damaged, Missing};
        let strings = |key| metadata.strings(key).ok_or(Missing(key));
        let model = metadata.string("tokenizer.ggml.model").ok_or(Missing("tokenizer.ggml.model"))?;
        let kind = match model.as_str() {
            "llama" => TokenizerKind::SentencePiece,
            "gpt2" => TokenizerKind::ByteBpe,
            "gemma4" => TokenizerKind::LetterBpe,
            "t5" => TokenizerKind::Unigram,
            "bert" => TokenizerKind::WordPiece,
            _ => return Err(VocabularyError::UnknownModel(model.chars().take(80).collect())),
        };
        let is_byte_level = kind == TokenizerKind::ByteBpe;
        let is_bpe = matches!(kind, TokenizerKind::ByteBpe | TokenizerKind::LetterBpe);
        let is_word_piece = kind == TokenizerKind::WordPiece;
        check_no_rewriting(metadata, kind)?;
        let starts_with_space = starts_with_space(metadata, kind)?;
        let named = metadata.string("tokenizer.ggml.pre").filter(|name| !name.is_empty());
        if let Some(name) = named.as_ref().filter(|_| is_byte_level) {
            scheme_named(name)?;
        }
        let tokens = strings("tokenizer.ggml.tokens")?;
        let merges = if is_bpe { strings("tokenizer.ggml.merges")? } else { Vec::new() };
        let pre_tokenizer = match named {
            _ if !is_byte_level => named.unwrap_or_else(|| "default".into()),
            Some(name) if name != "default" => name,
            // Ollama's converter writes "default" for any pre-tokenizer that it does not know.
            _ => {
                let own = published::pre_tokenizer_of(&tokens, merges.len());
                own.map(String::from).or(named).ok_or(VocabularyError::NoPreTokenizer)?
            }
        };
        let usually_adds_bos = !is_byte_level || scheme_named(&pre_tokenizer)?.adds_bos;

        let token_types: Vec<TokenType> = match metadata.integers("tokenizer.ggml.token_type") {
            Some(numbers) => numbers.into_iter().map(TokenType::try_from).collect::<Result<_, _>>().map_err(Damaged)?,
            None => vec![TokenType::Normal; tokens.len()],
        };
        // Writers spell "none" as -1, in 32 bits signed or unsigned.
        let id = |name: &str, usual: u32| match metadata.integer(&format!("tokenizer.ggml.{name}_token_id")) {
            Some(id) => u32::try_from(id).ok().filter(|&id| id != u32::MAX),
            None => (kind == TokenizerKind::SentencePiece && (usual as usize) < tokens.len()).then_some(usual),
        };
        let stated = |name: &str| id(name, u32::MAX);
        // Converters have given an encoder's marks under several keys, or under none.
        let mark = |names: &[&str], spelling: &str| {
            let spelled = || tokens.iter().position(|token| token == spelling).map(|id| id as u32);
            names.iter().find_map(|name| stated(name)).or_else(spelled)
        };
        let [bos, closing, unk] = if kind.is_for_encoders() {
            let [first, last, unknown] =
                if is_word_piece { ["[CLS]", "[SEP]", "[UNK]"] } else { ["<s>", "</s>", "<unk>"] };
            [mark(&["cls", "bos"], first), mark(&["seperator", "eos"], last), mark(&["unknown"], unknown)]
        } else {
            let is_closed = metadata.boolean("tokenizer.ggml.add_eos_token") == Some(true);
            [id("bos", 1), stated("closing").or(id("eos", 2)).filter(|_| is_closed), id("unknown", 0)]
        };
        let lowercase = is_word_piece && metadata.boolean(LOWERCASE).unwrap_or_else(|| is_uncased(&tokens));
        let setting = |name: &str| metadata.float(&format!("general.sampling.{name}")).filter(|x| x.is_finite());
        let count = |name: &str, negative: u32| {
            let count = metadata.integer(&format!("general.sampling.{name}"))?;
            Some(if count < 0 { negative } else { u32::try_from(count).unwrap_or(u32::MAX) })
        };
        let ids = |name: &str| {
            let numbers = metadata.integers(&format!("tokenizer.ggml.{name}"))?;
            Some(numbers.into_iter().filter_map(|id| u32::try_from(id).ok()).collect::<Vec<_>>())
        };
        // Gemma 4's first files say that it takes no BOS, without which its replies are nonsense.
        let adds_bos = metadata.boolean("tokenizer.ggml.add_bos_token").filter(|_| kind != TokenizerKind::LetterBpe);
        let adds_bos = if kind.is_for_encoders() { Some(true) } else { adds_bos };
        let vocabulary = Vocabulary {
            kind,
            pre_tokenizer,
            nfc: metadata.boolean("tokenizer.ggml.normalizer.nfc"),
            lowercase,
            strip_accents: is_word_piece && metadata.boolean(STRIP_ACCENTS).unwrap_or(lowercase),
            character_map: metadata.integers(CHARACTER_MAP).into_iter().flatten().map(|byte| byte as u8).collect(),
            scores: if kind.has_scores() { read_scores(metadata, tokens.len()) } else { Vec::new() },
            stripping: ids("rstrip_token_ids").unwrap_or_else(|| phi3_stripping(metadata, kind, &tokens, &token_types)),
            suppressed: ids("suppress_tokens").unwrap_or_default(),
            token_types,
            merges,
            bos,
            eos: id("eos", 2),
            eot: stated("eot"),
            eom: stated("eom"),
            other_ends: ids("eos_token_ids").unwrap_or_default(),
            unk,
            closing,
            add_bos: adds_bos.unwrap_or(usually_adds_bos && bos.is_some()),
            add_space_prefix: starts_with_space,
            chat_template: metadata.string("tokenizer.chat_template"),
            tool_chat_template: metadata.string("tokenizer.chat_template.tool_use"),
            sampling: SamplingDefaults {
                temperature: setting("temp"),
                top_k: count("top_k", 0),
                top_p: setting("top_p"),
                min_p: setting("min_p"),
                repetition_penalty: setting("penalty_repeat"),
                repetition_window: count("penalty_last_n", u32::MAX),
                presence_penalty: setting("penalty_present"),
                frequency_penalty: setting("penalty_freq"),
            },
            tokens,
        };
        vocabulary.check()?;
        Ok(vocabulary)
    }

    /// Equal vocabularies give equal bytes.
    pub fn to_bytes(&self) -> Vec<u8> {
        serde_json::to_vec(&Stored { version: FORMAT_VERSION, vocabulary: self }).expect("plain data serialises")
    }

    pub fn from_bytes(bytes: &[u8]) -> Result<Self, VocabularyError> {
        match serde_json::from_slice::<Stored<Vocabulary>>(bytes) {
            Ok(Stored { version: 1..=FORMAT_VERSION, vocabulary }) => vocabulary.check().map(|()| vocabulary),
            Ok(Stored { version, .. }) => Err(VocabularyError::Version(version)),
            Err(error) => match serde_json::from_slice::<Stored<serde::de::IgnoredAny>>(bytes) {
                Ok(Stored { version, .. }) if version > FORMAT_VERSION => Err(VocabularyError::Version(version)),
                // The parser quotes what it read, as it is.
                _ => {
                    Err(VocabularyError::Damaged(format!("{:.400}", error.to_string().replace(char::is_control, " "))))
                }
            },
        }
    }

    pub(crate) fn scheme(&self) -> Result<&'static Scheme, VocabularyError> {
        scheme_named(&self.pre_tokenizer)
    }

    /// Establishes what the tokenizer's indexing relies on.
    pub(crate) fn check(&self) -> Result<(), VocabularyError> {
        let damaged = |why: String| Err(VocabularyError::Damaged(why));
        let count = self.tokens.len();
        if count == 0 {
            return damaged("it has no tokens".into());
        }
        self.check_limits()?;
        if self.token_types.len() != count {
            return damaged(format!("it has {count} tokens but {} token types", self.token_types.len()));
        }
        if self.kind.has_scores() && self.scores.len() != count {
            return damaged(format!("it has {count} tokens but {} scores", self.scores.len()));
        }
        if let Some(index) = self.scores.iter().position(|score| !score.is_finite()) {
            return damaged(format!("the score of token {index} is not a number"));
        }
        let named = [("bos", self.bos), ("eos", self.eos), ("eot", self.eot), ("eom", self.eom), ("unk", self.unk)];
        let named = named.into_iter().chain([("closing", self.closing)]);
        let lists = [("end", &self.other_ends), ("stripping", &self.stripping)];
        let listed = lists.into_iter().flat_map(|(name, ids)| ids.iter().map(move |&id| (name, Some(id))));
        for (name, id) in named.chain(listed) {
            if let Some(id) = id.filter(|&id| id as usize >= count) {
                return damaged(format!("its {name} token is {id}, but it has only {count} tokens"));
            }
        }
        if self.add_bos && self.bos.is_none() {
            return damaged("it asks for a BOS token and names none".into());
        }
        if self.kind.is_for_encoders() && (self.closing.is_none() || self.unk.is_none()) {
            return damaged("it lacks its separator or its unknown token".into());
        }
        Ok(())
    }

    fn check_limits(&self) -> Result<(), VocabularyError> {
        let longest = |texts: &[String]| texts.iter().map(String::len).max().unwrap_or(0);
        let special = self.tokens.iter().zip(&self.token_types).filter(|(_, kind)| is_special(**kind));
        let templates = self.chat_template.iter().chain(&self.tool_chat_template);
        for (count, what, limit) in [
            (self.tokens.len(), "tokens", MAX_TOKENS),
            (self.merges.len(), "merges", MAX_MERGES),
            (longest(&self.tokens), "bytes in a token", MAX_TOKEN_BYTES),
            (longest(&self.merges), "bytes in a merge", MAX_TOKEN_BYTES),
            (special.map(|(spelling, _)| spelling.len()).sum(), "bytes of special tokens", MAX_SPECIAL_BYTES),
            (self.character_map.len(), "bytes in its map of characters", MAX_MAP_BYTES),
            (templates.map(String::len).max().unwrap_or(0), "bytes in a chat template", MAX_TEMPLATE_BYTES),
        ] {
            if count > limit {
                return Err(VocabularyError::Damaged(format!("it has {count} {what}, and the limit is {limit}")));
            }
        }
        Ok(())
    }
}

fn scheme_named(name: &str) -> Result<&'static Scheme, VocabularyError> {
    Scheme::named(name).ok_or_else(|| VocabularyError::UnknownPreTokenizer(name.chars().take(80).collect()))
}

/// GGUF files do not say which tokens strip white space. In Phi-3's vocabulary, nearly all the special ones do.
fn phi3_stripping(metadata: &dyn Metadata, kind: TokenizerKind, tokens: &[String], types: &[TokenType]) -> Vec<u32> {
    let names = ["general.architecture", "general.name"].into_iter().filter_map(|key| metadata.string(key));
    let is_phi3 = names.map(|name| name.to_lowercase()).any(|name| name.contains("phi3") || name.contains("phi-3"));
    if !is_phi3 || kind != TokenizerKind::SentencePiece {
        return Vec::new();
    }
    let strips = |spelling: &str, kind| is_special(kind) && !["<unk>", "<s>", "<|endoftext|>"].contains(&spelling);
    tokens
        .iter()
        .zip(types)
        .zip(0..)
        .filter(|((spelling, kind), _)| strips(spelling, **kind))
        .map(|(_, id)| id)
        .collect()
}

fn is_special(kind: TokenType) -> bool {
    matches!(kind, TokenType::Control | TokenType::Unknown | TokenType::UserDefined)
}

/// Older files do not say whether BERT's text is put in lower case. If it is, no word starts with a capital.
fn is_uncased(tokens: &[String]) -> bool {
    let mut words = tokens.iter().filter_map(|token| token.strip_prefix('▁'));
    !words.any(|word| word.starts_with(|letter: char| letter.is_ascii_uppercase()))
}

/// Refuses the steps that would rewrite text before it is cut, where this kind of tokenizer does not take them.
fn check_no_rewriting(metadata: &dyn Metadata, kind: TokenizerKind) -> Result<(), VocabularyError> {
    let flags: &[_] = match kind {
        TokenizerKind::WordPiece => &[],
        TokenizerKind::Unigram => &[LOWERCASE, STRIP_ACCENTS],
        _ => &[LOWERCASE, STRIP_ACCENTS, "tokenizer.ggml.remove_extra_whitespaces"],
    };
    let flag = flags.iter().copied().find(|key| metadata.boolean(key) == Some(true));
    let has_map = metadata.integers(CHARACTER_MAP).is_some_and(|map| !map.is_empty());
    let map = (has_map && kind != TokenizerKind::Unigram).then_some(CHARACTER_MAP);
    flag.or(map).map_or(Ok(()), |key| Err(VocabularyError::UnknownSetting(key)))
}

fn starts_with_space(metadata: &dyn Metadata, kind: TokenizerKind) -> Result<bool, VocabularyError> {
    const SCHEME: &str = "tokenizer.ggml.metaspace.prepend_scheme";
    let stated = metadata.boolean("tokenizer.ggml.add_space_prefix");
    match (kind, metadata.string(SCHEME).as_deref()) {
        (TokenizerKind::ByteBpe | TokenizerKind::LetterBpe | TokenizerKind::WordPiece, None | Some("never")) => {
            Ok(false)
        }
        (TokenizerKind::SentencePiece, Some("never")) => Ok(stated.unwrap_or(false)),
        (TokenizerKind::SentencePiece, None | Some("first" | "always")) => Ok(stated.unwrap_or(true)),
        (TokenizerKind::Unigram, None | Some("first" | "always")) if stated != Some(false) => Ok(true),
        (TokenizerKind::Unigram, None) => Err(VocabularyError::UnknownSetting("tokenizer.ggml.add_space_prefix")),
        _ => Err(VocabularyError::UnknownSetting(SCHEME)),
    }
}

fn read_scores(metadata: &dyn Metadata, count: usize) -> Vec<f32> {
    const KEY: &str = "tokenizer.ggml.scores";
    let whole = || metadata.integers(KEY).map(|scores| scores.into_iter().map(|score| score as f32).collect());
    let scores = metadata.floats(KEY).or_else(whole).unwrap_or_else(|| vec![0.0; count]);
    // JSON has no infinities.
    scores.into_iter().map(|score| score.clamp(f32::MIN, f32::MAX)).collect()
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;

    struct Json(Value);

    impl Json {
        fn get<T: serde::de::DeserializeOwned>(&self, key: &str) -> Option<T> {
            serde_json::from_value(self.0.get(key)?.clone()).ok()
        }
    }

    impl Metadata for Json {
        fn string(&self, key: &str) -> Option<String> {
            self.get(key)
        }
        fn integer(&self, key: &str) -> Option<i64> {
            self.get(key)
        }
        fn float(&self, key: &str) -> Option<f32> {
            self.get(key)
        }
        fn boolean(&self, key: &str) -> Option<bool> {
            self.get(key)
        }
        fn strings(&self, key: &str) -> Option<Vec<String>> {
            self.get(key)
        }
        fn integers(&self, key: &str) -> Option<Vec<i64>> {
            self.get(key)
        }
        fn floats(&self, key: &str) -> Option<Vec<f32>> {
            self.get(key)
        }
    }

    fn read(changes: &[(&str, Value)]) -> Result<Vocabulary, VocabularyError> {
        let mut metadata = json!({
            "tokenizer.ggml.model": "llama",
            "tokenizer.ggml.tokens": ["<unk>", "<s>", "</s>", "a"],
            "tokenizer.ggml.token_type": [2, 3, 3, 1],
            "tokenizer.ggml.scores": [0, 0, 0, -1.1],
            "general.sampling.temp": 0.6,
        });
        for (key, value) in changes {
            metadata[format!("tokenizer.ggml.{key}")] = value.clone();
        }
        Vocabulary::from_metadata(&Json(metadata))
    }

    #[test]
    fn the_stored_form_of_version_1_stays_readable() {
        let stored = r#"{"version":1,"vocabulary":{"kind":"sentence_piece","pre_tokenizer":"default",
            "tokens":["<unk>","<s>","</s>","a"],"scores":[0,0,0,-1.1],"token_types":[2,3,3,1],"bos":1,"eos":2,"unk":0,
            "add_bos":true,"add_space_prefix":true,"sampling":{"temperature":0.6}}}"#;
        let vocabulary = read(&[]).unwrap();
        assert_eq!(Vocabulary::from_bytes(stored.as_bytes()).unwrap(), vocabulary);
        assert_eq!(Vocabulary::from_bytes(&vocabulary.to_bytes()).unwrap(), vocabulary);
    }

    #[test]
    fn later_formats_and_garbage_are_told_apart() {
        let error = |bytes: &[u8]| Vocabulary::from_bytes(bytes).unwrap_err();
        assert!(matches!(error(br#"{"version":4,"vocabulary":{"tokens":7}}"#), VocabularyError::Version(4)));
        assert!(matches!(error(br#"{"version":1,"vocab"#), VocabularyError::Damaged(_)));
    }

    #[test]
    fn an_unknown_bpe_vocabulary_must_name_its_pre_tokenizer() {
        let bpe = |pre| read(&[("model", json!("gpt2")), ("merges", json!([])), ("pre", pre)]);
        for absent in [Value::Null, json!("")] {
            assert!(bpe(absent).unwrap_err().to_string().contains("tokenizer.ggml.pre"));
        }
        let vocabulary = bpe(json!("default")).unwrap();
        assert_eq!(vocabulary.pre_tokenizer, "default");
        assert_eq!(Vocabulary::from_bytes(&vocabulary.to_bytes()).unwrap(), vocabulary);
    }

    #[test]
    fn settings_that_change_the_tokens_are_followed_or_named() {
        for (key, on, off) in [
            ("normalizer.lowercase", json!(true), json!(false)),
            ("normalizer.strip_accents", json!(true), json!(false)),
            ("remove_extra_whitespaces", json!(true), json!(false)),
            ("precompiled_charsmap", json!([1]), json!([])),
            ("metaspace.prepend_scheme", json!("last"), json!("always")),
        ] {
            assert!(read(&[(key, on)]).unwrap_err().to_string().contains(key));
            assert_eq!(read(&[(key, off)]).unwrap(), read(&[]).unwrap());
        }
        assert!(!read(&[("metaspace.prepend_scheme", json!("never"))]).unwrap().add_space_prefix);
    }

    #[test]
    fn what_gemma_4_and_phi_3_add_is_read_and_stored() {
        let gemma = [("model", json!("gemma4")), ("merges", json!([])), ("bos_token_id", json!(1))];
        let more = [("add_bos_token", json!(false)), ("suppress_tokens", json!([3])), ("rstrip_token_ids", json!([2]))];
        let vocabulary = read(&[gemma, more].concat()).unwrap();
        assert_eq!(vocabulary.kind, TokenizerKind::LetterBpe);
        assert!(vocabulary.add_bos && !vocabulary.add_space_prefix);
        assert_eq!([&vocabulary.suppressed[..], &vocabulary.stripping], [[3], [2]]);
        assert_eq!(Vocabulary::from_bytes(&vocabulary.to_bytes()).unwrap(), vocabulary);
        assert!(read(&[("rstrip_token_ids", json!([4]))]).unwrap_err().to_string().contains("stripping token is 4"));
    }

    #[test]
    fn word_piece_finds_its_marks_and_its_case_where_a_file_does_not_state_them() {
        let bert = |word: &str, more: &[(&str, Value)]| {
            read(&[&[("model", json!("bert")), ("tokens", json!(["[UNK]", "[CLS]", "[SEP]", word]))], more].concat())
        };
        let uncased = bert("▁a", &[]).unwrap();
        assert_eq!([uncased.unk, uncased.bos, uncased.closing], [0, 1, 2].map(Some));
        assert_eq!(Vocabulary::from_bytes(&uncased.to_bytes()).unwrap(), uncased);
        let case = |word, more| bert(word, more).map(|read| [read.lowercase, read.strip_accents]).unwrap();
        let keeps_accents = [("normalizer.lowercase", json!(true)), ("normalizer.strip_accents", json!(false))];
        assert_eq!(
            [case("▁a", &[]), case("▁A", &[]), case("▁A", &keeps_accents)],
            [[true; 2], [false; 2], [true, false]]
        );
        assert!(
            read(&[("model", json!("bert")), ("cls_token_id", json!(1))])
                .unwrap_err()
                .to_string()
                .contains("separator")
        );
    }

    #[test]
    fn a_text_is_closed_only_where_the_file_says_so() {
        let closing = |changes: &[(&str, Value)]| read(changes).unwrap().closing;
        assert_eq!(closing(&[]), None);
        assert_eq!(closing(&[("add_eos_token", json!(true))]), Some(2));
        assert_eq!(closing(&[("add_eos_token", json!(true)), ("closing_token_id", json!(0))]), Some(0));
    }

    #[test]
    fn errors_name_what_is_wrong() {
        let error = |changes: &[(&str, Value)]| read(changes).unwrap_err().to_string();
        assert!(error(&[("model", json!("rwkv"))]).contains("\"rwkv\""));
        assert!(error(&[("model", json!("gpt2")), ("pre", json!("viking"))]).contains("\"viking\""));
        assert!(error(&[("model", json!("gpt2"))]).contains("tokenizer.ggml.merges"));
        assert!(error(&[("eos_token_id", json!(9))]).contains("eos token is 9"));
        assert!(error(&[("scores", json!([0.5]))]).contains("1 scores"));
    }
}
