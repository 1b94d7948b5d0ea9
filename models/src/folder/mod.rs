//! Reads a folder of safetensors, as `transformers` saves it, into a checkpoint.

mod generation;
mod names;
mod pooling;
mod sentencepiece;
mod shards;
mod tokenizer;
mod vocabulary;

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use serde_json::Value as Json;

use crate::checkpoint::{Checkpoint, DIVISORS, Reading, StoredTensor, check_unchanged, map_file};
use crate::config::Config;
use crate::family::ModelType;
use crate::graph::check::MAX_DIMENSION;
use crate::{ModelError, Quant, families};

/// The largest real `tokenizer.json` is about half of this.
const MAX_SIDE_FILE_BYTES: usize = 64 << 20;
/// A parsed value takes far more memory than its text. The largest real `tokenizer.json` has about half as many.
const MAX_JSON_VALUES: usize = 1 << 22;
/// The last matrix of a model that generates or ranks, and the norm that only a BERT has.
const OUTPUTS: [&str; 3] = ["output.weight", "cls.output.weight", "token_embd_norm.weight"];
const TEXT_EXTENSIONS: &[&str] = &["json", "jinja"];
/// The ends of the names of matrices that stay as they are. Rounding a router would change which experts run.
const UNROUNDED: &[&str] = &[
    "ffn_gate_inp.weight",
    "conv1d.weight",
    "conv.weight",
    ".bias",
    "position_embd.weight",
    "token_types.weight",
    "cls.weight",
    "cls.output.weight",
];

pub fn open(folder: &Path, quant: Quant, reading: Reading) -> Result<Checkpoint, ModelError> {
    let config = read_json(folder, "config.json")?.ok_or_else(|| without_config(folder))?;
    if folder.join("hadamard_packing.json").exists() {
        let found = "a model with a Hadamard transform in its weights, which is only read from GGUF";
        return Err(ModelError::foreign(folder, found, "give a GGUF file of it"));
    }
    let (family, &ModelType(model_type, _, architecture)) =
        families::of_model_type(config["model_type"].as_str().unwrap_or_default())?;
    let (mut config, quant) = (Config::new(config, model_type, architecture), quant.or(family.usual_quant));
    let is_class =
        |name: &str| family.types.iter().any(|kind| kind.0 == model_type && name.eq_ignore_ascii_case(kind.1));
    config.check("architectures", |names| names[0].as_str().is_some_and(is_class))?;
    (family.configure)(&mut config)?;
    let Config { json: config, mut metadata, divisors, spares, .. } = config;
    metadata.insert("general.name", name_of(folder));
    // Qwen2's embedders bring code of their own, which attends both ways.
    if family.features.contains(&"pooling_type") && architecture != "qwen2" {
        pooling::describe(folder, &mut metadata)?;
    }
    let generates = metadata.get(&metadata.own_key("pooling_type")).is_none();

    let layers = metadata.integer(&metadata.own_key("block_count")).unwrap_or(0) as usize;
    let block = (reading == Reading::Block).then_some(layers);
    let mut tensors = shards::tensors(folder, &names::Names { own: family.names, spares, block, only: &[] })?;
    let divisors = divisors.filter(|divisors| !divisors.is_empty() && !tensors.is_empty());
    tensors.extend(divisors.map(|all| (DIVISORS.into(), StoredTensor::matrix(all.iter().copied(), all.len()))));
    let mut checkpoint =
        Checkpoint { metadata, tensors, hadamard: None, groups_folded_heads: false, original_row_order: true };
    (family.convert)(&mut checkpoint)?;
    (family.tidy)(&mut checkpoint)?;
    checkpoint.unfuse()?;
    let tensors = &mut checkpoint.tensors;
    if block.is_some() {
        round(tensors, quant);
        return Ok(checkpoint);
    }
    // A stored output matrix is used even if the config says that it is tied, since merged models get that wrong.
    if config["tie_word_embeddings"] == true && !tensors.contains_key("token_embd.weight") {
        let shared = tensors.remove("output.weight");
        tensors.extend(shared.map(|tensor| ("token_embd.weight".into(), tensor)));
    } else if config["tie_word_embeddings"] == false
        && generates
        && !OUTPUTS.iter().any(|name| tensors.contains_key(*name))
    {
        return Err(ModelError::Inconsistent("its output is not tied, yet lm_head.weight is missing".into()));
    }
    round(tensors, quant);

    let embedding = tensors.get("token_embd.weight").filter(|tensor| tensor.rows <= MAX_DIMENSION);
    let embedding = embedding.ok_or_else(|| ModelError::Inconsistent("it has no usable embedding table".into()))?;
    tokenizer::describe(folder, &config, embedding.rows, &mut checkpoint.metadata)?;
    (family.finish)(&mut checkpoint)?;
    Ok(checkpoint)
}

/// The tensors of the modules whose names start in these ways, under their own names and in their own types.
pub fn modules(folder: &Path, only: &'static [&'static str]) -> Result<BTreeMap<String, StoredTensor>, ModelError> {
    shards::tensors(folder, &names::Names { own: &[], spares: Vec::new(), block: None, only })
}

/// Has the matrices quantised as they are read.
fn round(tensors: &mut BTreeMap<String, StoredTensor>, quant: Quant) {
    let output = if tensors.contains_key("output.weight") { "output.weight" } else { "token_embd.weight" };
    for (name, tensor) in tensors {
        // Errors in the output matrix reach the logits undiluted, so llama.cpp's small quants also keep more of it.
        let is_small = matches!(quant, Quant::Q4_0 | Quant::Q4_1 | Quant::Q5_0 | Quant::Q5_1);
        let target = if is_small && name == output { Quant::Q8_0 } else { quant }.weight_type();
        let may_round = tensor.rows > 1 && tensor.has_floats() && !UNROUNDED.iter().any(|end| name.ends_with(end));
        if may_round && target.row_bytes(tensor.cols).is_some() {
            tensor.weight_type = target;
        }
    }
}

/// Every file that [`open`] may read, in order of name.
pub fn files(folder: &Path) -> Result<Vec<PathBuf>, ModelError> {
    let entries = std::fs::read_dir(folder).map_err(|error| ModelError::io(folder, error))?;
    let is_side_file = |path: &PathBuf| has_extension(path, TEXT_EXTENSIONS) || has_extension(path, &["model"]);
    let with_config = |path: PathBuf| [path.join("config.json"), path];
    let side_files = entries
        .flatten()
        .map(|entry| entry.path())
        .flat_map(with_config)
        .filter(is_side_file)
        .filter(|path| path.is_file());
    let mut files: Vec<_> =
        shards::file_names(folder)?.iter().map(|name| folder.join(name)).chain(side_files).collect();
    files.sort();
    Ok(files)
}

fn without_config(folder: &Path) -> ModelError {
    if folder.join("adapter_config.json").exists() {
        ModelError::foreign(folder, "a LoRA adapter, not a model", "merge it into its base model, and give the result")
    } else {
        ModelError::foreign(folder, "a folder without config.json", "give a GGUF file itself, or a safetensors folder")
    }
}

/// The folder's name or, for `models--OWNER--REPO/snapshots/COMMIT` in the Hugging Face cache, the repository's.
fn name_of(folder: &Path) -> String {
    let folder = folder.canonicalize().unwrap_or_else(|_| folder.into());
    let names: Vec<_> = folder.iter().map(|name| name.to_string_lossy()).collect();
    match &names[..] {
        [.., repo, snapshots, _] if snapshots == "snapshots" && repo.starts_with("models--") => {
            repo.rsplit("--").next().unwrap_or(repo).into()
        }
        _ => names.last().map(|name| name.to_string()).unwrap_or_default(),
    }
}

/// One of the small files beside the weights, or `None` if the folder has no such file. Those that hold text come as
/// UTF-8 without a byte order mark and with `\n` for a line's end, however they were saved.
fn read_bytes(folder: &Path, name: &str) -> Result<Option<Vec<u8>>, ModelError> {
    let path = folder.join(name);
    if path.symlink_metadata().is_err() {
        return Ok(None);
    }
    let file = map_file(&path)?;
    if file.len() > MAX_SIDE_FILE_BYTES {
        return Err(ModelError::corrupt(&path, format!("it is over the limit of {} MiB", MAX_SIDE_FILE_BYTES >> 20)));
    }
    let bytes = file.to_vec();
    check_unchanged(&file)?;
    if !has_extension(&path, TEXT_EXTENSIONS) {
        return Ok(Some(bytes));
    }
    let (text, _, is_malformed) = encoding_rs::UTF_8.decode(&bytes);
    if is_malformed {
        return Err(ModelError::foreign(&path, "not text that can be read", "save it as UTF-8"));
    }
    Ok(Some(text.replace("\r\n", "\n").into_bytes()))
}

fn has_extension(path: &Path, extensions: &[&str]) -> bool {
    path.extension().is_some_and(|found| extensions.iter().any(|extension| found == *extension))
}

pub fn read_json(folder: &Path, name: &str) -> Result<Option<Json>, ModelError> {
    let (Some(bytes), path) = (read_bytes(folder, name)?, folder.join(name)) else { return Ok(None) };
    // Every value but the outermost follows one of these.
    if bytes.iter().filter(|byte| matches!(byte, b',' | b'[' | b'{')).count() > MAX_JSON_VALUES {
        return Err(ModelError::corrupt(&path, format!("it has more values than the limit of {MAX_JSON_VALUES}")));
    }
    serde_json::from_slice(&bytes).map(Some).map_err(|error| ModelError::corrupt(&path, error))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn text_is_read_as_windows_saves_it_and_other_files_as_they_are() {
        let folder = tempfile::tempdir().unwrap();
        let saved = "\u{feff}[\"é\"]\r\n";
        for bytes in [saved.into(), saved.encode_utf16().flat_map(u16::to_le_bytes).collect::<Vec<u8>>()] {
            for name in ["a.json", "a.jinja", "a.model"] {
                std::fs::write(folder.path().join(name), &bytes).unwrap();
            }
            assert_eq!(read_json(folder.path(), "a.json").unwrap().unwrap()[0], "é");
            assert_eq!(read_bytes(folder.path(), "a.jinja").unwrap().unwrap(), "[\"é\"]\n".as_bytes());
            assert_eq!(read_bytes(folder.path(), "a.model").unwrap().unwrap(), bytes);
        }
    }
}
