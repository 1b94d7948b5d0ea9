//! SentencePiece's compiled normaliser: a double-array trie from short texts to their replacements.

use unicode_segmentation::UnicodeSegmentation;

use crate::vocabulary::VocabularyError;

/// Unicode's longest is 33.
const MOST_REPLACEMENT_BYTES: usize = 64;
/// Hugging Face's `tokenizers` looks a longer grapheme up letter by letter.
const MOST_GRAPHEME_BYTES: usize = 5;

pub(super) struct CharacterMap {
    units: Vec<u32>,
    /// Each ends with a NUL.
    replacements: String,
}

impl CharacterMap {
    /// No bytes make a map that changes nothing.
    pub fn new(bytes: &[u8]) -> Result<Self, VocabularyError> {
        let parse = || {
            let (len_bytes, rest) = bytes.split_first_chunk().or(bytes.is_empty().then_some((&[0; 4], &[])))?;
            let (trie, replacements) = rest.split_at_checked(u32::from_le_bytes(*len_bytes) as usize)?;
            let replacements = str::from_utf8(replacements).ok()?;
            let units = trie.as_chunks().0.iter().map(|&unit| u32::from_le_bytes(unit)).collect();
            let are_short = replacements.split('\0').all(|text| text.len() <= MOST_REPLACEMENT_BYTES);
            are_short.then(|| CharacterMap { units, replacements: replacements.into() })
        };
        parse().ok_or_else(|| VocabularyError::Damaged("its map of characters is malformed".into()))
    }

    pub fn apply(&self, text: &str) -> String {
        let mut normal = String::with_capacity(text.len());
        for grapheme in text.graphemes(true) {
            if let Some(whole) = (grapheme.len() <= MOST_GRAPHEME_BYTES).then(|| self.find(grapheme)).flatten() {
                normal += whole;
                continue;
            }
            for letter in grapheme.split_inclusive(|_| true) {
                normal += self.find(letter).unwrap_or(letter);
            }
        }
        normal
    }

    /// The replacement of the shortest start of the text that has one.
    fn find(&self, text: &str) -> Option<&str> {
        const HAS_LEAF: u32 = 1 << 8;
        const IS_LEAF: u32 = 1 << 31;
        let offset = |unit: u32| ((unit >> 10) << ((unit & 1 << 9) >> 6)) as usize;
        let mut at = offset(*self.units.first()?);
        for byte in text.bytes().take_while(|&byte| byte != 0) {
            at ^= usize::from(byte);
            let unit = *self.units.get(at).filter(|&unit| unit & (IS_LEAF | 0xff) == u32::from(byte))?;
            at ^= offset(unit);
            if unit & HAS_LEAF != 0 {
                return self.replacements.get((self.units.get(at)? & !IS_LEAF) as usize..)?.split('\0').next();
            }
        }
        None
    }
}
