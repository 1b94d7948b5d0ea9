//! XLM-R's Unigram, which cuts each word into the pieces whose scores have the highest sum.

use std::collections::HashMap;

use super::character_map::CharacterMap;
use super::sentence_piece::SPACE;
use crate::vocabulary::{TokenType, Vocabulary, VocabularyError};

/// SentencePiece makes none of over 16 letters, and the time to cut a word grows with this.
const MOST_LETTERS: usize = 64;
/// An unknown letter scores this much below the worst piece.
const UNKNOWN_PENALTY: f64 = 10.0;

pub(super) struct Unigram {
    map: CharacterMap,
    pieces: HashMap<String, Piece>,
    most_letters: usize,
    unknown: Piece,
}

#[derive(Clone, Copy)]
struct Piece {
    id: u32,
    score: f32,
}

/// The best way to cut a word up to some letter.
#[derive(Clone, Copy)]
struct Path {
    score: f64,
    last_id: u32,
    last_letters: u8,
}

impl Unigram {
    pub fn new(vocabulary: &Vocabulary) -> Result<Self, VocabularyError> {
        let tokens = vocabulary.tokens.iter().zip(&vocabulary.token_types).zip(&vocabulary.scores).zip(0..);
        let ordinary = tokens.filter(|(((_, kind), _), _)| **kind == TokenType::Normal);
        let pieces: HashMap<_, _> =
            ordinary.map(|(((spelling, _), &score), id)| (spelling.clone(), Piece { id, score })).collect();
        let most_letters = pieces.keys().map(|spelling| spelling.chars().count()).fold(1, usize::max);
        if most_letters > MOST_LETTERS {
            let why = format!("it has a piece of {most_letters} letters, and the limit is {MOST_LETTERS}");
            return Err(VocabularyError::Damaged(why));
        }
        let unknown = Piece {
            id: vocabulary.unk.ok_or(VocabularyError::Missing("tokenizer.ggml.unknown_token_id"))?,
            score: pieces.values().map(|piece| piece.score).fold(0.0, f32::min),
        };
        Ok(Unigram { map: CharacterMap::new(&vocabulary.character_map)?, pieces, most_letters, unknown })
    }

    /// As in SentencePiece, a run of white space counts as one space, and as none at either end.
    pub fn encode(&self, text: &str, ids: &mut Vec<u32>) {
        for word in self.map.apply(text).split(|letter: char| letter.is_whitespace() || letter == '▁') {
            if !word.is_empty() {
                self.encode_word(&[SPACE, word].concat(), ids);
            }
        }
    }

    fn encode_word(&self, word: &str, ids: &mut Vec<u32>) {
        let mut best = vec![Path { score: f64::NEG_INFINITY, last_id: 0, last_letters: 0 }; word.chars().count() + 1];
        best[0].score = 0.0;
        for (first, (start, _)) in word.char_indices().enumerate() {
            let rest = &word[start..];
            for ((at, letter), letters) in rest.char_indices().zip(1..=self.most_letters) {
                let (id, score) = match self.pieces.get(&rest[..at + letter.len_utf8()]) {
                    Some(piece) => (piece.id, f64::from(piece.score)),
                    None if letters == 1 => (self.unknown.id, f64::from(self.unknown.score) - UNKNOWN_PENALTY),
                    None => continue,
                };
                let score = best[first].score + score;
                if score > best[first + letters].score {
                    best[first + letters] = Path { score, last_id: id, last_letters: letters as u8 };
                }
            }
        }
        let before = ids.len();
        let mut end = best.len() - 1;
        while end > 0 {
            let Path { last_id, last_letters, .. } = best[end];
            // A run of unknown letters is one token.
            if last_id != self.unknown.id || ids[before..].last() != Some(&last_id) {
                ids.push(last_id);
            }
            end -= usize::from(last_letters);
        }
        ids[before..].reverse();
    }
}
