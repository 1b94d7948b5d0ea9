//! Kinds of text that a budget must also hold on, whatever the profile's was.

use text::Encoding;

use crate::{CompileError, Source};

/// A model knows a licence by heart, and such text is the first to suffer.
const TEXTS: [(&str, &str); 3] = [
    ("licence", include_str!("../../LICENSE-APACHE")),
    ("code", include_str!("unlike/code.txt")),
    ("conversation", include_str!("unlike/talk.txt")),
];
const TOKENS: usize = 510;

/// The start of each, by name.
pub(super) fn passages(source: &Source) -> Result<[(&'static str, Vec<u32>); 3], CompileError> {
    let tokenizer = source.tokenizer()?;
    Ok(TEXTS.map(|(name, text)| (name, tokenizer.encode(text, Encoding::FULL).into_iter().take(TOKENS).collect())))
}
