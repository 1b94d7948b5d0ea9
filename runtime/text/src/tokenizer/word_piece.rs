//! BERT's WordPiece, which takes the longest known piece of a word, again and again.

use std::collections::HashMap;

// Its tables are an old Unicode's. So are those of the tokenizer that the models were trained with.
use unicode_categories::UnicodeCategories;
use unicode_normalization::UnicodeNormalization;

use super::sentence_piece::SPACE;
use super::special::Spellings;
use crate::vocabulary::{TokenType, Vocabulary, VocabularyError};

/// A longer word is unknown.
const MOST_LETTERS: usize = 100;

pub(super) struct WordPiece {
    normaliser: Normaliser,
    /// The pieces that start a word.
    first: HashMap<String, u32>,
    later: HashMap<String, u32>,
    /// Added tokens, which are found in the normalised text.
    added: Spellings,
    unk: u32,
}

impl WordPiece {
    pub fn new(vocabulary: &Vocabulary) -> Result<Self, VocabularyError> {
        let normaliser = Normaliser { lowercase: vocabulary.lowercase, strip_accents: vocabulary.strip_accents };
        let (mut first, mut later, mut added) = (HashMap::new(), HashMap::new(), Vec::new());
        for ((spelling, kind), id) in vocabulary.tokens.iter().zip(&vocabulary.token_types).zip(0..) {
            match (kind, spelling.strip_prefix(SPACE).filter(|word| !word.is_empty())) {
                (TokenType::Normal, Some(word)) => _ = first.insert(word.to_owned(), id),
                (TokenType::Normal, None) => _ = later.insert(spelling.clone(), id),
                (TokenType::UserDefined, word) => added.push((normaliser.apply(word.unwrap_or(spelling)), id)),
                _ => {}
            }
        }
        let unk = vocabulary.unk.ok_or(VocabularyError::Missing("tokenizer.ggml.unknown_token_id"))?;
        Ok(WordPiece { normaliser, first, later, added: Spellings::of(added)?, unk })
    }

    pub fn encode(&self, text: &str, ids: &mut Vec<u32>) {
        let text = self.normaliser.apply(text);
        let mut at = 0;
        while at < text.len() {
            let (range, id) = self.added.find(&text, at).unzip();
            let range = range.unwrap_or(text.len()..text.len());
            for run in text[at..range.start].split_whitespace().flat_map(|run| run.split_inclusive(is_punctuation)) {
                let word = run.trim_end_matches(is_punctuation);
                self.encode_word(word, ids);
                self.encode_word(&run[word.len()..], ids);
            }
            ids.extend(id);
            at = range.end;
        }
    }

    fn encode_word(&self, word: &str, ids: &mut Vec<u32>) {
        if word.chars().nth(MOST_LETTERS).is_some() {
            return ids.push(self.unk);
        }
        let before = ids.len();
        let mut rest = word;
        while !rest.is_empty() {
            let pieces = if rest.len() == word.len() { &self.first } else { &self.later };
            let mut ends = rest.char_indices().rev().map(|(start, letter)| start + letter.len_utf8());
            let Some((end, &id)) = ends.find_map(|end| Some((end, pieces.get(&rest[..end])?))) else {
                ids.truncate(before);
                return ids.push(self.unk);
            };
            ids.push(id);
            rest = &rest[end..];
        }
    }
}

struct Normaliser {
    lowercase: bool,
    strip_accents: bool,
}

impl Normaliser {
    fn apply(&self, text: &str) -> String {
        let mut clean = String::with_capacity(text.len());
        for letter in text.chars() {
            match letter {
                ' '..='~' => clean.push(letter),
                '\t' | '\n' | '\r' => clean.push(' '),
                _ if letter == char::REPLACEMENT_CHARACTER || letter.is_other() => {}
                _ if letter.is_whitespace() => clean.push(' '),
                _ if is_ideograph(letter) => clean.extend([' ', letter, ' ']),
                _ => clean.push(letter),
            }
        }
        if self.strip_accents && !clean.is_ascii() {
            clean = clean.nfd().filter(|letter| !letter.is_mark_nonspacing()).collect();
        }
        // Letter by letter, so that a sigma is the same at the end of a word.
        if self.lowercase { clean.chars().flat_map(char::to_lowercase).collect() } else { clean }
    }
}

fn is_punctuation(letter: char) -> bool {
    if letter.is_ascii() { letter.is_ascii_punctuation() } else { letter.is_punctuation() }
}

/// As Hugging Face's `tokenizers` has it, which leaves out the first 256 of extension E.
fn is_ideograph(letter: char) -> bool {
    matches!(
        u32::from(letter),
        0x3400..=0x4dbf | 0x4e00..=0x9fff | 0xf900..=0xfaff | 0x20000..=0x2a6df | 0x2a700..=0x2b81f
            | 0x2b920..=0x2ceaf | 0x2f800..=0x2fa1f
    )
}
