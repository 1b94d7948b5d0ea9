//! Kinds of text that a budget must also hold on, whatever the profile's was.

use text::{Encoding, Tokenizer};

use crate::{Source, read_vocabulary};

/// A model knows a licence by heart, and such text is the first to suffer.
const TEXTS: [(&str, &str); 3] = [
    ("licence", include_str!("../../../LICENSE-APACHE")),
    ("code", include_str!("unlike/code.txt")),
    ("conversation", include_str!("unlike/talk.txt")),
];
const TOKENS: usize = 510;

/// The start of each, by name. A model without a tokenizer reads no text, and has none.
pub(super) fn passages(source: &Source) -> Vec<(&'static str, Vec<u32>)> {
    let tokenizer = read_vocabulary(&source.model.metadata).ok().and_then(|all| Tokenizer::new(all).ok());
    let start = |tokenizer: &Tokenizer, text| tokenizer.encode(text, Encoding::FULL).into_iter().take(TOKENS).collect();
    tokenizer.iter().flat_map(|tokenizer| TEXTS.map(|(name, text)| (name, start(tokenizer, text)))).collect()
}
