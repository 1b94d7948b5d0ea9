//! Converts between text and token ids.

mod bpe;
mod character_map;
mod decode;
mod letter_bpe;
mod merge;
mod passage;
mod roles;
mod sentence_piece;
pub(crate) mod special;
mod split;
#[cfg(test)]
pub(crate) mod tests;
mod unigram;
mod word_piece;

use std::borrow::Cow;
use std::collections::HashSet;

use bpe::Bpe;
pub use decode::Decoder;
use letter_bpe::LetterBpe;
pub use passage::Frame;
use roles::Roles;
use sentence_piece::SentencePiece;
use special::Spellings;
use unicode_normalization::{IsNormalized, UnicodeNormalization, is_nfc_quick};
use unigram::Unigram;
use word_piece::WordPiece;

use crate::vocabulary::{TokenType, TokenizerKind, Vocabulary, VocabularyError};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Encoding {
    /// Begins with a BOS token, if the model wants one. An encoder's text then ends with its separator too.
    pub bos: bool,
    /// Reads the spellings of control tokens as those tokens. Other added tokens are matched either way.
    pub special: bool,
}

impl Encoding {
    pub const FULL: Encoding = Encoding { bos: true, special: true };
    pub const PLAIN: Encoding = Encoding { bos: false, special: false };
}

enum Model {
    SentencePiece(Box<SentencePiece>),
    Bpe(Box<Bpe>),
    LetterBpe(Box<LetterBpe>),
    WordPiece(Box<WordPiece>),
    Unigram(Box<Unigram>),
}

pub struct Tokenizer {
    vocabulary: Vocabulary,
    model: Model,
    composes: bool,
    pieces: Vec<Vec<u8>>,
    end_ids: Vec<u32>,
    stripping: HashSet<u32>,
    /// Every token that is matched by spelling.
    special: Spellings,
    /// Those of them that are not control tokens.
    added: Spellings,
    /// Those that no message may use.
    pub(crate) control: Spellings,
    /// Control tokens, and the added tokens that give a chat its structure, such as `</tool_response>`.
    pub(crate) markup: Spellings,
}

impl Tokenizer {
    pub fn new(vocabulary: Vocabulary) -> Result<Self, VocabularyError> {
        vocabulary.check()?;
        let roles = Roles::of(&vocabulary);
        let types = roles.corrected_types(&vocabulary);
        let model = match vocabulary.kind {
            TokenizerKind::SentencePiece => Model::SentencePiece(SentencePiece::new(&vocabulary, &types).into()),
            TokenizerKind::ByteBpe => Model::Bpe(Bpe::new(&vocabulary)?.into()),
            TokenizerKind::LetterBpe => Model::LetterBpe(LetterBpe::new(&vocabulary)?.into()),
            TokenizerKind::WordPiece => Model::WordPiece(WordPiece::new(&vocabulary)?.into()),
            TokenizerKind::Unigram => Model::Unigram(Unigram::new(&vocabulary)?.into()),
        };
        let piece = |(spelling, kind): (&String, &TokenType)| match (kind, vocabulary.kind) {
            (TokenType::Normal, TokenizerKind::ByteBpe) => bpe::piece(spelling),
            (TokenType::Normal, _) => sentence_piece::piece(spelling),
            (TokenType::Byte, _) => sentence_piece::byte(spelling).into_iter().collect(),
            _ if *kind == TokenType::UserDefined || roles.is_visible(spelling) => spelling.clone().into(),
            _ => Vec::new(),
        };
        let is_control = |kind| matches!(kind, TokenType::Control | TokenType::Unknown);
        let is_added = |kind| kind == TokenType::UserDefined;
        let is_reserved = |spelling: &str, kind| {
            is_control(kind) && !roles.is_shared(spelling) || is_added(kind) && roles.is_framing(spelling)
        };
        let spellings = |wanted: &dyn Fn(&str, TokenType) -> bool| Spellings::new(&vocabulary, &types, wanted);
        let usually_composes = matches!(model, Model::Bpe(_)) && vocabulary.scheme()?.composes;
        Ok(Tokenizer {
            model,
            composes: vocabulary.nfc.unwrap_or(usually_composes),
            pieces: vocabulary.tokens.iter().zip(&types).map(piece).collect(),
            end_ids: roles.end_ids(&vocabulary),
            stripping: vocabulary.stripping.iter().copied().collect(),
            special: spellings(&|_, kind| is_control(kind) || is_added(kind))?,
            added: spellings(&|_, kind| is_added(kind))?,
            control: spellings(&is_reserved)?,
            markup: spellings(&|spelling, kind| is_control(kind) || is_added(kind) && roles.is_markup(spelling))?,
            vocabulary,
        })
    }

    pub fn vocabulary(&self) -> &Vocabulary {
        &self.vocabulary
    }

    pub fn token_count(&self) -> usize {
        self.pieces.len()
    }

    /// The tokens that end generation, with the model's EOS first.
    pub fn end_ids(&self) -> &[u32] {
        &self.end_ids
    }

    pub fn encode(&self, text: &str, encoding: Encoding) -> Vec<u32> {
        let mut ids = Vec::from_iter(self.vocabulary.bos.filter(|_| encoding.bos && self.vocabulary.add_bos));
        let spellings = if encoding.special { &self.special } else { &self.added };
        self.encode_between(text, spellings, |run| run.into(), &mut ids);
        ids.extend(self.separator().filter(|_| encoding.bos));
        ids
    }

    /// What ends every text of an encoder's.
    fn separator(&self) -> Option<u32> {
        self.vocabulary.closing.filter(|_| self.vocabulary.kind.is_for_encoders())
    }

    /// Encodes a prompt, which begins with one BOS token if the model wants it, whether or not the text spells one.
    pub fn encode_prompt(&self, text: &str) -> Vec<u32> {
        self.encode_restoring(text, |run| run.into())
    }

    /// As `encode_prompt`, with `restore` applied to the text between special tokens once those are found.
    pub(crate) fn encode_restoring(&self, text: &str, restore: fn(&str) -> Cow<'_, str>) -> Vec<u32> {
        let mut ids = Vec::from_iter(self.vocabulary.bos.filter(|_| self.vocabulary.add_bos));
        self.encode_between(text, &self.special, restore, &mut ids);
        let leading = ids.iter().take_while(|&&id| Some(id) == self.vocabulary.bos).count();
        ids.drain(..leading.saturating_sub(1));
        ids.extend(self.separator().filter(|separator| ids.last() != Some(separator)));
        ids
    }

    fn encode_between(&self, text: &str, spellings: &Spellings, restore: fn(&str) -> Cow<'_, str>, ids: &mut Vec<u32>) {
        let mut at = 0;
        while at < text.len() {
            let (range, id) = spellings.find(text, at).unzip();
            let range = range.unwrap_or(text.len()..text.len());
            if range.start > at {
                let run = restore(&text[at..range.start]);
                let run = self.normalise(&run);
                match &self.model {
                    Model::SentencePiece(model) => model.encode(&run, ids),
                    Model::Bpe(model) => model.encode(&run, ids),
                    Model::LetterBpe(model) => model.encode(&run, ids),
                    Model::WordPiece(model) => model.encode(&run, ids),
                    Model::Unigram(model) => model.encode(&run, ids),
                }
            }
            ids.extend(id);
            at = range.end;
            if id.is_some_and(|id| self.stripping.contains(&id)) {
                at = text.len() - text[at..].trim_start_matches([' ', '\t', '\n', '\x0b', '\x0c', '\r']).len();
            }
        }
    }

    /// The text that its tokens spell.
    pub fn normalise<'a>(&self, text: &'a str) -> Cow<'a, str> {
        let is_kept = !self.composes || text.is_ascii() || is_nfc_quick(text.chars()) == IsNormalized::Yes;
        if is_kept { text.into() } else { text.nfc().collect() }
    }

    /// The bytes that a token adds to the output: none for a control token, or for an id past the vocabulary.
    pub fn piece(&self, id: u32) -> &[u8] {
        self.pieces.get(id as usize).map_or(&[], Vec::as_slice)
    }

    /// Its piece, or for a control token its name.
    pub fn spelling(&self, id: u32) -> &[u8] {
        match self.piece(id) {
            [] => self.vocabulary().tokens.get(id as usize).map_or(&[], |name| name.as_bytes()),
            piece => piece,
        }
    }

    pub fn decode(&self, ids: &[u32]) -> String {
        String::from_utf8_lossy(&ids.iter().flat_map(|&id| self.piece(id)).copied().collect::<Vec<u8>>()).into_owned()
    }
}
