//! Encodes the inputs of models that embed and rank. A user's text never gives a control token.

use super::{Encoding, Tokenizer};
use crate::vocabulary::TokenizerKind;

/// The special tokens that a model wants with a text.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Frame {
    pub before: Vec<u32>,
    /// Between the two texts of a pair.
    pub between: Vec<u32>,
    pub after: Vec<u32>,
}

impl Tokenizer {
    pub fn frame(&self) -> Frame {
        let vocabulary = &self.vocabulary;
        let after = Vec::from_iter(vocabulary.closing);
        // BERT's pairs have one separator, and RoBERTa's two.
        let between = after.repeat(if vocabulary.kind == TokenizerKind::WordPiece { 1 } else { 2 });
        Frame { before: Vec::from_iter(vocabulary.bos.filter(|_| vocabulary.add_bos)), between, after }
    }

    /// Encodes the parts as one text, in which only those marked `true` may spell control tokens.
    pub fn encode_parts(&self, parts: &[(&str, bool)]) -> Vec<u32> {
        let mut ids = Vec::new();
        let mut run = String::new();
        for &(text, is_special) in parts {
            let mut at = 0;
            while let Some((range, id)) = is_special.then(|| self.special.find(text, at)).flatten() {
                run += &text[at..range.start];
                ids.extend(self.encode(&std::mem::take(&mut run), Encoding::PLAIN));
                ids.push(id);
                at = range.end;
            }
            run += &text[at..];
        }
        ids.extend(self.encode(&run, Encoding::PLAIN));
        ids
    }
}
