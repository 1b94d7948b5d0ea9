//! Reads a checkpoint from either kind of file.

use std::path::Path;

use crate::checkpoint::{Checkpoint, Reading};
use crate::{Quant, Result, folder, gguf};

pub fn read(path: &Path, quant: Quant, reading: Reading) -> Result<Checkpoint> {
    if path.is_dir() { folder::open(path, quant, reading) } else { gguf::parts::open(path, reading) }
}

/// The name that it states, or else its file's.
pub fn name_of(checkpoint: &Checkpoint, path: &Path) -> String {
    printable(&match checkpoint.metadata.string("general.name").map(str::trim) {
        Some(name) if !name.is_empty() => name.into(),
        _ => path.file_stem().unwrap_or_default().to_string_lossy(),
    })
}

pub fn printable(name: &str) -> String {
    name.chars().filter(|c| !c.is_control()).take(200).collect()
}

/// If a GGUF file, but for its quant and the `ignored` words, is named as the `model`'s is: how many of the model's words it has.
pub fn shared_words(name: &str, ignored: &[&str], model: &str) -> Option<usize> {
    let words = |name: &str| -> Vec<String> {
        name.to_ascii_lowercase().trim_end_matches(".gguf").split(['-', '.']).map(String::from).collect()
    };
    let is_quant = |word: &&String| {
        let has_digits = |start: &&str| word.strip_prefix(start).is_some_and(|rest| rest.starts_with(char::is_numeric));
        *word == "ud" || ["q", "iq", "f", "bf", "fp", "mxfp", "nvfp"].iter().any(has_digits)
    };
    let (own, model) = (words(name), words(model));
    let rest = own.iter().filter(|word| !ignored.contains(&word.as_str())).take_while(|word| !is_quant(word));
    let (mut others, is_gguf) = (model.iter(), name.to_ascii_lowercase().ends_with(".gguf"));
    (is_gguf && rest.clone().all(|word| others.any(|other| other == word))).then(|| rest.count())
}
