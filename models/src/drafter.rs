//! Opens what guesses tokens for a model, and finds the one that comes with it.

use std::cmp::Reverse;
use std::path::{Path, PathBuf};

use crate::checkpoint::{Checkpoint, Reading};
use crate::family::Drafting;
use crate::files::{name_of, printable, read, shared_words};
use crate::{Metadata, Quant, Result, families};

/// A block, an assistant or a small model, before it is joined to a model.
pub struct Drafter {
    pub(crate) name: String,
    pub(crate) checkpoint: Checkpoint,
}

impl Drafter {
    /// `quant` applies to a folder alone.
    pub fn open(path: &Path, quant: Quant) -> Result<Self> {
        let checkpoint = read(path, quant, Reading::Drafter)?;
        let file = path.file_name().filter(|_| path.is_file()).map(|name| printable(&name.to_string_lossy()));
        Ok(Self { name: file.unwrap_or_else(|| name_of(&checkpoint, path)), checkpoint })
    }

    /// The block in the files of the model that was opened from `path`, or else an `mtp-*.gguf` of its name nearby.
    pub fn of(metadata: &Metadata, path: &Path, quant: Quant) -> Result<Option<Self>> {
        let (family, _) = families::of_metadata(metadata)?;
        if let Drafting::Block(_) = family.drafting {
            let checkpoint = read(path, quant, Reading::Block)?;
            if !checkpoint.tensors.is_empty() {
                return Ok(Some(Self { name: "the model's own block".into(), checkpoint }));
            }
        }
        let beside = (path.is_file() && !matches!(family.drafting, Drafting::Nothing)).then(|| beside(path));
        beside.flatten().map(|path| Self::open(&path, quant)).transpose()
    }

    pub fn name(&self) -> &str {
        &self.name
    }

    /// It includes the tokenizer, unless the drafter is a folder's block.
    pub fn metadata(&self) -> &Metadata {
        &self.checkpoint.metadata
    }

    /// Whether models of this architecture can use an `mtp-*.gguf`.
    pub fn may_serve(architecture: &str) -> bool {
        families::takes_drafter(architecture)
    }

    /// If the file `name` is an `mtp-*.gguf` that, but for its quant, is named as the `model`'s file is: how many of the
    /// model's words it has.
    pub fn likeness(name: &str, model: &str) -> Option<usize> {
        let starts_so = ["mtp-", "mtp."].iter().any(|start| name.to_ascii_lowercase().starts_with(start));
        shared_words(name, &["mtp"], model).filter(|_| starts_so)
    }
}

/// Repositories keep such files beside the model, in a folder `MTP`, or above the folder of a quant. The one that is most
/// like it in name is taken, and then the nearest and the smallest.
fn beside(model: &Path) -> Option<PathBuf> {
    let name = model.file_name()?.to_str()?;
    let whole = std::path::absolute(model).ok()?;
    let folders = whole.ancestors().skip(1).take(2).flat_map(|folder| [folder.to_owned(), folder.join("MTP")]);
    let files = folders.enumerate().flat_map(|(distance, folder)| {
        folder.read_dir().into_iter().flatten().flatten().map(move |file| (distance, file.path()))
    });
    let ranked = files.filter(|(_, path)| *path != whole).filter_map(|(distance, path)| {
        let likeness = Drafter::likeness(path.file_name()?.to_str()?, name)?;
        Some((Reverse(likeness), distance, path.metadata().ok()?.len(), path))
    });
    ranked.min().map(|(.., path)| path)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_drafter_goes_with_any_quant_of_its_model_and_no_other_model() {
        let model = "Qwen3.5-27B-UD-Q3_K_XL-00001-of-00002.gguf";
        for name in ["mtp-Qwen3.5-27B-Q8_0.gguf", "MTP-qwen3.5-27b.BF16.GGUF", "mtp-Qwen3.5-27B.gguf", "mtp-Q4_0.gguf"]
        {
            assert!(Drafter::likeness(name, model).is_some(), "{name}");
        }
        for name in ["mtp-Qwen3.8-27B-Q8_0.gguf", "mtp-Qwen3.5-9B.gguf", "Qwen3.5-27B-MTP.gguf", "mtp-Qwen3.5-27B.txt"]
        {
            assert!(Drafter::likeness(name, model).is_none(), "{name}");
        }
    }
}
