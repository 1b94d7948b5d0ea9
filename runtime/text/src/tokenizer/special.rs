//! Finds the tokens that are matched by their spelling, before any merging.

use aho_corasick::{AhoCorasick, AhoCorasickKind, Input, MatchKind};

use crate::vocabulary::{TokenType, Vocabulary, VocabularyError};

pub(crate) struct Spellings {
    automaton: AhoCorasick,
    ids: Vec<u32>,
}

impl Spellings {
    pub(super) fn new(
        vocabulary: &Vocabulary,
        types: &[TokenType],
        wanted: impl Fn(&str, TokenType) -> bool,
    ) -> Result<Self, VocabularyError> {
        let tokens = vocabulary.tokens.iter().zip(0..);
        Self::of(tokens.filter(|&(spelling, id)| wanted(spelling, types[id as usize])))
    }

    pub(super) fn of<S: AsRef<[u8]>>(tokens: impl IntoIterator<Item = (S, u32)>) -> Result<Self, VocabularyError> {
        let (spellings, ids): (Vec<S>, Vec<u32>) =
            tokens.into_iter().filter(|(spelling, _)| !spelling.as_ref().is_empty()).unzip();
        // For a few spellings the library would choose a DFA, which can take a kilobyte for each of their bytes.
        let kind = Some(AhoCorasickKind::ContiguousNFA);
        let automaton = AhoCorasick::builder().kind(kind).match_kind(MatchKind::LeftmostLongest).build(spellings);
        Ok(Spellings { automaton: automaton.map_err(|error| VocabularyError::Damaged(error.to_string()))?, ids })
    }

    /// The first and longest spelling from byte `from` on, and its token.
    pub fn find(&self, text: &str, from: usize) -> Option<(std::ops::Range<usize>, u32)> {
        let found = self.automaton.find(Input::new(text).range(from..))?;
        Some((found.range(), self.ids[found.pattern().as_usize()]))
    }
}
