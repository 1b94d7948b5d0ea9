//! `powerinfer logits`: the raw output of an artifact, for comparing it with other engines.

use std::path::PathBuf;

use anyhow::{Context, Result, ensure};
use artifact::Artifact;
use engine::Stepper;
use images::Picture;
use kernels_ir::table::MAX_GUESSES;
use text::Vocabulary;

use super::{load, positive, print};

#[derive(clap::Args)]
pub struct Args {
    /// A file from powerinfer-compile
    #[arg(value_parser = super::path_or_name())]
    artifact: PathBuf,
    /// Token ids, separated by commas
    #[arg(long, required = true, value_delimiter = ',', value_name = "LIST")]
    tokens: Vec<u32>,
    /// Tokens in each step. Up to 8 take the decode path [default: a whole prefill chunk]
    #[arg(long, value_name = "N", value_parser = positive)]
    batch: Option<usize>,
    /// An image, which fills the next of the placeholders among the tokens; repeat it for several
    #[arg(long, value_name = "FILE")]
    image: Vec<PathBuf>,
    /// Print the drafter's logits: for each token but the last, those of the token after next
    #[arg(long)]
    draft: bool,
    #[command(flatten)]
    load: load::Flags,
}

pub fn run(args: Args) -> Result<()> {
    let (artifact, mut engine) = args.load.load(&args.artifact)?;
    let limits = engine.limits();
    let (count, context) = (args.tokens.len(), limits.context);
    ensure!(count <= context, "{count} tokens do not fit in a context of {context}; use fewer, or raise --ctx");
    if !args.image.is_empty() {
        engine.show_alone(&placed(&artifact, &args.tokens, &args.image)?)?;
    }
    if args.draft {
        let batch = args.batch.unwrap_or(MAX_GUESSES).min(MAX_GUESSES);
        let step = |first: usize| engine.draft_logits_of(first, &args.tokens[first..count.min(first + batch + 1)]);
        let rows = (0..count - 1).step_by(batch).map(step).collect::<Result<Vec<_>, _>>()?;
        return print(serde_json::to_string(&rows.concat())?);
    }
    let batch = args.batch.unwrap_or(limits.chunk_rows(count).max(limits.prefill_rows)).min(limits.long_rows);
    if batch > limits.decode_rows {
        engine.prefer_prefill();
    }
    print(serde_json::to_string(&engine.logits_in_steps(&args.tokens, batch)?)?)
}

/// Each image, with the position of its first placeholder.
fn placed(artifact: &Artifact, tokens: &[u32], files: &[PathBuf]) -> Result<Vec<(usize, Picture)>> {
    let optics = artifact.manifest().summary.images.as_ref();
    let optics = optics.context("this model has no encoder for images; compile it with --mmproj")?;
    let known = Vocabulary::from_bytes(artifact.section(artifact::VOCABULARY)?)?.tokens;
    // Gemma 3's GGUF files end just before theirs.
    let placeholder = known.iter().position(|token| *token == optics.placeholder).unwrap_or(known.len()) as u32;
    let (mut pictures, mut end) = (Vec::new(), 0);
    for file in files {
        let bytes = std::fs::read(file).with_context(|| format!("cannot read {file:?}"))?;
        let picture = Picture::read(&bytes, optics).with_context(|| format!("cannot use {file:?}"))?;
        let start = end + tokens[end..].iter().take_while(|&&token| token != placeholder).count();
        let count = picture.tokens(optics);
        end = start + count;
        let fits = tokens.get(start..end).is_some_and(|own| own.iter().all(|&token| token == placeholder));
        ensure!(fits, "{file:?} is {count} tokens, so put {placeholder} in --tokens so many times in a row for it");
        pictures.push((start, picture));
    }
    ensure!(!tokens[end..].contains(&placeholder), "--tokens has {placeholder} more often than the images fill");
    Ok(pictures)
}
