//! `powerinfer logits`: the raw output of an artifact, for comparing it with other engines.

use std::path::PathBuf;

use anyhow::Result;
use engine::Stepper;
use kernels_ir::table::MAX_GUESSES;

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
    /// Print the drafter's logits: for each token but the last, those of the token after next
    #[arg(long)]
    draft: bool,
    #[command(flatten)]
    load: load::Flags,
}

pub fn run(args: Args) -> Result<()> {
    let (_, mut engine) = args.load.load(&args.artifact)?;
    let limits = engine.limits();
    let (count, context) = (args.tokens.len(), limits.context);
    anyhow::ensure!(count <= context, "{count} tokens do not fit in a context of {context}; use fewer, or raise --ctx");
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
    let mut rows = vec![];
    for (index, tokens) in args.tokens.chunks(batch).enumerate() {
        rows.extend(engine.logits_of(index * batch, tokens)?);
    }
    print(serde_json::to_string(&rows)?)
}
