//! Gathers the one or more GGUF files of a model into a checkpoint.

use std::collections::BTreeMap;
use std::path::Path;

use super::folding::Folding;
use super::spares::Spares;
use super::{Gguf, MAX_TENSORS, factors, foreign};
use crate::checkpoint::{Checkpoint, Reading};
use crate::{Metadata, ModelError, families};

pub fn open(path: &Path, reading: Reading) -> Result<Checkpoint, ModelError> {
    let first = Gguf::open(path)?;
    let others = other_parts(path, &first, |part| part.exists().then(|| Gguf::open(part)).transpose())?;
    let checkpoint = join(path, first, &others, reading)?;
    if reading == Reading::Model {
        foreign::warn_of_unknown(&checkpoint.metadata);
    }
    Ok(checkpoint)
}

/// `open_part` gives `None` for a file that does not exist.
pub fn gather<E: From<ModelError>>(
    path: &Path,
    first: Gguf,
    open_part: impl FnMut(&Path) -> Result<Option<Gguf>, E>,
) -> Result<Checkpoint, E> {
    let others = other_parts(path, &first, open_part)?;
    Ok(join(path, first, &others, Reading::Model)?)
}

fn join(path: &Path, mut first: Gguf, others: &[Gguf], reading: Reading) -> Result<Checkpoint, ModelError> {
    check_is_model(path, &first, others, reading)?;
    // No other quant would help with an unknown architecture, so that is reported before any type.
    let (family, _) = families::of_metadata(&first.metadata)?;
    let spares = Spares::of(family, &first.metadata);
    let is_block = spares.are_all(std::iter::once(&first).chain(others).flat_map(Gguf::tensor_names));
    let is_block = is_block || reading == Reading::Block;
    let mut folding = Folding::take(&mut first.metadata, &spares)?;
    // A block cannot read embeddings that are folded.
    let is_shut_out = is_block && folding.take().is_some();
    let is_read = |name: &&str| if is_block { spares.is_of_block(name) && !is_shut_out } else { !spares.has(name) };
    foreign::check(&first.metadata)?;

    let mut tensors = BTreeMap::new();
    for part in std::iter::once(&first).chain(others) {
        for name in part.tensor_names().filter(is_read) {
            if tensors.insert(name.to_owned(), part.tensor(name)?.clone()).is_some() {
                return Err(ModelError::Inconsistent(format!("two of its parts hold {name:?}")));
            }
        }
    }
    let mut metadata = first.metadata;
    spares.leave_out(&mut metadata);
    factors::absorb(&metadata, &mut tensors)?;
    folding.iter().try_for_each(|folding| folding.mark(&mut tensors))?;
    let hadamard = folding.as_ref().map(|folding| folding.hadamard.clone());
    let groups_folded_heads = folding.as_ref().is_some_and(|folding| folding.groups_heads);
    let mut checkpoint = Checkpoint { metadata, tensors, hadamard, groups_folded_heads, original_row_order: false };
    (family.tidy)(&mut checkpoint)?;
    checkpoint.unfuse()?;
    folding.iter().for_each(|folding| folding.fold_companions(&mut checkpoint.tensors));
    Ok(checkpoint)
}

fn check_is_model(path: &Path, first: &Gguf, others: &[Gguf], reading: Reading) -> Result<(), ModelError> {
    const DRAFTER: (&str, &str) = (
        "a draft model, which only guesses tokens for another",
        "give that model's GGUF file, and this one as --draft",
    );
    const OTHER_DRAFTER: (&str, &str) =
        ("a draft model of a kind that is not supported", "give the model's own GGUF file, and no --draft");
    let names = std::iter::once(first).chain(others).flat_map(Gguf::tensor_names);
    let spares = families::of_metadata(&first.metadata).map(|(family, _)| Spares::of(family, &first.metadata));
    let (found, remedy) = match (first.metadata.string("general.type"), first.metadata.string("general.architecture")) {
        (Some("adapter"), _) => ("a LoRA adapter, not a model", "merge it into its base model, and give the result"),
        (Some("mmproj" | "clip-vision"), _) | (_, Some("clip")) => (
            "a vision projector, not a language model",
            "give the GGUF file beside it without \"mmproj\" in its name, and this one as --mmproj",
        ),
        (Some("imatrix"), _) => ("an imatrix, not a model", "give the model, and pass this file as --profile"),
        (_, Some("dflash" | "eagle3")) => OTHER_DRAFTER,
        (_, Some("gemma4-assistant")) if reading == Reading::Model => DRAFTER,
        _ if reading == Reading::Model && spares.is_ok_and(|spares| spares.are_all(names)) => DRAFTER,
        _ if first.tensors.is_empty() && others.is_empty() => {
            ("a vocabulary without weights", "give the GGUF file of the whole model")
        }
        _ => return Ok(()),
    };
    Err(ModelError::foreign(path, found, remedy))
}

fn other_parts<E: From<ModelError>>(
    path: &Path,
    first: &Gguf,
    mut open: impl FnMut(&Path) -> Result<Option<Gguf>, E>,
) -> Result<Vec<Gguf>, E> {
    let field =
        |part: &Gguf, key| part.metadata.integer(key).and_then(|n| u16::try_from(n).ok()).map_or(0, usize::from);
    let (index, count) = (field(first, "split.no"), field(first, "split.count"));
    if count < 2 {
        return Ok(Vec::new());
    }
    let suffix = |index: usize| format!("-{:05}-of-{count:05}.gguf", index + 1);
    let stem = path.file_name().and_then(|name| name.to_str()?.strip_suffix(&suffix(0))).filter(|_| index == 0);
    let stem = stem.ok_or_else(|| ModelError::NotFirstPart { path: path.into(), number: index + 1, count })?;

    let mut found = first.tensors.len();
    let open_part = |index| -> Result<Gguf, E> {
        let path = path.with_file_name(format!("{stem}{}", suffix(index)));
        let Some(part) = open(&path)? else { return Err(ModelError::MissingPart { path, count }.into()) };
        if (field(&part, "split.no"), field(&part, "split.count")) != (index, count) {
            return Err(ModelError::corrupt(
                &path,
                format!("it is not part {} of {count}, as its name says", index + 1),
            )
            .into());
        }
        found += part.tensors.len();
        if found > MAX_TENSORS {
            return Err(ModelError::corrupt(&path, format!("the parts pass the limit of {MAX_TENSORS} tensors")).into());
        }
        // Only the first part's settings are used, and keeping them all would multiply the limit on a header.
        Ok(Gguf { metadata: Metadata::default(), ..part })
    };
    let others = (1..count).map(open_part).collect::<Result<Vec<_>, _>>()?;
    match first.metadata.integer("split.tensors.count") {
        Some(stated) if stated != found as i64 => {
            Err(ModelError::Inconsistent(format!("its parts hold {found} tensors, and should hold {stated}")).into())
        }
        _ => Ok(others),
    }
}
